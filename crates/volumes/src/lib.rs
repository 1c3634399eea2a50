//! A pod's volumes on the node, in the kubelet's layout, so that either agent can take over the other's.
//!
//! There are no tasks or channels, and nothing is remembered in memory: each call looks at the disk and the mounts.
//! Blocking work outlives a caller that gives up, so it holds a lock on its path: a repeated call waits for it, and a
//! dead server costs one thread for each volume at most.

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

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use keelet_host::{blocking, mount};
use keelet_model::{Failure, Pod, PodUid, launch::Volume, objects::Objects, resources::Resources, storage::CsiVolumes};

pub use self::kinds::unsupported_kind;
use self::{command::Tools, layout::Layout, locks::Locks};

#[derive(Clone, Debug)]
pub struct VolumeSettings {
    /// `--root-dir`, absolute.
    pub root: PathBuf,
    /// The directory of `mount`, `umount`, `blkid`, `fsck`, `mkfs.*` and `losetup`. `None` searches `PATH`.
    pub tools: Option<PathBuf>,
}

/// What volumes need to know of the node.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// Bounds volumes in memory, and stands in for a missing limit in the downward API.
    pub allocatable: Resources,
    /// For the node affinity of persistent volumes.
    pub node_labels: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Volumes(Arc<Shared>);

struct Shared {
    layout: Layout,
    tools: Tools,
    locks: Arc<Locks>,
    objects: Arc<dyn Objects>,
    csi: Option<Arc<dyn CsiVolumes>>,
}

impl Volumes {
    pub fn new(settings: VolumeSettings, objects: Arc<dyn Objects>, csi: Option<Arc<dyn CsiVolumes>>) -> Self {
        let (layout, tools) = (Layout::new(settings.root), Tools::new(settings.tools));
        Self(Arc::new(Shared { layout, tools, locks: Arc::default(), objects, csi }))
    }

    /// Makes the root directory's layout, and lets the mounts in it propagate to and from containers.
    pub async fn prepare_root(&self) -> Result<(), Failure> {
        let layout = self.0.layout.clone();
        blocking(move || {
            layout.standing_dirs().iter().try_for_each(|directory| files::make_dirs(directory))?;
            mount::ensure_shared(layout.root()).map_err(Failure::failed)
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
        self.0.locks.lock(&directory).await.run(move || tear_down::pod_dir(&directory)).await
    }

    /// The pods that have a directory.
    pub async fn pod_uids(&self) -> Result<Vec<PodUid>, Failure> {
        let pods = self.0.layout.pods();
        let directories = blocking(move || files::subdirectories(&pods)).await?;
        Ok(directories.iter().filter_map(|directory| PodUid::new(directory.file_name()?.to_str()?).ok()).collect())
    }

    pub fn pod_dir(&self, pod: &PodUid) -> PathBuf {
        self.0.layout.pod(pod)
    }
}
