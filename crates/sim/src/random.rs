//! Runs in which a seed chooses the node, its workload and its troubles.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use fastrand::Rng;
use keelet_core::{OfflineSettings, StallSettings};
use keelet_model::{Quantity, Source, pull_access::Verification, resources::CPU};

use crate::{
    Fate, Flavour, Setup, Sim, Violation, millis, seconds,
    spec::{PRIVATE_IMAGE, RESTART_ALL},
};

/// One seed in so many runs a crowd of up to `MOST_PODS`, which takes some twenty times as long as the usual four.
const CROWD_PERIOD: u64 = 256;
const MOST_PODS: usize = 30;
/// One seed in so many has its statuses audited. It is odd, so that some crowds are audited too.
const AUDIT_PERIOD: u64 = 31;
/// One seed in so many has some of keelet's own features on.
const EXTENSION_PERIOD: u64 = 3;
const STATIC_POD: &str = "s";
/// The calls that can fail for one pod until all trouble ends.
const LASTING_FAILURES: [&str; 12] = [
    "Inspect",
    "RunSandbox",
    "StopSandbox",
    "RemoveSandbox",
    "CreateContainer",
    "StopContainer",
    "RemoveContainer",
    "Probe",
    "TearDownVolumes",
    "RemoveCgroup",
    "WriteCheckpoint",
    "WriteStatus",
];

/// `None` if every promise was kept.
pub fn run_seed(seed: u64) -> Option<Violation> {
    play(seed, false).referee.violation
}

/// The same run, with all that happened in it.
pub fn replay(seed: u64) -> (Option<Violation>, String) {
    let sim = play(seed, true);
    (sim.referee.violation, sim.trace.unwrap_or_default())
}

/// The seeds that fail, in order.
pub fn run_seeds(seeds: Range<u64>, threads: usize) -> Vec<(u64, Violation)> {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end);
        own.filter_map(|seed| Some((seed, run_seed(seed)?))).collect::<Vec<_>>()
    };
    let mut failures: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("the model does not panic")).collect()
    });
    failures.sort_by_key(|(seed, _)| *seed);
    failures
}

fn play(seed: u64, traced: bool) -> Sim {
    let mut dice = Dice(Rng::with_seed(seed));
    let mut setup =
        Setup { static_cpus: dice.one_in(4), audited: seed.is_multiple_of(AUDIT_PERIOD), ..Setup::default() };
    setup.flavour = dice.pick([Flavour::Containerd, Flavour::Containerd, Flavour::Docker]);
    // Short waits keep a run short, and let a call time out while its pod is still busy.
    setup.settings.runtime_timeout = seconds(5);
    setup.settings.longest_crash_back_off = seconds(15);
    setup.settings.images.min_age = seconds(1);
    setup.settings.images.parallel_pulls = if dice.one_in(2) { 1 } else { usize::MAX };
    setup.settings.images.verification = dice.one_in(2).then_some(Verification::UnlessPreloaded);
    if dice.one_in(12) {
        setup.settings.sources.remove(&Source::Api);
    }
    // A second set of dice, so that a seed with the extensions off is the run that it would be without them.
    let mut extensions = Some(Dice(Rng::with_seed(!seed))).filter(|_| seed.is_multiple_of(EXTENSION_PERIOD));
    if let Some(dice) = &mut extensions {
        setup.settings.crash_back_off_floor = seconds(2);
        setup.settings.offline =
            (!dice.one_in(4)).then_some(OfflineSettings { wait: seconds(2), max_age: seconds(3600) });
        setup.settings.eviction.stalls = dice.one_in(2).then_some(StallSettings { percent: 40, period: seconds(3) });
    }
    let is_crowded = seed % CROWD_PERIOD == 1;
    let api_pods = if is_crowded { dice.0.usize(8..MOST_PODS) } else { 3 };
    if is_crowded {
        setup.settings.allocatable.insert(CPU.into(), Quantity::from_units(24));
    }
    let (flavour, static_cpus) = (setup.flavour, setup.static_cpus);
    let mut sim = Sim::new(setup, dice.0.u64(..), traced);
    sim.note(format_args!("seed {seed}: {flavour:?}, static CPUs: {static_cpus}"));
    sim.fault_rate = dice.pick([0, 20, 60, 200]);
    let mut workload = Workload { manifests: [dice.pod(STATIC_POD), dice.pod(STATIC_POD)], api_pods, dice, extensions };
    if is_crowded {
        workload.add_crowd(&mut sim);
    }
    workload.add_pod(&mut sim);
    for _ in 0..workload.dice.0.u32(2..if is_crowded { 40 } else { 10 }) {
        let most = workload.dice.pick([30, 300, 300, 3000, 12_000]);
        let pause = millis(workload.dice.0.u64(..most));
        sim.pass(pause);
        if workload.dice.one_in(2) {
            workload.use_node(&mut sim)
        } else {
            workload.make_trouble(&mut sim)
        }
        workload.try_extensions(&mut sim);
    }
    sim.pass(workload.dice.time());
    sim.finish();
    sim
}

struct Dice(Rng);

