//! The node's plugins: their registration, CSI volumes, device plugins, DRA drivers, and the pod-resources API.
//!
//! This crate does the work when the core asks, and says when asking again is worthwhile. With no plugins it has no
//! timers, and makes no API calls beyond creating the CSINode.
//!
//! | task | lasts | reports through |
//! | --- | --- | --- |
//! | the watch on `plugins_registry` | as long as [`Plugins`] | |
//! | one for each plugin | as long as its socket | an `mpsc` of `DeviceUpdate`, for a device plugin |
//! | the two `kubelet.sock` servers | as long as [`Plugins`] | |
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
mod proto;
mod registration;
mod registry;
mod tasks;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use keelet_model::{PodUid, device::DeviceUpdate, event::EventSink, node::NodeObject, objects::Objects};
use tokio::sync::{mpsc::UnboundedSender, watch};
use tokio_util::task::AbortOnDropHandle;

pub use crate::{
    cluster::Api,
    csi::{Csi, Usage, VolumeStats},
    devices::DevicePlugins,
    dra::Dra,
    pod_resources::{AssignedPod, Assignments},
};
use crate::{files::Checkpoint, pod_resources::Lister, registration::Registrar};

#[derive(Clone, Debug)]
pub struct PluginSettings {
    pub node_name: String,
    /// `--root-dir`, as an absolute path.
    pub root_dir: PathBuf,
    /// The kubelet uses `/var/lib/kubelet/device-plugins`, whatever its root directory.
    pub device_plugin_dir: PathBuf,
    /// `syncFrequency`: how often a volume is republished, and an unfinished expansion is looked at.
    pub sync_frequency: Duration,
}

/// What connects the plugins to the rest of the agent.
#[derive(Clone)]
pub struct Wiring {
    /// `None` on a standalone node.
    pub api: Option<Arc<dyn Api>>,
    /// For service-account tokens. `None` on a standalone node.
    pub objects: Option<Arc<dyn Objects>>,
    pub node: watch::Receiver<Option<NodeObject>>,
    /// Gets a pod's UID when publishing, withdrawing, preparing or unpreparing is worth another call.
    pub wake: UnboundedSender<PodUid>,
    pub device_updates: UnboundedSender<DeviceUpdate>,
    pub events: EventSink,
    pub assignments: Arc<dyn Assignments>,
}

/// Dropping this stops registration and the servers.
pub struct Plugins {
    pub csi: Arc<Csi>,
    pub devices: Arc<DevicePlugins>,
    pub dra: Dra,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Plugins {
    /// Recovers what is on disk, and waits for no plugin or server. A socket that cannot be served is logged.
    pub async fn start(settings: PluginSettings, wiring: Wiring) -> Self {
        let root = &settings.root_dir;
        let csi = Csi::recover(&settings, &wiring, Arc::new(csi::HostDisk)).await;
        let checkpoint = Checkpoint::new(root.join("dra_manager_state"));
        let dra = Dra::new(checkpoint.load(dra::decode).await, Arc::new(checkpoint), &wiring);
        let devices = DevicePlugins::new(settings.device_plugin_dir.clone(), wiring.device_updates.clone());

        let registrars: [(_, Arc<dyn Registrar>); 3] =
            [("CSIPlugin", csi.registrar()), ("DRAPlugin", dra.registrar()), ("DevicePlugin", devices.clone())];
        let mut tasks = vec![tasks::spawn(registration::watch(root.join("plugins_registry"), registrars.into()))];
        if wiring.api.is_some() {
            tasks.push(tasks::spawn(csi.keep_node_listed()));
            tasks.push(tasks::spawn(dra.wipe_stale_slices(&settings)));
        }

        // Drivers mount this directory with a hostPath that must exist.
        if let Err(error) = files::make_dir(&root.join("plugins")) {
            tracing::error!("{error}");
        }
        let lister = Arc::new(Lister { assignments: wiring.assignments, dra: dra.clone() });
        let servers = [
            ("device plugins cannot register", devices.listen()),
            ("the pod-resources API is not served", grpc::listen(&root.join("pod-resources/kubelet.sock"), lister)),
        ];
        for (consequence, server) in servers {
            tasks.extend(server.inspect_err(|error| tracing::error!("{consequence}: {error}")));
        }
        Self { csi: Arc::new(csi), devices, dra, _tasks: tasks }
    }
}

impl Wiring {
    fn api_or_standalone(&self) -> Arc<dyn Api> {
        self.api.clone().unwrap_or_else(|| Arc::new(cluster::Standalone))
    }
}
