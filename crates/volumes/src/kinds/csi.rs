//! `csi`: the drivers do the work.

use keelet_model::{
    Failure, api,
    launch::Volume,
    storage::{CsiSource, Published},
};

use super::Request;
use crate::{
    checkpoint::{self, Recovered},
    layout,
};

pub(super) async fn set_up_inline(request: Request<'_>, source: &api::CSIVolumeSource) -> Result<Volume, Failure> {
    let recovered = checkpoint::recover(request).await?;
    let published = recovered.unless_slow(publish(request, &recovered, request.name, CsiSource::Inline(source))).await;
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
    recovered.begin(request, request.directory(layout::CSI, name).join("mount")).await?;
    drivers.publish(request.pod, request.name, source).await
}
