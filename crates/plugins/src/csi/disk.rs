//! What keelet itself puts on disk for a volume. Nothing here removes a tree: a directory that holds data stays.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use async_trait::async_trait;
use keelet_host::{
    Bulkhead,
    fs::cannot,
    mount::{self, MountTable},
};
use keelet_model::Failure;

use super::layout::{Layout, PodVolume, RECORD, Staging, VolumeData, text};
use crate::files::{self, make_dir, remove_empty_dir, remove_file};

/// Each can be repeated.
#[derive(Debug)]
pub(crate) enum Change {
    RecordStaging(Staging, VolumeData),
    RecordPodVolume(PodVolume, VolumeData),
    /// Marks a published block device as used by its pod.
    Map(PodVolume),
    Unmap(PodVolume),
    ErasePodVolume(PodVolume),
    EraseStaging(Staging),
}

#[async_trait]
pub(crate) trait Disk: Send + Sync {
    async fn apply(&self, layout: &Layout, change: Change) -> Result<(), Failure>;
}

impl Change {
    /// The place that it changes.
    fn path(&self, layout: &Layout) -> PathBuf {
        match self {
            Self::RecordStaging(staging, _) | Self::EraseStaging(staging) => staging.path.clone(),
            Self::RecordPodVolume(pod_volume, _)
            | Self::Map(pod_volume)
            | Self::Unmap(pod_volume)
            | Self::ErasePodVolume(pod_volume) => layout.pod_volume(pod_volume),
        }
    }
}

/// Mapping and unmapping touch a device, which may be dead. Each place gets one thread.
pub(crate) struct HostDisk(Bulkhead);

impl Default for HostDisk {
    fn default() -> Self {
        Self(Bulkhead::new(1, Duration::from_secs(120)))
    }
}

#[async_trait]
impl Disk for HostDisk {
    async fn apply(&self, layout: &Layout, change: Change) -> Result<(), Failure> {
        let (place, layout) = (text(&change.path(layout)), layout.clone());
        let work = move || match change {
            Change::RecordStaging(staging, record) => {
                write(&layout.staging_record(&staging), &record)?;
                // Unlike creating it, this does not wait for a mount that is there already.
                if is_listed(&staging.path)? { Ok(()) } else { make_dir(&staging.path) }
            }
            Change::RecordPodVolume(pod_volume, _) if pod_volume.block => link(&layout, &pod_volume),
            Change::RecordPodVolume(pod_volume, record) => write(&layout.pod_volume(&pod_volume).join(RECORD), &record),
            Change::Map(pod_volume) => map(&layout, &pod_volume),
            Change::Unmap(pod_volume) => unmap(&layout, &pod_volume),
            Change::ErasePodVolume(pod_volume) => erase_pod_volume(&layout, &pod_volume),
            Change::EraseStaging(staging) => erase_staging(&layout, &staging),
        };
        self.0.run(&place, &place, work).await?.map_err(Failure::failed)
    }
}

/// What is at the place where a driver publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TargetState {
    Missing,
    /// An empty directory or file on which nothing is mounted, as after a reboot.
    Vacant,
    Occupied,
}

pub(super) fn inspect(target: &Path) -> io::Result<TargetState> {
    if !is_listed(target)? {
        return Ok(TargetState::Missing);
    }
    let vacant = !mount::is_mount_point(target)? && {
        let facts = fs::symlink_metadata(target).map_err(cannot("inspect", target))?;
        if facts.is_dir() { files::names(target)?.is_empty() } else { facts.is_file() && facts.len() == 0 }
    };
    Ok(if vacant { TargetState::Vacant } else { TargetState::Occupied })
}

