//! Keeps up with the files of a followed log, for a reader that may be behind.
//!
//! Each new file is opened at once, so rotation cannot take it from under the reader. But an open file keeps its disk
//! space when it is deleted, where nothing accounts for it. So deleted files are held only briefly, and a reader that
//! is too slow for them skips to the oldest that is left.

use std::{
    collections::VecDeque,
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use keelet_host::fs::if_present;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    changes::{Changes, DirectoryWatcher, Subscription},
    disk::READS,
    files::{self, Stamp},
    segment::Segment,
};

/// The most files that wait for one reader.
const MAX_BACKLOG: usize = 64;
/// The most that wait for all readers together, beyond one for each.
const MAX_TOTAL_BACKLOG: usize = 512;
/// A client that has taken nothing for this long has stalled, and no deleted file is held for it.
const STALL: Duration = Duration::from_secs(2);
/// How long a deleted file is held for a client that is still reading.
const DELETED_GRACE: Duration = Duration::from_secs(10);
const SWEEP_PERIOD: Duration = Duration::from_millis(500);
/// A runtime may write to the old file just after it has made the new one. If it is not seen to close it, this applies.
const LATE_WRITES: Duration = Duration::from_secs(2);
const POLL_WITHOUT_INOTIFY: Duration = Duration::from_millis(250);

/// What all who follow logs share: one inotify instance, and a budget of descriptors.
#[derive(Default)]
pub struct Followers {
    /// Made for the first follower.
    watcher: Mutex<Option<Arc<DirectoryWatcher>>>,
    total_backlog: Arc<AtomicUsize>,
}

/// What a reader is to do at the end of a file.
pub(crate) enum AtEnd {
    ReadAgain,
    Next(Arc<Segment>),
    Finished,
}

/// A file that waits for its reader, and counts towards the total while it does.
struct Queued {
    segment: Arc<Segment>,
    total: Arc<AtomicUsize>,
}

/// What a reader and its tracker share.
struct Shared {
    path: PathBuf,
    backlog: Mutex<VecDeque<Queued>>,
    /// The backlog, the file that is being read, and the newest.
    open: Mutex<Vec<Weak<Segment>>>,
    /// Set once nothing more will join the backlog.
    outcome: Mutex<Option<io::Result<()>>>,
    /// When the client was given the output that it has not come back from.
    unread_since: Mutex<Option<Instant>>,
    changed: Notify,
    warned_of_skip: Once,
}

/// The reader's end of a tracker task, which ends when this is dropped.
pub(crate) struct Successors {
    shared: Arc<Shared>,
    /// The current file was known to be complete before it was last read.
    drained: bool,
    _alive: oneshot::Receiver<()>,
}

impl Followers {
    /// Opens the newest file, and starts looking for those that follow it.
    pub(crate) async fn track(
        &self,
        path: &Path,
        stopped: BoxFuture<'static, ()>,
    ) -> io::Result<(Arc<Segment>, Successors)> {
        let shared = Arc::new(Shared {
            path: path.to_owned(),
            backlog: Mutex::default(),
            open: Mutex::default(),
            outcome: Mutex::default(),
            unread_since: Mutex::new(Some(Instant::now())),
            changed: Notify::new(),
            warned_of_skip: Once::new(),
        });
        let (for_tracker, watcher, total_backlog) = (shared.clone(), self.watcher(), self.total_backlog.clone());
        let (tracker, subscription) = READS.run(path, || Tracker::open(for_tracker, watcher, total_backlog)).await?;
        let (first, (reader, _alive)) = (tracker.newest.clone(), oneshot::channel());
        tokio::spawn(tracker.run(subscription, stopped, reader));
        Ok((first, Successors { shared, drained: false, _alive }))
    }

    fn watcher(&self) -> io::Result<Arc<DirectoryWatcher>> {
        match &mut *self.watcher.lock() {
            Some(watcher) => Ok(watcher.clone()),
            absent => Ok(absent.insert(Arc::new(DirectoryWatcher::start()?)).clone()),
        }
    }
}

