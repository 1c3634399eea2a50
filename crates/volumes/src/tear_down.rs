//! Undoing a pod's volumes from what is on disk, whoever set them up.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use futures::future::join_all;
use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, PodUid, meter::StorageOperation};

use crate::{
    Shared,
    files::{self, OrCannot},
    kinds::{local, nfs, scsi},
    layout::{self, Layout},
    locks::Lock,
    unmount::{self, remove_empty},
};

/// What a pod's directory holds.
struct Found {
    has_sub_paths: bool,
    has_local_devices: bool,
    /// Each is `volumes/<plugin>/<name>`.
    volumes: Vec<PathBuf>,
    /// The links to its iSCSI and Fibre Channel LUNs.
    luns: Vec<PathBuf>,
}

/// One volume that fails does not keep the others mounted.
pub(crate) async fn volumes(shared: &Shared, pod: &PodUid) -> Result<(), Failure> {
    let directory = shared.layout.pod(pod);
    let lock = shared.lock(pod, &directory).await;
    let (owned, layout, uid) = (directory.clone(), shared.layout.clone(), pod.clone());
    let found = lock.run(move || {
        // This also ends any walk for `fsGroup`, which would keep its volume in use.
        files::remove_tree(&owned.join(layout::CHECKPOINTS))?;
        find(&layout, &uid)
    });
    let found = found.await?;
    // Subpaths go first, or nothing does: each keeps its volume's filesystem in use.
    if found.has_sub_paths {
        unmount::discard(shared, &lock, &directory.join(layout::SUB_PATHS)).await?;
    }
    let own = async {
        let mut outcomes = join_all(found.volumes.iter().map(|volume| release(shared, &lock, volume))).await;
        if outcomes.iter().all(Result::is_ok) && !(found.luns.is_empty() && shared.luns.is_empty()) {
            outcomes.push(Box::pin(scsi::release(shared, &lock, &found.luns)).await);
        }
        if found.has_local_devices {
            outcomes.push(local::release_devices(shared, pod).await);
        }
        outcomes.push(unmount::discard(shared, &lock, &directory.join(layout::READY_MARKS)).await);
        outcomes.into_iter().collect::<Result<(), _>>()
    };
    let csi = async {
        match &shared.csi {
            Some(csi) => csi.unpublish(pod).await,
            None => Ok(()),
        }
    };
    let (own, csi) = futures::join!(own, csi);
    own.and(csi)
}

fn find(layout: &Layout, uid: &PodUid) -> Result<Found, Failure> {
    let (pod, mut volumes) = (layout.pod(uid), Vec::new());
    for plugin in files::subdirectories(&pod.join(layout::VOLUMES))? {
        volumes.extend(files::subdirectories(&plugin)?);
    }
    let device_plugins = files::subdirectories(&pod.join(layout::DEVICES))?;
    Ok(Found {
        has_sub_paths: pod.join(layout::SUB_PATHS).exists(),
        has_local_devices: device_plugins.iter().any(|plugin| name_of(plugin) == layout::LOCAL),
        luns: scsi::trace(layout, uid, &volumes, &device_plugins)?,
        volumes,
    })
}

async fn release(shared: &Shared, lock: &Lock, volume: &Path) -> Result<(), Failure> {
    let (plugin, began) = (volume.parent().map(name_of).unwrap_or_default(), Instant::now());
    let outcome = match plugin {
        layout::CSI => return Ok(()),
        layout::LOCAL => Box::pin(local::release(shared, lock, volume)).await,
        layout::NFS => Box::pin(nfs::release(shared, lock, volume)).await,
        plugin if layout::GENERATED.contains(&plugin) => {
            // Nearly every pod has one of these in memory, and this way needs no mount table.
            let path = volume.to_owned();
            let plain = lock.run(move || mount::unmount(&path).map_err(Failure::failed).and(files::remove_tree(&path)));
            if plain.await.is_ok() { Ok(()) } else { unmount::discard(shared, lock, volume).await }
        }
        layout::EMPTY_DIR => unmount::discard(shared, lock, volume).await,
        _ => unmount::detach(shared, lock, volume).await,
    };
    shared.measure(plugin, StorageOperation::Unmount, began, outcome.is_err());
    outcome
}

/// Removes the pod's directory, unless a mount or a persistent volume's files are in it.
pub(crate) fn pod_dir(pod: &Path) -> Result<(), Failure> {
    let plugins = files::subdirectories(&pod.join(layout::VOLUMES))?;
    // The mount table grows with the node, and removing a tree never enters a mount. So it is read only when a volume
    // is left, which may be on a dead server.
    let places = [layout::SUB_PATHS, layout::DEVICES].map(|name| pod.join(name));
    if plugins.iter().chain(&places).any(|place| !files::entries(place).is_ok_and(|left| left.is_empty())) {
        refuse_if_mounted(pod)?;
    }
    for plugin in plugins {
        let name = name_of(&plugin);
        if layout::is_disposable(name) {
            continue;
        }
        for volume in files::subdirectories(&plugin)? {
            // Files here were meant for a persistent volume, and may be the only copy.
            let point = if name == layout::CSI { volume.join("mount") } else { volume };
            remove_empty(&point).or_cannot("remove", &point)?;
        }
    }
    files::remove_tree(pod)
}

fn refuse_if_mounted(pod: &Path) -> Result<(), Failure> {
    let Some(resolved) = mount::resolve_parent(pod).map_err(Failure::failed)? else { return Ok(()) };
    match MountTable::read().map_err(Failure::failed)?.beneath(&resolved).first() {
        Some(mount) => Err(Failure::failed(format_args!("{} is still mounted", files::shown(&mount.point)))),
        None => Ok(()),
    }
}

fn name_of(plugin: &Path) -> &str {
    plugin.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
