//! What the node says of itself, and what the cluster says of it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Pod, PodName, Timestamp, api, resources::Resources};

/// The parts of the Node's status that keelet owns. Whatever else is on the object is left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeReport {
    pub capacity: Resources,
    pub allocatable: Resources,
    pub addresses: Vec<api::NodeAddress>,
    pub conditions: Vec<Condition>,
    pub info: api::NodeSystemInfo,
    /// The port of the node API.
    pub port: u16,
    pub images: Vec<api::ContainerImage>,
    pub runtime_handlers: Vec<api::NodeRuntimeHandler>,
    pub features: Option<api::NodeFeatures>,
    /// `None` until it is known, which leaves the object's list as it is.
    pub volumes_in_use: Option<BTreeSet<String>>,
}

/// A node condition without its times, which are set when it is sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub status: bool,
    pub reason: &'static str,
    pub message: String,
}

/// The Node object, as far as keelet acts on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeObject {
    /// It comes from the offline store, so it serves the pods from there and no others.
    pub is_stored: bool,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<api::Taint>,
    pub pod_cidrs: Vec<String>,
    /// With the extended resources that others have added.
    pub allocatable: Resources,
    /// An external cloud provider may have set these.
    pub addresses: Vec<api::NodeAddress>,
    pub volumes_in_use: BTreeSet<String>,
    pub volumes_attached: BTreeSet<String>,
}

/// A pod as the API server holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiPod {
    /// Annotated with its source, and with the time at which it was first seen.
    pub pod: Pod,
    pub status: Box<api::PodStatus>,
}

/// A pod as the offline store holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredPod {
    pub object: ApiPod,
    /// When the API server was last known to have it so.
    pub last_contact: Timestamp,
    /// One of its volumes is a disk that the control plane can move to another node.
    pub has_attached_disk: bool,
}

/// What the watch on this node's pods reports. Mirror pods are among them.
#[derive(Clone, Debug, PartialEq)]
pub enum PodUpdate {
    /// All of them, in order of creation: first, and again after the watch lost its place.
    Listed(Vec<ApiPod>),
    Changed(ApiPod),
    /// With the object's last state.
    Deleted(ApiPod),
}

/// One pod object in the API server. The UID keeps a write away from a later pod of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectRef {
    pub name: PodName,
    pub uid: crate::PodUid,
}

impl ObjectRef {
    /// The object that `pod` was read from.
    pub fn of(pod: &Pod) -> Self {
        Self { name: pod.full_name().clone(), uid: pod.uid().clone() }
    }
}
