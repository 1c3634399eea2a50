//! What the node and its pods use at one moment, for eviction. `None`, or a missing entry, could not be measured.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use crate::Timestamp;

/// The readings behind the eviction signals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeUsage {
    /// `memory.available`, in bytes: the machine's memory less its working set.
    pub memory: Option<Supply>,
    /// `allocatableMemory.available`, in bytes: the limit of the pods' cgroup less its working set.
    pub pods_memory: Option<Supply>,
    /// The recently used page cache that counts as used in `memory`, and in `pods_memory`, in bytes.
    pub active_cache: u64,
    pub pods_active_cache: u64,
    /// A running total of the time in which some pod was stalled on memory.
    pub pods_stalled: Option<Duration>,
    pub node_fs: Option<Filesystem>,
    pub image_fs: Option<Filesystem>,
    /// Where the containers' writable layers are.
    pub container_fs: Option<Filesystem>,
    /// `pid.available`
    pub pids: Option<Supply>,
}

/// How much of something is left, and how much there is in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Supply {
    pub available: u64,
    pub capacity: u64,
}

/// One reading of a filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filesystem {
    /// Equal for two readings of the same filesystem.
    pub device: u64,
    /// What is available leaves out the blocks that are reserved for root.
    pub bytes: Supply,
    pub used_bytes: u64,
    /// `None` where the filesystem has no fixed number of them.
    pub inodes: Option<Supply>,
}

/// From the pod's own cgroup, whose running totals outlast its containers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodStalls {
    /// For how long some task was stalled on memory.
    pub time: Duration,
    /// How often the pod, or a container of it, ran into its own limit.
    pub limit_hits: u64,
    /// With all page cache. The working set of a pod that thrashes is small, as its pages go before they become active.
    pub usage_bytes: u64,
}

/// What one pod uses of the resources that it can be evicted for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodUsage {
    pub working_set_bytes: Option<u64>,
    /// Those of its running containers that can be measured, by name.
    pub container_working_sets: BTreeMap<String, u64>,
    pub memory_stalls: Option<PodStalls>,
    pub processes: Option<u64>,
    /// By container name.
    pub containers: BTreeMap<String, ContainerUsage>,
    /// The volumes that count as the pod's local ephemeral storage, by name.
    pub local_volumes: BTreeMap<String, DiskUsage>,
    /// The `emptyDir` volumes in memory, by name. They count against their own `sizeLimit` only.
    pub memory_volumes: BTreeMap<String, DiskUsage>,
    /// Some writable layer could not be measured, so the pod may use more than `containers` says.
    pub layers_unknown: bool,
    /// The same for its logs and volumes.
    pub files_unknown: bool,
}

/// What one container takes up on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ContainerUsage {
    pub writable_layer: Option<DiskUsage>,
    pub logs: Option<DiskUsage>,
    /// Only a running container counts against limits.
    pub is_running: bool,
}

/// What the runtime says that a container uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ContainerStats {
    pub writable_layer: Option<DiskUsage>,
    /// When the runtime read the CPU and memory.
    pub measured_at: Option<Timestamp>,
    /// A running total.
    pub cpu_nanos: Option<u64>,
    /// The current rate, where the runtime works it out.
    pub nano_cores: Option<u64>,
    pub working_set_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub usage_bytes: Option<u64>,
    pub rss_bytes: Option<u64>,
    pub page_faults: Option<u64>,
    pub major_page_faults: Option<u64>,
}

/// What some files take up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub inodes: u64,
}

/// The result of the runtime's `ImageFsInfo` call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeFilesystems {
    pub images: Option<RuntimeFilesystem>,
    /// `None` where writable layers are kept with the images.
    pub containers: Option<RuntimeFilesystem>,
}

/// One filesystem on which the runtime keeps its files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeFilesystem {
    pub mount_point: PathBuf,
    /// What the runtime's own files take up there.
    pub used: DiskUsage,
}

impl NodeUsage {
    /// The readings as they would be with all page cache reclaimed.
    pub fn without_cache(self) -> Self {
        let freed = |supply: Option<Supply>, cache| {
            supply.map(|supply| Supply { available: supply.available.saturating_add(cache), ..supply })
        };
        let (memory, pods_memory) =
            (freed(self.memory, self.active_cache), freed(self.pods_memory, self.pods_active_cache));
        Self { memory, pods_memory, active_cache: 0, pods_active_cache: 0, ..self }
    }
}

impl PodUsage {
    /// What counts against the pod's `ephemeral-storage`: running containers' layers and logs, and local volumes.
    pub fn ephemeral_storage(&self) -> DiskUsage {
        let running = self.containers.values().filter(|container| container.is_running);
        running.map(ContainerUsage::total).chain(self.local_volumes.values().copied()).sum()
    }
}

impl ContainerUsage {
    /// The writable layer and the logs together.
    pub fn total(&self) -> DiskUsage {
        self.writable_layer.into_iter().chain(self.logs).sum()
    }
}

impl std::iter::Sum for DiskUsage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bytes: sum.bytes.saturating_add(part.bytes),
            inodes: sum.inodes.saturating_add(part.inodes),
        })
    }
}
