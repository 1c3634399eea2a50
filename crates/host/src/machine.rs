//! Facts about the machine. `root` is the directory that holds `proc`, `sys` and `etc`: `/`, outside tests.

mod address;
mod assigned;
mod network;
mod topology;

use std::{collections::BTreeMap, io, path::Path};

use keelet_model::{Timestamp, topology::Topology, usage::Supply};

pub use self::{
    address::{AddressSettings, node_addresses},
    assigned::AssignedAddresses,
    network::{Interface, Traffic, interfaces},
    topology::topology,
};
use crate::{
    fs::failed,
    kernel::{self, kibibytes},
};

/// What stays the same while the machine is up. A text that the machine does not give is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// Logical CPUs that are online.
    pub cpus: u64,
    pub memory_bytes: u64,
    pub swap_bytes: u64,
    /// The number of pages, by page size in bytes, for each size that the kernel has.
    pub hugepages: BTreeMap<u64, u64>,
    /// The most tasks that the kernel allows.
    pub max_pids: Option<u64>,
    pub topology: Topology,
    pub machine_id: String,
    pub system_uuid: String,
    pub boot_id: String,
    pub booted_at: Option<Timestamp>,
    pub kernel_version: String,
    pub os_image: String,
    /// As Go names it: `amd64`, `arm64`…
    pub architecture: &'static str,
    /// In lower case, as a node's name.
    pub hostname: String,
    pub apparmor: bool,
    pub selinux: bool,
    /// Whether this process is in a user namespace other than the machine's first.
    pub in_user_namespace: bool,
}

impl Machine {
    pub fn read(root: &Path) -> io::Result<Self> {
        let first = |names: &[&str]| {
            let texts = names.iter().filter_map(|name| kernel::read(root.join(name)));
            let mut texts = texts.map(|text| text.trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned());
            texts.find(|text| !text.is_empty()).unwrap_or_default()
        };
        let meminfo = first(&["proc/meminfo"]);
        let unreadable = || failed("read MemTotal from", &root.join("proc/meminfo"), io::ErrorKind::NotFound.into());
        let topology = topology(root)?;
        let booted_at = kernel::field(&first(&["proc/stat"]), "btime").and_then(|seconds| seconds.try_into().ok());
        Ok(Self {
            cpus: topology.cpus.len() as u64,
            memory_bytes: kibibytes(&meminfo, "MemTotal:").ok_or_else(unreadable)?,
            swap_bytes: kibibytes(&meminfo, "SwapTotal:").unwrap_or_default(),
            hugepages: topology::hugepages(&root.join("sys/kernel/mm")),
            max_pids: max_pids(root),
            topology,
            machine_id: first(&["etc/machine-id", "var/lib/dbus/machine-id"]),
            system_uuid: first(&[
                "sys/class/dmi/id/product_uuid",
                "proc/device-tree/system-id",
                "proc/device-tree/vm,uuid",
                "etc/machine-id",
            ]),
            boot_id: first(&["proc/sys/kernel/random/boot_id"]),
            booted_at: booted_at.and_then(|seconds| Timestamp::from_second(seconds).ok()),
            kernel_version: first(&["proc/sys/kernel/osrelease"]),
            os_image: pretty_name(&first(&["etc/os-release", "usr/lib/os-release"])).to_owned(),
            architecture: architecture(),
            hostname: first(&["proc/sys/kernel/hostname"]).to_lowercase(),
            // Inside a container the module is the host's, and no profile can be applied.
            apparmor: first(&["sys/module/apparmor/parameters/enabled"]).starts_with('Y')
                && root.join("sys/kernel/security/apparmor").exists()
                && std::env::var_os("container").is_none_or(|name| name.is_empty()),
            selinux: root.join("sys/fs/selinux/enforce").exists() && first(&["proc/self/attr/current"]) != "kernel",
            in_user_namespace: !matches!(
                first(&["proc/self/uid_map"]).split_whitespace().collect::<Vec<_>>()[..],
                [] | ["0", "0", "4294967295"]
            ),
        })
    }

