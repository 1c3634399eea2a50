//! When probes run, and what their results add up to.

use std::time::Duration;

use keelet_model::{
    ContainerId, ContainerSpec, Failure, FailureKind, Role, api,
    event::Severity,
    hash::fnv1a,
    observation::{ContainerInstance, InstanceState},
    probe::{ProbeKind, ProbeResult},
};

use super::{PodSync, Wait, container_record::ContainerRecord, lifecycle::Lifecycle, step::Step};
use crate::{ContainerTarget, Moment, Now, PodAction, time::seconds};

/// A server that has just started is often a moment from listening, so it is asked again this soon.
const SOON: Duration = Duration::from_secs(1);
/// Probes fall due together, on these beats: waking up costs more than a probe does. A period is a multiple of it.
const GRID: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Probes {
    /// The instance that `states` are about.
    instance: Option<ContainerId>,
    states: Vec<State>,
    inherited: Option<Inherited>,
}

/// What an earlier agent last reported of an instance.
struct Inherited {
    instance: ContainerId,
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
    pub(super) fn inherit(&mut self, instance: ContainerId, reported: &api::ContainerStatus) {
        self.inherited = Some(Inherited { instance, started: reported.started == Some(true), ready: reported.ready });
    }

    fn verdict(&self, instance: &ContainerId, kind: ProbeKind) -> Option<bool> {
        let is_tracked = self.instance.as_ref() == Some(instance);
        let state = self.states.iter().find(|state| is_tracked && state.kind == kind);
        let inherited = self.inherited.as_ref().filter(|inherited| inherited.instance == *instance);
        state.and_then(|state| state.verdict).or(match kind {
            ProbeKind::Startup => inherited.and_then(|inherited| inherited.started.then_some(true)),
            ProbeKind::Readiness => inherited.map(|inherited| inherited.ready),
            ProbeKind::Liveness => None,
        })
    }

    /// Whether the latest probe of this kind failed.
    pub(super) fn is_failing(&self, kind: ProbeKind) -> bool {
        self.states.iter().any(|state| state.kind == kind && state.streak.is_some_and(|(passed, _)| !passed))
    }

