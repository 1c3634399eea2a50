//! Learns from inotify when to scan the manifests, and which of them are being written.

use std::{
    collections::{HashMap, HashSet},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tokio::io::unix::AsyncFd;

/// A file that is neither closed nor written to for this long counts as complete.
const WRITER_TIMEOUT: Duration = Duration::from_secs(30);
const NAMES: WatchMask = WatchMask::CREATE.union(WatchMask::DELETE).union(WatchMask::MOVE).union(WatchMask::MOVE_SELF);
const CONTENT: WatchMask = NAMES.union(WatchMask::MODIFY).union(WatchMask::CLOSE_WRITE).union(WatchMask::ATTRIB);

pub(crate) struct Changes {
    root: PathBuf,
    inotify: AsyncFd<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    /// Since the last scan began.
    touched: HashSet<PathBuf>,
    /// Written to and not yet closed, with the time at which to stop waiting.
    open: HashMap<PathBuf, Instant>,
}

impl Changes {
    pub(crate) fn new(root: &Path) -> io::Result<Self> {
        #[allow(deprecated, reason = "the hazard is a descriptor closed or swapped early, and this one never is")]
        let inotify = AsyncFd::new(Inotify::init()?)?;
        Ok(Self {
            root: root.to_owned(),
            inotify,
            watched: HashMap::new(),
            touched: HashSet::new(),
            open: HashMap::new(),
        })
    }

    /// Watches the root, the nearest directory above it, and the targets of links, any of which may have been replaced.
    /// What cannot be watched is left to the periodic scan.
    pub(crate) fn begin_scan(&mut self) {
        self.drain();
        self.touched.clear();
        self.open.retain(|_, until| *until > Instant::now());

        let mut watches = self.inotify.get_ref().watches();
        let mut watch = |path: &Path, mask| Some((watches.add(path, mask).ok()?, path.to_owned()));
        let mut watched = HashMap::new();
        watched.extend(self.root.ancestors().skip(1).find_map(|directory| watch(directory, NAMES)));
        watched.extend(watch(&self.root, CONTENT));
        let entries = self.root.read_dir().into_iter().flatten().flatten();
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        watched.extend(links.filter(|link| link.path().is_file()).filter_map(|link| watch(&link.path(), CONTENT)));
        for stale in std::mem::replace(&mut self.watched, watched).into_keys() {
            if !self.watched.contains_key(&stale) {
                // The kernel has already dropped the watch of a deleted file.
                let _ = watches.remove(stale);
            }
        }
    }

    /// Whether what was just read from `path` may be only a part of it. A part can be a valid manifest.
    pub(crate) fn is_being_written(&mut self, path: &Path) -> bool {
        self.drain();
        self.touched.contains(path) || self.open.contains_key(path)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.open.values().copied().min()
    }

    /// Returns once something has changed since the last scan began. Cancel safe.
    pub(crate) async fn wait(&mut self) {
        while self.touched.is_empty() {
            match self.inotify.readable().await {
                Ok(mut guard) => guard.clear_ready(),
                Err(_) => std::future::pending().await,
            }
            self.drain();
        }
    }

    fn drain(&mut self) {
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.get_mut().read_events(&mut buffer) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.open.clear();
                    self.touched.insert(self.root.clone());
                }
                let Some(watched) = self.watched.get(&event.wd) else { continue };
                let path = event.name.map_or(watched.clone(), |name| watched.join(name));
                let hidden = event.name.is_some_and(|name| name.as_bytes().starts_with(b"."));
                if !self.root.starts_with(&path) && (hidden || !path.starts_with(&self.root)) {
                    continue;
                }
                if event.mask.contains(EventMask::MODIFY) {
                    self.open.insert(path.clone(), Instant::now() + WRITER_TIMEOUT);
                } else if !event.mask.contains(EventMask::ATTRIB) {
                    self.open.remove(&path);
                }
                self.touched.insert(path);
            }
        }
    }
}
