//! Measures volumes, and keeps the figures for `volumeStatsAggPeriod`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_host::fs;
use keelet_model::{
    PodUid, Timestamp, api,
    launch::Volume,
    usage::{DiskUsage, Filesystem},
    view::PodView,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{Stats, VolumeUsage};

/// How long a reply waits for new figures before it uses the last ones.
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(2);
const CSI_TIMEOUT: Duration = Duration::from_secs(120);

/// A volume that is set up.
pub(crate) struct Mounted<'a> {
    pub(crate) spec: &'a api::Volume,
    pub(crate) path: &'a Path,
    /// The kubelet's name for its kind, without `kubernetes.io/`.
    pub(crate) plugin: &'static str,
    is_block: bool,
}

type Key = (PodUid, String);

#[derive(Default)]
pub(crate) struct Cache(Mutex<BTreeMap<Key, Entry>>);

#[derive(Default)]
struct Entry {
    figures: Option<(Timestamp, VolumeUsage)>,
    measured: Option<Instant>,
    /// A measurement is under way, or hangs. No second one is started beside it.
    busy: bool,
}

/// The plugin for a volume, where its spec tells: a claim's does not.
pub(crate) fn plugin_of(spec: &api::Volume) -> Option<&'static str> {
    let kinds = [
        (spec.empty_dir.is_some(), "empty-dir"),
        (spec.config_map.is_some(), "configmap"),
        (spec.secret.is_some(), "secret"),
        (spec.projected.is_some(), "projected"),
        (spec.downward_api.is_some(), "downward-api"),
        (spec.host_path.is_some(), "host-path"),
        (spec.nfs.is_some(), "nfs"),
        (spec.csi.is_some(), "csi"),
    ];
    kinds.into_iter().find_map(|(is, plugin)| is.then_some(plugin))
}

pub(crate) fn mounted(view: &PodView) -> impl Iterator<Item = Mounted<'_>> {
    view.pod.volumes().iter().filter_map(|spec| {
        let (path, is_block) = match view.volumes.get(&spec.name)? {
            Volume::Path { path, .. } => (path, false),
            Volume::Block { device, .. } => (device, true),
            Volume::Image { .. } => return None,
        };
        // A claimed volume lies in a directory that is named after its plugin.
        let by_path = || {
            let text = path.to_string_lossy();
            let under = |plugin: &&str| ['~', '/'].iter().any(|c| text.contains(&format!("kubernetes.io{c}{plugin}/")));
            ["csi", "local-volume", "nfs"].into_iter().find(under).unwrap_or("host-path")
        };
        Some(Mounted { spec, path, plugin: plugin_of(spec).unwrap_or_else(by_path), is_block })
    })
}

impl Mounted<'_> {
    /// The name of its PersistentVolumeClaim.
    pub(crate) fn claim(&self, view: &PodView) -> Option<String> {
        let generated = || self.spec.ephemeral.as_ref().map(|_| format!("{}-{}", view.pod.name(), self.spec.name));
        self.spec.persistent_volume_claim.as_ref().map(|claim| claim.claim_name.clone()).or_else(generated)
    }

    /// Whether it counts as the pod's local ephemeral storage.
    pub(crate) fn is_on_node_disk(&self) -> bool {
        self.medium() == Some("") || self.spec.config_map.is_some()
    }

    /// For an `emptyDir`.
    pub(crate) fn medium(&self) -> Option<&str> {
        self.spec.empty_dir.as_ref().map(|source| source.medium.as_deref().unwrap_or_default())
    }
}

impl VolumeUsage {
    /// Some files and the filesystem that they are on; without `files`, the whole filesystem.
    pub(crate) fn of(filesystem: Option<&Filesystem>, files: Option<DiskUsage>) -> Self {
        let inodes = filesystem.and_then(|filesystem| filesystem.inodes);
        let all_inodes = inodes.map(|inodes| inodes.capacity.saturating_sub(inodes.available));
        Self {
            capacity_bytes: filesystem.map(|filesystem| filesystem.bytes.capacity),
            available_bytes: filesystem.map(|filesystem| filesystem.bytes.available),
            used_bytes: files.map(|files| files.bytes).or(filesystem.map(|filesystem| filesystem.used_bytes)),
            inodes: inodes.map(|inodes| inodes.capacity),
            inodes_free: inodes.map(|inodes| inodes.available),
            inodes_used: files.map(|files| files.inodes).or(all_inodes),
        }
    }
}

