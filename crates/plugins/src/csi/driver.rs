//! A registered CSI driver.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Once},
    time::Duration,
};

use async_trait::async_trait;
use keelet_model::{Failure, Peer};
use prost::Message;
use tonic::Status;

use super::{
    Reconciler,
    layout::{VolumeId, text},
};
use crate::{
    grpc::{self, Transport},
    proto::csi as wire,
    registration::{DiscoveredPlugin, PluginHandler, Session, check_driver_name},
};

const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct DriverClient {
    pub(super) transport: Arc<dyn Transport>,
    pub(super) node_id: String,
    /// Zero for no limit.
    pub(super) max_volumes: i32,
    pub(super) topology: BTreeMap<String, String>,
    /// Guards the warning about those fields of its CSIDriver that have no effect.
    pub(super) warning: Once,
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
    pub(super) async fn call(&self, method: &str, request: &impl Message) -> Result<(), Status> {
        ask(&*self.transport, method, request).await
    }

    /// Asked each time, since a driver's container can be replaced without registering again.
    pub(super) async fn capabilities(&self) -> Result<Capabilities, Failure> {
        let answer: wire::NodeGetCapabilitiesResponse =
            ask(&*self.transport, "NodeGetCapabilities", &()).await.map_err(failed("NodeGetCapabilities"))?;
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
            ask(&*self.transport, "NodeGetVolumeStats", &request).await.map_err(failed("NodeGetVolumeStats"))?;
        let count = |number: i64| number.try_into().unwrap_or_default();
        let usage = |unit| {
            let found = answer.usage.iter().find(|usage| usage.unit == unit)?;
            Some(Usage { available: count(found.available), capacity: count(found.total), used: count(found.used) })
        };
        Ok(Some(VolumeStats { bytes: usage(BYTES), inodes: usage(INODES) }))
    }
}

async fn ask<A: Message + Default>(
    transport: &dyn Transport,
    method: &str,
    request: &impl Message,
) -> Result<A, Status> {
    grpc::call(transport, &format!("/csi.v1.Node/{method}"), request, TIMEOUT).await
}

pub(super) fn failed(method: &str) -> impl FnOnce(Status) -> Failure {
    move |status| grpc::failure(status).with_peer(Peer::CsiDriver).context(method)
}

#[async_trait]
impl PluginHandler for Reconciler {
    async fn register(self: Arc<Self>, discovered: DiscoveredPlugin) -> Result<Session, Failure> {
        let DiscoveredPlugin { name, endpoint, versions, created } = discovered;
        check_driver_name(&name)?;
        if !versions.iter().any(|version| version.trim().trim_start_matches('v').starts_with("1.")) {
            let message = format_args!("none of the CSI versions {versions:?} of driver {name} is supported: 1.x is");
            return Err(Failure::failed(message));
        }
        let info: wire::NodeGetInfoResponse =
            ask(&endpoint, "NodeGetInfo", &()).await.map_err(failed("NodeGetInfo"))?;
        if info.node_id.is_empty() {
            return Err(Failure::failed("error adding CSI driver node info: driverNodeID must not be empty"));
        }
        let topology = info.accessible_topology.unwrap_or_default().segments;
        if let Some(node) = &*self.node.borrow() {
            check_topology(&topology, &node.labels)?;
        }
        let max_volumes = info.max_volumes_per_node.max(0).try_into().unwrap_or(i32::MAX);
        let driver = DriverClient {
            transport: Arc::new(endpoint),
            node_id: info.node_id,
            max_volumes,
            topology,
            warning: Once::new(),
        };
        let registration = self.drivers.join(&name, created, Arc::new(driver));
        Ok(Box::pin(async move {
            let _registration = registration;
            std::future::pending().await
        }))
    }
}

/// A driver may add labels to the Node, but not change one.
pub(super) fn check_topology(
    topology: &BTreeMap<String, String>,
    labels: &BTreeMap<String, String>,
) -> Result<(), Failure> {
    topology.iter().try_for_each(|(key, value)| match labels.get(key) {
        Some(label) if label != value => Err(Failure::failed(format_args!(
            "detected topology value collision: driver reported {key:?}:{value:?} \
             but existing label is {key:?}:{label:?}"
        ))),
        _ => Ok(()),
    })
}
