//! How a new record learns what earlier agents did with its pod, from the API's last status and the checkpoint.

use keelet_model::{
    ContainerId, Role, SandboxId, api, items,
    observation::{ContainerInstance, Exit, InstanceState},
};

use super::{
    PodRecord,
    container_record::{exit_of, recovered_instance},
    restart_all,
};
use crate::Now;

pub(crate) fn container_statuses(status: &api::PodStatus) -> impl Iterator<Item = &api::ContainerStatus> {
    let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
    lists.into_iter().flat_map(items)
}

impl PodRecord {
    /// Fills the container records afresh. The observation, if there is one, must be applied again after this.
    pub(crate) fn recover_instances(&mut self, status: Option<&api::PodStatus>) {
        self.config.applied = self.checkpoint.as_ref().map(|checkpoint| checkpoint.configs.clone()).unwrap_or_default();
        self.recover_instances_of(status, |_| true);
    }

    /// For a pod that has run from the offline store, whose copy may be from before a probe's result or an ephemeral
    /// container's run.
    pub(crate) fn catch_up_with(&mut self, status: &api::PodStatus, now: Now) {
        self.recover_readiness(status);
        let pod = self.pod.clone();
        self.recover_instances_of(Some(status), |name| matches!(pod.container(name), Some((Role::Ephemeral, _))));
        self.update_container_records(true, now);
    }

    fn recover_instances_of(&mut self, status: Option<&api::PodStatus>, which: impl Fn(&str) -> bool) {
        for container_record in self.container_records.iter_mut().filter(|each| which(&each.name)) {
            container_record.latest = None;
            container_record.previous = None;
            container_record.created = None;
            let reported =
                status.into_iter().flat_map(container_statuses).find(|each| each.name == container_record.name);
            for instance in reported.into_iter().flat_map(reported_instances) {
                container_record.note(instance);
            }
            let marked = self.checkpoint.as_ref().and_then(|it| it.superseded.get(&container_record.name).copied());
            let told = status.zip(reported).and_then(|(pod, container)| restart_all::superseded_in(pod, container));
            container_record.superseded = marked.max(told);
            let Some(checkpointed) =
                self.checkpoint.as_ref().and_then(|checkpoint| checkpoint.instance_of(&container_record.name))
            else {
                continue;
            };
            // After a power cut the checkpoint can be older than the status.
            let is_overtaken =
                container_record.latest.as_ref().is_some_and(|latest| latest.attempt > checkpointed.attempt);
            if is_overtaken && exit_of(&checkpointed).is_none() {
                continue;
            }
            match container_record.latest.as_mut().filter(|latest| latest.id == checkpointed.id) {
                None => container_record.note(checkpointed),
                Some(latest) => {
                    latest.sandbox = checkpointed.sandbox;
                    latest.crash_streak = checkpointed.crash_streak;
                    if exit_of(latest).is_none() {
                        latest.state = checkpointed.state;
                    }
                }
            }
        }
    }

    /// A panic can strike while the container records are taken out for an update. They are then recovered as after a
    /// restart. In any case the pod is inspected again before anything is done to it.
    pub(crate) fn recover_from_panic(&mut self, now: Now) {
        self.freshness.invalidate();
        if self.container_records.is_empty() {
            self.set_pod(self.pod.clone());
            if let Some(status) = self.status.clone() {
                self.recover_readiness(&status);
            }
            self.recover_instances(self.status.clone().as_deref());
            self.update_container_records(true, now);
        }
    }

    /// Until its probes have a result, an instance that was reported as started or ready stays so.
    pub(crate) fn recover_readiness(&mut self, status: &api::PodStatus) {
        for reported in container_statuses(status) {
            if let Some(container_record) = self.container_record_mut(&reported.name) {
                container_record.probes.inherit(bare_id(reported.container_id.as_deref()), reported);
            }
        }
    }
}

/// The instances that a container's status tells of, oldest first.
fn reported_instances(status: &api::ContainerStatus) -> impl Iterator<Item = ContainerInstance> {
    let reported = |id: Option<&str>, attempt: u32, state: InstanceState| ContainerInstance {
        image: status.image.clone(),
        image_ref: status.image_id.clone(),
        user: status.user.clone(),
        ..recovered_instance(&status.name, bare_id(id), SandboxId::new(""), attempt, state)
    };
    let ended = |state: &Option<api::ContainerState>, attempt: u32| {
        let ended = state.as_ref()?.terminated.as_ref()?;
        let exit = Exit {
            code: ended.exit_code,
            reason: ended.reason.clone().unwrap_or_default(),
            message: ended.message.clone().unwrap_or_default(),
            finished_at: ended.finished_at.as_ref().map(|time| time.0),
        };
        let started_at = ended.started_at.as_ref().map(|time| time.0);
        Some(ContainerInstance {
            started_at,
            ..reported(ended.container_id.as_deref(), attempt, InstanceState::Exited(exit))
        })
    };
    let attempt = status.restart_count.max(0).unsigned_abs();
    let running = status.state.as_ref().and_then(|state| state.running.as_ref()).map(|running| ContainerInstance {
        started_at: running.started_at.as_ref().map(|time| time.0),
        ..reported(status.container_id.as_deref(), attempt, InstanceState::Running)
    });
    // An instance is reported as waiting while its `postStart` hook is under way, or its state is unknown.
    let last_id = status.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.container_id.as_deref());
    let waiting_id = status.container_id.as_deref().filter(|id| Some(*id) != last_id);
    let waiting = || Some(reported(Some(waiting_id?), attempt, InstanceState::Running));
    let current = running.or_else(|| ended(&status.state, attempt)).or_else(waiting);
    let last = ended(&status.last_state, if current.is_some() { attempt.saturating_sub(1) } else { attempt });
    last.into_iter().chain(current)
}

/// Strips `containerd://` and the like.
fn bare_id(id: Option<&str>) -> ContainerId {
    let id = id.unwrap_or_default();
    ContainerId::new(id.split_once("://").map_or(id, |(_, bare)| bare))
}
