//! All the pods' records, the queue of those that are due for a sync, and the timers of the others.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{PodName, PodUid};

use crate::{
    Moment,
    pod::{Origin, PodRecord, lifecycle::Lifecycle},
    requests::{PodRequests, RequestTotals},
};

#[derive(Default)]
pub(crate) struct PodRecords {
    entries: BTreeMap<PodUid, Box<Entry>>,
    /// In order of arrival, which is the order of admission.
    marked: BTreeSet<(u64, PodUid)>,
    timers: BTreeSet<(Moment, PodUid)>,
    /// The pods that wait for another pod, or for the node.
    contingent: BTreeSet<PodUid>,
    serials: u64,
    totals: RequestTotals,
    /// The pods that may have changed since they were last counted into `totals`.
    uncounted: BTreeSet<PodUid>,
}

struct Entry {
    record: PodRecord,
    wake_at: Option<Moment>,
    standing: Option<Standing>,
    counted: Option<PodRequests>,
}

/// The parts of a record that other pods and the node depend on. They are synced again only when it changes.
#[derive(PartialEq)]
struct Standing {
    lifecycle: std::mem::Discriminant<Lifecycle>,
    origin: Origin,
    seen: bool,
    may_run: bool,
    holds_resources: bool,
    needs_drivers: bool,
    has_api_object: bool,
    resize_revision: u32,
}

impl PodRecord {
    pub(crate) fn is_contingent(&self) -> bool {
        let lacks_mirror = self.pod.is_static() && self.api_object.is_none();
        lacks_mirror || self.waits.iter().any(|(wait, _)| wait.is_contingent())
    }

    fn standing(&self) -> Standing {
        Standing {
            lifecycle: std::mem::discriminant(self.lifecycle()),
            origin: self.origin,
            seen: self.freshness.seen,
            may_run: self.may_run(),
            holds_resources: self.holds_resources(),
            needs_drivers: self.needs_drivers(),
            has_api_object: self.api_object.is_some(),
            resize_revision: self.resizing.revision,
        }
    }
}

impl PodRecords {
    pub(crate) fn get(&self, uid: &PodUid) -> Option<&PodRecord> {
        self.entries.get(uid).map(|entry| &entry.record)
    }

    /// For a change that the caller follows up itself. Otherwise see [`Self::touch`].
    pub(crate) fn get_mut(&mut self, uid: &PodUid) -> Option<&mut PodRecord> {
        let entry = self.entries.get_mut(uid)?;
        self.uncounted.insert(uid.clone());
        Some(&mut entry.record)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &PodRecord> + Clone {
        self.entries.values().map(|entry| &entry.record)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn named<'a>(&'a self, name: &'a PodName) -> impl Iterator<Item = &'a PodRecord> {
        self.iter().filter(move |record| record.pod.full_name() == name)
    }

    pub(crate) fn uids_where(&self, which: impl Fn(&PodRecord) -> bool) -> Vec<PodUid> {
        self.iter().filter(|record| which(record)).map(|record| record.uid().clone()).collect()
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub(crate) fn insert(&mut self, record: PodRecord) {
        let uid = record.uid().clone();
        self.entries.insert(uid.clone(), Box::new(Entry { record, wake_at: None, standing: None, counted: None }));
        self.uncounted.insert(uid.clone());
        self.mark(&uid);
    }

    pub(crate) fn remove(&mut self, uid: &PodUid) -> Option<PodRecord> {
        let entry = self.entries.remove(uid)?;
        if let Some(moment) = entry.wake_at {
            self.timers.remove(&(moment, uid.clone()));
        }
        if let Some(requests) = &entry.counted {
            self.totals.subtract(requests);
        }
        self.uncounted.remove(uid);
        self.contingent.remove(uid);
        self.mark_contingent();
        Some(entry.record)
    }

    /// Queues the pod for a sync.
    pub(crate) fn mark(&mut self, uid: &PodUid) {
        if let Some(entry) = self.entries.get(uid) {
            self.marked.insert((entry.record.serial, uid.clone()));
        }
    }

    /// Queues the pod for a sync that also rebuilds its status, and returns its record to be changed.
    pub(crate) fn touch(&mut self, uid: &PodUid) -> Option<&mut PodRecord> {
        self.mark(uid);
        let record = self.get_mut(uid)?;
        record.status_is_stale = true;
        Some(record)
    }

    /// Offers every record to `change`, and touches those for which it returns `true`.
    pub(crate) fn touch_where(&mut self, mut change: impl FnMut(&mut PodRecord) -> bool) {
        for (uid, entry) in &mut self.entries {
            if change(&mut entry.record) {
                entry.record.status_is_stale = true;
                self.marked.insert((entry.record.serial, uid.clone()));
                self.uncounted.insert(uid.clone());
            }
        }
    }

    /// What the pods hold between them.
    pub(crate) fn totals(&mut self) -> &RequestTotals {
        while let Some(uid) = self.uncounted.pop_first() {
            let Some(entry) = self.entries.get_mut(&uid) else { continue };
            let before = std::mem::replace(&mut entry.counted, PodRequests::of(&entry.record));
            if before != entry.counted {
                if let Some(requests) = &before {
                    self.totals.subtract(requests);
                }
                if let Some(requests) = &entry.counted {
                    self.totals.add(requests);
                }
            }
        }
        debug_assert_eq!(self.totals, self.iter().filter_map(PodRequests::of).collect());
        &self.totals
    }

    pub(crate) fn mark_contingent(&mut self) {
        for uid in self.contingent.clone() {
            self.mark(&uid);
        }
    }

    pub(crate) fn mark_due(&mut self, now: Moment) {
        while self.next_wake().is_some_and(|moment| moment <= now) {
            if let Some((_, uid)) = self.timers.pop_first() {
                self.mark(&uid);
            }
        }
    }

    pub(crate) fn next_marked(&mut self) -> Option<PodUid> {
        self.marked.pop_first().map(|(_, uid)| uid)
    }

    pub(crate) fn next_wake(&self) -> Option<Moment> {
        self.timers.first().map(|(moment, _)| *moment)
    }

    /// Ends a sync of the pod: sets its timer, and says whether its standing has changed.
    pub(crate) fn conclude(&mut self, uid: &PodUid, wake_at: Option<Moment>) -> bool {
        let Some(entry) = self.entries.get_mut(uid) else { return false };
        if let Some(moment) = std::mem::replace(&mut entry.wake_at, wake_at) {
            self.timers.remove(&(moment, uid.clone()));
        }
        if let Some(moment) = wake_at {
            self.timers.insert((moment, uid.clone()));
        }
        let (standing, contingent) = (entry.record.standing(), entry.record.is_contingent());
        let changed = entry.standing.as_ref() != Some(&standing);
        entry.standing = Some(standing);
        self.contingent.remove(uid);
        if changed {
            self.mark_contingent();
        }
        if contingent {
            self.contingent.insert(uid.clone());
        }
        changed
    }
}
