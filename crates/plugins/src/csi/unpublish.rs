//! Unpublishing and unstaging.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use keelet_model::{Failure, PodUid, meter::StorageOperation};
use tokio::time::Instant;

use super::{
    Reconciler,
    disk::{self, Change, TargetState},
    driver::{Capability, DriverClient},
    layout::{PodVolume, Staging, VolumeId, text},
    reconstruct,
};
use crate::{
    proto::csi as wire,
    tasks::{Retries, run_detached},
};

/// How long an absent driver is awaited when there is no trace of its work: long enough for a running one to register.
const DRIVER_TIMEOUT_IF_MISSING: Duration = Duration::from_secs(5);
/// The same when its mount has gone, as in a reboot: long enough for its pod to start.
const DRIVER_TIMEOUT_IF_UNMOUNTED: Duration = Duration::from_secs(300);
/// How long a pod's tear-down waits for its volumes to be unstaged. The pod no longer needs that, and it goes on
/// afterwards. But in a shutdown the driver is stopped next.
const UNSTAGE_WAIT: Duration = Duration::from_secs(5);

impl Reconciler {
    pub(super) async fn unpublish(self: &Arc<Self>, pod: &PodUid) -> Result<(), Failure> {
        self.wakeups.forget(pod);
        let (layout, uid) = (self.layout.clone(), pod.clone());
        let mut pod_volumes = keelet_host::blocking_io(move || reconstruct::pod(&layout, &uid)).await?;
        let mut volumes = self.update(|state| {
            for (pod_volume, publication) in state.publications.iter().filter(|(each, _)| each.pod == *pod) {
                pod_volumes.insert(pod_volume.clone(), Some(publication.volume.clone()));
            }
            state.want_nothing(pod)
        });
        volumes.extend(pod_volumes.values().flatten().cloned());
        if volumes.is_empty() && pod_volumes.is_empty() {
            return Ok(());
        }
        let this = self.clone();
        run_detached(async move {
            let releases = pod_volumes.into_iter().map(|(pod_volume, volume)| this.release(pod_volume, volume));
            let outcomes = join_all(releases).await;
            let unstaged = join_all(volumes.into_iter().map(|volume| tokio::spawn(this.clone().try_unstaging(volume))));
            let _ = tokio::time::timeout(UNSTAGE_WAIT, unstaged).await;
            outcomes.into_iter().collect()
        })
        .await
    }

    async fn release(self: &Arc<Self>, pod_volume: PodVolume, volume: Option<VolumeId>) -> Result<(), Failure> {
        let Some(volume) = volume else { return self.erase_unidentified(pod_volume).await };
        let _guard = self.volume_locks.exclusive(&volume).await;
        self.update(|state| state.publication(&pod_volume, &volume).done = None);
        let driver = self.drivers.get(&volume.driver);
        let began = Instant::now();
        let outcome = self.unpublish_one(&pod_volume, &volume).await;
        self.measure(&volume, StorageOperation::Unmount, false, began, outcome.is_err());
        outcome.map_err(|failure| {
            self.wake_on_registration(&pod_volume.pod, &volume, driver);
            failure.context(format_args!("UnmountVolume.TearDown failed for volume {:?}", pod_volume.name))
        })
    }

    /// Makes one attempt, and leaves any further ones to [`Self::keep_unstaging`].
    async fn try_unstaging(self: Arc<Self>, volume: VolumeId) {
        let _guard = self.volume_locks.exclusive(&volume).await;
        if self.unstage(&volume).await.is_err() {
            self.keep_unstaging(&volume);
        }
    }

    /// With no record there is no driver to call, so this works only once nothing is mounted.
    async fn erase_unidentified(self: &Arc<Self>, pod_volume: PodVolume) -> Result<(), Failure> {
        let erased = self.disk.apply(&self.layout, Change::ErasePodVolume(pod_volume.clone())).await;
        erased.map_err(|failure| {
            failure.context(format_args!("volume {:?} has no usable vol_data.json", pod_volume.name))
        })?;
        let volumes: BTreeSet<_> = self.update(|state| {
            state.unidentified.remove(&pod_volume);
            state.held().cloned().collect()
        });
        for volume in &volumes {
            self.keep_unstaging(volume);
        }
        Ok(())
    }

