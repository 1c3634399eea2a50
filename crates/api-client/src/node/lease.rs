//! The lease by which the control plane knows that the node is alive.

use std::time::Duration;

use http::StatusCode;
use keelet_model::{Failure, Timestamp};
use keelet_retry::Backoff;
use serde_json::json;
use tokio::{sync::watch, time::timeout};

use super::beat;
use crate::{
    ApiClient, PatchKind,
    client::{Call, Encoding, escape},
    retry::{Retry, jitter},
};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const LONGEST_RETRY: Duration = Duration::from_secs(7);

/// Renews four times in each `duration`, while the Node exists. It returns only when `node_uid` closes.
pub(super) async fn keep(api_client: &ApiClient, duration: Duration, mut node_uid: watch::Receiver<Option<String>>) {
    let duration = duration.max(Duration::from_secs(1));
    let mut retry = Retry::with_backoff(
        "renew the node's lease",
        Backoff::new(Duration::from_millis(200), LONGEST_RETRY.min(duration / 4)),
    );
    loop {
        let Ok(Some(uid)) = node_uid.wait_for(Option::is_some).await.map(|uid| uid.clone()) else { return };
        match renew(api_client, duration, &uid).await {
            Ok(()) => {
                retry.succeeded();
                *api_client.0.last_heartbeat.lock() = Some(Timestamp::now());
                let _ = timeout(jitter(duration / 4, 1.0, 1.04), node_uid.changed()).await;
            }
            Err(failure) => retry.failed(failure).await,
        }
    }
}

async fn renew(api_client: &ApiClient, duration: Duration, node_uid: &str) -> Result<(), Failure> {
    let name = api_client.node_name();
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [api_client.as_owner(node_uid)]},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": duration.as_secs(),
            "renewTime": format!("{:.6}", Timestamp::now()),
        },
    });
    let path = format!("{LEASES}/{}", escape(name));
    let renewal = Call::patch(&path, PatchKind::Merge, &lease)?.accepting(Encoding::Protobuf);
    let answer = api_client.call(&beat(renewal)).await?;
    if answer.unless(StatusCode::NOT_FOUND)?.is_none() {
        api_client.call(&beat(Call::post(LEASES, &lease)?)).await?.success()?;
    }
    Ok(())
}
