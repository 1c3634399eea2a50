//! Dynamic resource allocation: claims are prepared for the first pod that has them, and unprepared after the last.
//!
//! A claim is in the checkpoint before its driver is asked to prepare it, and until the driver has unprepared it.

mod claims;
mod driver;
mod health;
mod slices;
mod state;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::join_all;

use keelet_model::{
    ContainerSpec, Failure, Peer, Pod, PodUid, api,
    device::ClaimHealth,
    items,
    meter::{Measurement, Meter},
    node::NodeObject,
    objects::Objects,
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    time::Instant,
};

pub use self::claims::resource_claim_names;
pub(crate) use self::state::decode;
use self::{
    claims::{Allocated, Reference},
    driver::DraDriver,
    health::Watcher,
    state::{Claim, ClaimName, Claims},
};
use crate::{
    PluginSettings, Wiring,
    files::CheckpointStore,
    proto::pod_resources as wire,
    registration::PluginHandler,
    registry::PluginRegistry,
    tasks::{Locks, Wakeups, run_detached},
};

/// The node's DRA drivers, and the claims that they have prepared. Every call can be dropped and repeated.
#[derive(Clone)]
pub struct Dra(Arc<Manager>);

struct Manager {
    objects: Arc<dyn Objects>,
    store: Arc<dyn CheckpointStore>,
    drivers: PluginRegistry<DraDriver>,
    wakeups: Wakeups,
    /// Taken before a claim's lock.
    pod_locks: Locks<PodUid>,
    claim_locks: Locks<ClaimName>,
    claims: Mutex<Claims>,
    meter: Meter,
    reports_health: bool,
    /// Taken before `claims`.
    watchers: Mutex<BTreeMap<PodUid, Watcher>>,
    claim_health: UnboundedSender<ClaimHealth>,
}

impl Dra {
    pub(crate) fn new(
        claims: Claims,
        store: Arc<dyn CheckpointStore>,
        settings: &PluginSettings,
        wiring: &Wiring,
    ) -> Self {
        let manager = Manager {
            objects: wiring.objects.clone(),
            store,
            drivers: PluginRegistry::new(),
            wakeups: Wakeups::new(wiring.wake.clone()),
            pod_locks: Locks::new(),
            claim_locks: Locks::new(),
            claims: Mutex::new(claims),
            meter: wiring.meter.clone(),
            reports_health: settings.device_health,
            watchers: Mutex::default(),
            claim_health: wiring.claim_health.clone(),
        };
        manager.count_claims();
        Self(Arc::new(manager))
    }

    pub(crate) fn handler(&self) -> Arc<dyn PluginHandler> {
        self.0.clone()
    }

    pub(crate) fn wipe_stale_slices(
        &self,
        settings: &PluginSettings,
        mut node: watch::Receiver<Option<NodeObject>>,
    ) -> impl Future<Output = ()> + use<> {
        let has_slices = settings.resource_slices;
        let (objects, drivers) = (self.0.objects.clone(), self.0.drivers.clone());
        let wipe = slices::wipe_stale(objects, drivers, settings.node_name.clone(), slices::DELAY);
        async move {
            // A standalone node never has a Node object, nor any slices.
            let is_in_a_cluster = node.wait_for(Option::is_some).await.is_ok();
            match is_in_a_cluster {
                true if has_slices => wipe.await,
                true => std::future::pending().await,
                false => {}
            }
        }
    }

    /// Prepares the pod's claims, and returns the CDI devices of each container that has some. A pod that `has_sandbox`
    /// and whose claims are in the checkpoint needs neither their drivers nor the API server.
    pub async fn prepare(
        &self,
        pod: &Pod,
        status: &api::PodStatus,
        has_sandbox: bool,
    ) -> Result<BTreeMap<String, Vec<String>>, Failure> {
        let claims::PodClaims { references, uses } = claims::of_pod(pod, items(&status.resource_claim_statuses))?;
        let due: Vec<_> =
            references.iter().filter(|each| !self.0.is_ready(pod.uid(), &each.name, has_sandbox)).collect();
        if !due.is_empty() {
            let began = Instant::now();
            self.0.measured("PrepareResources", began, self.0.prepare_all(pod, &due).await)?;
        }
        let mut devices = BTreeMap::<_, Vec<String>>::new();
        for each in &uses {
            for id in self.0.claims.lock().get(&each.claim).into_iter().flat_map(|claim| claim.cdi_ids(&each.request)) {
                let ids = devices.entry(each.container.clone()).or_default();
                if !ids.contains(id) {
                    ids.push(id.clone());
                }
            }
        }
        self.0.count_claims();
        self.0.watch_health(pod.uid(), uses);
        Ok(devices)
    }

