//! Unmounting what a pod has left, without waiting for a dead server and without touching the node's own mounts.
//!
//! The kernel repeats an unmount in every peer of the mount's parent. A bind is a peer of the mount that it was made
//! from. So if a disk is mounted on or in the source of a bind, it shows in the bind too, and unmounting it there
//! takes it from the node.

use std::{
    io,
    path::{Path, PathBuf},
    thread,
};

use rustix::{
    io::Errno,
    mount::{MountPropagationFlags, UnmountFlags},
};

use super::{Mount, MountTable, resolve_parent, unshare_mounts};
use crate::fs::cannot;

/// A mount, with all that is mounted on it or in it.
#[derive(Debug)]
pub struct MountTree {
    /// Where the outermost mount is, with no links in the path.
    pub point: PathBuf,
    shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    /// One mount of a block device.
    Disk,
    /// One mount of memory, or of something that has a server.
    Diskless,
    Several,
}

impl MountTree {
    /// The trees at or beneath the path, by the mount table. Links are followed up to the last component.
    pub fn all_beneath(path: &Path) -> io::Result<Vec<Self>> {
        let Some(path) = resolve_parent(path)? else { return Ok(Vec::new()) };
        let mut trees: Vec<Self> = Vec::new();
        for mount in MountTable::read()?.beneath(&path).into_iter().rev() {
            match trees.iter_mut().find(|tree| mount.point.starts_with(&tree.point)) {
                Some(tree) => tree.shape = Shape::Several,
                None => trees.push(Self { point: mount.point.clone(), shape: shape_of(mount) }),
            }
        }
        Ok(trees)
    }

    /// Takes the tree off the node. A tree of several mounts can only go with its mount point, which `remove` removes.
    ///
    /// A disk that is in use stays, since it may be detached next. The call can hang while a filesystem writes its last
    /// data to a dead server, but by then the tree has left the mount table.
    pub fn unmount(&self, remove: fn(&Path) -> io::Result<()>) -> io::Result<()> {
        let point = &self.point;
        if self.shape == Shape::Several {
            return thread::scope(|scope| {
                let thread = thread::Builder::new().spawn_scoped(scope, || remove_mount_point(point, remove))?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .map_err(cannot("unmount", point));
        }
        match rustix::mount::unmount(point, UnmountFlags::NOFOLLOW) {
            // Each call that hangs on a filesystem keeps it in use.
            Err(Errno::BUSY) if self.shape == Shape::Diskless => detach(point),
            Err(Errno::INVAL | Errno::NOENT) => Ok(()),
            settled => settled,
        }
        .map_err(cannot("unmount", point))
    }
}

fn shape_of(mount: &Mount) -> Shape {
    let is_disk = mount.source.starts_with("/dev") && !mount.filesystem.starts_with("fuse");
    if is_disk { Shape::Disk } else { Shape::Diskless }
}

/// Removing a mount point takes its mounts away in every namespace, and is not repeated in any peer. The kernel allows
/// it from a namespace where nothing is mounted there, so this moves its thread into one, for good.
fn remove_mount_point(point: &Path, remove: fn(&Path) -> io::Result<()>) -> io::Result<()> {
    let (Some(parent), Some(name)) = (point.parent(), point.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    unshare_mounts(MountPropagationFlags::DOWNSTREAM)?;
    // The working directory is now this thread's own. It keeps the parent within reach as the mounts above it go.
    std::env::set_current_dir(parent)?;
    // Through a bind mount of the root directory, the same mount point has other paths, some of them covered.
    for alias in MountTable::read()?.iter().filter(|mount| mount.point.file_name() == Some(name)) {
        let ancestors: Vec<_> = alias.point.ancestors().collect();
        for ancestor in ancestors.into_iter().rev().skip(1) {
            while detach(ancestor).is_ok() {}
        }
    }
    remove(Path::new(name))
}

fn detach(point: &Path) -> rustix::io::Result<()> {
    rustix::mount::unmount(point, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::mount::{bind, ensure_shared, is_mount_point, isolate_thread, tmpfs};

    fn unmount_all(path: &Path) {
        for tree in MountTree::all_beneath(path).unwrap() {
            tree.unmount(|point| fs::remove_dir(point)).unwrap();
        }
        assert!(MountTree::all_beneath(path).unwrap().is_empty());
    }

    #[test]
    fn a_disk_on_or_in_the_source_of_a_bind_outlives_the_bind() {
        isolate_thread().expect("this test mounts, and needs root");
        for place in ["source", "source/inner"] {
            let dir = tempfile::tempdir().unwrap();
            let [source, disk, pods, alias] = ["source", place, "pods", "alias"].map(|name| dir.path().join(name));
            for directory in [&disk, &pods.join("target"), &alias] {
                fs::create_dir_all(directory).unwrap();
            }
            ensure_shared(dir.path()).unwrap();
            bind(&pods, &alias).unwrap();
            bind(&source, &pods.join("target")).unwrap();
            tmpfs(&disk, None).unwrap();
            unmount_all(&pods);
            assert!(is_mount_point(&disk).unwrap() && !is_mount_point(&alias.join("target")).unwrap(), "{place}");
            detach(dir.path()).unwrap();
        }
    }

    #[test]
    fn memory_that_is_in_use_is_unmounted() {
        isolate_thread().expect("this test mounts, and needs root");
        let dir = tempfile::tempdir().unwrap();
        tmpfs(dir.path(), None).unwrap();
        let _open = fs::File::create(dir.path().join("file")).unwrap();
        unmount_all(dir.path());
    }
}
