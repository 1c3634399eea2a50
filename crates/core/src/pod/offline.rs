//! A pod's copy in the offline store: when it is written and removed, and whether the pod may start from it.

use std::{sync::Arc, time::Duration};

use keelet_model::{Role, Timestamp, api, items, node::StoredPod};

use super::{
    Origin, PodRecord, PodSync, Wait,
    containers::is_outdated,
    opt_in::{OfflineStart, OptIns},
    step::Step,
};
use crate::{
    OfflineSettings, PodAction,
    node::tolerates,
    time::{between, seconds},
};

/// A machine without a clock of its own starts from the last time that it saved, which can be this much behind.
const CLOCK_SLACK: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Offline {
    copy: Copy,
    /// What the store had of the pod, until the API server has been heard.
    pub(crate) restoration: Option<Box<Restoration>>,
}

/// What the store is known to hold.
#[derive(Clone, Copy, Default, PartialEq)]
enum Copy {
    /// Perhaps an old one.
    #[default]
    Stale,
    /// The current one, as of so many runs of its containers, unless the write fails.
    Requested {
        runs: u64,
    },
    Absent,
}

pub(crate) enum Restoration {
    /// The pod has not been started from it.
    Offered(StoredPod),
    Running {
        status: Arc<api::PodStatus>,
        last_contact: Timestamp,
    },
}

impl Offline {
    /// The pod, or an object that it needs, has changed.
    pub(crate) fn invalidate(&mut self) {
        if self.copy != Copy::Absent {
            self.copy = Copy::Stale;
        }
    }

    /// A write or a removal has failed, and may have done either part of its work.
    pub(super) fn note_doubt(&mut self) {
        self.copy = Copy::Stale;
    }

    pub(super) fn note_removed(&mut self) {
        self.copy = Copy::Absent;
    }
}

/// Why the pod is not to start without the API server's word, if there is a reason.
pub(crate) fn reason_to_stay_down(
    stored: &StoredPod,
    settings: &OfflineSettings,
    now: Timestamp,
) -> Option<&'static str> {
    let (pod, age) = (&stored.object.pod, between(stored.last_contact, now));
    let unreachable =
        api::Taint { key: "node.kubernetes.io/unreachable".into(), effect: "NoExecute".into(), ..Default::default() };
    // As for the taint eviction controller, the first toleration that matches counts.
    let toleration = items(&pod.spec().tolerations).iter().find(|each| tolerates(each, &unreachable));
    let is_still_tolerated = toleration.is_some_and(|it| it.toleration_seconds.is_none_or(|most| age < seconds(most)));
    if between(now, stored.last_contact) > CLOCK_SLACK {
        Some("the clock is behind the store, so the store's age is unknown")
    } else if age > settings.max_age {
        Some("the store is older than offlineStart.maxAge")
    } else if OptIns::of(pod).offline_start == OfflineStart::Always {
        None
    } else if stored.has_attached_disk {
        Some("its disk may have been attached to another node")
    } else if !is_still_tolerated {
        Some("its toleration of an unreachable node has run out, so it may have been replaced")
    } else {
        None
    }
}

impl PodRecord {
    /// Its spec may then be older than its containers, so none is stopped or removed for differing from it.
    pub(crate) fn runs_from_store(&self) -> bool {
        matches!(self.offline.restoration.as_deref(), Some(Restoration::Running { .. }))
    }

    /// The status that the API server holds, or held when the pod was stored.
    pub(crate) fn api_status(&self) -> Option<&Arc<api::PodStatus>> {
        match (&self.api_object, self.offline.restoration.as_deref()) {
            (Some(api_object), _) => Some(&api_object.status),
            (None, Some(Restoration::Running { status, .. })) => Some(status),
            (None, _) => None,
        }
    }

    /// Reads from the API server all that has come from the store.
    pub(crate) fn leave_store(&mut self) {
        if self.runs_from_store() {
            self.refresh_volumes(|_| true);
            self.provisions.objects_watched = false;
            self.config.invalidate();
            self.tasks.reset_backoff(|step, _| step.reads_objects());
        }
        self.offline.restoration = None;
    }

    /// How often its containers have run. `None` until each has run as its spec now is, so that a pod which has never
    /// been allowed its image does not get it offline.
    fn runs(&self) -> Option<u64> {
        let lasting = self.containers().filter(|(role, ..)| *role != Role::Ephemeral);
        lasting
            .map(|(_, container, container_record)| {
                let latest = container_record.latest.as_ref().filter(|latest| !is_outdated(latest, container))?;
                Some(u64::from(latest.attempt) + 1)
            })
            .sum()
    }
}

impl PodSync<'_> {
    /// Whether the store may hold a copy of the pod.
    pub(super) fn may_be_stored(&self) -> bool {
        self.node.settings.offline.is_some() && !self.record.pod.is_static() && self.record.offline.copy != Copy::Absent
    }

    pub(super) fn keep_stored(&mut self) {
        let record = &mut *self.record;
        if self.node.settings.offline.is_none() || record.pod.is_static() {
            return;
        }
        // Only the API server could say whether a pod that can finish has done so.
        let is_unfit = record.pod.can_finish() || record.opt_ins.offline_start == OfflineStart::Never;
        if record.tasks.carry_on(|step| *step == Step::Unstore) {
            return;
        }
        if record.lifecycle().ending().is_some() || (record.origin == Origin::Wanted && is_unfit) {
            record.tasks.abort(&Step::Store, self.outbox);
            if self.may_be_stored() {
                self.want(Step::Unstore, || PodAction::Unstore);
            }
        } else if !record.tasks.carry_on(|step| *step == Step::Store)
            && record.lifecycle().is_active()
            && record.api_object.is_some()
            && !record.runs_from_store()
            && let (Some(runs), Some(status)) = (record.runs(), record.status.clone())
            && record.offline.copy != (Copy::Requested { runs })
            && self.outbox.due_or_wake_at(record.provisions.refresh_from)
            && self.want(Step::Store, || PodAction::Store { status })
        {
            self.record.offline.copy = Copy::Requested { runs };
        }
    }

    pub(super) fn name_store_wait(&mut self) {
        if let Some(Restoration::Running { last_contact, .. }) = self.record.offline.restoration.as_deref() {
            self.wait(Wait::RunsFromStore(*last_contact));
        }
    }
}
