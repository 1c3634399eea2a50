//! File operations whose errors name the path, and checkpoints.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use async_trait::async_trait;
use keelet_host::{blocking_io, fs::cannot};
use keelet_model::Failure;
use parking_lot::Mutex;

/// Turns the absence of a path into `None`, also where a plugin has put a file in place of a directory.
pub(crate) fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn make_dir(path: &Path) -> io::Result<()> {
    keelet_host::fs::make_dirs(path, 0o750)
}

pub(crate) fn remove_file(path: &Path) -> io::Result<()> {
    present(fs::remove_file(path)).map(drop).map_err(cannot("remove", path))
}

/// Fails if the directory holds anything, or is a mount point.
pub(crate) fn remove_empty_dir(path: &Path) -> io::Result<()> {
    present(fs::remove_dir(path)).map(drop).map_err(cannot("remove", path))
}

/// The names in a directory that may be absent. No entry is touched, so a dead mount among them does no harm.
pub(crate) fn names(directory: &Path) -> io::Result<Vec<String>> {
    let list = || -> io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    present(list()).map(Option::unwrap_or_default).map_err(cannot("list", directory))
}

/// Where state outlives the process.
#[async_trait]
pub(crate) trait CheckpointStore: Send + Sync {
    async fn save(&self, content: Vec<u8>) -> Result<(), Failure>;
}

/// A file that ends up with what was saved last, even if an earlier save was dropped and is still under way.
pub(crate) struct Checkpoint {
    path: PathBuf,
    issued: AtomicU64,
    written: Arc<Mutex<u64>>,
}

impl Checkpoint {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, issued: AtomicU64::new(0), written: Arc::default() }
    }

    /// A file that cannot be used is set aside with a warning, and counts as absent.
    pub(crate) async fn load<T: Default>(&self, parse: fn(&[u8]) -> Result<T, Failure>) -> T {
        let path = self.path.clone();
        let cause = match blocking_io(move || present(fs::read(path))).await {
            Ok(None) => return T::default(),
            Ok(Some(content)) => match parse(&content) {
                Ok(state) => return state,
                Err(cause) => cause,
            },
            Err(failure) => failure,
        };
        let path = self.path.clone();
        let aside = keelet_host::blocking(move || {
            keelet_host::fs::set_aside(&path, &cause);
            Ok(())
        });
        drop(aside.await);
        T::default()
    }
}

#[async_trait]
impl CheckpointStore for Checkpoint {
    async fn save(&self, content: Vec<u8>) -> Result<(), Failure> {
        let sequence = self.issued.fetch_add(1, Ordering::Relaxed) + 1;
        let (path, written) = (self.path.clone(), self.written.clone());
        blocking_io(move || {
            let mut written = written.lock();
            if *written < sequence {
                keelet_host::fs::write_atomic(&path, &content, 0o600)?;
                *written = sequence;
            }
            Ok(())
        })
        .await
    }
}
