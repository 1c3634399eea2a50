//! What the container runtime holds, in the terms that decisions need.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::{ContainerId, PodName, PodUid, SandboxId, Source, Timestamp, api, reload::ConfigDigest};

/// Everything that the runtime has of one pod, in no particular order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// From the sandbox's metadata and annotations, or else a container's labels. `None` if there is nothing.
    pub owner: Option<(PodName, Source)>,
    pub sandboxes: Vec<Sandbox>,
    pub instances: Vec<ContainerInstance>,
}

/// One pod sandbox in the runtime.
#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub attempt: u32,
    pub ready: bool,
    pub created_at: Timestamp,
    pub host_network: bool,
    /// Empty for the default, and where the runtime does not say.
    pub runtime_handler: String,
    /// The primary address first. Empty on the host's network.
    pub ips: Vec<IpAddr>,
}

/// One run of a container.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerInstance {
    pub id: ContainerId,
    pub sandbox: SandboxId,
    /// The container's name in the pod's spec.
    pub name: String,
    /// The restart count.
    pub attempt: u32,
    pub state: InstanceState,
    /// `None` if its process never started.
    pub started_at: Option<Timestamp>,
    /// The values of `image` and `imageID` in the container's status.
    pub image: String,
    pub image_ref: String,
    /// The [`container_hash`](crate::hash::container_hash) of the spec that it was made from.
    pub hash: Option<u32>,
    /// As given in [`ContainerLaunch`](crate::launch::ContainerLaunch); 0 if another agent made it.
    pub crash_streak: u32,
    /// Likewise.
    pub config: Option<ConfigDigest>,
    /// From its annotations: enough to stop it properly when the pod's spec is gone.
    pub stop_spec: StopSpec,
    /// What the runtime says it enforces, if it says.
    pub resources: Option<AppliedResources>,
    pub user: Option<api::ContainerUser>,
}

/// The CRI's container state.
#[derive(Clone, Debug, PartialEq)]
pub enum InstanceState {
    Created,
    Running,
    Exited(Exit),
    /// The runtime has lost track of it. It may be running.
    Unknown,
}

/// How a container instance ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    pub code: i32,
    /// The runtime's: `Completed`, `Error`, `OOMKilled`, `StartError`, …
    pub reason: String,
    /// The runtime's message, followed by the container's termination message.
    pub message: String,
    pub finished_at: Option<Timestamp>,
}

/// The parts of a container's spec that stopping it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StopSpec {
    pub grace: Option<Duration>,
    pub pre_stop: Option<Box<api::LifecycleHandler>>,
    pub ports: Vec<api::ContainerPort>,
}

/// Zero or empty where nothing is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AppliedResources {
    pub cpu_shares: u64,
    pub cpu_limit_millis: u64,
    pub memory_limit_bytes: u64,
    pub cpus: String,
    pub memory_nodes: String,
}

/// What a listing shows of one pod: enough to tell whether an [`Observation`] is out of date.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodListing {
    /// Whether each is ready.
    pub sandboxes: BTreeMap<SandboxId, bool>,
    pub instances: BTreeMap<ContainerId, Stage>,
}

/// An [`InstanceState`] without its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Created,
    Running,
    Exited,
    Unknown,
}

/// What the runtime's monitor reports.
#[derive(Clone, Debug, PartialEq)]
pub enum RuntimeUpdate {
    /// Sent first, and again whenever it changes.
    Health(RuntimeHealth),
    /// Something may have changed for this pod.
    Hint(PodUid),
    /// A complete listing. A failed one is never reported as this.
    Listed(BTreeMap<PodUid, PodListing>),
}

/// The result of the runtime's `Status` call.
#[derive(Clone, Debug, PartialEq)]
pub enum RuntimeHealth {
    /// The runtime cannot be reached, or says that it is not ready. The text names its endpoint and the cause.
    Down(String),
    /// The runtime has left a call unanswered for a long time already. The text is as for `Down`.
    Frozen(String),
    Up(RuntimeInfo),
}

/// What a runtime that is up says of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuntimeInfo {
    /// `containerd`, `cri-o`, `docker`: the prefix of container ids in a pod's status.
    pub name: String,
    pub version: String,
    /// Why the pod network is not ready, if it is not.
    pub network_problem: Option<String>,
    /// Whether the runtime uses the systemd cgroup driver, if it says.
    pub systemd_cgroups: Option<bool>,
    /// The default handler's name is empty.
    pub handlers: Vec<api::NodeRuntimeHandler>,
    pub features: Option<api::NodeFeatures>,
}

/// An image in the runtime's store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub id: String,
    /// Digests first, then tags.
    pub names: Vec<String>,
    pub size_bytes: u64,
    pub pinned: bool,
    /// The user that it runs as, by number or by name.
    pub uid: Option<i64>,
    pub username: String,
}

impl Observation {
    /// Whether the runtime has nothing of the pod.
    pub fn is_empty(&self) -> bool {
        self.sandboxes.is_empty() && self.instances.is_empty()
    }

    /// Whether the listing shows nothing new.
    pub fn agrees_with(&self, listing: &PodListing) -> bool {
        let is_listed = |instance: &ContainerInstance| {
            listing.instances.get(&instance.id).is_some_and(|listed| instance.state.stage().is_listed_as(*listed))
        };
        (self.sandboxes.len(), self.instances.len()) == (listing.sandboxes.len(), listing.instances.len())
            && self.sandboxes.iter().all(|sandbox| listing.sandboxes.get(&sandbox.id) == Some(&sandbox.ready))
            && self.instances.iter().all(is_listed)
    }

    /// The sandbox with the highest attempt number. Clocks are not trusted to order anything.
    pub fn latest_sandbox(&self) -> Option<&Sandbox> {
        self.sandboxes.iter().max_by_key(|sandbox| (sandbox.attempt, sandbox.ready))
    }

    /// The instance of the named container with the highest attempt number.
    pub fn latest_instance(&self, name: &str) -> Option<&ContainerInstance> {
        self.instances
            .iter()
            .filter(|instance| instance.name == name)
            .max_by_key(|instance| (instance.attempt, instance.state.may_be_running()))
    }
}

impl Stage {
    /// cri-dockerd goes on listing a container as created after its start has failed.
    pub fn is_listed_as(self, listed: Self) -> bool {
        self == listed || (self, listed) == (Self::Exited, Self::Created)
    }
}

impl Exit {
    /// Whether the kernel killed a process of the container for want of memory. If that was a child, the code can be 0.
    pub fn is_oom_kill(&self) -> bool {
        self.reason == "OOMKilled"
    }
}

impl InstanceState {
    /// The state without its details.
    pub fn stage(&self) -> Stage {
        match self {
            Self::Created => Stage::Created,
            Self::Running => Stage::Running,
            Self::Exited(_) => Stage::Exited,
            Self::Unknown => Stage::Unknown,
        }
    }

    /// Whether it runs, or the runtime cannot say.
    pub fn may_be_running(&self) -> bool {
        matches!(self, Self::Running | Self::Unknown)
    }
}
