//! One node in virtual time: the queue of what is about to happen, and the loop that makes it happen.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, time::Duration};

use fastrand::Rng;
use keelet_core::{CoreSettings, EvictionSettings, Input, NodeState, Outcome};
use keelet_model::{
    ContainerId, Failure, Quantity, Source, Timestamp,
    event::Event,
    eviction::{Amount, Signal, Threshold},
    node::PodUpdate,
    observation::RuntimeUpdate,
    topology::{Cpu, NumaNode, Topology},
};
use keelet_placement::{Placer, ReservedCpus, StaticCpus};

use crate::{
    Flavour, MIB,
    agent::Agent,
    calls::{CallId, Calls},
    millis,
    referee::{Promise, Referee},
    seconds,
    world::{api::Api, host::Host, runtime::Runtime},
};

/// How often the monitor lists the runtime when nothing prompts it.
const BACKSTOP: Duration = seconds(15);
/// The wall clock at the start of a run.
const EPOCH: Duration = seconds(1_800_000_000);

/// How the node is configured.
#[derive(Clone)]
pub struct Setup {
    pub settings: CoreSettings,
    pub flavour: Flavour,
    /// The CPU manager's policy is `static`.
    pub static_cpus: bool,
    /// Every cached status is checked against a rebuild after each input, which makes a run several times slower.
    pub audited: bool,
}

pub struct Sim {
    pub(crate) now: Duration,
    /// The wall clock's reading when `now` was zero. A clock step changes it.
    pub(crate) wall_origin: Duration,
    pub(crate) rng: Rng,
    queue: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    pub(crate) setup: Setup,

    pub(crate) agent: Option<Agent>,
    /// Counts the agents that have started.
    pub(crate) agents: u32,
    pub(crate) calls: Calls,
    pub(crate) runtime: Runtime,
    pub(crate) api: Api,
    pub(crate) host: Host,
    pub(crate) shutting_down: bool,

    /// Of a thousand calls or messages, how many meet with trouble.
    pub(crate) fault_rate: u32,
    /// Counts the moments at which a crash could make a difference, and names the one at which it comes.
    pub(crate) steps: u32,
    pub(crate) crash_at: Option<u32>,

    pub(crate) referee: Referee,
    pub(crate) reported: NodeState,
    pub(crate) events: Vec<Event>,
    pub(crate) trace: Option<String>,
    /// The real time that the core has taken, if that is being measured.
    pub(crate) stopwatch: Option<Duration>,
}

pub(crate) enum Happening {
    Apply(CallId),
    Acknowledge(CallId, Result<Outcome, Failure>),
    Expire(CallId),
    Exit(ContainerId, i32),
    /// Each of these three is for the agent of that number only.
    Tell(u32, Input),
    Relist(u32),
    Backstop(u32),
    CheckRuntime,
    Run(fn(&mut Sim)),
}

/// Four CPUs and 4 GiB of memory, with an API server and a manifest directory.
impl Default for Setup {
    fn default() -> Self {
        let hard = |signal, mebibytes| {
            let below = Amount::Exact(Quantity::from_bytes(mebibytes * MIB));
            Threshold { signal, below, grace: None, minimum_reclaim: None }
        };
        let allocatable = [("cpu", 4), ("memory", 4 << 30), ("ephemeral-storage", 8 << 30), ("pods", 110)];
        let settings = CoreSettings {
            node_name: "node".into(),
            sources: [Source::Api, Source::File].into(),
            allocatable: allocatable.map(|(name, amount)| (name.into(), Quantity::from_units(amount))).into(),
            eviction: EvictionSettings {
                thresholds: vec![hard(Signal::Memory, 100), hard(Signal::NodeFsBytes, 500)],
                pressure_transition: seconds(10),
                max_pod_grace: Some(seconds(5)),
                storage_check_period: Some(seconds(10)),
                stalls: None,
            },
            shutdown_groups: [(0, seconds(10)), (2_000_000_000, seconds(5))].into(),
            ..CoreSettings::default()
        };
        Self { settings, flavour: Flavour::default(), static_cpus: false, audited: false }
    }
}

impl Setup {
    pub(crate) fn placer(&self) -> Placer {
        if !self.static_cpus {
            return Placer::default();
        }
        let cpus = (0..5).map(|core| (core, Cpu { core, ..Cpu::default() })).collect();
        let static_cpus = Some(StaticCpus { reserved: ReservedCpus::Count(1), options: Default::default() });
        let settings = keelet_placement::PlacementSettings { static_cpus, ..Default::default() };
        Placer::new(settings, Topology { cpus, numa_nodes: [(0, NumaNode::default())].into() })
            .expect("a valid machine")
    }
}