    /// Undoes every `prepare` that may have happened for the pod.
    pub async fn unprepare(&self, pod: &PodUid) -> Result<(), Failure> {
        let guard = self.0.pod_locks.exclusive(pod).await;
        self.0.wakeups.forget(pod);
        self.0.watchers.lock().remove(pod);
        let held = |(name, claim): (&ClaimName, &Claim)| claim.pods.contains(pod).then(|| name.clone());
        let names: Vec<_> = self.0.claims.lock().iter().filter_map(held).collect();
        if names.is_empty() {
            return Ok(());
        }
        let (this, pod) = (self.0.clone(), pod.clone());
        run_detached(async move {
            let _guard = guard;
            let began = Instant::now();
            let outcomes = join_all(names.iter().map(|name| this.unprepare(&pod, name))).await;
            this.measured("UnprepareResources", began, outcomes.into_iter().collect())
        })
        .await
    }

    /// The pods that hold claims. After a start, some may be gone, and are to be unprepared.
    pub fn pod_uids(&self) -> BTreeSet<PodUid> {
        self.0.claims.lock().values().flat_map(|claim| claim.pods.iter().cloned()).collect()
    }

    pub(crate) fn describe(
        &self,
        pod: &Pod,
        statuses: &[api::PodResourceClaimStatus],
        container: &ContainerSpec,
    ) -> Vec<wire::DynamicResource> {
        let uses = claims::of_pod(pod, statuses).unwrap_or_default().uses;
        let names: BTreeSet<_> =
            uses.iter().filter(|each| each.container == container.name).map(|each| &each.claim).collect();
        let claims = self.0.claims.lock();
        let describe = |(name, claim): (&ClaimName, &Claim)| wire::DynamicResource {
            claim_name: name.name.clone(),
            claim_namespace: name.namespace.clone(),
            claim_resources: (claim.devices())
                .map(|(driver, device)| wire::ClaimResource {
                    cdi_devices: items(&device.cdi_ids).iter().map(|id| wire::CdiDevice { name: id.clone() }).collect(),
                    driver_name: driver.clone(),
                    pool_name: device.pool_name.clone(),
                    device_name: device.device_name.clone(),
                    share_id: device.share_id.clone(),
                })
                .collect(),
        };
        names.into_iter().filter_map(|name| claims.get_key_value(name)).map(describe).collect()
    }
}

impl Manager {
    async fn prepare_all(self: &Arc<Self>, pod: &Pod, references: &[&Reference]) -> Result<(), Failure> {
        let mut due = BTreeMap::new();
        for reference in references {
            due.insert(&reference.name, claims::fetch(&*self.objects, pod, reference).await?);
        }
        join_all(due.into_iter().map(|(name, allocated)| self.prepare(pod.uid(), name, allocated)))
            .await
            .into_iter()
            .collect()
    }

    /// Whether the claim is prepared for the pod. A sandbox shows that no reboot has undone what the checkpoint holds.
    fn is_ready(&self, pod: &PodUid, name: &ClaimName, has_sandbox: bool) -> bool {
        let is_ready = self.edit(name, |claim| {
            if has_sandbox && claim.was_prepared_for(pod) {
                claim.ready_for.insert(pod.clone());
            }
            claim.ready_for.contains(pod)
        });
        is_ready == Some(true)
    }

    fn measured(&self, operation: &'static str, began: Instant, outcome: Result<(), Failure>) -> Result<(), Failure> {
        self.meter.record(Measurement::DraOperation { operation, failed: outcome.is_err(), took: began.elapsed() });
        outcome
    }

