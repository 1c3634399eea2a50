//! The kinds of volume, and which one a spec asks for.

mod claim;
mod config_map;
mod csi;
mod downward_api;
mod empty_dir;
pub(crate) mod filesystem;
mod generated;
mod host_path;
pub(crate) mod local;
mod migration;
pub(crate) mod nfs;
mod projected;
pub(crate) mod scsi;
mod secret;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use keelet_model::{Failure, Pod, VolumeSpec, items, launch::Volume, meter::StorageOperation};

use crate::{Context, Shared, layout, locks::Lock};

/// One volume of one pod.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) pod: &'a Pod,
    pub(crate) name: &'a str,
    pub(crate) context: &'a Context,
}

impl Request<'_> {
    pub(crate) fn pod_dir(self) -> PathBuf {
        self.shared.layout.pod(self.pod.uid())
    }

    pub(crate) async fn lock(self, path: &Path) -> Lock {
        self.shared.lock(self.pod.uid(), path).await
    }

    /// Runs a few calls that touch `path`, whose filesystem may hang. Pods that wait for one path share one thread.
    pub(crate) async fn touch<T: Send + 'static>(
        self,
        path: &Path,
        work: impl FnOnce(&Path) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let owned = path.to_owned();
        self.shared.threads.quick.run(self.pod.uid(), path, move || work(&owned)).await
    }

    /// Records a set-up that began at `began` and has just ended.
    fn measured<T>(self, plugin: &str, began: Instant, outcome: Result<T, Failure>) -> Result<T, Failure> {
        self.shared.measure(plugin, StorageOperation::Mount, began, outcome.is_err());
        outcome
    }

    fn directory(self, plugin: &str, name: &str) -> PathBuf {
        self.shared.layout.volume(self.pod.uid(), plugin, name)
    }
}

/// The first in-tree driver that keelet lacks among the fields of a pod's volume or a persistent one.
macro_rules! legacy_driver {
    ($source:expr) => {
        [
            ("cephfs", $source.cephfs.is_some()),
            ("flexVolume", $source.flex_volume.is_some()),
            ("flocker", $source.flocker.is_some()),
            ("glusterfs", $source.glusterfs.is_some()),
            ("photonPersistentDisk", $source.photon_persistent_disk.is_some()),
            ("quobyte", $source.quobyte.is_some()),
            ("rbd", $source.rbd.is_some()),
            ("scaleIO", $source.scale_io.is_some()),
            ("storageos", $source.storageos.is_some()),
        ]
        .into_iter()
        .find_map(|(name, is_set)| is_set.then_some(name))
    };
}
use legacy_driver;

/// The API's name for the volume's kind, if keelet cannot provide it.
pub fn unsupported_kind(volume: &VolumeSpec) -> Option<&'static str> {
    legacy_driver!(volume).or(volume.git_repo.as_ref().map(|_| "gitRepo"))
}

pub(crate) async fn set_up(request: Request<'_>) -> Result<Volume, Failure> {
    let Request { pod, name, .. } = request;
    let volume = pod.volumes().iter().find(|volume| volume.name == name);
    let volume = volume.ok_or_else(|| Failure::failed(format_args!("the pod has no volume {name:?}")))?;
    if let Some(kind) = unsupported_kind(volume) {
        return Err(unsupported(kind));
    }
    let began = Instant::now();
    let (plugin, content) = match volume {
        VolumeSpec { projected: Some(source), .. } => (layout::PROJECTED, projected::content(request, source).await),
        VolumeSpec { config_map: Some(source), .. } => {
            (layout::CONFIG_MAP, config_map::content(request, (&**source).into()).await)
        }
        VolumeSpec { secret: Some(source), .. } => (layout::SECRET, secret::content(request, (&**source).into()).await),
        VolumeSpec { downward_api: Some(source), .. } => {
            (layout::DOWNWARD_API, downward_api::content(request, items(&source.items), source.default_mode))
        }
        VolumeSpec { empty_dir: Some(source), .. } => {
            return request.measured(layout::EMPTY_DIR, began, empty_dir::set_up(request, source).await);
        }
        VolumeSpec { host_path: Some(source), .. } => {
            return request.measured(layout::HOST_PATH, began, host_path::set_up(request, source, false).await);
        }
        // The rarer kinds are boxed, so that their state does not weigh on every volume's future.
        _ => return Box::pin(set_up_external(request, volume)).await,
    };
    request.measured(plugin, began, generated::set_up(request, plugin, content).await)
}

/// The kinds whose content lies outside the pod's directory and the node's own filesystems, or may.
async fn set_up_external(request: Request<'_>, volume: &VolumeSpec) -> Result<Volume, Failure> {
    match volume {
        VolumeSpec { nfs: Some(source), .. } => {
            let began = Instant::now();
            let mounted = nfs::set_up(request, request.name, source, source.read_only == Some(true), Vec::new()).await;
            request.measured(layout::NFS, began, mounted)
        }
        VolumeSpec { csi: Some(source), .. } => csi::set_up_inline(request, source).await,
        VolumeSpec { persistent_volume_claim: Some(source), .. } => claim::set_up(request, Some(source)).await,
        VolumeSpec { ephemeral: Some(_), .. } => claim::set_up(request, None).await,
        VolumeSpec { image: Some(_), .. } => Err(Failure::failed("an image volume is mounted by the runtime")),
        _ => match scsi::Lun::inline(volume, request.pod.namespace()) {
            Some((lun, read_only)) => scsi::set_up_inline(request, lun?, read_only).await,
            None => csi::set_up_migrated(request, volume).await,
        },
    }
}

fn unsupported(kind: &str) -> Failure {
    Failure::failed(format_args!("keelet does not support {kind} volumes"))
}