    async fn unpublish_one(&self, pod_volume: &PodVolume, volume: &VolumeId) -> Result<(), Failure> {
        if pod_volume.block {
            self.disk.apply(&self.layout, Change::Unmap(pod_volume.clone())).await?;
        }
        if let Some(driver) = self.driver_unless_gone(pod_volume, volume).await? {
            let target_path = text(&self.layout.target(pod_volume));
            let request = wire::NodeUnpublishVolumeRequest { volume_id: volume.handle.clone(), target_path };
            driver.undo("NodeUnpublishVolume", &request).await?;
        }
        self.disk.apply(&self.layout, Change::ErasePodVolume(pod_volume.clone())).await?;
        self.update(|state| state.publications.remove(pod_volume));
        Ok(())
    }

    /// `None` once it is time to forget a pod volume that holds nothing, for a driver that may have been uninstalled.
    async fn driver_unless_gone(
        &self,
        pod_volume: &PodVolume,
        volume: &VolumeId,
    ) -> Result<Option<Arc<DriverClient>>, Failure> {
        let absent = match self.driver(volume) {
            Ok(driver) => return Ok(Some(driver)),
            Err(absent) => absent,
        };
        let since = self
            .update(|state| *state.publication(pod_volume, volume).driverless_since.get_or_insert_with(Instant::now));
        let target = self.layout.target(pod_volume);
        match keelet_host::blocking_io(move || disk::inspect(&target)).await? {
            TargetState::Missing => {
                let arrival = self.drivers.arrival(&volume.driver);
                let _ = tokio::time::timeout_at(since + DRIVER_TIMEOUT_IF_MISSING, arrival).await;
            }
            TargetState::Vacant if since.elapsed() >= DRIVER_TIMEOUT_IF_UNMOUNTED => {}
            TargetState::Vacant | TargetState::Occupied => return Err(absent),
        }
        let driver = self.drivers.get(&volume.driver);
        if driver.is_none() {
            tracing::info!(pod = %pod_volume.pod, volume = pod_volume.name, "forgetting a volume that is not mounted: {absent}");
        }
        Ok(driver)
    }

    /// Does nothing to a volume that a pod may have. The caller holds the volume's lock.
    async fn unstage(&self, volume: &VolumeId) -> Result<(), Failure> {
        let stagings = self.state.lock().unused_stagings(volume);
        for staging in stagings {
            let began = Instant::now();
            let outcome = self.unstage_one(staging).await;
            self.measure(volume, StorageOperation::UnmountDevice, false, began, outcome.is_err());
            outcome?;
        }
        Ok(())
    }

    async fn unstage_one(&self, staging: Staging) -> Result<(), Failure> {
        let driver = self.driver(&staging.volume)?;
        let (layout, path) = (self.layout.clone(), staging.path.clone());
        keelet_host::blocking_io(move || disk::refuse_if_mounted_elsewhere(&layout, &path)).await?;
        self.update(|state| state.staged(&staging).done = false);
        if driver.capabilities().await?.has(Capability::Stage) {
            let (volume_id, staging_target_path) = (staging.volume.handle.clone(), text(&staging.path));
            driver
                .undo("NodeUnstageVolume", &wire::NodeUnstageVolumeRequest { volume_id, staging_target_path })
                .await?;
        }
        self.disk.apply(&self.layout, Change::EraseStaging(staging.clone())).await?;
        self.update(|state| state.stagings.remove(&staging.path));
        Ok(())
    }

    /// Keeps trying to unstage a volume that no pod has, since the core has no pod for which to retry.
    pub(super) fn keep_unstaging(self: &Arc<Self>, volume: &VolumeId) {
        if !self.update(|state| !state.unused_stagings(volume).is_empty() && state.unstaging.insert(volume.clone())) {
            return;
        }
        let (this, volume) = (self.clone(), volume.clone());
        keelet_host::standing::spawn_finite("the unstaging of a CSI volume", async move {
            let mut retries = Retries::default();
            loop {
                this.drivers.arrival(&volume.driver).await;
                let replaced = this.drivers.successor(&volume.driver, this.drivers.get(&volume.driver));
                let guard = this.volume_locks.exclusive(&volume).await;
                let Err(failure) = this.unstage(&volume).await else {
                    this.state.lock().unstaging.remove(&volume);
                    return;
                };
                drop(guard);
                tokio::select! {
                    () = retries.after_failure(format!("unstage {}", volume.unique_name()), &failure) => {}
                    () = replaced => {}
                }
            }
        });
    }
}
