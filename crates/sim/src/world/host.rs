//! The machine: its disk, mounts, cgroups and claims, and the device plugin.

use std::collections::{BTreeMap, BTreeSet};

use keelet_core::{PodCheckpoint, Recovery, ResourcesByPod};
use keelet_model::{
    Pod, PodUid,
    device::DeviceLedger,
    observation::InstanceState,
    pull_access::PullAccess,
    usage::{ContainerUsage, DiskUsage, Filesystem, NodeUsage, PodUsage, Supply},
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
    synced_checkpoints: BTreeMap<PodUid, PodCheckpoint>,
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
}

impl Host {
    pub(crate) fn write_checkpoint(&mut self, uid: &PodUid, checkpoint: &PodCheckpoint) {
        self.directories.insert(uid.clone());
        self.pod_checkpoints.insert(uid.clone(), checkpoint.clone());
        if checkpoint.must_outlast_reboot() {
            self.synced_checkpoints.insert(uid.clone(), checkpoint.clone());
        }
    }

    pub(crate) fn remove_files(&mut self, uid: &PodUid) {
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

    pub(crate) fn node_usage(&self, runtime: &Runtime) -> NodeUsage {
        let supply = |capacity: u64, used| Supply { available: capacity.saturating_sub(used), capacity };
        let memory = self.other_memory + runtime.processes().map(|each| each.program.memory).sum::<u64>();
        let layers = runtime.containers.iter().map(|each| each.program.disk);
        let used_bytes = self.other_disk + layers.chain(runtime.images.values().map(|it| it.size_bytes)).sum::<u64>();
        let disk = Some(Filesystem { device: 1, bytes: supply(DISK, used_bytes), used_bytes, inodes: None });
        let memory = Some(supply(MEMORY, memory));
        NodeUsage { memory, node_fs: disk, image_fs: disk, container_fs: disk, ..Default::default() }
    }

    pub(crate) fn pod_usage(&self, runtime: &Runtime, pod: &Pod) -> PodUsage {
        if self.unmeasured.contains(pod.name()) {
            return PodUsage { layers_unknown: true, files_unknown: true, ..Default::default() };
        }
        let working_set_bytes = Some(runtime.processes_of(pod.uid()).map(|each| each.program.memory).sum());
        let mut usage = PodUsage { working_set_bytes, ..Default::default() };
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
