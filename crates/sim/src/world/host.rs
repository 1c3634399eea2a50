//! The machine: its disk, mounts, cgroups and claims, and the device plugin.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use keelet_core::{PodCheckpoint, Recovery, ResourcesByPod};
use keelet_model::{
    Pod, PodUid, Timestamp,
    device::DeviceLedger,
    node::ApiPod,
    observation::InstanceState,
    pull_access::PullAccess,
    resources,
    usage::{ContainerUsage, DiskUsage, Filesystem, NodeUsage, PodStalls, PodUsage, Supply},
};
use keelet_placement::Placer;

use super::runtime::Runtime;
use crate::MIB;

const MEMORY: u64 = 4096 * MIB;
const DISK: u64 = 10_000 * MIB;

#[derive(Default)]
pub(crate) struct Host {
    pub(crate) manifests: Vec<Pod>,
    /// The pods that have a directory or logs.
    pub(crate) directories: BTreeSet<PodUid>,
    pub(crate) pod_checkpoints: BTreeMap<PodUid, PodCheckpoint>,
    /// What is sure to be on the disk after a power cut.
    pub(crate) synced_checkpoints: BTreeMap<PodUid, PodCheckpoint>,
    pub(crate) sizes: (ResourcesByPod, ResourcesByPod),
    pub(crate) cpu_checkpoint: Option<String>,
    pub(crate) device_ledger: DeviceLedger,
    pub(crate) mounts: BTreeSet<PodUid>,
    pub(crate) cgroups: BTreeSet<PodUid>,
    pub(crate) claims: BTreeSet<PodUid>,
    /// The pods that hold a range of user ids.
    pub(crate) user_ids: BTreeSet<PodUid>,
    /// Who has pulled each image.
    pub(crate) pull_records: BTreeMap<String, PullAccess>,
    pub(crate) plugin_down: bool,
    /// What is used by others than pods and images, in bytes.
    pub(crate) other_memory: u64,
    pub(crate) other_disk: u64,
    /// The names of the pods for which there are no figures.
    pub(crate) unmeasured: BTreeSet<String>,
    /// Recently used page cache, in bytes.
    pub(crate) cache: u64,
    /// The times in which all pods are stalled on memory.
    pub(crate) stalls: Vec<Range<Duration>>,
    /// A measurement has found memory short, or pods stalled, even with all cache reclaimed.
    pub(crate) memory_was_short: bool,
    configs: BTreeMap<PodUid, Config>,
    /// The offline store.
    pub(crate) store: BTreeMap<PodUid, ApiPod>,
    pub(crate) last_contact: Timestamp,
}

/// The versions of what a pod takes from ConfigMaps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Config {
    pub(crate) variables: u64,
    pub(crate) files: u64,
    /// The files as they were last written to its volume.
    pub(crate) mounted: u64,
}

impl Host {
    pub(crate) fn write_checkpoint(&mut self, uid: &PodUid, checkpoint: &PodCheckpoint) {
        self.directories.insert(uid.clone());
        self.pod_checkpoints.insert(uid.clone(), checkpoint.clone());
        if checkpoint.must_outlast_reboot() {
            self.synced_checkpoints.insert(uid.clone(), checkpoint.clone());
        }
    }

    pub(crate) fn config(&mut self, uid: &PodUid) -> &mut Config {
        self.configs.entry(uid.clone()).or_default()
    }

    pub(crate) fn config_of(&self, uid: &PodUid) -> Config {
        self.configs.get(uid).copied().unwrap_or_default()
    }

    pub(crate) fn remove_files(&mut self, uid: &PodUid) {
        self.store.remove(uid);
        self.directories.remove(uid);
        self.user_ids.remove(uid);
        self.pod_checkpoints.remove(uid);
        self.synced_checkpoints.remove(uid);
    }

