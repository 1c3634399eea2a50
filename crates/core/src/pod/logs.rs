//! Which of a pod's logs are rotated: those of its running containers, whoever started them.

use keelet_model::observation::{ContainerInstance, InstanceState};

use super::{Origin, PodSync};
use crate::{ContainerLog, Effect};

impl PodSync<'_> {
    pub(super) fn rotate_logs(&mut self) {
        let record = &mut *self.record;
        // A log's path has the names of its pod and its container, so both must be known.
        let is_rotated = |instance: &&ContainerInstance| {
            instance.state == InstanceState::Running
                && record.origin != Origin::Nameless
                && record.pod.container(&instance.name).is_some()
        };
        let running = record.observation.instances.iter().filter(is_rotated);
        if running.clone().map(|instance| &instance.id).eq(&record.rotated_logs) {
            return;
        }
        let logs: Vec<_> = running
            .map(|instance| ContainerLog {
                id: instance.id.clone(),
                name: instance.name.clone(),
                attempt: instance.attempt,
            })
            .collect();
        record.rotated_logs = logs.iter().map(|log| log.id.clone()).collect();
        self.outbox.push(Effect::RotateLogs(record.pod.clone(), logs));
    }
}