struct Workload {
    dice: Dice,
    /// `None` if they are off.
    extensions: Option<Dice>,
    /// Two versions of the static pod, so that an earlier one can come back.
    manifests: [String; 2],
    /// How many names the API server's pods choose from.
    api_pods: usize,
}

impl Workload {
    fn add_pod(&mut self, sim: &mut Sim) {
        if self.dice.one_in(3) || !sim.setup.settings.sources.contains(&Source::Api) {
            sim.write_manifest(&self.manifests[self.dice.0.usize(..2)]);
        } else {
            let number = self.dice.0.usize(..self.api_pods);
            sim.create(&self.api_pod(number));
        }
    }

    fn api_pod(&mut self, number: usize) -> String {
        let text = self.dice.pod(&format!("p{number}"));
        let Some(dice) = &mut self.extensions else { return text };
        let is_steady =
            !text.contains("restart=Never") && !text.contains("restart=OnFailure") && !text.contains("rule=");
        let mut words = dice.words(&[("tolerate", 2), ("backoff=1", 4)]);
        words += dice.pick(["", "", " offline=always", " offline=always", " offline=never"]);
        words += match dice.pick(["", " follow=SIGHUP", " follow=restart", " follow=SIGHUP,restart"]) {
            reaction if is_steady || !reaction.contains("restart") => reaction,
            _ => "",
        };
        text.replacen(" restart=", &format!("{words} restart="), 1)
    }

    fn try_extensions(&mut self, sim: &mut Sim) {
        let Some(dice) = &mut self.extensions else { return };
        let name = format!("p{}", dice.0.usize(..self.api_pods));
        sim.pass(millis(dice.pick([0, 50, 1000, 4000])));
        match dice.0.u8(..12) {
            0..4 => sim.change_config_map(&name, dice.pick(["data", "variables"])),
            4 | 5 => {
                sim.stop_api(seconds(3) + dice.time() * 2);
                sim.reboot(dice.time(), dice.time());
            }
            6 => {
                sim.stop_api(seconds(3) + dice.time() * 2);
                sim.crash(dice.time());
            }
            7 if sim.setup.settings.eviction.stalls.is_some() => sim.use_cache(4090),
            8 => sim.thrash(dice.time()),
            _ => {}
        }
    }

    fn add_crowd(&mut self, sim: &mut Sim) {
        if !sim.setup.settings.sources.contains(&Source::Api) {
            return;
        }
        for number in 0..self.api_pods {
            sim.create(&self.api_pod(number));
            sim.pass(millis(self.dice.pick([0, 0, 20, 300])));
        }
    }

    fn some_pod(&mut self, sim: &Sim) -> String {
        let pods = sim.api.objects.iter().map(|object| &object.pod).chain(&sim.host.manifests);
        self.dice.0.choice(pods.collect::<Vec<_>>()).map_or(STATIC_POD, |pod| pod.name()).to_owned()
    }

    fn use_node(&mut self, sim: &mut Sim) {
        let name = self.some_pod(sim);
        let pod = sim.api.named(&name).map(|object| object.pod.clone()).filter(|pod| pod.mirror_of().is_none());
        let size = pod.as_ref().and_then(|pod| pod.container("main")?.1.resources.clone()).unwrap_or_default();
        let resizable = size.requests.is_some_and(|it| it.contains_key(CPU)) && size.limits.is_none();
        let has_own_size = pod.as_ref().is_some_and(|pod| pod.spec().resources.is_some());
        match self.dice.0.u8(..14) {
            0 | 1 => sim.delete(&name),
            2 => sim.delete_object(&name, self.dice.pick([None, Some(0), Some(0), Some(1)])),
            3 if pod.is_some() => sim.edit(&name, self.dice.pick(["main image=other", "main image=app"])),
            4 if pod.is_some_and(|pod| pod.container("debug").is_none()) => {
                sim.edit(&name, self.dice.pick(["debug", "debug runs=1"]));
            }
            5 | 6 if has_own_size => {
                sim.edit(&name, self.dice.pick(["pod limit=1300Mi", "pod limit=1500Mi", "pod limit=9Gi"]));
            }
            5..8 if resizable => sim.edit(&name, self.dice.pick(["main cpu=100m", "main cpu=3", "main cpu=9"])),
            8 => sim.write_manifest(&self.manifests[self.dice.0.usize(..2)]),
            _ => self.add_pod(sim),
        }
    }

