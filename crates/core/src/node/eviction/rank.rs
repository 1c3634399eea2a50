//! Which pod goes first.

use std::{cmp::Reverse, collections::BTreeMap};

use keelet_model::{
    PodUid, Quantity,
    eviction::{Pressure, Signal},
    resources::{EPHEMERAL_STORAGE, MEMORY},
    usage::{DiskUsage, NodeUsage, PodUsage},
};

use crate::pod::PodRecord;

/// Pods that use more than they requested, then the lowest priority, then the furthest over the request. A pod that
/// could not be measured counts as the worst of its priority. Processes cannot be requested, so there priority leads.
pub(super) fn first<'a>(
    candidates: impl Iterator<Item = &'a PodRecord>,
    usage: &BTreeMap<PodUid, PodUsage>,
    signal: Signal,
    node: &NodeUsage,
) -> Option<&'a PodRecord> {
    candidates.min_by_key(|record| {
        let used = usage.get(record.uid()).and_then(|usage| used(usage, signal, node));
        let over = used.map_or(i128::MAX, |used| i128::from(used) - i128::from(requested(record, signal)));
        (over <= 0 && signal != Signal::Pids, record.pod.priority(), Reverse(over), Reverse(record.serial))
    })
}

pub(super) fn describe(record: &PodRecord, usage: Option<&PodUsage>, signal: Signal, node: &NodeUsage) -> String {
    let Some(used) = usage.and_then(|usage| used(usage, signal, node)) else { return String::new() };
    if signal == Signal::Pids || signal.counts_inodes() {
        return format!("The pod was using {used} {}. ", signal.resource());
    }
    let requested = Quantity::from_bytes(requested(record, signal));
    format!("The pod was using {}Ki of {}, and its request is {requested}. ", used / 1024, signal.resource())
}

fn requested(record: &PodRecord, signal: Signal) -> u64 {
    let resource = [MEMORY, EPHEMERAL_STORAGE].into_iter().find(|resource| *resource == signal.resource());
    resource.and_then(|resource| record.requests.get(resource)).map_or(0, |amount| amount.bytes())
}

fn used(usage: &PodUsage, signal: Signal, node: &NodeUsage) -> Option<u64> {
    match signal.pressure() {
        Pressure::Memory => usage.working_set_bytes,
        Pressure::Pid => usage.processes,
        // Only what lies on the filesystem that is short.
        Pressure::Disk => {
            let containers = || usage.containers.values();
            let layers =
                containers().filter_map(|each| each.writable_layer).filter(|_| signal.watches(node.container_fs, node));
            let files = containers().filter_map(|each| each.logs).chain(usage.local_volumes.values().copied());
            let total: DiskUsage = layers.chain(files.filter(|_| signal.watches(node.node_fs, node))).sum();
            Some(if signal.counts_inodes() { total.inodes } else { total.bytes })
        }
    }
}
