//! When probes run, and what their results add up to.

use std::time::Duration;

use keelet_model::{
    ContainerId, Failure, FailureKind, RestartPolicy, Role, api,
    event::Severity,
    hash::fnv1a,
    observation::{Run, RunState},
    probe::{ProbeKind, ProbeResult},
};

use super::{Pass, Wait, life::Life, slot::Slot, step::Step};
use crate::{Moment, Now, PodAction, Target, time::seconds};

/// A server that has just started is often a moment from listening, so it is asked again this soon.
const SOON: Duration = Duration::from_secs(1);
/// Probes fall due together, on these beats: waking up costs more than a probe does. A period is a multiple of it.
const GRID: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Probes {
    /// The run that `states` are about.
    run: Option<ContainerId>,
    states: Vec<State>,
    inherited: Option<Inherited>,
}

/// What an earlier agent last reported of a run.
struct Inherited {
    run: ContainerId,
    started: bool,
    ready: bool,
}

struct State {
    kind: ProbeKind,
    due: Moment,
    /// The latest result, and how many times in a row it came.
    streak: Option<(bool, i32)>,
    /// The latest result that reached its threshold.
    verdict: Option<bool>,
}

impl Probes {
    pub(super) fn inherit(&mut self, run: ContainerId, reported: &api::ContainerStatus) {
        self.inherited = Some(Inherited { run, started: reported.started == Some(true), ready: reported.ready });
    }

    fn verdict(&self, run: &ContainerId, kind: ProbeKind) -> Option<bool> {
        let state = self.states.iter().find(|state| state.kind == kind).filter(|_| self.run.as_ref() == Some(run));
        let inherited = self.inherited.as_ref().filter(|inherited| inherited.run == *run);
        state.and_then(|state| state.verdict).or(match kind {
            ProbeKind::Startup => inherited.and_then(|inherited| inherited.started.then_some(true)),
            ProbeKind::Readiness => inherited.map(|inherited| inherited.ready),
            ProbeKind::Liveness => None,
        })
    }

    fn state(&mut self, run: &Run, kind: ProbeKind, probe: &api::Probe, now: Now) -> Option<&mut State> {
        if self.run.as_ref() != Some(&run.id) {
            (self.run, self.states) = (Some(run.id.clone()), Vec::new());
        }
        if !self.states.iter().any(|state| state.kind == kind) {
            let delay = seconds(probe.initial_delay_seconds.unwrap_or(0));
            let mut due = match kind {
                ProbeKind::Readiness => now.after(run.started_at, delay),
                // The kubelet's first turn comes up to a period after the start, and containers rely on that time.
                ProbeKind::Startup | ProbeKind::Liveness => now.after(run.started_at, delay.max(period(probe))),
            };
            // After a restart, the probes of a full node are spread out rather than all run at once.
            if self.inherited.as_ref().is_some_and(|inherited| inherited.run == run.id && inherited.ready) {
                let share = f64::from(fnv1a(run.id.as_str().as_bytes())) / f64::from(u32::MAX);
                due = due.max(now.moment + period(probe).mul_f64(share));
            }
            self.states.push(State { kind, due, streak: None, verdict: None });
        }
        self.states.iter_mut().find(|state| state.kind == kind)
    }
}

impl State {
    /// Says whether the verdict changed.
    fn count(&mut self, passed: bool, probe: &api::Probe) -> bool {
        let times = self.streak.filter(|(last, _)| *last == passed).map_or(1, |(_, times)| times.saturating_add(1));
        self.streak = Some((passed, times));
        let threshold =
            if passed { probe.success_threshold.unwrap_or(1) } else { probe.failure_threshold.unwrap_or(3) };
        times >= threshold && self.verdict.replace(passed) != Some(passed)
    }
}

fn period(probe: &api::Probe) -> Duration {
    seconds(probe.period_seconds.filter(|period| *period > 0).unwrap_or(10))
}

impl Slot {
    fn passes(&self, kind: ProbeKind, container: &api::Container) -> bool {
        let running = self.live().filter(|run| run.state == RunState::Running && !self.awaits_post_start());
        running.is_some_and(|run| kind.of(container).is_none() || self.probes.verdict(&run.id, kind) == Some(true))
    }

    pub(super) fn is_started(&self, container: &api::Container) -> bool {
        self.passes(ProbeKind::Startup, container)
    }

    pub(super) fn is_ready(&self, container: &api::Container) -> bool {
        self.is_started(container) && self.passes(ProbeKind::Readiness, container)
    }
}