impl Queued {
    fn new(segment: Arc<Segment>, total: Arc<AtomicUsize>) -> Self {
        total.fetch_add(1, Relaxed);
        Self { segment, total }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.total.fetch_sub(1, Relaxed);
    }
}

impl Successors {
    /// The client has come back for more output.
    pub(crate) fn output_taken(&self) {
        *self.shared.unread_since.lock() = None;
    }

    /// The client is being given output.
    pub(crate) fn output_given(&self) {
        *self.shared.unread_since.lock() = Some(Instant::now());
    }

    /// Waits until there is something to do for a reader that has found the end of `current`.
    pub(crate) async fn at_end_of(&mut self, current: &Segment) -> io::Result<AtEnd> {
        if std::mem::take(&mut self.drained) {
            if let Some(next) = self.shared.backlog.lock().pop_front() {
                return Ok(AtEnd::Next(next.segment.clone()));
            }
            if let Some(outcome) = self.shared.outcome.lock().take() {
                return outcome.map(|()| AtEnd::Finished);
            }
        }
        let replaced_at = self.shared.backlog.lock().front().map(|next| next.segment.opened_at);
        let changed = self.shared.changed.notified();
        let ended = self.shared.outcome.lock().is_some();
        match replaced_at {
            _ if ended => self.drained = true,
            Some(_) if current.closed_by_writer.load(Relaxed) || current.file().is_none() => self.drained = true,
            Some(at) => {
                self.drained = timeout_at(at + LATE_WRITES, changed).await.is_err() || at.elapsed() > LATE_WRITES
            }
            None => changed.await,
        }
        Ok(AtEnd::ReadAgain)
    }
}

impl Shared {
    /// The files that have not been given up. One that has may share its inode number with a new file.
    fn open_segments(&self) -> Vec<Arc<Segment>> {
        let mut open = self.open.lock();
        open.retain(|segment| segment.upgrade().is_some_and(|segment| segment.file().is_some()));
        open.iter().filter_map(Weak::upgrade).collect()
    }

    /// Gives up the deleted files that the reader is too slow for. It goes on after the container has stopped, whose
    /// files are deleted with it.
    async fn sweep_deleted(self: &Arc<Self>) {
        loop {
            sleep(SWEEP_PERIOD).await;
            let unread_since = *self.unread_since.lock();
            if unread_since.is_none() && self.backlog.lock().is_empty() {
                continue;
            }
            let has_stalled = unread_since.is_some_and(|since| since.elapsed() >= STALL);
            let grace = if has_stalled { Duration::ZERO } else { DELETED_GRACE };
            let shared = self.clone();
            let sweep = move || {
                for segment in shared.open_segments() {
                    if segment.close_if_deleted(grace) {
                        shared.warn_of_skip();
                    }
                }
                shared.backlog.lock().retain(|queued| queued.segment.file().is_some());
                Ok(())
            };
            // If the disk hangs, the next sweep tries again.
            let _ = READS.run(&self.path, sweep).await;
        }
    }

    fn warn_of_skip(&self) {
        self.warned_of_skip.call_once(|| {
            tracing::warn!(path = %self.path.display(), "a client that follows a log is too slow, and misses part of it");
        });
    }
}

struct Tracker {
    live: PathBuf,
    newest: Arc<Segment>,
    /// Rotated files up to this one are known, or are older than the request.
    seen: Option<Stamp>,
    shared: Arc<Shared>,
    total_backlog: Arc<AtomicUsize>,
}

