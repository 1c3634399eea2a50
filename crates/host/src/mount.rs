//! Mounts. Every call blocks, and every error names its path.

mod loop_devices;
mod table;
mod tree;

use std::{
    ffi::CString,
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags},
    io::Errno,
    mount::{MountFlags, MountPropagationFlags, UnmountFlags},
    thread::UnshareFlags,
};

pub use self::{
    loop_devices::detach_loop_devices,
    table::{Mount, MountTable},
    tree::MountTree,
};
use crate::fs::{cannot, failed};

/// Whether something is mounted at the path, by the mount table: what is mounted is not touched, so this is safe with a
/// dead server. Links are followed up to the last component. A path that is absent is no mount point.
pub fn is_mount_point(path: &Path) -> io::Result<bool> {
    let Some(path) = resolve_parent(path)? else { return Ok(false) };
    Ok(MountTable::read()?.at(&path).is_some())
}

/// The path as the mount table would spell it, found without touching its last component. `None` if its directory is
/// absent.
pub fn resolve_parent(path: &Path) -> io::Result<Option<PathBuf>> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Some(path.to_owned())) };
    match parent.canonicalize() {
        Ok(parent) => Ok(Some(parent.join(name))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed("resolve", parent, error)),
    }
}

/// As [`is_mount_point`], in one system call from Linux 5.8 on. It asks the mounted filesystem, for cached facts only.
pub fn is_mount_root(path: &Path) -> io::Result<bool> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    match rustix::fs::statx(CWD, path, flags, StatxFlags::empty()) {
        Ok(found) if found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        }
        // A filesystem whose root is gone on the server says "absent" too, so ask the directory above.
        Err(Errno::NOENT) if !is_listed(path) => Ok(false),
        _ => is_mount_point(path),
    }
}

/// Shows `source` at `target`, which must exist and be of the same kind. Mounts beneath `source` are left out.
pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    rustix::mount::mount_bind(source, target).map_err(cannot("bind a mount to", target))
}

/// Makes one mount read-only, and leaves its filesystem and its other restrictions as they are.
pub fn make_read_only(point: &Path) -> io::Result<()> {
    let flags = restrictions(point)? | MountFlags::BIND | MountFlags::RDONLY;
    rustix::mount::mount_remount(point, flags, "").map_err(cannot("make read-only the mount at", point))
}

/// Mounts memory that is kept out of swap where the kernel can do that (from Linux 6.4, outside user namespaces).
pub fn tmpfs(target: &Path, bytes: Option<u64>) -> io::Result<()> {
    static REFUSES_NOSWAP: AtomicBool = AtomicBool::new(false);
    let size = bytes.map(|bytes| format!("size={bytes},")).unwrap_or_default();
    if !REFUSES_NOSWAP.load(Ordering::Relaxed) {
        match mount("tmpfs", "tmpfs", target, &format!("{size}noswap")) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            settled => return settled,
        }
    }
    mount("tmpfs", "tmpfs", target, size.trim_end_matches(','))?;
    REFUSES_NOSWAP.store(true, Ordering::Relaxed);
    Ok(())
}

/// The kernel refuses a size below what is in use.
pub fn resize_tmpfs(point: &Path, bytes: u64) -> io::Result<()> {
    rustix::mount::mount_remount(point, restrictions(point)?, format!("size={bytes}")).map_err(cannot("resize", point))
}

/// Mounts huge pages of one size.
pub fn hugetlbfs(target: &Path, page_bytes: u64) -> io::Result<()> {
    mount("nodev", "hugetlbfs", target, &format!("pagesize={page_bytes}"))
}

/// Removes every mount stacked at the path. One that is absent or not mounted is fine; a link is not followed.
///
/// This is for places where only the agent mounts. [`MountTree`] is for the others.
pub fn unmount(point: &Path) -> io::Result<()> {
    loop {
        match rustix::mount::unmount(point, UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            // Without the right to unmount, the kernel does not say whether there is anything to.
            Err(Errno::PERM) if !is_mount_root(point)? => return Ok(()),
            Err(error) => return Err(cannot("unmount", point)(error)),
        }
    }
}

