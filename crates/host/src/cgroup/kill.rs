//! Ends every process in a cgroup, however fast it forks, and removes the cgroup. Every call blocks.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use keelet_retry::Backoff;
use rustix::{
    fs::CWD,
    process::{Pid, Signal},
};

use super::tree::Tree;
use crate::{fs::failed, kernel};

/// How long killed processes get to disappear. One that is stuck in the kernel fails the call, to be tried again later.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Kills until no process is left at or under `path`, in any hierarchy.
pub(super) fn empty(tree: &Tree, path: &str) -> io::Result<()> {
    persist(|| match kill_all(tree, path).first() {
        None => Ok(()),
        Some(pid) => Err(io::Error::new(ErrorKind::ResourceBusy, format!("process {pid} in {path} outlives SIGKILL"))),
    })
}

/// Removes the cgroup from every hierarchy, leaves first, killing what is in the way.
pub(super) fn remove(tree: &Tree, path: &str) -> io::Result<()> {
    persist(|| {
        // As a rule the runtime has left nothing, and one call for each hierarchy does it.
        if tree.directories(path).filter(|directory| remove_dir(directory).is_err()).count() == 0 {
            return Ok(());
        }
        empty(tree, path).map_err(io::Error::other)?;
        tree.directories(path).flat_map(subtree).try_for_each(|directory| remove_dir(&directory))
    })
}

/// Undoes a freeze that a crash interrupted. It looks first, since a thaw visits every cgroup beneath.
pub(super) fn thaw(tree: &Tree, path: &str) {
    let flag = if tree.is_v2() { "cgroup.freeze" } else { "freezer.self_freezing" };
    let may_be_frozen = |directory: &PathBuf| kernel::read(directory.join(flag)).is_none_or(|flag| flag.trim() != "0");
    if let Some(directory) = tree.directory("freezer", path).filter(may_be_frozen) {
        set_frozen(tree, &directory, false);
    }
}

/// `top` and the cgroups under it, each after its children.
pub(super) fn subtree(top: PathBuf) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), vec![top]);
    while let Some(directory) = pending.pop() {
        let Ok(metadata) = directory.metadata() else { continue };
        // Each directory in it adds a link, so a leaf's dozens of files need no listing.
        let children = if metadata.nlink() == 2 { Ok(Vec::new()) } else { kernel::directories(&directory) };
        if let Ok(children) = children {
            pending.extend(children.iter().map(|child| directory.join(child)));
            found.push(directory);
        }
    }
    found.reverse();
    found
}

/// The processes directly in a cgroup. One that this PID namespace cannot see shows as 0.
pub(super) fn members(directory: &Path) -> Vec<u32> {
    members_at(CWD, &directory.join("cgroup.procs"))
}

/// As [`members`], from the path of a `cgroup.procs`.
pub(super) fn members_at(directory: BorrowedFd<'_>, file: &Path) -> Vec<u32> {
    kernel::read_at(directory, file).unwrap_or_default().lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// One round of killing. Returns the processes that it found.
pub(super) fn kill_all(tree: &Tree, path: &str) -> BTreeSet<u32> {
    let list =
        || -> BTreeSet<u32> { tree.directories(path).flat_map(subtree).flat_map(|each| members(&each)).collect() };
    let found = list();
    if found.is_empty() {
        return found;
    }
    // Whichever of these the kernel has keeps a process from forking its way out. On v1 it may be in some hierarchies
    // and not in others, so all are used.
    let at_once = tree.directory("unified", path).map(|directory| kernel::write(&directory.join("cgroup.kill"), 1));
    if tree.is_v2() && matches!(at_once, Some(Ok(()))) {
        return found;
    }
    if let Some(limit) = tree.file(path, "pids.max") {
        let _ = kernel::write(&limit, 0);
    }
    let freezer = tree.directory("freezer", path);
    if let Some(directory) = &freezer {
        set_frozen(tree, directory, true);
    }
    for pid in list().into_iter().filter(|pid| *pid != std::process::id()) {
        if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
    }
    // On v1 a frozen process cannot die, and a paused container is frozen in its own right.
    for directory in freezer.map(subtree).unwrap_or_default() {
        set_frozen(tree, &directory, false);
    }
    found
}

fn set_frozen(tree: &Tree, directory: &Path, frozen: bool) {
    let _ = match tree.is_v2() {
        true => kernel::write(&directory.join("cgroup.freeze"), u8::from(frozen)),
        false => kernel::write(&directory.join("freezer.state"), if frozen { "FROZEN" } else { "THAWED" }),
    };
}

fn remove_dir(directory: &Path) -> io::Result<()> {
    match std::fs::remove_dir(directory) {
        Err(error) if error.kind() != ErrorKind::NotFound && directory.exists() => {
            Err(failed("remove", directory, error))
        }
        _ => Ok(()),
    }
}

/// Repeats `attempt` while it finds the cgroup busy. The kernel announces an empty cgroup only on v2.
fn persist(mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let started = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(200));
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && started.elapsed() < KILL_TIMEOUT => {}
            outcome => return outcome,
        }
        std::thread::sleep(backoff.next_delay());
    }
}
