//! Devices, as device plugins offer them and containers hold them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{PodUid, api, launch::Grants};

/// One device that a plugin offers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub healthy: bool,
    /// Empty if the plugin does not say.
    pub numa_nodes: BTreeSet<u32>,
}

/// What a device plugin says of one resource, such as `example.com/gpu`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceUpdate {
    /// All of its devices, by id.
    Offered { resource: String, devices: BTreeMap<String, Device> },
    /// The plugin has gone. It may come back.
    Lost { resource: String },
}

/// `allocatedResourcesStatus`, by container name.
pub type HealthByContainer = BTreeMap<String, Vec<api::ResourceStatus>>;

/// What DRA drivers say of the devices in one pod's claims.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimHealth {
    pub pod: PodUid,
    pub containers: HealthByContainer,
}

/// One container's claim on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub pod: PodUid,
    pub container: String,
    pub resource: String,
}

/// The devices that a [`Holder`] has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The NUMA nodes of each device, by its id.
    pub devices: BTreeMap<String, BTreeSet<u32>>,
    /// The plugin's answer to `Allocate`, once it has given one. From then on the devices cannot be exchanged.
    pub grants: Option<Grants>,
}

/// What the device checkpoint holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceLedger {
    pub holdings: BTreeMap<Holder, Holding>,
    /// The ids of the healthy devices, by resource.
    pub registered: BTreeMap<String, BTreeSet<String>>,
}

/// A choice of devices, for a plugin to state its preference.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceChoice {
    pub available: Vec<String>,
    pub must_include: Vec<String>,
    pub count: usize,
}
