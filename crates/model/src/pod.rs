//! A pod that is known to have a usable UID, name and spec, and is cheap to share.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Compact, ContainerSpec, InvalidUid, PodName, PodSpec, PodUid, RestartPolicy, SharedSpec, VolumeSpec, api, items,
    meta::ObjectMeta,
};

/// The annotations through which the kubelet records where a pod came from.
pub mod annotation {
    /// `api`, `file` or `http`.
    pub const SOURCE: &str = "kubernetes.io/config.source";
    /// When the agent first saw the pod.
    pub const SEEN: &str = "kubernetes.io/config.seen";
    /// A static pod's UID.
    pub const HASH: &str = "kubernetes.io/config.hash";
    /// On a mirror pod, the UID of its static pod.
    pub const MIRROR: &str = "kubernetes.io/config.mirror";
}

/// Pods at or above this priority are `system-cluster-critical` or `system-node-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// `Debug` shows the name only: a spec's environment can hold secrets.
#[derive(Clone)]
pub struct Pod(Arc<Parts>);

#[derive(Clone, PartialEq)]
struct Parts {
    uid: PodUid,
    name: PodName,
    meta: ObjectMeta,
    spec: SharedSpec,
    extended_resource_claim: Option<Box<api::PodExtendedResourceClaimStatus>>,
}

/// Where a pod's spec comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Api,
    File,
    Http,
}

/// A container's part in its pod's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    /// An init container with `restartPolicy: Always`.
    Sidecar,
    App,
    Ephemeral,
}

/// Why an API object cannot be made a [`Pod`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPod {
    #[error("metadata.uid: {0}")]
    Uid(#[from] InvalidUid),
    #[error("{0}: is required")]
    Missing(&'static str),
    #[error("{field}: {value:?} cannot be part of a path")]
    UnsafeName { field: &'static str, value: String },
}

/// Compiling this here gives every crate above the same copy of a pod's decoder, which is a third of a megabyte.
#[inline(never)]
pub fn decode_pod(json: &[u8]) -> serde_json::Result<api::Pod> {
    serde_json::from_slice(json)
}

impl Pod {
    /// Drops the status and `managedFields`. Every name that reaches a path is checked to be one plain component.
    pub fn new(object: api::Pod) -> Result<Self, InvalidPod> {
        Self::from_parts(object.metadata, object.spec.ok_or(InvalidPod::Missing("spec"))?.into())
    }

    /// As [`new`](Self::new), for a spec that is already at hand.
    pub fn from_parts(mut meta: ObjectMeta, spec: SharedSpec) -> Result<Self, InvalidPod> {
        meta.managed_fields = None;
        let pod = Self(Arc::new(Parts {
            uid: PodUid::new(meta.uid.as_deref().ok_or(InvalidPod::Missing("metadata.uid"))?)?,
            name: PodName {
                namespace: meta.namespace.clone().ok_or(InvalidPod::Missing("metadata.namespace"))?,
                name: meta.name.clone().ok_or(InvalidPod::Missing("metadata.name"))?,
            },
            extended_resource_claim: None,
            meta,
            spec,
        }));
        check_component("metadata.namespace", pod.namespace())?;
        check_component("metadata.name", pod.name())?;
        for (_, container) in pod.containers() {
            check_component("spec.containers[].name", &container.name)?;
        }
        for volume in pod.volumes() {
            check_component("spec.volumes[].name", &volume.name)?;
        }
        Ok(pod)
    }

    /// Adds `status.extendedResourceClaimStatus`. The scheduler sets it before it binds the pod, so to a node it is
    /// part of what the pod asks for.
    #[must_use]
    pub fn with_extended_resource_claim(mut self, claim: Option<&api::PodExtendedResourceClaimStatus>) -> Self {
        if self.extended_resource_claim() != claim {
            Arc::make_mut(&mut self.0).extended_resource_claim = claim.cloned().map(Box::new);
        }
        self
    }

    /// The claim that the scheduler has made for the extended resources that DRA drivers back.
    pub fn extended_resource_claim(&self) -> Option<&api::PodExtendedResourceClaimStatus> {
        self.0.extended_resource_claim.as_deref()
    }

    /// Whether the pod gets this extended resource from a DRA driver, and so not from the node or a device plugin.
    pub fn is_backed_by_dra(&self, resource: &str) -> bool {
        self.extended_resource_claim()
            .is_some_and(|claim| claim.request_mappings.iter().any(|mapping| mapping.resource_name == resource))
    }

    /// Whether a DRA driver has anything to prepare for the pod.
    pub fn has_resource_claims(&self) -> bool {
        !items(&self.spec().resource_claims).is_empty() || self.0.extended_resource_claim.is_some()
    }

    /// `metadata.uid`
    pub fn uid(&self) -> &PodUid {
        &self.0.uid
    }

    /// The namespace and the name.
    pub fn full_name(&self) -> &PodName {
        &self.0.name
    }

    /// `metadata.name`
    pub fn name(&self) -> &str {
        &self.0.name.name
    }

    /// `metadata.namespace`
    pub fn namespace(&self) -> &str {
        &self.0.name.namespace
    }

    /// The metadata, without `managedFields`.
    pub fn meta(&self) -> &ObjectMeta {
        &self.0.meta
    }

    /// The spec, as it was given.
    pub fn spec(&self) -> &PodSpec {
        self.0.spec.get()
    }

    /// Quick for two versions of a pod that share their spec.
    pub fn has_spec_of(&self, other: &Self) -> bool {
        self.0.spec == other.0.spec
    }

    /// The pod as an API object, with this status.
    pub fn to_object(&self, status: Option<api::PodStatus>) -> api::Pod {
        api::Pod { metadata: self.0.meta.clone(), spec: Some(self.spec().unpack()), status }
    }

    /// The value of one annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0.meta.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Where the pod comes from, by its annotation.
    pub fn source(&self) -> Source {
        Source::from_annotation(self.annotation(annotation::SOURCE))
    }

    /// Whether it comes from a file or a URL.
    pub fn is_static(&self) -> bool {
        self.source() != Source::Api
    }

    /// For a mirror pod, the UID of the static pod that it shows.
    pub fn mirror_of(&self) -> Option<&str> {
        self.annotation(annotation::MIRROR)
    }

    /// `spec.priority`, or zero.
    pub fn priority(&self) -> i32 {
        self.spec().priority.unwrap_or_default()
    }

    /// Critical pods are never evicted, and may preempt others.
    pub fn is_critical(&self) -> bool {
        self.is_static() || self.priority() >= CRITICAL_PRIORITY
    }

    /// Whether it is critical and has the class `system-node-critical`.
    pub fn is_node_critical(&self) -> bool {
        self.is_critical() && self.spec().priority_class_name.as_deref() == Some("system-node-critical")
    }

    /// `spec.hostNetwork`
    pub fn host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    /// `spec.restartPolicy`, which is `Always` by default.
    pub fn restart_policy(&self) -> RestartPolicy {
        RestartPolicy::parse(self.spec().restart_policy.as_deref()).unwrap_or(RestartPolicy::Always)
    }

    /// `spec.terminationGracePeriodSeconds`, which is 30 s by default.
    pub fn termination_grace(&self) -> Duration {
        Duration::from_secs(self.spec().termination_grace_period_seconds.unwrap_or(30).max(0).unsigned_abs())
    }

    /// `spec.volumes`
    pub fn volumes(&self) -> &[VolumeSpec] {
        items(&self.spec().volumes)
    }

    /// The name of the PersistentVolumeClaim behind one of its volumes. An ephemeral volume's is named after the pod.
    pub fn claim_of(&self, volume: &VolumeSpec) -> Option<String> {
        let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
        named.or_else(|| volume.ephemeral.as_ref().map(|_| format!("{}-{}", self.name(), volume.name)))
    }

    /// Every container in starting order: init containers and sidecars, apps, then ephemeral ones.
    pub fn containers(&self) -> impl DoubleEndedIterator<Item = (Role, &ContainerSpec)> + Clone {
        let init = items(&self.spec().init_containers).iter().map(|container| {
            let sidecar = container.restart_policy.as_deref() == Some("Always");
            (if sidecar { Role::Sidecar } else { Role::Init }, container)
        });
        let apps = self.spec().containers.iter().map(|container| (Role::App, container));
        init.chain(apps).chain(self.0.spec.ephemeral_containers().iter().map(|container| (Role::Ephemeral, container)))
    }

    /// The container of this name, whatever its role.
    pub fn container(&self, name: &str) -> Option<(Role, &ContainerSpec)> {
        self.containers().find(|(_, container)| container.name == name)
    }

    /// The container whose namespaces an ephemeral container asks to join.
    pub fn target_of(&self, ephemeral: &str) -> Option<&str> {
        let container = items(&self.spec().ephemeral_containers).iter().find(|each| each.name == ephemeral)?;
        container.target_container_name.as_deref().filter(|name| !name.is_empty())
    }
}

impl PartialEq for Pod {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl fmt::Debug for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pod({} {})", self.0.name, self.0.uid)
    }
}

impl Source {
    /// Reads [`annotation::SOURCE`]. A pod without it is an API pod.
    pub fn from_annotation(value: Option<&str>) -> Self {
        match value {
            Some("file") => Self::File,
            Some("http") => Self::Http,
            _ => Self::Api,
        }
    }

    /// The value for [`annotation::SOURCE`].
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::File => "file",
            Self::Http => "http",
        }
    }
}

