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
    protobuf,
    retry::{Retry, jitter},
};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const LONGEST_RETRY: Duration = Duration::from_secs(7);

/// The lease as the server last sent it, in protobuf.
struct Latest {
    node_uid: String,
    lease: Vec<u8>,
}

/// Renews four times in each `duration`, while the Node exists. It returns only when `node_uid` closes.
pub(super) async fn keep(api_client: &ApiClient, duration: Duration, mut node_uid: watch::Receiver<Option<String>>) {
    let duration = duration.max(Duration::from_secs(1));
    let mut retry = Retry::with_backoff(
        "renew the node's lease",
        Backoff::new(Duration::from_millis(200), LONGEST_RETRY.min(duration / 4)),
    );
    let mut latest: Option<Latest> = None;
    loop {
        let Ok(Some(uid)) = node_uid.wait_for(Option::is_some).await.map(|uid| uid.clone()) else { return };
        let known = latest.take().filter(|latest| latest.node_uid == uid).map(|latest| latest.lease);
        match renew(api_client, duration, &uid, known).await {
            Ok(lease) => {
                latest = lease.map(|lease| Latest { node_uid: uid, lease });
                retry.succeeded();
                *api_client.0.last_heartbeat.lock() = Some(Timestamp::now());
                let _ = timeout(jitter(duration / 4, 1.0, 1.04), node_uid.changed()).await;
            }
            Err(failure) => retry.failed(failure).await,
        }
    }
}

/// An update costs the server less than a patch, which is for a lease that is not `known`, or no longer as it was.
async fn renew(
    api_client: &ApiClient,
    duration: Duration,
    node_uid: &str,
    known: Option<Vec<u8>>,
) -> Result<Option<Vec<u8>>, Failure> {
    let name = api_client.node_name();
    let path = format!("{LEASES}/{}", escape(name));
    if let Some(lease) = known {
        let update = Call::put_protobuf(&path, protobuf::renewed_lease(&lease, Timestamp::now())?);
        let answer = api_client.call(&beat(update)).await?;
        if !answer.is(StatusCode::CONFLICT) && !answer.is(StatusCode::NOT_FOUND) {
            return answer.success_in_protobuf();
        }
    }
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [api_client.as_owner(node_uid)]},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": duration.as_secs(),
            "renewTime": format!("{:.6}", Timestamp::now()),
        },
    });
    let renewal = Call::patch(&path, PatchKind::Merge, &lease)?.accepting(Encoding::Protobuf);
    let mut answer = api_client.call(&beat(renewal)).await?;
    if answer.is(StatusCode::NOT_FOUND) {
        answer = api_client.call(&beat(Call::post(LEASES, &lease)?.accepting(Encoding::Protobuf))).await?;
    }
    answer.success_in_protobuf()
}
