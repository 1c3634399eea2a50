//! The devices that plugins offer, and who holds them.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{
    PodUid, Quantity,
    device::{Device, DeviceChoice, DeviceLedger, DeviceUpdate, Holder, Holding},
    launch::Grants,
    resources::{self, Resources},
};

use crate::{
    ListedDevice, Rejection, Snapshot,
    align::{self, Hint, Nodes},
    claim::Claim,
};

type Ids<'a> = BTreeSet<&'a String>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Devices {
    offers: BTreeMap<String, Offer>,
    pub(crate) held: BTreeMap<Holder, Holding>,
    /// For the holdings that have no grants yet. One from the ledger has no plan.
    plans: BTreeMap<Holder, Plan>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Offer {
    /// The plugin is there. Otherwise no device is healthy.
    live: bool,
    devices: BTreeMap<String, Device>,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    position: Option<usize>,
    nodes: Option<Nodes>,
}

impl Offer {
    fn healthy(&self) -> impl Iterator<Item = (&String, &Device)> {
        self.devices.iter().filter(|(_, device)| device.healthy)
    }

    fn has_topology(&self) -> bool {
        self.devices.values().any(|device| !device.numa_nodes.is_empty())
    }

    fn nodes(&self, id: &str) -> BTreeSet<u32> {
        self.devices.get(id).map(|device| device.numa_nodes.clone()).unwrap_or_default()
    }

    fn is_on(&self, id: &str, nodes: Option<Nodes>) -> bool {
        nodes.is_none_or(|nodes| self.devices.get(id).is_some_and(|it| nodes.meets(Nodes::of(&it.numa_nodes))))
    }
}

/// The methods that return a `bool` and change something say whether they did.
impl Devices {
    pub(crate) fn restore(&mut self, ledger: DeviceLedger) {
        for resource in ledger.registered.keys().chain(ledger.holdings.keys().map(|holder| &holder.resource)) {
            self.offers.entry(resource.clone()).or_default();
        }
        self.held = ledger.holdings;
        self.plans.clear();
    }

    pub(crate) fn ledger(&self) -> DeviceLedger {
        let ids = |offer: &Offer| offer.healthy().map(|(id, _)| id.clone()).collect();
        let registered = self.offers.iter().map(|(resource, offer)| (resource.clone(), ids(offer))).collect();
        DeviceLedger { holdings: self.held.clone(), registered }
    }

    pub(crate) fn on_device_update(&mut self, update: DeviceUpdate) -> bool {
        match update {
            DeviceUpdate::Offered { resource, devices } => {
                let offer = Offer { live: true, devices };
                let changed = self.offers.get(&resource) != Some(&offer);
                self.offers.insert(resource, offer);
                changed
            }
            // A plugin that fails before its first list still shows, with no devices.
            DeviceUpdate::Lost { resource } => {
                let is_new = !self.offers.contains_key(&resource);
                let offer = self.offers.entry(resource).or_default();
                for device in offer.devices.values_mut() {
                    device.healthy = false;
                }
                std::mem::take(&mut offer.live) || is_new
            }
        }
    }

    pub(crate) fn forget(&mut self, resource: &str) -> bool {
        self.offers.remove(resource).is_some()
    }

    pub(crate) fn capacity(&self) -> (Resources, Resources) {
        let count = |count: fn(&Offer) -> usize| {
            let amount = |offer| Quantity::from_units(count(offer).try_into().unwrap_or(i64::MAX));
            self.offers.iter().map(|(resource, offer)| (resource.clone(), amount(offer))).collect()
        };
        (count(|offer| offer.devices.len()), count(|offer| offer.healthy().count()))
    }

    pub(crate) fn knows(&self, resource: &str) -> bool {
        self.offers.contains_key(resource) || self.held.keys().any(|holder| holder.resource == resource)
    }

    pub(crate) fn is_healthy(&self, resource: &str, id: &str) -> Option<bool> {
        let offer = self.offers.get(resource).filter(|offer| offer.live)?;
        Some(offer.devices.get(id)?.healthy)
    }

    pub(crate) fn awaits(&self, resource: &str) -> bool {
        self.offers.get(resource).is_some_and(|offer| !offer.live)
    }

    /// How many, by resource.
    pub(crate) fn wanted<'a>(&self, claim: Claim<'a>) -> BTreeMap<&'a str, usize> {
        let lists = claim.containers().filter_map(|(_, container)| container.resources.as_ref()?.limits.as_ref());
        let names = lists.flat_map(BTreeMap::keys).filter(|name| self.knows(name) && !claim.pod.is_backed_by_dra(name));
        let peak = |name| claim.peak(&|container| resources::limit(container.resources.as_ref(), name).bytes());
        let counts = names.map(|name| (name.as_str(), peak(name).try_into().unwrap_or(usize::MAX)));
        counts.filter(|(_, count)| *count > 0).collect()
    }

    pub(crate) fn lacks(&self, claim: Claim<'_>) -> bool {
        self.wanted(claim).keys().any(|resource| !self.held.contains_key(&holder(claim, resource)))
    }

    pub(crate) fn hints(&self, claim: Claim<'_>, machine: Nodes) -> Vec<Vec<Hint>> {
        let hints = |(resource, count): (&str, usize)| {
            let offer = self.offers.get(resource).filter(|offer| offer.has_topology())?;
            let kept = self.kept(claim, resource);
            let (all, usable) = (offer.devices.keys().collect(), &self.free(resource) | &kept);
            let enough = |ids: &Ids<'_>, nodes| ids.iter().filter(|id| offer.is_on(id, Some(nodes))).count() >= count;
            let keeps = |nodes| kept.iter().all(|id| offer.is_on(id, Some(nodes)) || offer.nodes(id).is_empty());
            Some(align::hints(machine, &|nodes| enough(&all, nodes), &|nodes| keeps(nodes) && enough(&usable, nodes)))
        };
        self.wanted(claim).into_iter().filter_map(hints).collect()
    }

    /// Takes what the pod's init containers leave, then devices on `nodes`, then elsewhere, then of unknown place.
    pub(crate) fn take(&mut self, claim: Claim<'_>, nodes: Option<Nodes>) -> Result<(), Rejection> {
        for (resource, count) in self.wanted(claim) {
            let holder = holder(claim, resource);
            if self.held.contains_key(&holder) {
                continue;
            }
            let fail = |cause: &str| Rejection::unexpected(&format!("{cause} {resource}"));
            let offer = self.offers.get(resource).ok_or_else(|| fail("cannot allocate unregistered device"))?;
            offer
                .healthy()
                .next()
                .ok_or_else(|| fail("no healthy devices present; cannot allocate unhealthy devices"))?;
            let kept = self.kept(claim, resource);
            let nodes = if offer.has_topology() { nodes } else { None };
            let rank = |id: &&String| (!kept.contains(id), !offer.is_on(id, nodes), offer.nodes(id).is_empty());
            let ranked: BTreeSet<_> = (&self.free(resource) | &kept).into_iter().map(|id| (rank(&id), id)).collect();
            if ranked.len() < count {
                let (needed, free) = (count - kept.len(), ranked.len() - kept.len());
                return Err(Rejection::unexpected(&format!(
                    "requested number of devices unavailable for {resource}. Requested: {needed}, Available: {free}"
                )));
            }
            let devices = ranked.into_iter().take(count).map(|(_, id)| (id.clone(), offer.nodes(id))).collect();
            self.plans.insert(holder.clone(), Plan { position: claim.position, nodes });
            self.held.insert(holder, Holding { devices, grants: None });
        }
        Ok(())
    }

    pub(crate) fn unallocated(&self, pod: &PodUid) -> Option<(Holder, DeviceChoice)> {
        let waiting = self.of_pod(pod).filter(|(_, holding)| holding.grants.is_none());
        let (holder, _) = waiting.min_by_key(|(holder, _)| self.plans.get(holder).map(|plan| plan.position))?;
        Some((holder.clone(), self.choice(holder)?))
    }

    pub(crate) fn prefer(&mut self, holder: &Holder, preferred: &[String]) -> bool {
        let (Some(choice), Some(holding), Some(offer)) =
            (self.choice(holder), self.held.get(holder), self.offers.get(&holder.resource))
        else {
            return false;
        };
        let (mut chosen, allowed) = (Ids::new(), preferred.iter().filter(|id| choice.available.contains(id)));
        for id in choice.must_include.iter().chain(allowed).chain(holding.devices.keys()) {
            if chosen.len() < choice.count {
                chosen.insert(id);
            }
        }
        let own: Ids<'_> = holding.devices.keys().collect();
        let swaps = own.difference(&chosen).zip(chosen.difference(&own));
        let swaps: Vec<_> = swaps.map(|(old, new)| ((*old).clone(), (*new).clone(), offer.nodes(new))).collect();
        // The containers that reuse a device follow it, so that the pod holds no more than before.
        for (_, holding) in
            self.held.iter_mut().filter(|(it, _)| it.pod == holder.pod && it.resource == holder.resource)
        {
            for (old, new, nodes) in &swaps {
                if holding.devices.remove(old).is_some() {
                    holding.devices.insert(new.clone(), nodes.clone());
                }
            }
        }
        !swaps.is_empty()
    }

    pub(crate) fn allocated(&mut self, holder: &Holder, grants: Grants) -> bool {
        self.plans.remove(holder);
        self.held.get_mut(holder).map(|holding| holding.grants = Some(grants)).is_some()
    }

    /// Where two plugins give the same variable, annotation or path, the first by resource name wins.
    pub(crate) fn grants(&self, pod: &PodUid, container: &str) -> Grants {
        fn merge<T: Clone>(all: &mut Vec<T>, more: &[T], key: fn(&T) -> &String) {
            for item in more {
                if !all.iter().any(|earlier| key(earlier) == key(item)) {
                    all.push(item.clone());
                }
            }
        }
        let mut all = Grants::default();
        let own = self.of_pod(pod).filter(|(holder, _)| holder.container == container);
        for grants in own.filter_map(|(_, holding)| holding.grants.as_ref()) {
            merge(&mut all.env, &grants.env, |(name, _)| name);
            merge(&mut all.mounts, &grants.mounts, |mount| &mount.container_path);
            merge(&mut all.devices, &grants.devices, |device| &device.container_path);
            merge(&mut all.cdi_devices, &grants.cdi_devices, |name| name);
            for (name, value) in &grants.annotations {
                all.annotations.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        all
    }

    pub(crate) fn of_pod<'a>(&'a self, pod: &PodUid) -> impl Iterator<Item = (&'a Holder, &'a Holding)> + use<'a> {
        let first = Holder { pod: pod.clone(), container: String::new(), resource: String::new() };
        self.held.range(&first..).take_while(move |(holder, _)| holder.pod == first.pod)
    }

    pub(crate) fn release(&mut self, pod: &PodUid) -> bool {
        self.plans.retain(|holder, _| holder.pod != *pod);
        self.held.extract_if(.., |holder, _| holder.pod == *pod).count() > 0
    }

    pub(crate) fn describe(&self, snapshot: &mut Snapshot) {
        let listed = |resource: &String, id: &String, nodes: &BTreeSet<u32>| ListedDevice {
            resource: resource.clone(),
            id: id.clone(),
            numa_nodes: nodes.clone(),
        };
        for (resource, offer) in &self.offers {
            snapshot.allocatable.devices.extend(offer.healthy().map(|(id, it)| listed(resource, id, &it.numa_nodes)));
        }
        for (holder, holding) in self.held.iter().filter(|(_, holding)| holding.grants.is_some()) {
            let devices = holding.devices.iter().map(|(id, nodes)| listed(&holder.resource, id, nodes));
            snapshot.share(&holder.pod, &holder.container).devices.extend(devices);
        }
    }

    /// `None` once the devices cannot be exchanged.
    fn choice(&self, holder: &Holder) -> Option<DeviceChoice> {
        let holding = self.held.get(holder).filter(|holding| holding.grants.is_none())?;
        let own: Ids<'_> = holding.devices.keys().collect();
        let (mut fixed, mut others) = (own.clone(), Ids::new());
        if let (Some(plan), Some(offer)) = (self.plans.get(holder), self.offers.get(&holder.resource)) {
            let granted = |id: &str| {
                let mut siblings = self.of_pod(&holder.pod).filter(|(other, _)| other.resource == holder.resource);
                siblings.any(|(_, other)| other.grants.is_some() && other.devices.contains_key(id))
            };
            // If the chosen nodes had too few devices, those stay and only the rest are open.
            let aligned = own.iter().all(|id| granted(id) || offer.is_on(id, plan.nodes));
            fixed.retain(|id| granted(id) || (!aligned && offer.is_on(id, plan.nodes)));
            others = self.free(&holder.resource);
            others.retain(|id| !aligned || offer.is_on(id, plan.nodes));
        }
        let list = |ids: Ids<'_>| ids.into_iter().cloned().collect();
        Some(DeviceChoice { available: list(&own | &others), must_include: list(fixed), count: own.len() })
    }

    fn free(&self, resource: &str) -> Ids<'_> {
        let mut free: Ids<'_> =
            self.offers.get(resource).into_iter().flat_map(Offer::healthy).map(|(id, _)| id).collect();
        for (_, holding) in self.held.iter().filter(|(holder, _)| holder.resource == resource) {
            free.retain(|id| !holding.devices.contains_key(*id));
        }
        free
    }

    fn kept(&self, claim: Claim<'_>, resource: &str) -> Ids<'_> {
        let held = self.of_pod(claim.pod.uid()).filter(|(holder, _)| holder.resource == resource);
        let held: Vec<_> = held.map(|(holder, it)| (holder.container.as_str(), it.devices.keys().collect())).collect();
        claim.kept(&held)
    }
}

fn holder(claim: Claim<'_>, resource: &str) -> Holder {
    Holder { pod: claim.pod.uid().clone(), container: claim.name().into(), resource: resource.into() }
}
