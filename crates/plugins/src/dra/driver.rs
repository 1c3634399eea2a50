//! A registered DRA driver.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use keelet_model::{
    Failure, Peer,
    meter::{Call, Measurement, Meter},
};
use keelet_retry::LogOnce;
use parking_lot::Mutex;
use prost::Message;
use tokio::time::Instant;

use super::{
    Manager,
    health::Reports,
    state::{ClaimName, Device, DriverState},
};
use crate::{
    grpc::{self, Transport},
    proto::dra as wire,
    registration::{DiscoveredPlugin, PluginHandler, Session, check_driver_name},
    registry::Registration,
};

const TIMEOUT: Duration = Duration::from_secs(45);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// The best first.
const SERVICES: [&str; 2] = ["v1.DRAPlugin", "v1beta1.DRAPlugin"];

pub(super) struct DraDriver {
    pub(super) name: String,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) service: &'static str,
    pub(super) meter: Meter,
    pub(super) health: Mutex<Reports>,
}

/// Lets a driver take calls. When it is dropped, pods learn that the health of its devices is unknown.
struct Registered {
    manager: Arc<Manager>,
    registration: Option<Registration<DraDriver>>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.registration = None;
        self.manager.report_health();
    }
}

impl DraDriver {
    pub(super) async fn prepare(&self, name: &ClaimName, uid: &str) -> Result<DriverState, Failure> {
        const METHOD: &str = "NodePrepareResources";
        let mut answer: wire::NodePrepareResourcesResponse = self.call(METHOD, name, uid).await?;
        let result = answer.claims.remove(uid);
        check(METHOD, name, result.as_ref().map(|result| result.error.as_str()))?;
        let devices = result.unwrap_or_default().devices.into_iter().map(|device| Device {
            pool_name: device.pool_name,
            device_name: device.device_name,
            share_id: device.share_id,
            request_names: Some(device.request_names),
            cdi_ids: Some(device.cdi_device_ids),
        });
        Ok(DriverState { devices: Some(devices.collect()) })
    }

    pub(super) async fn unprepare(&self, name: &ClaimName, uid: &str) -> Result<(), Failure> {
        const METHOD: &str = "NodeUnprepareResources";
        let answer: wire::NodeUnprepareResourcesResponse = self.call(METHOD, name, uid).await?;
        check(METHOD, name, answer.claims.get(uid).map(|result| result.error.as_str()))
    }

    async fn call<A: Message + Default>(&self, method: &str, name: &ClaimName, uid: &str) -> Result<A, Failure> {
        let claim = wire::Claim { namespace: name.namespace.clone(), uid: uid.to_owned(), name: name.name.clone() };
        let path = format!("/k8s.io.kubelet.pkg.apis.dra.{}/{method}", self.service);
        let began = Instant::now();
        let answer = grpc::call(&*self.transport, &path, &wire::Claims { claims: vec![claim] }, TIMEOUT).await;
        let call = Call { driver: &self.name, method: &path, code: &grpc::code_name(&answer), took: began.elapsed() };
        self.meter.record(Measurement::DraCall(call));
        answer.map_err(|status| grpc::failure(status).with_peer(Peer::DraDriver).context(method))
    }
}

fn check(method: &str, name: &ClaimName, error: Option<&str>) -> Result<(), Failure> {
    match error {
        Some("") => Ok(()),
        Some(error) => Err(Failure::failed(format_args!("{method} failed for ResourceClaim {}: {error}", name.name))),
        None => Err(Failure::failed(format_args!("{method} skipped ResourceClaim {}", name.name))),
    }
}

#[async_trait]
impl PluginHandler for Manager {
    async fn register(self: Arc<Self>, discovered: DiscoveredPlugin) -> Result<Session, Failure> {
        let DiscoveredPlugin { name, endpoint, versions, created, report } = discovered;
        check_driver_name(&name)?;
        let service = SERVICES.into_iter().find(|service| versions.iter().any(|each| each == service)).ok_or_else(|| {
            Failure::failed(format_args!(
                "none of services supported by the plugin ({versions:?}) are supported by the kubelet ({SERVICES:?})"
            ))
        })?;
        let transport = Arc::new(endpoint.clone());
        let driver =
            Arc::new(DraDriver { name, transport, service, meter: self.meter.clone(), health: Mutex::default() });
        // A driver may register before its service listens. If it never does, its slices must go all the same.
        let mut registered = Some(self.join(&driver, created));
        Ok(Box::pin(async move {
            let mut log = LogOnce::default();
            loop {
                match endpoint.watch().await.map_err(grpc::failure) {
                    // A driver that crashes leaves its socket. An idle connection is how that is noticed.
                    Ok(closed) => {
                        registered.get_or_insert_with(|| self.join(&driver, created));
                        log.succeeded();
                        report(None);
                        tokio::select! {
                            () = closed => {}
                            never = self.follow_health(&endpoint, &driver) => match never {},
                        }
                        *driver.health.lock() = Reports::default();
                        self.report_health();
                    }
                    Err(failure) => {
                        registered = None;
                        report(Some(&failure));
                        if log.failed(&failure) {
                            tracing::warn!(driver = driver.name, "waiting for a DRA driver's service: {failure}");
                        }
                    }
                }
                tokio::time::sleep(RECONNECT_PAUSE).await;
            }
        }))
    }
}

impl Manager {
    fn join(self: &Arc<Self>, driver: &Arc<DraDriver>, created: SystemTime) -> Registered {
        Registered {
            manager: self.clone(),
            registration: Some(self.drivers.join(&driver.name, created, driver.clone())),
        }
    }
}
