//! An operation's three moments: it is issued, then applied, then acknowledged, and anything can come between them.

use std::{collections::BTreeMap, time::Duration};

use keelet_core::{Input, NodeAction, Op, OpId, Outcome, PodAction, Work};
use keelet_model::{ContainerId, Failure, Peer, Pod, SandboxId, api, text::duration};

use crate::{Sim, millis, sim::Happening, world::api::container_statuses};

pub(crate) type CallId = u64;

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Normal,
    /// It takes so long to arrive, which can be longer than its caller waits.
    Delayed(Duration),
    /// It begins at once, and takes so long to finish or to be answered.
    Slow(Duration),
    Fails(&'static str),
    /// It takes effect, and fails all the same.
    FailsAfterwards,
    /// It has no effect, and the caller gives up after this long at the latest.
    Hangs(Duration),
    /// The answer is NotFound, which the executor takes for success, and yet nothing changes.
    NotFound,
}

/// Who carries a call out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Party {
    Runtime,
    Api,
    /// The agent's own threads and the plugins. Calls about one of these things take effect in order.
    Host(&'static str),
}

/// How far a call that takes time has got.
#[derive(Clone, PartialEq)]
pub(crate) enum Stage {
    Sent,
    Begun,
    MakingSandbox(SandboxId),
    MakingContainer(ContainerId),
    Applied,
}

pub(crate) struct Call {
    pub(crate) op: Box<Op>,
    pub(crate) fate: Fate,
    pub(crate) stage: Stage,
    /// Somebody still waits for the answer.
    pub(crate) awaited: bool,
    /// The agent that made it has died.
    pub(crate) orphaned: bool,
}

#[derive(Default)]
pub(crate) struct Calls {
    open: BTreeMap<CallId, Call>,
    issued: CallId,
    /// The fates that a script has decreed, by the name of the call and of the pod.
    pub(crate) rules: Vec<(&'static str, String, Fate)>,
    pub(crate) counts: BTreeMap<&'static str, u32>,
    /// When the core last asked for anything to be changed.
    pub(crate) last_mutation: Duration,
}

impl Calls {
    pub(crate) fn any_mutation_open(&self) -> bool {
        self.open.values().any(|call| mutates(&call.op.work))
    }
}

impl Sim {
    pub(crate) fn issue(&mut self, op: Box<Op>) {
        self.calls.issued += 1;
        let (id, (name, _)) = (self.calls.issued, kind(&op.work));
        let pod = pod_of(&op.work).map_or("", Pod::name);
        let rule = self.calls.rules.iter().find(|rule| rule.0 == name && rule.1 == pod);
        let fate = rule.map(|rule| rule.2).unwrap_or_else(|| self.draw_fate(&op));
        if self.trace.is_some() && (name != "MeasureNode" || fate != Fate::Normal) {
            let fate = if fate == Fate::Normal { String::new() } else { format!(" [{fate:?}]") };
            self.note(format_args!("issue #{id} {}{fate}", describe(&op.work)));
        }
        *self.calls.counts.entry(name).or_default() += 1;
        if mutates(&op.work) {
            self.calls.last_mutation = self.now;
            self.steps += 1;
        }
        self.judge_request(&op.work, name, fate);
        let delay = self.between(1..=10);
        match fate {
            Fate::Normal => {}
            Fate::Hangs(most) => self.schedule(op.timeout.min(most), Happening::Expire(id)),
            _ => self.schedule(op.timeout, Happening::Expire(id)),
        }
        match fate {
            Fate::Hangs(_) => {}
            Fate::Delayed(delay) => self.schedule(delay, Happening::Apply(id)),
            _ => self.schedule(delay, Happening::Apply(id)),
        }
        self.calls.open.insert(id, Call { op, fate, stage: Stage::Sent, awaited: true, orphaned: false });
    }

    fn draw_fate(&mut self, op: &Op) -> Fate {
        if !self.is_unlucky() {
            return Fate::Normal;
        }
        let removes = matches!(
            op.work,
            Work::Pod(_, PodAction::RemoveSandbox(_) | PodAction::RemoveContainer(_) | PodAction::DeleteObject(_))
        );
        let long = op.timeout.min(millis(30_000)) + self.between(0..=5000);
        let time = if self.rng.u8(..3) == 0 { long } else { self.between(50..=3000) };
        match self.rng.u8(..10) {
            0..3 => Fate::Delayed(time),
            3..6 => Fate::Slow(time),
            6 if removes => Fate::NotFound,
            6 | 7 => Fate::Fails("bad luck"),
            8 => Fate::FailsAfterwards,
            _ => Fate::Hangs(long),
        }
    }

