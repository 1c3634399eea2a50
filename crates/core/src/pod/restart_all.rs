//! The rule action `RestartAllContainers`: the pod starts again from its first init container, in the same sandbox.
//!
//! Every instance that exists is marked as superseded, and from then on counts as if it had never run. The marks are in
//! the checkpoint before any container is killed, so the next agent cannot take those exits for the pod's own end.

use std::time::Duration;

use keelet_model::{
    AfterExit, Role, api,
    event::Severity,
    items,
    observation::{ContainerInstance, Exit, InstanceState},
};

use super::{PodRecord, PodSync, container_record::ContainerRecord, step::Step};
use crate::PodAction;

/// The pod's condition that is true from the marking until the first container starts again.
pub(super) const CONDITION: &str = "AllContainersRestarting";
/// The reason in the state of a superseded container.
pub(super) const REASON: &str = "RestartingAllContainers";
pub(super) const MESSAGE: &str = "The container is removed because RestartAllContainers in place";

/// How a superseded instance is reported, however it ended.
pub(super) fn reported_exit(actual: &Exit) -> Exit {
    Exit { code: 137, reason: REASON.into(), message: MESSAGE.into(), finished_at: actual.finished_at }
}

/// The mark that a container's status tells of. The kubelet spells it the same way.
pub(super) fn superseded_in(pod: &api::PodStatus, status: &api::ContainerStatus) -> Option<u32> {
    let (state, attempt) = (status.state.as_ref()?, status.restart_count.max(0).unsigned_abs());
    // One that has yet to be killed is reported as it is, so only the pod's condition tells of its mark.
    let is_restarting = items(&pod.conditions).iter().any(|each| each.type_ == CONDITION && each.status == "True");
    let is_ephemeral = items(&pod.ephemeral_container_statuses).iter().any(|each| each.name == status.name);
    if is_restarting && status.container_id.is_some() && !is_ephemeral {
        return Some(attempt);
    }
    if state.waiting.as_ref().is_some_and(|waiting| waiting.reason.as_deref() == Some(REASON)) {
        return Some(attempt);
    }
    let last = status.last_state.as_ref()?.terminated.as_ref()?;
    if last.reason.as_deref() != Some(REASON) {
        return None;
    }
    let has_run_since =
        state.waiting.is_none() || (last.container_id.is_some() && last.container_id != status.container_id);
    if has_run_since { attempt.checked_sub(1) } else { Some(attempt) }
}

impl ContainerRecord {
    /// Its mark, until a later instance has started.
    pub(super) fn pending_supersession(&self) -> Option<u32> {
        if self.latest.is_none() || self.is_superseded() { self.superseded } else { None }
    }
}

impl PodRecord {
    /// The container whose exit calls for a restart of all that has not begun yet.
    fn restart_all_cause(&self) -> Option<&ContainerRecord> {
        self.containers().find_map(|(role, container, container_record)| {
            let after_exit = container_record.after_exit(self.pod.restart_rules(role, container));
            (after_exit == Some(AfterExit::RestartAll) && !container_record.is_superseded()).then_some(container_record)
        })
    }

    /// Whether a restart of all has begun, and no container has started since.
    pub(super) fn is_restarting_all(&self) -> bool {
        let restarted = self.containers().filter(|(role, ..)| *role != Role::Ephemeral);
        let mut have_run = restarted.filter(|(_, _, container_record)| container_record.latest.is_some()).peekable();
        have_run.peek().is_some() && have_run.all(|(_, _, container_record)| container_record.is_superseded())
    }

    fn supersede_all(&mut self) {
        let pod = self.pod.clone();
        for (_, container) in pod.containers().filter(|(role, _)| *role != Role::Ephemeral) {
            let Some(container_record) = self.container_record_mut(&container.name) else { continue };
            let started = container_record.latest.as_ref().map(|instance| instance.attempt);
            let created = container_record.created.as_ref().map(|created| created.attempt);
            container_record.superseded = container_record.superseded.max(started).max(created);
            container_record.waiting = None;
        }
        self.status_is_stale = true;
    }

    pub(super) fn marks_are_checkpointed(&self) -> bool {
        self.container_records.iter().all(|container_record| {
            let written = self.checkpoint.as_ref().and_then(|it| it.superseded.get(&container_record.name).copied());
            container_record.pending_supersession() <= written
        })
    }
}

impl PodSync<'_> {
    /// Begins a restart of all containers if an exit calls for one, and clears the old instances away. Says whether
    /// that is under way, in which case no container may start.
    pub(super) fn restart_all(&mut self) -> bool {
        if !self.record.pod.may_restart_all() {
            return false;
        }
        if let Some(cause) = self.record.restart_all_cause() {
            let (name, code) = (cause.name.clone(), cause.exit().map_or(0, |exit| exit.code));
            // An instance that is being made must get its mark too.
            if self.record.tasks.any_running(|step| matches!(step, Step::Create(..))) {
                return true;
            }
            self.record.supersede_all();
            let message = format!("Container {name} exited with code {code}, so all containers will be restarted");
            self.container_event(&name, Severity::Normal, REASON, message);
        }
        if !self.record.marks_are_checkpointed() {
            return true;
        }
        let record = &*self.record;
        let is_in_the_way = |instance: &&ContainerInstance| {
            (record.is_live(instance) || instance.state == InstanceState::Created)
                && record.container_record(&instance.name).is_some_and(|each| each.supersedes(instance.attempt))
        };
        let old: Vec<ContainerInstance> = record.observation.instances.iter().filter(is_in_the_way).cloned().collect();
        for instance in &old {
            let (name, id) = (&instance.name, &instance.id);
            if instance.state != InstanceState::Created {
                self.kill(
                    instance,
                    Duration::ZERO,
                    false,
                    format!("Stopping container {name} to restart all containers"),
                );
            } else if !self.record.tasks.is_running(&Step::Start(name.clone(), id.clone())) {
                // A start that was asked for can still land. Removing the container rules that out.
                self.want(Step::Remove(name.clone(), id.clone()), || PodAction::RemoveContainer(id.clone()));
            }
        }
        !old.is_empty()
    }
}
