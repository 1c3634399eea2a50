//! The readings that eviction needs. What cannot be read is marked as unknown, and never given as zero.

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    time::{Duration, Instant},
};

use keelet_host::{
    cgroup::{Cgroup, MemoryScope, Resource, Stall},
    fs, machine,
};
use keelet_model::{
    Failure, PodUid, Timestamp,
    observation::{ContainerInstance, InstanceState},
    usage::{ContainerUsage, DiskUsage, NodeUsage, PodStalls, PodUsage},
    view::PodView,
};
use parking_lot::Mutex;

use crate::{
    Node, Stats,
    runtime::{Containers, LOCATION_AGE},
    threads::{WALK_TIMEOUT, staggered},
    volumes::mounted,
};

/// How long the result of a slow walk stands in for the next one.
const SLOW_WALK_AGE: Duration = Duration::from_secs(60);
/// Runtimes give zero for a layer until they have first measured it, which they do within this time.
const FIRST_LAYER_MEASUREMENT: Duration = Duration::from_secs(30);

/// The results of walks that ended after their caller had given up, and when each did. Without them, a pod with
/// millions of files would never be measured.
#[derive(Default)]
pub(crate) struct SlowWalks(Mutex<BTreeMap<PodUid, (Instant, PodUsage)>>);

impl Stats {
    /// A few small files and the node's filesystems. The runtime is asked where its own are every five minutes.
    pub async fn node_usage(&self) -> Result<NodeUsage, Failure> {
        let disks = self.disks(&self.runtime_filesystems(LOCATION_AGE).await).await;
        self.read("the node's usage", move |node| NodeUsage {
            active_cache: node.active_cache(MemoryScope::Node),
            pods_active_cache: node.active_cache(MemoryScope::Pods),
            pods_stalled: node
                .memory_stall(node.cgroups().all_pods().as_ref())
                .map(|it| Duration::from_micros(it.total_us)),
            memory: node.cgroups().available_memory(MemoryScope::Node),
            pods_memory: node.cgroups().available_memory(MemoryScope::Pods),
            node_fs: disks.node,
            image_fs: disks.images,
            container_fs: disks.containers,
            pids: machine::pids(&node.settings.host_root),
        })
        .await
    }

    /// The pods' memory and processes. It touches no volume, so no mount can hold it up.
    pub async fn pod_cgroup_usage(&self, pods: Vec<PodView>) -> Result<BTreeMap<PodUid, PodUsage>, Failure> {
        self.read("the pods' cgroups", move |node| {
            pods.iter().map(|view| (view.pod.uid().clone(), node.cgroup_usage(view))).collect()
        })
        .await
    }

    /// Walks these pods' logs and local volumes now, each pod by itself, and asks the runtime for their writable
    /// layers.
    pub async fn pod_disk_usage(&self, pods: &[PodView]) -> BTreeMap<PodUid, PodUsage> {
        self.0.slow_walks.0.lock().retain(|_, (ended, _)| ended.elapsed() < SLOW_WALK_AGE);
        let walks = staggered(pods.iter().map(|view| self.walk(view)).collect());
        let (containers, walked) = tokio::join!(self.runtime_containers(), walks);
        let mut all = BTreeMap::new();
        for (view, mut usage) in walked {
            add_layers(&mut usage, view, &containers);
            all.insert(view.pod.uid().clone(), usage);
        }
        all
    }

    async fn walk<'a>(&self, view: &'a PodView) -> (&'a PodView, PodUsage) {
        let uid = view.pod.uid();
        let (node, own_view) = (self.0.clone(), view.clone());
        let asked = Instant::now();
        let walk = move || {
            let usage = node.file_usage(&own_view);
            if asked.elapsed() >= WALK_TIMEOUT {
                node.slow_walks.0.lock().insert(own_view.pod.uid().clone(), (Instant::now(), usage.clone()));
            }
            usage
        };
        let walked = self.0.threads.local_storage.run(uid.as_str(), uid.as_str(), walk).await;
        let usage = walked.unwrap_or_else(|error| {
            tracing::debug!(%error, pod = %view.pod.full_name(), "cannot measure the pod's local storage");
            let last = self.0.slow_walks.0.lock().get(uid).map(|(_, usage)| usage.clone());
            last.unwrap_or(PodUsage { files_unknown: true, ..PodUsage::default() })
        });
        (view, usage)
    }
}

