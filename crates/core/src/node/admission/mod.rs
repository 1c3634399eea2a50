//! Whether a new pod may run here, whether a static pod may start yet, and whether a resize fits.
//!
//! Only pods that have left no trace go through admission, and only pods that may still run count against them. So
//! neither a restart nor a reboot can turn a running pod out.

mod affinity;
mod fit;
mod host;
mod preemption;
mod resize;

use std::time::Duration;

use keelet_model::{
    Pod, PodUid,
    event::{Event, Severity},
};

pub(crate) use self::affinity::tolerates;
use crate::{
    Core, Effect, Milestone, Moment,
    pod::{
        Origin, PodRecord, Wait,
        lifecycle::{Cause, Lifecycle, Termination, TerminationReason},
    },
};

/// The scheduler can know of a label or an exit a moment before the node does, so an objection must last this long.
const REJECTION_DELAY: Duration = Duration::from_secs(1);
/// How much longer it is withheld while pods that count against it may have finished unseen, or are about to leave.
const UNCERTAIN_REJECTION_DELAY: Duration = Duration::from_secs(30);
/// How long after the runtime's first answer new pods wait for its listing.
const FIRST_RELIST_TIMEOUT: Duration = Duration::from_secs(2);

impl Core {
    /// Moves the pod on as far as other pods and its source allow, and says what holds it, if anything does.
    pub(crate) fn admit_or_hold(&mut self, uid: &PodUid) -> Option<Wait> {
        self.records.get_mut(uid)?.adopt_if_traced();
        if self.records.get(uid)?.lifecycle().is_unclaimed() {
            self.stop_if_orphaned(uid);
        }
        if self.records.get(uid)?.lifecycle().is_unclaimed()
            && let Err(wait) = self.restore(uid)
        {
            return Some(wait);
        }
        let record = self.records.get(uid)?;
        match *record.lifecycle() {
            Lifecycle::Unclaimed => return Some(Wait::Source),
            Lifecycle::Stopping(_) | Lifecycle::Stopped(..) => return None,
            Lifecycle::Arrived { .. } | Lifecycle::Active if !record.freshness.seen => return None,
            Lifecycle::Arrived { .. } | Lifecycle::Active => {}
        }
        if !record.cleared {
            if let Some(wait) = self.predecessor(record) {
                return Some(wait);
            }
            self.records.get_mut(uid)?.cleared = true;
        }
        if self.records.get(uid)?.lifecycle().is_active() {
            self.admit_resize(uid);
            return None;
        }
        self.admit(uid)
    }

    /// Two versions of a static pod never overlap. Until the runtime has named all that runs, any might be one.
    fn predecessor(&self, record: &PodRecord) -> Option<Wait> {
        if !record.pod.is_static() || record.live_instances().next().is_some() {
            return None;
        }
        if !self.health.listed {
            return Some(Wait::Listing);
        }
        let is_in_the_way = |other: &&PodRecord| match other.origin {
            Origin::Nameless => other.may_run(),
            _ => other.pod.is_static() && other.pod.full_name() == record.pod.full_name() && other.may_run(),
        };
        let other = self.records.iter().filter(|other| other.uid() != record.uid()).find(is_in_the_way)?;
        Some(Wait::Predecessor(other.uid().clone()))
    }

