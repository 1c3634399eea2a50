//! What containers' logs take up, for the reports.

use std::collections::BTreeMap;

use keelet_host::fs;
use keelet_model::{Pod, PodUid, usage::DiskUsage, view::PodView};

use crate::{Stats, threads::staggered};

/// By pod, then by container. What could not be measured is absent.
pub(crate) struct LogUsage(BTreeMap<PodUid, BTreeMap<String, DiskUsage>>);

impl LogUsage {
    /// The logs of all of the container's runs.
    pub(crate) fn of(&self, pod: &Pod, container: &str) -> Option<DiskUsage> {
        self.0.get(pod.uid())?.get(container).copied()
    }
}

impl Stats {
    /// A log directory that hangs costs only its own pod's figures for logs.
    pub(crate) async fn measure_logs(&self, pods: &[PodView]) -> LogUsage {
        let measurements = pods.iter().map(|view| self.measure_pod_logs(&view.pod));
        LogUsage(staggered(measurements.collect()).await.into_iter().collect())
    }

    async fn measure_pod_logs(&self, pod: &Pod) -> (PodUid, BTreeMap<String, DiskUsage>) {
        let directories: Vec<_> = pod
            .containers()
            .map(|(_, container)| (container.name.clone(), self.0.log_dir(pod, &container.name)))
            .collect();
        let measure = move || -> BTreeMap<_, _> {
            directories.into_iter().filter_map(|(name, path)| Some((name, fs::disk_usage(&path).ok()?))).collect()
        };
        let uid = pod.uid();
        (uid.clone(), self.0.threads.logs.run(uid.as_str(), uid.as_str(), measure).await.unwrap_or_default())
    }
}
