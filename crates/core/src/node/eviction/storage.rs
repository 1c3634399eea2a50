//! A pod's own limits on local storage.

use keelet_model::{
    ContainerSpec, Pod, Quantity, VolumeSpec,
    resources::{self, EPHEMERAL_STORAGE},
    text::quote,
    usage::{NodeUsage, PodUsage},
};

fn size_limit(volume: &VolumeSpec) -> Option<Quantity> {
    Some(Quantity::of(volume.empty_dir.as_ref()?.size_limit.as_ref()?)).filter(|limit| !limit.is_zero())
}

fn container_limit(container: &ContainerSpec) -> Option<Quantity> {
    Some(resources::limit(container.resources.as_ref(), EPHEMERAL_STORAGE)).filter(|limit| !limit.is_zero())
}

/// Only such pods have their directories walked.
pub(super) fn has_limits(pod: &Pod) -> bool {
    pod.volumes().iter().any(|volume| size_limit(volume).is_some())
        || pod.containers().any(|(_, container)| container_limit(container).is_some())
}

/// The first limit that the pod exceeds: the signal that counts it, and the message. A figure that is missing can
/// only hide a breach, never make one.
pub(super) fn breach(pod: &Pod, usage: &PodUsage, node: &NodeUsage) -> Option<(&'static str, String)> {
    let volume = pod.volumes().iter().find_map(|volume| {
        let (limit, name) = (size_limit(volume)?, &volume.name);
        let used = usage.local_volumes.get(name).or(usage.memory_volumes.get(name))?;
        let message = format!("Usage of EmptyDir volume {} exceeds the limit \"{limit}\". ", quote(name));
        (used.bytes > limit.bytes()).then_some(("emptydirfs.limit", message))
    });
    let whole = || {
        let limit = *resources::pod_limits(pod).get(EPHEMERAL_STORAGE).filter(|limit| !limit.is_zero())?;
        let message = format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. ");
        (usage.ephemeral_storage().bytes > limit.bytes()).then_some(("ephemeralpodfs.limit", message))
    };
    // As in the kubelet, a layer on a disk of its own counts against the pod's limit, but not the container's.
    let layers_are_elsewhere =
        node.node_fs.zip(node.container_fs).is_some_and(|(own, other)| own.device != other.device);
    let container = || {
        pod.containers().find_map(|(_, container)| {
            let (limit, name) = (container_limit(container)?, &container.name);
            let message = format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". ");
            let used = usage.containers.get(name).filter(|used| used.is_running)?;
            let used = if layers_are_elsewhere { used.logs.unwrap_or_default() } else { used.total() };
            (used.bytes > limit.bytes()).then_some(("ephemeralcontainerfs.limit", message))
        })
    };
    volume.or_else(whole).or_else(container)
}
