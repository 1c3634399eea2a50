//! The checkpoint of a claim or a CSI volume: what it came to, written once it is fully set up.
//!
//! With it a running pod needs nothing from the API server, and `fsGroup` is applied once for each mount and never
//! under a running container. It is safe to lose.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_model::{Failure, FailureKind, Peer, launch::Volume, storage::Published};
use serde::{Deserialize, Serialize};

use crate::{files, kinds::Request, layout, ownership::Ownership};

/// How long a volume that is in place waits for news of itself.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum VolumeCheckpoint {
    /// The volume is being mounted anew, and is yet to be given to the pod's group.
    PendingV1,
    PathV1 {
        path: PathBuf,
        read_only: bool,
        relabel: bool,
        group: Option<i64>,
        #[serde(default)]
        settled: bool,
        /// Its driver has published a link or a plain directory.
        #[serde(default)]
        unmounted: bool,
    },
    BlockV1 {
        device: PathBuf,
        read_only: bool,
        group: Option<i64>,
        #[serde(default)]
        settled: bool,
    },
}

/// What the checkpoint says of a volume.
pub(crate) enum Recovered {
    /// There is no checkpoint. The volume is new, or the kubelet set it up.
    Unknown,
    /// It was never set up to the end, or its mount has gone.
    Pending,
    InPlace {
        volume: Volume,
        /// Nothing about it can change. A CSI volume can: it may be due to be expanded or republished.
        settled: bool,
    },
}

pub(crate) async fn recover(request: Request<'_>) -> Result<Recovered, Failure> {
    let file = file_of(request);
    let (lock, owned) = (request.lock(&file).await, file.clone());
    let (volume, settled, is_there) = match lock.run(move || Ok(read(&owned))).await? {
        None => return Ok(Recovered::Unknown),
        Some(VolumeCheckpoint::PendingV1) => return Ok(Recovered::Pending),
        Some(VolumeCheckpoint::PathV1 { path, read_only, relabel, group, settled, unmounted }) => {
            let is_host_path = !path.starts_with(request.shared.layout.root().path());
            let owned = path.clone();
            let exists = move || Ok(files::is_mounted(&owned)? || (unmounted && owned.symlink_metadata().is_ok()));
            let is_there = is_host_path || lock.run(exists).await?;
            (Volume::Path { path, read_only, relabel, group }, settled, is_there)
        }
        Some(VolumeCheckpoint::BlockV1 { device, read_only, group, settled }) => {
            let is_there = request.touch(&device, |device| Ok(files::is_block_device(device))).await?;
            (Volume::Block { device, read_only, group }, settled, is_there)
        }
    };
    if is_there {
        return Ok(Recovered::InPlace { volume, settled });
    }
    lock.run(move || write(&file, &VolumeCheckpoint::PendingV1)).await?;
    Ok(Recovered::Pending)
}

impl Recovered {
    pub(crate) fn in_place(&self) -> Option<&Volume> {
        match self {
            Self::InPlace { volume, .. } => Some(volume),
            Self::Unknown | Self::Pending => None,
        }
    }

