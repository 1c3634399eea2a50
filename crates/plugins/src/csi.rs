//! CSI volumes.
//!
//! Three rules make any crash or timeout recoverable. A record reaches the disk before the call that it describes. A
//! record goes only after the call that undoes it has succeeded. And all that is done to one volume is done under its
//! lock, by a task that outlives the caller.

mod disk;
mod driver;
mod expand;
mod layout;
mod ledger;
mod listing;
mod plan;
mod publish;
mod survey;
#[cfg(test)]
mod tests;
mod withdraw;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_model::{
    Failure, Pod, PodUid,
    event::EventSink,
    node::NodeObject,
    objects::Objects,
    storage::{CsiSource, CsiVolumes, Published},
};
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::disk::HostDisk;
pub use self::driver::{Usage, VolumeStats};
use self::{
    disk::Disk,
    driver::DriverClient,
    layout::{Layout, VolumeId},
    ledger::Ledger,
};
use crate::{
    Api, PluginSettings, Wiring,
    registration::Registrar,
    registry::PluginRegistry,
    tasks::{Backoff, Locks, Reminders, to_the_end},
};

/// The node's CSI drivers, and the volumes that they have staged and published.
pub struct Csi(Arc<Volumes>);

struct Volumes {
    node_name: String,
    sync_frequency: Duration,
    layout: Layout,
    disk: Arc<dyn Disk>,
    api: Arc<dyn Api>,
    objects: Option<Arc<dyn Objects>>,
    node: watch::Receiver<Option<NodeObject>>,
    events: EventSink,
    drivers: PluginRegistry<DriverClient>,
    reminders: Reminders,
    /// Taken before a volume's lock. A withdrawal holds it alone, and so comes after every publication under way.
    pod_locks: Locks<PodUid>,
    volume_locks: Locks<VolumeId>,
    ledger: Mutex<Ledger>,
    in_use: watch::Sender<Option<BTreeSet<String>>>,
}

impl Csi {
    pub(crate) async fn recover(settings: &PluginSettings, wiring: &Wiring, disk: Arc<dyn Disk>) -> Self {
        let volumes = Arc::new(Volumes {
            node_name: settings.node_name.clone(),
            sync_frequency: settings.sync_frequency.max(Duration::from_secs(1)),
            layout: Layout(settings.root_dir.as_path().into()),
            disk,
            api: wiring.api_or_standalone(),
            objects: wiring.objects.clone(),
            node: wiring.node.clone(),
            events: wiring.events.clone(),
            drivers: PluginRegistry::new(),
            reminders: Reminders::new(wiring.wake.clone()),
            pod_locks: Locks::new(),
            volume_locks: Locks::new(),
            ledger: Mutex::default(),
            in_use: watch::Sender::new(None),
        });
        if volumes.survey().await.is_err() {
            let volumes = volumes.clone();
            tokio::spawn(async move {
                let mut backoff = Backoff::default();
                while let Err(failure) = volumes.survey().await {
                    backoff.pause("find the CSI volumes on this node", &failure).await;
                }
            });
        }
        Self(volumes)
    }

    pub(crate) fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.clone()
    }

    pub(crate) fn keep_node_listed(&self) -> impl Future<Output = ()> + use<> {
        listing::keep_listed(self.0.clone())
    }

    /// For the Node's `status.volumesInUse`. It is `None` until it is known which of the volumes on disk are attached.
    pub fn volumes_in_use(&self) -> watch::Receiver<Option<BTreeSet<String>>> {
        self.0.in_use.subscribe()
    }

    /// Asks the driver about the pod's volume of this name. `None` if that is no published CSI volume, or its driver
    /// does not measure.
    pub async fn volume_stats(&self, pod: &PodUid, name: &str) -> Result<Option<VolumeStats>, Failure> {
        let Some((slot, volume)) = self.0.ledger.lock().named(pod, name) else { return Ok(None) };
        let driver = self.0.driver(&volume)?;
        let turn = self.0.volume_locks.alone(&volume).await;
        if self.0.ledger.lock().in_place(&slot).is_none() {
            return Ok(None);
        }
        let target = self.0.layout.target(&slot);
        to_the_end(async move {
            let _turn = turn;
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

    async fn withdraw(&self, pod: &PodUid) -> Result<(), Failure> {
        self.0.withdraw(pod).await
    }
}

impl Volumes {
    /// Takes over the volumes that an earlier run, or the kubelet, left on disk.
    async fn survey(self: &Arc<Self>) -> Result<(), Failure> {
        let layout = self.layout.clone();
        let found = keelet_host::blocking_io(move || survey::node(&layout)).await?;
        let volumes = self.update(|ledger| ledger.recover(found));
        for volume in &volumes {
            self.sweep(volume);
        }
        if !volumes.is_empty() {
            let this = self.clone();
            tokio::spawn(async move {
                if let Ok(node) = this.node.clone().wait_for(Option::is_some).await {
                    node.iter().for_each(|node| this.update(|ledger| ledger.learn_attachments(node)));
                }
            });
        }
        Ok(())
    }

    /// Every change to the ledger goes through here, which keeps the report of the volumes in use true.
    fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        let in_use = ledger.in_use();
        self.in_use.send_if_modified(|reported| std::mem::replace(reported, in_use) != *reported);
        result
    }

    fn driver(&self, volume: &VolumeId) -> Result<Arc<DriverClient>, Failure> {
        let name = &volume.driver;
        self.drivers.get(name).ok_or_else(|| {
            Failure::unavailable(format_args!("driver name {name} not found in the list of registered CSI drivers"))
        })
    }

    /// Wakes the pod when the volume's driver registers, or registers anew.
    fn remind_of_driver(&self, pod: &PodUid, volume: &VolumeId, known: Option<Arc<DriverClient>>) {
        self.reminders.set(pod, &format!("driver {}", volume.driver), self.drivers.successor(&volume.driver, known));
    }
}
