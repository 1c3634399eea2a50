//! Feeds [`NodeStatus`] from its sources, and passes on what follows from it.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use keelet_core::{Input, NodeState};
use keelet_host::machine::{AddressSettings, AssignedAddresses, node_addresses};
use keelet_model::{
    api,
    node::{NodeObject, NodeReport},
};
use keelet_node_status::NodeStatus;
use keelet_retry::LogOnce;
use tokio::sync::watch;

use crate::sync_loop::CoreHandle;

const ADDRESS_PERIOD: Duration = Duration::from_secs(60);
const ADDRESS_RETRY: Duration = Duration::from_secs(2);

pub(crate) struct Reporter {
    status: NodeStatus,
    finder: AddressFinder,
    core: CoreHandle,
}

/// Where a [`Reporter`] hears of changes.
pub(crate) struct Feeds {
    pub(crate) states: watch::Receiver<NodeState>,
    pub(crate) object: watch::Receiver<Option<NodeObject>>,
    /// These two are the parts of `status.volumesInUse`.
    pub(crate) csi_in_use: watch::Receiver<Option<BTreeSet<String>>>,
    pub(crate) luns_in_use: watch::Receiver<Option<BTreeSet<String>>>,
}

struct AddressFinder {
    settings: AddressSettings,
    assigned: AssignedAddresses,
    log: LogOnce,
    /// The last that were found. They stand while none can be.
    found: watch::Sender<Vec<api::NodeAddress>>,
}

impl Reporter {
    /// The core has heard the node's addresses by the time that this returns.
    pub(crate) async fn new(mut status: NodeStatus, settings: AddressSettings, core: CoreHandle) -> Self {
        let (assigned, log, found) = Default::default();
        let mut finder = AddressFinder { settings, assigned, log, found };
        finder.find().await;
        status.set_own_addresses(finder.found.borrow().clone());
        core.tell(Input::HostIps(status.host_ips()));
        Self { status, finder, core }
    }

    pub(crate) async fn run(self, mut feeds: Feeds, reports: watch::Sender<NodeReport>) {
        let Self { mut status, finder, core } = self;
        let mut own_addresses = finder.found.subscribe();
        let mut host_ips: Vec<IpAddr> = status.host_ips();
        let follow = async {
            loop {
                let mut new_object = None;
                // Each arm is cancel safe. One whose sender has gone, as on a standalone node, is passed over.
                tokio::select! {
                    Ok(()) = feeds.states.changed() => status.set_state(feeds.states.borrow_and_update().clone()),
                    Ok(()) = feeds.csi_in_use.changed() => {}
                    Ok(()) = feeds.luns_in_use.changed() => {}
                    Ok(()) = feeds.object.changed() => new_object = feeds.object.borrow_and_update().clone(),
                    Ok(()) = own_addresses.changed() => status.set_own_addresses(own_addresses.borrow().clone()),
                }
                let [csi, luns] =
                    [&mut feeds.csi_in_use, &mut feeds.luns_in_use].map(|it| it.borrow_and_update().clone());
                status.set_volumes_in_use(csi.zip(luns).map(|(csi, luns)| &csi | &luns));
                if let Some(object) = &new_object {
                    status.set_stored_addresses(object.addresses.clone());
                }
                // Pods must have the addresses that come with the object before they are admitted against it.
                if status.host_ips() != host_ips {
                    host_ips = status.host_ips();
                    core.tell(Input::HostIps(host_ips.clone()));
                }
                if let Some(object) = new_object {
                    core.tell(Input::Node(Box::new(object)));
                }
                if *reports.borrow() != *status.report() {
                    reports.send_replace(status.report().clone());
                }
            }
        };
        // Side by side, so that a name server which does not answer holds up no change of a condition.
        tokio::join!(follow, finder.run());
    }
}

impl AddressFinder {
    async fn run(mut self) {
        loop {
            tokio::time::sleep(if self.log.is_failing() { ADDRESS_RETRY } else { ADDRESS_PERIOD }).await;
            self.find().await;
        }
    }

    async fn find(&mut self) {
        match node_addresses(&self.settings, &self.assigned).await {
            Ok(addresses) => {
                self.log.succeeded();
                self.found.send_replace(addresses);
            }
            Err(failure) => {
                if self.log.failed(&failure) {
                    tracing::warn!(error = failure.message, "cannot find the node's addresses");
                }
            }
        }
    }
}
