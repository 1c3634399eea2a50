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

/// Adds watches, which can hang as any lookup of a path can. What cannot be watched is left to the periodic scan.
#[derive(Clone)]
pub(crate) struct Watches {
    inotify: inotify::Watches,
    added: Vec<(WatchDescriptor, PathBuf)>,
}

impl Watches {
    /// Watches the root, and the nearest directory above it that exists.
    pub(crate) fn add_root(&mut self, root: &Path) {
        for directory in root.ancestors().skip(1) {
            if self.add(directory, NAMES).is_ok() {
                break;
            }
        }
        let _ = self.add(root, CONTENT);
    }

    /// Watches the target of `path`, if that is a link to a file.
    pub(crate) fn add_link(&mut self, path: &Path) {
        if path.is_symlink() && path.is_file() {
            let _ = self.add(path, CONTENT);
        }
    }

    fn add(&mut self, path: &Path, mask: WatchMask) -> io::Result<()> {
        self.added.push((self.inotify.add(path, mask)?, path.to_owned()));
        Ok(())
    }
}

pub(crate) struct Changes {
    root: PathBuf,
    inotify: AsyncFd<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    /// The watches that the latest scan has added.
    renewed: HashSet<WatchDescriptor>,
    /// The paths that have changed since the latest scan began.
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
            renewed: HashSet::new(),
            touched: HashSet::new(),
            open: HashMap::new(),
        })
    }

    /// Any watched path may have been replaced, so each scan adds its watches anew and hands them to [`Self::follow`].
    pub(crate) fn begin_scan(&mut self) -> Watches {
        self.drain();
        self.touched.clear();
        self.renewed.clear();
        self.open.retain(|_, until| *until > Instant::now());
        Watches { inotify: self.inotify.get_ref().watches(), added: Vec::new() }
    }

    pub(crate) fn follow(&mut self, watches: Watches) {
        for (descriptor, path) in watches.added {
            self.renewed.insert(descriptor.clone());
            self.watched.insert(descriptor, path);
        }
    }

    /// Drops the watches that this scan has not added.
    pub(crate) fn end_scan(&mut self) {
        for (stale, _) in self.watched.extract_if(|descriptor, _| !self.renewed.contains(descriptor)) {
            // The kernel has already dropped the watch of a deleted file.
            let _ = self.inotify.get_ref().watches().remove(stale);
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
