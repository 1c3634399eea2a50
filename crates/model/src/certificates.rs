//! What the projections `clusterTrustBundle` and `podCertificate` are made from.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Failure, Pod, api};

/// As with [`Objects`](crate::objects::Objects), a call also subscribes the pod, until it is released.
#[async_trait]
pub trait Certificates: Send + Sync {
    /// The certificates of the chosen ClusterTrustBundles, each once, as PEM.
    async fn trust_anchors(&self, pod: &Pod, source: &api::ClusterTrustBundleProjection) -> Result<String, Failure>;

    /// The first call for a projection makes a key and requests a certificate, which is renewed from then on.
    async fn pod_certificate(
        &self,
        pod: &Pod,
        projection: Projection,
        source: &api::PodCertificateProjection,
    ) -> Result<Arc<PodCertificate>, Failure>;
}

/// One source of one of a pod's projected volumes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Projection {
    pub volume: String,
    pub index: usize,
}

/// Both are PEM. It has no `Debug`, for the key's sake.
pub struct PodCertificate {
    pub key: String,
    pub chain: String,
}