    pub(crate) fn apply(&mut self, id: CallId) {
        let Some(mut call) = self.calls.open.remove(&id) else { return };
        if call.stage == Stage::Applied {
            self.calls.open.insert(id, call);
            return;
        }
        let (name, party) = kind(&call.op.work);
        if matches!(party, Party::Host(_)) {
            let in_the_way = |earlier: &Call| {
                let same_pod = pod_of(&earlier.op.work).map(Pod::uid) == pod_of(&call.op.work).map(Pod::uid);
                !earlier.awaited && same_pod && kind(&earlier.op.work).1 == party
            };
            let earlier: Vec<_> = self.calls.open.range(..id).filter(|it| in_the_way(it.1)).map(|it| *it.0).collect();
            for earlier in earlier {
                self.apply(earlier);
            }
        }
        let was_begun = call.stage != Stage::Sent;
        self.steps += u32::from(mutates(&call.op.work));
        let result = match call.fate {
            _ if party == Party::Runtime && self.runtime.down => {
                Some(Err(Failure::away(Peer::Runtime, "the runtime is away")))
            }
            _ if party == Party::Api && self.api.down => {
                Some(Err(Failure::away(Peer::ApiServer, "the API server is away")))
            }
            Fate::Fails(message) if name != "StartContainer" => Some(Err(Failure::failed(message))),
            Fate::NotFound => Some(Ok(Outcome::Done)),
            _ => self.execute(id, &mut call),
        };
        if let Some(mut result) = result {
            if call.fate == Fate::FailsAfterwards {
                result = Err(Failure::unknown("the connection broke"));
            }
            if self.trace.is_some() && name != "MeasureNode" {
                self.note(format_args!("apply #{id} {name}: {}", describe_result(&result)));
            }
            let delay = match call.fate {
                Fate::Slow(time) if !was_begun => time,
                _ => self.between(1..=5),
            };
            call.stage = Stage::Applied;
            self.schedule(delay, Happening::Acknowledge(id, result));
        }
        self.calls.open.insert(id, call);
    }

    pub(crate) fn acknowledge(&mut self, id: CallId, result: Result<Outcome, Failure>) {
        if let Some(call) = self.calls.open.remove(&id).filter(|call| call.awaited) {
            if call.fate != Fate::Normal {
                self.note(format_args!("answer #{id}"));
            }
            self.tell(Input::Done(call.op, result));
        }
    }

    pub(crate) fn expire(&mut self, id: CallId) {
        let Some(op) = self.calls.open.get(&id).filter(|call| call.awaited).map(|call| call.op.clone()) else { return };
        self.note(format_args!("timeout #{id}"));
        self.abandon(|each, _| each == id);
        let failure = Failure::unknown(format!("no answer within {}", duration(op.timeout)));
        self.tell(Input::Done(op, Err(failure)));
    }

    pub(crate) fn cancel(&mut self, op: OpId) {
        self.note(format_args!("cancel {op:?}"));
        self.abandon(|_, call| call.op.id == op);
    }

    /// The calls go on with nobody waiting.
    fn abandon(&mut self, which: impl Fn(CallId, &Call) -> bool) {
        self.calls.open.retain(|id, call| {
            call.awaited &= !which(*id, call);
            call.awaited || !matches!(call.fate, Fate::Hangs(_))
        });
    }

    /// What the agent's own threads had not done yet is never done.
    pub(crate) fn orphan_calls(&mut self) {
        self.abandon(|_, _| true);
        for call in self.calls.open.values_mut() {
            self.referee.checkpoint_cut_off |= call.stage != Stage::Applied
                && matches!(call.op.work, Work::Node(NodeAction::CheckpointPlacement { .. }));
            call.orphaned = true;
        }
        let is_outside = |party| !matches!(party, Party::Host(what) if !["volumes", "claims"].contains(&what));
        self.calls.open.retain(|_, call| is_outside(kind(&call.op.work).1));
    }

