//! Whether the node can give a running pod the size that its spec now asks for.

use keelet_model::{
    Pod, PodUid,
    event::{Event, Severity},
    resources::{self, QosClass},
};

use crate::{
    Core,
    pod::{
        PodRecord,
        resize::{Obstacle, differences},
    },
    requests::RequestTotals,
};

impl Core {
    pub(super) fn admit_resize(&mut self, uid: &PodUid) -> Option<()> {
        let desired = self.records.get(uid)?.resizing.desired.clone()?;
        let others = self.held_beside(uid);
        let obstacle = self.obstacle(self.records.get(uid)?, &desired, &others);
        let record = self.records.get_mut(uid)?;
        let (severity, reason, message) = match &obstacle {
            None => (Severity::Normal, "ResizeStarted".to_owned(), "Pod resize started".to_owned()),
            Some(Obstacle { reason, message }) => {
                (Severity::Warning, format!("Resize{reason}"), format!("Pod resize {reason}: {message}"))
            }
        };
        if obstacle.is_none()
            || obstacle.as_ref().map(|new| new.reason) != record.resizing.obstacle.as_ref().map(|old| old.reason)
        {
            self.outbox.event(Event::about_pod(&record.pod, severity, &reason, message));
        }
        record.status_is_stale = true;
        match obstacle {
            None => record.allocate_resize(),
            obstacle => record.resizing.obstacle = obstacle,
        }
        Some(())
    }

    fn obstacle(&self, record: &PodRecord, desired: &Pod, others: &RequestTotals) -> Option<Obstacle> {
        let pairs = resources::sized_containers(&record.pod).zip(resources::sized_containers(desired));
        let mut changed =
            pairs.flat_map(|((_, now), (_, next))| differences(now.resources.as_ref(), next.resources.as_ref()));
        if record.qos == QosClass::Guaranteed
            && let Some(resource) = changed.find(|resource| self.settings.pinned_resources.contains(resource))
        {
            let message =
                format!("Resize is infeasible for Guaranteed Pods while the {resource} manager has a static policy");
            return Some(Obstacle { reason: "Infeasible", message });
        }
        let shortages = self.shortages(desired, others);
        // A node that is over its limits in something else, as after a change of reservations, still lets pods shrink.
        let mut growing = shortages.iter().filter(|each| each.requested > super::fit::held(record, &each.resource));
        match growing.clone().find(|each| each.requested > each.capacity) {
            Some(each) => {
                let message = format!(
                    "Node didn't have enough capacity: {}, requested: {}, capacity: {}",
                    each.resource, each.requested, each.capacity
                );
                Some(Obstacle { reason: "Infeasible", message })
            }
            None => growing.next().map(|each| Obstacle { reason: "Deferred", message: each.termination().message }),
        }
    }
}
