//! Keeps one `podCertificate` projection supplied, through one PodCertificateRequest after another.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use keelet_model::{
    Failure, Pod, Timestamp, api,
    certificates::PodCertificate,
    event::{Event, Severity},
    meta::ObjectMeta,
    objects::Dependency,
    text::{printable, quote},
};
use keelet_retry::Backoff;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{Shared, blocks, discover, encode_pem, key::Key};
use crate::{
    client::{Call, decode, escape},
    credentials::{sleep_until, time_until},
    objects::service_account_path,
    retry::{Retry, jitter},
    watch::Change,
};

const RESOURCE: &str = "podcertificaterequests";
/// However far the node's clock is ahead of the signer's, a certificate is kept for this long.
const SHORTEST_USE: Duration = Duration::from_secs(60);
/// Renewals are spread over a tenth of the time that is left for them, up to this.
const LONGEST_SPREAD: Duration = Duration::from_secs(300);
/// A renewal that takes longer gets an event.
const OVERDUE: Duration = Duration::from_secs(600);

/// The latest certificate, or why there has been none.
pub(super) type Issued = Result<Arc<PodCertificate>, Failure>;

pub(super) struct Issuance {
    pub(super) shared: Arc<Shared>,
    pub(super) pod: Pod,
    pub(super) source: api::PodCertificateProjection,
    pub(super) issued: watch::Sender<Issued>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: ObjectMeta,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    certificate_chain: String,
    begin_refresh_at: Timestamp,
    not_after: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    reason: String,
    message: String,
}

/// What the signer has made of a request.
enum Verdict {
    Issued {
        certificate: PodCertificate,
        begin_refresh_at: Timestamp,
        not_after: Timestamp,
    },
    /// `Denied` or `Failed`. Either is final.
    Refused {
        kind: String,
        message: String,
    },
}

impl Issuance {
    pub(super) async fn run(self) {
        let mut expiry = None;
        loop {
            let verdict = tokio::select! {
                verdict = self.insist() => verdict,
                never = self.warn_while_overdue(expiry) => never,
            };
            match verdict {
                Verdict::Issued { certificate, begin_refresh_at, not_after } => {
                    self.issued.send_modify(|issued| *issued = Ok(Arc::new(certificate)));
                    self.wake();
                    expiry = Some(not_after);
                    let leeway = time_until(not_after).saturating_sub(time_until(begin_refresh_at));
                    let spread = jitter(LONGEST_SPREAD.min(leeway / 10), 0.0, 1.0);
                    sleep(SHORTEST_USE).await;
                    sleep_until(begin_refresh_at.checked_add(spread).unwrap_or(begin_refresh_at)).await;
                }
                Verdict::Refused { kind, message } => {
                    self.warn(&kind, &message);
                    self.explain(Failure::failed(message));
                    self.wake();
                    return self.warn_while_overdue(expiry).await;
                }
            }
        }
    }

    async fn insist(&self) -> Verdict {
        let job = format!("request a certificate for pod {}", self.pod.full_name());
        let mut retry = Retry::with_backoff(job, Backoff::new(Duration::from_secs(1), Duration::from_secs(60)));
        let mut key = None;
        loop {
            match self.request(&mut key).await {
                Ok(verdict) => return verdict,
                Err(failure) => {
                    self.explain(failure.clone());
                    retry.failed(failure).await;
                }
            }
        }
    }

