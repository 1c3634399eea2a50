//! The agent's process: what the driver and the watchers of the real binary do around the core.

use std::{
    cell::{Cell, RefCell},
    panic::{self, AssertUnwindSafe},
    sync::Once,
    time::{Duration, Instant},
};

use keelet_core::{Core, Effect, Input, Moment, Now};
use keelet_model::{
    Source,
    device::{Device, DeviceUpdate},
    node::{NodeObject, PodUpdate},
    observation::{RuntimeHealth, RuntimeInfo, RuntimeUpdate},
};

use crate::{GPU, Promise, Sim, millis, seconds, sim::Happening};

/// More ticks than this at one moment mean that the core asks to be woken for nothing.
const MOST_TICKS: u32 = 20;

pub(crate) struct Agent {
    pub(crate) core: Core,
    started: Duration,
    /// When the watch will have delivered all that it has been sent.
    pub(crate) watch_clear_at: Duration,
    has_listed_pods: bool,
    /// What the monitor last said.
    runtime_up: Option<bool>,
    poll_at: Duration,
    ticks: (Duration, u32),
}

thread_local! {
    static IN_CORE: Cell<bool> = const { Cell::new(false) };
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// The core catches its own panics, so only the hook sees them all.
fn watch_for_panic(call: impl FnOnce()) -> Option<String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(
            move |info| if IN_CORE.get() { PANIC.set(Some(info.to_string())) } else { usual(info) },
        ));
    });
    IN_CORE.set(true);
    let _ = panic::catch_unwind(AssertUnwindSafe(call));
    IN_CORE.set(false);
    PANIC.take()
}

impl Agent {
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.core.next_deadline().map(|moment| self.started.saturating_add(moment.0))
    }
}

impl Sim {
    pub(crate) fn clock(&self) -> Now {
        let started = self.agent.as_ref().map_or(self.now, |agent| agent.started);
        Now { moment: Moment(self.now - started), wall: self.wall() }
    }

    pub(crate) fn start_agent(&mut self) {
        if self.agent.is_some() {
            return;
        }
        self.note(format_args!("the agent starts"));
        self.agents += 1;
        self.note_running_pods();
        self.agent = Some(Agent {
            core: Core::new(self.setup.settings.clone(), self.host.recover(self.setup.placer()), self.clock()),
            started: self.now,
            watch_clear_at: self.now,
            has_listed_pods: false,
            runtime_up: None,
            poll_at: self.now,
            ticks: (self.now, 0),
        });
        self.tell(Input::HostIps(vec![[192, 0, 2, 1].into()]));
        let delay = self.between(1..=20);
        self.schedule(delay, Happening::CheckRuntime);
        self.schedule(seconds(15), Happening::Backstop(self.agents));
        self.read_manifests();
        self.connect_api();
        self.connect_plugin();
    }

    pub(crate) fn tell(&mut self, input: Input) {
        if self.trace.is_some()
            && self.agent.is_some()
            && let Some(text) = describe(&input)
        {
            self.note(format_args!("hears {text}"));
        }
        let now = self.clock();
        let Some(agent) = &mut self.agent else { return };
        if matches!(input, Input::Tick) {
            agent.ticks = (self.now, if agent.ticks.0 == self.now { agent.ticks.1 + 1 } else { 0 });
        }
        let (began, spins) = (self.stopwatch.map(|_| Instant::now()), agent.ticks.1 > MOST_TICKS);
        let panic = watch_for_panic(|| agent.core.handle(now, input));
        self.stopwatch = self.stopwatch.zip(began).map(|(sum, began)| sum + began.elapsed());
        if let Some(message) = panic {
            return self.broke(Promise::NoPanic, message);
        } else if spins {
            return self.broke(Promise::NoSpin, "its deadline does not move on".into());
        }
        if self.setup.audited
            && let Some((uid, [cached, rebuilt])) = self.agent.as_mut().and_then(|agent| agent.core.audit())
        {
            let [cached, rebuilt] = [cached, rebuilt].map(|status| serde_json::json!(status));
            return self.broke(Promise::StatusFollowsRecord, format!("{uid}: it has {cached} in place of {rebuilt}"));
        }
        while let Some(effect) = self.agent.as_mut().and_then(|agent| agent.core.poll_effect()) {
            match effect {
                Effect::Start(op) => self.issue(op),
                Effect::Cancel(op) => self.cancel(op),
                Effect::Event(event) => {
                    self.note(format_args!("event {}: {}", event.reason, event.message));
                    self.judge_event(&event);
                    self.events.push(event);
                }
                Effect::Report(state) => self.reported = *state,
                Effect::Milestone(milestone) => self.judge_milestone(&milestone),
                Effect::RotateLogs(..)
                | Effect::ReleaseObjects(_)
                | Effect::HistoryChanged(_)
                | Effect::Departed(_) => {}
                Effect::AllowShutdown { .. } => self.schedule(millis(100), Happening::Run(Self::power_off)),
            }
        }
    }