impl Node {
    fn active_cache(&self, scope: MemoryScope) -> u64 {
        let cgroup = self.cgroups().of_scope(scope).filter(|_| self.settings.memory_stalls);
        cgroup.and_then(|cgroup| cgroup.memory()).map_or(0, |memory| memory.active_file_bytes)
    }

    fn memory_stall(&self, cgroup: Option<&Cgroup>) -> Option<Stall> {
        Some(cgroup.filter(|_| self.settings.memory_stalls)?.pressure(Resource::Memory)?.some)
    }

    fn cgroup_usage(&self, view: &PodView) -> PodUsage {
        let Some(pod) = self.live_pod(view) else {
            return PodUsage { working_set_bytes: Some(0), processes: Some(0), ..PodUsage::default() };
        };
        let containers = pod.containers.iter();
        let memory_stalls = |cgroup: &Cgroup| {
            let time = Duration::from_micros(self.memory_stall(Some(cgroup))?.total_us);
            let memory = cgroup.memory()?;
            Some(PodStalls {
                time,
                limit_hits: cgroup.memory_details(&memory).limit_hits?,
                usage_bytes: memory.usage_bytes,
            })
        };
        PodUsage {
            memory_stalls: pod.cgroup.as_ref().and_then(memory_stalls),
            working_set_bytes: pod.working_set_bytes(),
            container_working_sets: containers
                .filter_map(|(instance, cgroup)| Some((instance.name.clone(), cgroup.memory()?.working_set_bytes)))
                .collect(),
            processes: pod.processes(),
            ..PodUsage::default()
        }
    }

    /// The pod's logs and volumes. A directory that is absent holds nothing.
    fn file_usage(&self, view: &PodView) -> PodUsage {
        let mut files_unknown = false;
        let mut walk = |path: &Path| match fs::disk_usage(path) {
            Ok(used) => Some(used),
            Err(error) => {
                files_unknown |= error.kind() != io::ErrorKind::NotFound;
                None
            }
        };
        let mut usage = PodUsage::default();
        for instance in latest_instances(view) {
            let logs = walk(&self.log_dir(&view.pod, &instance.name));
            let container = ContainerUsage { logs, ..ContainerUsage::default() };
            usage.containers.insert(instance.name.clone(), container);
        }
        for volume in mounted(view) {
            let volumes = match volume.medium() {
                Some("Memory") => &mut usage.memory_volumes,
                _ if volume.is_on_node_disk() => &mut usage.local_volumes,
                _ => continue,
            };
            if let Some(used) = walk(volume.path) {
                volumes.insert(volume.spec.name.clone(), used);
            }
        }
        PodUsage { files_unknown, ..usage }
    }
}

fn latest_instances(view: &PodView) -> impl Iterator<Item = &ContainerInstance> {
    view.pod.containers().filter_map(|(_, container)| view.observation.latest_instance(&container.name))
}

/// Fills in each container's writable layer, and whether it is running.
fn add_layers(usage: &mut PodUsage, view: &PodView, containers: &Containers) {
    for instance in latest_instances(view) {
        let layer = containers.get(&instance.id).and_then(|stats| stats.writable_layer);
        let is_running = instance.state == InstanceState::Running;
        let is_new = instance.started_at.is_some_and(|started| Timestamp::now() - FIRST_LAYER_MEASUREMENT < started);
        usage.layers_unknown |= match layer {
            // Not every runtime lists the containers that have exited, so only an empty list says nothing of those.
            None => is_running || containers.is_empty(),
            Some(layer) => is_running && is_new && layer == DiskUsage::default(),
        };
        let container = usage.containers.entry(instance.name.clone()).or_default();
        container.writable_layer = layer;
        container.is_running = is_running;
    }
}
