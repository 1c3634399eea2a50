//! What it takes, beyond the pod's spec, to make a sandbox or a container.

use std::{
    collections::BTreeMap,
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;

use crate::{
    ContainerId, Failure, PodUid, SandboxId, api,
    objects::{Secret, ServiceLink},
    observation::Image,
    pull_access::LoginSource,
    reload::ConfigDigest,
};

/// What a pod's sandbox and all its containers are made with, beyond the spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SandboxContext {
    /// From the pod's RuntimeClass. Empty for the runtime's default.
    pub runtime_handler: String,
    /// For a pod with `hostUsers: false`.
    pub id_range: Option<IdRange>,
    /// See [`Volume::group`].
    pub volume_groups: Vec<i64>,
}

/// The node's user and group ids that a pod's user namespace maps its own to, from 0 up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    /// The first of them.
    pub host_id: u32,
    /// How many there are.
    pub length: u32,
}

/// The objects that a container's variables come from. `Debug` shows names only.
#[derive(Clone, Default, PartialEq)]
pub struct EnvSources {
    /// See [`Objects::services`](crate::objects::Objects::services).
    pub services: Vec<Arc<ServiceLink>>,
    /// By name. An optional one that does not exist is left out.
    pub config_maps: BTreeMap<String, Arc<api::ConfigMap>>,
    /// Likewise.
    pub secrets: BTreeMap<String, Secret>,
}

/// The arguments with which an image is pulled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePull {
    /// The image's name as the pod's spec has it.
    pub reference: String,
    /// In the order to try them.
    pub logins: Vec<RegistryLogin>,
    /// The runtime is told which sandbox the image is for.
    pub context: SandboxContext,
}

/// What a search for an image's credentials has found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FoundLogins {
    /// In the order to try them.
    pub logins: Vec<RegistryLogin>,
    /// The pod's pull secrets that are missing or cannot be read, each perhaps with the cause.
    pub unusable_secrets: Vec<String>,
}

/// Credentials for a registry, which `Debug` does not show.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RegistryLogin {
    /// It can be a token, and as secret as the password.
    pub username: String,
    /// Empty if there is none.
    pub password: String,
    /// No registry asks for it, but the kubelet's hash of a login covers it.
    pub email: String,
    /// Where pulls are not recorded, every login counts as the node's.
    pub source: LoginSource,
}

/// One of keelet's own queues, in which an operation waits for its turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Queue {
    /// `serializeImagePulls` or `maxParallelImagePulls` allows no more pulls than those of these images.
    Pulls { behind: Vec<String> },
    /// `registryPullQPS` allows no more pulls just yet.
    PullRate,
    /// The runtime is asked for only so many sandboxes at once.
    SandboxCreations,
    /// Likewise for the stops and removals of sandboxes and containers.
    TearDowns,
}

/// The arguments with which one container instance is created.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerLaunch {
    /// The container's name in the pod's spec.
    pub name: String,
    /// The restart count. A retry uses the same one, so that the runtime refuses a double.
    pub attempt: u32,
    /// How many runs in a row ended early before this one. It is stored on the container, so back-off outlives keelet.
    pub crash_streak: u32,
    /// For a container that follows its ConfigMaps and Secrets. It is stored on the container too.
    pub config: Option<ConfigDigest>,
    pub sandbox: SandboxId,
    pub sandbox_attempt: u32,
    /// The same as the sandbox was made with.
    pub context: SandboxContext,
    /// What its variables come from.
    pub env_sources: EnvSources,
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

impl fmt::Debug for EnvSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnvSources")
            .field("config_maps", &self.config_maps.keys())
            .field("secrets", &self.secrets.keys())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryLogin").finish_non_exhaustive()
    }
}
