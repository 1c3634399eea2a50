//! A registered DRA driver.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_model::{
    Failure, Peer,
    meter::{Call, Measurement, Meter},
};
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
/// The best first.
const SERVICES: [&str; 2] = ["v1.DRAPlugin", "v1beta1.DRAPlugin"];

pub(super) struct DraDriver {
    pub(super) name: String,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) service: &'static str,
    pub(super) meter: Meter,
    pub(super) health: Mutex<Reports>,
}

/// Keeps a driver registered. When it is dropped, pods learn that the health of its devices is unknown.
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
        let DiscoveredPlugin { name, endpoint, versions, created } = discovered;
        check_driver_name(&name)?;
        let service = SERVICES.into_iter().find(|service| versions.iter().any(|each| each == service)).ok_or_else(|| {
            Failure::failed(format_args!(
                "none of services supported by the plugin ({versions:?}) are supported by the kubelet ({SERVICES:?})"
            ))
        })?;
        let mut connection = endpoint.connect().await.map_err(grpc::failure)?;
        let transport = Arc::new(endpoint.clone());
        let driver =
            Arc::new(DraDriver { name, transport, service, meter: self.meter.clone(), health: Mutex::default() });
        let registration = Some(self.drivers.join(&driver.name, created, driver.clone()));
        let registered = Registered { manager: self.clone(), registration };
        Ok(Box::pin(async move {
            let _registered = registered;
            // A driver that crashes leaves its socket. An idle connection is how that is noticed.
            let lost = async {
                loop {
                    let (_keep_open, closed) = connection;
                    drop(closed.await);
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    connection = match endpoint.connect().await {
                        Ok(connection) => connection,
                        Err(status) => return grpc::failure(status),
                    };
                }
            };
            tokio::select! {
                failure = lost => failure,
                never = self.follow_health(&endpoint, &driver) => match never {},
            }
        }))
    }
}
