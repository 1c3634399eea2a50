//! Everything that the core can ask for.

use std::{net::IpAddr, sync::Arc, time::Duration};

use keelet_model::{
    ContainerId, Pod, PodUid, Role, SandboxId, Timestamp, WaitingReason, api,
    control::Explanation,
    device::{DeviceChoice, DeviceLedger, Holder},
    event::Event,
    launch::{ContainerLaunch, ImagePull, Placement, SandboxContext},
    node::{Condition, ObjectRef},
    observation::{Observation, RuntimeInfo},
    probe::ProbeKind,
    reload::{ConfigDigest, ReloadSignal},
    resources::{CgroupLimits, QosClass, Resources},
    share::Pinning,
    view::PodView,
};

use crate::{PodCheckpoint, ResourcesByPod};

#[derive(Clone, Debug)]
pub enum Effect {
    /// Carry this out, and hand it back in [`Input::Done`](crate::Input::Done).
    Start(Box<Op>),
    /// Drop the operation. It may still take effect.
    Cancel(OpId),
    Event(Event),
    /// The node's state has changed.
    Report(Box<NodeState>),
    /// From now on, rotate these logs of the pod and no others.
    RotateLogs(Pod, Vec<ContainerLog>),
    /// The pod reads no more objects or tokens, so end its subscriptions to them.
    ReleaseObjects(PodUid),
    Milestone(Milestone),
    /// The pod's timeline, incidents or verdict have changed.
    HistoryChanged(PodUid),
    /// The pod's record is dropped, and this is how it would have been explained.
    Departed(Box<Explanation>),
    /// Pods have had their time: let the machine shut down.
    AllowShutdown {
        announced: Timestamp,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub(crate) u64);

#[derive(Clone, Debug)]
pub struct Op {
    pub id: OpId,
    /// After this long it is dropped and reported as [`Unknown`](keelet_model::FailureKind::Unknown).
    pub timeout: Duration,
    pub work: Work,
}

#[derive(Clone, Debug)]
pub enum Work {
    Pod(Pod, PodAction),
    Node(NodeAction),
}

#[derive(Clone, Debug)]
pub enum PodAction {
    /// Yields `Observed`. What is `known` need not be read again if it cannot have changed.
    Inspect {
        known: Observation,
    },
    EnsureCgroup(CgroupLimits),
    /// Kills whatever is left in the pod's cgroup first.
    RemoveCgroup,
    /// Yields `Volume`. On a volume that is in place, it is a refresh.
    SetUpVolume {
        name: String,
    },
    TearDownVolumes,
    /// Yields `Claims`. The status names the claims that were made from templates. A sandbox shows that there has been
    /// no reboot since they were last prepared.
    PrepareClaims {
        status: Arc<api::PodStatus>,
        has_sandbox: bool,
    },
    UnprepareClaims,
    /// Yields `Preferred`.
    ChooseDevices(Holder, DeviceChoice),
    /// Yields `Granted`.
    AllocateDevices(Holder, Vec<String>),
    /// Yields `UserIds`: the range that the pod has, or else a free one.
    AllocateUserIds,
    ReleaseUserIds,
    /// Yields `RuntimeHandler`.
    ReadRuntimeClass,
    /// Yields `EnvSources`.
    ReadEnvSources {
        container: String,
    },
    /// Yields `Logins`: those for this image, from the pod's secrets, the node and its credential providers.
    FindLogins(String),
    /// Subscribes the pod to the ConfigMaps and Secrets that a restart of a container would read.
    WatchObjects,
    /// Yields `ConfigDigests`, for those of the containers that have all that they require.
    DigestConfig {
        containers: Vec<String>,
    },
    /// Tells an instance's main process that its files now have this digest.
    SignalContainer {
        id: ContainerId,
        attempt: u32,
        signal: ReloadSignal,
        config: ConfigDigest,
    },
    /// Writes the pod to the offline store, with all the objects that it needs to start.
    Store {
        status: Arc<api::PodStatus>,
    },
    /// Removes it from there for good. No earlier `Store` lands afterwards.
    Unstore,
    /// Makes the pod's log directory too.
    RunSandbox {
        attempt: u32,
        context: SandboxContext,
    },
    /// Tells the runtime the resources that the pod's spec now has in all.
    ResizeSandbox(SandboxId),
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
    /// Yields `FoundImage`.
    FindImage(String),
    /// Yields `Image`.
    PullImage(Box<ImagePull>),
    /// Yields `Created`. It makes the container's own files and binds its subPaths too.
    /// `devices` are the ids that the container holds, by resource, for plugins that prepare them before each run.
    CreateContainer {
        launch: Box<ContainerLaunch>,
        devices: Vec<(String, Vec<String>)>,
    },
    StartContainer {
        name: String,
        id: ContainerId,
        attempt: u32,
    },
    /// Yields `WorkingSet`.
    MeasureMemory(ContainerId),
    /// Gives a running container the resources that the pod's spec now has for it.
    ResizeContainer {
        name: String,
        id: ContainerId,
        placement: Placement,
    },
    MoveContainer {
        id: ContainerId,
        placement: Placement,
    },
    Hook {
        target: ContainerTarget,
        handler: Box<api::LifecycleHandler>,
    },
    /// Yields `Probed`.
    Probe {
        target: ContainerTarget,
        kind: ProbeKind,
    },
    StopContainer {
        id: ContainerId,
        grace: Duration,
    },
    RemoveContainer(ContainerId),
    /// Succeeds only if no earlier checkpoint remains: this one was written, or else the old one was removed.
    WriteCheckpoint(PodCheckpoint),
    /// The pod's directory, its checkpoint and its logs.
    RemoveFiles,
    /// Yields `Written` or `Gone`.
    WriteStatus {
        object: ObjectRef,
        old: Arc<api::PodStatus>,
        new: Arc<api::PodStatus>,
    },
    DeleteObject(ObjectRef),
    CreateMirror {
        node_uid: String,
    },
}

/// The log of one running instance of a container.
#[derive(Clone, Debug)]
pub struct ContainerLog {
    /// The instance.
    pub id: ContainerId,
    /// The container's name in the pod's spec.
    pub name: String,
    /// The restart count, which names the file.
    pub attempt: u32,
}

/// The instance of a container that a probe or hook is aimed at.
#[derive(Clone, Debug)]
pub struct ContainerTarget {
    pub container: String,
    pub id: ContainerId,
    pub pod_ip: Option<IpAddr>,
}

#[derive(Clone, Debug)]
pub enum NodeAction {
    /// Makes the cgroup of all pods, and one for each of these classes.
    EnsureCgroups(Vec<(QosClass, CgroupLimits)>),
    SetPodCidrs(Vec<String>),
    /// Yields `Orphans`: every pod that has a directory, logs, a cgroup or a prepared claim.
    FindOrphans,
    /// Yields `NodeUsage`.
    MeasureNode,
    /// Yields `PodUsage`: with `disk` the pods' local storage, and otherwise their memory and processes.
    MeasurePods {
        pods: Vec<PodView>,
        disk: bool,
    },
    /// Has the kernel drop so much page cache, of the pods or of the whole machine.
    ReclaimCache {
        of_pods: bool,
        bytes: u64,
    },
    /// Yields `Stored`. Until `CloseStore`, those pods get their objects from the offline store.
    OpenStore,
    CloseStore,
    /// Yields `Images`.
    ListImages,
    RemoveImage(String),
    /// Removes the records of who has pulled the images that are gone.
    PrunePullRecords,
    CheckpointResources {
        allocated: ResourcesByPod,
        actuated: ResourcesByPod,
    },
    CheckpointPlacement {
        revision: u64,
        cpus: String,
        memory: String,
        devices: DeviceLedger,
    },
}

/// The parts of the Node's status that the core decides.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    pub conditions: Vec<Condition>,
    /// From the last time that it answered.
    pub runtime: Option<RuntimeInfo>,
    pub images: Vec<api::ContainerImage>,
    pub device_capacity: Resources,
    pub device_allocatable: Resources,
}

