//! A registered CSI driver.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use keelet_model::{
    Failure, Peer,
    meter::{Call, Measurement, Meter},
};
use prost::Message;
use tokio::time::Instant;
use tonic::{Code, Status};

use super::{
    Reconciler,
    layout::{VolumeId, text},
    node_info,
};
use crate::{
    grpc::{self, Transport},
    proto::csi as wire,
    registration::{DiscoveredPlugin, PluginHandler, Session, check_driver_name},
};

const TIMEOUT: Duration = Duration::from_secs(120);
/// The API server's limit.
const LONGEST_NODE_ID: usize = 256;
/// How long a registration waits for the API server's word on the driver's labels.
const LABEL_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a CSIDriver that has no `nodeAllocatableUpdatePeriodSeconds` is read again, in case it has got one.
const DRIVER_SPEC_POLL: Duration = Duration::from_secs(300);

/// A driver's `Node` service.
pub(super) struct NodeService {
    pub(super) driver: String,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) meter: Meter,
}

pub(super) struct DriverClient {
    pub(super) service: NodeService,
    pub(super) node_id: String,
    /// Zero for no limit.
    pub(super) max_volumes: AtomicI32,
    pub(super) topology: BTreeMap<String, String>,
}

/// With CSI's numbers.
#[derive(Clone, Copy)]
pub(super) enum Capability {
    Stage = 1,
    Stats = 2,
    Expand = 3,
    SingleNodeMultiWriter = 5,
    MountGroup = 6,
}

pub(super) struct Capabilities(Vec<i32>);

/// A volume as its driver measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeStats {
    /// `None` if the driver does not count them.
    pub bytes: Option<Usage>,
    /// Likewise.
    pub inodes: Option<Usage>,
}

/// An amount of bytes or inodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// What is free.
    pub available: u64,
    /// The total.
    pub capacity: u64,
    /// What is taken.
    pub used: u64,
}

impl Capabilities {
    pub(super) fn has(&self, capability: Capability) -> bool {
        self.0.contains(&(capability as i32))
    }
}

impl DriverClient {
    /// `migrated` is for the metrics.
    pub(super) async fn call(&self, method: &str, request: &impl Message, migrated: bool) -> Result<(), Status> {
        self.service.call(method, request, migrated).await
    }

    /// Unpublishes or unstages. A volume that the driver does not know has nothing to be undone. If something is
    /// mounted all the same, erasing its record fails next.
    pub(super) async fn undo(&self, method: &str, request: &impl Message) -> Result<(), Failure> {
        match self.call(method, request, false).await {
            Err(status) if status.code() != Code::NotFound => Err(failed(method)(status)),
            _ => Ok(()),
        }
    }

