//! Keeps a panic with the pod that caused it. It is a bug, but no reason for the other pods to lose their agent.
//!
//! The pod is quarantined: its containers are left as they are, `explain` says why, and it is tried again later.

#[cfg(test)]
pub(crate) mod tests;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use keelet_model::{Pod, PodUid, Source, node::ApiPod};

use crate::{
    Core, Moment,
    pod::{PodRecord, Wait},
};

const QUARANTINE: Duration = Duration::from_secs(10);

/// A pod as its source has it.
pub(crate) enum Offer {
    Api(ApiPod),
    Static(Pod),
}

pub(crate) struct Quarantine {
    until: Moment,
    /// What could not be taken in. The record is still unclaimed, and without this would pass for an orphan's.
    offer: Option<Offer>,
}

impl Offer {
    fn pod(&self) -> &Pod {
        match self {
            Self::Api(object) => &object.pod,
            Self::Static(pod) => pod,
        }
    }

    fn source(&self) -> Source {
        match self {
            Self::Api(_) => Source::Api,
            Self::Static(pod) => pod.source(),
        }
    }
}

impl PodRecord {
    pub(crate) fn quarantined_until(&self) -> Option<Moment> {
        self.quarantine.as_ref().map(|quarantine| quarantine.until)
    }

    pub(crate) fn has_offer_from(&self, source: Source) -> bool {
        let offer = self.quarantine.as_ref().and_then(|quarantine| quarantine.offer.as_ref());
        offer.is_some_and(|offer| offer.source() == source)
    }

    pub(crate) fn drop_offer_from(&mut self, source: Source) {
        if let Some(quarantine) = &mut self.quarantine {
            quarantine.offer.take_if(|offer| offer.source() == source);
        }
    }
}

impl Core {
    /// Runs `decide`, and quarantines the pod if it panics. Says whether it ran to its end.
    pub(crate) fn isolate(&mut self, uid: &PodUid, decide: impl FnOnce(&mut Self)) -> bool {
        if catch_unwind(AssertUnwindSafe(|| decide(self))).is_ok() {
            return true;
        }
        tracing::error!(%uid, "a bug: deciding about this pod panicked");
        self.discover(uid);
        let now = self.outbox.moment();
        if let Some(record) = self.records.touch(uid) {
            let offer = record.quarantine.take().and_then(|earlier| earlier.offer);
            record.quarantine = Some(Box::new(Quarantine { until: now + QUARANTINE, offer }));
            if !matches!(record.waits.as_slice(), [(Wait::Bug, _)]) {
                record.waits = vec![(Wait::Bug, now)];
            }
        }
        false
    }

    /// Takes in what a source says of a pod. If that panics before the pod is claimed, the offer is kept for later.
    pub(crate) fn take_isolated(&mut self, offer: Offer) {
        let uid = offer.pod().uid().clone();
        let taken = self.isolate(&uid, |core| core.take_offer(&offer));
        if let Some(record) = self.records.get_mut(&uid) {
            let is_pending = !taken && record.lifecycle().is_unclaimed();
            if let Some(quarantine) = &mut record.quarantine {
                quarantine.offer = is_pending.then_some(offer);
            }
        }
    }

    /// Ends the pod's quarantine if its time is up, and says whether the pod is still to be left alone.
    pub(crate) fn stays_quarantined(&mut self, uid: &PodUid) -> bool {
        let now = self.outbox.moment();
        let Some(record) = self.records.get_mut(uid) else { return false };
        let Some(ended) = record.quarantine.take_if(|quarantine| quarantine.until <= now) else {
            return record.quarantine.is_some();
        };
        match ended.offer {
            Some(offer) => self.take_isolated(offer),
            None => record.recover_from_panic(self.outbox.now),
        }
        self.records.get(uid).is_some_and(|record| record.quarantine.is_some())
    }
}
