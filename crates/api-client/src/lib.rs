//! Everything that talks to the API server: transport, credentials, watches and writes.
//!
//! Nothing here exits or spins because the server is away. A call fails as unavailable, and a standing job backs off.
//! It owns the certificate directory and the kubeconfig that bootstrapping writes. It may not decide anything for a pod.
//!
//! | task | started by | reports through |
//! | --- | --- | --- |
//! | one for each connection | the first call that needs it | |
//! | one refresh of the credentials at a time | the first call that finds them due | |
//! | client certificate bootstrap and rotation | [`ApiClient::connect`] | |
//! | serving certificate reload or rotation | [`serving_certificate`] | a `watch` of the certificate |
//! | the pod watch | the caller, with [`ApiClient::watch_pods`] | an `mpsc` of `PodUpdate` |
//! | Node registration, status, version, watch and lease | the caller, with [`ApiClient::run_node`] | a `watch` of `NodeObject` |
//! | the event writer | [`ApiClient::events`] | |
//! | one for each object that pods use, one for Services, one for tokens | [`ObjectManager`] | an `mpsc` of `PodUid` |
//! | one for each pod certificate, one for trust bundles | [`CertificateManager`] | the same |

#![forbid(unsafe_code)]

mod answer;
mod certificates;
mod client;
mod credentials;
mod events;
mod exchange;
mod kubeconfig;
mod node;
mod objects;
mod pods;
mod projections;
mod protobuf;
mod retry;
mod review;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;
mod watch;

use std::{path::PathBuf, sync::Arc};

pub use certificates::{
    certificate_expiry,
    client::{CredentialKind, Description, describe_credentials},
    serving::{ServingSource, serving_certificate},
};
pub use client::{ApiClient, Observed, Observer, PatchKind, escape};
use keelet_model::{access::Certificate, release::KubeletVersion};
pub use node::{NodeStartup, Registration};
pub use objects::ObjectManager;
pub use pods::Written;
pub use projections::CertificateManager;
pub use watch::ObjectEvent;

/// Where the credentials are, and how fast to call.
#[derive(Clone, Default)]
pub struct ApiClientSettings {
    pub node_name: String,
    /// The kubelet that keelet stands in for.
    pub version: KubeletVersion,
    pub kubeconfig: PathBuf,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// `--cert-dir`.
    pub cert_dir: PathBuf,
    pub rotate_certificates: bool,
    /// `kubeAPIQPS`. Zero is no limit.
    pub qps: u32,
    pub burst: u32,
    pub observer: Option<Observer>,
    /// Called for each attempt to get a certificate that fails.
    pub renewal_failed: Option<Arc<dyn Fn(Certificate) + Send + Sync>>,
    /// Called as a Node that this agent has created makes its way to Ready.
    pub node_startup: Option<Arc<dyn Fn(NodeStartup) + Send + Sync>>,
}

impl ApiClientSettings {
    fn note_failed_renewal(&self, certificate: Certificate) {
        if let Some(observer) = &self.renewal_failed {
            observer(certificate);
        }
    }
}

/// A kubeconfig, certificate or key that cannot be used. It names the file, the field and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(String);
