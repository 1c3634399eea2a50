//! SCSI disks and their multipath devices, as sysfs shows them. Every call blocks.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use keelet_model::Failure;
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};

use crate::{
    command::{self, Tools},
    files::{self, OrCannot},
};

const BLOCK: &str = "/sys/block";
const POLL: Duration = Duration::from_millis(100);
/// How long a scan may take to show a disk.
pub(super) const APPEARANCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long `multipathd` gets to claim a LUN that has several paths.
const MULTIPATH_TIMEOUT: Duration = Duration::from_secs(10);

/// The kernel's name of a whole disk, such as `sda`.
pub(super) type Disk = String;

/// What to use the LUN by: its multipath device, or else its first disk.
pub(super) fn best(disks: &[Disk]) -> Option<PathBuf> {
    let patience = if disks.len() > 1 { MULTIPATH_TIMEOUT } else { Duration::ZERO };
    let name = wait_for(patience, || disks.iter().find_map(|disk| multipath_of(disk))).or(disks.first().cloned())?;
    let path = Path::new("/dev").join(name);
    wait_for(APPEARANCE_TIMEOUT, || files::is_block_device(&path).then(|| path.clone()))
}

/// Takes a LUN's disks out of the kernel. It refuses while a filesystem is still writing to one.
pub(super) fn remove(tools: &Tools, disks: &[Disk]) -> Result<(), Failure> {
    let maps: BTreeSet<_> = disks.iter().filter_map(|disk| multipath_of(disk)).collect();
    let mut disks: BTreeSet<_> = disks.iter().cloned().collect();
    for map in &maps {
        disks.extend(names(&Path::new(BLOCK).join(map).join("slaves")));
        command::run(tools.command("multipath").arg("-f").arg(Path::new("/dev").join(map)))?;
    }
    for disk in &disks {
        let path = Path::new("/dev").join(disk);
        // An unmount that was given up has left the mount table, but holds the disk until its last write is done.
        match rustix::fs::open(&path, OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::BUSY) => return Err(Failure::failed(format_args!("{} is still in use", files::shown(&path)))),
            // A path that has died takes no more writes, and the LUN's others do.
            opened => drop(opened.and_then(rustix::fs::fsync)),
        }
        let control = Path::new(BLOCK).join(disk).join("device/delete");
        if control.exists() {
            fs::write(&control, "1").or_cannot("write to", &control)?;
        }
    }
    Ok(())
}

/// Asks a SCSI host to look for LUNs. `which` is a channel, a target and a LUN, with `-` for any.
pub(super) fn scan(host: &str, which: &str) -> Result<(), Failure> {
    let control = Path::new("/sys/class/scsi_host").join(host).join("scan");
    fs::write(&control, which).or_cannot("write to", &control)
}

pub(super) fn wait_for<T>(patience: Duration, mut find: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match find() {
            None if began.elapsed() < patience => std::thread::sleep(POLL),
            found => return found,
        }
    }
}

/// The entries of a directory, sorted. One that cannot be read has none.
pub(super) fn names(directory: &Path) -> Vec<String> {
    let entries = files::entries(directory).unwrap_or_default();
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Empty if it cannot be read.
pub(super) fn attribute(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// A disk can also be held by a volume that a pod has made inside it, as with LVM.
fn multipath_of(disk: &str) -> Option<String> {
    let is_multipath =
        |holder: &String| attribute(&Path::new(BLOCK).join(holder).join("dm/uuid")).starts_with("mpath-");
    names(&Path::new(BLOCK).join(disk).join("holders")).into_iter().find(is_multipath)
}
