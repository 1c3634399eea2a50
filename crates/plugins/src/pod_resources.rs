//! The pod-resources API, through which monitoring agents learn which container holds what.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_model::{
    Failure, Pod, Role, api,
    meter::{Measurement, Meter, PodResourcesMethod},
    share::Share,
};
use tonic::Status;

use crate::{
    Dra,
    grpc::{self, Replies, Service},
    proto::pod_resources as wire,
};

/// What the core has handed out. It is asked once for each request.
#[async_trait]
pub trait Assignments: Send + Sync {
    /// The pods that are admitted and have not finished.
    async fn pods(&self) -> Result<Vec<AssignedPod>, Failure>;

    /// All that can be handed out for exclusive use, whether it is or not.
    async fn allocatable(&self) -> Result<Share, Failure>;
}

/// A pod, with what its containers hold.
#[derive(Clone, Debug)]
pub struct AssignedPod {
    /// Its spec.
    pub pod: Pod,
    /// `status.resourceClaimStatuses`
    pub claim_statuses: Vec<api::PodResourceClaimStatus>,
    /// By name. A container that holds nothing may be left out.
    pub containers: BTreeMap<String, Share>,
}

pub(crate) struct Lister {
    pub(crate) assignments: Arc<dyn Assignments>,
    pub(crate) dra: Dra,
    pub(crate) meter: Meter,
}

#[async_trait]
impl Service for Lister {
    async fn answer(&self, method: &str, request: Bytes) -> Result<Replies, Status> {
        let (version, method, answer) = match method {
            "/v1alpha1.PodResourcesLister/List" => {
                ("v1alpha1", PodResourcesMethod::List, self.list(describe_v1alpha1).await)
            }
            "/v1.PodResourcesLister/List" => {
                ("v1", PodResourcesMethod::List, self.list(|pod| self.describe(pod)).await)
            }
            "/v1.PodResourcesLister/Get" => ("v1", PodResourcesMethod::Get, self.get(request).await),
            "/v1.PodResourcesLister/GetAllocatableResources" => {
                ("v1", PodResourcesMethod::GetAllocatable, self.allocatable().await)
            }
            _ => return Err(Status::unimplemented(format!("unknown method {method}"))),
        };
        self.meter.record(Measurement::PodResourcesRequest { version, method, failed: answer.is_err() });
        answer
    }
}

fn unavailable(failure: Failure) -> Status {
    Status::unavailable(failure.message)
}

impl Lister {
    async fn list(&self, describe: impl Fn(AssignedPod) -> wire::PodResources) -> Result<Replies, Status> {
        let pods = self.assignments.pods().await.map_err(unavailable)?;
        Ok(grpc::reply(&wire::ListPodResourcesResponse { pod_resources: pods.into_iter().map(describe).collect() }))
    }

    async fn get(&self, request: Bytes) -> Result<Replies, Status> {
        let wire::GetPodResourcesRequest { pod_name, pod_namespace } = grpc::decode(request)?;
        let mut pods = self.assignments.pods().await.map_err(unavailable)?.into_iter();
        let pod = pods
            .find(|each| each.pod.name() == pod_name && each.pod.namespace() == pod_namespace)
            .ok_or_else(|| Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found")))?;
        Ok(grpc::reply(&wire::GetPodResourcesResponse { pod_resources: Some(self.describe(pod)) }))
    }

    async fn allocatable(&self) -> Result<Replies, Status> {
        let wire::ContainerResources { devices, cpu_ids, memory, .. } =
            resources(self.assignments.allocatable().await.map_err(unavailable)?);
        Ok(grpc::reply(&wire::AllocatableResourcesResponse { devices, cpu_ids, memory }))
    }

    fn describe(&self, assigned: AssignedPod) -> wire::PodResources {
        let AssignedPod { pod, claim_statuses, mut containers } = assigned;
        let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::Sidecar | Role::App));
        let containers = lasting.map(|(_, container)| wire::ContainerResources {
            name: container.name.clone(),
            dynamic_resources: self.dra.describe(&pod, &claim_statuses, container),
            ..resources(containers.remove(&container.name).unwrap_or_default())
        });
        wire::PodResources {
            name: pod.name().into(),
            namespace: pod.namespace().into(),
            containers: containers.collect(),
        }
    }
}

/// `v1alpha1` has `v1`'s field numbers, but knows only app containers and the ids of their devices.
fn describe_v1alpha1(assigned: AssignedPod) -> wire::PodResources {
    let AssignedPod { pod, mut containers, .. } = assigned;
    let containers = pod.spec().containers.iter().map(|container| {
        let devices = resources(containers.remove(&container.name).unwrap_or_default()).devices;
        let devices = devices.into_iter().map(|devices| wire::ContainerDevices { topology: None, ..devices }).collect();
        wire::ContainerResources { name: container.name.clone(), devices, ..Default::default() }
    });
    wire::PodResources { name: pod.name().into(), namespace: pod.namespace().into(), containers: containers.collect() }
}

fn resources(assigned: Share) -> wire::ContainerResources {
    let devices = assigned.devices.into_iter().map(|device| wire::ContainerDevices {
        resource_name: device.resource,
        device_ids: vec![device.id],
        topology: topology(device.numa_nodes),
    });
    let memory = assigned.memory.into_iter().map(|block| wire::ContainerMemory {
        memory_type: block.resource,
        size: block.bytes,
        topology: topology(block.numa_nodes),
    });
    wire::ContainerResources {
        devices: devices.collect(),
        cpu_ids: assigned.cpus.into_iter().map(i64::from).collect(),
        memory: memory.collect(),
        ..Default::default()
    }
}

fn topology(numa_nodes: BTreeSet<u32>) -> Option<wire::TopologyInfo> {
    let nodes: Vec<_> = numa_nodes.into_iter().map(|id| wire::NumaNode { id: id.into() }).collect();
    (!nodes.is_empty()).then_some(wire::TopologyInfo { nodes })
}