/// Something worth counting.
#[derive(Clone, Debug, PartialEq)]
pub enum Milestone {
    /// All of a pod's containers have started.
    PodStarted {
        took: Duration,
        since_created: Option<Duration>,
        pulling: Duration,
    },
    ImageCollected {
        reason: &'static str,
    },
    PodForgotten(PodUid),
    /// The resource managers have admitted or rejected a pod.
    Pinned(Pinning),
    /// A container cannot start for want of its image, or of that of a volume.
    ImageUnavailable {
        role: Role,
        reason: WaitingReason,
    },
    Evicted {
        signal: &'static str,
    },
    Preempted {
        resource: String,
    },
    Rejected {
        reason: String,
    },
}

impl PodAction {
    pub(crate) fn timeout(&self, pod: &Pod, runtime: Duration) -> Duration {
        match self {
            // The image's size is unknown, so only a pull that has surely died is given up.
            Self::PullImage(_) => Duration::from_secs(2 * 3600),
            // A hook ends with its container or its grace period, which the core watches.
            Self::Hook { .. } => Duration::MAX,
            // A recursive change of ownership can be slow.
            Self::SetUpVolume { .. } | Self::TearDownVolumes | Self::RemoveFiles => Duration::from_secs(600),
            Self::RunSandbox { .. } => runtime.saturating_mul(2),
            Self::StopContainer { grace, .. } => runtime.saturating_add(*grace),
            Self::Probe { target, kind } => {
                let probe = pod.container(&target.container).and_then(|(_, container)| kind.of(container));
                runtime.saturating_add(crate::time::seconds(probe.and_then(|probe| probe.timeout_seconds).unwrap_or(1)))
            }
            Self::WriteStatus { .. } | Self::DeleteObject(_) | Self::CreateMirror { .. } => Duration::from_secs(30),
            Self::ReadRuntimeClass | Self::ReadEnvSources { .. } | Self::WatchObjects => Duration::from_secs(60),
            // A container's restart waits for it.
            Self::DigestConfig { .. } => Duration::from_secs(10),
            // Each credential provider may take a minute.
            Self::FindLogins(_) => Duration::from_secs(600),
            Self::EnsureCgroup(_)
            | Self::AllocateUserIds
            | Self::ReleaseUserIds
            | Self::RemoveCgroup
            | Self::PrepareClaims { .. }
            | Self::UnprepareClaims
            | Self::ChooseDevices(..)
            | Self::AllocateDevices(..)
            | Self::SignalContainer { .. }
            | Self::Store { .. }
            | Self::Unstore
            | Self::WriteCheckpoint(_) => Duration::from_secs(120),
            Self::Inspect { .. }
            | Self::ResizeSandbox(_)
            | Self::StopSandbox(_)
            | Self::RemoveSandbox(_)
            | Self::FindImage(_)
            | Self::CreateContainer { .. }
            | Self::StartContainer { .. }
            | Self::MeasureMemory(_)
            | Self::ResizeContainer { .. }
            | Self::MoveContainer { .. }
            | Self::RemoveContainer(_) => runtime,
        }
    }
}
