//! `local` persistent volumes: a directory, the filesystem on a device, or the raw device.

use std::{
    fs::{self, File},
    io::{ErrorKind, Read},
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, PodUid, api, launch::Volume, storage::Published};

use super::{Request, host_path::without_backsteps};
use crate::{
    Shared,
    checkpoint::is_block_device,
    command::{self, Tools},
    files::{self, OrCannot},
    layout::{self, Layout},
    locks::Lock,
    ownership::SET_GROUP_ID,
    tear_down,
};

/// `blkid` recognised nothing.
const BLANK: i32 = 2;
/// `fsck` found errors and left them.
const UNCORRECTED: i32 = 4;

pub(super) async fn set_up(
    request: Request<'_>,
    name: &str,
    source: &api::LocalVolumeSource,
    read_only: bool,
    options: Vec<String>,
) -> Result<Published, Failure> {
    let Shared { layout, tools, locks, .. } = request.shared;
    let origin = without_backsteps("local path", &source.path)?;
    let filesystem = source.fs_type.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "ext4".to_owned());
    let (path, global) = (request.directory(layout::LOCAL, name), layout.local_mount(name));
    let (layout, tools) = (layout.clone(), tools.clone());
    let lock = locks.lock(&path).await;
    let across_pods = locks.lock(&global).await;
    lock.run(move || {
        let _held = across_pods;
        if !files::is_mounted(&path)? {
            // The pod's directory comes first: it is what leads a tear-down to the device's mount.
            files::make_dirs(&path)?;
            if is_block_device(&origin) {
                mount_device(&tools, &origin, &filesystem, &options, &global, read_only)?;
                bind(&tools, &global, &[], &path)?;
            } else if fs::metadata(&origin).or_cannot("inspect", &origin)?.is_dir() {
                bind(&tools, &origin, &options, &path)?;
            } else {
                let origin = files::shown(&origin);
                return Err(Failure::failed(format_args!("{origin}: only directory and block device are supported")));
            }
        }
        if read_only {
            mount::make_read_only(&path).map_err(Failure::failed)?;
        }
        // A volume that another pod uses stays with the group that it was given.
        let is_owned = fs::metadata(&path).is_ok_and(|root| root.mode() & SET_GROUP_ID != 0);
        let needs_ownership = !(read_only || (is_owned && serves_a_pod_elsewhere(&layout, &path)?));
        Ok(Published { volume: Volume::Path { path, read_only, relabel: true, group: None }, needs_ownership })
    })
    .await
}

fn bind(tools: &Tools, source: &Path, options: &[String], target: &Path) -> Result<(), Failure> {
    if options.is_empty() {
        return mount::bind(source, target).map_err(Failure::failed);
    }
    let options = [&["bind".to_owned()], options].concat();
    command::run(&mut tools.mount(None, &options, &source.to_string_lossy(), target))
}

fn mount_device(
    tools: &Tools,
    device: &Path,
    filesystem: &str,
    options: &[String],
    target: &Path,
    read_only: bool,
) -> Result<(), Failure> {
    if files::is_mounted(target)? {
        return Ok(());
    }
    prepare_filesystem(tools, device, filesystem, read_only)?;
    files::make_dirs(target)?;
    command::run(&mut tools.mount(Some(filesystem), options, &device.to_string_lossy(), target))
}

/// Formats a device that is certainly blank, and checks one that is not.
pub(crate) fn prepare_filesystem(
    tools: &Tools,
    device: &Path,
    filesystem: &str,
    read_only: bool,
) -> Result<(), Failure> {
    if !filesystem.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Failure::failed(format_args!("local.fsType: {filesystem:?} is not a filesystem")));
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
    let mut repair = tools.command("fsck");
    // A node without fsck, or a filesystem that it does not know, is no reason not to mount.
    match (!read_only).then(|| command::output(repair.arg("-a").arg(device))) {
        Some(Ok(output)) if output.status.code() == Some(UNCORRECTED) => command::check(&repair, &output),
        _ => Ok(()),
    }
}

fn serves_a_pod_elsewhere(layout: &Layout, point: &Path) -> Result<bool, Failure> {
    let pods = layout.pods().canonicalize().or_cannot("resolve", &layout.pods())?;
    let point = point.canonicalize().or_cannot("resolve", point)?;
    Ok(MountTable::read().map_err(Failure::failed)?.twins(&point).iter().any(|twin| twin.point.starts_with(&pods)))
}

/// Unmounts the pod's share of the volume, and the device after its last pod.
pub(crate) async fn release(shared: &Shared, lock: &Lock, point: PathBuf) -> Result<(), Failure> {
    let (layout, global) = (shared.layout.clone(), shared.layout.local_mount(point.file_name().unwrap_or_default()));
    let across_pods = shared.locks.lock(&global).await;
    lock.run(move || {
        let _held = across_pods;
        tear_down::unmount(&point)?;
        if !(files::is_mounted(&global)? && serves_a_pod_elsewhere(&layout, &global)?) {
            tear_down::detach(&global)?;
        }
        tear_down::detach(&point)
    })
    .await
}

pub(super) async fn link_device(
    request: Request<'_>,
    name: &str,
    source: &api::LocalVolumeSource,
    read_only: bool,
) -> Result<Volume, Failure> {
    let device = without_backsteps("local path", &source.path)?;
    let link = request.pod_dir().join(layout::DEVICES).join(layout::LOCAL).join(name);
    let lock = request.shared.locks.lock(&link).await;
    lock.run(move || {
        if !is_block_device(&device) {
            return Err(Failure::failed(format_args!("{} is not a block device", files::shown(&device))));
        }
        files::make_parent(&link)?;
        files::unless(ErrorKind::AlreadyExists, symlink(&device, &link)).or_cannot("link", &link)?;
        Ok(Volume::Block { device: link, read_only, group: None })
    })
    .await
}

/// Removes the pod's links to raw devices, with the bind and the loop device by which the kubelet holds each open.
pub(crate) fn release_devices(layout: &Layout, tools: &Tools, pod: &PodUid) -> Result<(), Failure> {
    for link in files::entries(&layout.pod(pod).join(layout::DEVICES).join(layout::LOCAL))? {
        let pins = layout.local_pins(&link.file_name());
        if let Ok(pin) = pins.join(pod.as_str()).canonicalize() {
            mount::detach_loop_devices(|| tools.command("losetup"), |backing| backing == pin)
                .map_err(Failure::failed)?;
            tear_down::discard(&pin)?;
        }
        tear_down::detach(&pins)?;
        files::remove_file(&link.path())?;
    }
    Ok(())
}
