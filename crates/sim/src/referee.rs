//! The safety promises, checked as things happen.
//!
//! The referee knows the truth, and the core only what it was told. Where no agent could know, the exception is stated
//! here, beside the promise, and the world is left as harsh as it is.

mod extensions;
mod order;
mod restarts;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use keelet_core::{Milestone, NodeAction, PodAction, PodCheckpoint, Work};
use keelet_model::{
    ContainerId, Pod, PodUid, RestartPolicy, Role, api,
    event::{Event, Subject},
    items,
    node::ObjectRef,
    observation::InstanceState,
    resources::{self, CPU},
};
use keelet_placement::cpu_list;

use crate::{
    Fate, GPU, Sim,
    calls::{Call, Stage},
    millis, spec,
    world::{
        api::{container_status, container_statuses, is_final},
        runtime::Container,
    },
};

/// A pod may make a burst of calls of one kind, and after that one in each period.
const BURST: u32 = 100;
/// A large pod may make so many for each of its containers and volumes.
const BURST_PER_PART: u32 = 5;
const CALL_PERIOD: Duration = millis(400);

/// `docs/guarantees.md` spells each of these out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    OneInstance,
    RunsOnce,
    InitFirst,
    AllRestartTogether,
    FinalPhaseIsFinal,
    RestartCountsNeverFall,
    NoNeedlessKill,
    ReadinessIsKept,
    AdmittedStaysAdmitted,
    FinishedPodsHoldNothing,
    EvictedPodsFail,
    NothingReleasedInUse,
    NothingGivenTwice,
    DevicesPrecedeSandbox,
    DevicesOutlastNetwork,
    FinalPhaseFollowsRelease,
    DriversOutlastVolumes,
    StaticVersionsNeverOverlap,
    ObjectOutlastsProcesses,
    NeededImagesStay,
    PrivateImagesAreNotLent,
    ChangesApplyOnce,
    EndedPodsLeaveTheStore,
    ReplacedPodsStayDown,
    CacheEvictsNobody,
    CallsAreBounded,
    StatusFollowsRecord,
    NoPanic,
    NoSpin,
    Converges,
    GoesQuiet,
    NothingIsLeft,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub promise: Promise,
    pub how: String,
}

#[derive(Default)]
pub(crate) struct Referee {
    pub(crate) violation: Option<Violation>,
    cases: BTreeMap<PodUid, Case>,
    /// The pod that the latest event was about.
    last_subject: Option<PodUid>,
    /// A checkpoint could not be written, and pods were started all the same.
    pub(crate) checkpoint_failed: bool,
    /// An agent died while it wrote that checkpoint, which may so lack a pod that it had just admitted.
    pub(crate) checkpoint_cut_off: bool,
    /// The Secrets for which the registry has given out the private image.
    pub(crate) accepted_secrets: BTreeSet<String>,
    /// When each shutdown was announced.
    pub(crate) shutdowns: Vec<Duration>,
}

/// What has happened to one pod.
#[derive(Default)]
pub(crate) struct Case {
    /// By container name.
    pasts: BTreeMap<String, Past>,
    /// How many processes of the pod have started, and how many exits have called for a restart of all containers.
    starts: u64,
    restarts_of_all: u64,
    had_sandbox: bool,
    /// The node has been given a reason to stop its containers.
    pub(crate) may_be_stopped: bool,
    /// It is a static pod that was ended, and may begin a new life under the same UID.
    pub(crate) reborn: bool,
    /// A user has changed an image, which asks for another run whatever the restart policy.
    pub(crate) reimaged: bool,
    /// Someone else has removed records of it from the runtime.
    pub(crate) pruned: bool,
    /// An agent has ended before its checkpoint of the pod was safely on disk.
    pub(crate) checkpoint_lost: bool,
    checkpoint_troubled: bool,
    /// The checkpoint that the agent last tried to write, and whether one has ended with its checkpoint perhaps behind.
    latest_checkpoint: Option<PodCheckpoint>,
    checkpoint_unwritten: bool,
    /// The node has decided to evict it, and has since signalled one of its processes.
    evicted: bool,
    signalled: bool,
    /// A status write has landed after its caller gave it up, so it can have undone a newer one.
    late_write: bool,
    /// The same for a change to a container's size or CPUs.
    pub(crate) late_update: bool,
    /// A run-once container was failed because its start was in doubt. That start can still land.
    pub(crate) written_off: bool,
    pub(crate) extensions: extensions::ExtensionCase,
    /// For each kind of call, when its allowance will be whole again.
    allowances: BTreeMap<&'static str, Duration>,
}

