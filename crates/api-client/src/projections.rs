//! Trust bundles and pod certificates, for projected volumes. Nothing runs until a pod has one.

mod bundles;
mod issuance;
mod key;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_model::{
    Failure, Pod, PodUid, api,
    certificates::{Certificates, PodCertificate, Projection},
    event::EventSink,
    node::NodeObject,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, time::timeout};

use self::{
    bundles::Bundles,
    issuance::{Issuance, Issued},
};
use crate::{ApiClient, client::escape, objects::Changes, retry::Task};

const GROUP: &str = "/apis/certificates.k8s.io";
/// How long a volume waits for a first answer. After that it fails, and is told when the answer has come.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The kubelet's managers of ClusterTrustBundles and of PodCertificateRequests.
pub struct CertificateManager {
    shared: Arc<Shared>,
    bundles: Bundles,
    issuances: Mutex<BTreeMap<(PodUid, Projection), Fed<Issued>>>,
}

/// A value, and the task that keeps it current.
type Fed<T> = (watch::Receiver<T>, Task);

struct Shared {
    api_client: ApiClient,
    node: watch::Receiver<Option<NodeObject>>,
    changed: Changes,
    events: EventSink,
    /// An RSA key takes a core for seconds, so keys are made one at a time.
    making_key: Arc<tokio::sync::Mutex<()>>,
}

impl CertificateManager {
    /// `changed` gets each pod whose bundles or certificates have changed.
    pub fn new(
        api_client: ApiClient,
        node: watch::Receiver<Option<NodeObject>>,
        changed: Changes,
        events: EventSink,
    ) -> Self {
        let shared = Arc::new(Shared { api_client, node, changed, events, making_key: Arc::default() });
        Self { bundles: Bundles::new(shared.clone()), shared, issuances: Mutex::default() }
    }

    /// Ends the pod's subscriptions and renewals, and forgets its keys.
    pub fn release(&self, pod: &PodUid) {
        self.bundles.release(pod);
        self.issuances.lock().retain(|(owner, _), _| owner != pod);
    }
}

#[async_trait]
impl Certificates for CertificateManager {
    async fn trust_anchors(&self, pod: &Pod, source: &api::ClusterTrustBundleProjection) -> Result<String, Failure> {
        self.bundles.trust_anchors(pod.uid(), source).await
    }

    async fn pod_certificate(
        &self,
        pod: &Pod,
        projection: Projection,
        source: &api::PodCertificateProjection,
    ) -> Result<Arc<PodCertificate>, Failure> {
        let mut is_new = false;
        let start = || {
            is_new = true;
            let (issued, receiver) = watch::channel(Err(Failure::unavailable("no certificate has been requested yet")));
            let issuance = Issuance { shared: self.shared.clone(), pod: pod.clone(), source: source.clone(), issued };
            (receiver, Task::spawn("the renewal of a pod's certificate", issuance.run()))
        };
        let mut issued = self.issuances.lock().entry((pod.uid().clone(), projection)).or_insert_with(start).0.clone();
        if is_new {
            let _ = timeout(FIRST_ANSWER_TIMEOUT, issued.wait_for(Result::is_ok)).await;
        }
        issued.borrow().clone()
    }
}

/// The path of the most mature version of the group that has the resource. That differs between releases.
async fn discover(api_client: &ApiClient, resource: &str) -> Result<String, Failure> {
    let list = |mut object: Option<Value>, field: &str| match object.as_mut().map(|object| object[field].take()) {
        Some(Value::Array(list)) => list,
        _ => Vec::new(),
    };
    for version in list(api_client.get(GROUP).await?, "versions") {
        let path = format!("{GROUP}/{}", escape(version["version"].as_str().unwrap_or_default()));
        if list(api_client.get(&path).await?, "resources").iter().any(|each| each["name"] == resource) {
            return Ok(path);
        }
    }
    Err(Failure::failed(format_args!("the API server does not serve {resource}.certificates.k8s.io")))
}

/// The content of each PEM block. The API server has checked that they are certificates.
fn blocks(text: &str) -> Result<Vec<Vec<u8>>, Failure> {
    Ok(pem::parse_many(text).map_err(Failure::failed)?.into_iter().map(pem::Pem::into_contents).collect())
}

fn encode_pem(tag: &str, contents: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(tag, contents), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}
