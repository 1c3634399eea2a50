//! Where things lie under the root directory.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use keelet_host::layout::RootDir;
use keelet_model::PodUid;

pub(crate) const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub(crate) const CONFIG_MAP: &str = "kubernetes.io~configmap";
pub(crate) const SECRET: &str = "kubernetes.io~secret";
pub(crate) const DOWNWARD_API: &str = "kubernetes.io~downward-api";
pub(crate) const PROJECTED: &str = "kubernetes.io~projected";
pub(crate) const LOCAL: &str = "kubernetes.io~local-volume";
/// No directory has this name, but the metrics use it.
pub(crate) const HOST_PATH: &str = "kubernetes.io~host-path";
pub(crate) const NFS: &str = "kubernetes.io~nfs";
pub(crate) const ISCSI: &str = "kubernetes.io~iscsi";
pub(crate) const FC: &str = "kubernetes.io~fc";
pub(crate) const CSI: &str = "kubernetes.io~csi";
/// The plugins whose files the agent writes, and containers only read.
pub(crate) const GENERATED: [&str; 4] = [CONFIG_MAP, SECRET, DOWNWARD_API, PROJECTED];

/// Whether the plugin's content ends with the pod. No other's is ever deleted.
pub(crate) fn is_disposable(plugin: &str) -> bool {
    plugin == EMPTY_DIR || GENERATED.contains(&plugin)
}

// The parts of a pod's directory.
pub(crate) const VOLUMES: &str = "volumes";
pub(crate) const DEVICES: &str = "volumeDevices";
pub(crate) const SUB_PATHS: &str = "volume-subpaths";
pub(crate) const READY_MARKS: &str = "plugins/kubernetes.io~empty-dir";
pub(crate) const CHECKPOINTS: &str = "plugins/keelet~volumes";
pub(crate) const LUNS: &str = "plugins/keelet~luns";

#[derive(Clone)]
pub(crate) struct Layout(RootDir);

impl Layout {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self(RootDir::new(root))
    }

    pub(crate) fn root(&self) -> &RootDir {
        &self.0
    }

    pub(crate) fn pod(&self, pod: &PodUid) -> PathBuf {
        self.0.pod(pod)
    }

    /// Whether the path is a place where a CSI driver publishes a filesystem or a device.
    pub(crate) fn is_csi(&self, path: &Path) -> bool {
        path.iter().any(|part| part == CSI) || path.starts_with(self.0.plugins().join("kubernetes.io/csi"))
    }

    pub(crate) fn volume(&self, pod: &PodUid, plugin: &str, name: &str) -> PathBuf {
        self.pod(pod).join(VOLUMES).join(plugin).join(name)
    }

    /// Where the filesystem on a local volume's device is mounted, once for all pods.
    pub(crate) fn local_mount(&self, volume: impl AsRef<OsStr>) -> PathBuf {
        self.0.plugins().join("kubernetes.io/local-volume/mounts").join(volume.as_ref())
    }

    /// Holds the node's directory of each LUN that this plugin has connected as a filesystem, or as a raw device.
    pub(crate) fn luns(&self, plugin: &str, is_block: bool) -> PathBuf {
        let directory = self.0.plugins().join(plugin.replace('~', "/"));
        if is_block { directory.join(DEVICES) } else { directory }
    }

    /// Where the kubelet pins a local block volume, in a file for each pod.
    pub(crate) fn local_pins(&self, volume: &OsStr) -> PathBuf {
        self.0.plugins().join("kubernetes.io/local-volume/volumeDevices").join(volume)
    }
}
