//! What the runtime's monitor says, passed on to the pods that it concerns.

use std::collections::BTreeMap;

use keelet_model::{
    FailureKind, PodUid,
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
                        record.tasks.reset_backoff(|_, failure| {
                            failure.is_some_and(|failure| failure.kind == FailureKind::Unavailable)
                        });
                        // Whatever was seen before the outage justifies nothing after it.
                        record.freshness.invalidate();
                    }
                    true
                });
                self.node.touch();
            }
            RuntimeUpdate::Hint(uid) => {
                self.discover(&uid);
                self.records.get_mut(&uid).into_iter().for_each(|record| record.freshness.hint(now));
                self.records.mark(&uid);
            }
            RuntimeUpdate::Listed(listing) => self.on_relist(&listing),
        }
    }

    fn on_relist(&mut self, listing: &BTreeMap<PodUid, PodListing>) {
        let (now, first) = (self.outbox.moment(), !self.health.listed);
        listing.keys().for_each(|uid| self.discover(uid));
        self.health.listed = true;
        self.records.touch_where(|record| {
            let differs = record.compare_with(listing.get(record.uid()), now);
            record.adopt_if_traced();
            differs || first
        });
    }
}