    fn state(&mut self, instance: &ContainerInstance, kind: ProbeKind, probe: &api::Probe, now: Now) -> &mut State {
        if self.instance.as_ref() != Some(&instance.id) {
            self.instance = Some(instance.id.clone());
            self.states = Vec::new();
        }
        let index = self.states.iter().position(|state| state.kind == kind).unwrap_or(self.states.len());
        if index == self.states.len() {
            let delay = seconds(probe.initial_delay_seconds.unwrap_or(0));
            let mut due = match kind {
                ProbeKind::Readiness => now.after(instance.started_at, delay),
                // The kubelet's first turn comes up to a period after the start, and containers rely on that time.
                ProbeKind::Startup | ProbeKind::Liveness => now.after(instance.started_at, delay.max(period(probe))),
            };
            // After a restart, the probes of a full node are spread out rather than all run at once.
            if self.inherited.as_ref().is_some_and(|inherited| inherited.instance == instance.id && inherited.ready) {
                let share = f64::from(fnv1a(instance.id.as_str().as_bytes())) / f64::from(u32::MAX);
                due = due.max(now.moment + period(probe).mul_f64(share));
            }
            self.states.push(State { kind, due, streak: None, verdict: None });
        }
        &mut self.states[index]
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

impl ContainerRecord {
    /// The instance that runs and is past its `postStart` hook.
    fn probeable(&self) -> Option<&ContainerInstance> {
        self.live().filter(|instance| instance.state == InstanceState::Running && !self.awaits_post_start())
    }

    fn passes(&self, kind: ProbeKind, container: &ContainerSpec) -> bool {
        self.probeable().is_some_and(|instance| {
            kind.of(container).is_none() || self.probes.verdict(&instance.id, kind) == Some(true)
        })
    }

    pub(super) fn is_started(&self, container: &ContainerSpec) -> bool {
        self.passes(ProbeKind::Startup, container)
    }

    pub(super) fn is_ready(&self, container: &ContainerSpec) -> bool {
        self.is_started(container) && self.passes(ProbeKind::Readiness, container)
    }
}

impl PodSync<'_> {
    pub(super) fn probe(&mut self) {
        if !self.record.holds_resources() && !matches!(self.record.lifecycle(), Lifecycle::Stopping(_)) {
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

    fn probe_one(&mut self, container: &ContainerSpec, kind: ProbeKind, probe: &api::Probe) {
        let Some(container_record) = self.record.container_record(&container.name) else { return };
        let Some(instance) = container_record.probeable() else { return };
        let can_kill = self.record.lifecycle().is_active() && !self.record.kills.contains_key(&instance.id);
        let applies = match kind {
            ProbeKind::Startup => can_kill && !container_record.is_started(container),
            ProbeKind::Liveness => can_kill && container_record.is_started(container),
            ProbeKind::Readiness => container_record.is_started(container),
        };
        if !applies || (probe.exec.is_some() && self.node.health.runtime_problem().is_some()) {
            return;
        }
        let step = Step::Probe(container.name.clone(), kind);
        let target = self.record.target(instance, self.node.host_ips);
        if self.record.tasks.carry_on(|each| *each == step) {
            return;
        }
        let Some(ContainerRecord { probes, latest: Some(instance), .. }) =
            self.record.container_record_mut(&container.name)
        else {
            return;
        };
        let state = probes.state(instance, kind, probe, self.outbox.now);
        if self.outbox.due_or_wake_at(state.due) {
            let (now, next) = (self.outbox.moment(), state.due + period(probe));
            state.due = if next > now { next } else { now + period(probe) }.rounded_up(GRID);
            self.want(step, || PodAction::Probe { target, kind });
        }
    }

    pub(super) fn name_probe_wait(&mut self, role: Role, container: &ContainerSpec) {
        let Some(container_record) = self.record.container_record(&container.name) else { return };
        if matches!(role, Role::App | Role::Sidecar) && !container_record.is_ready(container) {
            let kind = if container_record.is_started(container) { ProbeKind::Readiness } else { ProbeKind::Startup };
            self.wait(Wait::Probe(container.name.clone(), kind));
        }
    }

    pub(super) fn probed(&mut self, target: &ContainerTarget, kind: ProbeKind, result: Result<ProbeResult, &Failure>) {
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
                self.record.history.incident(self.outbox.now.wall, name, message.clone());
                self.container_event(name, Severity::Warning, "Unhealthy", message);
                false
            }
        };
        self.count_result(target, kind, passed);
    }

    fn count_result(&mut self, target: &ContainerTarget, kind: ProbeKind, passed: bool) {
        let (pod, name) = (self.record.pod.clone(), &target.container);
        let Some((role, container)) = pod.container(name) else { return };
        let Some(probe) = kind.of(container) else { return };
        let Some(ContainerRecord { probes, latest: Some(instance), .. }) = self.record.container_record_mut(name)
        else {
            return;
        };
        if instance.id != target.id || instance.state != InstanceState::Running {
            return;
        }
        let never_ready = probes.verdict(&instance.id, kind).is_none();
        let state = probes.state(instance, kind, probe, self.outbox.now);
        if kind == ProbeKind::Readiness && never_ready && state.streak.is_none() && !passed {
            state.due = state.due.min(self.outbox.moment() + SOON);
        }
        if !state.count(passed, probe) {
            return;
        }
        let instance = ContainerInstance::clone(instance);
        self.record.status_is_stale = true;
        if !passed && kind != ProbeKind::Readiness && self.record.lifecycle().is_active() {
            let grace = probe.termination_grace_period_seconds.map_or(pod.termination_grace(), seconds);
            let again = !pod.restart_rules(role, container).runs_once();
            let (probe, sequel) = (kind.as_str().to_lowercase(), if again { ", will be restarted" } else { "" });
            self.kill(&instance, grace, again, format!("Container {name} failed {probe} probe{sequel}"));
        }
    }
}
