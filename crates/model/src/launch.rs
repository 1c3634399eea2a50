//! What it takes, beyond the pod's spec, to make a sandbox or a container.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
};

use async_trait::async_trait;

use crate::{ContainerId, Failure, PodUid, SandboxId, observation::Image};

/// The arguments with which one container instance is created.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerLaunch {
    /// The container's name in the pod's spec.
    pub name: String,
    /// The restart count. A retry uses the same one, so that the runtime refuses a double.
    pub attempt: u32,
    /// How many runs in a row ended early before this one. It is stored on the container, so back-off outlives keelet.
    pub crash_streak: u32,
    pub sandbox: SandboxId,
    pub sandbox_attempt: u32,
    /// The values of `status.podIPs` and `status.hostIPs`.
    pub pod_ips: Vec<IpAddr>,
    pub host_ips: Vec<IpAddr>,
    pub image: Image,
    /// The pod's volumes, by name.
    pub volumes: BTreeMap<String, Volume>,
    /// For an ephemeral container, the running container whose namespaces it joins.
    pub target: Option<ContainerId>,
    pub grants: Grants,
}

/// A volume that is ready for containers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Volume {
    /// For `volumeMounts`.
    Path {
        path: PathBuf,
        /// The volume is read-only whatever a mount says.
        read_only: bool,
        /// The runtime may give the content the pod's SELinux label.
        relabel: bool,
        /// See [`Volume::group`].
        group: Option<i64>,
    },
    /// For `volumeDevices`.
    Block { device: PathBuf, read_only: bool, group: Option<i64> },
    /// An image that the runtime mounts, by its id.
    Image { id: String },
}

impl Volume {
    /// The supplemental group that a PersistentVolume gives to every pod that uses it, by its annotation
    /// `pv.beta.kubernetes.io/gid`.
    pub fn group(&self) -> Option<i64> {
        match self {
            Self::Path { group, .. } | Self::Block { group, .. } => *group,
            Self::Image { .. } => None,
        }
    }
}

/// What placement, device plugins and DRA drivers give to one container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grants {
    pub placement: Placement,
    pub env: Vec<(String, String)>,
    pub annotations: BTreeMap<String, String>,
    pub mounts: Vec<GrantedMount>,
    pub devices: Vec<GrantedDevice>,
    pub cdi_devices: Vec<String>,
}

/// Where a container runs, as cpuset lists. Empty means anywhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub cpus: String,
    pub memory_nodes: String,
    /// The CPUs are the container's alone, so it gets no CPU quota.
    pub exclusive: bool,
}

/// A mount that a device plugin asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GrantedMount {
    pub host_path: String,
    pub container_path: String,
    pub read_only: bool,
}

/// A device node that a device plugin asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GrantedDevice {
    pub host_path: String,
    pub container_path: String,
    /// Any of `r`, `w` and `m`.
    pub permissions: String,
}

/// One `volumeMounts` entry with a `subPath`, or a `subPathExpr` that has been expanded.
#[derive(Clone, Copy, Debug)]
pub struct SubPath<'a> {
    pub pod: &'a PodUid,
    pub container: &'a str,
    /// The entry's position in `volumeMounts`.
    pub index: usize,
    pub volume: &'a str,
    pub volume_path: &'a Path,
    /// Untrusted.
    pub sub_path: &'a str,
}

/// What the runtime client needs from the volume manager.
#[async_trait]
pub trait SubPaths: Send + Sync {
    /// Pins the part of the volume, creating it if need be, and returns the path to hand to the runtime.
    async fn bind(&self, sub_path: SubPath<'_>) -> Result<PathBuf, Failure>;
}
