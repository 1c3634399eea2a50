//! Whether a new pod may run here, whether a static pod may start yet, and whether a resize fits.
//!
//! Only pods that have left no trace are judged, and only pods that may still run count against them. So neither a
//! restart nor a reboot can turn a running pod out.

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

pub(super) use self::affinity::tolerates;
use crate::{
    Core, Effect, Milestone, Moment,
    pod::{
        Origin, Record, Wait,
        life::{Cause, Life, Verdict},
    },
};

/// The scheduler can know of a label or an exit a moment before the node does, so an objection must last this long.
const SECOND_THOUGHTS: Duration = Duration::from_secs(1);
/// How much longer it is withheld while pods that count against it may have finished unseen, or are about to leave.
const UNCERTAINTY: Duration = Duration::from_secs(30);
/// How long after the runtime's first answer new pods wait for its listing.
const LISTING_PATIENCE: Duration = Duration::from_secs(2);

impl Core {
    /// Moves the pod on as far as other pods and its source allow, and says what holds it, if anything does.
    pub(crate) fn judge(&mut self, uid: &PodUid) -> Option<Wait> {
        self.records.get_mut(uid)?.adopt_if_traced();
        if self.records.get(uid)?.life == Life::Unclaimed {
            self.disown_if_unwanted(uid);
        }
        let record = self.records.get(uid)?;
        match record.life {
            Life::Unclaimed => return Some(Wait::Source),
            Life::Stopping(_) | Life::Stopped(..) => return None,
            Life::Arrived { .. } | Life::Active if !record.sight.seen => return None,
            Life::Arrived { .. } | Life::Active => {}
        }
        if !record.cleared {
            if let Some(wait) = self.predecessor(record) {
                return Some(wait);
            }
            self.records.get_mut(uid)?.cleared = true;
        }
        if self.records.get(uid)?.life == Life::Active {
            self.judge_resize(uid);
            return None;
        }
        self.admit(uid)
    }

    /// Two versions of a static pod never overlap. Until the runtime has named all that runs, any might be one.
    fn predecessor(&self, record: &Record) -> Option<Wait> {
        if !record.pod.is_static() || record.live_runs().next().is_some() {
            return None;
        }
        if !self.health.listed {
            return Some(Wait::Listing);
        }
        let is_in_the_way = |other: &&Record| match other.origin {
            Origin::Nameless => other.may_run(),
            _ => other.pod.is_static() && other.pod.full_name() == record.pod.full_name() && other.may_run(),
        };
        let other = self.records.iter().filter(|other| other.uid() != record.uid()).find(is_in_the_way)?;
        Some(Wait::Predecessor(other.uid().clone()))
    }

    fn admit(&mut self, uid: &PodUid) -> Option<Wait> {
        let pod = self.records.get(uid)?.pod.clone();
        let impatient =
            self.health.first_up.is_some_and(|up| self.health.listed || self.agenda.reached(up + LISTING_PATIENCE));
        if !impatient {
            return Some(Wait::Listing);
        }
        if self.object.is_none() && !pod.is_static() {
            return Some(Wait::NodeObject);
        }
        if let Some(verdict) = self.refusal(&pod) {
            return self.reject(uid, verdict);
        }
        if let Some(resource) = self.placer.missing_plugin(&pod) {
            return Some(Wait::DevicePlugin(resource));
        }
        // If a checkpoint was lost, only the running containers can tell which CPUs are taken.
        let is_unplaced = |other: &Record| other.holds_resources() && !other.sight.seen;
        if !self.settings.pinned_resources.is_empty()
            && self.agenda.moment() < Moment(UNCERTAINTY)
            && self.records.iter().any(is_unplaced)
            && !self.agenda.reached(Moment(UNCERTAINTY))
        {
            return Some(Wait::Placement("the running pods have not all been inspected yet".into()));
        }
        let mut objection = self.mismatch(&pod);
        if objection.is_none() {
            let others = self.held_beside(uid);
            if let Some(first) = self.shortages(&pod, &others).first() {
                let verdict = first.verdict();
                objection = Some(match pod.is_critical().then(|| self.preempt_for(uid)) {
                    Some(Ok(())) => return Some(Wait::Admission(verdict.message)),
                    Some(Err(verdict)) => verdict,
                    None => verdict,
                });
            }
        }
        let objection = objection.or_else(|| {
            self.placer.admit(&pod).err().map(|rejection| Verdict::new(rejection.reason, rejection.message))
        });
        match objection {
            Some(verdict) => self.object_to(uid, verdict),
            None => {
                let record = self.records.touch(uid)?;
                (record.life, record.provisions.placed) = (Life::Active, true);
                for unsupported in crate::pod_fields::unsupported(&pod) {
                    let message = format!("{} is ignored: {}", unsupported.field, unsupported.why);
                    self.agenda.event(Event::about_pod(&pod, Severity::Warning, "UnsupportedField", message));
                }
                None
            }
        }
    }

    /// The reasons that no second thought can change.
    fn refusal(&self, pod: &Pod) -> Option<Verdict> {
        let shutdown = self.node.shutdown.as_ref();
        let verdict = shutdown.map(|_| Verdict::new("NodeShutdown", "Pod was rejected as the node is shutting down."));
        verdict.or_else(|| self.pressure_verdict(pod)).or_else(|| host::refusal(pod, &self.settings))
    }

    fn mismatch(&self, pod: &Pod) -> Option<Verdict> {
        let labels = self.object.as_ref().map_or(&self.settings.node_labels, |object| &object.labels);
        let taints = self.object.as_ref().map(|object| &*object.taints).unwrap_or_default();
        let others = self.records.iter().filter(|other| other.holds_resources()).map(|other| &other.pod);
        affinity::mismatch(pod, &self.settings.node_name, labels, taints).or_else(|| fit::port_conflict(pod, others))
    }

    fn object_to(&mut self, uid: &PodUid, verdict: Verdict) -> Option<Wait> {
        let may_yield = |other: &Record| {
            (other.holds_resources() && !other.sight.seen)
                || (other.origin != Origin::Wanted && self.placer.holds(other.uid()))
        };
        let patience = if self.records.iter().any(may_yield) { UNCERTAINTY } else { SECOND_THOUGHTS };
        let Life::Arrived { refused_since } = &mut self.records.get_mut(uid)?.life else { return None };
        let since = *refused_since.get_or_insert(self.agenda.moment());
        if self.agenda.reached(since + patience) {
            self.reject(uid, verdict)
        } else {
            Some(Wait::Admission(verdict.message))
        }
    }

    fn reject(&mut self, uid: &PodUid, verdict: Verdict) -> Option<Wait> {
        let record = self.records.touch(uid)?;
        tracing::warn!(pod = %record.pod.full_name(), reason = verdict.reason, "rejected: {}", verdict.message);
        self.agenda.event(Event::about_pod(&record.pod, Severity::Warning, &verdict.reason, verdict.message.clone()));
        self.agenda.push(Effect::Milestone(Milestone::Rejected { reason: verdict.reason.clone() }));
        let verdict = Verdict { message: format!("Pod was rejected: {}", verdict.message), ..verdict };
        record.end(Cause::Rejected(verdict), Duration::ZERO, self.agenda.moment());
        None
    }
}