    fn make_trouble(&mut self, sim: &mut Sim) {
        let (name, dice) = (self.some_pod(sim), &mut self.dice);
        match dice.0.u8(..27) {
            0..3 => sim.crash(dice.time()),
            3..6 => sim.crash_at = Some(sim.steps + dice.0.u32(1..20)),
            6 | 7 => sim.reboot(dice.time(), dice.time()),
            8 | 9 => sim.stop_runtime(dice.time()),
            10 | 11 => sim.stop_api(dice.time() * 2),
            12 => sim.stop_plugin(dice.time()),
            13 => sim.kill_sandbox(&name),
            14 => sim.kill_process(&name),
            15 => sim.lose_track(&name),
            16 | 17 => sim.prune(),
            18 => sim.step_clock(dice.pick([-86_400, -30, 30, 86_400])),
            19 => sim.use_memory(dice.pick([3500, 4090])),
            20 => sim.use_disk(dice.pick([7600, 9400])),
            21 => sim.change_config_map(&name, "data"),
            22..25 => {
                let call = dice.pick(LASTING_FAILURES);
                sim.decree(
                    call,
                    &name,
                    if call == "RemoveSandbox" { Fate::NotFound } else { Fate::Fails("it is stuck") },
                );
            }
            _ if sim.shutting_down => sim.cancel_shutdown(),
            _ => sim.shut_down(),
        }
    }
}

impl Dice {
    fn one_in(&mut self, count: u32) -> bool {
        self.0.u32(..count) == 0
    }

    fn pick<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        options[self.0.usize(..N)]
    }

    fn time(&mut self) -> Duration {
        let most = self.pick([100, 2000, 10_000]);
        millis(self.0.u64(1..most))
    }

    /// Each of the words, with a chance of one in so many.
    fn words(&mut self, words: &[(&str, u32)]) -> String {
        words.iter().filter(|(_, rarity)| self.one_in(*rarity)).flat_map(|(word, _)| [" ", word]).collect()
    }

    /// Whatever it does at first, it ends up running steadily or finished.
    fn pod(&mut self, name: &str) -> String {
        let policy = self.pick(["Always", "OnFailure", "Never"]);
        let mut text = format!("{name} restart={policy} grace={}", self.pick([0, 3, 8]));
        text += &self.words(&[("volume", 2), ("hostnet", 8)]);
        if name != STATIC_POD {
            text += &self.words(&[("claim", 6), ("critical", 8), ("finalizer", 12), ("deadline=6", 16)]);
        }
        // A pod's own resources rule out exclusive CPUs, and the model lets a container inherit all limits or none.
        let has_own_size = name != STATIC_POD && self.one_in(10);
        if has_own_size {
            text += " limit=1400Mi";
        }
        let has_secret = name != STATIC_POD && self.one_in(4);
        if has_secret {
            text += self.pick([" secret=a", " secret=b"]);
        }
        // One pod in five has containers with a restart policy or a rule of their own.
        let has_own_policies = self.one_in(5);
        if self.one_in(if has_own_policies { 2 } else { 4 }) {
            text += &format!(" | init runs={}", self.pick([0, 2]));
            text += &self.words(&[("crashes=1", 5), ("oom=1", 10)]);
            if !has_own_size {
                text += &self.words(&[("gpu=1", 10)]);
            }
            if has_own_policies && self.one_in(2) {
                text += &format!(" restart={}{}", self.pick(["OnFailure", "Never"]), self.rule());
            }
        }
        if self.one_in(if has_own_policies { 3 } else { 6 }) {
            text += &format!(" | side{}", self.habits());
            if has_own_policies {
                text += &self.rule();
            }
        }
        for name in ["main", "more"].into_iter().take(if has_own_policies { 2 } else { self.pick([1, 1, 1, 1, 2]) }) {
            let own = if has_own_policies {
                self.pick([None, Some("Always"), Some("OnFailure"), Some("Never")])
            } else {
                None
            };
            let size = self.pick(["", " cpu=500m", " cpu=2500m", " cpu=1 resize=RestartContainer", " exclusive=2"]);
            // Only a pod that may restart its containers can ask for that on a resize.
            let size = if policy == "Never" && size.contains("resize") { " cpu=1" } else { size };
            let size = if has_own_size && size.contains("exclusive") { "" } else { size };
            text += &format!(" | {name}{size}{}", self.habits());
            text += &self.words(&[("image=other", 5), ("pull=Always", 12), ("uses=600", 4)]);
            if !has_own_size {
                text += &self.words(&[("gpu=1", 6)]);
            }
            if has_secret {
                text += &format!(" image={PRIVATE_IMAGE}");
            }
            if let Some(own) = own {
                text += &format!(" restart={own}{}", self.rule());
            }
            let policy = own.unwrap_or(policy);
            if policy != "Always" && !self.one_in(3) {
                let code = if policy == "Never" { self.pick([0, 0, 2]) } else { 0 };
                text += &format!(" runs={} exit={code}", self.pick([0, 1, 6]));
            }
        }
        text
    }

    /// Perhaps a rule, and a crash that it matches.
    fn rule(&mut self) -> String {
        match self.pick([None, Some("Restart"), Some(RESTART_ALL)]) {
            Some(action) => format!(" rule={action} crashes={}", self.pick([1, 1, 2])),
            None => String::new(),
        }
    }

    fn habits(&mut self) -> String {
        let probes = self.words(&[("readiness", 8), ("startup", 16), ("liveness", 16), ("liveness sick=1", 16)]);
        let hooks = self.words(&[("poststart", 10), ("prestop", 8), ("hook=4", 4)]);
        probes + &hooks + &self.words(&[("crashes=2", 8), ("lingers=2", 4), ("lingers=60", 8)])
    }
}
