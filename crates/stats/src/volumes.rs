//! Measures volumes, and keeps the figures for `volumeStatsAggPeriod`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_host::fs;
use keelet_model::{
    PodUid, Timestamp, VolumeSpec,
    launch::Volume,
    usage::{DiskUsage, Filesystem},
    view::PodView,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{Stats, VolumeUsage, threads::staggered};

/// How long a reply waits for new figures before it uses the last ones.
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(2);
const CSI_TIMEOUT: Duration = Duration::from_secs(120);

/// A volume that is set up.
pub(crate) struct Mounted<'a> {
    pub(crate) spec: &'a VolumeSpec,
    pub(crate) path: &'a Path,
    /// The kubelet's name for its kind, without `kubernetes.io/`.
    pub(crate) plugin: &'static str,
    is_block: bool,
}

/// A pod, and its name for a volume.
type Key = (PodUid, String);

/// Some of one pod's volumes, to be measured in turn on one thread.
struct Batch {
    pod: PodUid,
    /// What hangs if the batch does.
    subject: String,
    volumes: Vec<(Key, PathBuf)>,
    /// The volumes share their filesystem with others, so their files are added up.
    walk: bool,
}

#[derive(Default)]
pub(crate) struct Cache(Mutex<BTreeMap<Key, Entry>>);

#[derive(Default)]
struct Entry {
    figures: Option<(Timestamp, VolumeUsage)>,
    measured: Option<Instant>,
    /// Someone is waiting for a measurement, so no second one is started.
    busy: bool,
}

/// The plugin for a volume, where its spec tells: a claim's does not.
pub(crate) fn plugin_of(spec: &VolumeSpec) -> Option<&'static str> {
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

        let mut jobs = Vec::new();
        let mut batches = Vec::new();
        for view in pods {
            let pod = view.pod.uid();
            let mut walks = Vec::new();
            for volume in mounted(view) {
                let measurable = volume.plugin == "csi" || (volume.plugin != "host-path" && !volume.is_block);
                let wanted = measurable && (!only_claims || volume.claim(view).is_some());
                let key = (pod.clone(), volume.spec.name.clone());
                if !wanted || !self.0.volumes.begin(&key, period) {
                    continue;
                }
                let path = volume.path.to_owned();
                match volume.plugin {
                    "csi" => jobs.push(tokio::spawn(self.clone().ask_driver(key))),
                    // Each of these is a filesystem of its own, which can hang by itself.
                    "nfs" | "local-volume" => {
                        let subject = path.to_string_lossy().into_owned();
                        batches.push(Batch { pod: pod.clone(), subject, volumes: vec![(key, path)], walk: false });
                    }
                    _ => walks.push((key, path)),
                }
            }
            if !walks.is_empty() {
                batches.push(Batch { pod: pod.clone(), subject: pod.to_string(), volumes: walks, walk: true });
            }
        }
        let measurements = batches.into_iter().map(|batch| self.clone().measure_batch(batch));
        let measurements = staggered(measurements.collect());
        jobs.push(tokio::spawn(async {
            measurements.await;
        }));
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

    /// The figures are stored as they come, so those of a walk that outlasts its deadline still arrive.
    async fn measure_batch(self, Batch { pod, subject, volumes, walk }: Batch) {
        let keys: Vec<_> = volumes.iter().map(|(key, _)| key.clone()).collect();
        let node = self.0.clone();
        let measure_all = move || {
            for (key, path) in &volumes {
                node.volumes.finish(key, measure(path, walk).ok());
            }
        };
        if let Err(error) = self.0.threads.volumes.run(pod.as_str(), &subject, measure_all).await {
            tracing::debug!(%error, %pod, "cannot measure the pod's volumes");
            for key in &keys {
                self.0.volumes.finish(key, None);
            }
        }
    }
}

fn measure(path: &Path, walk: bool) -> io::Result<VolumeUsage> {
    let files = if walk { Some(fs::disk_usage(path)?) } else { None };
    Ok(VolumeUsage::of(Some(&fs::filesystem(path)?), files))
}
