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
