//! The memory policy `Static`: a Guaranteed container's memory and huge pages come from a fixed set of NUMA nodes.
//!
//! The kernel does not say which of those nodes it draws on, so two containers' sets are either equal or apart.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{
    PodUid, Quantity,
    resources::{self, HUGEPAGES_PREFIX, MEMORY, Resources},
    topology::Topology,
};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Held, MemoryBlock, Rejection,
    align::{self, Affinity, Hint, Nodes},
    claim::Claim,
};

/// Bytes, by resource.
type Amounts<'a> = BTreeMap<&'a str, u64>;

/// One NUMA node, as the kubelet's checkpoint has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeState {
    pub(crate) number_of_assignments: u64,
    pub(crate) memory_map: BTreeMap<String, Table>,
    /// The set that it is used in.
    pub(crate) cells: BTreeSet<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Table {
    pub(crate) total: u64,
    pub(crate) system_reserved: u64,
    pub(crate) allocatable: u64,
    pub(crate) reserved: u64,
    pub(crate) free: u64,
}

pub(crate) type Machine = BTreeMap<u32, NodeState>;

#[derive(Clone, Debug)]
pub(crate) struct Memory {
    idle: Machine,
    pub(crate) held: Held<Vec<MemoryBlock>>,
}

impl Memory {
    pub(crate) fn new(reserved: &BTreeMap<u32, Resources>, topology: &Topology) -> Result<Self, Error> {
        align::check_node_numbers(topology, "memoryManagerPolicy")?;
        let mut idle = Machine::new();
        for (number, node) in &topology.numa_nodes {
            let table = |total, free| Table { total, system_reserved: 0, allocatable: free, reserved: 0, free };
            let (mut memory_map, mut ordinary) = (BTreeMap::new(), node.memory_bytes);
            for (size, pages) in &node.hugepages {
                let bytes = size.saturating_mul(*pages);
                ordinary = ordinary.saturating_sub(bytes);
                memory_map.insert(format!("{HUGEPAGES_PREFIX}{}", Quantity::from_bytes(*size)), table(bytes, bytes));
            }
            memory_map.insert(MEMORY.into(), table(node.memory_bytes, ordinary));
            idle.insert(*number, NodeState { number_of_assignments: 0, memory_map, cells: [*number].into() });
        }
        for (number, amounts) in reserved {
            let fail = |cause| Error { field: "reservedMemory", cause };
            let node = idle.get_mut(number).ok_or_else(|| fail(format!("the machine has no NUMA node {number}")))?;
            for (resource, amount) in amounts {
                let table = node.memory_map.get_mut(resource).filter(|table| table.free >= amount.bytes());
                let table =
                    table.ok_or_else(|| fail(format!("NUMA node {number} has less than {amount} of {resource}")))?;
                table.system_reserved = amount.bytes();
                table.allocatable -= amount.bytes();
                table.free = table.allocatable;
            }
        }
        Ok(Self { idle, held: Held::new() })
    }

    pub(crate) fn allocatable(&self) -> Vec<MemoryBlock> {
        let mut blocks = Vec::new();
        for (number, node) in &self.idle {
            for (resource, table) in node.memory_map.iter().filter(|(_, table)| table.allocatable > 0) {
                blocks.push(MemoryBlock {
                    numa_nodes: [*number].into(),
                    resource: resource.clone(),
                    bytes: table.free,
                });
            }
        }
        blocks
    }

    pub(crate) fn machine(&self) -> Machine {
        let mut machine = self.idle.clone();
        for block in self.held.values().flat_map(BTreeMap::values).flatten() {
            charge(&mut machine, block);
        }
        machine
    }

    pub(crate) fn lacks(&self, claim: Claim<'_>) -> bool {
        self.own_nodes(claim).is_none() && !wanted(claim).is_empty()
    }

    /// `None` also where no set will do, so that the rejection is [`Self::take`]'s, as it is in the kubelet.
    pub(crate) fn hints(&self, claim: Claim<'_>) -> Option<Vec<Hint>> {
        match self.own_nodes(claim) {
            Some(nodes) => Some(vec![Hint { nodes, preferred: true }]),
            None => Some(self.options(claim)).filter(|hints| !hints.is_empty()),
        }
    }

    /// Takes the best set that can supply the claim and contains the chosen nodes.
    pub(crate) fn take(&mut self, claim: Claim<'_>, affinity: Affinity) -> Result<(), Rejection> {
        if !self.lacks(claim) {
            return Ok(());
        }
        let around =
            self.options(claim).into_iter().filter(|hint| hint.nodes.covers(affinity.nodes.unwrap_or_default()));
        let cause = match around.min_by_key(|hint| (!hint.preferred, hint.nodes.count(), hint.nodes)) {
            Some(best) if best.preferred || !affinity.preferred || Some(best.nodes) == affinity.nodes => {
                self.record(claim, best.nodes);
                return Ok(());
            }
            Some(_) => "failed to find the extended preferred hint",
            None if self.options(claim).is_empty() => {
                "failed to get the default NUMA affinity, no NUMA nodes with enough memory is available"
            }
            None => "failed to find NUMA nodes to extend the current topology hint",
        };
        Err(Rejection::unexpected(&format!("[memorymanager] {cause}")))
    }

