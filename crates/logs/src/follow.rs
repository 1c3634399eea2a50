//! Keeps up with the files of a followed log, however far behind its reader is.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use inotify::{EventMask, EventStream, Inotify, WatchMask};
use keelet_host::fs::if_present;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    blocking,
    files::{self, Stamp},
};

/// Open files hold disk space, so a reader that falls further behind than this gets an error.
const MAX_BACKLOG: usize = 64;
/// A runtime may write to the old file just after it has made the new one. If it is not seen to close it, this applies.
const LATE_WRITES: Duration = Duration::from_secs(2);
/// The least time between two looks at a busy log.
const PACE: Duration = Duration::from_millis(10);
const POLL_WITHOUT_INOTIFY: Duration = Duration::from_millis(250);

/// One file of a log.
pub(crate) struct Segment {
    pub file: File,
    inode: u64,
    opened_at: Instant,
    closed_by_writer: AtomicBool,
}

impl Segment {
    pub(crate) fn new(file: File) -> io::Result<Arc<Self>> {
        let inode = file.metadata()?.ino();
        Ok(Arc::new(Self { file, inode, opened_at: Instant::now(), closed_by_writer: AtomicBool::new(false) }))
    }
}

pub(crate) enum Step {
    ReadAgain,
    Next(Arc<Segment>),
    Finished,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<VecDeque<Arc<Segment>>>,
    /// Set once nothing more will join the backlog.
    outcome: Mutex<Option<io::Result<()>>>,
    changed: Notify,
}

/// The reader's end of a tracker task, which ends when this is dropped.
pub(crate) struct Successors {
    shared: Arc<Shared>,
    /// The current file was known to be complete before it was last read.
    drained: bool,
    _alive: oneshot::Receiver<()>,
}

impl Successors {
    pub(crate) async fn track(path: PathBuf, stopped: BoxFuture<'static, ()>) -> io::Result<(Arc<Segment>, Self)> {
        let shared = Arc::new(Shared::default());
        let for_tracker = shared.clone();
        let (tracker, inotify) = blocking(move || Tracker::open(path, for_tracker)).await?;
        let events = inotify.and_then(|inotify| inotify.into_event_stream(vec![0; 1024]));
        let events = events.inspect_err(|error| tracing::debug!(%error, "following a log by polling")).ok();
        let (first, (reader, _alive)) = (tracker.newest.clone(), oneshot::channel());
        tokio::spawn(tracker.run(events, stopped, reader));
        Ok((first, Self { shared, drained: false, _alive }))
    }

    /// Waits until there is something to do for a reader that has found the end of `current`.
    pub(crate) async fn at_end_of(&mut self, current: &Segment) -> io::Result<Step> {
        if std::mem::take(&mut self.drained) {
            return match self.shared.backlog.lock().pop_front() {
                Some(next) => Ok(Step::Next(next)),
                None => self.shared.outcome.lock().take().unwrap_or(Ok(())).map(|()| Step::Finished),
            };
        }
        let replaced_at = self.shared.backlog.lock().front().map(|next| next.opened_at);
        let changed = self.shared.changed.notified();
        let ended = self.shared.outcome.lock().is_some();
        match replaced_at {
            _ if ended => self.drained = true,
            Some(_) if current.closed_by_writer.load(Relaxed) => self.drained = true,
            Some(at) => {
                self.drained = timeout_at(at + LATE_WRITES, changed).await.is_err() || at.elapsed() > LATE_WRITES
            }
            None => changed.await,
        }
        Ok(Step::ReadAgain)
    }
}

struct Tracker {
    live: PathBuf,
    newest: Arc<Segment>,
    /// Rotated files up to this one are known, or are older than the request.
    seen: Option<Stamp>,
    open: Vec<Weak<Segment>>,
    shared: Arc<Shared>,
}

