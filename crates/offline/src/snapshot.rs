//! What is stored of one pod, as JSON. Later releases must read it, so a field can be added but not renamed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    sync::Arc,
};

use keelet_model::{
    Pod, Timestamp, api,
    node::{ApiPod, NodeObject},
    objects::{ObjectKey, ServiceLink, ServicePort},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Snapshot {
    pub(crate) pod: api::Pod,
    pub(crate) last_contact: Timestamp,
    /// Each pod has a copy, so that no file is needed by two.
    pub(crate) node: Node,
    pub(crate) needs: Needs,
}

/// The answers to all that the pod's start reads. Each map is by name, and leaves out what did not exist.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Needs {
    pub(crate) config_maps: BTreeMap<String, Arc<api::ConfigMap>>,
    pub(crate) secrets: BTreeMap<String, Arc<api::Secret>>,
    pub(crate) tokens: Vec<StoredToken>,
    pub(crate) services: Vec<Service>,
    pub(crate) runtime_handler: Option<String>,
    pub(crate) volume_claims: BTreeMap<String, Arc<api::PersistentVolumeClaim>>,
    pub(crate) persistent_volumes: BTreeMap<String, Arc<api::PersistentVolume>>,
    /// What plugins read, by [`path`]. Here `null` stands for an object that did not exist.
    pub(crate) for_plugins: BTreeMap<String, Option<Value>>,
    pub(crate) has_attached_disk: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoredToken {
    pub(crate) audiences: Vec<String>,
    pub(crate) value: Arc<str>,
    pub(crate) expires_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Service {
    name: Box<str>,
    ip: IpAddr,
    /// The name, number and protocol of each.
    ports: Vec<(Box<str>, u16, String)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Node {
    uid: String,
    labels: BTreeMap<String, String>,
    pod_cidrs: Vec<String>,
    addresses: Vec<api::NodeAddress>,
    volumes_attached: BTreeSet<String>,
}

impl Snapshot {
    /// Takes the pod out. An error never quotes the content.
    pub(crate) fn decode(content: &[u8]) -> io::Result<(ApiPod, Self)> {
        let unreadable = |_| io::Error::other("its content cannot be read");
        let mut snapshot: Self = serde_json::from_slice(content).map_err(unreadable)?;
        let status = Box::new(snapshot.pod.status.take().unwrap_or_default());
        let pod = Pod::new(std::mem::take(&mut snapshot.pod)).map_err(io::Error::other)?;
        let pod = pod.with_extended_resource_claim(status.extended_resource_claim_status.as_ref());
        Ok((ApiPod { pod, status }, snapshot))
    }
}

/// `None` for the kinds that no pod's start reads.
pub(crate) fn path(key: ObjectKey<'_>) -> Option<String> {
    match key {
        ObjectKey::CsiDriver(name) => Some(format!("csidrivers/{name}")),
        ObjectKey::VolumeAttachment(name) => Some(format!("volumeattachments/{name}")),
        ObjectKey::Secret { namespace, name } => Some(format!("secrets/{namespace}/{name}")),
        ObjectKey::ResourceClaim { namespace, name } => Some(format!("resourceclaims/{namespace}/{name}")),
        _ => None,
    }
}

/// The last of the copies, with the volumes that any of them has attached.
pub(crate) fn merged_node<'a>(copies: impl Iterator<Item = &'a Node> + Clone) -> Option<NodeObject> {
    let volumes: BTreeSet<_> = copies.clone().flat_map(|copy| &copy.volumes_attached).cloned().collect();
    let last = copies.last()?;
    Some(NodeObject {
        is_stored: true,
        uid: last.uid.clone(),
        labels: last.labels.clone(),
        pod_cidrs: last.pod_cidrs.clone(),
        addresses: last.addresses.clone(),
        volumes_in_use: volumes.clone(),
        volumes_attached: volumes,
        ..NodeObject::default()
    })
}

impl From<&NodeObject> for Node {
    fn from(node: &NodeObject) -> Self {
        let NodeObject { uid, labels, pod_cidrs, addresses, volumes_attached, .. } = node.clone();
        Self { uid, labels, pod_cidrs, addresses, volumes_attached }
    }
}

impl From<&ServiceLink> for Service {
    fn from(link: &ServiceLink) -> Self {
        let ports = link.ports.iter().map(|port| (port.name.clone(), port.port, port.protocol.to_owned()));
        Self { name: link.name.clone(), ip: link.ip, ports: ports.collect() }
    }
}

impl From<&Service> for ServiceLink {
    fn from(service: &Service) -> Self {
        let ports = service.ports.iter().map(|(name, port, protocol)| ServicePort::new(name.clone(), *port, protocol));
        Self { name: service.name.clone(), ip: service.ip, ports: ports.collect() }
    }
}
