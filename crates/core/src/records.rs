//! All the pods' records, with the ones that need a look and the times at which the others will.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{PodName, PodUid};

use crate::{
    Moment,
    pod::{Origin, Record, life::Life},
    tally::{Share, Tally},
};

#[derive(Default)]
pub(crate) struct Records {
    entries: BTreeMap<PodUid, Box<Entry>>,
    /// In order of arrival, which is the order of admission.
    marked: BTreeSet<(u64, PodUid)>,
    timers: BTreeSet<(Moment, PodUid)>,
    /// The pods that wait for another pod, or for the node.
    contingent: BTreeSet<PodUid>,
    serials: u64,
    tally: Tally,
    /// The pods that may have changed since they were last counted into the tally.
    uncounted: BTreeSet<PodUid>,
}

struct Entry {
    record: Record,
    wake_at: Option<Moment>,
    standing: Option<Standing>,
    counted: Option<Share>,
}

/// What other pods and the node can tell of a pod. They are not troubled while it stays the same.
#[derive(PartialEq)]
struct Standing {
    life: std::mem::Discriminant<Life>,
    origin: Origin,
    seen: bool,
    may_run: bool,
    holds_resources: bool,
    has_remote: bool,
    resize_revision: u32,
}

impl Record {
    pub(crate) fn is_contingent(&self) -> bool {
        let lacks_mirror = self.pod.is_static() && self.remote.is_none();
        lacks_mirror || self.waits.iter().any(|(wait, _)| wait.is_contingent())
    }

    fn standing(&self) -> Standing {
        Standing {
            life: std::mem::discriminant(&self.life),
            origin: self.origin,
            seen: self.sight.seen,
            may_run: self.may_run(),
            holds_resources: self.holds_resources(),
            has_remote: self.remote.is_some(),
            resize_revision: self.resizing.revision,
        }
    }
}

impl Records {
    pub(crate) fn get(&self, uid: &PodUid) -> Option<&Record> {
        self.entries.get(uid).map(|entry| &entry.record)
    }

    /// For a change that the caller follows up itself. Otherwise see [`Self::touch`].
    pub(crate) fn get_mut(&mut self, uid: &PodUid) -> Option<&mut Record> {
        let entry = self.entries.get_mut(uid)?;
        self.uncounted.insert(uid.clone());
        Some(&mut entry.record)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Record> + Clone {
        self.entries.values().map(|entry| &entry.record)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn named<'a>(&'a self, name: &'a PodName) -> impl Iterator<Item = &'a Record> {
        self.iter().filter(move |record| record.pod.full_name() == name)
    }

    pub(crate) fn uids_where(&self, which: impl Fn(&Record) -> bool) -> Vec<PodUid> {
        self.iter().filter(|record| which(record)).map(|record| record.uid().clone()).collect()
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub(crate) fn insert(&mut self, record: Record) {
        let uid = record.uid().clone();
        self.entries.insert(uid.clone(), Box::new(Entry { record, wake_at: None, standing: None, counted: None }));
        self.uncounted.insert(uid.clone());
        self.mark(&uid);
    }

    pub(crate) fn remove(&mut self, uid: &PodUid) -> Option<Record> {
        let entry = self.entries.remove(uid)?;
        if let Some(moment) = entry.wake_at {
            self.timers.remove(&(moment, uid.clone()));
        }
        entry.counted.iter().for_each(|share| self.tally.subtract(share));
        self.uncounted.remove(uid);
        self.contingent.remove(uid);
        self.mark_contingent();
        Some(entry.record)
    }

    /// Has the pod looked at again.
    pub(crate) fn mark(&mut self, uid: &PodUid) {
        if let Some(entry) = self.entries.get(uid) {
            self.marked.insert((entry.record.serial, uid.clone()));
        }
    }

    /// The same, for a change that may show in its status.
    pub(crate) fn touch(&mut self, uid: &PodUid) -> Option<&mut Record> {
        self.mark(uid);
        let record = self.get_mut(uid)?;
        record.status_is_stale = true;
        Some(record)
    }

    pub(crate) fn touch_where(&mut self, mut change: impl FnMut(&mut Record) -> bool) {
        for (uid, entry) in &mut self.entries {
            if change(&mut entry.record) {
                entry.record.status_is_stale = true;
                self.marked.insert((entry.record.serial, uid.clone()));
                self.uncounted.insert(uid.clone());
            }
        }
    }

    /// What the pods hold between them.
    pub(crate) fn tally(&mut self) -> &Tally {
        while let Some(uid) = self.uncounted.pop_first() {
            let Some(entry) = self.entries.get_mut(&uid) else { continue };
            let before = std::mem::replace(&mut entry.counted, Share::of(&entry.record));
            if before != entry.counted {
                before.iter().for_each(|share| self.tally.subtract(share));
                entry.counted.iter().for_each(|share| self.tally.add(share));
            }
        }
        debug_assert_eq!(self.tally, self.iter().filter_map(Share::of).collect());
        &self.tally
    }

    pub(crate) fn mark_contingent(&mut self) {
        for uid in self.contingent.clone() {
            self.mark(&uid);
        }
    }

    pub(crate) fn mark_due(&mut self, now: Moment) {
        while self.next_wake().is_some_and(|moment| moment <= now) {
            self.timers.pop_first().into_iter().for_each(|(_, uid)| self.mark(&uid));
        }
    }

    pub(crate) fn next_marked(&mut self) -> Option<PodUid> {
        self.marked.pop_first().map(|(_, uid)| uid)
    }

    pub(crate) fn next_wake(&self) -> Option<Moment> {
        self.timers.first().map(|(moment, _)| *moment)
    }

    /// Ends a look at the pod, and says whether its standing has changed.
    pub(crate) fn conclude(&mut self, uid: &PodUid, wake_at: Option<Moment>) -> bool {
        let Some(entry) = self.entries.get_mut(uid) else { return false };
        if let Some(moment) = std::mem::replace(&mut entry.wake_at, wake_at) {
            self.timers.remove(&(moment, uid.clone()));
        }
        self.timers.extend(wake_at.map(|moment| (moment, uid.clone())));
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
