//! Where things lie under the root directory.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::Arc,
};

use keelet_model::PodUid;

pub(crate) const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub(crate) const CONFIG_MAP: &str = "kubernetes.io~configmap";
pub(crate) const SECRET: &str = "kubernetes.io~secret";
pub(crate) const DOWNWARD_API: &str = "kubernetes.io~downward-api";
pub(crate) const PROJECTED: &str = "kubernetes.io~projected";
pub(crate) const LOCAL: &str = "kubernetes.io~local-volume";
pub(crate) const NFS: &str = "kubernetes.io~nfs";
pub(crate) const CSI: &str = "kubernetes.io~csi";
/// The plugins whose content ends with the pod. No other's is ever deleted.
pub(crate) const DISPOSABLE: [&str; 5] = [EMPTY_DIR, CONFIG_MAP, SECRET, DOWNWARD_API, PROJECTED];

// The parts of a pod's directory.
pub(crate) const VOLUMES: &str = "volumes";
pub(crate) const DEVICES: &str = "volumeDevices";
pub(crate) const SUB_PATHS: &str = "volume-subpaths";
pub(crate) const READY_MARKS: &str = "plugins/kubernetes.io~empty-dir";
pub(crate) const RECORDS: &str = "plugins/keelet~volumes";

#[derive(Clone)]
pub(crate) struct Layout(Arc<Path>);

impl Layout {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self(root.into())
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    pub(crate) fn standing_dirs(&self) -> [PathBuf; 4] {
        ["pods", "plugins", "plugins_registry", "pod-resources"].map(|name| self.0.join(name))
    }

    pub(crate) fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    pub(crate) fn pod(&self, pod: &PodUid) -> PathBuf {
        self.pods().join(pod.as_str())
    }

    pub(crate) fn volume(&self, pod: &PodUid, plugin: &str, name: &str) -> PathBuf {
        self.pod(pod).join(VOLUMES).join(plugin).join(name)
    }

    /// Where the filesystem on a local volume's device is mounted, once for all pods.
    pub(crate) fn local_mount(&self, volume: impl AsRef<OsStr>) -> PathBuf {
        self.0.join("plugins/kubernetes.io/local-volume/mounts").join(volume.as_ref())
    }

    /// Where the kubelet pins a local block volume, in a file for each pod.
    pub(crate) fn local_pins(&self, volume: &OsStr) -> PathBuf {
        self.0.join("plugins/kubernetes.io/local-volume/volumeDevices").join(volume)
    }
}
