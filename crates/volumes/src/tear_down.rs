//! Undoing a pod's volumes from what is on disk, whoever set them up.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, PodUid};

use crate::{
    Shared,
    files::{self, OrCannot},
    kinds::{local, nfs},
    layout,
};

/// What takes a program or a further lock to release, and how the rest went.
#[derive(Default)]
struct Remaining {
    nfs: Vec<PathBuf>,
    local: Vec<PathBuf>,
    failure: Option<Failure>,
}

/// One volume that fails does not keep the others mounted.
pub(crate) async fn volumes(shared: &Shared, pod: &PodUid) -> Result<(), Failure> {
    let directory = shared.layout.pod(pod);
    let lock = shared.locks.lock(&directory).await;
    let (layout, tools, uid) = (shared.layout.clone(), shared.tools.clone(), pod.clone());
    let work = move || {
        let mut remaining = release_simple(&directory)?;
        remaining.failure = remaining.failure.or(local::release_devices(&layout, &tools, &uid).err());
        Ok(remaining)
    };
    let Remaining { nfs, local, mut failure } = lock.run(work).await?;
    for point in local {
        failure = failure.or(local::release(shared, &lock, point).await.err());
    }
    let withdrawn = async {
        match &shared.csi {
            Some(csi) => csi.withdraw(pod).await,
            None => Ok(()),
        }
    };
    let exports = futures::future::join_all(nfs.into_iter().map(|point| nfs::release(shared, &lock, point)));
    let (exports, withdrawn) = futures::join!(exports, withdrawn);
    failure.map(Err).into_iter().chain(exports).chain([withdrawn]).collect()
}

/// Subpaths go first, or nothing does: each keeps its volume's filesystem in use.
fn release_simple(pod: &Path) -> Result<Remaining, Failure> {
    let sub_paths = pod.join(layout::SUB_PATHS);
    for volume in files::subdirectories(&sub_paths)? {
        for container in files::subdirectories(&volume)? {
            files::entries(&container)?.iter().try_for_each(|bind| discard(&bind.path()))?;
        }
    }
    discard(&sub_paths)?;
    files::remove_tree(&pod.join(layout::RECORDS))?;

    let mut remaining = Remaining::default();
    for plugin in files::subdirectories(&pod.join(layout::VOLUMES))? {
        for volume in files::subdirectories(&plugin)? {
            match name_of(&plugin) {
                layout::CSI => {}
                layout::LOCAL => remaining.local.push(volume),
                layout::NFS if files::is_mounted(&volume)? => remaining.nfs.push(volume),
                name => {
                    let released = if layout::DISPOSABLE.contains(&name) { discard(&volume) } else { detach(&volume) };
                    remaining.failure = remaining.failure.or(released.err());
                }
            }
        }
    }
    remaining.failure = remaining.failure.or(files::remove_tree(&pod.join(layout::READY_MARKS)).err());
    Ok(remaining)
}

/// Unmounts the path and deletes what is left there.
pub(crate) fn discard(path: &Path) -> Result<(), Failure> {
    unmount_then(path, keelet_host::fs::remove_tree)
}

pub(crate) fn unmount(point: &Path) -> Result<(), Failure> {
    unmount_then(point, |_| Ok(()))
}

/// Unmounts the path, and removes it only if it is an empty directory.
pub(crate) fn detach(point: &Path) -> Result<(), Failure> {
    unmount(point)?;
    files::unless(ErrorKind::DirectoryNotEmpty, remove_empty(point)).or_cannot("remove", point)
}

/// The mount table is read only when something turns out to be mounted further in.
fn unmount_then(path: &Path, next: fn(&Path) -> io::Result<()>) -> Result<(), Failure> {
    match mount::unmount(path).and_then(|()| next(path)) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => mount::unmount_tree(path).and_then(|()| next(path)),
        settled => settled,
    }
    .map_err(Failure::failed)
}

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
        for volume in files::subdirectories(&plugin)?.into_iter().filter(|_| !layout::DISPOSABLE.contains(&name)) {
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

fn remove_empty(directory: &Path) -> io::Result<()> {
    files::unless(ErrorKind::NotFound, fs::remove_dir(directory))
}

fn name_of(plugin: &Path) -> &str {
    plugin.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
