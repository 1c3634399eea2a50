//! Clearing a place in the pod's directory of whatever is mounted there, alive, dead or hung.

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
};

use futures::future::join_all;
use keelet_host::mount::{self, MountTree};
use keelet_model::{Failure, FailureKind};

use crate::{
    Shared,
    files::{self, OrCannot},
    locks::Lock,
};

/// Unmounts all that is at or beneath the path, and deletes what is left there.
pub(crate) async fn discard(shared: &Shared, lock: &Lock, path: &Path) -> Result<(), Failure> {
    let owned = path.to_owned();
    // Removal stops at a mount, so the mount table is read only if there is one.
    let has_mounts = lock.run(move || match keelet_host::fs::remove_tree(&owned) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(true),
        settled => settled.map(|()| false).map_err(Failure::failed),
    });
    if has_mounts.await? {
        unmount_beneath(shared, lock, path, keelet_host::fs::remove_tree).await?;
        let path = path.to_owned();
        lock.run(move || files::remove_tree(&path)).await?;
    }
    Ok(())
}

/// Unmounts all that is at or beneath the path, and deletes no file.
pub(crate) async fn unmount(shared: &Shared, lock: &Lock, path: &Path) -> Result<(), Failure> {
    unmount_beneath(shared, lock, path, remove_empty).await
}

/// Unmounts the path, and removes it only if it is an empty directory.
pub(crate) async fn detach(shared: &Shared, lock: &Lock, point: &Path) -> Result<(), Failure> {
    unmount(shared, lock, point).await?;
    let point = point.to_owned();
    lock.run(move || remove_if_empty(&point)).await
}

/// A directory that holds files stays. One that is a mount point is an error.
pub(crate) fn remove_if_empty(directory: &Path) -> Result<(), Failure> {
    files::unless(ErrorKind::DirectoryNotEmpty, remove_empty(directory)).or_cannot("remove", directory)
}

pub(crate) fn remove_empty(directory: &Path) -> io::Result<()> {
    files::unless(ErrorKind::NotFound, fs::remove_dir(directory))
}

async fn unmount_beneath(
    shared: &Shared,
    lock: &Lock,
    path: &Path,
    remove: fn(&Path) -> io::Result<()>,
) -> Result<(), Failure> {
    let path = path.to_owned();
    let trees = lock.run(move || MountTree::all_beneath(&path).map_err(Failure::failed)).await?;
    let unmounts = trees.into_iter().map(|tree| async move {
        let point = tree.point.clone();
        let work = move || tree.unmount(remove).map_err(Failure::failed);
        match shared.threads.unmounts.run(lock.pod(), &point, work).await {
            // A filesystem that hangs over its last writes has left the pod's directory by then.
            Err(overdue) if overdue.kind == FailureKind::Unknown => {
                let is_mounted = lock.run(move || mount::is_mount_point(&point).map_err(Failure::failed)).await?;
                if is_mounted { Err(overdue) } else { Ok(()) }
            }
            settled => settled,
        }
    });
    join_all(unmounts).await.into_iter().collect()
}
