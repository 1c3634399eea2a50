//! `/metrics/resource`, which metrics-server reads.

use std::{cmp::Reverse, collections::BTreeSet};

use keelet_host::cgroup::{Cgroup, Swap};
use keelet_model::{
    ContainerId, Failure, Timestamp, observation::ContainerInstance, usage::ContainerStats, view::PodView,
};

use crate::{
    Node, Stats,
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

/// What the cgroups say.
#[derive(Default)]
struct Reading {
    /// It begins with the containers' start times.
    text: Text,
    pods: Vec<Row>,
    containers: Vec<Row>,
    /// Only the runtime can measure these.
    without_cgroup: Vec<(ContainerId, Labels)>,
}

impl Stats {
    /// `/metrics/resource`
    pub async fn resource_metrics(&self) -> Result<String, Failure> {
        let views = self.pods().await;
        let read = move |node: &Node| (Row::read(Labels::default(), &node.cgroups().at("/")), node.read_pods(views));
        let (node, Reading { mut text, pods, mut containers, without_cgroup }) =
            self.read("/metrics/resource", read).await?;
        if !without_cgroup.is_empty() {
            let from_runtime = self.runtime_containers().await;
            let reported = |(id, labels)| Some(Row::reported(labels, from_runtime.get(&id)?));
            containers.extend(without_cgroup.into_iter().filter_map(reported));
        }
        let unreadable = node.values.iter().take(2).any(Option::is_none);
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
        Ok(text.finish())
    }
}

impl Node {
    fn read_pods(&self, mut views: Vec<PodView>) -> Reading {
        let mut reading = Reading::default();
        // These series have no UID. Of two pods with one name, the newer is shown.
        views.sort_by_cached_key(|view| Reverse(view.observation.latest_sandbox().map(|sandbox| sandbox.created_at)));
        let mut names = BTreeSet::new();
        for pod in self.live_pods(&views).filter(|pod| names.insert(pod.view.pod.full_name())) {
            let (namespace, name) = (("namespace", pod.view.pod.namespace()), ("pod", pod.view.pod.name()));
            let labels = Labels::new(&[namespace, name]);
            reading.pods.push(match &pod.cgroup {
                Some(cgroup) => Row::read(labels, cgroup),
                None => Row::new(labels, pod.total(Cgroup::cpu_nanos), pod.working_set_bytes(), None),
            });
            let mut begin = |instance: &ContainerInstance| {
                let labels = Labels::new(&[("container", &instance.name), namespace, name]);
                if let Some(started) = instance.started_at {
                    reading.text.sample(&START_TIME, &labels, started.as_millisecond() as f64 / 1e3);
                }
                labels
            };
            for (instance, cgroup) in &pod.containers {
                reading.containers.push(Row::read(begin(instance), cgroup));
            }
            for instance in &pod.without_cgroup {
                reading.without_cgroup.push((instance.id.clone(), begin(instance)));
            }
        }
        reading
    }
}
