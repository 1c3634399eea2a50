//! The filesystem on a block device: mounted once for the node, and bound for each pod.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
};

use keelet_host::mount::{self, MountTable};
use keelet_model::Failure;

use super::Request;
use crate::{
    command::{self, Tools},
    files::{self, OrCannot},
    layout::Layout,
    ownership::SET_GROUP_ID,
};

/// `blkid` recognised nothing.
const BLANK: i32 = 2;
/// `fsck` found errors and left them.
const UNCORRECTED: i32 = 4;

/// How a device is to be mounted.
pub(super) struct Filesystem {
    kind: String,
    pub(super) options: Vec<String>,
    read_only: bool,
}

impl Filesystem {
    pub(super) fn new(fs_type: Option<&str>, options: Vec<String>, read_only: bool) -> Self {
        Self { kind: fs_type.filter(|name| !name.is_empty()).unwrap_or("ext4").into(), options, read_only }
    }

    /// This blocks, for as long as `mkfs` or `fsck` takes.
    pub(super) fn mount(&self, tools: &Tools, device: &Path, global: &Path) -> Result<(), Failure> {
        prepare_filesystem(tools, device, &self.kind, self.read_only)?;
        command::run(&mut tools.mount(Some(&self.kind), &self.options, &device.to_string_lossy(), global))
    }
}

/// Binds the node's mount for a pod. The caller holds the lock of `global`.
pub(super) fn share(layout: &Layout, tools: &Tools, global: &Path, point: &Path) -> Result<(), Failure> {
    let bound = bind(tools, global, &[], point);
    // The pod may have been torn down while its device was checked.
    if bound.is_err() && !serves_a_pod_elsewhere(layout, global)? {
        mount::unmount(global).map_err(Failure::failed)?;
    }
    bound
}

/// Makes the pod's mount read-only if it is to be, and says whether it is to be given to the pod's group.
pub(super) async fn finish(request: Request<'_>, point: &Path, read_only: bool) -> Result<bool, Failure> {
    let layout = request.shared.layout.clone();
    let work = request.touch(point, move |point| {
        if read_only {
            return mount::make_read_only(point).map(|()| false).map_err(Failure::failed);
        }
        // A volume that another pod uses stays with the group that it was given.
        let is_owned = fs::metadata(point).is_ok_and(|root| root.mode() & SET_GROUP_ID != 0);
        Ok(!(is_owned && serves_a_pod_elsewhere(&layout, point)?))
    });
    work.await
}

pub(super) fn bind(tools: &Tools, source: &Path, options: &[String], target: &Path) -> Result<(), Failure> {
    // An attempt that was given up may have got through after all.
    if files::is_mounted(target)? {
        return Ok(());
    }
    if options.is_empty() {
        return mount::bind(source, target).map_err(Failure::failed);
    }
    let options = [&["bind".to_owned()], options].concat();
    command::run(&mut tools.mount(None, &options, &source.to_string_lossy(), target))
}

/// Formats a device that is certainly blank, and checks one that is not.
pub(crate) fn prepare_filesystem(
    tools: &Tools,
    device: &Path,
    filesystem: &str,
    read_only: bool,
) -> Result<(), Failure> {
    if !filesystem.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Failure::failed(format_args!("fsType: {filesystem:?} is not a filesystem")));
    }
    // blkid gives a device that it cannot read the same status as a blank one.
    File::open(device).and_then(|mut open| open.read_exact(&mut [0; 512])).or_cannot("read", device)?;
    let mut probe = tools.command("blkid");
    let found = command::output(probe.args(["-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export"]).arg(device))?;
    if found.status.code() == Some(BLANK) && found.stderr.is_empty() {
        if read_only {
            let device = files::shown(device);
            return Err(Failure::failed(format_args!("cannot mount unformatted disk {device} in read-only mode")));
        }
        let flags: &[&str] = match filesystem {
            "ext3" | "ext4" => &["-F", "-m0"],
            "xfs" => &["-f"],
            _ => &[],
        };
        return command::run(tools.command(&format!("mkfs.{filesystem}")).args(flags).arg(device));
    }
    command::check(&probe, &found)?;
    if read_only {
        return Ok(());
    }
    let mut repair = tools.command("fsck");
    // A node without fsck, or a filesystem that it does not know, is no reason not to mount.
    match command::output(repair.arg("-a").arg(device)) {
        Ok(output) if output.status.code() == Some(UNCORRECTED) => command::check(&repair, &output),
        _ => Ok(()),
    }
}

/// Whether some pod has another mount of what is mounted at `point`.
pub(super) fn serves_a_pod_elsewhere(layout: &Layout, point: &Path) -> Result<bool, Failure> {
    let pods = layout.root().pods();
    let pods = pods.canonicalize().or_cannot("resolve", &pods)?;
    let Some(point) = mount::resolve_parent(point).map_err(Failure::failed)? else { return Ok(false) };
    Ok(MountTable::read().map_err(Failure::failed)?.twins(&point).iter().any(|twin| twin.point.starts_with(&pods)))
}
