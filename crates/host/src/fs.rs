//! Files and directories. Every call blocks, and every error names its path.

mod walk;

use std::{
    collections::HashSet,
    ffi::CStr,
    fs::{DirBuilder, DirEntry, File, Permissions},
    io::{self, Write},
    os::{
        fd::BorrowedFd,
        unix::fs::{DirBuilderExt, PermissionsExt},
    },
    path::Path,
};

pub use keelet_model::usage::DiskUsage;
use keelet_model::usage::{Filesystem, Supply};
use keelet_model::{Failure, text::printable};
use rustix::{
    fs::{AtFlags, Mode, OFlags, Stat, StatxFlags, makedev},
    io::Errno,
};

use self::walk::{Child, Directory, Visitor};
use crate::mount::MountTable;

/// Replaces the file in one step, so that a reader or a crash finds the old content or the new. It is on the disk when
/// this returns. The directory must exist. `mode` is applied exactly, whatever the umask.
pub fn write_atomic(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    replace(path, bytes, mode, true).map_err(|error| failed("write", path, error))
}

/// As [`write_atomic`], for content that need not survive a power cut.
pub fn write_atomic_unsynced(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    replace(path, bytes, mode, false).map_err(|error| failed("write", path, error))
}

/// Moves a state file that cannot be used out of the way, where a person can still look at it, and says so.
pub fn set_aside(path: &Path, cause: &dyn std::fmt::Display) {
    let (aside, file) = (path.with_added_extension("damaged"), path.display());
    match std::fs::rename(path, &aside) {
        Ok(()) => tracing::warn!(%file, %cause, "setting a file that cannot be used aside as {}", aside.display()),
        Err(error) => tracing::warn!(%file, %cause, %error, "passing over a file that cannot be used or moved"),
    }
}

/// Makes the directory and those above it, unless they are there.
pub fn make_dirs(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).map_err(cannot("create", path))
}

/// A directory that is absent has no entries.
pub fn entries(directory: &Path) -> io::Result<Vec<DirEntry>> {
    let listing = if_present(std::fs::read_dir(directory).and_then(Iterator::collect));
    listing.map(Option::unwrap_or_default).map_err(cannot("list", directory))
}

/// Turns the absence of a path into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Removes a file, or a directory with all that is in it. A path that is absent is fine.
///
/// No symbolic link at or under `path` is followed. If something is mounted at or under it, this stops with
/// [`io::ErrorKind::ResourceBusy`] and what is mounted stays untouched.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let fail = |error: io::Error| failed("remove", path, error);
    let name = path.file_name().ok_or_else(|| fail(io::ErrorKind::InvalidInput.into()))?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let parent = match rustix::fs::open(dir_of(path), flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        opened => opened.map_err(io::Error::from).and_then(Directory::new).map_err(fail)?,
    };
    let flags = match parent.child(name).map_err(fail)? {
        Child::MountPoint => return Err(fail(mounted())),
        Child::Directory(top) => walk::walk(top, path, "remove", &mut Remover).map(|()| AtFlags::REMOVEDIR)?,
        Child::Other => AtFlags::empty(),
    };
    unless_gone(rustix::fs::unlinkat(parent.fd(), name, flags)).map_err(fail)
}

/// Adds up a tree as `du -x` does: blocks in use, a file with several links once, and nothing that is mounted inside.
/// Unlike `du -x` it counts btrfs subvolumes, which any user can make.
pub fn disk_usage(path: &Path) -> io::Result<DiskUsage> {
    let fail = |error: io::Error| failed("measure", path, error);
    let stat = rustix::fs::lstat(path).map_err(|error| fail(error.into()))?;
    let mut counter = Counter { device: stat.st_dev, usage: DiskUsage::default(), linked: HashSet::new() };
    match Directory::open(rustix::fs::CWD, path).map_err(fail)? {
        Some(top) => walk::walk(top, path, "measure", &mut counter)?,
        None => counter.add(stat.st_blocks),
    }
    Ok(counter.usage)
}

/// The size and free space of the filesystem that `path` is on.
pub fn filesystem(path: &Path) -> io::Result<Filesystem> {
    let fail = |error: Errno| failed("measure the filesystem of", path, error.into());
    let found = rustix::fs::statvfs(path).map_err(fail)?;
    let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
    Ok(Filesystem {
        device: device(path).map_err(cannot("find the device of", path))?,
        bytes: Supply { available: bytes(found.f_bavail), capacity: bytes(found.f_blocks) },
        used_bytes: bytes(found.f_blocks.saturating_sub(found.f_bfree)),
        inodes: (found.f_files > 0).then_some(Supply { available: found.f_ffree, capacity: found.f_files }),
    })
}

/// The same for all paths on one filesystem. On btrfs `st_dev` is not, since each subvolume has its own.
fn device(path: &Path) -> io::Result<u64> {
    const BTRFS_SUPER_MAGIC: u32 = 0x9123_683e;
    if rustix::fs::statfs(path)?.f_type as u32 == BTRFS_SUPER_MAGIC
        && let Some(mount) = MountTable::read()?.containing(&path.canonicalize()?)
    {
        return Ok(makedev(mount.device.0, mount.device.1));
    }
    Ok(rustix::fs::stat(path)?.st_dev)
}