    /// Gives up on a call that is slow to answer, if the volume is in place and so can do without.
    pub(crate) async fn unless_slow<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        if self.in_place().is_none() {
            return call.await;
        }
        tokio::time::timeout(REFRESH_TIMEOUT, call).await.map_err(Failure::unknown)?
    }

    /// To be called before the volume is mounted at `target`. Notes that `fsGroup` is due, unless the kubelet has
    /// applied it: it starts no container before that.
    pub(crate) async fn begin(&self, request: Request<'_>, target: PathBuf) -> Result<(), Failure> {
        if !matches!(self, Self::Unknown) || Ownership::of(request.pod, false).is_none() {
            return Ok(());
        }
        let (file, containers) = (file_of(request), request.shared.layout.root().pod_containers(request.pod.uid()));
        let lock = request.lock(&file).await;
        lock.run(move || {
            let has_run = !files::entries(&containers)?.is_empty();
            if has_run && (files::is_mounted(&target)? || target.is_symlink() || !files::entries(&target)?.is_empty()) {
                return Ok(());
            }
            files::make_parent(&file)?;
            write(&file, &VolumeCheckpoint::PendingV1)
        })
        .await
    }

    /// Completes a set-up, or falls back on the volume that is in place if the API server or the driver is away.
    pub(crate) async fn finish(
        &self,
        request: Request<'_>,
        outcome: Result<Published, Failure>,
    ) -> Result<Volume, Failure> {
        let is_outage =
            |failure: &Failure| failure.kind != FailureKind::Failed || failure.peer == Some(Peer::ApiServer);
        match (outcome, self.in_place()) {
            (Ok(Published { volume, .. }), Some(known)) if volume == *known && is_csi(request, known) => Ok(volume),
            (Ok(published), _) => complete(request, published).await,
            (Err(failure), Some(known)) if is_outage(&failure) => {
                tracing::debug!(volume = request.name, %failure, "keeping the volume that is in place");
                if let Some(csi) = &request.shared.csi {
                    csi.retry_later(request.pod.uid());
                }
                Ok(known.clone())
            }
            (Err(failure), _) => Err(failure),
        }
    }
}

/// Applies `fsGroup` if that is due, and writes the checkpoint.
async fn complete(request: Request<'_>, published: Published) -> Result<Volume, Failure> {
    let Published { volume, needs_ownership } = published;
    let file = file_of(request);
    let settled = !is_csi(request, &volume);
    let checkpoint = match volume.clone() {
        Volume::Path { path, read_only, relabel, group } => {
            let unmounted = !settled && !request.touch(&path, files::is_mounted).await?;
            VolumeCheckpoint::PathV1 { path, read_only, relabel, group, settled, unmounted }
        }
        Volume::Block { device, read_only, group } => VolumeCheckpoint::BlockV1 { device, read_only, group, settled },
        Volume::Image { .. } => return Ok(volume),
    };
    if needs_ownership
        && let Some(ownership) = Ownership::of(request.pod, false)
        && let Volume::Path { path, read_only: false, .. } = &volume
    {
        let (ownership, root) = (ownership.with_policy(request.pod), path.clone());
        let (file, checkpoint) = (file.clone(), checkpoint.clone());
        // The walk may outlast this call, so it saves the checkpoint itself. A tear-down ends it by removing the file.
        let walk = move || {
            let is_due = || matches!(read(&file), Some(VolumeCheckpoint::PendingV1));
            if is_due() {
                ownership.apply(&root, &is_due)?;
                save(&file, &checkpoint);
            }
            Ok(())
        };
        request.shared.threads.lengthy.run(request.pod.uid(), path, walk).await?;
    }
    let lock = request.lock(&file).await;
    lock.run(move || {
        if files::make_parent(&file).is_ok() {
            save(&file, &checkpoint);
        }
        Ok(volume)
    })
    .await
}

fn is_csi(request: Request<'_>, volume: &Volume) -> bool {
    match volume {
        Volume::Path { path, .. } | Volume::Block { device: path, .. } => request.shared.layout.is_csi(path),
        Volume::Image { .. } => false,
    }
}

/// A full disk is no reason to fail a volume that is set up. But it must not stay marked as pending.
fn save(file: &Path, checkpoint: &VolumeCheckpoint) {
    if let Err(error) = write(file, checkpoint) {
        tracing::warn!(%error, "a volume will need the API server to be recognised after a restart");
        let _ = fs::remove_file(file);
    }
}

fn read(file: &Path) -> Option<VolumeCheckpoint> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

fn write(file: &Path, checkpoint: &VolumeCheckpoint) -> Result<(), Failure> {
    let json = serde_json::to_vec(checkpoint).map_err(Failure::failed)?;
    keelet_host::fs::write_atomic_unsynced(file, &json, 0o600).map_err(Failure::failed)
}

fn file_of(request: Request<'_>) -> PathBuf {
    request.pod_dir().join(layout::CHECKPOINTS).join(request.name)
}