impl Tracker {
    fn open(path: PathBuf, shared: Arc<Shared>) -> io::Result<(Self, io::Result<Inotify>)> {
        // With Docker the path is a link into another directory.
        let live = fs::canonicalize(&path).unwrap_or(path);
        let inotify = Inotify::init().and_then(|inotify| {
            let mask = WatchMask::MODIFY | WatchMask::CREATE | WatchMask::MOVED_TO | WatchMask::CLOSE_WRITE;
            inotify.watches().add(live.parent().unwrap_or(&live), mask).map(|_| inotify)
        });
        // The list is taken again until no rotation has come between it and the file.
        let mut seen = files::stamps(&live)?.pop_last();
        loop {
            let newest = Segment::new(files::open_newest(&live)?)?;
            let before = std::mem::replace(&mut seen, files::stamps(&live)?.pop_last());
            if before == seen {
                return Ok((Self { live, open: vec![Arc::downgrade(&newest)], newest, seen, shared }, inotify));
            }
        }
    }

    async fn run(
        self,
        mut events: Option<EventStream<Vec<u8>>>,
        stopped: BoxFuture<'static, ()>,
        mut reader: oneshot::Sender<()>,
    ) {
        let shared = self.shared.clone();
        tokio::select! {
            outcome = self.keep_up(&mut events, stopped) => *shared.outcome.lock() = Some(outcome),
            () = reader.closed() => {}
        }
        shared.changed.notify_one();
        // Closing an inotify instance waits on the kernel for milliseconds.
        tokio::task::spawn_blocking(move || drop(events));
    }

    async fn keep_up(
        mut self,
        events: &mut Option<EventStream<Vec<u8>>>,
        mut stopped: BoxFuture<'static, ()>,
    ) -> io::Result<()> {
        loop {
            let (update, last) = tokio::select! {
                update = self.update(events) => (update?, false),
                () = &mut stopped => (Some(Vec::new()), true),
            };
            if let Some(closed) = update {
                self = blocking(move || self.discover(&closed).map(|()| self)).await?;
            }
            if last {
                return Ok(());
            }
            self.shared.changed.notify_one();
            sleep(PACE).await;
        }
    }

    /// Waits for a change. `None` means writes only; otherwise come the rotated files that their writer has closed.
    async fn update(&self, events: &mut Option<EventStream<Vec<u8>>>) -> io::Result<Option<Vec<Stamp>>> {
        let Some(events) = events else {
            sleep(POLL_WITHOUT_INOTIFY).await;
            return Ok(Some(Vec::new()));
        };
        let (mut update, mut next) = (None, events.next().await);
        while let Some(event) = next.transpose()? {
            if event.mask != EventMask::MODIFY {
                let closed = event.name.filter(|_| event.mask == EventMask::CLOSE_WRITE);
                update.get_or_insert_with(Vec::new).extend(closed.and_then(|name| files::stamp_of(&self.live, &name)));
            }
            next = events.next().now_or_never().flatten();
        }
        Ok(update)
    }

    /// Queues the files that have appeared, oldest first. Blocks.
    fn discover(&mut self, closed: &[Stamp]) -> io::Result<()> {
        // The live file is opened before the listing, so the listing has every file that is older.
        let live = if_present(File::open(&self.live))?;
        let mut open: Vec<_> = self.open.iter().filter_map(Weak::upgrade).collect();
        let stamps = if_present(files::stamps(&self.live))?.unwrap_or_default();
        let mut found = Vec::new();
        for stamp in stamps.iter().filter(|stamp| Some(**stamp) > self.seen) {
            found.extend(if_present(File::open(files::rotated_path(&self.live, *stamp)))?);
        }
        self.seen = stamps.last().copied();
        for file in found.into_iter().chain(live) {
            let segment = Segment::new(file)?;
            if open.iter().all(|known| known.inode != segment.inode) {
                let mut backlog = self.shared.backlog.lock();
                if backlog.len() >= MAX_BACKLOG {
                    return Err(io::Error::other(format!("the reader fell {MAX_BACKLOG} files behind the log")));
                }
                backlog.push_back(segment.clone());
                open.push(segment.clone());
                self.newest = segment;
            }
        }
        for file in closed.iter().filter_map(|stamp| fs::metadata(files::rotated_path(&self.live, *stamp)).ok()) {
            let known = open.iter().filter(|segment| segment.inode == file.ino());
            known.for_each(|segment| segment.closed_by_writer.store(true, Relaxed));
        }
        self.open = open.iter().map(Arc::downgrade).collect();
        Ok(())
    }
}