#[derive(Default)]
struct Past {
    runs: u64,
    /// The further runs that its rule has asked for, and those of an init container in new sandboxes.
    granted: u64,
    /// The pod's `starts` when the latest run began, and when it ended if that called for a restart of all.
    started_as: u64,
    restarted_all_at: Option<u64>,
    sandbox: Option<keelet_model::SandboxId>,
    id: Option<ContainerId>,
    succeeded: bool,
    /// An agent has died without the API server having heard of the latest run.
    unreported: bool,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.promise, self.how)
    }
}

impl Case {
    /// Whether only this status may still tell of a start that was in doubt, and was written off with its container gone.
    fn has_lost_write_off(&self, status: &api::PodStatus) -> bool {
        let mut ends = container_statuses(status).filter_map(|each| each.state.as_ref()?.terminated.as_ref());
        (self.checkpoint_lost || self.checkpoint_unwritten)
            && ends.any(|end| end.reason.as_deref() == Some("ContainerStatusUnknown"))
    }

    pub(crate) fn has_run(&self) -> bool {
        self.pasts.values().any(|past| past.runs > 0)
    }

    /// Whether the node itself may have lost every trace of a run.
    fn is_forgotten(&self) -> bool {
        self.pruned && (self.checkpoint_lost || self.checkpoint_unwritten)
    }
}

impl Referee {
    pub(crate) fn knows(&self, uid: &PodUid, fact: impl Fn(&Case) -> bool) -> bool {
        self.cases.get(uid).is_some_and(fact)
    }

    pub(crate) fn case(&mut self, uid: &PodUid) -> &mut Case {
        self.cases.entry(uid.clone()).or_default()
    }
}

impl Sim {
    fn require(&mut self, holds: bool, promise: Promise, pod: &Pod, how: impl fmt::Display) {
        if !holds {
            self.broke(promise, format!("{}: {how}", pod.uid()));
        }
    }

    /// The runtime cannot be asked who has which device, so only the checkpoint carries that across a restart.
    fn devices_are_known(&self) -> bool {
        !(self.referee.checkpoint_failed && self.agents > 1)
    }

