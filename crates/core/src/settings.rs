//! The configuration that decisions depend on, and what a new agent finds on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelet_model::{
    PodUid, Source,
    eviction::Threshold,
    pull_access::Verification,
    release::Release,
    resources::{MemoryQos, Resources},
};
use keelet_placement::Placer;

use crate::{PodCheckpoint, PodSize};

#[derive(Clone, Debug)]
pub struct CoreSettings {
    pub node_name: String,
    /// It decides which sysctls are safe, and the wording of some events.
    pub release: Release,
    /// The node's labels until the API server has said otherwise.
    pub node_labels: BTreeMap<String, String>,
    /// For a node that has no Node object to say.
    pub pod_cidrs: Vec<String>,
    /// The sources of pods that are configured. Without [`Source::Api`] the node is standalone.
    pub sources: BTreeSet<Source>,
    pub allocatable: Resources,
    pub runtime_timeout: Duration,
    pub longest_crash_back_off: Duration,
    /// The shortest crash back-off that a pod may ask for.
    pub crash_back_off_floor: Duration,
    /// `None` if pods are not stored for a start without the API server.
    pub offline: Option<OfflineSettings>,
    /// How many ended instances of a container are kept. The last always is.
    pub max_dead_containers: usize,
    /// How long an ended instance is kept at least.
    pub dead_container_min_age: Duration,
    /// Patterns such as `net.core.*`, beside the sysctls that are safe.
    pub unsafe_sysctls: Vec<String>,
    pub apparmor: bool,
    /// Whether a container's status shows the health of its devices.
    pub device_health: bool,
    /// Whether a pod's status shows the resources of the pod as a whole.
    pub pod_level_status: bool,
    /// `None` leaves the protection of every cgroup's memory as it is.
    pub memory_qos: Option<MemoryQos>,
    /// `None` if CPU limits are not enforced.
    pub cpu_quota_period: Option<Duration>,
    pub pod_pids_limit: Option<u64>,
    /// The huge page sizes that the machine has, in bytes.
    pub hugepage_sizes: Vec<u64>,
    /// `qosReserved`: the share of a higher class's memory requests that lower classes are kept out of, from 0 to 1.
    pub qos_reserved_memory: Option<f64>,
    /// The resources whose manager has a static policy. A Guaranteed pod cannot be resized in them.
    pub pinned_resources: Vec<&'static str>,
    pub eviction: EvictionSettings,
    pub images: ImageSettings,
    /// The time that pods get at shutdown, by the lowest priority of each group.
    pub shutdown_groups: BTreeMap<i32, Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct EvictionSettings {
    pub thresholds: Vec<Threshold>,
    pub pressure_transition: Duration,
    /// The most grace that a pod gets when a soft threshold evicts it. `None` leaves it to the pod.
    pub max_pod_grace: Option<Duration>,
    /// How often pods with storage limits are measured. `None` leaves those limits unenforced.
    pub storage_check_period: Option<Duration>,
    /// `None` if memory is judged as the kubelet judges it.
    pub stalls: Option<StallSettings>,
}

/// A pod is evicted when pods have been stalled on memory for `percent` of the time throughout `period`.
#[derive(Clone, Copy, Debug)]
pub struct StallSettings {
    pub percent: u8,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct OfflineSettings {
    /// How long a new agent gives the API server before it turns to the store.
    pub wait: Duration,
    /// No pod starts from a store that has been out of contact for longer.
    pub max_age: Duration,
}

#[derive(Clone, Debug)]
pub struct ImageSettings {
    /// Collection starts when the image filesystem is this full, and frees it down to `low_percent`.
    pub high_percent: u64,
    pub low_percent: u64,
    pub min_age: Duration,
    pub max_age: Option<Duration>,
    /// How many images the node's status lists.
    pub reported: usize,
    /// How many pulls the runtime is given at a time.
    pub parallel_pulls: usize,
    /// `None` if pulls are not even recorded.
    pub verification: Option<Verification>,
}

/// The content of a checkpoint of resources.
pub type ResourcesByPod = BTreeMap<PodUid, PodSize>;

/// What an earlier agent left on disk. All of it is safe to lose.
#[derive(Clone, Default)]
pub struct Recovery {
    pub pod_checkpoints: BTreeMap<PodUid, PodCheckpoint>,
    pub allocated: ResourcesByPod,
    pub actuated: ResourcesByPod,
    pub placer: Placer,
}

/// The kubelet's defaults, for a standalone node with no resources.
impl Default for CoreSettings {
    fn default() -> Self {
        Self {
            node_name: String::new(),
            release: Release::default(),
            node_labels: BTreeMap::new(),
            pod_cidrs: Vec::new(),
            sources: BTreeSet::new(),
            allocatable: Resources::new(),
            runtime_timeout: Duration::from_secs(120),
            longest_crash_back_off: Duration::from_secs(300),
            crash_back_off_floor: Duration::from_secs(10),
            offline: None,
            max_dead_containers: 1,
            dead_container_min_age: Duration::ZERO,
            unsafe_sysctls: Vec::new(),
            apparmor: false,
            device_health: false,
            pod_level_status: false,
            memory_qos: None,
            cpu_quota_period: Some(Duration::from_millis(100)),
            pod_pids_limit: None,
            hugepage_sizes: Vec::new(),
            qos_reserved_memory: None,
            pinned_resources: Vec::new(),
            eviction: EvictionSettings::default(),
            images: ImageSettings {
                high_percent: 85,
                low_percent: 80,
                min_age: Duration::from_secs(120),
                max_age: None,
                reported: 50,
                parallel_pulls: 1,
                verification: None,
            },
            shutdown_groups: BTreeMap::new(),
        }
    }
}