    /// The kernel may have written an unsynced checkpoint out by itself: `flushed` says for each. Returns those that are
    /// lost.
    pub(crate) fn lose_power(&mut self, mut flushed: impl FnMut() -> bool) -> Vec<PodUid> {
        self.mounts.clear();
        self.cgroups.clear();
        let lost = self
            .pod_checkpoints
            .extract_if(.., |uid, checkpoint| self.synced_checkpoints.get(uid) != Some(checkpoint) && !flushed());
        let lost: Vec<_> = lost.map(|(uid, _)| uid).collect();
        self.pod_checkpoints
            .extend(lost.iter().filter_map(|uid| Some((uid.clone(), self.synced_checkpoints.get(uid)?.clone()))));
        lost
    }

    pub(crate) fn recover(&self, mut placer: Placer) -> Recovery {
        let warnings = placer.restore(self.cpu_checkpoint.as_deref(), None, self.device_ledger.clone());
        assert!(warnings.is_empty(), "the placer cannot read its own checkpoint");
        let (allocated, actuated) = self.sizes.clone();
        Recovery { pod_checkpoints: self.pod_checkpoints.clone(), allocated, actuated, placer }
    }

    pub(crate) fn orphans(&self) -> BTreeSet<PodUid> {
        [&self.directories, &self.cgroups, &self.claims].into_iter().flatten().cloned().collect()
    }

    fn stalled(&self, now: Duration) -> Duration {
        self.stalls.iter().map(|stall| stall.end.min(now) - stall.start).sum()
    }

    pub(crate) fn node_usage(&mut self, runtime: &Runtime, now: Duration) -> NodeUsage {
        let supply = |capacity: u64, used| Supply { available: capacity.saturating_sub(used), capacity };
        let memory = self.other_memory + runtime.processes().map(|each| each.program.memory).sum::<u64>();
        let layers = runtime.containers.iter().map(|each| each.program.disk);
        let used_bytes = self.other_disk + layers.chain(runtime.images.values().map(|it| it.size_bytes)).sum::<u64>();
        let disk = Some(Filesystem { device: 1, bytes: supply(DISK, used_bytes), used_bytes, inodes: None });
        let stalled = self.stalled(now);
        self.memory_was_short |= MEMORY.saturating_sub(memory) < 100 * MIB || !stalled.is_zero();
        let active_cache = self.cache.min(MEMORY.saturating_sub(memory));
        let memory = Some(supply(MEMORY, memory + active_cache));
        NodeUsage {
            memory,
            active_cache,
            pods_stalled: Some(stalled),
            node_fs: disk,
            image_fs: disk,
            container_fs: disk,
            ..Default::default()
        }
    }

    pub(crate) fn pod_usage(&self, runtime: &Runtime, pod: &Pod, now: Duration) -> PodUsage {
        if self.unmeasured.contains(pod.name()) {
            return PodUsage { layers_unknown: true, files_unknown: true, ..Default::default() };
        }
        let usage_bytes = runtime.processes_of(pod.uid()).map(|each| each.program.memory).sum();
        let is_cramped = runtime.containers.iter().filter(|each| each.pod.uid() == pod.uid()).any(|each| {
            (1..=each.program.memory).contains(&resources::limit(each.size.as_ref(), resources::MEMORY).bytes())
        });
        let time = self.stalled(now);
        let memory_stalls =
            Some(PodStalls { time, limit_hits: if is_cramped { time.as_millis() as u64 } else { 0 }, usage_bytes });
        let mut usage = PodUsage { working_set_bytes: Some(usage_bytes), memory_stalls, ..Default::default() };
        // They are in order of creation, so the latest of each name stays.
        for each in runtime.containers.iter().filter(|each| each.pod.uid() == pod.uid()) {
            let container = ContainerUsage {
                writable_layer: Some(DiskUsage { bytes: each.program.disk, inodes: 1 }),
                logs: None,
                is_running: each.instance.state == InstanceState::Running,
            };
            usage.containers.insert(each.instance.name.clone(), container);
        }
        usage
    }
}
