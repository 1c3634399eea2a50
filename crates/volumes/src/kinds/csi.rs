//! `csi`: the drivers do the work.

use keelet_model::{
    Failure, api,
    launch::Volume,
    storage::{CsiSource, Published},
};

use super::Request;
use crate::checkpoint;

pub(super) async fn set_up_inline(request: Request<'_>, source: &api::CSIVolumeSource) -> Result<Volume, Failure> {
    let recalled = checkpoint::recall(request).await?;
    checkpoint::finish(request, publish(request, CsiSource::Inline(source)).await?, recalled).await
}

pub(super) async fn publish(request: Request<'_>, source: CsiSource<'_>) -> Result<Published, Failure> {
    let drivers =
        request.shared.csi.as_ref().ok_or_else(|| Failure::failed("csi volumes are not enabled on this node"))?;
    drivers.publish(request.pod, request.name, source).await
}
