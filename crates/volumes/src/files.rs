//! Small blocking file operations whose failures name their path.

use std::{
    fs::{self, DirEntry, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

pub(crate) use keelet_host::fs::OrCannot;
use keelet_host::mount;
use keelet_model::{Failure, text::printable};

pub(crate) fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

/// Counts one kind of error as success.
pub(crate) fn unless(harmless: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

/// The agent's own directories, closed to other users.
pub(crate) fn make_dirs(path: &Path) -> Result<(), Failure> {
    make_dirs_with(path, 0o750)
}

pub(crate) fn make_dirs_with(path: &Path, mode: u32) -> Result<(), Failure> {
    keelet_host::fs::make_dirs(path, mode).map_err(Failure::failed)
}

pub(crate) fn make_parent(path: &Path) -> Result<(), Failure> {
    path.parent().map_or(Ok(()), make_dirs)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), Failure> {
    fs::set_permissions(path, Permissions::from_mode(mode)).or_cannot("set the mode of", path)
}

pub(crate) fn remove_file(path: &Path) -> Result<(), Failure> {
    unless(ErrorKind::NotFound, fs::remove_file(path)).or_cannot("remove", path)
}

pub(crate) fn remove_tree(path: &Path) -> Result<(), Failure> {
    keelet_host::fs::remove_tree(path).map_err(Failure::failed)
}

pub(crate) fn is_mounted(path: &Path) -> Result<bool, Failure> {
    mount::is_mount_root(path).map_err(Failure::failed)
}

/// Makes the directory, and says whether something is mounted on it already.
pub(crate) fn prepare_mount_point(path: &Path) -> Result<bool, Failure> {
    if is_mounted(path)? { Ok(true) } else { make_dirs(path).map(|()| false) }
}

pub(crate) fn is_block_device(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_block_device())
}

/// A directory that is absent has no entries.
pub(crate) fn entries(directory: &Path) -> Result<Vec<DirEntry>, Failure> {
    keelet_host::fs::entries(directory).map_err(Failure::failed)
}

/// Links to directories are left out, and nothing that is mounted on an entry is touched.
pub(crate) fn subdirectories(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let is_dir = |entry: &&DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    Ok(entries(directory)?.iter().filter(is_dir).map(DirEntry::path).collect())
}

/// A path to just the file that is open, however names have changed since.
pub(crate) fn path_of(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
