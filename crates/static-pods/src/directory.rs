//! The pods of `staticPodPath`.
//!
//! Each call to the filesystem has a thread of its own and a deadline. A manifest that hangs is like one that is
//! unreadable, and holds up no other; a directory that hangs is like one that cannot be listed, and changes nothing.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use keelet_host::Bulkhead;
use keelet_model::{Pod, Source};
use keelet_retry::Backoff;
use md5::{Digest, Md5};
use tokio::sync::mpsc;

use crate::{
    DirectorySource, Loaded, Problem, SHORTEST_PERIOD, Severity, StaticPodSettings, Update,
    changes::{Changes, Watches},
    decode::{Decoder, Origin, StaticPod, clash},
    files,
    publisher::Publisher,
    store::Store,
};

/// Editors move a file away before they write it again.
const REMOVAL_GRACE: Duration = Duration::from_millis(500);
/// Lets the events of one save share a scan.
const SETTLE: Duration = Duration::from_millis(20);
/// How long one call to the filesystem may take.
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// Reads the source once, and writes nothing. Each file is taken as it is now, whatever copy is kept of it.
pub async fn load_dir(settings: StaticPodSettings, source: &DirectorySource) -> Loaded {
    let scanned = Directory::new(settings, &source.path, Mode::ReadOnly).scan().await;
    scanned.unwrap_or_else(Loaded::unreadable)
}

