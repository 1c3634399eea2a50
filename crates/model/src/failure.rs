//! How an executor says that its work did not get done.

use std::fmt::Display;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// The kubelet's name for this cause, such as `CreateContainerConfigError`, where the step alone does not tell.
    pub reason: Option<&'static str>,
    /// For people. It names the object, path or call at fault, and holds no secret.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The other side answered with an error.
    Failed,
    /// No answer came in time. The work may have happened, or may still happen.
    Unknown,
    /// The other side is away, or went away during the call. That says nothing about the pod.
    Unavailable,
}

impl Failure {
    pub fn failed(message: impl Display) -> Self {
        Self::new(FailureKind::Failed, message)
    }

    pub fn unknown(message: impl Display) -> Self {
        Self::new(FailureKind::Unknown, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(FailureKind::Unavailable, message)
    }

    pub fn new(kind: FailureKind, message: impl Display) -> Self {
        Self { kind, reason: None, message: message.to_string() }
    }

    #[must_use]
    pub fn with_reason(self, reason: &'static str) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }
}
