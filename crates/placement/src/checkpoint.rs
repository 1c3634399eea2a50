//! `cpu_manager_state` and `memory_manager_state`, as the kubelet reads and writes them.
//!
//! The checksum is of Go's dump of the decoded value, so the type and field names below are part of the format.

use std::{collections::BTreeMap, fmt::Display};

use keelet_model::{
    PodUid,
    hash::{dump_list, dump_map, fnv1a},
    text::printable,
};
use serde::{Deserialize, Serialize};

use crate::{
    CheckpointError, Held, MemoryBlock, cpu_list,
    cpus::Cpus,
    memory::{Machine, Memory, NodeState, Table},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct CpuState {
    policy_name: String,
    default_cpu_set: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    entries: Held<String>,
    checksum: u32,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct MemoryState {
    policy_name: String,
    machine_state: Machine,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    entries: Held<Vec<MemoryBlock>>,
    checksum: u32,
}

pub(crate) fn of_cpus(cpus: Option<&Cpus>) -> String {
    let mut state = CpuState { policy_name: cpu_policy(cpus.is_some()).into(), ..CpuState::default() };
    if let Some(cpus) = cpus {
        state.default_cpu_set = cpu_list::format(&cpus.pool());
        for (pod, containers) in &cpus.held {
            let lists = containers.iter().map(|(name, cpus)| (name.clone(), cpu_list::format(cpus)));
            state.entries.insert(pod.clone(), lists.collect());
        }
    }
    state.checksum = state.sum();
    serde_json::to_string(&state).unwrap_or_default()
}

pub(crate) fn of_memory(memory: Option<&Memory>) -> String {
    let mut state = MemoryState { policy_name: memory_policy(memory.is_some()).into(), ..MemoryState::default() };
    if let Some(memory) = memory {
        state.machine_state = memory.machine();
        state.entries = memory.held.clone();
    }
    state.checksum = state.sum();
    serde_json::to_string(&state).unwrap_or_default()
}

pub(crate) fn restore_cpus(text: &str, cpus: Option<&mut Cpus>) -> Result<(), CheckpointError> {
    let state: CpuState = serde_json::from_slice(text.as_bytes()).map_err(damaged)?;
    verify_checksum(state.checksum, state.sum())?;
    verify_policy(&state.policy_name, cpu_policy(cpus.is_some()))?;
    let Some(cpus) = cpus else { return Ok(()) };
    restore_each(state.entries, |pod, lists| {
        let sets = lists.into_iter().map(|(name, list)| Some((name, cpu_list::parse(&list)?)));
        sets.collect::<Option<_>>().is_some_and(|sets| cpus.restore(pod, sets))
    })
}

pub(crate) fn restore_memory(text: &str, memory: Option<&mut Memory>) -> Result<(), CheckpointError> {
    let state: MemoryState = serde_json::from_slice(text.as_bytes()).map_err(damaged)?;
    verify_checksum(state.checksum, state.sum())?;
    verify_policy(&state.policy_name, memory_policy(memory.is_some()))?;
    memory.map_or(Ok(()), |memory| restore_each(state.entries, |pod, blocks| memory.restore(pod, blocks)))
}

fn cpu_policy(is_static: bool) -> &'static str {
    if is_static { "static" } else { "none" }
}

fn memory_policy(is_static: bool) -> &'static str {
    if is_static { "Static" } else { "None" }
}

fn damaged(cause: impl Display) -> CheckpointError {
    CheckpointError::Damaged(printable(&cause.to_string()).into_owned())
}

/// Old kubelets wrote no checksum, which reads as zero.
fn verify_checksum(stored: u32, computed: u32) -> Result<(), CheckpointError> {
    if stored == computed || stored == 0 { Ok(()) } else { Err(damaged("its checksum is wrong")) }
}

fn verify_policy(stored: &str, configured: &'static str) -> Result<(), CheckpointError> {
    if stored == configured { Ok(()) } else { Err(CheckpointError::OtherPolicy { stored: stored.into(), configured }) }
}

fn restore_each<T>(
    held: Held<T>,
    mut restore: impl FnMut(PodUid, BTreeMap<String, T>) -> bool,
) -> Result<(), CheckpointError> {
    let misfits = held.into_iter().filter_map(|(pod, share)| (!restore(pod.clone(), share)).then(|| pod.to_string()));
    match misfits.collect::<Vec<_>>().join(", ") {
        pods if pods.is_empty() => Ok(()),
        pods => Err(CheckpointError::NoLongerFits { pods }),
    }
}

impl CpuState {
    fn sum(&self) -> u32 {
        let Self { policy_name, default_cpu_set, .. } = self;
        let entries = dump_map(&self.entries, |containers| dump_map(containers, String::clone));
        let dump = format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){policy_name} DefaultCPUSet:(string){default_cpu_set} \
             Entries:(map[string]map[string]string){entries} Checksum:(checksum.Checksum)0}}"
        );
        fnv1a(dump.as_bytes())
    }
}

impl MemoryState {
    fn sum(&self) -> u32 {
        let (policy, machine) = (&self.policy_name, dump_map(&self.machine_state, dump_node));
        let entries = dump_map(&self.entries, |containers| {
            dump_map(containers, |blocks| dump_list(blocks.iter().map(dump_block)))
        });
        let dump = format!(
            "(*state.MemoryManagerCheckpoint){{PolicyName:(string){policy} MachineState:(state.NUMANodeMap){machine} \
             Entries:(state.ContainerMemoryAssignments){entries} Checksum:(checksum.Checksum)0}}"
        );
        fnv1a(dump.as_bytes())
    }
}

fn dump_node(NodeState { number_of_assignments, memory_map, cells }: &NodeState) -> String {
    let (tables, cells) = (dump_map(memory_map, dump_table), dump_list(cells));
    format!(
        "<*>{{NumberOfAssignments:(int){number_of_assignments} \
         MemoryMap:(map[v1.ResourceName]*state.MemoryTable){tables} Cells:([]int){cells}}}"
    )
}

fn dump_table(Table { total, system_reserved, allocatable, reserved, free }: &Table) -> String {
    format!(
        "<*>{{TotalMemSize:(uint64){total} SystemReserved:(uint64){system_reserved} Allocatable:(uint64){allocatable} \
         Reserved:(uint64){reserved} Free:(uint64){free}}}"
    )
}

fn dump_block(MemoryBlock { numa_nodes, resource, bytes }: &MemoryBlock) -> String {
    let nodes = dump_list(numa_nodes);
    format!("{{NUMAAffinity:([]int){nodes} Type:(v1.ResourceName){resource} Size:(uint64){bytes}}}")
}