    fn admit(&mut self, uid: &PodUid) -> Option<Wait> {
        let pod = self.records.get(uid)?.pod.clone();
        let relist_settled = self
            .health
            .first_up
            .is_some_and(|up| self.health.listed || self.outbox.due_or_wake_at(up + FIRST_RELIST_TIMEOUT));
        if !relist_settled {
            return Some(Wait::Listing);
        }
        if self.object.is_none() && !pod.is_static() {
            return Some(Wait::NodeObject);
        }
        #[cfg(test)]
        crate::isolation::tests::fail_point("admission", &pod);
        if let Some(termination) = self.refusal(&pod) {
            return self.reject(uid, termination);
        }
        if let Some(resource) = self.placer.missing_plugin(&pod) {
            return Some(Wait::DevicePlugin(resource));
        }
        // If a checkpoint was lost, only the running containers can tell which CPUs are taken.
        let is_unplaced = |other: &PodRecord| other.holds_resources() && !other.freshness.seen;
        if !self.settings.pinned_resources.is_empty()
            && self.outbox.moment() < Moment(UNCERTAIN_REJECTION_DELAY)
            && self.records.iter().any(is_unplaced)
            && !self.outbox.due_or_wake_at(Moment(UNCERTAIN_REJECTION_DELAY))
        {
            return Some(Wait::Placement("the running pods have not all been inspected yet".into()));
        }
        let mut objection = self.mismatch(&pod);
        let mut detail = None;
        if objection.is_none() {
            let others = self.records.iter().filter(|other| other.holds_resources()).map(|other| &other.pod);
            if let Some((termination, holder)) = fit::port_conflict(&pod, others) {
                objection = Some(termination);
                detail = Some(holder);
            }
        }
        self.records.get_mut(uid)?.history.verdict_detail = detail;
        if objection.is_none() {
            let others = self.held_beside(uid);
            if let Some(first) = self.shortages(&pod, &others).first() {
                let termination = first.termination();
                if !pod.is_critical() {
                    objection = Some(termination);
                } else if let Err(impossible) = self.preempt_for(uid) {
                    objection = Some(impossible);
                } else {
                    return Some(Wait::Admission(termination.message));
                }
            }
        }
        let mut pinning = None;
        if objection.is_none() {
            let pinning = pinning.insert(self.placer.pinning(&pod));
            if let Err(rejection) = self.placer.admit(&pod) {
                pinning.refused_by = rejection.by;
                objection = Some(Termination::rejection(rejection.reason, rejection.message));
            }
        }
        let wait = match objection {
            Some(termination) => self.object_to(uid, termination),
            None => {
                let record = self.records.touch(uid)?;
                record.activate();
                record.provisions.placed = true;
                for unsupported in crate::pod_fields::unsupported(&pod) {
                    let message = format!("{} is ignored: {}", unsupported.field, unsupported.why);
                    self.outbox.event(Event::about_pod(&pod, Severity::Warning, "UnsupportedField", message));
                }
                None
            }
        };
        if wait.is_none()
            && let Some(pinning) = pinning
        {
            self.outbox.push(Effect::Milestone(Milestone::Pinned(pinning)));
        }
        wait
    }

    /// The objections that waiting cannot remove.
    fn refusal(&self, pod: &Pod) -> Option<Termination> {
        if self.node.shutdown.is_some() {
            return Some(Termination::new(
                TerminationReason::NodeShutdown,
                "Pod was rejected as the node is shutting down.",
            ));
        }
        self.pressure_rejection(pod).or_else(|| host::refusal(pod, &self.settings))
    }

    fn mismatch(&self, pod: &Pod) -> Option<Termination> {
        let labels = self.object.as_ref().map_or(&self.settings.node_labels, |object| &object.labels);
        let taints = self.object.as_ref().map(|object| &*object.taints).unwrap_or_default();
        affinity::mismatch(pod, &self.settings.node_name, labels, taints)
    }

    fn object_to(&mut self, uid: &PodUid, termination: Termination) -> Option<Wait> {
        let may_yield = |other: &PodRecord| {
            // The scheduler may have stopped counting these, though their CPUs and devices are not back yet.
            let is_over = other.origin != Origin::Wanted || other.is_final_in_api();
            (other.holds_resources() && !other.freshness.seen) || (is_over && self.placer.holds(other.uid()))
        };
        let delay = if self.records.iter().any(may_yield) { UNCERTAIN_REJECTION_DELAY } else { REJECTION_DELAY };
        let since = self.records.get_mut(uid)?.refuse(self.outbox.moment());
        if self.outbox.due_or_wake_at(since + delay) {
            self.reject(uid, termination)
        } else {
            Some(Wait::Admission(termination.message))
        }
    }

    fn reject(&mut self, uid: &PodUid, termination: Termination) -> Option<Wait> {
        let record = self.records.touch(uid)?;
        self.outbox.event(Event::about_pod(
            &record.pod,
            Severity::Warning,
            termination.reason.as_str(),
            termination.message.clone(),
        ));
        self.outbox.push(Effect::Milestone(Milestone::Rejected { reason: termination.reason.to_string() }));
        let termination = Termination { message: format!("Pod was rejected: {}", termination.message), ..termination };
        record.end(Cause::Rejected(termination), Duration::ZERO, self.outbox.moment());
        None
    }
}
