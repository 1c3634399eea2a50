//! The health of the devices in pods' claims, as their drivers stream it.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use keelet_model::{
    PodUid, api,
    device::{ClaimHealth, HealthByContainer},
    items,
    text::truncate,
};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::{Manager, claims::Use, driver::DraDriver, state::Device};
use crate::{
    grpc::{self, Socket},
    proto::dra_health as wire,
    tasks::Retries,
};

const WATCH: &str = "/v1alpha1.DRAResourceHealth/NodeWatchResources";
/// How long a report holds, unless the driver says.
const LIFETIME: Duration = Duration::from_secs(30);
const LONGEST_LIFETIME: Duration = Duration::from_secs(365 * 86_400);
/// The API server's limit, in bytes.
const LONGEST_MESSAGE: usize = 1024;
const UNKNOWN: &str = "Unknown";

/// What one driver has said of its devices, by pool and name.
#[derive(Default)]
pub(super) struct Reports(BTreeMap<(String, String), Report>);

struct Report {
    health: &'static str,
    message: String,
    expires: Instant,
}

/// A pod whose claims are prepared.
pub(super) struct Watcher {
    uses: Vec<Use>,
    told: HealthByContainer,
}

impl Reports {
    /// A device that the list leaves out keeps its report until that expires.
    pub(super) fn update(&mut self, list: wire::NodeWatchResourcesResponse, now: Instant) {
        self.0.retain(|_, report| report.expires > now);
        for listed in list.devices {
            let wire::DeviceIdentifier { pool_name, device_name } = listed.device.unwrap_or_default();
            let health = match listed.health {
                1 => "Healthy",
                2 => "Unhealthy",
                _ => UNKNOWN,
            };
            let lifetime = match u64::try_from(listed.health_check_timeout_seconds) {
                Ok(seconds @ 1..) => Duration::from_secs(seconds).min(LONGEST_LIFETIME),
                _ => LIFETIME,
            };
            let message = truncate(&listed.message, LONGEST_MESSAGE).to_owned();
            self.0.insert((pool_name, device_name), Report { health, message, expires: now + lifetime });
        }
    }

    fn next_expiry(&self) -> Option<Instant> {
        self.0.values().map(|report| report.expires).min()
    }
}

impl Manager {
    /// From now until it is unprepared, the core hears of each change in the health of the pod's devices.
    pub(super) fn watch_health(&self, pod: &PodUid, uses: Vec<Use>) {
        if self.reports_health {
            self.watchers.lock().insert(pod.clone(), Watcher { uses, told: HealthByContainer::new() });
            self.report_health();
        }
    }

    pub(super) async fn follow_health(&self, socket: &Socket, driver: &DraDriver) -> Infallible {
        if !self.reports_health {
            return std::future::pending().await;
        }
        let mut retries = Retries::default();
        loop {
            let began = Instant::now();
            let status = self.read_health(socket, driver).await.err();
            let status = status.unwrap_or_else(|| Status::unavailable("the driver ended its reports"));
            *driver.health.lock() = Reports::default();
            self.report_health();
            // The service is optional.
            if status.code() == Code::Unimplemented {
                break;
            }
            if began.elapsed() > LIFETIME {
                retries = Retries::default();
            }
            retries.after_failure(format!("watch the devices of {}", driver.name), &grpc::failure(status)).await;
        }
        std::future::pending().await
    }

    async fn read_health(&self, socket: &Socket, driver: &DraDriver) -> Result<(), Status> {
        let mut lists = socket.subscribe(WATCH).await?;
        loop {
            let expiry = driver.health.lock().next_expiry();
            let list = match timeout_at(expiry.unwrap_or(Instant::now() + LONGEST_LIFETIME), lists.next()).await {
                Ok(message) => match message.map_err(|error| socket.status(error))? {
                    Some(list) => grpc::decode(list)?,
                    None => return Ok(()),
                },
                // An empty list drops the reports that have expired.
                Err(_) => wire::NodeWatchResourcesResponse::default(),
            };
            driver.health.lock().update(list, Instant::now());
            self.report_health();
        }
    }

    /// Tells the core of the pods for which something has changed.
    pub(super) fn report_health(&self) {
        for (pod, watcher) in self.watchers.lock().iter_mut() {
            let containers = self.health_of(&watcher.uses);
            if containers != watcher.told {
                watcher.told = containers.clone();
                // This fails only if the agent is ending.
                let _ = self.claim_health.send(ClaimHealth { pod: pod.clone(), containers });
            }
        }
    }

    fn health_of(&self, uses: &[Use]) -> HealthByContainer {
        let claims = self.claims.lock();
        let mut containers = HealthByContainer::new();
        for Use { container, claim, request, status_name } in uses {
            let (Some(name), Some(claim)) = (status_name, claims.get(claim)) else { continue };
            // The API server refuses an id that comes twice, as that of a shared device can.
            let by_id: BTreeMap<_, _> = claim
                .devices_for(request)
                .map(|(driver, device)| self.device_health(driver, device))
                .map(|health| (health.resource_id.clone(), health))
                .collect();
            if !by_id.is_empty() {
                let status = api::ResourceStatus { name: name.clone(), resources: Some(by_id.into_values().collect()) };
                containers.entry(container.clone()).or_default().push(status);
            }
        }
        containers
    }

    fn device_health(&self, driver: &str, device: &Device) -> api::ResourceHealth {
        let Device { pool_name, device_name, cdi_ids, .. } = device;
        let resource_id = items(cdi_ids).first().cloned();
        let resource_id = resource_id.unwrap_or_else(|| format!("{driver}/{pool_name}/{device_name}"));
        let mut health = api::ResourceHealth { resource_id, health: Some(UNKNOWN.into()), message: None };
        if let Some(driver) = self.drivers.get(driver)
            && let Some(report) = driver.health.lock().0.get(&(pool_name.clone(), device_name.clone()))
        {
            health.health = Some(report.health.into());
            health.message = (!report.message.is_empty()).then(|| report.message.clone());
        }
        health
    }
}
