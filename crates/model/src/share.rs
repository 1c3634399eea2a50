//! The CPUs, memory and devices that a container has to itself.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// What the pod-resources API lists for one container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub cpus: BTreeSet<u32>,
    pub memory: Vec<MemoryBlock>,
    pub devices: Vec<ListedDevice>,
}

/// It is serialized as in the kubelet's checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryBlock {
    #[serde(rename = "numaAffinity")]
    pub numa_nodes: BTreeSet<u32>,
    /// `memory`, or a name such as `hugepages-2Mi`.
    #[serde(rename = "type")]
    pub resource: String,
    /// An init container's block shrinks by what later containers take over.
    #[serde(rename = "size")]
    pub bytes: u64,
}

/// One device of a [`Share`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedDevice {
    pub resource: String,
    pub id: String,
    pub numa_nodes: BTreeSet<u32>,
}

/// What one pod's admission asked of the resource managers, for the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pinning {
    /// How many containers asked for CPUs of their own.
    pub cpus: u32,
    /// How many asked for memory of certain NUMA nodes.
    pub memory: u32,
    pub refused_by: Option<Manager>,
}

/// A resource manager that can refuse a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Cpu,
    Memory,
    Topology,
}
