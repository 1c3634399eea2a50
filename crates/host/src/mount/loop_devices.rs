//! The loop devices by which the kubelet holds a pod's raw block devices open.

use std::{io, path::Path, process::Command};

use keelet_model::text::{printable, truncate};

use crate::fs::{cannot, entries};

/// Detaches each loop device whose backing file is `chosen`. `losetup` makes a command that runs that program.
pub fn detach_loop_devices(losetup: impl Fn() -> Command, chosen: impl Fn(&Path) -> bool) -> io::Result<()> {
    for disk in entries(Path::new("/sys/block"))? {
        let backing = std::fs::read_to_string(disk.path().join("loop/backing_file"));
        if !backing.is_ok_and(|backing| chosen(Path::new(backing.trim_end()))) {
            continue;
        }
        let device = Path::new("/dev").join(disk.file_name());
        let output = losetup().arg("-d").arg(&device).output().map_err(cannot("run losetup to detach", &device))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(printable(truncate(said.trim(), 1024)))).map_err(cannot("detach", &device));
        }
    }
    Ok(())
}
