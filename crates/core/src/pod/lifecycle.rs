//! A pod's life on the node, which runs one way.

use std::time::Duration;

use keelet_model::{api, items};
use serde::{Deserialize, Serialize};

use super::{Origin, PodRecord};
use crate::Moment;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Lifecycle {
    /// It was found on the node, and its source has not been heard from. It is left alone.
    Unclaimed,
    /// It awaits admission.
    Arrived { refused_since: Option<Moment> },
    /// It was admitted, by this agent or an earlier one, and is never put through admission again.
    Active,
    /// No container will start again.
    Stopping(Ending),
    /// None runs either, and the phase is final.
    Stopped(Ending, Phase),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ending {
    pub(crate) cause: Cause,
    pub(crate) since: Moment,
    /// When its containers are to be killed. It can only come closer.
    pub(crate) deadline: Moment,
    /// It held its share of the node when the end began.
    pub(crate) admitted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cause {
    /// Its containers have done all that they will do.
    Finished,
    /// The API server already held this final phase when the pod arrived.
    Reported(Phase),
    Deleted,
    Rejected(TerminationReason),
    /// It fails, however its containers exit.
    Killed(TerminationReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// Why the node ends or refuses a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TerminationReason {
    pub(crate) reason: String,
    pub(crate) message: String,
    /// The pod gets the `DisruptionTarget` condition: it is not at fault.
    pub(crate) disruption: bool,
}

pub(crate) const DISRUPTION_TARGET: &str = "DisruptionTarget";
pub(crate) const TERMINATION_BY_KUBELET: &str = "TerminationByKubelet";

impl Lifecycle {
    pub(crate) fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Stopping(ending) | Self::Stopped(ending, _) => Some(ending),
            _ => None,
        }
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        self.ending().map(|ending| &ending.cause)
    }

    pub(crate) fn termination(&self) -> Option<&TerminationReason> {
        match self.cause()? {
            Cause::Rejected(termination) | Cause::Killed(termination) => Some(termination),
            _ => None,
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped(..))
    }

    /// Whether it was admitted and its containers have not all stopped for good.
    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self, Self::Active | Self::Stopping(Ending { admitted: true, .. }))
    }
}

impl PodRecord {
    /// Begins the pod's end, or brings it closer.
    pub(crate) fn end(&mut self, cause: Cause, grace: Duration, now: Moment) {
        let deadline = now + grace;
        match &mut self.lifecycle {
            Lifecycle::Stopped(..) => {}
            Lifecycle::Stopping(ending) => {
                ending.deadline = ending.deadline.min(deadline);
                if ending.cause == Cause::Deleted && matches!(cause, Cause::Killed(_)) {
                    ending.cause = cause;
                }
            }
            lifecycle => {
                let admitted = *lifecycle == Lifecycle::Active;
                tracing::debug!(pod = %self.pod.full_name(), ?cause, "stopping");
                *lifecycle = Lifecycle::Stopping(Ending { cause, since: now, deadline, admitted });
            }
        }
        self.status_is_stale = true;
    }

    /// Whether its requests and ports count against the node. A finished pod holds nothing, and neither does one that
    /// the scheduler no longer sees.
    pub(crate) fn holds_resources(&self) -> bool {
        self.lifecycle.is_under_way() && self.origin == Origin::Wanted && !self.is_final_in_api()
    }
}

impl Phase {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }

    /// The status's phase, if it is a final one.
    pub(crate) fn final_of(status: &api::PodStatus) -> Option<Self> {
        [Self::Succeeded, Self::Failed].into_iter().find(|phase| status.phase.as_deref() == Some(phase.as_str()))
    }
}

impl TerminationReason {
    pub(crate) fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), disruption: false }
    }

    pub(crate) fn disruption(reason: &str, message: impl Into<String>) -> Self {
        Self { disruption: true, ..Self::new(reason, message) }
    }

    /// The termination reason that an earlier agent had reported. Other reasons, such as `NodeLost`, come from controllers.
    pub(crate) fn reported_in(status: &api::PodStatus) -> Option<Self> {
        let reason = status.reason.as_deref()?;
        let by_kubelet = |condition: &api::PodCondition| {
            condition.type_ == DISRUPTION_TARGET && condition.reason.as_deref() == Some(TERMINATION_BY_KUBELET)
        };
        ["Evicted", "Preempting", "Terminated", "DeadlineExceeded"].contains(&reason).then(|| Self {
            disruption: items(&status.conditions).iter().any(by_kubelet),
            ..Self::new(reason, status.message.clone().unwrap_or_default())
        })
    }
}