    /// A process has just started. Returns how many runs its container has had before.
    pub(crate) fn judge_process(&mut self, id: &ContainerId) -> u64 {
        let new = self.runtime.containers.iter().find(|each| each.instance.id == *id).expect("it has just started");
        let (pod, name, sandbox) = (new.pod.clone(), new.instance.name.clone(), new.instance.sandbox.clone());
        let (uid, (role, spec)) = (pod.uid(), pod.container(&name).expect("it was made from this spec"));
        let others = || self.runtime.processes().filter(|each| each.instance.id != *id);
        let strangers = || others().filter(|each| each.pod.uid() != uid);
        let doubled = others().any(|each| each.pod.uid() == uid && each.instance.name == name);
        let overlaps = pod.is_static() && strangers().any(|each| each.pod.is_static() && each.pod.name() == pod.name());
        let equipped = new.devices.len() as u64 == resources::limit(spec.resources.as_ref(), GPU).bytes();
        let alone = !strangers().any(|each| shares_hardware(new, each));
        let provided = (items(&spec.volume_mounts).is_empty() || self.host.mounts.contains(uid))
            && (pod.spec().resource_claims.is_none() || self.host.claims.contains(uid));
        let finished = self.api.get(uid).is_some_and(|object| is_final(&object.status));
        let done = self.runtime.sandbox(&sandbox).map(|sandbox| sandbox.initialized.clone()).unwrap_or_default();
        let mut before = pod.containers().take_while(|(_, each)| each.name != name);
        let in_turn =
            role == Role::Ephemeral || before.all(|(role, each)| role != Role::Init || done.contains(&each.name));

        let case = self.referee.case(uid);
        let finished = finished && !case.late_write && !case.extensions.unstore_troubled;
        self.referee.case(uid).extensions.ran_under = self.agents;
        self.judge_restart_of_all(&pod, &name);
        let (may_run, earlier_runs) = self.referee.case(uid).count_run(&pod, role, spec, (&sandbox, id));

        self.note(format_args!("{id} runs, as {name} of {uid}"));
        self.require(!doubled, Promise::OneInstance, &pod, format_args!("{name} runs twice at once"));
        self.require(may_run, Promise::RunsOnce, &pod, format_args!("{name} runs again"));
        self.require(in_turn, Promise::InitFirst, &pod, format_args!("{name} runs before an init container's success"));
        self.require(!finished, Promise::FinalPhaseIsFinal, &pod, format_args!("{name} starts in a finished pod"));
        self.require(!overlaps, Promise::StaticVersionsNeverOverlap, &pod, "it starts beside another version");
        self.require(provided, Promise::NothingReleasedInUse, &pod, format_args!("{name} lacks a volume or claim"));
        self.judge_devices_taken(id);
        if self.devices_are_known() {
            self.require(alone, Promise::NothingGivenTwice, &pod, format_args!("{name} has another's CPU or device"));
            self.require(equipped, Promise::NothingGivenTwice, &pod, format_args!("{name} lacks its devices"));
        }
        earlier_runs
    }

    /// The core has asked for something.
    pub(crate) fn judge_request(&mut self, work: &Work, name: &'static str, fate: Fate) {
        match work {
            Work::Node(NodeAction::CheckpointPlacement { .. }) => {
                self.referee.checkpoint_failed |= fate != Fate::Normal
            }
            Work::Node(NodeAction::RemoveImage(id)) => {
                let pinned = self.runtime.images.get(id).is_some_and(|image| image.pinned);
                if pinned || self.runtime.processes().any(|each| each.instance.image_ref == *id) {
                    self.broke(Promise::NeededImagesStay, format!("image {id} is pinned or in use"));
                }
            }
            Work::Node(_) | Work::Pod(_, PodAction::Probe { .. }) => {}
            Work::Pod(pod, action) => {
                self.judge_order_of_request(pod, action);
                self.judge_extension_request(pod, action, fate);
                if let PodAction::CreateContainer { launch, .. } = action
                    && launch.image.id == spec::PRIVATE_IMAGE
                    && self.setup.settings.images.verification.is_some()
                {
                    let entitled = spec::pull_secret(pod).is_some_and(|it| self.referee.accepted_secrets.contains(it));
                    self.require(
                        entitled,
                        Promise::PrivateImagesAreNotLent,
                        pod,
                        "its login has never pulled its image",
                    );
                }
                let case = self.referee.case(pod.uid());
                if let PodAction::WriteCheckpoint(checkpoint) = action {
                    case.latest_checkpoint = Some(checkpoint.clone());
                    case.checkpoint_troubled |= fate != Fate::Normal;
                }
                // A hook that fails costs its container.
                case.may_be_stopped |= matches!(action, PodAction::Hook { .. }) && fate != Fate::Normal;
                let whole_at = case.allowances.entry(name).or_default();
                *whole_at = self.now.max(*whole_at) + CALL_PERIOD;
                let parts = pod.containers().count() + pod.volumes().len();
                let burst = BURST.max(BURST_PER_PART * parts as u32);
                let bounded = *whole_at <= self.now + CALL_PERIOD * burst;
                self.require(bounded, Promise::CallsAreBounded, pod, format_args!("{name} is called without end"));
            }
        }
    }

