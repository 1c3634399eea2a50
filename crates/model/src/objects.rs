//! The API objects that a pod refers to, as executors read them.

mod standalone;

use std::{fmt, net::IpAddr, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

pub use self::standalone::unless_standalone;
use crate::{Failure, Pod, Timestamp, api};

/// Reading an object on behalf of a pod also subscribes the pod to it, found or not: from then until the pod is
/// released, the core hears whenever the object appears, changes or goes, and whenever a token is due for renewal.
///
/// `Ok(None)` means that the API server says there is no such object. Names are in the pod's namespace.
#[async_trait]
pub trait Objects: Send + Sync {
    async fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure>;

    async fn secret(&self, pod: &Pod, name: &str) -> Result<Option<Secret>, Failure>;

    /// A token of the pod's service account, bound to the pod. It is cached until it is due for renewal, and for as
    /// long as it is valid if renewal fails.
    async fn token(&self, pod: &Pod, audiences: &[String], lifetime_seconds: Option<i64>) -> Result<Token, Failure>;

    /// The services that a pod's environment describes: the API server's, and unless `enableServiceLinks` is off,
    /// those of its namespace that have a cluster IP. No subscription.
    async fn services(&self, pod: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure>;

    /// The handler of a RuntimeClass.
    async fn runtime_handler(&self, pod: &Pod, class: &str) -> Result<Option<String>, Failure>;

    async fn volume_claim(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure>;

    /// No subscription.
    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure>;

    /// No subscription.
    async fn service_account(&self, pod: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure>;

    /// Goes straight to the API server, with no cache and no subscription, and returns the object as it then is.
    ///
    /// `Ok(None)` is the answer to a `Get` of an absent object, and to every `Delete`. Patching an absent object, or
    /// creating one that exists, is a failure.
    async fn request(&self, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure>;
}

/// Something outside a pod's spec that its volumes or containers are made from. A field is the object's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dependency {
    /// A ConfigMap in the pod's namespace.
    ConfigMap(String),
    /// A Secret in the pod's namespace.
    Secret(String),
    /// A PersistentVolumeClaim in the pod's namespace.
    VolumeClaim(String),
    /// The pod's RuntimeClass.
    RuntimeClass,
    /// One of the pod's service account tokens.
    Token,
    /// Any ClusterTrustBundle.
    TrustBundle,
    /// One of the certificates that are requested for the pod.
    PodCertificate,
    /// A CSI or DRA driver, or something that one waits for.
    Driver,
}

/// An object that plugins read or write with [`Objects::request`]. A single field is the object's name.
#[derive(Clone, Copy, Debug)]
pub enum ObjectKey<'a> {
    /// A Node.
    Node(&'a str),
    /// A CSINode.
    CsiNode(&'a str),
    /// A CSIDriver.
    CsiDriver(&'a str),
    /// A VolumeAttachment.
    VolumeAttachment(&'a str),
    /// A Secret that a PersistentVolume names, which need not be in a pod's namespace.
    Secret { namespace: &'a str, name: &'a str },
    /// The status of a PersistentVolumeClaim. Requests for it answer with the whole claim.
    VolumeClaimStatus { namespace: &'a str, name: &'a str },
    /// A ResourceClaim.
    ResourceClaim { namespace: &'a str, name: &'a str },
    /// All ResourceSlices of some DRA drivers on one node.
    ResourceSlices { node: &'a str, drivers: Drivers<'a> },
}

/// A choice of DRA drivers, by name.
#[derive(Clone, Copy, Debug)]
pub enum Drivers<'a> {
    One(&'a str),
    AllBut(&'a [String]),
}

/// What [`Objects::request`] is to do.
#[derive(Clone, Copy)]
pub enum Verb<'a> {
    /// Reads the object.
    Get,
    /// Creates it with this content.
    Create(&'a Value),
    /// Applies a JSON merge patch.
    Patch(&'a Value),
    /// Deletes it, if it exists.
    Delete,
}

/// A Secret that `Debug` does not show.
#[derive(Clone, PartialEq)]
pub struct Secret(pub Arc<api::Secret>);

/// A bearer token that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub value: Arc<str>,
    pub expires_at: Timestamp,
}

/// The little of a Service that environment variables need: a cluster can have thousands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceLink {
    pub name: Box<str>,
    pub ip: IpAddr,
    pub ports: Box<[ServicePort]>,
}

/// One port of a [`ServiceLink`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// Empty if it has none.
    pub name: Box<str>,
    pub port: u16,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: &'static str,
}

impl ServicePort {
    /// `protocol` is in either case. One that is not known is TCP.
    pub fn new(name: Box<str>, port: u16, protocol: &str) -> Self {
        let protocol = ["udp", "sctp"].into_iter().find(|known| protocol.eq_ignore_ascii_case(known));
        Self { name, port, protocol: protocol.unwrap_or("tcp") }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("name", &self.0.metadata.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}
