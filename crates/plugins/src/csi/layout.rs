//! The kubelet's names for CSI volumes, and the places where it keeps them.

use std::path::{Path, PathBuf};

use keelet_host::layout::RootDir;
use keelet_model::PodUid;
use serde::{Deserialize, Serialize};

pub(super) const RECORD: &str = "vol_data.json";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VolumeId {
    pub(super) driver: String,
    pub(super) handle: String,
}

/// One pod's place for one volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodVolume {
    pub(super) pod: PodUid,
    /// The PersistentVolume's name, or an inline volume's, escaped for use in a path.
    pub(super) name: String,
    pub(super) block: bool,
}

/// The node's place for one volume. A block volume has one even if its driver stages nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Staging {
    pub(super) volume: VolumeId,
    /// The PersistentVolume's name. Empty if the record does not say.
    pub(super) name: String,
    pub(super) block: bool,
    pub(super) path: PathBuf,
}

/// The content of `vol_data.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VolumeData {
    #[serde(rename = "attachmentID", default, skip_serializing_if = "String::is_empty")]
    attachment_id: String,
    driver_name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    node_name: String,
    #[serde(rename = "seLinuxMountContext", default, skip_serializing_if = "Option::is_none")]
    pub(super) mount_label: Option<String>,
    #[serde(rename = "specVolID", default)]
    pub(super) name: String,
    volume_handle: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    volume_lifecycle_mode: String,
}

/// The root directory.
#[derive(Clone, Debug)]
pub(crate) struct Layout(pub(super) RootDir);

impl VolumeId {
    pub(super) fn inline(driver: &str, pod: &PodUid, name: &str) -> Self {
        Self { driver: driver.to_owned(), handle: format!("csi-{}", sha256(&format!("{pod}{name}"))) }
    }

    /// As the Node's status lists it.
    pub(super) fn unique_name(&self) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver, self.handle)
    }

    /// The name of its VolumeAttachment.
    pub(super) fn attachment(&self, node: &str) -> String {
        attachment_name(&self.driver, &self.handle, node)
    }
}

/// The name of the VolumeAttachment by which a driver's volume is attached to a node.
pub fn attachment_name(driver: &str, handle: &str, node: &str) -> String {
    format!("csi-{}", sha256(&format!("{handle}{driver}{node}")))
}

impl VolumeData {
    pub(super) fn new(
        volume: &VolumeId,
        name: &str,
        node: &str,
        lifecycle_mode: &str,
        mount_label: Option<String>,
    ) -> Self {
        Self {
            attachment_id: volume.attachment(node),
            driver_name: volume.driver.clone(),
            node_name: node.to_owned(),
            mount_label,
            name: name.to_owned(),
            volume_handle: volume.handle.clone(),
            volume_lifecycle_mode: lifecycle_mode.to_owned(),
        }
    }

    pub(super) fn volume(&self) -> VolumeId {
        VolumeId { driver: self.driver_name.clone(), handle: self.volume_handle.clone() }
    }
}

impl Layout {
    pub(super) fn pods(&self) -> PathBuf {
        self.0.pods()
    }

    pub(super) fn plugin(&self) -> PathBuf {
        self.0.plugins().join("kubernetes.io/csi")
    }

    pub(super) fn devices(&self) -> PathBuf {
        self.plugin().join("volumeDevices")
    }

    pub(super) fn pod_volumes(&self, pod: &PodUid, block: bool) -> PathBuf {
        self.0.pod(pod).join(if block { "volumeDevices" } else { "volumes" }).join("kubernetes.io~csi")
    }

    /// A directory with the record and the mount, or for a block volume a link to the device.
    pub(super) fn pod_volume(&self, pod_volume: &PodVolume) -> PathBuf {
        self.pod_volumes(&pod_volume.pod, pod_volume.block).join(&pod_volume.name)
    }

    /// Where the driver publishes.
    pub(super) fn target(&self, pod_volume: &PodVolume) -> PathBuf {
        if pod_volume.block {
            self.block_targets(&pod_volume.name).join(pod_volume.pod.as_str())
        } else {
            self.pod_volume(pod_volume).join("mount")
        }
    }

    pub(super) fn block_targets(&self, name: &str) -> PathBuf {
        self.devices().join("publish").join(name)
    }

    /// Where a block device is bound once for each pod, which is how the kubelet counts its users.
    pub(super) fn block_users(&self, name: &str) -> PathBuf {
        self.devices().join(name).join("dev")
    }

    pub(super) fn block_record(&self, name: &str) -> PathBuf {
        self.devices().join(name).join("data").join(RECORD)
    }

    pub(super) fn staging(&self, volume: &VolumeId, name: &str, block: bool) -> Staging {
        let path = if block {
            self.devices().join("staging").join(name)
        } else {
            self.plugin().join(&volume.driver).join(sha256(&volume.handle)).join("globalmount")
        };
        Staging { volume: volume.clone(), name: name.to_owned(), block, path }
    }

    pub(super) fn staging_record(&self, staging: &Staging) -> PathBuf {
        if staging.block { self.block_record(&staging.name) } else { staging.path.with_file_name(RECORD) }
    }
}

/// A path as a driver is given it.
pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn sha256(text: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}
