//! The topology policies: each resource says which sets of NUMA nodes could supply it, and one set is chosen.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{share::Manager, topology::Topology};

use crate::{Alignment, Error, Rejection, Scope, TopologyPolicy};

/// Every set is tried on up to ten NUMA nodes. On more, the narrowest this many are, and the whole machine.
const MOST_SETS: usize = 1024;

/// A set of NUMA nodes, one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nodes(u64);

impl Nodes {
    /// A device may name any node. One above 63 is in no set, as a machine that has it is refused.
    pub(crate) fn of<'a>(numbers: impl IntoIterator<Item = &'a u32>) -> Self {
        Self(numbers.into_iter().fold(0, |bits, number| bits | 1_u64.checked_shl(*number).unwrap_or(0)))
    }

    pub(crate) fn numbers(self) -> impl Iterator<Item = u32> {
        (0..u64::BITS).filter(move |number| self.0 >> number & 1 == 1)
    }

    pub(crate) fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub(crate) fn has(self, number: u32) -> bool {
        self.meets(Self::of([&number]))
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Narrowest first.
    fn subsets(self) -> Vec<Self> {
        let mut sets = vec![Self(0)];
        let mut next = 0;
        while sets.len() < MOST_SETS
            && let Some(Self(base)) = sets.get(next).copied()
        {
            sets.extend(self.numbers().map(|number| 1 << number).filter(|bit| *bit > base).map(|bit| Self(base | bit)));
            next += 1;
        }
        if sets.last() != Some(&self) {
            sets.push(self);
        }
        sets.split_off(1)
    }
}

pub(crate) fn check_node_numbers(topology: &Topology, field: &'static str) -> Result<(), Error> {
    match topology.numa_nodes.keys().find(|number| **number >= u64::BITS) {
        Some(number) => Err(Error { field, cause: format!("NUMA node {number} is above the limit of 63") }),
        None => Ok(()),
    }
}

/// A set that could supply a resource now. It is preferred if no narrower one could on an idle machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hint {
    pub(crate) nodes: Nodes,
    pub(crate) preferred: bool,
}

/// The hints of one resource, among the subsets of `machine`.
pub(crate) fn hints(machine: Nodes, when_idle: &dyn Fn(Nodes) -> bool, now: &dyn Fn(Nodes) -> bool) -> Vec<Hint> {
    let sets = machine.subsets();
    let narrowest = sets.iter().copied().find(|set| when_idle(*set)).unwrap_or(machine).count();
    sets.into_iter()
        .filter(|set| now(*set))
        .map(|nodes| Hint { nodes, preferred: nodes.count() == narrowest })
        .collect()
}

/// Where a claim's resources should come from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Affinity {
    /// `None` is anywhere.
    pub(crate) nodes: Option<Nodes>,
    pub(crate) preferred: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Aligner {
    settings: Alignment,
    machine: Nodes,
    /// From one node to another. Empty unless closeness counts.
    distances: BTreeMap<(u32, u32), u32>,
}

impl Aligner {
    pub(crate) fn new(settings: Alignment, topology: &Topology) -> Result<Self, Error> {
        if settings.policy == TopologyPolicy::None {
            return Ok(Self::default());
        }
        check_node_numbers(topology, "topologyManagerPolicy")?;
        let (field, nodes) = ("topologyManagerPolicyOptions", &topology.numa_nodes);
        if nodes.len() > settings.max_numa_nodes {
            let (count, most) = (nodes.len(), settings.max_numa_nodes);
            let cause = format!("the machine has {count} NUMA nodes, but max-allowable-numa-nodes is {most}");
            return Err(Error { field, cause });
        }
        let mut distances = BTreeMap::new();
        if settings.prefer_closest && nodes.len() > 1 {
            for (from, node) in nodes {
                if node.distances.is_empty() {
                    let cause =
                        format!("prefer-closest-numa-nodes: the kernel gives no distances for NUMA node {from}");
                    return Err(Error { field, cause });
                }
                distances.extend(node.distances.iter().map(|(to, distance)| ((*from, *to), *distance)));
            }
        }
        Ok(Self { settings, machine: Nodes::of(nodes.keys()), distances })
    }

    pub(crate) fn scope(&self) -> Scope {
        self.settings.scope
    }

    /// `ask` gives the hints of each resource that cares, and is not called under the policy `none`.
    pub(crate) fn choose(&self, ask: impl FnOnce(Nodes) -> Vec<Vec<Hint>>) -> Result<Affinity, Rejection> {
        let policy = self.settings.policy;
        let resources = if policy == TopologyPolicy::None { Vec::new() } else { ask(self.machine) };
        let Some(first) = resources.first() else { return Ok(Affinity::default()) };
        let agreed = first.iter().map(|hint| hint.nodes).filter(|nodes| {
            (policy != TopologyPolicy::SingleNumaNode || nodes.count() == 1)
                && resources.iter().all(|hints| hints.iter().any(|hint| hint.preferred && hint.nodes == *nodes))
        });
        match agreed.min_by_key(|nodes| self.cost(*nodes)) {
            Some(nodes) => Ok(Affinity { nodes: Some(nodes), preferred: true }),
            None if policy == TopologyPolicy::BestEffort => {
                Ok(Affinity { nodes: Some(self.compromise(&resources)), preferred: false })
            }
            None => Err(Rejection {
                by: Some(Manager::Topology),
                reason: "TopologyAffinityError",
                message: "Resources cannot be allocated with Topology locality".into(),
            }),
        }
    }

    /// Of the overlaps of one hint from each resource, the nearest in width to what the widest resource needs.
    fn compromise(&self, resources: &[Vec<Hint>]) -> Nodes {
        let (mut overlaps, mut width) = (BTreeSet::from([self.machine]), 0);
        for hints in resources.iter().filter(|hints| !hints.is_empty()) {
            width = width.max(hints.iter().map(|hint| hint.nodes.count()).min().unwrap_or(0));
            let mut narrowed = BTreeSet::new();
            for set in overlaps {
                narrowed.extend(hints.iter().filter(|it| it.nodes.meets(set)).map(|it| Nodes(it.nodes.0 & set.0)));
            }
            overlaps = narrowed;
        }
        let rank = |set: &Nodes| (set.count() > width, set.count().abs_diff(width), self.cost(*set));
        overlaps.into_iter().min_by_key(rank).unwrap_or(self.machine)
    }

    /// Narrower, then closer, then lower numbers.
    fn cost(&self, nodes: Nodes) -> (u32, u64, Nodes) {
        let within = self.distances.iter().filter(|((from, to), _)| nodes.has(*from) && nodes.has(*to));
        (nodes.count(), within.map(|(_, distance)| u64::from(*distance)).sum(), nodes)
    }
}
