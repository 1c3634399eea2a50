//! The pods of `staticPodPath`.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use keelet_model::{Pod, Source};
use keelet_yaml::MAX_BYTES;
use md5::{Digest, Md5};
use tokio::sync::mpsc;

use crate::{
    Problem, Publisher, SHORTEST_PERIOD, StaticPodSettings, Update,
    changes::Changes,
    decode::{Decoder, StaticPod, clash},
    last_good::LastGood,
};

/// Editors move a file away before they write it again.
const REMOVAL_GRACE: Duration = Duration::from_millis(500);
/// Lets the events of one save share a scan.
const SETTLE: Duration = Duration::from_millis(20);
const MOST_FILES: usize = 1000;

/// What the agent would run, and what it would complain of.
#[derive(Debug, Default)]
pub struct Loaded {
    /// Each with its file, in name order.
    pub pods: Vec<(PathBuf, Pod)>,
    pub problems: Vec<Problem>,
}

/// Reads `settings.path` once, and writes nothing. It blocks.
pub fn load_dir(settings: &StaticPodSettings) -> Loaded {
    Directory::new(settings.clone(), false)
        .scan()
        .unwrap_or_else(|problem| Loaded { pods: Vec::new(), problems: vec![problem] })
}

/// Follows `settings.path`, which need not exist yet.
pub async fn watch_dir(settings: StaticPodSettings, channel: mpsc::Sender<Update>) {
    let period = settings.file_check_frequency.max(SHORTEST_PERIOD);
    let mut publisher = Publisher::new(Source::File, channel);
    let mut directory = Directory::new(settings, true);
    directory.changes = Changes::new(&directory.root)
        .inspect_err(|error| tracing::warn!("static pods: no inotify, so changes wait for the next scan: {error}"))
        .ok();
    loop {
        let Ok((outcome, scanned)) = tokio::task::spawn_blocking(move || (directory.scan(), directory)).await else {
            return tracing::error!("static pods: the scan ended abnormally, and manifests are no longer followed");
        };
        directory = scanned;
        let pause = match outcome {
            Ok(Loaded { pods, problems }) => {
                publisher.publish(Some(pods.into_iter().map(|(_, pod)| pod).collect()), problems).await;
                directory
                    .next_deadline()
                    .map_or(period, |due| period.min(due.saturating_duration_since(Instant::now())))
            }
            Err(problem) => {
                publisher.publish(None, vec![problem]).await;
                period
            }
        };
        let changed = async {
            match &mut directory.changes {
                Some(changes) => changes.wait().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = publisher.channel.closed() => return,
            () = changed => tokio::time::sleep(SETTLE).await,
            () = tokio::time::sleep(pause) => {}
        }
    }
}

struct Directory {
    settings: StaticPodSettings,
    /// Without needless separators, since each file's path is part of its pod's UID.
    root: PathBuf,
    keeps_copies: bool,
    changes: Option<Changes>,
    files: BTreeMap<PathBuf, Manifest>,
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
    fn new(settings: StaticPodSettings, keeps_copies: bool) -> Self {
        Self {
            root: settings.path.components().collect(),
            settings,
            keeps_copies,
            changes: None,
            files: BTreeMap::new(),
        }
    }

    fn scan(&mut self) -> Result<Loaded, Problem> {
        self.changes.iter_mut().for_each(Changes::begin_scan);
        let present = list(&self.root).map_err(|error| Problem::error(self.root.display(), error))?;
        let now = Instant::now();
        self.files.retain(|path, manifest| {
            manifest.expires = (!present.contains(path)).then(|| manifest.expires.unwrap_or(now + REMOVAL_GRACE));
            manifest.expires.is_none_or(|expires| now < expires)
        });
        for path in present {
            let content = read(&path);
            let complete = !self.changes.as_mut().is_some_and(|changes| changes.is_being_written(&path));
            let known = self.files.remove(&path);
            let is_new = known.is_none();
            let mut manifest = known.unwrap_or_default();
            let loaded = complete && self.refresh(&mut manifest, &path, content);
            if is_new && !loaded {
                let copy = LastGood(&self.settings.state_dir).load(&path);
                manifest.last_good = copy.and_then(|bytes| self.decode(&path, &bytes, &[]).0);
            }
            self.files.insert(path, manifest);
        }
        if self.keeps_copies {
            LastGood(&self.settings.state_dir).keep_only(self.files.keys());
        }
        Ok(self.choose())
    }

    /// Tells whether new content was loaded.
    fn refresh(&self, manifest: &mut Manifest, path: &Path, content: io::Result<Vec<u8>>) -> bool {
        let bytes = match content {
            Ok(bytes) => bytes,
            Err(error) => {
                (manifest.digest, manifest.problems) = (None, vec![Problem::error(path.display(), error)]);
                return false;
            }
        };
        let digest = Md5::digest(&bytes).into();
        if manifest.digest.replace(digest) == Some(digest) {
            return false;
        }
        let pod;
        (pod, manifest.problems) = self.decode(path, &bytes, manifest.last_good.as_slice());
        if pod.is_none() {
            return false;
        }
        manifest.last_good = pod;
        if self.keeps_copies
            && let Err(error) = LastGood(&self.settings.state_dir).save(path, &bytes)
        {
            manifest
                .problems
                .push(Problem::warning(path.display(), format_args!("no last good copy was kept: {error}")));
        }
        true
    }

    fn decode(&self, path: &Path, bytes: &[u8], earlier: &[StaticPod]) -> (Option<StaticPod>, Vec<Problem>) {
        let decoder =
            Decoder { settings: &self.settings, source: Source::File, origin: &path.to_string_lossy(), earlier };
        let (pods, problems) = decoder.decode(bytes);
        (pods.and_then(|mut pods| pods.pop()), problems)
    }

    /// Of two files for one pod, the first by name counts.
    fn choose(&self) -> Loaded {
        let mut loaded = Loaded::default();
        let is_leaving = |path: &PathBuf| self.files.get(path).is_some_and(|manifest| manifest.expires.is_some());
        for (path, manifest) in &self.files {
            loaded.problems.extend_from_slice(&manifest.problems);
            let Some(StaticPod { pod, .. }) = &manifest.last_good else { continue };
            let name = pod.full_name();
            let warning = match loaded.pods.iter().find(|(_, chosen)| clash(chosen, pod)) {
                Some((first, _)) if is_leaving(first) || is_leaving(path) => None,
                Some((first, _)) => {
                    Some(format!("is ignored: {} comes first, with the name or UID of {name}", first.display()))
                }
                None => {
                    loaded.pods.push((path.clone(), pod.clone()));
                    let is_broken = manifest.problems.iter().any(|problem| problem.severity == crate::Severity::Error);
                    is_broken.then(|| format!("{name} keeps running from the last good version of this file"))
                }
            };
            loaded.problems.extend(warning.map(|cause| Problem::warning(path.display(), cause)));
        }
        loaded
    }

    fn next_deadline(&self) -> Option<Instant> {
        let removals = self.files.values().filter_map(|manifest| manifest.expires);
        removals.chain(self.changes.as_ref().and_then(Changes::next_deadline)).min()
    }
}

fn list(root: &Path) -> io::Result<Vec<PathBuf>> {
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
        if !skipped && !entry.path().is_dir() {
            paths.push(entry.path());
        }
        if paths.len() > MOST_FILES {
            return Err(io::Error::other(format!("holds too many files: the limit is {MOST_FILES}")));
        }
    }
    Ok(paths)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a device can have effects, and opening a FIFO waits for a writer.
    let metadata = fs::metadata(path)?;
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