    /// `key` is kept from one attempt to the next.
    async fn request(&self, key: &mut Option<Key>) -> Result<Verdict, Failure> {
        let api_client = &self.shared.api_client;
        let version = discover(api_client, RESOURCE).await?;
        let collection = format!("{version}/namespaces/{}/{RESOURCE}", escape(self.pod.namespace()));
        let key = match key {
            Some(key) => key,
            None => key.insert(self.make_key().await?),
        };
        let name = self.create(&collection, key).await?;
        let shown = format!("PodCertificateRequest {}/{}", self.pod.namespace(), printable(&name));
        let signer = quote(&self.source.signer_name);
        self.explain(Failure::unavailable(format_args!("waiting for signer {signer} to issue {shown}")));

        let status = self.answer(&collection, &name).await;
        let status = status.ok_or_else(|| Failure::unavailable(format_args!("{shown} has been deleted")))?;
        if let Some(Condition { r#type, reason, message }) = status.conditions.iter().find(|each| each.is_refusal()) {
            let verb = if r#type == "Denied" { "was denied" } else { "failed" };
            let message = format!("{shown} {verb}, reason={}, message={}", quote(reason), quote(message));
            return Ok(Verdict::Refused { kind: r#type.clone(), message });
        }
        let chain = blocks(&status.certificate_chain)?.iter().map(|each| encode_pem("CERTIFICATE", each)).collect();
        let certificate = PodCertificate { key: encode_pem("PRIVATE KEY", &key.pkcs8), chain };
        Ok(Verdict::Issued { certificate, begin_refresh_at: status.begin_refresh_at, not_after: status.not_after })
    }

    async fn make_key(&self) -> Result<Key, Failure> {
        let (turn, key_type) = (self.shared.making_key.clone().lock_owned().await, self.source.key_type.clone());
        keelet_host::blocking(move || {
            let _turn = turn;
            Key::generate(&key_type)
        })
        .await
    }

    /// Returns the request's name.
    async fn create(&self, collection: &str, key: &Key) -> Result<String, Failure> {
        let Self { shared, pod, source, .. } = self;
        let account: Option<Object> = shared.api_client.get(&service_account_path(pod)).await?;
        let account = account.ok_or_else(|| Failure::failed("the pod's service account does not exist"))?.metadata;
        let node_uid = shared.node.borrow().as_ref().map(|node| node.uid.clone());
        let node_uid = node_uid.ok_or_else(|| Failure::unavailable("the node is not registered yet"))?;
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
        let mut request = json!({
            "metadata": {"generateName": "req-", "ownerReferences": [owner]},
            "spec": {
                "signerName": source.signer_name,
                "podName": pod.name(),
                "podUID": pod.uid(),
                "serviceAccountName": account.name,
                "serviceAccountUID": account.uid,
                "nodeName": shared.api_client.node_name(),
                "nodeUID": node_uid,
                "maxExpirationSeconds": source.max_expiration_seconds,
                "unverifiedUserAnnotations": source.user_annotations,
                "stubPKCS10Request": BASE64_STANDARD.encode(key.stub_request()?),
            },
        });
        let mut answer = shared.api_client.call_once_authorized(&Call::post(collection, &request)?).await?;
        // Before 1.36 the API server drops the stub, and misses the two fields that it replaces.
        if answer.is(StatusCode::UNPROCESSABLE_ENTITY) {
            let spec = &mut request["spec"];
            spec["stubPKCS10Request"].take();
            spec["pkixPublicKey"] = BASE64_STANDARD.encode(&key.public).into();
            spec["proofOfPossession"] = BASE64_STANDARD.encode(key.prove(pod.uid().as_str().as_bytes())?).into();
            answer = shared.api_client.call_once_authorized(&Call::post(collection, &request)?).await?;
        }
        Ok(decode::<Object>(&answer.success()?)?.metadata.name.unwrap_or_default())
    }

    /// Waits until the signer has answered. `None` if the request is deleted first.
    async fn answer(&self, collection: &str, name: &str) -> Option<Status> {
        let api_client = &self.shared.api_client;
        // The Node authorizer lets a node watch only the requests that name it.
        let selector = format!("metadata.name%3D{},spec.nodeName%3D{}", escape(name), escape(api_client.node_name()));
        let (sender, mut ends) = tokio::sync::mpsc::unbounded_channel();
        let mut is_listed = false;
        let mut sink = |change: Change<'_>| match change {
            Change::Listing => is_listed = false,
            Change::Item(object) | Change::Put(object) => {
                is_listed = true;
                let status = decode::<Object>(object).unwrap_or_default().status;
                if status.conditions.iter().any(|each| each.is_refusal() || each.r#type == "Issued") {
                    let _ = sender.send(Some(status));
                }
            }
            Change::Listed if is_listed => {}
            Change::Listed | Change::Deleted(_) => drop(sender.send(None)),
            Change::Failed(_) => {}
        };
        tokio::select! {
            () = api_client.follow(collection, &selector, &mut sink) => None,
            end = ends.recv() => end.flatten(),
        }
    }

    /// Never returns. `expiry` is that of the certificate whose renewal has just become due.
    async fn warn_while_overdue<T>(&self, expiry: Option<Timestamp>) -> T {
        if let Some(expiry) = expiry {
            sleep(OVERDUE.min(time_until(expiry))).await;
            self.warn("CertificateOverdueForRefresh", "PodCertificate refresh overdue");
            sleep_until(expiry).await;
            self.warn("CertificateExpired", "PodCertificate expired");
        }
        std::future::pending().await
    }

    /// Says why there is no certificate, unless there is an earlier one to go on with.
    fn explain(&self, failure: Failure) {
        if self.issued.borrow().is_err() {
            self.issued.send_modify(|issued| *issued = Err(failure));
        }
    }

    fn wake(&self) {
        let _ = self.shared.changed.send((self.pod.uid().clone(), Dependency::PodCertificate));
    }

    fn warn(&self, reason: &str, message: &str) {
        (self.shared.events)(Event::about_pod(&self.pod, Severity::Warning, reason, message));
    }
}

impl Condition {
    fn is_refusal(&self) -> bool {
        matches!(&*self.r#type, "Denied" | "Failed")
    }
}