    /// The other side has died, and the calls with it.
    pub(crate) fn break_calls(&mut self, which: impl Fn(Party) -> bool) {
        let mut broken = Vec::new();
        for (id, call) in &mut self.calls.open {
            if call.stage != Stage::Applied && which(kind(&call.op.work).1) {
                call.stage = Stage::Applied;
                broken.push((*id, kind(&call.op.work).1));
            }
        }
        for (id, party) in broken {
            let peer = if party == Party::Runtime { Peer::Runtime } else { Peer::Agent };
            self.schedule(millis(1), Happening::Acknowledge(id, Err(Failure::away(peer, "the connection was lost"))));
        }
    }

    /// Has the stops and hooks that wait on the container's process go on.
    pub(crate) fn wake_calls(&mut self, container: &ContainerId) {
        let waits = |call: &Call| match &call.op.work {
            Work::Pod(_, PodAction::StopContainer { id, .. }) => id == container,
            Work::Pod(_, PodAction::Hook { target, .. }) => target.id == *container,
            _ => false,
        };
        let waiting = self.calls.open.iter().filter(|(_, call)| call.stage == Stage::Begun && waits(call));
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.schedule(millis(1), Happening::Apply(id));
        }
    }
}

fn pod_of(work: &Work) -> Option<&Pod> {
    match work {
        Work::Pod(pod, _) => Some(pod),
        Work::Node(_) => None,
    }
}

fn mutates(work: &Work) -> bool {
    use {NodeAction::*, PodAction::*};
    !matches!(
        work,
        Work::Pod(_, Inspect { .. } | Probe { .. } | FindImage(_) | MeasureMemory(_))
            | Work::Pod(
                _,
                ReadRuntimeClass | ReadEnvSources { .. } | FindLogins(_) | WatchObjects | DigestConfig { .. }
            )
            | Work::Node(FindOrphans | MeasureNode | MeasurePods { .. } | ListImages)
    )
}

fn kind(work: &Work) -> (&'static str, Party) {
    use {NodeAction::*, Party::*, PodAction::*};
    match work {
        Work::Pod(_, action) => match action {
            Inspect { .. } => ("Inspect", Runtime),
            EnsureCgroup(_) => ("EnsureCgroup", Host("cgroup")),
            RemoveCgroup => ("RemoveCgroup", Host("cgroup")),
            SetUpVolume { .. } => ("SetUpVolume", Host("volumes")),
            TearDownVolumes => ("TearDownVolumes", Host("volumes")),
            PrepareClaims { .. } => ("PrepareClaims", Host("claims")),
            UnprepareClaims => ("UnprepareClaims", Host("claims")),
            ChooseDevices(..) => ("ChooseDevices", Host("devices")),
            AllocateDevices(..) => ("AllocateDevices", Host("devices")),
            AllocateUserIds => ("AllocateUserIds", Host("user ids")),
            ReleaseUserIds => ("ReleaseUserIds", Host("user ids")),
            ReadRuntimeClass => ("ReadRuntimeClass", Api),
            WatchObjects => ("WatchObjects", Api),
            // The agent's cache answers these.
            ReadEnvSources { .. } => ("ReadEnvSources", Host("objects")),
            FindLogins(_) => ("FindLogins", Host("objects")),
            DigestConfig { .. } => ("DigestConfig", Host("objects")),
            SignalContainer { .. } => ("SignalContainer", Host("signals")),
            Store { .. } => ("Store", Host("store")),
            Unstore => ("Unstore", Host("store")),
            RunSandbox { .. } => ("RunSandbox", Runtime),
            ResizeSandbox(_) => ("ResizeSandbox", Runtime),
            StopSandbox(_) => ("StopSandbox", Runtime),
            RemoveSandbox(_) => ("RemoveSandbox", Runtime),
            FindImage(_) => ("FindImage", Runtime),
            PullImage(_) => ("PullImage", Runtime),
            CreateContainer { .. } => ("CreateContainer", Runtime),
            StartContainer { .. } => ("StartContainer", Runtime),
            MeasureMemory(_) => ("MeasureMemory", Runtime),
            ResizeContainer { .. } => ("ResizeContainer", Runtime),
            MoveContainer { .. } => ("MoveContainer", Runtime),
            Hook { .. } => ("Hook", Runtime),
            Probe { .. } => ("Probe", Runtime),
            StopContainer { .. } => ("StopContainer", Runtime),
            RemoveContainer(_) => ("RemoveContainer", Runtime),
            WriteCheckpoint(_) => ("WriteCheckpoint", Host("files")),
            RemoveFiles => ("RemoveFiles", Host("files")),
            WriteStatus { .. } => ("WriteStatus", Api),
            DeleteObject(_) => ("DeleteObject", Api),
            CreateMirror { .. } => ("CreateMirror", Api),
        },
        Work::Node(action) => match action {
            EnsureCgroups(_) => ("EnsureCgroups", Host("cgroup")),
            SetPodCidrs(_) => ("SetPodCidrs", Runtime),
            FindOrphans => ("FindOrphans", Host("readings")),
            MeasureNode => ("MeasureNode", Host("readings")),
            MeasurePods { .. } => ("MeasurePods", Host("readings")),
            ReclaimCache { .. } => ("ReclaimCache", Host("cgroup")),
            OpenStore => ("OpenStore", Host("store")),
            CloseStore => ("CloseStore", Host("store")),
            ListImages => ("ListImages", Runtime),
            PrunePullRecords => ("PrunePullRecords", Runtime),
            RemoveImage(_) => ("RemoveImage", Runtime),
            CheckpointResources { .. } => ("CheckpointResources", Host("sizes")),
            CheckpointPlacement { .. } => ("CheckpointPlacement", Host("placement")),
        },
    }
}

