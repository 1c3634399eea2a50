//! Keeps the registered drivers listed in the CSINode, and their ids and topology on the Node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use keelet_model::{
    Failure, FailureKind,
    objects::{ObjectKey, Verb},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{Reconciler, driver::DriverClient};
use crate::{cluster, tasks::Retries};

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
const MIGRATED: &str = "storage.alpha.kubernetes.io/migrated-plugins";
/// Tells the scheduler and the attach-detach controller that this node hands these kinds to their CSI drivers.
const MIGRATED_PLUGINS: &str = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,\
    kubernetes.io/cinder,kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume";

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

/// Returns whether an entry was kept for a driver that is awaited. If the API server refuses one driver's labels or
/// entry, that is the error, and the other drivers have been listed.
async fn list(
    reconciler: &Reconciler,
    node_uid: &str,
    labels: &BTreeMap<String, String>,
    registered: &BTreeMap<String, Arc<DriverClient>>,
    is_awaited: &(dyn Fn(&str) -> bool + Sync),
) -> Result<bool, Failure> {
    let (objects, name) = (&*reconciler.objects, &reconciler.node_name);
    let key = ObjectKey::CsiNode(name);
    let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}]);
    let object = |drivers: &[Entry]| {
        let metadata = json!({"name": name, "ownerReferences": owners, "annotations": {MIGRATED: MIGRATED_PLUGINS}});
        let spec = json!({"drivers": drivers});
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": spec})
    };
    let (listed, has_metadata) = match cluster::read::<CsiNode>(objects, key).await? {
        Some(CsiNode { metadata, spec }) => {
            let is_current =
                metadata["ownerReferences"] == owners && metadata["annotations"][MIGRATED] == MIGRATED_PLUGINS;
            (spec.drivers.unwrap_or_default(), is_current)
        }
        None => {
            objects.request(key, Verb::Create(&object(&[]))).await?;
            (Vec::new(), true)
        }
    };
    let mut wanted: Vec<_> = listed.iter().filter(|entry| is_awaited(&entry.name)).cloned().collect();
    let mut outcome = Ok(!wanted.is_empty());

    // The labels come first: a provisioner that finds a topology key looks for its label.
    for (name, driver) in registered {
        match label_node(reconciler, labels, &driver.topology).await {
            Ok(()) => wanted.push(entry(name, driver)),
            Err(failure) if is_refusal(&failure) => outcome = Err(failure.context(format_args!("driver {name}"))),
            Err(failure) => return Err(failure),
        }
    }
    if !wanted.is_empty() || !listed.is_empty() {
        let ids: BTreeMap<_, _> = wanted.iter().map(|entry| (&entry.name, &entry.node_id)).collect();
        let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
        cluster::patch(objects, ObjectKey::Node(name), &json!({"metadata": {"annotations": {NODE_IDS: ids}}})).await?;
    }

    let (mut accepted, new): (Vec<_>, Vec<_>) = wanted.iter().cloned().partition(|entry| listed.contains(entry));
    if has_metadata && new.is_empty() && accepted.len() == listed.len() {
        return outcome;
    }
    match cluster::patch(objects, key, &object(&wanted)).await {
        Err(failure) if is_refusal(&failure) => {}
        patched => return patched.and(outcome),
    }
    // Either an entry is invalid, or it has changed in a field that cannot be edited, only removed and added.
    cluster::patch(objects, key, &object(&accepted)).await?;
    for entry in new {
        let name = entry.name.clone();
        accepted.push(entry);
        if let Err(failure) = cluster::patch(objects, key, &object(&accepted)).await {
            accepted.pop();
            outcome = Err(failure.context(format_args!("driver {name}")));
        }
    }
    outcome
}

/// Adds those of a driver's topology labels that the Node lacks. A driver may not change a label.
pub(super) async fn label_node(
    reconciler: &Reconciler,
    labels: &BTreeMap<String, String>,
    topology: &BTreeMap<String, String>,
) -> Result<(), Failure> {
    for (key, value) in topology {
        if let Some(label) = labels.get(key).filter(|label| *label != value) {
            return Err(Failure::failed(format_args!(
                "detected topology value collision: driver reported {key:?}:{value:?} \
                 but existing label is {key:?}:{label:?}"
            )));
        }
    }
    if topology.keys().any(|key| !labels.contains_key(key)) {
        let patch = json!({"metadata": {"labels": topology}});
        cluster::patch(&*reconciler.objects, ObjectKey::Node(&reconciler.node_name), &patch).await?;
    }
    Ok(())
}

/// Whether the API server has answered with an error, as opposed to being away.
pub(super) fn is_refusal(failure: &Failure) -> bool {
    failure.kind == FailureKind::Failed
}

fn entry(name: &str, driver: &DriverClient) -> Entry {
    let max_volumes = driver.max_volumes.load(Ordering::Relaxed);
    Entry {
        name: name.to_owned(),
        node_id: driver.node_id.clone(),
        topology_keys: (!driver.topology.is_empty()).then(|| driver.topology.keys().cloned().collect()),
        allocatable: (max_volumes > 0).then(|| json!({"count": max_volumes})),
    }
}