/// Sees to it that mounts made beneath the directory propagate, binding it onto itself if need be.
pub fn ensure_shared(directory: &Path) -> io::Result<()> {
    let directory = &directory.canonicalize().map_err(|error| failed("resolve", directory, error))?;
    let table = MountTable::read()?;
    if table.containing(directory).is_some_and(|mount| mount.shared) {
        return Ok(());
    }
    if table.at(directory).is_none() {
        // Recursive, or the volumes of running pods would be hidden.
        rustix::mount::mount_bind_recursive(directory, directory).map_err(cannot("bind a mount to", directory))?;
    }
    rustix::mount::mount_change(directory, MountPropagationFlags::SHARED | MountPropagationFlags::REC)
        .map_err(cannot("share the mount at", directory))
}

/// Gives this thread, and the threads and processes that it starts, mounts of their own. For tests that mount.
pub fn isolate_thread() -> io::Result<()> {
    unshare_mounts(MountPropagationFlags::PRIVATE)
}

/// Gives this thread a copy of the mounts, and a working directory of its own. `propagation` is set on every mount.
#[allow(unsafe_code)]
fn unshare_mounts(propagation: MountPropagationFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold, and that stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(rustix::mount::mount_change("/", propagation | MountPropagationFlags::REC)?)
}

fn is_listed(path: &Path) -> bool {
    let entries = path.parent().and_then(|parent| parent.read_dir().ok());
    entries.is_some_and(|entries| entries.flatten().any(|entry| Some(&*entry.file_name()) == path.file_name()))
}

fn mount(source: &str, filesystem: &str, target: &Path, options: &str) -> io::Result<()> {
    rustix::mount::mount(source, target, filesystem, MountFlags::empty(), CString::new(options)?.as_c_str())
        .map_err(cannot(&format!("mount {filesystem} at"), target))
}

/// The flags that a remount would drop unless they are given again.
fn restrictions(point: &Path) -> io::Result<MountFlags> {
    let found = rustix::fs::statvfs(point).map_err(cannot("inspect", point))?.f_flag;
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::NOSUID, found.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, found.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, found.contains(StatVfsMountFlags::NOEXEC));
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_bind_within_one_filesystem_is_seen_and_undone() {
        isolate_thread().expect("this test mounts, and needs root");
        let dir = tempfile::tempdir().unwrap();
        let [source, target] = ["source", "tar get"].map(|name| dir.path().join(name));
        let seen = || (is_mount_point(&target).unwrap(), is_mount_root(&target).unwrap());
        assert_eq!(seen(), (false, false));
        fs::create_dir(&source).unwrap();
        fs::create_dir(&target).unwrap();
        bind(&source, &target).unwrap();
        bind(&source, &target).unwrap();
        make_read_only(&target).unwrap();
        assert_eq!(seen(), (true, true));
        assert!(fs::write(target.join("x"), "").is_err() && fs::write(source.join("x"), "").is_ok());
        unmount(&target).unwrap();
        unmount(&target).unwrap();
        assert_eq!(seen(), (false, false));
    }

    #[test]
    fn sharing_a_dir_keeps_its_mounts_in_sight() {
        isolate_thread().expect("this test mounts, and needs root");
        let dir = tempfile::tempdir().unwrap();
        let inner = dir.path().canonicalize().unwrap().join("inner");
        fs::create_dir(&inner).unwrap();
        tmpfs(&inner, Some(1 << 20)).unwrap();
        resize_tmpfs(&inner, 2 << 20).unwrap();
        ensure_shared(dir.path()).unwrap();
        assert!(MountTable::read().unwrap().containing(inner.parent().unwrap()).unwrap().shared);
        assert_eq!(crate::fs::filesystem(&inner).unwrap().bytes.capacity, 2 << 20);
        for point in [&inner, dir.path(), &inner] {
            unmount(point).unwrap();
        }
    }
}
