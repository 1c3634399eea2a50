//! `csi`, and the in-tree kinds that are migrated to it: the drivers do the work.

use keelet_host::layout::escape_name;
use keelet_model::{
    Failure, VolumeSpec, api,
    launch::Volume,
    storage::{CsiSource, Published},
};

use super::{Request, migration, unsupported};
use crate::{
    checkpoint::{self, Recovered},
    layout,
};

pub(super) async fn set_up_inline(request: Request<'_>, source: &api::CSIVolumeSource) -> Result<Volume, Failure> {
    let recovered = checkpoint::recover(request).await?;
    let published = recovered.unless_slow(publish(request, &recovered, request.name, CsiSource::Inline(source))).await;
    recovered.finish(request, published).await
}

/// For a pod's volume that is of no other kind.
pub(super) async fn set_up_migrated(request: Request<'_>, source: &VolumeSpec) -> Result<Volume, Failure> {
    // Defaulting makes a volume with no source an emptyDir, so what is left is of a kind newer than the API types.
    let inline = migration::inline(source, request.pod.namespace())?.ok_or_else(|| unsupported("unknown"))?;
    let name = inline.volume.metadata.name.as_deref().unwrap_or_default();
    // The kubelet has the driver publish it writable, and a driver refuses a second call that differs from the first.
    let source = CsiSource::Persistent { volume: &inline.volume, claim: None, read_only: false, migrated: true };
    let recovered = checkpoint::recover(request).await?;
    let mut published = recovered.unless_slow(publish(request, &recovered, name, source)).await;
    if let Ok(Published { volume: Volume::Path { read_only, .. }, .. }) = &mut published {
        *read_only = inline.read_only;
    }
    recovered.finish(request, published).await
}

/// `name` is the PersistentVolume's, or an inline volume's own.
pub(super) async fn publish(
    request: Request<'_>,
    recovered: &Recovered,
    name: &str,
    source: CsiSource<'_>,
) -> Result<Published, Failure> {
    let drivers =
        request.shared.csi.as_ref().ok_or_else(|| Failure::failed("csi volumes are not enabled on this node"))?;
    recovered.begin(request, request.directory(layout::CSI, &escape_name(name)).join("mount")).await?;
    drivers.publish(request.pod, request.name, source).await
}
