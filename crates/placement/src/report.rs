//! What a [`crate::Placer`] tells its caller.

use std::collections::BTreeMap;

use keelet_model::{
    PodUid,
    share::{Manager, Share},
};

use crate::Held;

/// A setting that does not suit the machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {cause}")]
pub struct Error {
    /// Its name in a `KubeletConfiguration`.
    pub field: &'static str,
    pub cause: String,
}

/// A checkpoint that could not be used, in whole or in part.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}: {cause}")]
pub struct Warning {
    /// Its name under the root directory.
    pub file: &'static str,
    pub cause: CheckpointError,
}

/// What is wrong with a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CheckpointError {
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("was written for the policy {stored:?}, which is now {configured:?}")]
    OtherPolicy { stored: String, configured: &'static str },
    /// `pods` lists their UIDs. The rest of the checkpoint was used.
    #[error("what these pods held no longer fits the machine and its reservations: {pods}")]
    NoLongerFits { pods: String },
}

/// Why a pod is not admitted, in the kubelet's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub reason: &'static str,
    pub message: String,
    /// `None` for devices.
    pub by: Option<Manager>,
}

impl Rejection {
    pub(crate) fn by(manager: Manager) -> impl FnOnce(Self) -> Self {
        move |rejection| Self { by: Some(manager), ..rejection }
    }
    pub(crate) fn unexpected(cause: &str) -> Self {
        let message = format!("Allocate failed due to {cause}, which is unexpected");
        Self { reason: "UnexpectedAdmissionError", message, by: None }
    }
}

/// What the pod-resources API shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// By pod, then by container. One that holds nothing is absent.
    pub pods: BTreeMap<PodUid, BTreeMap<String, Share>>,
    /// All that containers could hold, whether or not they do.
    pub allocatable: Share,
}

impl Snapshot {
    pub(crate) fn share(&mut self, pod: &PodUid, container: &str) -> &mut Share {
        self.pods.entry(pod.clone()).or_default().entry(container.into()).or_default()
    }

    pub(crate) fn fill<T: Clone>(&mut self, held: &Held<T>, part: fn(&mut Share) -> &mut T) {
        for (pod, containers) in held {
            for (container, holding) in containers {
                part(self.share(pod, container)).clone_from(holding);
            }
        }
    }
}
