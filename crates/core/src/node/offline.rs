//! Starting pods from the offline store while the API server has not been heard, and handing them over once it has.

use keelet_model::{PodUid, Source, node::StoredPod};

use super::NodeTask;
use crate::{
    Core, Moment, NodeAction,
    pod::{
        Origin, Wait,
        offline::{Restoration, reason_to_stay_down},
    },
};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum OfflineStore {
    #[default]
    Closed,
    /// It has been asked for, so objects may be coming from it.
    Opening,
    Open,
}

impl Core {
    pub(super) fn open_or_close_store(&mut self) {
        let Some(settings) = self.settings.offline.filter(|_| self.settings.sources.contains(&Source::Api)) else {
            return;
        };
        if self.synced.contains(&Source::Api) {
            if self.node.store != OfflineStore::Closed && !self.node.tasks.is_running(&NodeTask::OpenStore) {
                self.want(NodeTask::CloseStore, || NodeAction::CloseStore);
            }
        } else if self.node.store != OfflineStore::Open && self.outbox.due_or_wake_at(Moment(settings.wait)) {
            self.node.store = OfflineStore::Opening;
            self.want(NodeTask::OpenStore, || NodeAction::OpenStore);
        }
    }

    pub(super) fn store_opened(&mut self, pods: Vec<StoredPod>) {
        self.node.store = OfflineStore::Open;
        if self.synced.contains(&Source::Api) {
            return;
        }
        tracing::warn!(pods = pods.len(), "the API server has not answered, so the offline store stands in for it");
        for stored in pods {
            let uid = stored.object.pod.uid().clone();
            self.discover(&uid);
            if let Some(record) = self.records.touch(&uid).filter(|record| record.lifecycle().is_unclaimed()) {
                record.offline.restoration = Some(Box::new(Restoration::Offered(stored)));
            }
        }
    }

    pub(super) fn store_closed(&mut self) {
        self.node.store = OfflineStore::Closed;
        self.records.touch_where(|record| {
            record.leave_store();
            true
        });
    }

    /// Claims an unclaimed pod for the store, if that has it and the API server has not spoken. Otherwise this says what
    /// the pod waits for.
    pub(super) fn restore(&mut self, uid: &PodUid) -> Result<(), Wait> {
        let may_decide = !self.synced.contains(&Source::Api) && self.node.shutdown.is_none();
        let record =
            self.records.get_mut(uid).filter(|record| may_decide && record.freshness.seen).ok_or(Wait::Source)?;
        let (Some(Restoration::Offered(stored)), Some(settings)) =
            (record.offline.restoration.as_deref(), &self.settings.offline)
        else {
            return Err(Wait::Source);
        };
        let stored = stored.clone();
        // One that is running has nothing to lose by being looked after.
        if record.live_instances().next().is_none()
            && let Some(reason) = reason_to_stay_down(&stored, settings, self.outbox.now.wall)
        {
            if record.origin == Origin::Nameless {
                record.origin = Origin::Found;
                record.set_pod(stored.object.pod);
            }
            return Err(Wait::StaysDown(reason));
        }
        let StoredPod { object, last_contact, .. } = stored;
        self.claim(object.pod.clone(), Some(&object));
        let record = self.records.touch(uid).ok_or(Wait::Source)?;
        record.api_object = None;
        record.offline.restoration =
            Some(Box::new(Restoration::Running { status: object.status.into(), last_contact }));
        tracing::info!(pod = %record.pod.full_name(), %last_contact, "running a pod from the offline store");
        Ok(())
    }
}
