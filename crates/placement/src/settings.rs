//! The operator's choice of policies. The defaults place nothing.

use std::collections::BTreeMap;

use keelet_model::resources::Resources;

use crate::cpu_list::CpuSet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlacementSettings {
    /// `None` is the policy `none`.
    pub static_cpus: Option<StaticCpus>,
    /// For the memory policy `Static`, what is reserved on each NUMA node. `None` is the policy `None`.
    pub static_memory: Option<BTreeMap<u32, Resources>>,
    pub alignment: Alignment,
}

/// The CPU policy `static`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaticCpus {
    pub reserved: ReservedCpus,
    pub options: CpuOptions,
}

/// The CPUs that no container gets to itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReservedCpus {
    Listed(CpuSet),
    /// So many, from the lowest cores up.
    Count(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// `full-pcpus-only`
    pub whole_cores: bool,
    /// `strict-cpu-reservation`
    pub strict_reservation: bool,
    /// `distribute-cpus-across-numa`
    pub spread_over_numa: bool,
    /// `prefer-align-cpus-by-uncorecache`
    pub align_by_cache: bool,
}

/// The topology manager's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alignment {
    pub policy: TopologyPolicy,
    pub scope: Scope,
    /// `prefer-closest-numa-nodes`
    pub prefer_closest: bool,
    /// `max-allowable-numa-nodes`
    pub max_numa_nodes: usize,
}

impl Default for Alignment {
    fn default() -> Self {
        Self { policy: TopologyPolicy::None, scope: Scope::Container, prefer_closest: false, max_numa_nodes: 8 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopologyPolicy {
    None,
    BestEffort,
    Restricted,
    SingleNumaNode,
}

/// What is aligned as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Container,
    Pod,
}