    /// What the core asked for is about to take effect.
    pub(crate) fn judge_effect(&mut self, pod: &Pod, action: &PodAction, call: &Call) {
        self.judge_order_of_effect(pod, action, call);
        let runs = self.runtime.processes_of(pod.uid()).next().is_some();
        match action {
            PodAction::RunSandbox { .. } if call.stage != Stage::Sent => {
                self.referee.case(pod.uid()).had_sandbox |= call.awaited;
            }
            PodAction::StopContainer { id, .. } | PodAction::RemoveContainer(id) => {
                self.judge_kill(pod, |each| each.instance.id == *id);
                // The node itself removes a record that shows no start, though a power cut may have hidden one.
                let hides_a_run = |it: &mut Container| {
                    it.instance.state == InstanceState::Created && it.instance.started_at.is_some()
                };
                self.referee.case(pod.uid()).pruned |= self.runtime.container(id).is_some_and(hides_a_run);
                // A full disk costs a finished pod its containers even if the API server cannot be told first.
                let is_short = self.reported.conditions.iter().any(|it| it.kind == "DiskPressure" && it.status);
                let is_unreported = self.api.get(pod.uid()).is_some_and(|object| !is_final(&object.status));
                let name = self.runtime.container(id).map(|it| it.instance.name.clone());
                let runs_of_it = self
                    .runtime
                    .containers
                    .iter()
                    .filter(|it| it.pod.uid() == pod.uid() && Some(&it.instance.name) == name.as_ref());
                let is_reclaimed =
                    matches!(action, PodAction::RemoveContainer(_)) && is_short && !runs && runs_of_it.count() == 1;
                self.referee.case(pod.uid()).pruned |= is_reclaimed && is_unreported;
            }
            PodAction::StopSandbox(id) | PodAction::RemoveSandbox(id) => {
                // The next agent cannot know that this is on its way, and may have found the sandbox ready and used it.
                let is_in_use = self.runtime.processes_of(pod.uid()).any(|each| each.instance.sandbox == *id);
                self.referee.case(pod.uid()).may_be_stopped |= call.orphaned && is_in_use;
                self.judge_kill(pod, |each| each.instance.sandbox == *id);
                // An eviction frees the disk even if its termination could not be written, and then leaves no trace.
                let is_recorded = self.host.pod_checkpoints.get(pod.uid()).is_some_and(PodCheckpoint::has_termination);
                let case = self.referee.case(pod.uid());
                case.pruned |= case.evicted && !is_recorded && matches!(action, PodAction::RemoveSandbox(_));
            }
            PodAction::TearDownVolumes
            | PodAction::UnprepareClaims
            | PodAction::RemoveCgroup
            | PodAction::RemoveFiles => {
                // A plugin can still be at work on an earlier agent's call, about an earlier life of a static pod.
                let is_void = !call.awaited
                    && match action {
                        PodAction::TearDownVolumes => !self.host.mounts.contains(pod.uid()),
                        PodAction::UnprepareClaims => !self.host.claims.contains(pod.uid()),
                        _ => false,
                    };
                self.require(
                    !runs || is_void,
                    Promise::NothingReleasedInUse,
                    pod,
                    format_args!("{action:?} under a process"),
                );
            }
            PodAction::WriteStatus { object, new, .. } => {
                let case = self.referee.case(pod.uid());
                case.late_write |= !call.awaited;
                case.may_be_stopped |= !call.awaited && is_final(new);
                self.judge_status(pod, object, new);
            }
            PodAction::ResizeContainer { .. } | PodAction::MoveContainer { .. } => {
                self.referee.case(pod.uid()).late_update |= !call.awaited;
            }
            PodAction::DeleteObject(object) if runs => {
                let Some(object) = self.api.get(&object.uid) else { return };
                let is_wanted = self.host.manifests.iter().any(|each| each.uid() == pod.uid());
                // A mirror may be replaced if a user has deleted it, or it tells of an earlier life.
                let is_stale = object.pod.meta().deletion_timestamp.is_some() || is_final(&object.status);
                let shows_a_process = container_statuses(&object.status).any(|each| self.process_of(each).is_some());
                let case = self.referee.case(pod.uid());
                let written_off = case.written_off || case.has_lost_write_off(&object.status);
                let lives_anew = case.reborn || written_off || case.is_forgotten();
                let replaced = pod.is_static() && (is_stale || (lives_anew && (is_wanted || !shows_a_process)));
                self.require(replaced, Promise::ObjectOutlastsProcesses, pod, "its object is deleted while it runs");
            }
            _ => {}
        }
    }

