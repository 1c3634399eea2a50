//! How an executor says that its work did not get done.

use std::fmt::{self, Display};

/// Why an operation did not get done.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What is known about the outcome.
    pub kind: FailureKind,
    /// Who failed, did not answer or was away. `None` if the fault lies in the pod's spec or in a local file.
    pub peer: Option<Peer>,
    /// The kubelet's name for this cause, where the step alone does not tell.
    pub reason: Option<WaitingReason>,
    /// For people. It names the object, path or call at fault, and holds no secret.
    pub message: String,
}

/// What a failure says about whether the work happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The other side answered with an error.
    Failed,
    /// No answer came in time. The work may have happened, or may still happen.
    Unknown,
    /// The other side is away, or went away during the call. That says nothing about the pod.
    Unavailable,
}

/// Something that an operation depends on, and that can be away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// The container runtime.
    Runtime,
    /// The API server, or the credentials that it takes.
    ApiServer,
    /// A CSI driver, or the controller that attaches its volumes.
    CsiDriver,
    /// A device plugin.
    DevicePlugin,
    /// A DRA driver.
    DraDriver,
    /// systemd, or the bus that leads to it.
    Systemd,
    /// keelet itself, which is out of descriptors, threads or memory.
    Agent,
}

/// Why a container is waiting. Each variant is spelt as `state.waiting.reason` in a pod's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitingReason {
    /// It has exited, and is backing off before its restart.
    CrashLoopBackOff,
    /// Its configuration cannot be built, as when a Secret is missing.
    CreateContainerConfigError,
    /// The runtime would not create it.
    CreateContainerError,
    /// The runtime could not start it.
    RunContainerError,
    /// Its `postStart` hook failed.
    PostStartHookError,
    /// Its image's name cannot be parsed.
    InvalidImageName,
    /// The runtime cannot say whether it has the image.
    ImageInspectError,
    /// The image is absent and may not be pulled.
    ErrImageNeverPull,
    /// The pull failed.
    ErrImagePull,
    /// The pull failed because the registry is away.
    RegistryUnavailable,
    /// The pull failed because the image's signature was refused.
    SignatureValidationFailed,
    /// A pull has failed, and the next is backing off.
    ImagePullBackOff,
    /// The node has no room to attach one of its volumes. No container shows this: a new pod is rejected with it.
    VolumeAttachmentLimitExceeded,
}

impl Display for WaitingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Failure {
    /// A failure of kind [`FailureKind::Failed`].
    pub fn failed(message: impl Display) -> Self {
        Self::new(FailureKind::Failed, message)
    }

    /// A failure of kind [`FailureKind::Unknown`].
    pub fn unknown(message: impl Display) -> Self {
        Self::new(FailureKind::Unknown, message)
    }

    /// A failure of kind [`FailureKind::Unavailable`], for code that does not know whom it serves. Its caller names the
    /// peer with [`Self::with_peer`].
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(FailureKind::Unavailable, message)
    }

    /// `peer` is away.
    pub fn away(peer: Peer, message: impl Display) -> Self {
        Self::unavailable(message).with_peer(peer)
    }

    /// A failure that names no peer and no reason yet.
    pub fn new(kind: FailureKind, message: impl Display) -> Self {
        Self { kind, peer: None, reason: None, message: message.to_string() }
    }

    /// Names the peer, unless a call further down has named one already.
    #[must_use]
    pub fn with_peer(self, peer: Peer) -> Self {
        Self { peer: self.peer.or(Some(peer)), ..self }
    }

    /// Whether the work failed because `peer` is away.
    pub fn is_away(&self, peer: Peer) -> bool {
        self.kind == FailureKind::Unavailable && self.peer == Some(peer)
    }

    /// Sets the reason that the container's status shows.
    #[must_use]
    pub fn with_reason(self, reason: WaitingReason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }
}