impl Sim {
    /// A node that has just come up, with no pods.
    pub fn new(mut setup: Setup, seed: u64, traced: bool) -> Self {
        setup.settings.pinned_resources.extend(setup.static_cpus.then_some("cpu"));
        let mut sim = Self {
            now: Duration::ZERO,
            wall_origin: EPOCH,
            rng: Rng::with_seed(seed),
            queue: BTreeMap::new(),
            scheduled: 0,
            setup,
            agent: None,
            agents: 0,
            calls: Calls::default(),
            runtime: Runtime::default(),
            api: Api::default(),
            host: Host::default(),
            shutting_down: false,
            fault_rate: 0,
            steps: 0,
            crash_at: None,
            referee: Referee::default(),
            reported: NodeState::default(),
            events: Vec::new(),
            trace: traced.then(String::new),
            stopwatch: None,
        };
        sim.runtime.flavour = sim.setup.flavour;
        sim.runtime.pull("pause");
        sim.runtime.pull("app");
        sim.start_agent();
        sim.pass(millis(200));
        sim.steps = 0;
        sim
    }

    /// Lets time pass, unless a promise has been broken.
    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.referee.violation.is_none() {
            self.send_news();
            let tick = self.agent.as_ref().and_then(Agent::deadline).map(|at| at.max(self.now));
            let next = self.queue.first_key_value().map(|((at, _), _)| *at);
            let Some(at) = tick.into_iter().chain(next).min().filter(|at| *at <= end) else { break };
            self.now = at;
            if next != Some(at) {
                self.tell(Input::Tick);
            } else if let Some((_, happening)) = self.queue.pop_first() {
                self.happen(happening);
            }
            if self.crash_at.take_if(|step| *step <= self.steps).is_some() {
                self.crash(millis(50));
            }
        }
        self.now = end;
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Apply(call) => self.apply(call),
            Happening::Acknowledge(call, result) => self.acknowledge(call, result),
            Happening::Expire(call) => self.expire(call),
            Happening::Exit(id, code) => self.exit(&id, code),
            Happening::Tell(agent, input) if agent == self.agents => self.tell(input),
            Happening::Relist(agent) if agent == self.agents => self.relist(),
            Happening::Backstop(agent) if agent == self.agents => {
                self.relist();
                self.schedule(BACKSTOP, Happening::Backstop(agent));
            }
            Happening::Tell(..) | Happening::Relist(_) | Happening::Backstop(_) => {}
            Happening::CheckRuntime => self.check_runtime(),
            Happening::Run(action) => action(self),
        }
    }

    /// Passes the world's changes on to the agent's watch and monitor.
    fn send_news(&mut self) {
        if !self.api.down {
            for update in std::mem::take(&mut self.api.unsent) {
                self.watch(update);
            }
        }
        while let Some(uid) = self.runtime.changed.pop() {
            if self.runtime.flavour == Flavour::Docker {
                self.poll_soon();
            } else if !self.runtime.down && !self.is_unlucky() {
                let delay = self.between(1..=5);
                self.tell_in(delay, Input::Runtime(RuntimeUpdate::Hint(uid)));
            }
        }
    }

    /// The watch can lag, but keeps its order.
    pub(crate) fn watch(&mut self, update: PodUpdate) {
        let lag = if self.is_unlucky() { self.between(100..=5000) } else { self.between(1..=10) };
        let Some(agent) = &mut self.agent else { return };
        agent.watch_clear_at = agent.watch_clear_at.max(self.now + lag);
        let delay = agent.watch_clear_at - self.now;
        self.tell_in(delay, Input::Pods(update));
    }

    pub(crate) fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.queue.insert((self.now.saturating_add(delay), self.scheduled), happening);
    }

    pub(crate) fn tell_in(&mut self, delay: Duration, input: Input) {
        self.schedule(delay, Happening::Tell(self.agents, input));
    }

    /// So many milliseconds.
    pub(crate) fn between(&mut self, range: RangeInclusive<u64>) -> Duration {
        millis(self.rng.u64(range))
    }

    pub(crate) fn is_unlucky(&mut self) -> bool {
        self.fault_rate > 0 && self.rng.u32(..1000) < self.fault_rate
    }

    pub(crate) fn wall(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + (self.wall_origin + self.now)
    }

    pub(crate) fn note(&mut self, line: fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            *trace += &format!("{:9.3} {line}\n", self.now.as_secs_f64());
        }
    }

    /// Only the first broken promise counts: the run ends there.
    pub(crate) fn broke(&mut self, promise: Promise, how: String) {
        self.note(format_args!("BROKEN {promise:?}: {how}"));
        self.referee.violation.get_or_insert(crate::Violation { promise, how });
    }
}
