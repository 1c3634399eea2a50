//! The CSI reconciler, which does the job of the kubelet's volume manager for CSI volumes.
//!
//! Three rules make any crash or timeout recoverable. A record reaches the disk before the call that it describes. A
//! record goes only after the call that undoes it has succeeded. And every change to one volume is made under its
//! lock, by a task that outlives the caller.

mod attachment;
mod disk;
mod driver;
mod expand;
mod label;
mod layout;
mod node_info;
mod publish;
mod reconstruct;
mod spec;
mod state;
#[cfg(test)]
mod tests;
mod unpublish;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_host::{Bulkhead, layout::RootDir, standing};
use keelet_model::{
    Failure, Peer, Pod, PodUid,
    event::EventSink,
    meter::{Measurement, Meter, StorageOperation},
    node::NodeObject,
    objects::Objects,
    selinux::ContextMounts,
    storage::{CsiSource, CsiVolumes, Published},
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

pub(crate) use self::disk::HostDisk;
use self::{
    disk::Disk,
    driver::DriverClient,
    layout::{Layout, PodVolume, VolumeId},
    state::ActualState,
};
pub use self::{
    driver::{Usage, VolumeStats},
    layout::attachment_name,
};
use crate::{
    PluginSettings, Wiring,
    registration::PluginHandler,
    registry::PluginRegistry,
    tasks::{Locks, Retries, Wakeups, run_detached},
};

/// How long the agent's start waits for the volumes on disk to be found. A mount that hangs could stall the search.
const RECONSTRUCTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The node's CSI drivers, and the volumes that they have staged and published.
pub struct Csi(Arc<Reconciler>);

struct Reconciler {
    node_name: String,
    sync_frequency: Duration,
    context_mounts: Option<ContextMounts>,
    layout: Layout,
    disk: Arc<dyn Disk>,
    objects: Arc<dyn Objects>,
    node: watch::Receiver<Option<NodeObject>>,
    events: EventSink,
    meter: Meter,
    drivers: PluginRegistry<DriverClient>,
    wakeups: Wakeups,
    volume_locks: Locks<VolumeId>,
    /// Measuring changes nothing, so it has locks of its own: a driver that hangs on it still mounts and unmounts.
    stats_locks: Locks<PodVolume>,
    state: Mutex<ActualState>,
    in_use: watch::Sender<Option<BTreeSet<String>>>,
}

impl Csi {
    pub(crate) async fn recover(settings: &PluginSettings, wiring: &Wiring, disk: Arc<dyn Disk>) -> Self {
        let reconciler = Arc::new(Reconciler {
            node_name: settings.node_name.clone(),
            sync_frequency: settings.sync_frequency.max(Duration::from_secs(1)),
            context_mounts: settings.context_mounts.clone(),
            layout: Layout(RootDir::new(&settings.root_dir)),
            disk,
            objects: wiring.objects.clone(),
            node: wiring.node.clone(),
            events: wiring.events.clone(),
            meter: wiring.meter.clone(),
            drivers: PluginRegistry::new(),
            wakeups: Wakeups::new(wiring.wake.clone()),
            stats_locks: Locks::new(),
            volume_locks: Locks::new(),
            state: Mutex::default(),
            in_use: watch::Sender::new(None),
        });
        let thread = Bulkhead::new(1, RECONSTRUCTION_TIMEOUT);
        if reconciler.reconstruct(&thread).await.is_err() {
            let reconciler = reconciler.clone();
            standing::spawn_finite("the reconstruction of CSI volumes", async move {
                let mut retries = Retries::default();
                while let Err(failure) = reconciler.reconstruct(&thread).await {
                    retries.after_failure("find the CSI volumes on this node", &failure).await;
                }
            });
        }
        Self(reconciler)
    }

    pub(crate) fn handler(&self) -> Arc<dyn PluginHandler> {
        self.0.clone()
    }

    pub(crate) fn keep_node_info(&self) -> impl Future<Output = ()> + use<> {
        node_info::keep_up_to_date(self.0.clone())
    }

    /// For the Node's `status.volumesInUse`. It is `None` until it is known which of the volumes on disk are attached.
    pub fn volumes_in_use(&self) -> watch::Receiver<Option<BTreeSet<String>>> {
        self.0.in_use.subscribe()
    }

    /// Asks the driver about the pod's volume of this name. `None` if that is no published CSI volume, or its driver
    /// does not measure.
    pub async fn volume_stats(&self, pod: &PodUid, name: &str) -> Result<Option<VolumeStats>, Failure> {
        let Some((pod_volume, volume)) = self.0.state.lock().named(pod, name) else { return Ok(None) };
        let driver = self.0.driver(&volume)?;
        let guard = self.0.stats_locks.exclusive(&pod_volume).await;
        if self.0.state.lock().in_place(&pod_volume).is_none() {
            return Ok(None);
        }
        let target = self.0.layout.target(&pod_volume);
        run_detached(async move {
            let _guard = guard;
            driver.stats(&volume, &target).await
        })
        .await
    }
}

#[async_trait]
impl CsiVolumes for Csi {
    async fn publish(&self, pod: &Pod, name: &str, source: CsiSource<'_>) -> Result<Published, Failure> {
        self.0.publish(pod, name, source).await
    }

    fn retry_later(&self, pod: &PodUid) {
        self.0.wakeups.after(pod, "refresh", self.0.sync_frequency);
    }

    async fn unpublish(&self, pod: &PodUid) -> Result<(), Failure> {
        self.0.unpublish(pod).await
    }
}

impl Reconciler {
    /// Takes over the volumes that an earlier run, or the kubelet, left on disk.
    async fn reconstruct(self: &Arc<Self>, thread: &Bulkhead) -> Result<(), Failure> {
        let layout = self.layout.clone();
        let place = layout::text(layout.0.path());
        let found = thread.run(&place, &place, move || reconstruct::node(&layout)).await?.map_err(Failure::failed)?;
        let volumes = self.update(|state| state.recover(found));
        for volume in &volumes {
            self.keep_unstaging(volume);
        }
        if !volumes.is_empty() {
            let this = self.clone();
            tokio::spawn(async move {
                if let Ok(node) = this.node.clone().wait_for(Option::is_some).await
                    && let Some(node) = &*node
                {
                    this.update(|state| state.learn_attachments(node));
                }
            });
        }
        Ok(())
    }

    /// Every change to the state goes through here, which keeps the report of the volumes in use true.
    fn update<T>(&self, change: impl FnOnce(&mut ActualState) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.prune_attachable();
        let in_use = state.in_use();
        if *self.in_use.borrow() != in_use {
            self.in_use.send_replace(in_use);
        }
        result
    }

    fn driver(&self, volume: &VolumeId) -> Result<Arc<DriverClient>, Failure> {
        let name = &volume.driver;
        self.drivers.get(name).ok_or_else(|| {
            Failure::away(
                Peer::CsiDriver,
                format_args!("driver name {name} not found in the list of registered CSI drivers"),
            )
        })
    }

    /// Records an operation that has just ended. A pod can name any driver, so only a registered one becomes a label.
    fn measure(&self, volume: &VolumeId, operation: StorageOperation, migrated: bool, began: Instant, failed: bool) {
        let mut plugin = "kubernetes.io/csi".to_owned();
        if self.drivers.get(&volume.driver).is_some() {
            plugin = format!("{plugin}:{}", volume.driver);
        }
        self.meter.record(Measurement::Storage { plugin: &plugin, operation, migrated, failed, took: began.elapsed() });
    }

    /// Wakes the pod when the volume's driver registers, or registers anew.
    fn wake_on_registration(&self, pod: &PodUid, volume: &VolumeId, known: Option<Arc<DriverClient>>) {
        self.wakeups.set(pod, &format!("driver {}", volume.driver), self.drivers.successor(&volume.driver, known));
    }
}
