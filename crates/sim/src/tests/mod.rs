//! Scripted scenarios. The referee watches each of them, and each ends with every pod deleted and nothing left.

mod contract;
mod devices;
mod eviction;
mod explanations;
mod extensions;
mod field_failures;
mod late_calls;
mod lifecycle;
mod operations;
mod pull_ahead;
mod pull_verification;
mod recovery;
mod resources;
mod restart_rules;
mod static_pods;

use std::time::Duration;

use keelet_model::{api, items};

use crate::{Fate, Flavour, Setup, Sim, calls::describe_status, millis, seconds};

const FOR_EVER: Duration = Duration::MAX;

/// Plays the script undisturbed, and then once for each of its steps, with the agent killed at that step.
fn crashing_everywhere(script: impl Fn(&mut Sim)) {
    crashing_everywhere_on(Setup::default(), script);
}

fn crashing_everywhere_on(setup: Setup, script: impl Fn(&mut Sim)) {
    let steps = play(&setup, None, &script);
    for step in 1..=steps {
        play(&setup, Some(step), &script);
    }
}

/// For what only an agent that has seen it all can be expected to say or do.
fn undisturbed(script: impl Fn(&mut Sim)) {
    play(&Setup::default(), None, &script);
}

/// Returns the number of steps. A run that fails is played again for its trace.
fn play(setup: &Setup, crash_at: Option<u32>, script: &impl Fn(&mut Sim)) -> u32 {
    let attempt = |traced| {
        let mut sim = Sim::new(Setup { audited: crash_at.is_none(), ..setup.clone() }, 0, traced);
        sim.crash_at = crash_at;
        let steps = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            script(&mut sim);
            let steps = sim.steps;
            sim.finish();
            assert_eq!(sim.violation(), None);
            steps
        }));
        steps.map_err(|_| sim.trace.unwrap_or_default())
    };
    let steps = attempt(false).or_else(|_| attempt(true));
    steps.unwrap_or_else(|trace| panic!("{trace}\nfailed with a crash at step {crash_at:?}"))
}

impl Sim {
    #[track_caller]
    fn until(&mut self, timeout: Duration, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now + timeout;
        while self.agent.is_none() || !holds(self) {
            assert_eq!(self.violation(), None);
            assert!(self.now < deadline, "it did not come about within {timeout:?}");
            self.pass(millis(100));
        }
    }

    /// Waits until the API server shows a status that begins so, such as `Running, main/0 running ready`.
    #[track_caller]
    fn shows(&mut self, name: &str, status: &str) {
        self.until(seconds(120), |sim| sim.status(name).starts_with(status));
    }

    fn status(&self, name: &str) -> String {
        self.api.named(name).map_or("gone".into(), |object| describe_status(&object.status))
    }

    fn condition(&self, name: &str, kind: &str) -> Option<&api::PodCondition> {
        items(&self.api.named(name)?.status.conditions).iter().find(|condition| condition.type_ == kind)
    }

    fn node_is(&self, kind: &str) -> bool {
        self.reported.conditions.iter().any(|condition| condition.kind == kind && condition.status)
    }

    /// The names of the pod's containers that have a process.
    fn running(&self, name: &str) -> Vec<&str> {
        self.runtime.processes().filter(|each| each.pod.name() == name).map(|each| &*each.instance.name).collect()
    }

    fn waits_for(&self, name: &str, words: &str) -> bool {
        let name = keelet_model::PodName { namespace: "default".into(), name: name.into() };
        let explanation = self.core().explain(&name, self.clock());
        explanation.is_some_and(|found| found.pod.waiting_for.iter().any(|waiting| waiting.what.contains(words)))
    }

    fn count(&self, call: &str) -> u32 {
        self.calls.counts.get(call).copied().unwrap_or_default()
    }

    /// Creates the pod and waits until it is ready.
    #[track_caller]
    fn run(&mut self, text: &str) {
        self.create(text);
        let name = text.split_whitespace().next().unwrap();
        self.until(seconds(60), |sim| sim.condition(name, "Ready").is_some_and(|ready| ready.status == "True"));
    }
}

#[test]
fn seeded_runs_keep_every_promise() {
    let threads = std::thread::available_parallelism().map_or(1, Into::into);
    let failures = crate::run_seeds(0..2000, threads);
    if let Some((seed, violation)) = failures.first() {
        let (_, trace) = crate::replay(*seed);
        panic!("{trace}\n{} seeds failed. {violation}\nReplay: cargo run -p keelet-sim -- {seed}", failures.len());
    }
}

/// Each of these has broken a promise.
#[test]
fn seeds_with_rare_orders_keep_every_promise() {
    for seed in [115_000, 5_121_982, 5_141_681, 5_376_380] {
        assert_eq!(crate::run_seed(seed), None, "seed {seed}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(crate::replay(7), crate::replay(7));
    assert_ne!(crate::replay(7), crate::replay(8));
}
