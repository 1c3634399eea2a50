//! Every change to a pod's [`Lifecycle`]. The field is private to the record, so there is no other.
//!
//! A transition that does not apply to the current state changes nothing.

use std::time::Duration;

use keelet_model::Role;

use super::PodRecord;
use crate::{
    Moment,
    pod::lifecycle::{Cause, Ending, Lifecycle, Phase, Termination},
};

impl PodRecord {
    /// From `Unclaimed` to `Arrived`: a source has the pod.
    pub(crate) fn arrive(&mut self) {
        if self.lifecycle == Lifecycle::Unclaimed {
            self.enter(Lifecycle::Arrived { refused_since: None });
        }
    }

    /// Notes that an arrived pod does not fit, and returns when that was first noted.
    pub(crate) fn refuse(&mut self, now: Moment) -> Moment {
        match &mut self.lifecycle {
            Lifecycle::Arrived { refused_since } => *refused_since.get_or_insert(now),
            _ => now,
        }
    }

    /// From `Arrived` to `Active`: this agent has admitted the pod, or found that an earlier one had.
    pub(crate) fn activate(&mut self) {
        if matches!(self.lifecycle, Lifecycle::Arrived { .. }) {
            self.enter(Lifecycle::Active);
        }
    }

    /// To `Stopping`. For a pod that is stopping already, the deadline can come closer, and a kill outranks a deletion.
    pub(crate) fn end(&mut self, cause: Cause, grace: Duration, now: Moment) {
        let deadline = now + grace;
        match self.lifecycle.clone() {
            Lifecycle::Stopped(..) => {}
            Lifecycle::Stopping(mut ending) => {
                ending.deadline = ending.deadline.min(deadline);
                if ending.cause == Cause::Deleted && matches!(cause, Cause::Killed(_)) {
                    ending.cause = cause;
                }
                self.enter(Lifecycle::Stopping(ending));
            }
            earlier => {
                self.log_end(&cause, grace);
                self.enter(Lifecycle::Stopping(Ending { cause, since: now, deadline, admitted: earlier.is_active() }));
            }
        }
    }

    /// From `Stopping` to `Stopped`, which decides the final phase. No container may run or be able to start.
    pub(crate) fn finish_stopping(&mut self) {
        let Lifecycle::Stopping(ending) = &self.lifecycle else { return };
        let succeeded = self.containers().all(|(role, _, container_record)| {
            role != Role::App
                || (container_record.exit().is_some_and(|exit| exit.code == 0) && !container_record.is_superseded())
        });
        let phase = match ending.cause {
            Cause::Reported(phase) => phase,
            Cause::Finished | Cause::Deleted if succeeded => Phase::Succeeded,
            _ => Phase::Failed,
        };
        self.enter(Lifecycle::Stopped(ending.clone(), phase));
    }

    fn log_end(&self, cause: &Cause, grace: Duration) {
        let pod = self.pod.full_name();
        match cause {
            Cause::Killed(Termination { reason, message, .. }) => {
                tracing::warn!(%pod, %reason, ?grace, "killing a pod: {message}");
            }
            Cause::Rejected(Termination { reason, message, .. }) => {
                let detail = self.history.verdict_detail.as_deref();
                tracing::warn!(%pod, %reason, detail, "rejected: {message}");
            }
            Cause::Deleted if self.live_instances().next().is_some() => {
                tracing::info!(%pod, ?grace, "stopping a pod that was deleted");
            }
            Cause::Deleted | Cause::Finished | Cause::Reported(_) => tracing::debug!(%pod, ?cause, "stopping a pod"),
        }
    }

    fn enter(&mut self, next: Lifecycle) {
        self.lifecycle = next;
        self.status_is_stale = true;
    }
}
