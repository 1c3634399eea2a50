//! One open file of a log.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) struct Segment {
    /// `None` once it has been given up.
    file: Mutex<Option<Arc<File>>>,
    pub(crate) inode: u64,
    pub(crate) opened_at: Instant,
    pub(crate) closed_by_writer: AtomicBool,
    found_deleted_at: OnceLock<Instant>,
}

impl Segment {
    /// Blocks.
    pub(crate) fn new(file: File) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            inode: file.metadata()?.ino(),
            file: Mutex::new(Some(Arc::new(file))),
            opened_at: Instant::now(),
            closed_by_writer: AtomicBool::new(false),
            found_deleted_at: OnceLock::new(),
        }))
    }

    /// `None` once it has been given up, which its reader takes for its end.
    pub(crate) fn file(&self) -> Option<Arc<File>> {
        self.file.lock().clone()
    }

    /// Gives the file up if it was first found deleted at least `grace` ago, and says whether it did. Blocks.
    pub(crate) fn close_if_deleted(&self, grace: Duration) -> bool {
        let Some(file) = self.file() else { return false };
        let is_deleted = file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        let is_due = is_deleted && self.found_deleted_at.get_or_init(Instant::now).elapsed() >= grace;
        if is_due {
            *self.file.lock() = None;
        }
        is_due
    }
}
