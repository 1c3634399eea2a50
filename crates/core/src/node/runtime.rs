//! What the runtime's monitor says, passed on to the pods that it concerns.

use std::collections::BTreeMap;

use keelet_model::{
    FailureKind, PodUid,
    observation::{Outline, RuntimeNews},
};

use crate::Core;

impl Core {
    pub(crate) fn hear_runtime(&mut self, news: RuntimeNews) {
        let now = self.agenda.moment();
        match news {
            RuntimeNews::Health(health) => {
                let was_down = self.health.runtime_problem().is_some();
                self.health.hear(health, now);
                let is_back = was_down && self.health.runtime_problem().is_none();
                self.records.touch_where(|record| {
                    if is_back {
                        record.tasks.hurry(|_, failure| {
                            failure.is_some_and(|failure| failure.kind == FailureKind::Unavailable)
                        });
                        // Whatever was seen before the outage justifies nothing after it.
                        record.sight.void();
                    }
                    true
                });
                self.node.touch();
            }
            RuntimeNews::Hint(uid) => {
                self.found(&uid);
                self.records.get_mut(&uid).into_iter().for_each(|record| record.sight.hint(now));
                self.records.mark(&uid);
            }
            RuntimeNews::Listed(listing) => self.hear_listing(&listing),
        }
    }

    fn hear_listing(&mut self, listing: &BTreeMap<PodUid, Outline>) {
        let (now, first) = (self.agenda.moment(), !self.health.listed);
        listing.keys().for_each(|uid| self.found(uid));
        self.health.listed = true;
        self.records.touch_where(|record| {
            let differs = record.compare_with(listing.get(record.uid()), now);
            record.adopt_if_traced();
            differs || first
        });
    }
}