/// Unstaging leads to a detach, which would pull the disk from under any other mount of the staged filesystem.
pub(super) fn refuse_if_mounted_elsewhere(layout: &Layout, staging: &Path) -> io::Result<()> {
    let Some(resolved) = mount::resolve_parent(staging)? else { return Ok(()) };
    let table = MountTable::read()?;
    // Staging directories do not count. This one shows at a second path if the root directory is a bind mount, and
    // two volumes of one NFS export would wait for each other.
    let within_root = staging.strip_prefix(layout.0.path()).unwrap_or(staging);
    let is_staging = |point: &Path| point.ends_with(within_root) || point.ends_with("globalmount");
    match table.twins(&resolved).into_iter().find(|twin| !is_staging(&twin.point)) {
        Some(twin) => Err(io::Error::other(format!(
            "the device mount path {staging:?} is still mounted by other references [{:?}]",
            twin.point
        ))),
        None => Ok(()),
    }
}

fn is_listed(path: &Path) -> io::Result<bool> {
    let siblings = path.parent().map(files::names).transpose()?.unwrap_or_default();
    Ok(siblings.iter().any(|name| path.ends_with(name)))
}

fn write(path: &Path, record: &VolumeData) -> io::Result<()> {
    path.parent().map_or(Ok(()), make_dir)?;
    keelet_host::fs::write_atomic(path, &serde_json::to_vec(record)?, 0o644)
}

/// The link comes before the device, and so serves as the record of the call.
fn link(layout: &Layout, pod_volume: &PodVolume) -> io::Result<()> {
    make_dir(&layout.block_targets(&pod_volume.name))?;
    make_dir(&layout.pod_volumes(&pod_volume.pod, true))?;
    let link = layout.pod_volume(pod_volume);
    if link.is_symlink() { Ok(()) } else { symlink(layout.target(pod_volume), &link).map_err(cannot("create", &link)) }
}

fn map(layout: &Layout, pod_volume: &PodVolume) -> io::Result<()> {
    let users = layout.block_users(&pod_volume.name);
    let point = users.join(pod_volume.pod.as_str());
    if mount::is_mount_point(&point)? {
        return Ok(());
    }
    make_dir(&users)?;
    fs::File::options().append(true).create(true).open(&point).map_err(cannot("create", &point))?;
    mount::bind(&layout.target(pod_volume), &point)
}

/// The kubelet holds a mapped device open through a loop device, which must go first.
fn unmap(layout: &Layout, pod_volume: &PodVolume) -> io::Result<()> {
    let point = layout.block_users(&pod_volume.name).join(pod_volume.pod.as_str());
    if !is_listed(&point)? {
        return Ok(());
    }
    // Seen from another mount namespace, the backing file's path can differ in its beginning.
    let own = point.strip_prefix(layout.plugin()).unwrap_or(&point);
    mount::detach_loop_devices(|| Command::new("losetup"), |backing| backing.ends_with(own))?;
    mount::unmount(&point)?;
    remove_file(&point)
}

fn erase_pod_volume(layout: &Layout, pod_volume: &PodVolume) -> io::Result<()> {
    let (place, target) = (layout.pod_volume(pod_volume), layout.target(pod_volume));
    if pod_volume.block {
        remove_file(&target)?;
        return remove_file(&place);
    }
    // This fails on a mount without asking its filesystem, which may hang.
    remove_empty_dir(&target)?;
    // Some drivers publish a link, and leave it.
    if target.is_symlink() {
        remove_file(&target)?;
    }
    remove_file(&place.join(RECORD))?;
    // What else a driver kept here goes with the pod's directory.
    let _ = remove_empty_dir(&place);
    Ok(())
}

fn erase_staging(layout: &Layout, staging: &Staging) -> io::Result<()> {
    let record = layout.staging_record(staging);
    match remove_empty_dir(&staging.path) {
        // Nothing is mounted, so the volume can be detached.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
            tracing::warn!("{error}; its content is kept")
        }
        other => other?,
    }
    remove_file(&record)?;
    let name = &staging.name;
    let mut directories = Vec::from_iter(record.parent().map(Path::to_owned));
    if staging.block {
        directories.extend([layout.block_targets(name), layout.block_users(name), layout.devices().join(name)]);
    }
    for directory in &directories {
        // One that is not empty holds something of the driver's, which stays.
        let _ = remove_empty_dir(directory);
    }
    Ok(())
}
