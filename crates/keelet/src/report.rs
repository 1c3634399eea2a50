//! Puts the Node's status together from the machine, the core and the CSI drivers, and keeps the node's addresses.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use keelet_core::{Input, NodeState};
use keelet_host::machine::node_addresses;
use keelet_model::{
    KUBERNETES_VERSION, Quantity, api,
    node::{NodeObject, NodeReport},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{capacity::Capacity, settings::AgentSettings, sync_loop::CoreHandle};

const ADDRESS_PERIOD: Duration = Duration::from_secs(60);
const ADDRESS_RETRY: Duration = Duration::from_secs(2);

pub(crate) struct Reporter {
    settings: Arc<AgentSettings>,
    core: CoreHandle,
    report: NodeReport,
    own_addresses: Vec<api::NodeAddress>,
    address_problem: Option<String>,
    host_ips: Vec<IpAddr>,
    /// A resource whose plugin has gone is reported as zero, since one that is left out stays as it was.
    device_resources: BTreeSet<String>,
}

/// Where a [`Reporter`] hears of changes.
pub(crate) struct Feeds {
    pub(crate) states: watch::Receiver<NodeState>,
    pub(crate) object: watch::Receiver<Option<NodeObject>>,
    pub(crate) volumes_in_use: watch::Receiver<Option<BTreeSet<String>>>,
}

impl Reporter {
    /// The core has heard the node's addresses by the time that this returns.
    pub(crate) async fn new(settings: Arc<AgentSettings>, capacity: &Capacity, core: CoreHandle) -> Self {
        let machine = &settings.machine;
        let report = NodeReport {
            capacity: capacity.total.clone(),
            allocatable: capacity.allocatable.clone(),
            port: settings.config.server.https.map_or(0, |address| address.port()),
            info: api::NodeSystemInfo {
                architecture: machine.architecture.into(),
                boot_id: machine.boot_id.clone(),
                kernel_version: machine.kernel_version.clone(),
                kubelet_version: KUBERNETES_VERSION.into(),
                machine_id: machine.machine_id.clone(),
                operating_system: "linux".into(),
                os_image: machine.os_image.clone(),
                system_uuid: machine.system_uuid.clone(),
                swap: (machine.swap_bytes > 0)
                    .then(|| api::NodeSwapStatus { capacity: machine.swap_bytes.try_into().ok() }),
                ..Default::default()
            },
            ..NodeReport::default()
        };
        let mut reporter = Self {
            settings,
            core,
            report,
            own_addresses: Vec::new(),
            address_problem: None,
            host_ips: Vec::new(),
            device_resources: BTreeSet::new(),
        };
        reporter.find_addresses().await;
        reporter.choose_addresses(None);
        reporter
    }

    pub(crate) async fn run(mut self, mut feeds: Feeds, reports: watch::Sender<NodeReport>) {
        let mut found_at = Instant::now();
        loop {
            let period = if self.address_problem.is_some() { ADDRESS_RETRY } else { ADDRESS_PERIOD };
            // Each arm is cancel safe. One whose sender has gone, as on a standalone node, is passed over.
            tokio::select! {
                Ok(()) = feeds.states.changed() => self.take_state(feeds.states.borrow_and_update().clone()),
                Ok(()) = feeds.volumes_in_use.changed() => {}
                Ok(()) = feeds.object.changed() => {
                    let object = feeds.object.borrow_and_update().clone();
                    // Pods must have the addresses that come with the object before they are admitted against it.
                    self.choose_addresses(object.as_ref());
                    object.into_iter().for_each(|object| self.core.tell(Input::Node(Box::new(object))));
                }
                () = sleep_until(found_at + period) => {
                    self.find_addresses().await;
                    self.choose_addresses(feeds.object.borrow().as_ref());
                    found_at = Instant::now();
                }
            }
            self.report.volumes_in_use.clone_from(&feeds.volumes_in_use.borrow_and_update());
            if *reports.borrow() != self.report {
                reports.send_replace(self.report.clone());
            }
        }
    }

    fn take_state(&mut self, state: NodeState) {
        let report = &mut self.report;
        self.device_resources.extend(state.device_capacity.keys().cloned());
        for name in &self.device_resources {
            let amount =
                |of: &keelet_model::resources::Resources| of.get(name).copied().unwrap_or(Quantity::from_units(0));
            report.capacity.insert(name.clone(), amount(&state.device_capacity));
            report.allocatable.insert(name.clone(), amount(&state.device_allocatable));
        }
        (report.conditions, report.images) = (state.conditions, state.images);
        if let Some(runtime) = state.runtime {
            report.info.container_runtime_version = format!("{}://{}", runtime.name, runtime.version);
            (report.runtime_handlers, report.features) = (runtime.handlers, runtime.features);
        }
    }

    /// The last addresses stand while none can be found.
    async fn find_addresses(&mut self) {
        match node_addresses(&self.settings.addresses()).await {
            Ok(addresses) => (self.own_addresses, self.address_problem) = (addresses, None),
            Err(failure) => {
                if self.address_problem.as_ref() != Some(&failure.message) {
                    tracing::warn!(error = failure.message, "cannot find the node's addresses");
                }
                self.address_problem = Some(failure.message);
            }
        }
    }

    fn choose_addresses(&mut self, object: Option<&NodeObject>) {
        let is_theirs = self.settings.config.node.external_cloud_provider || self.own_addresses.is_empty();
        let theirs = object.map(|object| &object.addresses).filter(|addresses| is_theirs && !addresses.is_empty());
        self.report.addresses.clone_from(theirs.unwrap_or(&self.own_addresses));
        let ips = host_ips(&self.report.addresses);
        if ips != self.host_ips {
            self.host_ips.clone_from(&ips);
            self.core.tell(Input::HostIps(ips));
        }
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
