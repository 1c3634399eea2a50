//! `/metrics/resource`, which metrics-server reads.

use std::collections::BTreeSet;

use keelet_host::cgroup::{Cgroup, Swap};
use keelet_model::{Failure, Timestamp, observation::ContainerInstance, usage::ContainerStats, view::PodView};

use crate::{
    Node, Stats,
    runtime::Containers,
    text::{Family, Labels, NO_LABELS, Text, counter, gauge, seconds},
};

const NODE: [Family; 3] = [
    counter("node_cpu_usage_seconds_total", "CPU time used by the node, in core-seconds."),
    gauge("node_memory_working_set_bytes", "Working set of the node."),
    gauge("node_swap_usage_bytes", "Swap used by the node."),
];
const POD: [Family; 3] = [
    counter("pod_cpu_usage_seconds_total", "CPU time used by the pod, in core-seconds."),
    gauge("pod_memory_working_set_bytes", "Working set of the pod."),
    gauge("pod_swap_usage_bytes", "Swap used by the pod."),
];
const CONTAINER: [Family; 4] = [
    counter("container_cpu_usage_seconds_total", "CPU time used by the container, in core-seconds."),
    gauge("container_memory_working_set_bytes", "Working set of the container."),
    gauge("container_swap_usage_bytes", "Swap used by the container."),
    gauge("container_swap_limit_bytes", "Swap that the container may use."),
];
const START_TIME: Family = gauge("container_start_time_seconds", "When the container started, in Unix time.");
const SCRAPE_ERROR: Family = gauge("resource_scrape_error", "1 if the node's own figures could not be read.");

struct Row {
    labels: Labels,
    unix_millis: i64,
    /// In the order of the families.
    values: [Option<f64>; 4],
}

impl Row {
    fn new(labels: Labels, cpu_nanos: Option<u64>, working_set: Option<u64>, swap: Option<Swap>) -> Self {
        let bytes = [working_set, swap.map(|swap| swap.usage_bytes), swap.and_then(|swap| swap.limit_bytes)];
        let [working_set, swap, swap_limit] = bytes.map(|bytes| bytes.map(|bytes| bytes as f64));
        let values = [cpu_nanos.map(seconds), working_set, swap, swap_limit];
        Self { labels, unix_millis: Timestamp::now().as_millisecond(), values }
    }

    /// metrics-server works out rates from the timestamps, so this one is the runtime's.
    fn reported(labels: Labels, stats: &ContainerStats) -> Self {
        let row = Self::new(labels, stats.cpu_nanos, stats.working_set_bytes, None);
        Self { unix_millis: stats.measured_at.map_or(row.unix_millis, Timestamp::as_millisecond), ..row }
    }

    fn read(labels: Labels, cgroup: &Cgroup) -> Self {
        let cgroup = cgroup.held_open();
        let memory = cgroup.memory();
        let swap = memory.and_then(|memory| cgroup.swap(&memory));
        Self::new(labels, cgroup.cpu_nanos(), memory.map(|memory| memory.working_set_bytes), swap)
    }
}

impl Stats {
    /// `/metrics/resource`
    pub async fn resource_metrics(&self) -> Result<String, Failure> {
        let pods = self.pods().await;
        let from_runtime = self.runtime_containers_if_needed(&pods).await;
        self.read("/metrics/resource", move |node| node.resource_metrics(&pods, &from_runtime)).await
    }
}

impl Node {
    fn resource_metrics(&self, views: &[PodView], from_runtime: &Containers) -> String {
        let node = Row::read(Labels::default(), &self.cgroups().at("/"));
        let unreadable = node.values.iter().take(2).any(Option::is_none);
        let (mut pods, mut containers, mut text) = (Vec::new(), Vec::new(), Text::default());

        // These series have no UID. Of two pods with one name, the newer is shown.
        let mut live: Vec<_> = views.iter().filter_map(|view| self.live_pod(view)).collect();
        live.sort_by_key(|pod| std::cmp::Reverse(pod.sandbox.created_at));
        let mut names = BTreeSet::new();
        for pod in live.iter().filter(|pod| names.insert(pod.view.pod.full_name())) {
            let (namespace, name) = (("namespace", pod.view.pod.namespace()), ("pod", pod.view.pod.name()));
            let labels = Labels::new(&[namespace, name]);
            pods.push(match &pod.cgroup {
                Some(cgroup) => Row::read(labels, cgroup),
                None => Row::new(labels, pod.total(Cgroup::cpu_nanos), pod.working_set_bytes(), None),
            });
            let mut begin = |instance: &ContainerInstance| {
                let labels = Labels::new(&[("container", &instance.name), namespace, name]);
                if let Some(started) = instance.started_at {
                    text.sample(&START_TIME, &labels, started.as_millisecond() as f64 / 1e3);
                }
                labels
            };
            for (instance, cgroup) in &pod.containers {
                containers.push(Row::read(begin(instance), cgroup));
            }
            for instance in &pod.without_cgroup {
                if let Some(stats) = from_runtime.get(&instance.id) {
                    containers.push(Row::reported(begin(instance), stats));
                }
            }
        }
        for (families, rows) in [(&CONTAINER[..], containers), (&POD, pods), (&NODE, vec![node])] {
            for (index, family) in families.iter().enumerate() {
                for row in &rows {
                    if let Some(Some(value)) = row.values.get(index) {
                        text.line(family, "", [&row.labels, NO_LABELS], value, Some(row.unix_millis));
                    }
                }
            }
        }
        text.sample(&SCRAPE_ERROR, NO_LABELS, u8::from(unreadable));
        text.finish()
    }
}
