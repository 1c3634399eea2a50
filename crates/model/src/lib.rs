//! The vocabulary that the core and the executors share: ids, exact quantities, pods, and what is known about them.
//!
//! It owns no task, channel or file, and may not do I/O. The traits name what one executor needs from another, so that neither depends on the other.

#![forbid(unsafe_code)]

pub mod access;
pub mod certificates;
mod compact;
pub mod control;
pub mod device;
pub mod event;
pub mod eviction;
mod failure;
pub mod fields;
pub mod hash;
mod id;
pub mod launch;
pub mod meter;
pub mod node;
pub mod objects;
pub mod observation;
mod pod;
pub mod probe;
pub mod pull_access;
mod quantity;
pub mod references;
pub mod release;
pub mod reload;
pub mod request;
pub mod resources;
mod restart;
pub mod selector;
pub mod selinux;
pub mod share;
mod spec;
pub mod storage;
pub mod text;
pub mod topology;
pub mod usage;
pub mod view;

pub use compact::{Compact, ContainerSpec, PodSpec, VolumeSpec};
pub use failure::{Failure, FailureKind, Peer, WaitingReason};
pub use id::{ContainerId, InvalidUid, PodName, PodUid, SandboxId};
pub use jiff::Timestamp;
/// The `core/v1` API types.
pub use k8s_openapi::api::core::v1 as api;
/// The `meta/v1` API types.
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
pub use pod::{InvalidPod, Pod, Role, Source, annotation, decode_pod};
pub use quantity::{ApiQuantity, Format, InvalidQuantity, Quantity};
pub use restart::{AfterExit, RestartPolicy, RestartRules};
pub use spec::SharedSpec;

/// The Kubernetes release whose behaviour keelet follows, as nodes report it.
pub const KUBERNETES_VERSION: &str = concat!("v1.34.3+keelet.", env!("CARGO_PKG_VERSION"));
/// keelet's own version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Reads an optional API list as a slice: absent and empty mean the same.
pub fn items<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}
