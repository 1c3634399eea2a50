//! Keeps the registered drivers listed in the CSINode, and their ids and topology on the Node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use keelet_model::{
    Failure, items,
    objects::{ObjectKey, Verb},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    Reconciler,
    driver::{DriverClient, check_topology},
};
use crate::{cluster, tasks::Retries};

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

/// After a start, a driver that is listed keeps its entry for this long without registering.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct CsiNode {
    metadata: Value,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    drivers: Option<Vec<Entry>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    #[serde(rename = "nodeID")]
    node_id: String,
    topology_keys: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allocatable: Option<Value>,
}

pub(super) async fn keep_up_to_date(reconciler: Arc<Reconciler>) {
    let (mut drivers, mut node) = (reconciler.drivers.changes(), reconciler.node.clone());
    let grace_ends = Instant::now() + GRACE;
    let mut seen = BTreeSet::new();
    let mut retries = Retries::default();
    loop {
        let uid_and_labels = match node.wait_for(Option::is_some).await {
            Ok(node) => node.as_ref().map(|node| (node.uid.clone(), node.labels.clone())),
            Err(_) => None,
        };
        let Some((uid, labels)) = uid_and_labels else { return };
        drivers.mark_unchanged();
        let registered = reconciler.drivers.all();
        seen.extend(registered.keys().cloned());
        let in_grace = Instant::now() < grace_ends;
        let is_awaited = |name: &str| in_grace && !seen.contains(name);
        let outcome = list(&reconciler, &uid, &labels, &registered, &is_awaited).await;
        let due = async {
            match outcome {
                Err(failure) => retries.after_failure("update the CSINode", &failure).await,
                Ok(some_are_awaited) => {
                    retries = Retries::default();
                    if some_are_awaited { sleep_until(grace_ends).await } else { std::future::pending().await }
                }
            }
        };
        let replaced =
            async { node.wait_for(|node| node.as_ref().is_some_and(|node| node.uid != uid)).await.map(drop) };
        tokio::select! {
            () = due => {}
            Ok(()) = drivers.changed() => {}
            Ok(()) = replaced => {}
        }
    }
}

/// Returns whether an entry was kept for a driver that is awaited.
async fn list(
    reconciler: &Reconciler,
    node_uid: &str,
    labels: &BTreeMap<String, String>,
    registered: &BTreeMap<String, Arc<DriverClient>>,
    is_awaited: &(dyn Fn(&str) -> bool + Sync),
) -> Result<bool, Failure> {
    let (objects, name) = (&*reconciler.objects, &reconciler.node_name);
    let key = ObjectKey::CsiNode(name);
    let current: Option<CsiNode> = cluster::read(objects, key).await?;
    let listed = current.as_ref().map(|object| items(&object.spec.drivers)).unwrap_or_default();
    let mut wanted: Vec<_> = listed.iter().filter(|entry| is_awaited(&entry.name)).cloned().collect();
    let some_are_awaited = !wanted.is_empty();
    wanted.extend(registered.iter().map(|(name, driver)| entry(name, driver)));

    // The labels come first: a provisioner that finds a topology key looks for its label.
    if !wanted.is_empty() || !listed.is_empty() {
        let ids: BTreeMap<_, _> = wanted.iter().map(|entry| (&entry.name, &entry.node_id)).collect();
        let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
        let agreeing = registered.values().filter(|driver| {
            check_topology(&driver.topology, labels).inspect_err(|failure| tracing::warn!("{failure}")).is_ok()
        });
        let topology: BTreeMap<_, _> = agreeing.flat_map(|driver| &driver.topology).collect();
        let patch = json!({"metadata": {"annotations": {NODE_IDS: ids}, "labels": topology}});
        cluster::patch(objects, ObjectKey::Node(name), &patch).await?;
    }

    let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}]);
    let object = |drivers: &[Entry]| {
        let metadata = json!({"name": name, "ownerReferences": owners});
        let spec = json!({"drivers": drivers});
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": spec})
    };
    let Some(current) = &current else {
        return objects.request(key, Verb::Create(&object(&wanted))).await.map(|_| some_are_awaited);
    };
    let unchanged: Vec<_> = listed.iter().filter(|entry| wanted.contains(entry)).cloned().collect();
    // An entry cannot be edited, only removed and added.
    if unchanged.len() < listed.len() || current.metadata.get("ownerReferences") != Some(&owners) {
        cluster::patch(objects, key, &object(&unchanged)).await?;
    }
    if unchanged.len() < wanted.len() {
        cluster::patch(objects, key, &object(&wanted)).await?;
    }
    Ok(some_are_awaited)
}

fn entry(name: &str, driver: &DriverClient) -> Entry {
    Entry {
        name: name.to_owned(),
        node_id: driver.node_id.clone(),
        topology_keys: (!driver.topology.is_empty()).then(|| driver.topology.keys().cloned().collect()),
        allocatable: (driver.max_volumes > 0).then(|| json!({"count": driver.max_volumes})),
    }
}