/// For `map_err`. Keeps the error's kind, and says what could not be done to which path.
pub fn cannot<E: Into<io::Error>>(verb: &str, path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| failed(verb, path, error.into())
}

/// [`cannot`], as a [`Failure`].
pub trait OrCannot<T> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> OrCannot<T> for Result<T, E> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Failure> {
        self.map_err(cannot(verb, path)).map_err(Failure::failed)
    }
}

pub(crate) fn failed(verb: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", printable(&path.to_string_lossy())))
}

fn replace(path: &Path, bytes: &[u8], mode: u32, synced: bool) -> io::Result<()> {
    let directory = dir_of(path);
    let mut draft = tempfile::Builder::new().prefix(".keelet-").tempfile_in(directory)?;
    draft.write_all(bytes)?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    if synced {
        draft.as_file().sync_all()?;
    }
    draft.persist(path)?;
    if synced { File::open(directory)?.sync_all() } else { Ok(()) }
}

fn dir_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn mounted() -> io::Error {
    io::Error::new(io::ErrorKind::ResourceBusy, "something is mounted there")
}

fn unless_gone(result: rustix::io::Result<()>) -> io::Result<()> {
    match result {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

struct Remover;

impl Visitor for Remover {
    /// The kernel refuses to unlink a file that something is mounted on.
    fn file(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
        unless_gone(rustix::fs::unlinkat(parent, name, AtFlags::empty()))
    }

    fn mount(&mut self) -> io::Result<()> {
        Err(mounted())
    }

    fn left(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
        unless_gone(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR))
    }
}

struct Counter {
    /// That of the directory which is being read. Each btrfs subvolume has its own.
    device: u64,
    usage: DiskUsage,
    /// The device and inode of each file with several links that has been counted.
    linked: HashSet<(u64, u64)>,
}

impl Counter {
    fn add(&mut self, blocks: impl TryInto<u64>) {
        let bytes = blocks.try_into().unwrap_or_default().saturating_mul(512);
        self.usage.bytes = self.usage.bytes.saturating_add(bytes);
        self.usage.inodes += 1;
    }
}

impl Visitor for Counter {
    fn entered(&mut self, directory: &Stat) {
        self.device = directory.st_dev;
        self.add(directory.st_blocks);
    }

    fn file(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
        // A file can be a mount point too. With these flags its server, which may hang, is not asked.
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let file = match rustix::fs::statx(parent, name, flags, StatxFlags::BASIC_STATS) {
            Ok(file) => file,
            Err(error) => return unless_gone(Err(error)),
        };
        let is_mounted = makedev(file.stx_dev_major, file.stx_dev_minor) != self.device;
        if !is_mounted && (file.stx_nlink <= 1 || self.linked.insert((self.device, file.stx_ino))) {
            self.add(file.stx_blocks);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_write_replaces_the_file_and_leaves_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state");
        write_atomic(&path, b"old", 0o600).unwrap();
        write_atomic_unsynced(&path, b"new", 0o666).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o666);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);

        let error = write_atomic(&dir.path().join("absent/state"), b"", 0o600).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::NotFound);
        assert!(error.to_string().contains("absent/state"), "{error}");
    }

    #[test]
    fn removal_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let [kept, tree, link] = ["kept", "tree", "link"].map(|name| dir.path().join(name));
        fs::create_dir_all(tree.join("a/b")).unwrap();
        fs::create_dir(&kept).unwrap();
        fs::write(kept.join("data"), "precious").unwrap();
        symlink(&kept, tree.join("a/out")).unwrap();
        symlink(&kept, &link).unwrap();
        for path in [&tree, &link, &tree, &tree.join("a/b")] {
            remove_tree(path).unwrap();
        }
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(kept.join("data")).unwrap(), "precious");
    }

    #[test]
    fn depth_is_no_obstacle() {
        let dir = tempfile::tempdir().unwrap();
        let tree = dir.path().join("tree");
        fs::create_dir(&tree).unwrap();
        let mut directory = Directory::open(rustix::fs::CWD, &tree).unwrap().unwrap();
        for _ in 0..1500 {
            for name in ["deeper", "beside"] {
                rustix::fs::mkdirat(directory.fd(), name, Mode::RWXU).unwrap();
            }
            directory = Directory::open(directory.fd(), "deeper").unwrap().unwrap();
        }
        assert_eq!(disk_usage(&tree).unwrap().inodes, 3001);
        remove_tree(&tree).unwrap();
        assert!(!tree.exists());
    }

    #[test]
    fn usage_counts_blocks_and_each_inode_once() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("data"), vec![1; 1 << 20]).unwrap();
        fs::hard_link(dir.path().join("data"), dir.path().join("again")).unwrap();
        File::create(dir.path().join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let usage = disk_usage(dir.path()).unwrap();
        assert_eq!(usage.inodes, 3);
        assert!((1 << 20..2 << 20).contains(&usage.bytes), "{usage:?}");
        assert_eq!(disk_usage(&dir.path().join("absent")).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
