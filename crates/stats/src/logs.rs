//! What containers' logs take up, for the reports.

use std::collections::BTreeMap;

use keelet_host::fs;
use keelet_model::{Pod, PodUid, usage::DiskUsage, view::PodView};

use crate::{Node, Stats, threads::staggered};

pub(crate) const ALL_LOGS: &str = "the pods' logs";

/// By pod, then by container. What could not be measured is absent.
pub(crate) struct LogUsage(BTreeMap<PodUid, BTreeMap<String, DiskUsage>>);

impl LogUsage {
    /// The logs of all of the container's runs.
    pub(crate) fn of(&self, pod: &Pod, container: &str) -> Option<DiskUsage> {
        self.0.get(pod.uid())?.get(container).copied()
    }
}

impl Stats {
    /// One call measures all pods, since handing each to a thread costs more than measuring it. While that call is
    /// held up, each pod has its own, so a log directory that hangs costs only its pod's figures for logs.
    pub(crate) async fn measure_logs(&self, views: &[PodView]) -> LogUsage {
        let (node, pods): (_, Vec<_>) = (self.0.clone(), views.iter().map(|view| view.pod.clone()).collect());
        let measure = move || pods.iter().map(|pod| (pod.uid().clone(), node.log_usage(pod))).collect();
        if let Ok(usage) = self.0.threads.all_logs.run(ALL_LOGS, ALL_LOGS, measure).await {
            return LogUsage(usage);
        }
        let measurements = views.iter().map(|view| self.measure_pod_logs(&view.pod));
        LogUsage(staggered(measurements.collect()).await.into_iter().collect())
    }

    async fn measure_pod_logs(&self, pod: &Pod) -> (PodUid, BTreeMap<String, DiskUsage>) {
        let (uid, node, pod) = (pod.uid(), self.0.clone(), pod.clone());
        let usage = self.0.threads.logs.run(uid.as_str(), uid.as_str(), move || node.log_usage(&pod)).await;
        (uid.clone(), usage.unwrap_or_default())
    }
}

impl Node {
    fn log_usage(&self, pod: &Pod) -> BTreeMap<String, DiskUsage> {
        let names = pod.containers().map(|(_, container)| &container.name);
        names.filter_map(|name| Some((name.clone(), fs::disk_usage(&self.log_dir(pod, name)).ok()?))).collect()
    }
}