    fn process_of(&self, status: &api::ContainerStatus) -> Option<&Container> {
        let id = status.container_id.as_deref()?.strip_prefix("sim://")?;
        self.runtime.processes().find(|each| each.instance.id.as_str() == id)
    }

    fn judge_kill(&mut self, pod: &Pod, hits: impl Fn(&Container) -> bool) {
        let role = |each: &Container| each.pod.container(&each.instance.name).map(|(role, _)| role);
        let works = |each: &&Container| matches!(role(each), Some(Role::App | Role::Init));
        let processes = || self.runtime.processes_of(pod.uid());
        let Some(victim) = processes().find(|each| hits(each)) else { return };
        // Sidecars and ephemeral containers end with the work of a pod that can finish.
        let can_finish = pod.containers().any(|(role, each)| {
            matches!(role, Role::App | Role::Init) && spec::policy(pod, role, each) != RestartPolicy::Always
        });
        let is_idle = can_finish && !processes().any(|each| works(&each));
        let (name, case) = (victim.instance.name.clone(), self.referee.case(pod.uid()));
        case.may_be_stopped |= victim.sick || is_idle;
        case.signalled |= case.evicted;
        let excused = case.may_be_stopped;
        self.require(excused, Promise::NoNeedlessKill, pod, format_args!("{name} is stopped for no reason"));
    }

    fn judge_status(&mut self, pod: &Pod, object: &ObjectRef, new: &api::PodStatus) {
        let Some(old) = self.api.get(&object.uid).map(|object| &object.status) else { return };
        let Some(case) = self.referee.cases.get(pod.uid()) else { return };
        // A static pod's runs are not recovered from its mirror, which anyone can delete.
        let forgotten = pod.is_static() && (case.reborn || case.is_forgotten() || case.has_lost_write_off(old));
        let pairs = || container_statuses(old).filter_map(|old| Some((old, container_status(new, &old.name)?)));
        let runs_on = |status| self.process_of(status).is_some_and(|process| !process.sick);
        let fell = pairs().any(|(old, new)| new.restart_count < old.restart_count) && !forgotten;
        let unready = pairs().any(|(old, new)| old.ready && !new.ready && runs_on(old)) && !case.may_be_stopped;
        let changed = is_final(old) && old.phase != new.phase && !forgotten;
        let early = is_final(new) && self.runtime.processes_of(pod.uid()).next().is_some() && !case.reborn;
        let succeeded = case.evicted && new.phase.as_deref() == Some("Succeeded");
        if !case.late_write {
            self.require(!fell, Promise::RestartCountsNeverFall, pod, "a restart count falls");
            self.require(!unready, Promise::ReadinessIsKept, pod, "a healthy container is no longer ready");
            self.require(!changed, Promise::FinalPhaseIsFinal, pod, format_args!("it turns {:?}", new.phase));
            self.require(!early, Promise::FinalPhaseIsFinal, pod, "it has a final phase and a process");
            self.require(!succeeded, Promise::EvictedPodsFail, pod, "it was evicted and has succeeded");
        }
    }

