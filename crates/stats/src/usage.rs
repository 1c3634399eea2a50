//! The readings that eviction needs.

use std::collections::BTreeMap;

use keelet_host::{cgroup::MemoryScope, fs, machine};
use keelet_model::{
    PodUid,
    usage::{ContainerUsage, DiskUsage, NodeUsage, PodUsage},
    view::PodView,
};

use crate::{
    Node, Stats,
    disks::{LOCATION_AGE, Layers},
    volumes::{Mounted, mounted},
};

impl Stats {
    /// A few small files and three `statvfs`. The runtime is asked where its filesystems are every five minutes.
    pub async fn node_usage(&self) -> NodeUsage {
        let runtime = self.runtime_filesystems(LOCATION_AGE).await;
        let usage = self.blocking(move |node| {
            let disks = node.disks(&runtime);
            NodeUsage {
                memory: node.cgroups().available_memory(MemoryScope::Node),
                pods_memory: node.cgroups().available_memory(MemoryScope::Pods),
                node_fs: disks.node,
                image_fs: disks.images,
                container_fs: disks.containers,
                pids: machine::pids(&node.settings.host_root),
            }
        });
        usage.await.unwrap_or_default()
    }

    /// `with_disk` walks these pods' logs and local volumes now, and asks the runtime for their writable layers.
    pub async fn pod_usage(&self, pods: Vec<PodView>, with_disk: bool) -> BTreeMap<PodUid, PodUsage> {
        let layers = if with_disk && !pods.is_empty() { Some(self.writable_layers().await) } else { None };
        let usage = self.blocking(move |node| {
            pods.iter().map(|view| (view.pod.uid().clone(), node.pod_usage(view, layers.as_ref()))).collect()
        });
        usage.await.unwrap_or_default()
    }
}

impl Node {
    /// The writable layer and the logs of each container that has either, whether it runs or not.
    pub(crate) fn container_disks(&self, view: &PodView, layers: &Layers) -> BTreeMap<String, ContainerUsage> {
        let measured = view.pod.containers().map(|(_, container)| {
            let writable_layer =
                view.observation.latest_instance(&container.name).and_then(|instance| layers.get(&instance.id));
            let logs = self.logs(&view.pod, &container.name);
            (container.name.clone(), ContainerUsage { writable_layer: writable_layer.copied(), logs })
        });
        measured.filter(|(_, usage)| *usage != ContainerUsage::default()).collect()
    }

    fn pod_usage(&self, view: &PodView, layers: Option<&Layers>) -> PodUsage {
        let mut usage = PodUsage::default();
        if let Some(pod) = self.live_pod(view) {
            usage.working_set_bytes = pod.working_set_bytes();
            usage.processes = pod.processes();
        }
        if let Some(layers) = layers {
            usage.containers = self.container_disks(view, layers);
            usage.local_volumes = walk_volumes(view, |volume| volume.is_on_node_disk());
            usage.memory_volumes = walk_volumes(view, |volume| volume.medium() == Some("Memory"));
        }
        usage
    }
}

fn walk_volumes(view: &PodView, wanted: fn(&Mounted<'_>) -> bool) -> BTreeMap<String, DiskUsage> {
    let walk = |volume: Mounted<'_>| Some((volume.spec.name.clone(), fs::disk_usage(volume.path).ok()?));
    mounted(view).filter(wanted).filter_map(walk).collect()
}
