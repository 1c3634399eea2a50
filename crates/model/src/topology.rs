//! How the machine's CPUs and memory are laid out.

use std::collections::BTreeMap;

/// The CPUs and NUMA nodes of a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// The logical CPUs that are online, by number.
    pub cpus: BTreeMap<u32, Cpu>,
    /// By number. A kernel without NUMA has node 0 alone.
    pub numa_nodes: BTreeMap<u32, NumaNode>,
}

/// Where one logical CPU sits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    pub numa_node: u32,
    pub socket: u32,
    /// The lowest CPU number on its physical core, so unique across sockets.
    pub core: u32,
    /// Equal for CPUs that share a level 3 cache. It is the socket where the kernel shows no such cache.
    pub l3_cache: u32,
}

/// The memory of one NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NumaNode {
    /// Huge pages included.
    pub memory_bytes: u64,
    /// The number of pages, by page size in bytes.
    pub hugepages: BTreeMap<u64, u64>,
    /// The relative cost of reaching each node, by its number. Empty if the kernel does not say.
    pub distances: BTreeMap<u32, u32>,
}
