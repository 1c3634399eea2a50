//! Unpublishing and unstaging.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use keelet_model::{Failure, PodUid};
use tokio::time::Instant;

use super::{
    Reconciler,
    disk::{self, Change, TargetState},
    driver::{Capability, DriverClient, failed},
    layout::{PodVolume, VolumeId, text},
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

impl Reconciler {
    pub(super) async fn unpublish(self: &Arc<Self>, pod: &PodUid) -> Result<(), Failure> {
        let guard = self.pod_locks.exclusive(pod).await;
        self.wakeups.forget(pod);
        let (layout, uid) = (self.layout.clone(), pod.clone());
        let mut pod_volumes = keelet_host::blocking_io(move || reconstruct::pod(&layout, &uid)).await?;
        self.update(|state| {
            state.want_nothing(pod);
            let known = state.publications.iter().filter(|(pod_volume, _)| pod_volume.pod == *pod);
            pod_volumes
                .extend(known.map(|(pod_volume, publication)| (pod_volume.clone(), Some(publication.volume.clone()))));
        });
        if pod_volumes.is_empty() {
            return Ok(());
        }
        let this = self.clone();
        run_detached(async move {
            let _guard = guard;
            let outcomes =
                join_all(pod_volumes.into_iter().map(|(pod_volume, volume)| this.release(pod_volume, volume))).await;
            outcomes.into_iter().collect()
        })
        .await
    }

    async fn release(self: &Arc<Self>, pod_volume: PodVolume, volume: Option<VolumeId>) -> Result<(), Failure> {
        let Some(volume) = volume else { return self.erase_unidentified(pod_volume).await };
        let _guard = self.volume_locks.exclusive(&volume).await;
        self.update(|state| state.publication(&pod_volume, &volume).done = None);
        let driver = self.drivers.get(&volume.driver);
        if let Err(failure) = self.call_unpublish(&pod_volume, &volume).await {
            self.wake_on_registration(&pod_volume.pod, &volume, driver);
            return Err(failure.context(format_args!("UnmountVolume.TearDown failed for volume {:?}", pod_volume.name)));
        }
        // The pod is done with the volume, whether or not this works.
        if self.unstage(&volume).await.is_err() {
            self.keep_unstaging(&volume);
        }
        Ok(())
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

    async fn call_unpublish(&self, pod_volume: &PodVolume, volume: &VolumeId) -> Result<(), Failure> {
        if pod_volume.block {
            self.disk.apply(&self.layout, Change::Unmap(pod_volume.clone())).await?;
        }
        if let Some(driver) = self.driver_unless_gone(pod_volume, volume).await? {
            let target_path = text(&self.layout.target(pod_volume));
            let request = wire::NodeUnpublishVolumeRequest { volume_id: volume.handle.clone(), target_path };
            driver.call("NodeUnpublishVolume", &request).await.map_err(failed("NodeUnpublishVolume"))?;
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
            tracing::info!(pod = %pod_volume.pod, volume = pod_volume.name, "forgetting a volume that is not mounted: {absent}");
        }
        Ok(driver)
    }

    /// Does nothing to a volume that a pod may have. The caller holds the volume's lock.
    async fn unstage(&self, volume: &VolumeId) -> Result<(), Failure> {
        let stagings = self.state.lock().unused_stagings(volume);
        for staging in stagings {
            let driver = self.driver(volume)?;
            self.update(|state| state.staged(&staging).done = false);
            if driver.capabilities().await?.has(Capability::Stage) {
                let staging_target_path = text(&staging.path);
                let request = wire::NodeUnstageVolumeRequest { volume_id: volume.handle.clone(), staging_target_path };
                driver.call("NodeUnstageVolume", &request).await.map_err(failed("NodeUnstageVolume"))?;
            }
            self.disk.apply(&self.layout, Change::EraseStaging(staging.clone())).await?;
            self.update(|state| state.stagings.remove(&staging.path));
        }
        Ok(())
    }

    /// Keeps trying to unstage a volume that no pod has, since the core has no pod for which to retry.
    pub(super) fn keep_unstaging(self: &Arc<Self>, volume: &VolumeId) {
        if !self.update(|state| !state.unused_stagings(volume).is_empty() && state.unstaging.insert(volume.clone())) {
            return;
        }
        let (this, volume) = (self.clone(), volume.clone());
        tokio::spawn(async move {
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
