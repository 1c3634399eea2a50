//! Containers' writable layers, which cAdvisor reports under CRI-O and under no other runtime.

use std::sync::Arc;

use keelet_model::{ContainerId, items, usage::Filesystem, view::PodView};

use crate::{Stats, disks::Disks, runtime::Containers};

#[derive(Default)]
pub(crate) struct Layers {
    disk: Option<Filesystem>,
    containers: Arc<Containers>,
}

impl Stats {
    pub(crate) async fn layers(&self, pods: &[PodView], disks: &Disks) -> Layers {
        let mut statuses = pods.iter().flat_map(|view| items(&view.status.container_statuses));
        if !statuses.any(|status| status.container_id.as_ref().is_some_and(|id| id.starts_with("cri-o://"))) {
            return Layers::default();
        }
        Layers { disk: disks.containers, containers: self.runtime_containers().await }
    }
}

impl Layers {
    /// The disk that the layer is on, with only the layer counted as used.
    pub(crate) fn of(&self, container: &ContainerId) -> Option<Filesystem> {
        let layer = self.containers.get(container)?.writable_layer?;
        Some(Filesystem { used_bytes: layer.bytes, inodes: None, ..self.disk? })
    }
}
