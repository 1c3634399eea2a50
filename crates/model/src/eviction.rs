//! Eviction thresholds: what each signal measures, and the condition that it sets.

use std::time::Duration;

use crate::{
    Quantity,
    node::Condition,
    usage::{Filesystem, NodeUsage, Supply},
};

/// One entry of `evictionHard` or `evictionSoft`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold {
    pub signal: Signal,
    /// It is met when less than this is left.
    pub below: Amount,
    /// How long a soft threshold must be met. `None` is a hard one.
    pub grace: Option<Duration>,
    pub minimum_reclaim: Option<Amount>,
}

/// The container filesystem has no thresholds of its own: it takes those of the filesystem that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    AllocatableMemory,
    NodeFsBytes,
    NodeFsInodes,
    ImageFsBytes,
    ImageFsInodes,
    Pids,
}

/// A quantity, or a share of the capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Exact(Quantity),
    /// From 0 to 1, in the kubelet's precision, so that both work out the same allocatable.
    Fraction(f32),
}

impl Amount {
    /// The amount in bytes, inodes or processes, given how many there are in all.
    pub fn of(self, capacity: u64) -> u64 {
        match self {
            Self::Exact(quantity) => quantity.bytes(),
            Self::Fraction(fraction) => (capacity as f64 * f64::from(fraction)) as u64,
        }
    }
}

/// The node conditions that eviction sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Memory,
    Disk,
    Pid,
}

impl Pressure {
    /// In the order of the Node's conditions.
    pub const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::Pid];

    /// The condition with the kubelet's reason and message.
    pub fn condition(self, status: bool) -> Condition {
        let (kind, reason, state) = match (self, status) {
            (Self::Memory, true) => ("MemoryPressure", "KubeletHasInsufficientMemory", "insufficient memory available"),
            (Self::Memory, false) => ("MemoryPressure", "KubeletHasSufficientMemory", "sufficient memory available"),
            (Self::Disk, true) => ("DiskPressure", "KubeletHasDiskPressure", "disk pressure"),
            (Self::Disk, false) => ("DiskPressure", "KubeletHasNoDiskPressure", "no disk pressure"),
            (Self::Pid, true) => ("PIDPressure", "KubeletHasInsufficientPID", "insufficient PID available"),
            (Self::Pid, false) => ("PIDPressure", "KubeletHasSufficientPID", "sufficient PID available"),
        };
        Condition { kind, status, reason, message: format!("kubelet has {state}") }
    }
}

impl Signal {
    /// As the configuration spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::AllocatableMemory => "allocatableMemory.available",
            Self::NodeFsBytes => "nodefs.available",
            Self::NodeFsInodes => "nodefs.inodesFree",
            Self::ImageFsBytes => "imagefs.available",
            Self::ImageFsInodes => "imagefs.inodesFree",
            Self::Pids => "pid.available",
        }
    }

    /// The condition that is set when a threshold on this signal is crossed.
    pub fn pressure(self) -> Pressure {
        match self {
            Self::Memory | Self::AllocatableMemory => Pressure::Memory,
            Self::Pids => Pressure::Pid,
            _ => Pressure::Disk,
        }
    }

    /// Whether it counts inodes rather than bytes.
    pub fn counts_inodes(self) -> bool {
        matches!(self, Self::NodeFsInodes | Self::ImageFsInodes)
    }

    /// The resource that an eviction message says the node was low on.
    pub fn resource(self) -> &'static str {
        match self.pressure() {
            Pressure::Memory => "memory",
            Pressure::Pid => "pids",
            Pressure::Disk if self.counts_inodes() => "inodes",
            Pressure::Disk => "ephemeral-storage",
        }
    }

    fn filesystem(self, usage: &NodeUsage) -> Option<Filesystem> {
        match self {
            Self::NodeFsBytes | Self::NodeFsInodes => usage.node_fs,
            Self::ImageFsBytes | Self::ImageFsInodes => usage.image_fs,
            Self::Memory | Self::AllocatableMemory | Self::Pids => None,
        }
    }

    /// Whether the signal watches this filesystem. One that could not be measured is taken to be the same.
    pub fn watches(self, filesystem: Option<Filesystem>, usage: &NodeUsage) -> bool {
        self.filesystem(usage).is_some_and(|own| filesystem.is_none_or(|other| other.device == own.device))
    }

    /// Whether removing images would raise the signal.
    pub fn is_eased_by_images(self, usage: &NodeUsage) -> bool {
        self.watches(usage.image_fs, usage)
    }

    /// The reading behind the signal. `None` if it could not be measured.
    pub fn supply(self, usage: &NodeUsage) -> Option<Supply> {
        match self {
            Self::Memory => usage.memory,
            Self::AllocatableMemory => usage.pods_memory,
            Self::Pids => usage.pids,
            _ if self.counts_inodes() => self.filesystem(usage)?.inodes,
            _ => Some(self.filesystem(usage)?.bytes),
        }
    }
}

impl Threshold {
    /// Once crossed, it stays so until the minimum reclaim has been won back as well.
    pub fn is_crossed(&self, usage: &NodeUsage, was_crossed: bool) -> bool {
        self.signal.supply(usage).is_some_and(|Supply { available, capacity }| {
            let margin = match self.minimum_reclaim {
                Some(amount) if was_crossed => amount.of(capacity),
                _ => 0,
            };
            available < self.below.of(capacity).saturating_add(margin)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minimum_reclaim_counts_only_once_the_threshold_is_crossed() {
        let threshold = Threshold {
            signal: Signal::Pids,
            below: Amount::Fraction(0.1),
            grace: None,
            minimum_reclaim: Some(Amount::Fraction(0.05)),
        };
        let crossed = |available, before| {
            threshold.is_crossed(
                &NodeUsage { pids: Some(Supply { available, capacity: 1000 }), ..Default::default() },
                before,
            )
        };
        assert_eq!(
            [crossed(99, false), crossed(120, false), crossed(120, true), crossed(151, true)],
            [true, false, true, false]
        );
        assert!(!threshold.is_crossed(&NodeUsage::default(), true));
    }
}
