//! Gets one certificate through a CertificateSigningRequest.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelet_host::blocking;
use keelet_model::{Failure, text::printable};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{CertificateStore, Identity, new_key};
use crate::{
    ApiClient, ObjectEvent,
    client::{Call, decode, escape},
    credentials::Material,
    retry::Retry,
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// After this long, a request that nobody answered is replaced.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The pause after a request that came to nothing, since each leaves an object behind.
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub(super) enum Purpose {
    Client,
    /// With the node's DNS names and IP addresses.
    Serving(BTreeSet<String>),
}

/// Asks with a new key, waits for the certificate, and saves both.
pub(super) async fn obtain(
    api_client: &ApiClient,
    purpose: &Purpose,
    store: &CertificateStore,
) -> Result<Arc<Identity>, Failure> {
    let key = new_key().map_err(Failure::failed)?;
    let request = request(api_client.node_name(), purpose, &key).map_err(Failure::failed)?;
    let created: Value = decode(&api_client.call(&Call::post(REQUESTS, &request)?).await?.success()?)?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    tracing::info!("waiting for certificate signing request {} to be approved and signed", printable(name));
    let issued = timeout(APPROVAL_TIMEOUT, wait_until_signed(api_client, name))
        .await
        .unwrap_or_else(|_| Err("was not signed in time".into()));
    let checked = issued.and_then(|certificate| {
        let pem = [certificate.trim_ascii_end(), b"\n", key.serialize_pem().as_bytes()].concat();
        let material = Material::embedded("status.certificate".into(), pem.clone());
        let identity = Identity::load(&material, &material)?;
        if identity.is_expired() { Err("gave an expired certificate".into()) } else { Ok((identity, pem)) }
    });
    let (identity, pem) = match checked {
        Ok(checked) => checked,
        Err(cause) => {
            sleep(AFTER_REFUSAL).await;
            return Err(Failure::failed(printable(&format!("certificate signing request {name}: {cause}"))));
        }
    };
    // A full disk is no reason to ask for another.
    let mut retry = Retry::new("save the new certificate");
    loop {
        let (store, pem) = (store.clone(), pem.clone());
        match blocking(move || store.save(&pem).map_err(Failure::failed)).await {
            Ok(()) => return Ok(identity),
            Err(failure) => retry.failed(failure).await,
        }
    }
}

fn request(node: &str, purpose: &Purpose, key: &KeyPair) -> Result<Value, rcgen::Error> {
    let (signer, usage, names) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth", Vec::new()),
        Purpose::Serving(names) => ("kubernetes.io/kubelet-serving", "server auth", names.iter().cloned().collect()),
    };
    let mut parameters = CertificateParams::new(names)?;
    parameters.subject_alt_names.sort_by_key(|name| matches!(name, rcgen::SanType::IpAddress(_)));
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    parameters.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let pem = BASE64_STANDARD.encode(parameters.serialize_request(key)?.pem()?);
    Ok(json!({
        "metadata": {"generateName": "csr-"},
        "spec": {"request": pem, "signerName": signer, "usages": ["digital signature", usage]},
    }))
}

async fn wait_until_signed(api_client: &ApiClient, name: &str) -> Result<Vec<u8>, String> {
    let mut request = api_client.watch_one::<Value>(&format!("{REQUESTS}/{}", escape(name)));
    while request.changed().await.is_ok() {
        let ObjectEvent::Present(object) = request.borrow_and_update().clone() else { break };
        let status = &object["status"];
        let has = |kind: &str| status["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind);
        if let Some(refusal) = has("Denied").or_else(|| has("Failed")) {
            return Err(["type", "reason", "message"]
                .map(|field| refusal[field].as_str().unwrap_or_default())
                .join(" "));
        }
        if has("Approved").is_some()
            && let Some(certificate) = status["certificate"].as_str()
        {
            return BASE64_STANDARD.decode(certificate).map_err(|_| "status.certificate: is not base64".into());
        }
    }
    Err("was deleted".into())
}
