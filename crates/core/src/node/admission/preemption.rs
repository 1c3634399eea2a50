//! Making room for a critical pod.

use keelet_model::{
    PodUid,
    event::{Event, Severity},
    resources::{CPU, MEMORY, QosClass},
};

use super::fit::{Shortage, held};
use crate::{
    Core, Effect, Milestone,
    pod::{
        PodRecord,
        lifecycle::{Cause, Termination, TerminationReason},
    },
    requests::PodRequests,
};

impl Core {
    /// Ends as few pods as will let this one fit, unless enough are ending already.
    pub(super) fn preempt_for(&mut self, uid: &PodUid) -> Result<(), Termination> {
        let Some(critical) = self.records.get(uid) else { return Ok(()) };
        let is_staying = |other: &PodRecord| other.holds_resources() && other.lifecycle().is_active();
        let staying = self.records.iter().filter(|other| is_staying(other)).filter_map(PodRequests::of).collect();
        let needs = self.shortages(&critical.pod, &staying);
        let Some(resource) = needs.first().map(|need| need.resource.clone()) else { return Ok(()) };
        let outranks = |other: &&PodRecord| !other.pod.is_critical() || other.pod.priority() < critical.pod.priority();
        let candidates: Vec<_> = self.records.iter().filter(|other| is_staying(other)).filter(outranks).collect();
        let Some(victims) = choose(&candidates, &needs) else {
            let message = format!(
                "Unexpected error while attempting to recover from admission failure: preemption: no set of running pods found to reclaim {resource}"
            );
            return Err(Termination::rejection("UnexpectedAdmissionError", message));
        };
        for victim in victims {
            let Some(record) = self.records.touch(&victim) else { continue };
            let termination =
                Termination::disruption(TerminationReason::Preempting, "Preempted in order to admit critical pod");
            self.outbox.event(Event::about_pod(
                &record.pod,
                Severity::Warning,
                termination.reason.as_str(),
                termination.message.clone(),
            ));
            self.outbox.push(Effect::Milestone(Milestone::Preempted { resource: resource.clone() }));
            record.end(Cause::Killed(termination), record.pod.termination_grace(), self.outbox.moment());
        }
        Ok(())
    }
}

/// A class loses only the pods that would be needed even if all pods of the classes below it went.
fn choose(candidates: &[&PodRecord], needs: &[Shortage]) -> Option<Vec<PodUid>> {
    let mut victims: Vec<&PodRecord> = Vec::new();
    for class in [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort] {
        let below: Vec<_> = candidates.iter().copied().filter(|each| each.qos < class).collect();
        let mut pool: Vec<_> = candidates.iter().copied().filter(|each| each.qos == class).collect();
        while distance(needs, victims.iter().chain(&below).copied()) > 0.0 {
            let cost = |candidate: &PodRecord| {
                let left = distance(needs, victims.iter().chain(&below).copied().chain([candidate]));
                (left.to_bits(), held(candidate, MEMORY), held(candidate, CPU))
            };
            let (best, _) = pool.iter().enumerate().min_by_key(|(_, candidate)| cost(candidate))?;
            victims.push(pool.swap_remove(best));
        }
    }
    Some(victims.iter().map(|victim| victim.uid().clone()).collect())
}

/// How far the needs are from met once these pods have gone. Never negative, so its bits sort as it does.
fn distance<'a>(needs: &[Shortage], gone: impl Iterator<Item = &'a PodRecord> + Clone) -> f64 {
    let unmet = |need: &Shortage| {
        let freed = gone.clone().fold(0_i64, |sum, record| sum.saturating_add(held(record, &need.resource)));
        (need.missing().saturating_sub(freed).max(0) as f64 / need.missing() as f64).powi(2)
    };
    needs.iter().map(unmet).sum()
}
