//! A note of what a claim or a CSI volume came to, written once it is fully set up.
//!
//! It lets containers restart while the API server is away, and spares a refresh the walk for `fsGroup`. It is safe to
//! lose.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use keelet_model::{Failure, launch::Volume, storage::Published};
use serde::{Deserialize, Serialize};

use crate::{files, kinds::Request, layout, ownership::Ownership};

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum VolumeCheckpoint {
    PathV1 { path: PathBuf, read_only: bool, relabel: bool, group: Option<i64> },
    BlockV1 { device: PathBuf, read_only: bool, group: Option<i64> },
}

/// The volume, if it was set up and is still in place.
pub(crate) async fn recall(request: Request<'_>) -> Result<Option<Volume>, Failure> {
    let (file, root) = (file_of(request), request.shared.layout.root().to_owned());
    let lock = request.shared.locks.lock(&file).await;
    lock.run(move || match fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
        // Outside the root it is a host path, which needs no mount.
        Some(VolumeCheckpoint::PathV1 { path, read_only, relabel, group })
            if !path.starts_with(&root) || files::is_mounted(&path)? =>
        {
            Ok(Some(Volume::Path { path, read_only, relabel, group }))
        }
        Some(VolumeCheckpoint::BlockV1 { device, read_only, group }) if is_block_device(&device) => {
            Ok(Some(Volume::Block { device, read_only, group }))
        }
        _ => files::remove_file(&file).map(|()| None),
    })
    .await
}

/// Applies `fsGroup` and writes the note, unless `recalled` shows that both were done.
pub(crate) async fn finish(
    request: Request<'_>,
    published: Published,
    recalled: Option<Volume>,
) -> Result<Volume, Failure> {
    let Published { volume, needs_ownership } = published;
    let needs_ownership = needs_ownership && recalled.is_none();
    let checkpoint = match volume.clone() {
        _ if recalled.as_ref() == Some(&volume) => return Ok(volume),
        Volume::Path { path, read_only, relabel, group } => {
            VolumeCheckpoint::PathV1 { path, read_only, relabel, group }
        }
        Volume::Block { device, read_only, group } => VolumeCheckpoint::BlockV1 { device, read_only, group },
        Volume::Image { .. } => return Ok(volume),
    };
    let ownership =
        Ownership::of(request.pod, false).filter(|_| needs_ownership).map(|all| all.with_policy(request.pod));
    let file = file_of(request);
    let lock = request.shared.locks.lock(&file).await;
    lock.run(move || {
        if let (Some(ownership), VolumeCheckpoint::PathV1 { path, read_only: false, .. }) = (ownership, &checkpoint) {
            ownership.apply(path)?;
        }
        if let Err(error) = write(&file, &checkpoint) {
            tracing::warn!(%error, "a volume will need the API server to be recognised after a restart");
        }
        Ok(volume)
    })
    .await
}

pub(crate) fn is_block_device(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_block_device())
}

fn write(file: &Path, checkpoint: &VolumeCheckpoint) -> Result<(), Failure> {
    files::make_parent(file)?;
    let json = serde_json::to_vec(checkpoint).map_err(Failure::failed)?;
    keelet_host::fs::write_atomic_unsynced(file, &json, 0o600).map_err(Failure::failed)
}

fn file_of(request: Request<'_>) -> PathBuf {
    request.pod_dir().join(layout::RECORDS).join(request.name)
}
