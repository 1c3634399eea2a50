//! Stopping containers: the `preStop` hook, the grace period, and the order of sidecars.

use std::time::Duration;

use keelet_model::{
    Role,
    event::Severity,
    observation::{ContainerInstance, InstanceState},
};

use super::{PodSync, Wait, lifecycle::Cause, step::Step};
use crate::{Moment, PodAction};

/// A process gets this long between SIGTERM and SIGKILL, even if its hook used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// How long an ending pod's containers wait for its end to reach the disk.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Kill {
    pub(crate) deadline: Moment,
    pub(crate) hook_done: bool,
    /// The runtime has said that it stopped the instance.
    pub(crate) confirmed: bool,
}

impl PodSync<'_> {
    /// Marks an instance to be stopped within `grace`, or sooner if it already is. With `replace`, another instance follows
    /// whatever its exit code.
    pub(super) fn kill(&mut self, instance: &ContainerInstance, grace: Duration, replace: bool, message: String) {
        let deadline = self.outbox.moment() + grace;
        match self.record.kills.get_mut(&instance.id) {
            Some(kill) if deadline < kill.deadline => {
                kill.deadline = deadline;
                self.record.tasks.abort(&Step::Stop(instance.name.clone(), instance.id.clone()), self.outbox);
            }
            Some(_) => {}
            None => {
                self.record.kills.insert(instance.id.clone(), Kill { deadline, hook_done: false, confirmed: false });
                // A pod that is ending has had its line in the log.
                if self.record.lifecycle().is_active()
                    && let Some(times) = self.record.history.count_for_log("kill", &instance.name)
                {
                    let (pod, container) = (self.record.pod.full_name(), &instance.name);
                    tracing::info!(%pod, container, times, cause = message, "killing a container");
                }
                self.container_event(&instance.name, Severity::Normal, "Killing", message);
                if let Some(container_record) = self
                    .record
                    .container_record_mut(&instance.name)
                    .filter(|container_record| container_record.live().is_some_and(|live| live.id == instance.id))
                {
                    container_record.replacing = replace;
                }
            }
        }
    }

    pub(super) fn drive_kills(&mut self) {
        let to_kill: Vec<ContainerInstance> = self
            .record
            .live_instances()
            .filter(|instance| self.record.kills.contains_key(&instance.id))
            .cloned()
            .collect();
        for instance in &to_kill {
            self.drive_kill(instance);
        }
    }

    fn drive_kill(&mut self, instance: &ContainerInstance) {
        let Some(&Kill { deadline, hook_done, .. }) = self.record.kills.get(&instance.id) else { return };
        let (pod, name, id) = (self.record.pod.clone(), instance.name.clone(), instance.id.clone());
        let hook = match pod.container(&name) {
            Some((_, container)) => container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.as_ref()),
            None => instance.stop_spec.pre_stop.as_deref(),
        };
        // A hook that outlasts the grace period runs on beside the signal, and ends with its container.
        self.record.tasks.carry_on(|step| matches!(step, Step::PreStop(_, each) if *each == id));
        if let Some(handler) = hook
            && !hook_done
            && instance.state == InstanceState::Running
            && !self.outbox.due_or_wake_at(deadline)
        {
            let (target, handler) = (self.record.target(instance, self.node.host_ips), Box::new(handler.clone()));
            self.want(Step::PreStop(name, id), || PodAction::Hook { target, handler });
        } else if self.serves_others(&name) && !self.outbox.due_or_wake_at(deadline) {
            self.wait(Wait::SidecarTurn(name));
        } else {
            let left = deadline.since(self.outbox.moment());
            let whole_seconds = Duration::from_secs(left.as_secs().saturating_add(u64::from(left.subsec_nanos() > 0)));
            let grace = whole_seconds.max(LEAST_GRACE);
            self.want(Step::Stop(name, id.clone()), || PodAction::StopContainer { id, grace });
        }
    }

    /// Whether it is a sidecar of a stopping pod, and an app or a later sidecar still runs.
    fn serves_others(&self, name: &str) -> bool {
        let mut from_here = self.record.containers().skip_while(|(_, container, _)| container.name != name);
        self.record.lifecycle().ending().is_some()
            && from_here.next().is_some_and(|(role, ..)| role == Role::Sidecar)
            && from_here.any(|(role, _, container_record)| role != Role::Ephemeral && container_record.live().is_some())
    }

    /// Stops every container of an ending pod and then its sandboxes. Says whether no container runs or can start.
    pub(super) fn stop_containers(&mut self) -> bool {
        let Some(ending) = self.record.lifecycle().ending().cloned() else { return false };
        // If the agent died between the kill and the checkpoint, its successor would take a clean exit for success.
        let unrecorded = matches!(ending.cause, Cause::Killed(_))
            && !self.record.pod.is_static()
            && self.record.checkpoint.as_ref().is_none_or(|checkpoint| checkpoint.termination.is_none());
        // And after a power cut, it would start the pod again from the offline store.
        if (unrecorded || self.may_be_stored()) && !self.outbox.due_or_wake_at(ending.since + CHECKPOINT_TIMEOUT) {
            return false;
        }
        let live: Vec<ContainerInstance> = self.record.live_instances().cloned().collect();
        for instance in &live {
            let grace = ending.deadline.since(self.outbox.moment());
            self.kill(instance, grace, false, format!("Stopping container {}", instance.name));
        }
        self.drive_kills();

        // A start that was asked for can still land. Removing the container rules that out.
        let launching = self.record.tasks.any_running(|step| matches!(step, Step::Create(..) | Step::Start(..)));
        let unstarted =
            self.record.observation.instances.iter().filter(|instance| instance.state == InstanceState::Created);
        let unstarted: Vec<ContainerInstance> =
            unstarted.filter(|instance| !self.record.stopped_sandboxes.contains(&instance.sandbox)).cloned().collect();
        if launching {
            return false;
        }
        for instance in &unstarted {
            self.want(Step::Remove(instance.name.clone(), instance.id.clone()), || {
                PodAction::RemoveContainer(instance.id.clone())
            });
        }
        if live.is_empty() {
            self.stop_sandboxes();
        }
        live.is_empty() && unstarted.is_empty()
    }

    fn stop_sandboxes(&mut self) {
        if self.record.tasks.is_running(&Step::RunSandbox) {
            return;
        }
        let open: Vec<_> = self.record.open_sandboxes().cloned().collect();
        for id in open {
            self.want(Step::StopSandbox(id.clone()), || PodAction::StopSandbox(id));
        }
    }
}