fn describe(work: &Work) -> String {
    use PodAction::*;
    let (name, _) = kind(work);
    let Work::Pod(pod, action) = work else { return name.into() };
    let detail = match action {
        RunSandbox { attempt, .. } => attempt.to_string(),
        StopSandbox(id) | RemoveSandbox(id) => id.to_string(),
        CreateContainer { launch, devices } => {
            format!(
                "{}/{} in {} {} {devices:?}",
                launch.name, launch.attempt, launch.sandbox, launch.grants.placement.cpus
            )
        }
        StartContainer { id, .. } | ResizeContainer { id, .. } | RemoveContainer(id) => id.to_string(),
        MoveContainer { id, placement } => format!("{id} to {}", placement.cpus),
        StopContainer { id, grace } => format!("{id} within {grace:?}"),
        Hook { target, .. } => target.id.to_string(),
        Probe { target, kind } => format!("{} {kind:?}", target.id),
        WriteCheckpoint(checkpoint) => serde_json::to_string(checkpoint).unwrap_or_default(),
        WriteStatus { object, new, .. } => format!("to {}: {}", object.uid, describe_status(new)),
        DeleteObject(object) => object.uid.to_string(),
        _ => String::new(),
    };
    format!("{} {name} {detail}", pod.uid())
}

pub(crate) fn describe_status(status: &api::PodStatus) -> String {
    let container = |each: &api::ContainerStatus| {
        let state = each.state.clone().unwrap_or_default();
        let ended = state.terminated.map(|ended| format!("exit {}", ended.exit_code));
        let state = ended.or(state.waiting.and_then(|waiting| waiting.reason)).unwrap_or("running".into());
        format!("{}/{} {state}{}", each.name, each.restart_count, if each.ready { " ready" } else { "" })
    };
    let words = status.phase.iter().chain(&status.reason).cloned().chain(container_statuses(status).map(container));
    words.collect::<Vec<_>>().join(", ")
}

fn describe_result(result: &Result<Outcome, Failure>) -> String {
    match result {
        Err(failure) => format!("{:?}: {failure}", failure.kind),
        Ok(Outcome::Observed(seen)) => {
            let sandboxes =
                seen.sandboxes.iter().map(|it| format!("{} {}", it.id, if it.ready { "up" } else { "down" }));
            let instances =
                seen.instances.iter().map(|it| format!("{} {}/{} {:?}", it.id, it.name, it.attempt, it.state.stage()));
            format!("[{}]", sandboxes.chain(instances).collect::<Vec<_>>().join(", "))
        }
        Ok(outcome @ (Outcome::Gone | Outcome::Probed(_) | Outcome::Orphans(_))) => format!("{outcome:?}"),
        Ok(_) => "ok".into(),
    }
}