fn check_component(field: &'static str, value: &str) -> Result<(), InvalidPod> {
    if matches!(value, "" | "." | "..") || value.contains(|c: char| c == '/' || c.is_control()) {
        return Err(InvalidPod::UnsafeName { field, value: value.to_owned() });
    }
    Ok(())
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub(crate) fn try_pod(spec: Value) -> Result<Pod, InvalidPod> {
        let metadata = json!({"name": "p", "namespace": "ns", "uid": "u1", "labels": {"b": "2", "a": "say \"hi\"\n"}});
        Pod::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    #[test]
    fn containers_come_in_starting_order_with_their_roles() {
        let pod = try_pod(json!({
            "ephemeralContainers": [{"name": "debug", "targetContainerName": "app"}],
            "containers": [{"name": "app"}],
            "initContainers": [{"name": "proxy", "restartPolicy": "Always"}, {"name": "init"}],
        }))
        .unwrap();
        let found: Vec<_> = pod.containers().map(|(role, container)| (role, container.name.as_str())).collect();
        assert_eq!(
            found,
            [(Role::Sidecar, "proxy"), (Role::Init, "init"), (Role::App, "app"), (Role::Ephemeral, "debug")]
        );
        assert_eq!(pod.target_of("debug"), Some("app"));
    }

    #[test]
    fn names_that_would_leave_a_dir_are_refused() {
        let error = try_pod(json!({"containers": [{"name": "c"}], "volumes": [{"name": "../v"}]})).unwrap_err();
        assert_eq!(error.to_string(), r#"spec.volumes[].name: "../v" cannot be part of a path"#);
    }
}
