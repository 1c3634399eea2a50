//! Lists and reads manifest files. Both calls can hang on a dead mount.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use keelet_yaml::MAX_BYTES;

const MOST_FILES: usize = 1000;

/// The paths that may be manifests. It follows no link below `root`, so that one which hangs holds up only its reader.
pub(crate) fn list(root: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::metadata(root) {
        Ok(metadata) if metadata.is_dir() => {}
        Ok(_) => return Ok(vec![root.to_owned()]),
        Err(error) if error.kind() == io::ErrorKind::NotFound && !root.is_symlink() => return Ok(Vec::new()),
        Err(error) => return Err(error),
    }
    let mut paths = Vec::new();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        // `#name#` holds the unsaved edits of Emacs, and would sort first.
        let skipped = matches!(entry.file_name().as_bytes(), [b'.', ..] | [b'#', .., b'#']);
        if !skipped && !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            paths.push(entry.path());
        }
        if paths.len() > MOST_FILES {
            return Err(io::Error::other(format!("holds too many files: the limit is {MOST_FILES}")));
        }
    }
    Ok(paths)
}

/// Fails with `IsADirectory` for a link to a directory.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a device can have effects, and opening a FIFO waits for a writer.
    let metadata = fs::metadata(path)?;
    if metadata.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    if !metadata.is_file() {
        return Err(io::Error::other("is not a regular file"));
    }
    if metadata.len() > MAX_BYTES as u64 {
        return Err(io::Error::other(format!("is too large: the limit is {} MiB", MAX_BYTES >> 20)));
    }
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