    fn count_claims(&self) {
        let (claims, mut by_driver) = (self.claims.lock(), BTreeMap::new());
        let prepared = || claims.values().filter(|claim| !claim.ready_for.is_empty());
        for driver in prepared().flat_map(|claim| claim.drivers.keys()) {
            *by_driver.entry(driver.as_str()).or_default() += 1;
        }
        self.meter
            .record(Measurement::ClaimsInUse { total: prepared().count(), by_driver: &Vec::from_iter(by_driver) });
    }

    async fn prepare(self: &Arc<Self>, pod: &PodUid, name: &ClaimName, allocated: Allocated) -> Result<(), Failure> {
        let guard = (self.pod_locks.shared(pod).await, self.claim_locks.exclusive(name).await);
        let (this, pod, name) = (self.clone(), pod.clone(), name.clone());
        run_detached(async move {
            let _guard = guard;
            this.prepare_locked(&pod, &name, allocated).await
        })
        .await
    }

    async fn prepare_locked(&self, pod: &PodUid, name: &ClaimName, allocated: Allocated) -> Result<(), Failure> {
        let Allocated { uid, drivers } = allocated;
        let prepared = match self.claims.lock().get(name) {
            Some(old) if old.uid != uid => {
                return Err(Failure::failed(format_args!(
                    "old ResourceClaim with same name {} and different UID {} still exists \
                     (previous pod force-deleted?!)",
                    name.name, old.uid
                )));
            }
            known => known.is_some_and(|claim| !claim.ready_for.is_empty()),
        };
        // A claim whose driver was never called needs no record, and so cannot keep its pod from going.
        let mut due = Vec::new();
        if !prepared {
            for driver in &drivers {
                due.push((driver, self.driver(pod, driver)?));
            }
        }
        {
            let mut claims = self.claims.lock();
            let claim = claims.entry(name.clone()).or_insert_with(|| Claim { uid: uid.clone(), ..Claim::default() });
            claim.pods.insert(pod.clone());
            for driver in &drivers {
                claim.drivers.entry(driver.clone()).or_default();
            }
        }
        self.save().await?;
        for (driver_name, driver) in due {
            let devices = driver
                .prepare(name, &uid)
                .await
                .inspect_err(|_| self.wake_on_registration(pod, driver_name, Some(driver.clone())))?;
            self.edit(name, |claim| claim.drivers.insert(driver_name.clone(), devices));
            self.save().await?;
        }
        self.edit(name, |claim| claim.ready_for.insert(pod.clone()));
        Ok(())
    }

    async fn unprepare(&self, pod: &PodUid, name: &ClaimName) -> Result<(), Failure> {
        let _guard = self.claim_locks.exclusive(name).await;
        let as_last_user = self.edit(name, |claim| {
            claim.ready_for.remove(pod);
            if claim.pods.len() > 1 {
                claim.pods.remove(pod);
                return None;
            }
            Some((claim.uid.clone(), claim.drivers.keys().cloned().collect::<Vec<_>>()))
        });
        self.count_claims();
        if let Some((uid, drivers)) = as_last_user.flatten() {
            for driver_name in &drivers {
                let driver = self.driver(pod, driver_name)?;
                driver
                    .unprepare(name, &uid)
                    .await
                    .inspect_err(|_| self.wake_on_registration(pod, driver_name, Some(driver.clone())))?;
            }
            self.claims.lock().remove(name);
        }
        self.save().await
    }

    fn edit<T>(&self, name: &ClaimName, change: impl FnOnce(&mut Claim) -> T) -> Option<T> {
        self.claims.lock().get_mut(name).map(change)
    }

    async fn save(&self) -> Result<(), Failure> {
        let content = state::encode(&self.claims.lock()).map_err(Failure::failed)?;
        self.store.save(content).await.map_err(|failure| failure.context("failed to checkpoint ResourceClaim state"))
    }

    fn driver(&self, pod: &PodUid, name: &str) -> Result<Arc<DraDriver>, Failure> {
        self.drivers.get(name).ok_or_else(|| {
            self.wake_on_registration(pod, name, None);
            Failure::away(Peer::DraDriver, format_args!("DRA driver {name} is not registered"))
        })
    }

    fn wake_on_registration(&self, pod: &PodUid, driver: &str, known: Option<Arc<DraDriver>>) {
        self.wakeups.set(pod, driver, self.drivers.successor(driver, known));
    }
}