    pub(crate) fn judge_event(&mut self, event: &Event) {
        let Subject::Pod { uid, .. } = &event.subject else { return };
        self.referee.last_subject = Some(uid.clone());
        self.judge_restart_for_change(event);
        let is_static = self.host.manifests.iter().any(|pod| pod.uid() == uid);
        let case = self.referee.case(uid);
        case.reborn |= is_static && event.reason == "UnexpectedAdmissionError";
        case.written_off |= event.message.starts_with("It cannot be known whether the container started");
        case.may_be_stopped |= case.written_off || event.reason == "DeadlineExceeded";
    }

    /// Each of these follows the event that names its pod.
    pub(crate) fn judge_milestone(&mut self, milestone: &Milestone) {
        if !matches!(milestone, Milestone::Evicted { .. } | Milestone::Preempted { .. } | Milestone::Rejected { .. }) {
            return;
        }
        let Some(uid) = self.referee.last_subject.clone() else { return };
        let Some(pod) = self.core().view(&uid).map(|view| view.pod) else { return };
        if let Milestone::Evicted { signal } = milestone {
            self.judge_memory_eviction(&pod, signal);
        }
        let case = self.referee.case(&uid);
        let Milestone::Rejected { reason } = milestone else {
            case.may_be_stopped = true;
            case.evicted = !pod.is_static();
            case.reborn |= pod.is_static();
            return;
        };
        // A pod that has lost its every record in the runtime may have left no trace of its admission.
        let admitted = case.had_sandbox && !case.reborn && !case.pruned;
        case.reborn |= pod.is_static();
        let unfinished = |it: &Pod| *it.uid() == uid || self.api.get(it.uid()).is_none_or(|it| !is_final(&it.status));
        let pods = self.core().views().map(|view| view.pod).filter(unfinished);
        let asked: i64 = pods.filter_map(|pod| Some(resources::pod_requests(&pod).get(CPU)?.millis())).sum();
        let is_short = self.setup.settings.allocatable.get(CPU).is_none_or(|cpu| asked > cpu.millis());
        self.require(!admitted, Promise::AdmittedStaysAdmitted, &pod, format_args!("it is rejected: {reason}"));
        self.require(is_short || reason != "OutOfcpu", Promise::FinishedPodsHoldNothing, &pod, "it would have fitted");
    }

    /// Notes what dies with the agent.
    pub(crate) fn judge_crash(&mut self) {
        for (uid, case) in &mut self.referee.cases {
            let status = self.api.get(uid).map(|object| &*object.status);
            let checkpoint = self.host.pod_checkpoints.get(uid);
            case.checkpoint_unwritten |=
                case.checkpoint_troubled || case.latest_checkpoint.take().is_some_and(|it| Some(&it) != checkpoint);
            // A termination that has had no effect yet can be forgotten, and a broken disk does not hold an eviction up.
            case.evicted &=
                checkpoint.is_some_and(PodCheckpoint::has_termination) || (case.signalled && !case.checkpoint_troubled);
            for (name, past) in &mut case.pasts {
                let reported = status.and_then(|status| container_status(status, name));
                let shown = reported.and_then(|reported| reported.container_id.as_deref()?.rsplit('/').next());
                past.unreported |= shown.is_none() || shown != past.id.as_ref().map(ContainerId::as_str);
            }
        }
    }
}

fn shares_hardware(one: &Container, other: &Container) -> bool {
    let cpus = |each: &Container| cpu_list::parse(&each.placement.cpus).unwrap_or_default();
    one.devices.iter().any(|device| other.devices.contains(device))
        || (one.placement.exclusive && other.placement.exclusive && !cpus(one).is_disjoint(&cpus(other)))
}
