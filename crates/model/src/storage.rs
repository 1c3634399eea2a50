//! What the volume kinds need from CSI drivers.

use async_trait::async_trait;

use crate::{Failure, Pod, PodUid, api, launch::Volume};

/// The two ways in which a pod names a CSI volume.
#[derive(Clone, Copy, Debug)]
pub enum CsiSource<'a> {
    /// A volume that has `spec.csi`. It has no claim if it was translated from an in-tree volume in the pod's spec.
    Persistent {
        volume: &'a api::PersistentVolume,
        claim: Option<&'a api::PersistentVolumeClaim>,
        read_only: bool,
        /// `volume` is the translation of an in-tree volume.
        migrated: bool,
    },
    Inline(&'a api::CSIVolumeSource),
}

/// A CSI volume that is in place for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Published {
    pub volume: Volume,
    /// The caller is to give the content the pod's `fsGroup`: the driver's policy allows it and the driver did not.
    pub needs_ownership: bool,
}

/// Each call can be repeated, or dropped half-way and repeated.
#[async_trait]
pub trait CsiVolumes: Send + Sync {
    /// Stages and publishes the pod's volume of this name. On a volume that is in place, it republishes or expands it
    /// if that is due. The core hears when it is worth calling again.
    async fn publish(&self, pod: &Pod, name: &str, source: CsiSource<'_>) -> Result<Published, Failure>;

    /// Has the core set up the pod's volumes again in a while, because an outage kept one from being refreshed.
    fn retry_later(&self, pod: &PodUid);

    /// Undoes every `publish` that may have happened for the pod, going by what is on disk, and unstages the volumes
    /// that no other pod has.
    async fn unpublish(&self, pod: &PodUid) -> Result<(), Failure>;
}