impl Tracker {
    /// Blocks.
    fn open(
        shared: Arc<Shared>,
        watcher: io::Result<Arc<DirectoryWatcher>>,
        total_backlog: Arc<AtomicUsize>,
    ) -> io::Result<(Self, Option<Subscription>)> {
        // With Docker the path is a link into another directory.
        let live = fs::canonicalize(&shared.path).unwrap_or_else(|_| shared.path.clone());
        let subscription = watcher.and_then(|watcher| watcher.subscribe(live.parent().unwrap_or(&live)));
        let subscription = subscription.inspect_err(|error| tracing::debug!(%error, "following a log by polling")).ok();
        // The list is taken again until no rotation has come between it and the file.
        let mut seen = files::stamps(&live)?.pop_last();
        loop {
            let newest = Segment::new(files::open_newest(&live)?)?;
            let before = std::mem::replace(&mut seen, files::stamps(&live)?.pop_last());
            if before == seen {
                shared.open.lock().push(Arc::downgrade(&newest));
                return Ok((Self { live, newest, seen, shared, total_backlog }, subscription));
            }
        }
    }

    async fn run(
        self,
        subscription: Option<Subscription>,
        stopped: BoxFuture<'static, ()>,
        mut reader: oneshot::Sender<()>,
    ) {
        let shared = self.shared.clone();
        let keep_up = async {
            let outcome = self.keep_up(subscription, stopped).await;
            *shared.outcome.lock() = Some(outcome);
            shared.changed.notify_one();
        };
        tokio::select! {
            _ = futures::future::join(keep_up, shared.sweep_deleted()) => {}
            () = reader.closed() => {}
        }
    }

    async fn keep_up(
        mut self,
        subscription: Option<Subscription>,
        mut stopped: BoxFuture<'static, ()>,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        loop {
            let (changes, is_last) = tokio::select! {
                changes = next_changes(subscription.as_ref()) => (changes, false),
                () = &mut stopped => (Changes::default(), true),
            };
            if changes.rescan || is_last {
                self = READS.run(&shared.path, move || self.discover(&changes.closed).map(|()| self)).await?;
            }
            if is_last {
                return Ok(());
            }
            shared.changed.notify_one();
        }
    }

    /// Queues the files that have appeared, oldest first. Blocks.
    fn discover(&mut self, closed: &[OsString]) -> io::Result<()> {
        // The live file is opened before the listing, so the listing has every file that is older.
        let live = if_present(File::open(&self.live))?;
        let mut open = self.shared.open_segments();
        let stamps = if_present(files::stamps(&self.live))?.unwrap_or_default();
        let mut found = Vec::new();
        for stamp in stamps.iter().filter(|stamp| Some(**stamp) > self.seen) {
            found.extend(if_present(File::open(files::rotated_path(&self.live, *stamp)))?);
        }
        self.seen = stamps.last().copied();
        for file in found.into_iter().chain(live) {
            let segment = Segment::new(file)?;
            if open.iter().all(|known| known.inode != segment.inode) {
                self.enqueue(segment.clone());
                open.push(segment);
            }
        }
        for stamp in closed.iter().filter_map(|name| files::stamp_of(&self.live, name)) {
            let Ok(file) = fs::metadata(files::rotated_path(&self.live, stamp)) else { continue };
            if let Some(segment) = open.iter().find(|segment| segment.inode == file.ino()) {
                segment.closed_by_writer.store(true, Relaxed);
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, segment: Arc<Segment>) {
        self.shared.open.lock().push(Arc::downgrade(&segment));
        let mut backlog = self.shared.backlog.lock();
        let is_full = backlog.len() >= MAX_BACKLOG || self.total_backlog.load(Relaxed) >= MAX_TOTAL_BACKLOG;
        if is_full && backlog.pop_front().is_some() {
            self.shared.warn_of_skip();
        }
        backlog.push_back(Queued::new(segment.clone(), self.total_backlog.clone()));
        self.newest = segment;
    }
}

async fn next_changes(subscription: Option<&Subscription>) -> Changes {
    if let Some(subscription) = subscription {
        return subscription.next().await;
    }
    sleep(POLL_WITHOUT_INOTIFY).await;
    Changes { rescan: true, closed: Vec::new() }
}