    /// The directory is read by one task, so its readings keep their order.
    pub(crate) fn read_manifests(&mut self) {
        let delay = if self.is_unlucky() { self.between(100..=2000) } else { self.between(1..=20) };
        self.schedule(
            delay,
            Happening::Run(|sim| sim.tell(Input::Manifests(Source::File, sim.host.manifests.clone()))),
        );
    }

    /// A watch that has been away resumes where it was, or else lists again.
    pub(crate) fn connect_api(&mut self) {
        let reachable = !self.api.down && self.setup.settings.sources.contains(&Source::Api);
        if !reachable {
            return;
        }
        let Some(agent) = &mut self.agent else { return };
        let is_first = !std::mem::replace(&mut agent.has_listed_pods, true);
        if is_first || self.rng.bool() {
            self.api.unsent.clear();
            self.watch(PodUpdate::Listed(self.api.objects.clone()));
        }
        if is_first {
            let delay = self.between(1..=30);
            self.tell_in(delay, Input::Node(Box::new(NodeObject { uid: "node".into(), ..Default::default() })));
        }
    }

    pub(crate) fn connect_plugin(&mut self) {
        let delay = self.between(1..=50);
        self.schedule(
            delay,
            Happening::Run(|sim| {
                let resource = GPU.into();
                let device = |id: &str| (id.into(), Device { healthy: true, ..Device::default() });
                sim.tell(Input::Devices(match sim.host.plugin_down {
                    true => DeviceUpdate::Lost { resource },
                    false => DeviceUpdate::Offered { resource, devices: ["gpu0", "gpu1"].map(device).into() },
                }));
            }),
        );
    }

    pub(crate) fn check_runtime(&mut self) {
        let up = !self.runtime.down;
        if self.agent.as_mut().is_none_or(|agent| agent.runtime_up.replace(up) == Some(up)) {
            return;
        }
        self.tell(Input::Runtime(RuntimeUpdate::Health(match up {
            true => RuntimeHealth::Up(RuntimeInfo { name: "sim".into(), ..Default::default() }),
            false => RuntimeHealth::Down("/run/containerd/containerd.sock: connection refused".into()),
        })));
        self.relist();
    }

    /// A listing is a little old by the time that it is heard. One that fails is tried again.
    pub(crate) fn relist(&mut self) {
        if self.runtime.down || self.agent.as_ref().is_none_or(|agent| agent.runtime_up != Some(true)) {
            return;
        }
        if self.is_unlucky() {
            return self.schedule(seconds(1), Happening::Relist(self.agents));
        }
        let delay = self.between(1..=20);
        self.tell_in(delay, Input::Runtime(RuntimeUpdate::Listed(self.runtime.list())));
    }

    /// Without events the monitor lists each second. Only the listings that show something new are played.
    pub(crate) fn poll_soon(&mut self) {
        let delay = self.between(1..=1000);
        if let Some(agent) = self.agent.as_mut().filter(|agent| agent.poll_at <= self.now) {
            agent.poll_at = self.now + delay;
            self.schedule(delay, Happening::Relist(self.agents));
        }
    }
}

fn describe(input: &Input) -> Option<String> {
    Some(match input {
        Input::Tick | Input::Done(..) | Input::HostIps(_) => return None,
        Input::Pods(PodUpdate::Listed(objects)) => {
            format!("the API's list {:?}", objects.iter().map(|each| each.pod.uid().as_str()).collect::<Vec<_>>())
        }
        Input::Pods(PodUpdate::Changed(object)) => {
            let deleting =
                object.pod.meta().deletion_grace_period_seconds.map(|grace| format!(", deleting in {grace}"));
            let phase = object.status.phase.as_deref().unwrap_or_default();
            format!("of object {}: {phase}{}", object.pod.uid(), deleting.unwrap_or_default())
        }
        Input::Pods(PodUpdate::Deleted(object)) => format!("that object {} is gone", object.pod.uid()),
        Input::Runtime(RuntimeUpdate::Listed(pods)) => {
            format!("the runtime's list {:?}", pods.keys().map(|uid| uid.as_str()).collect::<Vec<_>>())
        }
        Input::Runtime(RuntimeUpdate::Hint(uid)) => format!("a hint about {uid}"),
        Input::Runtime(RuntimeUpdate::Health(RuntimeHealth::Up(_))) => "that the runtime is up".into(),
        Input::Devices(DeviceUpdate::Offered { .. }) => "the plugin's devices".into(),
        Input::Node(_) => "of the Node".into(),
        other => format!("{other:?}"),
    })
}
