//! A pod's volumes on the node, in the kubelet's layout, so that either agent can take over the other's.
//!
//! It owns what is under `pods/UID/{volumes,volume-subpaths,volumeDevices,plugins}`, but for CSI's directories, the
//! mounts of local devices, and the node's iSCSI and Fibre Channel LUNs. It has no tasks, and remembers only which LUNs
//! are in use: each call reads the disk and the mount table. It may not decide when a volume is set up or torn down,
//! delete through a mount, or delete the content of a persistent volume.
//!
//! Two rules keep a dead server from holding up a pod's deletion. Work under a lock touches only the agent's own files.
//! Work that touches any other filesystem holds none of the pod's locks, and makes nothing in the pod's directory.

#![forbid(unsafe_code)]

mod atomic;
mod checkpoint;
mod command;
mod files;
mod kinds;
mod layout;
mod locks;
mod ownership;
mod sub_path;
mod tear_down;
#[cfg(test)]
mod tests;
mod threads;
mod unmount;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use keelet_host::{blocking, mount, selinux};
use keelet_model::{
    Failure, Pod, PodUid,
    certificates::Certificates,
    launch::Volume,
    meter::{Measurement, Meter, StorageOperation},
    node::NodeObject,
    objects::Objects,
    resources::Resources,
    selinux::ContextMounts,
    storage::CsiVolumes,
};
use tokio::sync::watch;

pub use self::kinds::unsupported_kind;
use self::{
    command::Tools,
    kinds::scsi::InUse,
    layout::Layout,
    locks::{Lock, Locks},
    threads::Threads,
};

/// What volumes need of the configuration.
#[derive(Clone, Debug)]
pub struct VolumeSettings {
    /// `--root-dir`, absolute.
    pub root: PathBuf,
    /// The directory of `mount`, `blkid`, `iscsiadm` and the other programs that volumes need. `None` searches `PATH`.
    pub tools: Option<PathBuf>,
    /// `None` on a node without SELinux.
    pub context_mounts: Option<ContextMounts>,
}

/// What volumes need to know of the node.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// Bounds volumes in memory, and stands in for a missing limit in the downward API.
    pub allocatable: Resources,
    /// For the node affinity of persistent volumes.
    pub node_labels: BTreeMap<String, String>,
    /// The Node, if the attach/detach controller says there which LUNs this node may connect.
    pub attachments: Option<watch::Receiver<Option<NodeObject>>>,
}

/// The volumes of all pods. It is cheap to clone.
#[derive(Clone)]
pub struct Volumes(Arc<Shared>);

struct Shared {
    layout: Layout,
    tools: Tools,
    locks: Arc<Locks>,
    threads: Threads,
    luns: Arc<InUse>,
    context_mounts: Option<ContextMounts>,
    objects: Arc<dyn Objects>,
    certificates: Option<Arc<dyn Certificates>>,
    csi: Option<Arc<dyn CsiVolumes>>,
    meter: Meter,
}

impl Shared {
    /// Waits for a lock on the path, for work on behalf of the pod.
    async fn lock(&self, pod: &PodUid, path: &Path) -> Lock {
        self.locks.lock(pod, path).await
    }

    /// Records an operation on a volume of this plugin, given by the name of its directory. CSI keeps its own records.
    fn measure(&self, plugin: &str, operation: StorageOperation, began: Instant, failed: bool) {
        let plugin = &plugin.replace('~', "/");
        self.meter.record(Measurement::Storage { plugin, operation, migrated: false, failed, took: began.elapsed() });
    }
}

impl Volumes {
    /// Touches nothing. Without `certificates` or `csi`, the volumes that need them fail.
    pub fn new(
        settings: VolumeSettings,
        objects: Arc<dyn Objects>,
        certificates: Option<Arc<dyn Certificates>>,
        csi: Option<Arc<dyn CsiVolumes>>,
        meter: Meter,
    ) -> Self {
        let (layout, tools) = (Layout::new(settings.root), Tools::new(settings.tools));
        Self(Arc::new(Shared {
            layout,
            tools,
            locks: Arc::default(),
            threads: Threads::default(),
            luns: Arc::default(),
            context_mounts: settings.context_mounts,
            objects,
            certificates,
            csi,
            meter,
        }))
    }

    /// Makes the root directory's layout, and lets the mounts in it propagate to and from containers.
    pub async fn prepare_root(&self) -> Result<(), Failure> {
        let layout = self.0.layout.clone();
        blocking(move || {
            let root = layout.root();
            for directory in [root.pods(), root.plugins(), root.plugins_registry(), root.pod_resources()] {
                files::make_dirs(&directory)?;
            }
            selinux::share_with_containers(&root.plugins());
            selinux::share_with_containers(&root.plugins_registry());
            mount::ensure_shared(root.path()).map_err(Failure::failed)
        })
        .await
    }

    /// For the Node's `status.volumesInUse`. It is `None` until [`Self::recover_luns`] has been called.
    pub fn luns_in_use(&self) -> watch::Receiver<Option<BTreeSet<String>>> {
        self.0.luns.subscribe()
    }

    /// Takes over those of the Node's `status.volumesInUse` that an earlier agent has left connected.
    pub async fn recover_luns(&self, in_use: BTreeSet<String>) -> Result<(), Failure> {
        let (luns, layout) = (self.0.luns.clone(), self.0.layout.clone());
        blocking(move || {
            luns.recover(&layout, in_use);
            Ok(())
        })
        .await
    }

    /// Brings the pod's volume of this name into place, or up to date. A failure leaves the last good content. While
    /// the API server is away, a volume that is in place counts as set up.
    pub async fn set_up(&self, pod: &Pod, name: &str, context: &Context) -> Result<Volume, Failure> {
        kinds::set_up(kinds::Request { shared: &self.0, pod, name, context }).await
    }

    /// Releases every volume that the pod has on disk, and deletes those that end with the pod.
    pub async fn tear_down(&self, pod: &PodUid) -> Result<(), Failure> {
        tear_down::volumes(&self.0, pod).await
    }

    /// Refuses while anything is mounted in the directory, or files lie where a persistent volume was.
    pub async fn remove_pod_dir(&self, pod: &PodUid) -> Result<(), Failure> {
        let directory = self.pod_dir(pod);
        self.0.lock(pod, &directory).await.run(move || tear_down::pod_dir(&directory)).await
    }

    /// The pods that have a directory.
    pub async fn pod_uids(&self) -> Result<Vec<PodUid>, Failure> {
        let pods = self.0.layout.root().pods();
        let directories = blocking(move || files::subdirectories(&pods)).await?;
        Ok(directories.iter().filter_map(|directory| PodUid::new(directory.file_name()?.to_str()?).ok()).collect())
    }

    /// The pod's directory, which need not exist.
    pub fn pod_dir(&self, pod: &PodUid) -> PathBuf {
        self.0.layout.pod(pod)
    }
}
