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
        resize::{Obstacle, ObstacleKind},
        size::differences,
    },
    requests::RequestTotals,
};

impl Core {
    pub(super) fn admit_resize(&mut self, uid: &PodUid) {
        let Some(desired) = self.records.get(uid).and_then(|record| record.resizing.desired.clone()) else { return };
        let others = self.held_beside(uid);
        let obstacle = self.records.get(uid).and_then(|record| self.obstacle(record, &desired, &others));
        let Some(record) = self.records.get_mut(uid) else { return };
        record.status_is_stale = true;
        let Some(obstacle) = obstacle else {
            self.outbox.event(Event::about_pod(&record.pod, Severity::Normal, "ResizeStarted", "Pod resize started"));
            self.node.housekeeping.save_resources_now();
            return record.allocate_resize();
        };
        if record.resizing.obstacle.as_ref().is_none_or(|earlier| earlier.kind != obstacle.kind) {
            let kind = obstacle.kind.as_str();
            let message = format!("Pod resize {kind}: {}", obstacle.message);
            self.outbox.event(Event::about_pod(&record.pod, Severity::Warning, &format!("Resize{kind}"), message));
        }
        record.resizing.obstacle = Some(obstacle);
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
            return Some(Obstacle { kind: ObstacleKind::Infeasible, message });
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
                Some(Obstacle { kind: ObstacleKind::Infeasible, message })
            }
            None => growing
                .next()
                .map(|each| Obstacle { kind: ObstacleKind::Deferred, message: each.termination().message }),
        }
    }
}