impl Pass<'_> {
    pub(super) fn probe(&mut self) {
        if !self.record.holds_resources() && !matches!(self.record.life, Life::Stopping(_)) {
            return;
        }
        let pod = self.record.pod.clone();
        for (_, container) in pod.containers().filter(|(role, _)| matches!(role, Role::App | Role::Sidecar)) {
            for kind in ProbeKind::ALL {
                if let Some(probe) = kind.of(container) {
                    self.probe_one(container, kind, probe);
                }
            }
        }
    }

    fn probe_one(&mut self, container: &api::Container, kind: ProbeKind, probe: &api::Probe) -> Option<()> {
        let slot = self.record.slot(&container.name)?;
        let run = slot.live().filter(|run| run.state == RunState::Running && !slot.awaits_post_start())?;
        let can_kill = self.record.life == Life::Active && !self.record.kills.contains_key(&run.id);
        let applies = match kind {
            ProbeKind::Startup => can_kill && !slot.is_started(container),
            ProbeKind::Liveness => can_kill && slot.is_started(container),
            ProbeKind::Readiness => slot.is_started(container),
        };
        if !applies || (probe.exec.is_some() && self.node.health.runtime_problem().is_some()) {
            return None;
        }
        let step = Step::Probe(container.name.clone(), kind);
        let target = self.record.target(run, self.node.host_ips);
        if self.record.tasks.carry_on(|each| *each == step) {
            return None;
        }
        let Slot { probes, latest, .. } = self.record.slot_mut(&container.name)?;
        let state = probes.state(latest.as_ref()?, kind, probe, self.agenda.now)?;
        if self.agenda.reached(state.due) {
            let (now, next) = (self.agenda.moment(), state.due + period(probe));
            state.due = if next > now { next } else { now + period(probe) }.rounded_up(GRID);
            self.want(step, || PodAction::Probe { target, kind });
        }
        Some(())
    }

    pub(super) fn name_probe_wait(&mut self, role: Role, container: &api::Container) {
        let Some(slot) = self.record.slot(&container.name) else { return };
        if matches!(role, Role::App | Role::Sidecar) && !slot.is_ready(container) {
            let kind = if slot.is_started(container) { ProbeKind::Readiness } else { ProbeKind::Startup };
            self.wait(Wait::Probe(container.name.clone(), kind));
        }
    }

    pub(super) fn probed(&mut self, target: &Target, kind: ProbeKind, result: Result<ProbeResult, &Failure>) {
        let (name, label) = (&target.container, kind.as_str());
        let passed = match result {
            // The probe could not be run, which says nothing about the application.
            Err(failure) if failure.kind == FailureKind::Unavailable => return,
            Err(failure) => {
                let message = format!("{label} probe errored and resulted in unknown state: {failure}");
                return self.container_event(name, Severity::Warning, "Unhealthy", message);
            }
            Ok(ProbeResult::Passed) => true,
            Ok(ProbeResult::Warning(output)) => {
                self.container_event(
                    name,
                    Severity::Warning,
                    "ProbeWarning",
                    format!("{label} probe warning: {output}"),
                );
                true
            }
            Ok(ProbeResult::Failed(output)) => {
                let message = format!("{label} probe failed: {output}");
                self.record.history.incident(self.agenda.now.wall, name, message.clone());
                self.container_event(name, Severity::Warning, "Unhealthy", message);
                false
            }
        };
        self.count_result(target, kind, passed);
    }

    fn count_result(&mut self, target: &Target, kind: ProbeKind, passed: bool) -> Option<()> {
        let (pod, name) = (self.record.pod.clone(), &target.container);
        let (role, container) = pod.container(name)?;
        let probe = kind.of(container)?;
        let Slot { probes, latest, .. } = self.record.slot_mut(name)?;
        let run = latest.as_deref().filter(|run| run.id == target.id && run.state == RunState::Running)?;
        let never_ready = probes.verdict(&run.id, kind).is_none();
        let state = probes.state(run, kind, probe, self.agenda.now)?;
        if kind == ProbeKind::Readiness && never_ready && state.streak.is_none() && !passed {
            state.due = state.due.min(self.agenda.moment() + SOON);
        }
        if !state.count(passed, probe) {
            return None;
        }
        let run = run.clone();
        self.record.status_is_stale = true;
        if !passed && kind != ProbeKind::Readiness && self.record.life == Life::Active {
            let grace = probe.termination_grace_period_seconds.map_or(pod.termination_grace(), seconds);
            let again = role == Role::Sidecar || pod.restart_policy() != RestartPolicy::Never;
            let (probe, sequel) = (kind.as_str().to_lowercase(), if again { ", will be restarted" } else { "" });
            self.kill(&run, grace, again, format!("Container {name} failed {probe} probe{sequel}"));
        }
        Some(())
    }
}
