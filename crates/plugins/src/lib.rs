//! The node's plugins: their registration, CSI volumes, device plugins, DRA drivers, the pod-resources API and the Pods API.
//!
//! This crate does the work when the core asks, and says when asking again is worthwhile. CSI is the exception: it is a
//! second reconciler, like the kubelet's volume manager. It keeps its own actual state of staged and published volumes,
//! rebuilds that from the disk at start, and by itself retries unstaging a volume that no pod has any more. The core
//! sees a pod's volumes only as set up or torn down.
//!
//! It owns the sockets in `pod-resources`, `pods-api` and `device-plugins`, the device and DRA checkpoints,
//! and CSI's `vol_data.json` files. It may not choose devices, decide when a pod gets or loses a volume or claim, delete
//! a volume's content, or reach the API server other than through [`Objects`]. With no plugins it has no timers, and
//! makes no API calls beyond creating the CSINode.
//!
//! | task | lasts | reports through |
//! | --- | --- | --- |
//! | the watch on `plugins_registry` | as long as [`Plugins`] | |
//! | one for each plugin | as long as its socket | an `mpsc` of `DeviceUpdate`, for a device plugin, or of `ClaimHealth` |
//! | one server for each of those sockets | as long as [`Plugins`] | |
//! | the CSINode writer, and the ResourceSlice wiper | as long as [`Plugins`] | |
//! | one for each operation on a volume or claim | until its calls end | a `watch` of the volumes in use |
//! | one for each staged volume that has no pod | until it is unstaged | the same |
//! | one for each thing that a pod waits for | until it comes, or the pod goes | an `mpsc` of `PodUid` |

#![forbid(unsafe_code)]

mod cluster;
mod csi;
mod devices;
mod dra;
mod files;
mod grpc;
mod pod_resources;
mod pods_api;
mod proto;
mod registration;
mod registry;
mod tasks;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use keelet_host::layout::RootDir;
use keelet_model::{
    PodUid,
    device::{ClaimHealth, DeviceUpdate},
    event::EventSink,
    meter::Meter,
    node::NodeObject,
    objects::Objects,
    selinux::ContextMounts,
};
use tokio::sync::{mpsc::UnboundedSender, watch};

pub use crate::{
    csi::{Csi, Usage, VolumeStats, attachment_name},
    devices::DevicePlugins,
    dra::{Dra, resource_claim_names},
    pod_resources::{AssignedPod, Assignments},
    pods_api::{LocalPod, LocalPods},
    registration::Registrations,
};
use crate::{
    files::Checkpoint, pod_resources::Lister, pods_api::PodsService, registration::PluginHandler, tasks::Standing,
};

/// What the plugins need of the configuration.
#[derive(Clone, Debug)]
pub struct PluginSettings {
    /// The name of the Node and of its CSINode.
    pub node_name: String,
    /// `--root-dir`, as an absolute path.
    pub root_dir: PathBuf,
    /// The kubelet uses `/var/lib/kubelet/device-plugins`, whatever its root directory.
    pub device_plugin_dir: PathBuf,
    /// `syncFrequency`: how often a volume is republished, and an unfinished expansion is looked at.
    pub sync_frequency: Duration,
    /// Whether DRA drivers are asked for the health of their devices.
    pub device_health: bool,
    /// Whether the API server can be expected to have ResourceSlices.
    pub resource_slices: bool,
    /// `None` on a node without SELinux.
    pub context_mounts: Option<ContextMounts>,
}

/// What connects the plugins to the rest of the agent.
#[derive(Clone)]
pub struct Wiring {
    /// The API server.
    pub objects: Arc<dyn Objects>,
    /// The Node object. It stays `None` on a standalone node.
    pub node: watch::Receiver<Option<NodeObject>>,
    /// Gets a pod's UID when publishing, unpublishing, preparing or unpreparing is worth another call.
    pub wake: UnboundedSender<PodUid>,
    /// Gets each change in what a device plugin offers.
    pub device_updates: UnboundedSender<DeviceUpdate>,
    /// Gets each change in the health of the devices in a pod's claims.
    pub claim_health: UnboundedSender<ClaimHealth>,
    /// For the metrics.
    pub meter: Meter,
    /// For events about pods.
    pub events: EventSink,
    /// For the pod-resources API.
    pub assignments: Arc<dyn Assignments>,
    /// For the Pods API, which is not served without it.
    pub local_pods: Option<Arc<dyn LocalPods>>,
}

/// Dropping this stops registration and the servers.
pub struct Plugins {
    /// CSI drivers and their volumes.
    pub csi: Arc<Csi>,
    /// Device plugins.
    pub devices: Arc<DevicePlugins>,
    /// DRA drivers and their claims.
    pub dra: Dra,
    /// For `keeletctl node`.
    pub registrations: Registrations,
    _tasks: Vec<Standing>,
}

impl Plugins {
    /// Recovers what is on disk, and waits for no plugin or server. A socket that cannot be served is logged.
    pub async fn start(settings: PluginSettings, wiring: Wiring) -> Self {
        let root = RootDir::new(&settings.root_dir);
        let csi = Csi::recover(&settings, &wiring, Arc::new(csi::HostDisk::default())).await;
        let checkpoint = Checkpoint::new(root.dra_state());
        let dra = Dra::new(checkpoint.load(dra::decode).await, Arc::new(checkpoint), &settings, &wiring);
        let devices = DevicePlugins::new(settings.device_plugin_dir.clone(), &wiring);

        let handlers: [(_, Arc<dyn PluginHandler>); 3] =
            [("CSIPlugin", csi.handler()), ("DRAPlugin", dra.handler()), ("DevicePlugin", devices.clone())];
        let registrations = Registrations::default();
        let watcher = registration::watch(root.plugins_registry(), handlers.into(), registrations.clone());
        let mut tasks = vec![
            Standing::spawn("the plugin watcher", watcher),
            Standing::spawn("the CSINode writer", csi.keep_node_info()),
            Standing::spawn("the ResourceSlice wiper", dra.wipe_stale_slices(&settings, wiring.node.clone())),
        ];

        // Drivers mount this directory with a hostPath that must exist.
        if let Err(error) = files::make_dir(&root.plugins()) {
            tracing::error!("{error}");
        }
        let lister = Arc::new(Lister { assignments: wiring.assignments, dra: dra.clone(), meter: wiring.meter });
        let servers = [
            ("device plugins cannot register", devices.listen()),
            ("the pod-resources API is not served", grpc::listen(&root.pod_resources_socket(), lister)),
        ];
        let pods_api = wiring.local_pods.map(|pods| {
            ("the Pods API is not served", grpc::listen(&root.pods_api_socket(), Arc::new(PodsService(pods))))
        });
        for (consequence, server) in servers.into_iter().chain(pods_api) {
            match server {
                Ok(server) => tasks.push(server),
                Err(error) => tracing::error!("{consequence}: {error}"),
            }
        }
        Self { csi: Arc::new(csi), devices, dra, registrations, _tasks: tasks }
    }
}
