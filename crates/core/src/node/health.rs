//! Whether the node can run pods, and how it says so.

use std::time::Duration;

use keelet_model::{
    node::Condition,
    observation::{RuntimeHealth, RuntimeInfo},
};

use super::NodeTask;
use crate::{Core, Effect, Moment, NodeState};

/// A runtime that restarts within this time leaves the node Ready: its pods have run all along.
const RUNTIME_OUTAGE: Duration = Duration::from_secs(15);
/// How long the first report waits for the first measurement, so that a restart does not clear a pressure condition.
const FIRST_MEASUREMENT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Health {
    /// From the last time that the runtime answered.
    info: Option<RuntimeInfo>,
    /// When it first did.
    pub(super) first_up: Option<Moment>,
    /// Why it does not now, and from when that makes the node not ready.
    down: Option<(String, Moment)>,
    /// It has listed its pods, so a pod that has no record has nothing in it.
    pub(super) listed: bool,
    pub(crate) cgroups_ready: bool,
}

impl Health {
    pub(super) fn update(&mut self, health: RuntimeHealth, now: Moment) {
        match health {
            RuntimeHealth::Up(info) => {
                self.first_up.get_or_insert(now);
                self.info = Some(info);
                self.down = None;
            }
            RuntimeHealth::Down(why) => self.set_down(why, now + RUNTIME_OUTAGE),
            // It has been silent for as long as an outage may last.
            RuntimeHealth::Frozen(why) => self.set_down(why, now),
        }
    }

    fn set_down(&mut self, why: String, not_ready_at: Moment) {
        let earlier = self.down.as_ref().map_or(not_ready_at, |(_, earlier)| *earlier);
        self.down = Some((why, earlier.min(not_ready_at)));
    }

    pub(crate) fn runtime_problem(&self) -> Option<&str> {
        match (&self.down, &self.info) {
            (Some((why, _)), _) => Some(why),
            (None, None) => Some("it has not been asked yet"),
            (None, Some(_)) => None,
        }
    }

    pub(crate) fn network_problem(&self) -> Option<&str> {
        self.info.as_ref()?.network_problem.as_deref()
    }

    pub(crate) fn runtime_name(&self) -> &str {
        self.info.as_ref().map_or("", |info| &info.name)
    }

    pub(crate) fn has_recursive_read_only(&self) -> bool {
        let default = self
            .info
            .iter()
            .flat_map(|info| &info.handlers)
            .find(|each| each.name.as_deref().is_none_or(str::is_empty));
        default.and_then(|handler| handler.features.as_ref()?.recursive_read_only_mounts) == Some(true)
    }
}

impl Core {
    pub(super) fn report(&mut self) {
        let measured = self.node.eviction.usage.is_some() || self.outbox.due_or_wake_at(Moment(FIRST_MEASUREMENT));
        if !measured || (self.health.info.is_none() && self.health.down.is_none()) {
            return;
        }
        let (device_capacity, device_allocatable) = self.placer.device_capacity();
        let mut conditions = self.pressure_conditions();
        conditions.push(self.ready_condition());
        let same = self.node.reported.as_ref().is_some_and(|reported| {
            (&reported.conditions, &reported.runtime, &reported.images)
                == (&conditions, &self.health.info, &self.node.images.reported)
                && (&reported.device_capacity, &reported.device_allocatable) == (&device_capacity, &device_allocatable)
        });
        if !same {
            log_changes(self.node.reported.as_ref().map_or(&[], |reported| &reported.conditions), &conditions);
            let (runtime, images) = (self.health.info.clone(), self.node.images.reported.clone());
            let state = NodeState { conditions, runtime, images, device_capacity, device_allocatable };
            self.node.reported = Some(state.clone());
            self.outbox.push(Effect::Report(Box::new(state)));
        }
    }

    fn ready_condition(&mut self) -> Condition {
        let mut problems = Vec::new();
        if let Some((why, not_ready_at)) = &self.health.down
            && (self.health.info.is_none() || self.outbox.due_or_wake_at(*not_ready_at))
        {
            problems.push(format!("container runtime is down: {why}"));
        }
        if let Some(why) = self.health.network_problem() {
            problems.push(format!("container runtime network not ready: {why}"));
        }
        if !self.health.cgroups_ready
            && let Some(failure) = self.node.tasks.failure(&NodeTask::EnsureCgroups)
        {
            problems.push(format!("cannot set up the node's cgroups: {failure}"));
        }
        if self.node.shutdown.is_some() {
            problems.push("node is shutting down".to_owned());
        }
        if problems.is_empty() {
            let message = "kubelet is posting ready status".into();
            Condition { kind: "Ready", status: true, reason: "KubeletReady", message }
        } else {
            Condition { kind: "Ready", status: false, reason: "KubeletNotReady", message: problems.join(", ") }
        }
    }
}

/// Logs each condition whose status has changed. At start only Ready and the pressures that are present are news.
fn log_changes(before: &[Condition], after: &[Condition]) {
    for Condition { kind, status, reason, message } in after {
        let was = before.iter().find(|condition| condition.kind == *kind).map(|condition| condition.status);
        let is_ready = *kind == "Ready";
        if was == Some(*status) || (was.is_none() && !is_ready && !status) {
            continue;
        }
        if *status == is_ready {
            tracing::info!(condition = kind, status, reason, "a node condition changed: {message}");
        } else {
            tracing::warn!(condition = kind, status, reason, "a node condition changed: {message}");
        }
    }
}
