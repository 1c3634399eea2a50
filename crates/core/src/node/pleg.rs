//! Takes in what the pod lifecycle event generator (PLEG) says: the runtime's health, its events and its relists.

use std::collections::BTreeMap;

use keelet_model::{
    Peer, PodUid,
    observation::{PodListing, RuntimeUpdate},
};

use crate::Core;

impl Core {
    pub(crate) fn on_runtime_update(&mut self, update: RuntimeUpdate) {
        let now = self.outbox.moment();
        match update {
            RuntimeUpdate::Health(health) => {
                let was_down = self.health.runtime_problem().is_some();
                self.health.update(health, now);
                let is_back = was_down && self.health.runtime_problem().is_none();
                self.records.touch_where(|record| {
                    if is_back {
                        record
                            .tasks
                            .reset_backoff(|_, failure| failure.is_some_and(|failure| failure.is_away(Peer::Runtime)));
                        // Containers may have ended during the outage, so the pod is inspected before anything is done.
                        record.freshness.invalidate();
                    }
                    true
                });
                self.node.touch();
            }
            RuntimeUpdate::Hint(uid) => {
                self.discover(&uid);
                if let Some(record) = self.records.get_mut(&uid) {
                    record.freshness.hint(now);
                }
                self.records.mark(&uid);
            }
            RuntimeUpdate::Listed(listing) => self.on_relist(&listing),
        }
    }

    fn on_relist(&mut self, listing: &BTreeMap<PodUid, PodListing>) {
        let (now, first) = (self.outbox.moment(), !self.health.listed);
        for uid in listing.keys() {
            self.discover(uid);
        }
        self.health.listed = true;
        self.records.touch_where(|record| {
            let differs = record.compare_with(listing.get(record.uid()), now);
            record.adopt_if_traced();
            record.tasks.shrink(now);
            differs || first
        });
    }
}
