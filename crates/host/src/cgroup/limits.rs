//! Writes a cgroup's limits to its files.

use std::io::{self, ErrorKind};

use keelet_model::resources::CgroupLimits;

use super::tree::Tree;
use crate::kernel;

/// What becomes of a limit that is `None`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Absent {
    Lift,
    Keep,
}

/// The v2 `cpu.weight` for v1 shares, by the linear formula that the kubelet uses for pods.
pub(super) fn weight(shares: u64) -> u64 {
    1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142
}

pub(super) fn write(tree: &Tree, path: &str, limits: &CgroupLimits, absent: Absent) -> io::Result<()> {
    let files = Files { tree, path, absent };
    let shares = Some(limits.cpu_shares).filter(|shares| *shares > 0);
    // Memory comes first: it is the one that the kernel is likely to refuse, and then nothing has changed.
    if tree.is_v2() {
        files.limit("memory.max", limits.memory_bytes, "max")?;
        if let Some(protection) = limits.memory_protection {
            files.set("memory.min", protection.min)?;
            files.set("memory.low", protection.low)?;
        }
        shares.map_or(Ok(()), |shares| files.set("cpu.weight", weight(shares)))?;
        let quota = limits.cpu_quota.map(|quota| format!("{} {}", quota.quota_us, quota.period_us));
        files.limit("cpu.max", quota, "max")?;
    } else {
        files.limit("memory.limit_in_bytes", limits.memory_bytes, "-1")?;
        shares.map_or(Ok(()), |shares| files.set("cpu.shares", shares))?;
        // The kernel checks each half of the ratio against the parent and the children, so either may have to go first.
        let period = || limits.cpu_quota.map_or(Ok(()), |quota| files.set("cpu.cfs_period_us", quota.period_us));
        let first_try = period();
        files.limit("cpu.cfs_quota_us", limits.cpu_quota.map(|quota| quota.quota_us), "-1")?;
        first_try.or_else(|_| period())?;
    }
    files.limit("pids.max", limits.pids, "max")?;
    let suffix = if tree.is_v2() { "max" } else { "limit_in_bytes" };
    for (page_size, bytes) in &limits.hugepages {
        for kind in ["", "rsvd."] {
            if_supported(files.set(&format!("hugetlb.{}.{kind}{suffix}", size_label(*page_size)), bytes))?;
        }
    }
    Ok(())
}

struct Files<'a> {
    tree: &'a Tree,
    path: &'a str,
    absent: Absent,
}

impl Files<'_> {
    fn set(&self, name: &str, value: impl ToString) -> io::Result<()> {
        let unmounted = || io::Error::new(ErrorKind::NotFound, format!("cannot set {name}: no such cgroup controller"));
        kernel::write(&self.tree.file(self.path, name).ok_or_else(unmounted)?, value.to_string())
    }

    fn limit(&self, name: &str, value: Option<impl ToString>, unlimited: &str) -> io::Result<()> {
        match value {
            Some(value) => self.set(name, value),
            // Any write of a quota has the kernel check every cgroup on the machine.
            None if self.absent == Absent::Lift && !self.shows(name, unlimited) => {
                if_supported(self.set(name, unlimited))
            }
            None => Ok(()),
        }
    }

    fn shows(&self, name: &str, first_word: &str) -> bool {
        let text = self.tree.file(self.path, name).and_then(kernel::read);
        text.is_some_and(|text| text.split_whitespace().next() == Some(first_word))
    }
}

fn if_supported(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn size_label(bytes: u64) -> String {
    match bytes {
        0x4000_0000.. => format!("{}GB", bytes >> 30),
        0x10_0000.. => format!("{}MB", bytes >> 20),
        _ => format!("{}KB", bytes >> 10),
    }
}
