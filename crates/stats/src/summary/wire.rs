//! The Summary API's objects (`stats/v1alpha1`). A figure that is not known is left out.

use keelet_host::{cgroup, machine};
use keelet_model::Timestamp;
use serde::{Serialize, Serializer, ser::SerializeMap};

use crate::VolumeUsage;

/// Defines an object whose every field is optional.
macro_rules! object {
    ($name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* $(,)? }) => {
        #[derive(Default, Serialize)]
        #[serde(rename_all = "camelCase")]
        pub(super) struct $name {
            $($(#[$attribute])* #[serde(skip_serializing_if = "Option::is_none")] pub(super) $field: Option<$type>),*
        }
    };
}

// The node, a system container, a pod and a container differ only in which of these they have.
object!(Entity {
    node_name: String,
    name: String,
    pod_ref: Reference,
    start_time: Time,
    system_containers: Vec<Entity>,
    containers: Vec<Entity>,
    cpu: Cpu,
    memory: Memory,
    io: Io,
    swap: Swap,
    network: Network,
    fs: Space,
    runtime: Runtime,
    rlimit: Rlimit,
    rootfs: Space,
    logs: Space,
    volume: Vec<Space>,
    #[serde(rename = "ephemeral-storage")]
    ephemeral_storage: Space,
    #[serde(rename = "process_stats")]
    process_stats: Processes,
});
object!(Reference { name: String, namespace: String, uid: String });
object!(Cpu { time: Time, usage_nano_cores: u64, usage_core_nano_seconds: u64, psi: Psi });
object!(Memory {
    time: Time,
    available_bytes: u64,
    usage_bytes: u64,
    working_set_bytes: u64,
    rss_bytes: u64,
    page_faults: u64,
    major_page_faults: u64,
    psi: Psi,
});
object!(Io { time: Time, psi: Psi });
object!(Swap { time: Time, swap_available_bytes: u64, swap_usage_bytes: u64 });
object!(Network {
    time: Time,
    name: String,
    rx_bytes: u64,
    rx_errors: u64,
    tx_bytes: u64,
    tx_errors: u64,
    interfaces: Vec<Network>,
});
// A filesystem, or some files on one. A volume has the last three fields too.
object!(Space {
    time: Time,
    available_bytes: u64,
    capacity_bytes: u64,
    used_bytes: u64,
    inodes_free: u64,
    inodes: u64,
    inodes_used: u64,
    name: String,
    pvc_ref: Reference,
});
object!(Runtime { image_fs: Space, container_fs: Space });
object!(Rlimit { time: Time, maxpid: u64, curproc: u64 });
object!(Processes {
    #[serde(rename = "process_count")]
    process_count: u64
});

/// In whole seconds, as the API writes times.
#[derive(Clone, Copy)]
pub(super) struct Time(pub(super) Timestamp);

pub(super) struct Psi(pub(super) cgroup::Pressure);

pub(super) fn now() -> Option<Time> {
    Some(Time(Timestamp::now()))
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.0}", self.0))
    }
}

impl Serialize for Psi {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Stall {
            total: u64,
            avg10: f64,
            avg60: f64,
            avg300: f64,
        }
        let mut map = serializer.serialize_map(None)?;
        for (name, cgroup::Stall { total_us, averages }) in [("full", self.0.full), ("some", self.0.some)] {
            let [avg10, avg60, avg300] = averages;
            map.serialize_entry(name, &Stall { total: total_us, avg10, avg60, avg300 })?;
        }
        map.end()
    }
}

impl From<VolumeUsage> for Space {
    fn from(usage: VolumeUsage) -> Self {
        Self {
            time: now(),
            available_bytes: usage.available_bytes,
            capacity_bytes: usage.capacity_bytes,
            used_bytes: usage.used_bytes,
            inodes_free: usage.inodes_free,
            inodes: usage.inodes,
            inodes_used: usage.inodes_used,
            ..Self::default()
        }
    }
}

impl From<Vec<machine::Interface>> for Network {
    /// The figures of `eth0` are repeated at the top.
    fn from(all: Vec<machine::Interface>) -> Self {
        let one = |interface: &machine::Interface| Self {
            name: Some(interface.name.clone()),
            rx_bytes: Some(interface.received.bytes),
            rx_errors: Some(interface.received.errors),
            tx_bytes: Some(interface.sent.bytes),
            tx_errors: Some(interface.sent.errors),
            ..Self::default()
        };
        let nameless = || Self { name: Some(String::new()), ..Self::default() };
        let default = all.iter().find(|interface| interface.name == "eth0").map_or_else(nameless, one);
        Self { time: now(), interfaces: Some(all.iter().map(one).collect()), ..default }
    }
}
