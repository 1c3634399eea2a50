//! `--lock-file`: one agent at a time.

use std::{
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use futures::StreamExt;
use inotify::{Inotify, WatchMask};

use crate::fs::failed;

/// The lock is held until this is dropped.
#[derive(Debug)]
pub struct LockFile {
    path: PathBuf,
    file: File,
    openings: Inotify,
}

impl LockFile {
    /// Blocks for as long as another process has the lock.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        let acquire = || {
            let file = File::options().create(true).append(true).mode(0o600).open(path)?;
            file.lock()?;
            let openings = Inotify::init()?;
            openings.watches().add(path, WatchMask::OPEN | WatchMask::DELETE_SELF)?;
            Ok(Self { path: path.to_owned(), file, openings })
        };
        acquire().map_err(|error| failed("lock", path, error))
    }

    /// For `--exit-on-lock-contention`: holds the lock, and returns once another process has opened the file. The lock
    /// is then still held, by the file that is returned.
    pub async fn contended(self) -> io::Result<File> {
        let fail = |error| failed("watch", &self.path, error);
        let mut events = self.openings.into_event_stream([0; 256]).map_err(fail)?;
        events.next().await.transpose().map_err(fail)?;
        Ok(self.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_rival_is_noticed_and_gets_the_lock_afterwards() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let lock = LockFile::acquire(&path).unwrap();
        let rival = File::open(&path).unwrap();
        let held = lock.contended().await.unwrap();
        assert!(rival.try_lock().is_err());
        drop(held);
        rival.lock().unwrap();
    }
}
