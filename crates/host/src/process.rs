//! The agent's own process, and what it asks of the kernel at start. `root` is `/`, outside tests.

mod iptables;
mod lock;

use std::{io, path::Path, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;

pub use self::{iptables::keep_iptables_chains, lock::LockFile};
use crate::kernel::{self, kibibytes, ticks_to_nanos};

/// The settings under `/proc/sys` that the kubelet relies on.
const TUNABLES: [(&str, i64); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// What this process uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub started_after_boot: Duration,
    pub resident_bytes: u64,
    pub virtual_bytes: u64,
    pub open_files: u64,
    pub max_open_files: Option<u64>,
}

/// Lowering the score takes `CAP_SYS_RESOURCE`; without it, this warns.
pub fn set_oom_score_adj(root: &Path, score: i32) {
    if let Err(error) = kernel::write(&root.join("proc/self/oom_score_adj"), score) {
        tracing::warn!(%error, "oomScoreAdj is not applied");
    }
}

/// Raising the hard limit takes `CAP_SYS_RESOURCE`; without it, this goes as far as it can and warns.
pub fn set_max_open_files(wanted: u64) {
    if wanted == 0 {
        return;
    }
    let hard = getrlimit(Resource::Nofile).maximum;
    let maximum = hard.map(|hard| hard.max(wanted));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
        tracing::warn!(%error, wanted, limit = getrlimit(Resource::Nofile).current, "maxOpenFiles is not applied");
    }
}

/// With `protectKernelDefaults`, a setting that differs is an error. Otherwise it is changed, or warned about.
pub fn apply_kernel_tunables(root: &Path, protect_defaults: bool) -> io::Result<()> {
    let mut differences = Vec::new();
    for (name, wanted) in TUNABLES {
        let path = root.join("proc/sys").join(name);
        let Some(actual) = kernel::read(&path).filter(|text| text.trim().parse() != Ok(wanted)) else { continue };
        if protect_defaults {
            let actual = actual.trim();
            differences.push(format!("invalid kernel flag: {name}, expected value: {wanted}, actual value: {actual}"));
        } else if let Err(error) = kernel::write(&path, wanted) {
            tracing::warn!(%error, "a kernel setting stays as it is");
        }
    }
    match differences.is_empty() {
        true => Ok(()),
        false => Err(io::Error::other(format!("protectKernelDefaults is set: {}", differences.join("; ")))),
    }
}

/// Tells systemd that the agent is up, if systemd is listening.
pub fn notify_ready() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell systemd that the agent is ready");
    }
}

/// How often to call [`feed_watchdog`], if the unit has a watchdog: half of its timeout.
pub fn watchdog_interval() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|timeout| timeout / 2)
}

pub fn feed_watchdog() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Watchdog]) {
        tracing::debug!(%error, "cannot feed systemd's watchdog");
    }
}

pub fn usage(root: &Path) -> Option<Usage> {
    let own = root.join("proc/self");
    let (stat, status) = (kernel::read(own.join("stat"))?, kernel::read(own.join("status"))?);
    let nanos = |column| kernel::stat_column(&stat, column).map(ticks_to_nanos);
    Some(Usage {
        cpu_nanos: nanos(14)?.saturating_add(nanos(15)?),
        started_after_boot: Duration::from_nanos(nanos(22)?),
        resident_bytes: kibibytes(&status, "VmRSS:")?,
        virtual_bytes: kibibytes(&status, "VmSize:")?,
        open_files: own.join("fd").read_dir().ok()?.count() as u64,
        max_open_files: getrlimit(Resource::Nofile).current,
    })
}

/// Keeps the program's own pages from being reclaimed once they have been used, so that it acts while the node thrashes.
pub fn lock_program_in_memory() {
    if let Err(error) = rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT | rustix::mm::MlockAllFlags::ONFAULT) {
        tracing::warn!(%error, "cannot lock the agent in memory, so it may be slow while the node thrashes");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{content, root};

    #[test]
    fn protected_kernel_defaults_are_checked_and_never_changed() {
        let root = root(&[("proc/sys/kernel/panic", "-1\n"), ("proc/sys/vm/panic_on_oom", "0\n")]);
        let error = apply_kernel_tunables(root.path(), true).unwrap_err().to_string();
        assert!(error.ends_with("kernel/panic, expected value: 10, actual value: -1"), "{error}");
        assert_eq!(content(root.path(), "proc/sys/kernel/panic"), "-1\n");
        apply_kernel_tunables(root.path(), false).unwrap();
        assert_eq!(content(root.path(), "proc/sys/kernel/panic"), "10");
        apply_kernel_tunables(root.path(), true).unwrap();
    }

    #[test]
    fn the_process_is_read_and_written_through_proc() {
        let root = root(&[
            ("proc/self/stat", "7 (a) b) S 1 7 7 0 -1 0 0 0 0 0 30 20 0 0 20 0 1 0 500 1 1"),
            ("proc/self/status", "VmSize:\t  8 kB\nVmRSS:\t  4 kB\n"),
            ("proc/self/fd/0", ""),
            ("proc/self/oom_score_adj", "0"),
        ]);
        let found = usage(root.path()).unwrap();
        assert_eq!((found.cpu_nanos, found.started_after_boot.as_secs()), (500_000_000, 5));
        assert_eq!((found.resident_bytes, found.virtual_bytes, found.open_files), (4096, 8192, 1));
        set_oom_score_adj(root.path(), -999);
        assert_eq!(content(root.path(), "proc/self/oom_score_adj"), "-999");
    }
}
