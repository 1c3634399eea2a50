//! The metadata and spec with which a node joins.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::api;
use serde_json::{Value, json};

const ATTACH_DETACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// Put right with every status.
const PLATFORM_LABELS: [&str; 2] = ["kubernetes.io/os", "kubernetes.io/arch"];
/// Put right at each start. Any other label is set only when the Node is created.
const WELL_KNOWN_LABELS: [&str; 7] = [
    "kubernetes.io/hostname",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
];

/// What the node says of itself when it joins, and how often it reports afterwards.
#[derive(Clone, Debug, Default)]
pub struct Registration {
    /// `registerNode`. If it is off, someone else creates the Node.
    pub register: bool,
    /// `--node-labels`. Those for the host name, OS and architecture are added here.
    pub labels: BTreeMap<String, String>,
    /// As Go names it, such as `amd64`.
    pub architecture: String,
    pub taints: Vec<api::Taint>,
    pub provider_id: Option<String>,
    /// `enableControllerAttachDetach`.
    pub controller_attach_detach: bool,
    /// `--cloud-provider=external`.
    pub external_cloud_provider: bool,
    /// The specific addresses of `--node-ip`, joined by a comma.
    pub provided_node_ip: Option<String>,
    /// Zeroes an existing Node's extended resources at the start: for a machine with no device plugin checkpoint.
    pub reset_extended_resources: bool,
    /// For `status.declaredFeatures`: sorted, and each name once.
    pub declared_features: Vec<&'static str>,
    /// `nodeStatusReportFrequency`.
    pub report_frequency: Duration,
    /// `nodeLeaseDurationSeconds`.
    pub lease_duration: Duration,
}

impl Registration {
    /// All the labels of a new Node. They also stand in for the Node's own until it has been read.
    pub fn initial_labels(&self, node_name: &str) -> BTreeMap<String, String> {
        let built_in = [
            ("kubernetes.io/hostname", node_name),
            ("kubernetes.io/os", "linux"),
            ("kubernetes.io/arch", &self.architecture),
            ("beta.kubernetes.io/os", "linux"),
            ("beta.kubernetes.io/arch", &self.architecture),
        ];
        built_in.into_iter().map(|(key, value)| (key.into(), value.into())).chain(self.labels.clone()).collect()
    }

    pub(super) fn new_node(&self, name: &str) -> Value {
        let mut taints = self.taints.clone();
        if self.external_cloud_provider && taints.iter().all(|taint| taint.key != UNINITIALIZED) {
            let (key, value, effect) = (UNINITIALIZED.into(), Some("true".into()), "NoSchedule".into());
            taints.push(api::Taint { key, value, effect, time_added: None });
        }
        let mut annotations = self.annotations();
        annotations.retain(|_, value| value.is_some());
        json!({
            "metadata": {"name": name, "labels": self.initial_labels(name), "annotations": annotations},
            "spec": {"taints": taints, "providerID": self.provider_id},
        })
    }

    /// The patch to an existing Node's metadata that goes with its status.
    pub(super) fn reconciled(&self, name: &str, first: bool) -> Value {
        let (mut labels, mut annotations) = (self.initial_labels(name), self.annotations());
        let starting = first && self.register;
        labels.retain(|key, _| PLATFORM_LABELS.contains(&&**key) || (starting && WELL_KNOWN_LABELS.contains(&&**key)));
        annotations.retain(|key, _| starting || *key != ATTACH_DETACH);
        json!({"labels": labels, "annotations": annotations})
    }

    /// `None` for one that must be absent.
    fn annotations(&self) -> BTreeMap<&str, Option<&str>> {
        let provided = if self.external_cloud_provider { self.provided_node_ip.as_deref() } else { None };
        [(ATTACH_DETACH, self.controller_attach_detach.then_some("true")), (PROVIDED_IP, provided)].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_node_gets_every_label_and_the_cloud_taint() {
        let registration = Registration {
            register: true,
            labels: [("rack".into(), "7".into()), ("topology.kubernetes.io/zone".into(), "west".into())].into(),
            architecture: "arm64".into(),
            external_cloud_provider: true,
            provided_node_ip: Some("10.0.0.1".into()),
            ..Registration::default()
        };
        let node = registration.new_node("n");
        assert_eq!(node["metadata"]["labels"]["rack"], "7");
        assert_eq!(node["metadata"]["annotations"], json!({PROVIDED_IP: "10.0.0.1"}));
        assert_eq!(node["spec"]["taints"], json!([{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]));
        let labels = |first| registration.reconciled("n", first)["labels"].take();
        assert_eq!((labels(true).get("rack"), &labels(true)["topology.kubernetes.io/zone"]), (None, &json!("west")));
        assert_eq!(labels(false), json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64"}));
    }
}
