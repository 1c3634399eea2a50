//! Whether a pod's requests and host ports fit beside those of the others.

use std::iter;

use keelet_model::{
    Pod, PodUid, Quantity, Role, api, items,
    resources::{self, PODS},
};

use crate::{
    Core,
    pod::{PodRecord, lifecycle::Termination},
    requests::{PodRequests, RequestTotals, count},
};

/// Amounts are in millicores for CPU and whole units for the rest.
#[derive(Clone, Debug)]
pub(super) struct Shortage {
    pub(super) resource: String,
    pub(super) requested: i64,
    pub(super) used: i64,
    pub(super) capacity: i64,
}

impl Shortage {
    pub(super) fn missing(&self) -> i64 {
        self.requested.saturating_add(self.used).saturating_sub(self.capacity)
    }

    pub(super) fn termination(&self) -> Termination {
        let Self { resource, requested, used, capacity } = self;
        let message = format!(
            "Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"
        );
        Termination::rejection(format!("OutOf{resource}"), message)
    }
}

pub(super) fn held(record: &PodRecord, resource: &str) -> i64 {
    if resource == PODS { 1 } else { record.requests.get(resource).map_or(0, |amount| count(resource, *amount)) }
}

impl Core {
    /// What all pods but this one hold.
    pub(super) fn held_beside(&mut self, uid: &PodUid) -> RequestTotals {
        let mut totals = self.records.totals().clone();
        if let Some(own) = self.records.get(uid).and_then(PodRequests::of) {
            totals.subtract(&own);
        }
        totals
    }

    /// What is short if `pod` is to run beside the others.
    pub(super) fn shortages(&self, pod: &Pod, others: &RequestTotals) -> Vec<Shortage> {
        let requests = resources::pod_requests(pod)
            .into_iter()
            .filter(|(resource, amount)| !amount.is_zero() && !pod.is_backed_by_dra(resource));
        let shortage = |(resource, amount): (String, Quantity)| {
            let advertised = self.object.as_ref().and_then(|object| object.allocatable.get(&resource)).copied();
            let capacity = if !resources::is_extended(&resource) {
                // The scheduler goes by the Node, where a controller or a webhook may have added to keelet's figures.
                self.settings.allocatable.get(&resource).copied().max(advertised).unwrap_or_default()
            } else if self.placer.is_device_resource(&resource) {
                // Devices are handed out one by one, which is the better check.
                return None;
            } else {
                // One that the node does not list is managed for the whole cluster.
                advertised?
            };
            let used = others.held(&resource, |_| true);
            Some(Shortage { requested: count(&resource, amount), used, capacity: count(&resource, capacity), resource })
        };
        let wanted = iter::once((PODS.to_owned(), Quantity::from_units(1))).chain(requests);
        wanted.filter_map(shortage).filter(|shortage| shortage.missing() > 0).collect()
    }
}

/// The rejection is spelt as the kubelet's. Its detail names the port, and the pod that has it.
pub(super) fn port_conflict<'a>(pod: &Pod, mut others: impl Iterator<Item = &'a Pod>) -> Option<(Termination, String)> {
    let wanted: Vec<_> = host_ports(pod).collect();
    if wanted.is_empty() {
        return None;
    }
    let detail = others.find_map(|other| {
        let port = host_ports(other).find(|taken| wanted.iter().any(|port| collide(port, taken)))?;
        let protocol = port.protocol.as_deref().unwrap_or("TCP");
        Some(format!("host port {}/{protocol} is held by pod {}", port.host_port?, other.full_name()))
    })?;
    let message = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
    Some((Termination::rejection("NodePorts", message), detail))
}

fn host_ports(pod: &Pod) -> impl Iterator<Item = &api::ContainerPort> {
    let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::Sidecar | Role::App));
    lasting
        .flat_map(|(_, container)| items(&container.ports))
        .filter(|port| port.host_port.is_some_and(|number| number > 0))
}

fn collide(one: &api::ContainerPort, other: &api::ContainerPort) -> bool {
    fn parts(port: &api::ContainerPort) -> (Option<i32>, &str, Option<&str>) {
        let address = port.host_ip.as_deref().filter(|ip| !matches!(*ip, "" | "0.0.0.0"));
        (port.host_port, port.protocol.as_deref().unwrap_or("TCP"), address)
    }
    let ((number, protocol, address), other) = (parts(one), parts(other));
    (number, protocol) == (other.0, other.1) && address.zip(other.2).is_none_or(|(one, other)| one == other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_collide_unless_protocol_or_both_addresses_differ() {
        let port = |ip: &str, protocol: &str| api::ContainerPort {
            host_port: Some(80),
            host_ip: Some(ip.into()),
            protocol: Some(protocol.into()),
            ..Default::default()
        };
        let others = [port("", "TCP"), port("10.0.0.1", "TCP"), port("10.0.0.2", "TCP"), port("", "UDP")];
        assert_eq!(others.map(|other| collide(&port("10.0.0.1", "TCP"), &other)), [true, true, false, false]);
    }
}
