//! The names of everything that a pod can wait for, other than its own operations.

use keelet_model::{PodUid, Timestamp, launch::Queue, probe::ProbeKind};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wait {
    /// With the reason why it is not ready.
    Runtime(String),
    Network(String),
    NodeCgroups,
    /// The first word from the source of a pod that was found on the node.
    Source,
    /// The same, for a pod that runs from the offline store meanwhile. With the last contact with the API server.
    RunsFromStore(Timestamp),
    /// The same, for a pod that the store has, and does not start for this reason.
    StaysDown(&'static str),
    /// The runtime's first complete listing.
    Listing,
    NodeObject,
    /// The pod does not fit, for this reason, and what stands in its way may be about to go.
    Admission(String),
    /// Another version of this static pod, or a pod that may turn out to be one.
    Predecessor(PodUid),
    DevicePlugin(String),
    Placement(String),
    PlacementCheckpoint,
    /// An image that may not be pulled.
    Image(String),
    /// One of its operations waits for its turn in one of keelet's own queues.
    Queue(Queue),
    // Each of these names a container.
    InitContainer(String),
    CrashBackOff(String),
    ConfigChange(String),
    Probe(String, ProbeKind),
    UnknownState(String),
    DoubtfulStart(String),
    SidecarTurn(String),
    ReadinessGate(String),
    Resize(String),
    Finalizers(String),
    /// The end of the quarantine that follows a panic.
    Bug,
}

impl Wait {
    /// Whether it can end through a change to another pod or to the node's own work.
    pub(crate) fn is_contingent(&self) -> bool {
        use Wait::*;
        matches!(self, NodeCgroups | Admission(_) | Predecessor(_) | Placement(_) | PlacementCheckpoint | Resize(_))
    }

    /// Whether it means that something is broken or missing, rather than that something takes its time.
    pub(super) fn is_failure(&self) -> bool {
        use Wait::*;
        matches!(
            self,
            Runtime(_) | Network(_) | NodeCgroups | DevicePlugin(_) | Placement(_) | Image(_) | CrashBackOff(_) | Bug
        )
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Runtime(_) | Self::Listing => "Runtime",
            Self::Network(_) => "Network",
            Self::NodeCgroups => "Cgroup",
            Self::Source => "Source",
            Self::RunsFromStore(_) | Self::StaysDown(_) => "OfflineStore",
            Self::ConfigChange(_) => "ConfigChange",
            Self::NodeObject | Self::Admission(_) => "Admission",
            Self::Predecessor(_) => "Predecessor",
            Self::DevicePlugin(_) => "DevicePlugin",
            Self::Placement(_) | Self::PlacementCheckpoint => "Placement",
            Self::Image(_) => "Image",
            Self::Queue(_) => "Queue",
            Self::InitContainer(_) => "InitContainer",
            Self::CrashBackOff(_) => "CrashBackOff",
            Self::Probe(..) => "Probe",
            Self::UnknownState(_) | Self::DoubtfulStart(_) | Self::SidecarTurn(_) => "Container",
            Self::ReadinessGate(_) => "ReadinessGate",
            Self::Resize(_) => "Resize",
            Self::Finalizers(_) => "Finalizer",
            Self::Bug => "Bug",
        }
    }

    /// Completes "waiting for …".
    pub(super) fn what(&self) -> String {
        match self {
            Self::Runtime(_) => "the container runtime to answer".into(),
            Self::Network(_) => "the pod network to be ready".into(),
            Self::NodeCgroups => "the node's cgroups to be set up".into(),
            Self::Source => "its source to say whether the pod is still wanted".into(),
            Self::RunsFromStore(_) => "the API server; meanwhile the pod runs from the offline store".into(),
            Self::StaysDown(reason) => format!("the API server; the pod stays down since {reason}"),
            Self::ConfigChange(name) => format!("the turn of container {name} to take its new configuration"),
            Self::Listing => "the runtime to list its pods".into(),
            Self::NodeObject => "the Node object, to check the pod against".into(),
            Self::Admission(_) => "room on the node".into(),
            Self::Predecessor(uid) => format!("pod {uid}, an earlier version of this static pod, to stop"),
            Self::DevicePlugin(resource) => format!("the device plugin of {resource} to register"),
            Self::Placement(_) => "CPUs, memory or devices to be free".into(),
            Self::PlacementCheckpoint => "its CPUs and devices to be written to the checkpoints".into(),
            Self::Image(reference) => format!("image {reference} to be put on the node"),
            Self::Queue(Queue::Pulls { behind }) if behind.is_empty() => "its turn to pull an image".into(),
            Self::Queue(Queue::Pulls { behind }) => format!("its turn to pull an image, behind {}", behind.join(", ")),
            Self::Queue(Queue::PullRate) => "the limit on the rate of pulls to allow another".into(),
            Self::Queue(Queue::SandboxCreations) => "its turn to create a sandbox".into(),
            Self::Queue(Queue::TearDowns) => "its turn to stop or remove a sandbox or a container".into(),
            Self::InitContainer(name) => format!("init container {name} to finish"),
            Self::CrashBackOff(name) => format!("the crash back-off of container {name} to end"),
            Self::Probe(name, kind) => {
                format!("the {} probe of container {name} to pass", kind.as_str().to_lowercase())
            }
            Self::UnknownState(name) => format!("the runtime to say whether container {name} runs"),
            Self::DoubtfulStart(name) => format!("the runtime to show whether container {name} started"),
            Self::SidecarTurn(name) => format!("the containers that sidecar {name} serves to stop"),
            Self::ReadinessGate(kind) => format!("readiness gate {kind} to be true"),
            Self::Resize(_) => "room for its resize".into(),
            Self::Finalizers(names) => format!("finalizers to be removed: {names}"),
            Self::Bug => "another try, after keelet panicked over this pod".into(),
        }
    }

    pub(super) fn detail(&self) -> Option<&str> {
        use Wait::*;
        match self {
            Runtime(text) | Network(text) | Admission(text) | Placement(text) | Resize(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn advice(&self) -> Option<&'static str> {
        Some(match self {
            Self::Runtime(_) | Self::Listing => {
                "Check the runtime's service and its log. Running containers are left alone."
            }
            Self::Network(_) => "Install the network plugin, or look at its pod on this node.",
            Self::NodeCgroups => "The node's Ready condition has the error. With the systemd driver, check D-Bus.",
            Self::ConfigChange(_) => "To take changes sooner, shorten keelet.io/config-change-window.",
            Self::Source | Self::NodeObject | Self::RunsFromStore(_) | Self::StaysDown(_) => {
                "Check that the node reaches the API server: keeletctl doctor."
            }
            Self::Predecessor(_) => "Two versions never overlap. keeletctl pods shows what the old one waits for.",
            Self::DevicePlugin(_) => "Look at the plugin's pod on this node.",
            Self::Image(_) => {
                "Load the image into the runtime, or change imagePullPolicy from Never. Where pulls are verified, a private image also takes a pull secret that has pulled it."
            }
            Self::Queue(Queue::Pulls { .. }) => "To pull more at once, raise maxParallelImagePulls.",
            Self::Queue(Queue::PullRate) => "To begin pulls sooner, raise registryPullQPS and registryBurst.",
            Self::Queue(Queue::SandboxCreations | Queue::TearDowns) => {
                "Many pods are starting or stopping at once. If it lasts, read the runtime's log."
            }
            Self::InitContainer(_) | Self::Probe(..) => "Read the container's log: kubectl logs.",
            Self::CrashBackOff(_) => "Read kubectl logs --previous. keeletctl retry ends the back-off now.",
            Self::ReadinessGate(_) => "Look at the controller that sets this condition.",
            Self::Resize(_) | Self::Admission(_) | Self::Placement(_) => {
                "Ask for less, or move other pods off the node."
            }
            Self::Finalizers(_) => "The node has done its part. Look at the controller that owns the finalizer.",
            Self::Bug => {
                "This is a bug. Report it with the panic from keelet's log. Running containers are left alone."
            }
            Self::PlacementCheckpoint | Self::UnknownState(_) | Self::DoubtfulStart(_) | Self::SidecarTurn(_) => {
                return None;
            }
        })
    }
}
