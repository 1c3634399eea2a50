//! The fields of a Node that are read.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{
    api,
    node::NodeObject,
    resources::{self, ApiResources},
};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Node {
    pub(super) metadata: Metadata,
    pub(super) spec: Spec,
    pub(super) status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) uid: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Spec {
    pub(super) unschedulable: bool,
    taints: Vec<api::Taint>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub(super) capacity: ApiResources,
    pub(super) allocatable: ApiResources,
    pub(super) addresses: Vec<api::NodeAddress>,
    pub(super) conditions: Vec<Condition>,
    pub(super) node_info: Info,
    pub(super) volumes_in_use: BTreeSet<String>,
    volumes_attached: Vec<Attached>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Condition {
    pub(super) r#type: String,
    pub(super) status: String,
    pub(super) reason: String,
    pub(super) last_transition_time: Option<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Info {
    #[serde(rename = "bootID")]
    pub(super) boot_id: String,
}

#[derive(PartialEq, Deserialize)]
struct Attached {
    name: String,
}

impl Node {
    pub(super) fn is_newer_than(&self, other: &Self) -> bool {
        let version = |node: &Self| node.metadata.resource_version.parse::<u128>().ok();
        self.metadata.uid == other.metadata.uid
            && version(self).zip(version(other)).is_some_and(|(ours, its)| ours > its)
    }

    pub(super) fn summary(&self) -> NodeObject {
        NodeObject {
            is_stored: false,
            uid: self.metadata.uid.clone(),
            labels: self.metadata.labels.clone(),
            taints: self.spec.taints.clone(),
            pod_cidrs: self.spec.pod_cidrs.clone(),
            allocatable: resources::from_api(Some(&self.status.allocatable)),
            addresses: self.status.addresses.clone(),
            volumes_in_use: self.status.volumes_in_use.clone(),
            volumes_attached: self.status.volumes_attached.iter().map(|volume| volume.name.clone()).collect(),
        }
    }
}