    pub(crate) fn adopt(&mut self, claim: Claim<'_>, numbers: &BTreeSet<u32>) -> bool {
        let fits =
            self.lacks(claim) && supplies(&self.machine(), numbers, &self.needed(claim, &wanted(claim), numbers));
        if fits {
            self.record(claim, Nodes::of(numbers));
        }
        fits
    }

    /// Takes up one pod of a checkpoint, unless its nodes can no longer supply it.
    pub(crate) fn restore(&mut self, pod: PodUid, mut containers: BTreeMap<String, Vec<MemoryBlock>>) -> bool {
        self.held.remove(&pod);
        containers.retain(|_, blocks| !blocks.is_empty());
        let mut machine = self.machine();
        for block in containers.values().flatten() {
            if !supplies(&machine, &block.numa_nodes, &[(block.resource.as_str(), block.bytes)].into()) {
                return false;
            }
            charge(&mut machine, block);
        }
        if !containers.is_empty() {
            self.held.insert(pod, containers);
        }
        true
    }

    fn own_nodes(&self, claim: Claim<'_>) -> Option<Nodes> {
        let (_, blocks) = self.held.get(claim.pod.uid())?.iter().find(|(name, _)| claim.covers(name))?;
        Some(Nodes::of(&blocks.first()?.numa_nodes))
    }

    fn options(&self, claim: Claim<'_>) -> Vec<Hint> {
        let (wanted, machine) = (wanted(claim), self.machine());
        if wanted.is_empty() {
            return Vec::new();
        }
        let now = |nodes: Nodes| {
            let numbers = nodes.numbers().collect();
            supplies(&machine, &numbers, &self.needed(claim, &wanted, &numbers))
        };
        align::hints(
            Nodes::of(machine.keys()),
            &|nodes| supplies(&self.idle, &nodes.numbers().collect(), &wanted),
            &now,
        )
    }

    /// What is wanted, less what earlier init containers hold on the same nodes.
    fn needed<'a>(&self, claim: Claim<'_>, wanted: &Amounts<'a>, numbers: &BTreeSet<u32>) -> Amounts<'a> {
        let mut needed = wanted.clone();
        let others = self.held.get(claim.pod.uid()).into_iter().flatten().filter(|(name, _)| claim.succeeds(name));
        for block in others.flat_map(|(_, blocks)| blocks).filter(|block| block.numa_nodes == *numbers) {
            if let Some(bytes) = needed.get_mut(block.resource.as_str()) {
                *bytes = bytes.saturating_sub(block.bytes);
            }
        }
        needed
    }

    /// What is reused moves out of the init containers' blocks, so that the blocks add up to what the pod holds.
    fn record(&mut self, claim: Claim<'_>, nodes: Nodes) {
        let containers = self.held.entry(claim.pod.uid().clone()).or_default();
        let mut blocks = Vec::new();
        for (resource, bytes) in wanted(claim) {
            let block = MemoryBlock { numa_nodes: nodes.numbers().collect(), resource: resource.into(), bytes };
            let earlier = containers.iter_mut().filter(|(name, _)| claim.succeeds(name)).flat_map(|(_, blocks)| blocks);
            let mut left = bytes;
            for old in earlier.filter(|old| old.resource == resource && old.numa_nodes == block.numa_nodes) {
                let moved = left.min(old.bytes);
                old.bytes -= moved;
                left -= moved;
            }
            blocks.push(block);
        }
        containers.insert(claim.name().into(), blocks);
    }
}

fn wanted(claim: Claim<'_>) -> Amounts<'_> {
    if !claim.is_pinned() {
        return Amounts::new();
    }
    let lists = claim.containers().filter_map(|(_, container)| container.resources.as_ref()?.requests.as_ref());
    let names = lists.flat_map(BTreeMap::keys).filter(|name| *name == MEMORY || name.starts_with(HUGEPAGES_PREFIX));
    let peak = |name| claim.peak(&|container| resources::request(container.resources.as_ref(), name).bytes());
    names.map(|name| (name.as_str(), peak(name))).collect()
}

/// Whether the nodes exist, are in use in no other set, and have that much free between them.
fn supplies(machine: &Machine, numbers: &BTreeSet<u32>, amounts: &Amounts<'_>) -> bool {
    let nodes = || numbers.iter().filter_map(|number| machine.get(number));
    let free =
        |resource: &str| -> u64 { nodes().filter_map(|node| node.memory_map.get(resource)).map(|it| it.free).sum() };
    !numbers.is_empty()
        && nodes().filter(|node| node.number_of_assignments == 0 || node.cells == *numbers).count() == numbers.len()
        && amounts.iter().all(|(resource, bytes)| free(resource) >= *bytes)
}

/// Fills the block's nodes in order of number.
fn charge(machine: &mut Machine, block: &MemoryBlock) {
    let mut left = block.bytes;
    for (_, node) in machine.iter_mut().filter(|(number, _)| block.numa_nodes.contains(number)) {
        node.number_of_assignments += 1;
        node.cells.clone_from(&block.numa_nodes);
        if let Some(table) = node.memory_map.get_mut(&block.resource) {
            let part = left.min(table.free);
            table.free -= part;
            table.reserved += part;
            left -= part;
        }
    }
}