    /// Asked each time, since a driver's container can be replaced without registering again.
    pub(super) async fn capabilities(&self) -> Result<Capabilities, Failure> {
        let answer: wire::NodeGetCapabilitiesResponse =
            self.service.call("NodeGetCapabilities", &(), false).await.map_err(failed("NodeGetCapabilities"))?;
        Ok(Capabilities(answer.capabilities.iter().filter_map(|each| Some(each.rpc.as_ref()?.r#type)).collect()))
    }

    pub(super) async fn stats(&self, volume: &VolumeId, target: &Path) -> Result<Option<VolumeStats>, Failure> {
        const BYTES: i32 = 1;
        const INODES: i32 = 2;
        if !self.capabilities().await?.has(Capability::Stats) {
            return Ok(None);
        }
        let request = wire::NodeGetVolumeStatsRequest { volume_id: volume.handle.clone(), volume_path: text(target) };
        let answer: wire::NodeGetVolumeStatsResponse =
            self.service.call("NodeGetVolumeStats", &request, false).await.map_err(failed("NodeGetVolumeStats"))?;
        let count = |number: i64| number.try_into().unwrap_or_default();
        let usage = |unit| {
            let found = answer.usage.iter().find(|usage| usage.unit == unit)?;
            Some(Usage { available: count(found.available), capacity: count(found.total), used: count(found.used) })
        };
        Ok(Some(VolumeStats { bytes: usage(BYTES), inodes: usage(INODES) }))
    }
}

impl NodeService {
    async fn call<A: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        migrated: bool,
    ) -> Result<A, Status> {
        let (method, began) = (&format!("/csi.v1.Node/{method}"), Instant::now());
        let outcome = grpc::call(&*self.transport, method, request, TIMEOUT).await;
        let call = Call { driver: &self.driver, method, code: &grpc::code_name(&outcome), took: began.elapsed() };
        self.meter.record(Measurement::CsiCall { call, migrated });
        outcome
    }

    async fn info(&self) -> Result<wire::NodeGetInfoResponse, Status> {
        self.call("NodeGetInfo", &(), false).await
    }
}

/// Whether the driver itself has said that the call failed, so that it is not still at work on it.
pub(super) fn is_final(status: &Status) -> bool {
    let may_be_pending =
        [Code::Cancelled, Code::DeadlineExceeded, Code::Unavailable, Code::ResourceExhausted, Code::Aborted];
    !may_be_pending.contains(&status.code())
}

fn max_volumes(info: &wire::NodeGetInfoResponse) -> i32 {
    info.max_volumes_per_node.max(0).try_into().unwrap_or(i32::MAX)
}

pub(super) fn failed(method: &str) -> impl FnOnce(Status) -> Failure {
    move |status| grpc::failure(status).with_peer(Peer::CsiDriver).context(method)
}

#[async_trait]
impl PluginHandler for Reconciler {
    async fn register(self: Arc<Self>, discovered: DiscoveredPlugin) -> Result<Session, Failure> {
        let DiscoveredPlugin { name, endpoint, versions, created, .. } = discovered;
        check_driver_name(&name)?;
        if !versions.iter().any(|version| version.trim().trim_start_matches('v').starts_with("1.")) {
            let message = format_args!("none of the CSI versions {versions:?} of driver {name} is supported: 1.x is");
            return Err(Failure::failed(message));
        }
        let service = NodeService { driver: name.clone(), transport: Arc::new(endpoint), meter: self.meter.clone() };
        let info = service.info().await.map_err(failed("NodeGetInfo"))?;
        if info.node_id.is_empty() {
            return Err(Failure::failed("error adding CSI driver node info: driverNodeID must not be empty"));
        }
        if info.node_id.len() > LONGEST_NODE_ID {
            return Err(Failure::failed(format_args!("the node id of driver {name} is over {LONGEST_NODE_ID} bytes")));
        }
        let driver = Arc::new(DriverClient {
            service,
            max_volumes: max_volumes(&info).into(),
            node_id: info.node_id,
            topology: info.accessible_topology.unwrap_or_default().segments,
        });
        // Only a refusal fails the registration. If the API server is away, the labels are added when it is back.
        let labels = self.node.borrow().as_ref().map(|node| node.labels.clone());
        if let Some(labels) = labels
            && let Ok(Err(failure)) =
                tokio::time::timeout(LABEL_TIMEOUT, node_info::label_node(&self, &labels, &driver.topology)).await
            && node_info::is_refusal(&failure)
        {
            return Err(failure);
        }
        let registration = self.drivers.join(&name, created, driver.clone());
        Ok(Box::pin(async move {
            let _registration = registration;
            loop {
                self.poll_max_volumes(&name, &driver).await;
            }
        }))
    }
}

impl Reconciler {
    /// Waits for the CSIDriver's `nodeAllocatableUpdatePeriodSeconds`, and asks the driver for its attach limit again.
    async fn poll_max_volumes(&self, name: &str, driver: &DriverClient) {
        let driver_spec = self.read_driver_spec(name).await.ok().flatten();
        let Some(seconds) = driver_spec.and_then(|spec| spec.node_allocatable_update_period_seconds) else {
            return tokio::time::sleep(DRIVER_SPEC_POLL).await;
        };
        tokio::time::sleep(Duration::from_secs(seconds.max(1))).await;
        self.refresh_max_volumes(driver).await;
    }

    pub(super) async fn refresh_max_volumes(&self, driver: &DriverClient) {
        let name = &driver.service.driver;
        match driver.service.info().await {
            Ok(info) => {
                let limit = max_volumes(&info);
                if driver.max_volumes.swap(limit, Ordering::Relaxed) != limit {
                    self.drivers.announce_change();
                }
            }
            Err(status) => tracing::debug!(driver = name, "cannot refresh the attach limit: {}", status.message()),
        }
    }
}
