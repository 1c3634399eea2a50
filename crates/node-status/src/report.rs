//! Puts the Node's status together from the machine, the core, the CSI drivers and the cloud provider.

use std::{collections::BTreeSet, net::IpAddr};

use keelet_config::Config;
use keelet_core::NodeState;
use keelet_host::machine::Machine;
use keelet_model::{Quantity, api, node::NodeReport, resources::Resources};

use crate::Capacity;

/// The latest that each source has said, and the report that follows from it.
pub struct NodeStatus {
    report: NodeReport,
    external_cloud_provider: bool,
    /// The addresses that were found on the machine.
    own_addresses: Vec<api::NodeAddress>,
    /// The addresses on the Node object.
    stored_addresses: Vec<api::NodeAddress>,
    /// A resource whose plugin has gone is reported as zero, since one that is left out stays as it was.
    device_resources: BTreeSet<String>,
}

impl NodeStatus {
    /// Begins with what does not change while the agent runs.
    pub fn new(config: &Config, machine: &Machine, capacity: &Capacity) -> Self {
        let report = NodeReport {
            capacity: capacity.total.clone(),
            allocatable: capacity.allocatable.clone(),
            port: config.server.https.map_or(0, |address| address.port()),
            info: api::NodeSystemInfo {
                architecture: machine.architecture.into(),
                boot_id: machine.boot_id.clone(),
                kernel_version: machine.kernel_version.clone(),
                kubelet_version: config.version.to_string(),
                machine_id: machine.machine_id.clone(),
                operating_system: "linux".into(),
                os_image: machine.os_image.clone(),
                running_in_user_namespace: config
                    .gates
                    .is_on("KubeletInUserNamespace")
                    .then_some(machine.in_user_namespace),
                system_uuid: machine.system_uuid.clone(),
                swap: (machine.swap_bytes > 0)
                    .then(|| api::NodeSwapStatus { capacity: machine.swap_bytes.try_into().ok() }),
                ..Default::default()
            },
            ..NodeReport::default()
        };
        Self {
            report,
            external_cloud_provider: config.node.external_cloud_provider,
            own_addresses: Vec::new(),
            stored_addresses: Vec::new(),
            device_resources: BTreeSet::new(),
        }
    }

    /// What the Node's status should say now.
    pub fn report(&self) -> &NodeReport {
        &self.report
    }

    /// The addresses that pods see as their host's.
    pub fn host_ips(&self) -> Vec<IpAddr> {
        host_ips(&self.report.addresses)
    }

    /// Takes in the conditions, images, devices and runtime that the core reports.
    pub fn set_state(&mut self, state: NodeState) {
        let report = &mut self.report;
        self.device_resources.extend(state.device_capacity.keys().cloned());
        for name in &self.device_resources {
            let amount = |of: &Resources| of.get(name).copied().unwrap_or(Quantity::from_units(0));
            report.capacity.insert(name.clone(), amount(&state.device_capacity));
            report.allocatable.insert(name.clone(), amount(&state.device_allocatable));
        }
        report.conditions = state.conditions;
        report.images = state.images;
        if let Some(runtime) = state.runtime {
            report.info.container_runtime_version = format!("{}://{}", runtime.name, runtime.version);
            report.runtime_handlers = runtime.handlers;
            report.features = runtime.features;
        }
    }

    /// `None` until they are known, which leaves the Node's list as it is.
    pub fn set_volumes_in_use(&mut self, volumes: Option<BTreeSet<String>>) {
        self.report.volumes_in_use = volumes;
    }

    /// Takes in the addresses that were found on the machine.
    pub fn set_own_addresses(&mut self, addresses: Vec<api::NodeAddress>) {
        self.own_addresses = addresses;
        self.choose_addresses();
    }

    /// Takes in the addresses that the Node object has.
    pub fn set_stored_addresses(&mut self, addresses: Vec<api::NodeAddress>) {
        self.stored_addresses = addresses;
        self.choose_addresses();
    }

    /// The Node's addresses stand if a cloud provider set them, or if the machine's cannot be found.
    fn choose_addresses(&mut self) {
        let prefers_stored = self.external_cloud_provider || self.own_addresses.is_empty();
        let chosen = if prefers_stored && !self.stored_addresses.is_empty() {
            &self.stored_addresses
        } else {
            &self.own_addresses
        };
        self.report.addresses.clone_from(chosen);
    }
}

/// The first internal address, or else external one, and then the first of the other family.
fn host_ips(addresses: &[api::NodeAddress]) -> Vec<IpAddr> {
    let of =
        |kind| addresses.iter().filter(move |each| each.type_ == kind).filter_map(|each| each.address.parse().ok());
    let mut ips = of("InternalIP").chain(of("ExternalIP"));
    let Some::<IpAddr>(first) = ips.next() else { return Vec::new() };
    std::iter::once(first).chain(ips.find(|ip| ip.is_ipv4() != first.is_ipv4())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_see_one_address_of_each_family_and_internal_ones_first() {
        let all =
            [("ExternalIP", "2001:db8::1"), ("Hostname", "n"), ("InternalIP", "10.0.0.1"), ("InternalIP", "10.0.0.2")];
        let addresses = all.map(|(kind, address)| api::NodeAddress { type_: kind.into(), address: address.into() });
        assert_eq!(host_ips(&addresses).iter().map(IpAddr::to_string).collect::<Vec<_>>(), ["10.0.0.1", "2001:db8::1"]);
    }
}
