//! Unpublishing and unstaging.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use keelet_model::{Failure, PodUid};
use tokio::time::Instant;

use super::{
    Volumes,
    disk::{self, Change, TargetState},
    driver::{Capability, DriverClient, failed},
    layout::{PodVolume, VolumeId, text},
    survey,
};
use crate::{
    proto::csi as wire,
    tasks::{Backoff, to_the_end},
};

/// How long an absent driver is awaited when there is no trace of its work: long enough for a running one to register.
const DRIVER_TIMEOUT_IF_MISSING: Duration = Duration::from_secs(5);
/// The same when its mount has gone, as in a reboot: long enough for its pod to start.
const DRIVER_TIMEOUT_IF_UNMOUNTED: Duration = Duration::from_secs(300);

impl Volumes {
    pub(super) async fn withdraw(self: &Arc<Self>, pod: &PodUid) -> Result<(), Failure> {
        let turn = self.pod_locks.alone(pod).await;
        self.reminders.forget(pod);
        let (layout, uid) = (self.layout.clone(), pod.clone());
        let mut slots = keelet_host::blocking_io(move || survey::pod(&layout, &uid)).await?;
        self.update(|ledger| {
            ledger.want_nothing(pod);
            let known = ledger.publications.iter().filter(|(slot, _)| slot.pod == *pod);
            slots.extend(known.map(|(slot, publication)| (slot.clone(), Some(publication.volume.clone()))));
        });
        if slots.is_empty() {
            return Ok(());
        }
        let this = self.clone();
        to_the_end(async move {
            let _turn = turn;
            let outcomes = join_all(slots.into_iter().map(|(slot, volume)| this.vacate(slot, volume))).await;
            outcomes.into_iter().collect()
        })
        .await
    }

    async fn vacate(self: &Arc<Self>, slot: PodVolume, volume: Option<VolumeId>) -> Result<(), Failure> {
        let Some(volume) = volume else { return self.erase_unidentified(slot).await };
        let _turn = self.volume_locks.alone(&volume).await;
        self.update(|ledger| ledger.publication(&slot, &volume).done = None);
        let driver = self.drivers.get(&volume.driver);
        if let Err(failure) = self.unpublish(&slot, &volume).await {
            self.remind_of_driver(&slot.pod, &volume, driver);
            return Err(failure.context(format_args!("UnmountVolume.TearDown failed for volume {:?}", slot.name)));
        }
        // The pod is done with the volume, whether or not this works.
        if self.unstage(&volume).await.is_err() {
            self.sweep(&volume);
        }
        Ok(())
    }

    /// With no record there is no driver to call, so this works only once nothing is mounted.
    async fn erase_unidentified(self: &Arc<Self>, slot: PodVolume) -> Result<(), Failure> {
        let erased = self.disk.apply(&self.layout, Change::EraseSlot(slot.clone())).await;
        erased
            .map_err(|failure| failure.context(format_args!("volume {:?} has no usable vol_data.json", slot.name)))?;
        let volumes: BTreeSet<_> = self.update(|ledger| {
            ledger.unidentified.remove(&slot);
            ledger.held().cloned().collect()
        });
        volumes.iter().for_each(|volume| self.sweep(volume));
        Ok(())
    }

    async fn unpublish(&self, slot: &PodVolume, volume: &VolumeId) -> Result<(), Failure> {
        if slot.block {
            self.disk.apply(&self.layout, Change::Unmap(slot.clone())).await?;
        }
        if let Some(driver) = self.driver_unless_gone(slot, volume).await? {
            let target_path = text(&self.layout.target(slot));
            let request = wire::NodeUnpublishVolumeRequest { volume_id: volume.handle.clone(), target_path };
            driver.call("NodeUnpublishVolume", &request).await.map_err(failed("NodeUnpublishVolume"))?;
        }
        self.disk.apply(&self.layout, Change::EraseSlot(slot.clone())).await?;
        self.update(|ledger| ledger.publications.remove(slot));
        Ok(())
    }

    /// `None` once it is time to forget a slot that holds nothing, for a driver that may have been uninstalled.
    async fn driver_unless_gone(
        &self,
        slot: &PodVolume,
        volume: &VolumeId,
    ) -> Result<Option<Arc<DriverClient>>, Failure> {
        let absent = match self.driver(volume) {
            Ok(driver) => return Ok(Some(driver)),
            Err(absent) => absent,
        };
        let since =
            self.update(|ledger| *ledger.publication(slot, volume).driverless_since.get_or_insert_with(Instant::now));
        let target = self.layout.target(slot);
        match keelet_host::blocking_io(move || disk::inspect(&target)).await? {
            TargetState::Missing => {
                drop(
                    tokio::time::timeout_at(since + DRIVER_TIMEOUT_IF_MISSING, self.drivers.arrival(&volume.driver))
                        .await,
                );
            }
            TargetState::Vacant if since.elapsed() >= DRIVER_TIMEOUT_IF_UNMOUNTED => {}
            TargetState::Vacant | TargetState::Occupied => return Err(absent),
        }
        let driver = self.drivers.get(&volume.driver);
        if driver.is_none() {
            tracing::info!(pod = %slot.pod, volume = slot.name, "forgetting a volume that is not mounted: {absent}");
        }
        Ok(driver)
    }

    /// Does nothing to a volume that a pod may have. The caller holds the volume's lock.
    async fn unstage(&self, volume: &VolumeId) -> Result<(), Failure> {
        let stagings = self.ledger.lock().unused_stagings(volume);
        for staging in stagings {
            let driver = self.driver(volume)?;
            self.update(|ledger| ledger.staged(&staging).done = false);
            if driver.capabilities().await?.has(Capability::Stage) {
                let staging_target_path = text(&staging.path);
                let request = wire::NodeUnstageVolumeRequest { volume_id: volume.handle.clone(), staging_target_path };
                driver.call("NodeUnstageVolume", &request).await.map_err(failed("NodeUnstageVolume"))?;
            }
            self.disk.apply(&self.layout, Change::EraseStaging(staging.clone())).await?;
            self.update(|ledger| ledger.stagings.remove(&staging.path));
        }
        Ok(())
    }

    /// Keeps trying to unstage a volume that no pod has, since the core has no pod for which to retry.
    pub(super) fn sweep(self: &Arc<Self>, volume: &VolumeId) {
        if !self.update(|ledger| !ledger.unused_stagings(volume).is_empty() && ledger.sweeping.insert(volume.clone())) {
            return;
        }
        let (this, volume) = (self.clone(), volume.clone());
        tokio::spawn(async move {
            let mut backoff = Backoff::default();
            loop {
                this.drivers.arrival(&volume.driver).await;
                let replaced = this.drivers.successor(&volume.driver, this.drivers.get(&volume.driver));
                let turn = this.volume_locks.alone(&volume).await;
                let Err(failure) = this.unstage(&volume).await else {
                    this.ledger.lock().sweeping.remove(&volume);
                    return;
                };
                drop(turn);
                tokio::select! {
                    () = backoff.pause(format!("unstage {}", volume.unique_name()), &failure) => {}
                    () = replaced => {}
                }
            }
        });
    }
}
