//! The states of a pod's life cycle, which runs one way. `record::transitions` holds the only code that changes it.

use std::fmt;

use keelet_model::{api, items};
use serde::{Deserialize, Serialize};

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
    /// No container runs, its devices and claims are free, and the phase is final.
    Stopped(Ending, Phase),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ending {
    pub(crate) cause: Cause,
    pub(crate) since: Moment,
    /// When its containers are to be killed. It can only come closer.
    pub(crate) deadline: Moment,
    /// It had been admitted when the end began, so its requests count against the node until it has stopped.
    pub(crate) admitted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cause {
    /// Its containers have done all that they will do.
    Finished,
    /// The API server already held this final phase when the pod arrived.
    Reported(Phase),
    Deleted,
    Rejected(Termination),
    /// The node ends it: by eviction, preemption, shutdown or deadline. It fails, however its containers exit.
    Killed(Termination),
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
pub(crate) struct Termination {
    pub(crate) reason: TerminationReason,
    pub(crate) message: String,
    /// The pod gets the `DisruptionTarget` condition: it is not at fault.
    pub(crate) disruption: bool,
}

/// The `reason` in a pod's status. It is text in the API and in the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) enum TerminationReason {
    Evicted,
    Preempting,
    /// It was running when the node began to shut down.
    Terminated,
    /// It arrived while the node was shutting down.
    NodeShutdown,
    DeadlineExceeded,
    /// One that is only shown and decides nothing, such as `OutOfcpu` or a controller's `NodeLost`.
    Other(String),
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

    pub(crate) fn termination(&self) -> Option<&Termination> {
        match self.cause()? {
            Cause::Rejected(termination) | Cause::Killed(termination) => Some(termination),
            _ => None,
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        *self == Self::Active
    }

    pub(crate) fn is_unclaimed(&self) -> bool {
        *self == Self::Unclaimed
    }

    /// Whether the node is ending or refusing the pod for this reason.
    pub(crate) fn ends_for(&self, reason: &TerminationReason) -> bool {
        self.termination().is_some_and(|termination| termination.reason == *reason)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped(..))
    }

    /// Whether it was admitted and its containers have not all stopped for good.
    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self, Self::Active | Self::Stopping(Ending { admitted: true, .. }))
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

    /// Whether the status is that of a pod that has not got past `Pending`.
    pub(crate) fn is_pending_in(status: &api::PodStatus) -> bool {
        status.phase.as_deref().is_none_or(|phase| phase == Self::Pending.as_str())
    }

    /// The status's phase, if it is a final one.
    pub(crate) fn final_of(status: &api::PodStatus) -> Option<Self> {
        [Self::Succeeded, Self::Failed].into_iter().find(|phase| status.phase.as_deref() == Some(phase.as_str()))
    }
}

impl Termination {
    pub(crate) fn new(reason: TerminationReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), disruption: false }
    }

    pub(crate) fn disruption(reason: TerminationReason, message: impl Into<String>) -> Self {
        Self { disruption: true, ..Self::new(reason, message) }
    }

    /// A refusal at admission, under the kubelet's name for it.
    pub(crate) fn rejection(name: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(TerminationReason::Other(name.into()), message)
    }

    /// The termination that an earlier agent had begun, if the status tells of one.
    pub(crate) fn reported_in(status: &api::PodStatus) -> Option<Self> {
        let reason = TerminationReason::from(status.reason.clone()?);
        if matches!(reason, TerminationReason::NodeShutdown | TerminationReason::Other(_)) {
            return None;
        }
        let by_kubelet = |condition: &api::PodCondition| {
            condition.type_ == DISRUPTION_TARGET && condition.reason.as_deref() == Some(TERMINATION_BY_KUBELET)
        };
        let disruption = items(&status.conditions).iter().any(by_kubelet);
        Some(Self { reason, message: status.message.clone().unwrap_or_default(), disruption })
    }
}

impl TerminationReason {
    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Evicted => "Evicted",
            Self::Preempting => "Preempting",
            Self::Terminated => "Terminated",
            Self::NodeShutdown => "NodeShutdown",
            Self::DeadlineExceeded => "DeadlineExceeded",
            Self::Other(name) => name,
        }
    }
}

impl fmt::Display for TerminationReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl From<String> for TerminationReason {
    fn from(name: String) -> Self {
        let known = [Self::Evicted, Self::Preempting, Self::Terminated, Self::NodeShutdown, Self::DeadlineExceeded];
        known.into_iter().find(|reason| reason.as_str() == name).unwrap_or(Self::Other(name))
    }
}

impl From<TerminationReason> for String {
    fn from(reason: TerminationReason) -> Self {
        reason.as_str().to_owned()
    }
}