impl Cache {
    pub(crate) fn get(&self, view: &PodView, volume: &Mounted<'_>) -> Option<(Timestamp, VolumeUsage)> {
        self.0.lock().get(&(view.pod.uid().clone(), volume.spec.name.clone()))?.figures
    }

    /// Whether the caller is to measure the volume, and then call [`Self::finish`].
    fn begin(&self, key: &Key, max_age: Duration) -> bool {
        let mut entries = self.0.lock();
        let entry = entries.entry(key.clone()).or_default();
        let due = !entry.busy && entry.measured.is_none_or(|then| then.elapsed() >= max_age);
        entry.busy |= due;
        due
    }

    /// After a failure the last figures stand, with their own time.
    fn finish(&self, key: &Key, usage: Option<VolumeUsage>) {
        if let Some(entry) = self.0.lock().get_mut(key) {
            let figures = usage.map(|usage| (Timestamp::now(), usage)).or(entry.figures);
            *entry = Entry { figures, measured: Some(Instant::now()), busy: false };
        }
    }
}

impl Stats {
    /// Brings the cache up to date, as far as that goes in a short time. `pods` are all of the node's.
    pub(crate) async fn measure_volumes(&self, pods: &[PodView], only_claims: bool) {
        let period = self.0.settings.volume_stats_period;
        if period.is_zero() {
            return;
        }
        let present: BTreeSet<_> = pods.iter().map(|view| view.pod.uid()).collect();
        self.0.volumes.0.lock().retain(|(uid, _), _| present.contains(uid));

        let (mut jobs, mut walks, mut local) = (Vec::new(), Vec::new(), Vec::new());
        for (view, volume) in pods.iter().flat_map(|view| mounted(view).map(move |volume| (view, volume))) {
            let measurable = volume.plugin == "csi" || (volume.plugin != "host-path" && !volume.is_block);
            let key = (view.pod.uid().clone(), volume.spec.name.clone());
            if !measurable || (only_claims && volume.claim(view).is_none()) || !self.0.volumes.begin(&key, period) {
                continue;
            }
            let job = (key, volume.path.to_owned());
            match volume.plugin {
                "csi" => jobs.push(tokio::spawn(self.clone().ask_driver(job.0))),
                // A server that is gone must not hold up the others.
                "nfs" => jobs.push(self.measure_paths(vec![job], false)),
                "local-volume" => local.push(job),
                _ => walks.push(job),
            }
        }
        for (batch, walk) in [(local, false), (walks, true)].into_iter().filter(|(batch, _)| !batch.is_empty()) {
            jobs.push(self.measure_paths(batch, walk));
        }
        let deadline = Instant::now() + MEASUREMENT_TIMEOUT;
        for job in jobs {
            let _ = timeout_at(deadline, job).await;
        }
    }

    async fn ask_driver(self, key: Key) {
        let answer = timeout(CSI_TIMEOUT, self.0.sources.storage.csi_volume(&key.0, &key.1)).await;
        if let Ok(Err(failure)) = &answer {
            tracing::debug!(%failure, pod = %key.0, "a CSI driver gave no volume figures");
        }
        self.0.volumes.finish(&key, answer.ok().and_then(Result::ok).flatten());
    }

    /// With `walk`, each volume shares its filesystem, and its files are added up.
    fn measure_paths(&self, batch: Vec<(Key, PathBuf)>, walk: bool) -> tokio::task::JoinHandle<()> {
        let node = self.0.clone();
        let measure = move |path: &Path| {
            let files = if walk { Some(fs::disk_usage(path).ok()?) } else { None };
            Some(VolumeUsage::of(Some(&fs::filesystem(path).ok()?), files))
        };
        tokio::task::spawn_blocking(move || {
            batch.iter().for_each(|(key, path)| node.volumes.finish(key, measure(path)))
        })
    }
}
