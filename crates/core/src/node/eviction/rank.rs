//! Which pod goes first.

use std::cmp::Reverse;

use keelet_model::{
    Pod, Quantity,
    event::Annotations,
    eviction::{Pressure, Signal},
    resources::{self, EPHEMERAL_STORAGE, MEMORY},
    usage::{DiskUsage, NodeUsage, PodUsage},
};

use crate::pod::PodRecord;

/// Of pods and what each uses: those that use more than they requested, then the lowest priority, then the furthest
/// over the request. Processes cannot be requested, so there priority leads.
pub(super) fn first(candidates: Vec<(&PodRecord, u64)>, signal: Signal) -> Option<(&PodRecord, u64)> {
    candidates.into_iter().min_by_key(|(record, used)| {
        let over = i128::from(*used) - i128::from(requested(record, signal));
        (over <= 0 && signal != Signal::Pids, record.pod.priority(), Reverse(over), Reverse(record.serial))
    })
}

/// The end of the message that an evicted pod gets.
pub(super) fn describe(record: &PodRecord, used: u64, signal: Signal) -> String {
    if signal == Signal::Pids || signal.counts_inodes() {
        return format!("The pod was using {used} {}. ", signal.resource());
    }
    let requested = Quantity::from_bytes(requested(record, signal));
    format!("The pod was using {}Ki of {}, and its request is {requested}. ", used / 1024, signal.resource())
}

/// The kubelet's annotations of the `Evicted` event: what ran short, and which containers used more than they requested.
pub(super) fn annotations(pod: &Pod, usage: &PodUsage, signal: Signal) -> Annotations {
    let resource = signal.resource();
    let (mut offenders, mut amounts) = (Vec::new(), Vec::new());
    for (_, container) in resources::sized_containers(pod) {
        let used = match resource {
            MEMORY => usage.container_working_sets.get(&container.name).copied(),
            EPHEMERAL_STORAGE => usage
                .containers
                .get(&container.name)
                .map(|files| [files.writable_layer, files.logs].into_iter().flatten().sum::<DiskUsage>().bytes),
            _ => None,
        };
        if let Some(used) = used
            && used > resources::request(container.resources.as_ref(), resource).bytes()
        {
            offenders.push(container.name.as_str());
            amounts.push(Quantity::from_bytes(used).to_string());
        }
    }
    let mut annotations = Annotations::from([
        ("starved_resource", resource.to_owned()),
        ("offending_containers", offenders.join(",")),
        ("offending_containers_usage", amounts.join(",")),
    ]);
    if let (MEMORY, Some(used)) = (resource, usage.working_set_bytes)
        && !resources::request(resources::pod_level(pod), MEMORY).is_zero()
    {
        annotations.insert("offending_pod", pod.name().to_owned());
        annotations.insert("offending_pod_usage", Quantity::from_bytes(used).to_string());
    }
    annotations
}

fn requested(record: &PodRecord, signal: Signal) -> u64 {
    let resource = [MEMORY, EPHEMERAL_STORAGE].into_iter().find(|resource| *resource == signal.resource());
    resource.and_then(|resource| record.requests.get(resource)).map_or(0, |amount| amount.bytes())
}

/// How much of what is short the pod's eviction would free. `None` if any part of that is unknown.
pub(super) fn used(usage: &PodUsage, signal: Signal, node: &NodeUsage) -> Option<u64> {
    match signal.pressure() {
        Pressure::Memory => usage.working_set_bytes,
        Pressure::Pid => usage.processes,
        Pressure::Disk => {
            let total = disk_usage(usage, signal, node)?;
            Some(if signal.counts_inodes() { total.inodes } else { total.bytes })
        }
    }
}

/// Only what lies on the filesystem that is short.
fn disk_usage(usage: &PodUsage, signal: Signal, node: &NodeUsage) -> Option<DiskUsage> {
    let mut parts = Vec::new();
    if signal.watches(node.container_fs, node) {
        if usage.layers_unknown {
            return None;
        }
        parts.extend(usage.containers.values().filter_map(|container| container.writable_layer));
    }
    if signal.watches(node.node_fs, node) {
        if usage.files_unknown {
            return None;
        }
        parts.extend(usage.containers.values().filter_map(|container| container.logs));
        parts.extend(usage.local_volumes.values().copied());
    }
    Some(parts.into_iter().sum())
}

#[cfg(test)]
mod tests {
    use keelet_model::usage::{ContainerUsage, Filesystem};

    use super::*;

    #[test]
    fn with_a_separate_image_disk_each_signal_needs_only_the_figures_of_its_own() {
        let disk = |device| Some(Filesystem { device, ..Filesystem::default() });
        let node = NodeUsage { node_fs: disk(1), image_fs: disk(2), container_fs: disk(2), ..NodeUsage::default() };
        let size = |bytes| Some(DiskUsage { bytes, inodes: 1 });
        let container = ContainerUsage { writable_layer: size(700), logs: size(30), is_running: true };
        let known = PodUsage { containers: [("main".to_owned(), container)].into(), ..PodUsage::default() };
        let both = |usage| [Signal::NodeFsBytes, Signal::ImageFsBytes].map(|signal| used(&usage, signal, &node));
        assert_eq!(both(PodUsage { layers_unknown: true, ..known.clone() }), [Some(30), None]);
        assert_eq!(both(PodUsage { files_unknown: true, ..known }), [None, Some(700)]);
    }
}
