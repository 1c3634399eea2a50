//! The little that a pod's next agent cannot learn from the runtime or the API server.

use std::collections::BTreeMap;

use keelet_model::{
    ContainerId, SandboxId, Timestamp,
    observation::{ContainerInstance, Exit, InstanceState},
};
use serde::{Deserialize, Serialize};

use super::{
    PodRecord, PodSync,
    config_change::AppliedConfig,
    container_record::{ContainerRecord, Start, exit_of, recovered_instance},
    lifecycle::{Cause, Lifecycle, Termination},
    step::Step,
};
use crate::PodAction;

/// What `pods/UID/keelet.json` holds.
///
/// A run-once container is started only after the checkpoint on disk names that instance. So if a created instance is
/// not named, it was never started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodCheckpoint {
    /// The latest instance of each container, by name, if forgetting it would matter.
    #[serde(rename = "runs", default, skip_serializing_if = "BTreeMap::is_empty")]
    instances: BTreeMap<String, PastInstance>,
    #[serde(rename = "verdict", default, skip_serializing_if = "Option::is_none")]
    pub(crate) termination: Option<Termination>,
    /// For each container that has not run since all were restarted, the last attempt from before.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) superseded: BTreeMap<String, u32>,
    /// The digests that running containers have been brought up to, by container name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) configs: BTreeMap<String, AppliedConfig>,
    /// The finished pod's containers are removed for their space, which leaves this as the only record that they ran.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reclaimed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PastInstance {
    id: ContainerId,
    sandbox: SandboxId,
    attempt: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct End {
    code: i32,
    reason: String,
    crash_streak: u32,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl PodCheckpoint {
    /// Whether it must be flushed to disk. As a rule the runtime knows the instances too, but what only the checkpoint
    /// says must be known after a reboot.
    pub fn must_outlast_reboot(&self) -> bool {
        self.has_termination() || !self.superseded.is_empty() || self.reclaimed
    }

    /// Whether it says that the node has ended the pod.
    pub fn has_termination(&self) -> bool {
        self.termination.is_some()
    }

    pub(crate) fn names_instance(&self, container: &str, attempt: u32) -> bool {
        self.instances.get(container).is_some_and(|instance| instance.attempt >= attempt)
    }

    pub(crate) fn instance_of(&self, container: &str) -> Option<ContainerInstance> {
        let PastInstance { id, sandbox, attempt, end } = self.instances.get(container)?.clone();
        let instance = recovered_instance(container, id, sandbox, attempt, InstanceState::Running);
        let Some(End { code, reason, crash_streak, started_at, finished_at }) = end else { return Some(instance) };
        let state = InstanceState::Exited(Exit { code, reason, message: String::new(), finished_at });
        Some(ContainerInstance { state, crash_streak, started_at, ..instance })
    }
}

impl PastInstance {
    fn of(container_record: &ContainerRecord, once: bool) -> Option<Self> {
        if let Some(created) =
            container_record.created.as_ref().filter(|created| once && created.start != Start::NotAsked)
        {
            let (id, sandbox) = (created.id.clone(), created.sandbox.clone());
            return Some(Self { id, sandbox, attempt: created.attempt, end: None });
        }
        let instance = container_record.latest.as_ref()?;
        let end = exit_of(instance).map(|exit| End {
            code: exit.code,
            reason: exit.reason.clone(),
            crash_streak: instance.crash_streak,
            started_at: instance.started_at,
            finished_at: exit.finished_at,
        });
        let matters = once || instance.attempt > 0 || end.is_some();
        matters.then(|| Self {
            id: instance.id.clone(),
            sandbox: instance.sandbox.clone(),
            attempt: instance.attempt,
            end,
        })
    }
}

impl PodRecord {
    /// `None` while the pod needs none.
    fn desired_checkpoint(&self) -> Option<PodCheckpoint> {
        let termination = match self.lifecycle() {
            Lifecycle::Active => None,
            // A static pod is meant to come back with the node, whatever ended it.
            lifecycle => match lifecycle.cause()? {
                // A checkpoint that is there would pass a rejected pod off as admitted, so it must say otherwise.
                Cause::Rejected(_) if self.checkpoint.is_none() => return None,
                Cause::Killed(termination) | Cause::Rejected(termination) if !self.pod.is_static() => {
                    Some(termination.clone())
                }
                Cause::Finished => None,
                _ => return None,
            },
        };
        let reclaimed = self.released.awaits_checkpoint || self.checkpoint.as_ref().is_some_and(|it| it.reclaimed);
        let mut checkpoint =
            PodCheckpoint { termination, reclaimed, configs: self.config.applied.clone(), ..PodCheckpoint::default() };
        let mut has_run_once = false;
        for (role, container, container_record) in self.containers() {
            let once = self.pod.restart_rules(role, container).runs_once();
            has_run_once |= once;
            if let Some(instance) = PastInstance::of(container_record, once) {
                checkpoint.instances.insert(container.name.clone(), instance);
            }
            if let Some(attempt) = container_record.pending_supersession() {
                checkpoint.superseded.insert(container.name.clone(), attempt);
            }
        }
        (has_run_once || checkpoint != PodCheckpoint::default()).then_some(checkpoint)
    }

    /// Whether the checkpoint on disk says all that there is to say.
    pub(super) fn is_checkpointed(&self) -> bool {
        self.desired_checkpoint().is_none_or(|desired| self.checkpoint == Some(desired))
    }
}

impl PodSync<'_> {
    pub(super) fn write_checkpoint(&mut self) {
        if self.record.tasks.carry_on(|step| *step == Step::WriteCheckpoint) || self.record.is_leaving() {
            return;
        }
        if let Some(checkpoint) =
            self.record.desired_checkpoint().filter(|checkpoint| self.record.checkpoint.as_ref() != Some(checkpoint))
        {
            self.want(Step::WriteCheckpoint, || PodAction::WriteCheckpoint(checkpoint));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::lifecycle::TerminationReason;

    /// What a released agent wrote must stay readable, and is still written the same.
    #[test]
    fn the_first_format_is_read() {
        let text = r#"{"runs":{"main":{"id":"c1","sandbox":"s1","attempt":2,"end":{"code":3,"reason":"Error",
            "crashStreak":1,"startedAt":"2026-01-01T00:00:00Z","finishedAt":null}}},
            "verdict":{"reason":"Evicted","message":"m","disruption":true}}"#;
        let checkpoint: PodCheckpoint = serde_json::from_str(text).unwrap();
        assert_eq!(
            serde_json::to_value(&checkpoint).unwrap(),
            serde_json::from_str::<serde_json::Value>(text).unwrap()
        );
        let instance = checkpoint.instance_of("main").unwrap();
        assert_eq!((instance.attempt, instance.crash_streak, exit_of(&instance).unwrap().code), (2, 1, 3));
        assert_eq!(checkpoint.termination, Some(Termination::disruption(TerminationReason::Evicted, "m")));
        assert_eq!(
            serde_json::from_str::<PodCheckpoint>(&serde_json::to_string(&checkpoint).unwrap()).unwrap(),
            checkpoint
        );
    }
}