/// Follows the source, which need not exist yet.
pub async fn watch_dir(settings: StaticPodSettings, source: DirectorySource, channel: mpsc::Sender<Update>) {
    let period = source.check_frequency.max(SHORTEST_PERIOD);
    let mut backoff = Backoff::new(FIRST_RETRY.min(period), period);
    let mut publisher = Publisher::new(Source::File, channel);
    let mut directory = Directory::new(settings, &source.path, Mode::KeepCopies);
    directory.changes = Changes::new(&directory.root)
        .inspect_err(|error| tracing::warn!("static pods: no inotify, so changes wait for the next scan: {error}"))
        .ok();
    loop {
        let pause = match directory.scan().await {
            Ok(loaded) => {
                publisher.publish(loaded).await;
                backoff.reset();
                let due = directory.next_deadline();
                due.map_or(period, |due| period.min(due.saturating_duration_since(Instant::now())))
            }
            Err(problem) => {
                publisher.publish(Loaded::unreadable(problem)).await;
                backoff.next_delay()
            }
        };
        let changed = async {
            match &mut directory.changes {
                Some(changes) => changes.wait().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = publisher.closed() => return,
            () = changed => tokio::time::sleep(SETTLE).await,
            () = tokio::time::sleep(pause) => {}
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    ReadOnly,
    KeepCopies,
}

struct Directory {
    settings: Arc<StaticPodSettings>,
    /// Without needless separators, since each file's path is part of its pod's UID.
    root: PathBuf,
    mode: Mode,
    bulkhead: Bulkhead,
    changes: Option<Changes>,
    files: BTreeMap<PathBuf, Manifest>,
    has_scanned: bool,
}

#[derive(Default)]
struct Manifest {
    /// Of the content that `problems` is about.
    digest: Option<[u8; 16]>,
    problems: Vec<Problem>,
    last_good: Option<StaticPod>,
    /// For a file that is gone, when its pod goes too.
    expires: Option<Instant>,
}

impl Directory {
    fn new(settings: StaticPodSettings, path: &Path, mode: Mode) -> Self {
        Self {
            settings: Arc::new(settings),
            root: path.components().collect(),
            mode,
            bulkhead: Bulkhead::new(1, TIMEOUT),
            changes: None,
            files: BTreeMap::new(),
            has_scanned: false,
        }
    }

    async fn scan(&mut self) -> Result<Loaded, Problem> {
        let watches = self.changes.as_mut().map(Changes::begin_scan);
        let root = self.root.clone();
        let listed = self.read_watched(&root, watches.clone(), Watches::add_root, files::list).await;
        let mut present = Vec::new();
        for path in listed.map_err(|error| Problem::error(root.display(), error))? {
            let content = self.read_watched(&path, watches.clone(), Watches::add_link, files::read).await;
            if !content.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::IsADirectory) {
                self.update(&path, content).await;
                present.push(path);
            }
        }
        if let Some(changes) = &mut self.changes {
            changes.end_scan();
        }
        self.forget_all_but(&present).await;
        self.has_scanned = true;
        Ok(self.choose())
    }

    /// Watches `path` and then reads it, so that no change in between is missed.
    async fn read_watched<T: Send + 'static>(
        &mut self,
        path: &Path,
        mut watches: Option<Watches>,
        watch: fn(&mut Watches, &Path),
        read: fn(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let call = move |path: &Path| {
            if let Some(watches) = &mut watches {
                watch(watches, path);
            }
            (watches, read(path))
        };
        let (watches, content) = self.call(path, call).await?;
        if let (Some(changes), Some(watches)) = (&mut self.changes, watches) {
            changes.follow(watches);
        }
        content
    }

    async fn call<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&Path) -> T + Send + 'static,
    ) -> io::Result<T> {
        let (subject, owned) = (path.to_string_lossy(), path.to_owned());
        Ok(self.bulkhead.run(&subject, &subject, move || work(&owned)).await?)
    }

    async fn update(&mut self, path: &Path, content: io::Result<Vec<u8>>) {
        let is_being_written = self.changes.as_mut().is_some_and(|changes| changes.is_being_written(path));
        let known = self.files.remove(path);
        let is_new = known.is_none();
        let mut manifest = known.unwrap_or_default();
        if !is_being_written && let Err(error) = self.refresh(&mut manifest, path, content).await {
            manifest.digest = None;
            manifest.problems = vec![Problem::error(path.display(), error)];
        }
        if is_new && manifest.last_good.is_none() && self.mode == Mode::KeepCopies {
            manifest.last_good = self.recover(path).await;
        }
        self.files.insert(path.to_owned(), manifest);
    }

    /// Decodes the content if it is new, and keeps a copy if it is good.
    async fn refresh(&self, manifest: &mut Manifest, path: &Path, content: io::Result<Vec<u8>>) -> io::Result<()> {
        let bytes = content?;
        let digest = Md5::digest(&bytes).into();
        if manifest.digest == Some(digest) {
            return Ok(());
        }
        let (settings, earlier) = (self.settings.clone(), manifest.last_good.clone());
        let (mode, is_inherited) = (self.mode, !self.has_scanned);
        let load = move |path: &Path| {
            let origin = Origin::File { path, is_inherited };
            let (pods, mut problems) =
                Decoder { settings: &settings, origin, earlier: earlier.as_slice() }.decode(&bytes);
            let pod = pods.and_then(|mut pods| pods.pop());
            if mode == Mode::KeepCopies
                && let Some(pod) = &pod
                && let Err(error) = Store::new(&settings).save(path, &bytes, &pod.uid_record())
            {
                problems.push(Problem::warning(path.display(), format_args!("no last good copy was kept: {error}")));
            }
            (pod, problems)
        };
        let (pod, problems) = self.call(path, load).await?;
        manifest.digest = Some(digest);
        manifest.problems = problems;
        if pod.is_some() {
            manifest.last_good = pod;
        }
        Ok(())
    }

    /// The pod of the last good copy. The call is made for the store, since one for the file may be hanging.
    async fn recover(&self, path: &Path) -> Option<StaticPod> {
        let (settings, path) = (self.settings.clone(), path.to_owned());
        let load = move |_: &Path| {
            let bytes = Store::new(&settings).last_good(&path)?;
            let origin = Origin::File { path: &path, is_inherited: false };
            Decoder { settings: &settings, origin, earlier: &[] }.decode(&bytes).0?.pop()
        };
        self.call(&self.settings.root_dir.manifest_copies(), load).await.ok().flatten()
    }

    /// Drops each other file once its grace is over, and what is stored of it.
    async fn forget_all_but(&mut self, present: &[PathBuf]) {
        let (now, known) = (Instant::now(), self.files.len());
        self.files.retain(|path, manifest| {
            manifest.expires =
                if present.contains(path) { None } else { manifest.expires.or(Some(now + REMOVAL_GRACE)) };
            manifest.expires.is_none_or(|expires| now < expires)
        });
        if self.mode == Mode::KeepCopies && (self.files.len() < known || !self.has_scanned) {
            let (store, kept) = (Store::new(&self.settings), Vec::from_iter(self.files.keys().cloned()));
            let cleaned = self.call(&self.settings.root_dir.manifest_copies(), move |_| store.keep_only(&kept)).await;
            if let Err(error) = cleaned {
                tracing::warn!("static pods: copies of removed manifests are left: {error}");
            }
        }
    }

    /// Of two files for one pod, the first by name counts.
    fn choose(&self) -> Loaded {
        let (mut chosen, mut problems) = (Vec::<(&PathBuf, &Pod)>::new(), Vec::new());
        let is_leaving = |path: &PathBuf| self.files.get(path).is_some_and(|manifest| manifest.expires.is_some());
        for (path, manifest) in &self.files {
            problems.extend_from_slice(&manifest.problems);
            let Some(StaticPod { pod, .. }) = &manifest.last_good else { continue };
            let name = pod.full_name();
            let warning = match chosen.iter().find(|(_, other)| clash(other, pod)) {
                Some((first, _)) if is_leaving(first) || is_leaving(path) => None,
                Some((first, _)) => {
                    Some(format!("is ignored: {} comes first, with the name or UID of {name}", first.display()))
                }
                None => {
                    chosen.push((path, pod));
                    let is_broken = manifest.problems.iter().any(|problem| problem.severity == Severity::Error);
                    is_broken.then(|| format!("{name} keeps running from the last good version of this file"))
                }
            };
            problems.extend(warning.map(|cause| Problem::warning(path.display(), cause)));
        }
        Loaded { pods: Some(chosen.into_iter().map(|(_, pod)| pod.clone()).collect()), problems }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let removals = self.files.values().filter_map(|manifest| manifest.expires);
        removals.chain(self.changes.as_ref().and_then(Changes::next_deadline)).min()
    }
}