    /// The memory that is set aside for huge pages of all sizes.
    pub fn hugepage_bytes(&self) -> u64 {
        self.hugepages.iter().fold(0, |sum, (size, pages)| sum.saturating_add(size.saturating_mul(*pages)))
    }
}

/// The devices and files that are in use as swap.
pub fn swap_areas(root: &Path) -> Vec<String> {
    let table = kernel::read(root.join("proc/swaps")).unwrap_or_default();
    table.lines().skip(1).filter_map(|line| Some(line.split_whitespace().next()?.to_owned())).collect()
}

/// How many more tasks the kernel would allow.
pub fn pids(root: &Path) -> Option<Supply> {
    let load = kernel::read(root.join("proc/loadavg"))?;
    let tasks = load.split_whitespace().nth(3)?.split_once('/')?.1.parse().ok()?;
    max_pids(root).map(|capacity| Supply { available: capacity.saturating_sub(tasks), capacity })
}

/// The path in `/dev` of a block device.
pub fn block_device(root: &Path, (major, minor): (u32, u32)) -> Option<String> {
    let description = kernel::read(root.join(format!("sys/dev/block/{major}:{minor}/uevent")))?;
    description.lines().find_map(|line| Some(format!("/dev/{}", line.strip_prefix("DEVNAME=")?)))
}

/// The major and minor number in [`Filesystem::device`](keelet_model::usage::Filesystem::device).
pub fn device_numbers(device: u64) -> (u32, u32) {
    (rustix::fs::major(device), rustix::fs::minor(device))
}

fn max_pids(root: &Path) -> Option<u64> {
    ["pid_max", "threads-max"].iter().filter_map(|name| kernel::number(root.join("proc/sys/kernel").join(name))).min()
}

fn pretty_name(release: &str) -> &str {
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    name.map_or("Linux", |name| name.trim().trim_matches(['"', '\'']))
}

fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "loongarch64" => "loong64",
        "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
        "powerpc64" => "ppc64",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{put, root};

    #[test]
    fn facts_come_from_the_first_file_that_has_them() {
        let root = root(&[("sys/devices/system/cpu/online", "0-1\n")]);
        assert!(Machine::read(root.path()).unwrap_err().to_string().contains("proc/meminfo"));
        put(
            root.path(),
            &[
                ("proc/meminfo", "MemTotal:  2048 kB\nSwapTotal: 4 kB\n"),
                ("proc/swaps", "Filename Type Size\n/swapfile file 4\n"),
                ("proc/loadavg", "0.1 0.2 0.3 2/150 999\n"),
                ("proc/sys/kernel/pid_max", "4000\n"),
                ("proc/sys/kernel/threads-max", "1000\n"),
                ("proc/sys/kernel/hostname", "Node-1\n"),
                ("proc/device-tree/system-id", "IBM,01\0"),
                ("etc/machine-id", "\n"),
                ("var/lib/dbus/machine-id", "abc\n"),
                ("usr/lib/os-release", "NAME=x\nPRETTY_NAME=\"Some Linux 1\"\n"),
                ("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "3\n"),
                ("sys/fs/selinux/enforce", "1"),
                ("proc/self/uid_map", "         0       1000          1\n"),
            ],
        );
        let machine = Machine::read(root.path()).unwrap();
        assert_eq!((machine.cpus, machine.memory_bytes, machine.swap_bytes), (2, 2 << 20, 4096));
        assert_eq!(machine.hugepages, [(2 << 20, 3)].into());
        assert_eq!(
            [machine.machine_id, machine.system_uuid, machine.os_image, machine.hostname],
            ["abc", "IBM,01", "Some Linux 1", "node-1"]
        );
        assert_eq!((machine.apparmor, machine.selinux, machine.in_user_namespace), (false, true, true));
        assert_eq!(swap_areas(root.path()), ["/swapfile"]);
        assert_eq!(pids(root.path()), Some(Supply { available: 850, capacity: 1000 }));
    }
}
