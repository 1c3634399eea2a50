//! `local` persistent volumes: a directory, the filesystem on a device, or the raw device.

use std::{
    fs::{self, File},
    io::{ErrorKind, Read},
    os::unix::fs::{FileTypeExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, PodUid, api, launch::Volume, storage::Published};

use super::{Request, host_path::without_backsteps};
use crate::{
    Shared,
    command::{self, Tools},
    files::{self, OrCannot},
    layout::{self, Layout},
    locks::Lock,
    ownership::SET_GROUP_ID,
    unmount,
};

/// `blkid` recognised nothing.
const BLANK: i32 = 2;
/// `fsck` found errors and left them.
const UNCORRECTED: i32 = 4;
/// How long a tear-down waits for other work on its device. That work then has the device's mount to see to.
const DEVICE_LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn set_up(
    request: Request<'_>,
    name: &str,
    source: &api::LocalVolumeSource,
    read_only: bool,
    options: Vec<String>,
) -> Result<Published, Failure> {
    let origin = without_backsteps("local path", &source.path)?;
    let path = request.directory(layout::LOCAL, name);
    // The pod's directory comes first: it is what leads a tear-down to the device's mount.
    let (lock, point) = (request.lock(&path).await, path.clone());
    if !lock.run(move || files::prepare_mount_point(&point)).await? {
        let kind =
            request.touch(&origin, |origin| fs::metadata(origin).or_cannot("inspect", origin)).await?.file_type();
        if kind.is_block_device() {
            let filesystem = source.fs_type.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "ext4".into());
            mount_and_bind(request, name, Device { path: origin, filesystem, options, read_only }).await?;
        } else if kind.is_dir() {
            let (tools, point) = (request.shared.tools.clone(), path.clone());
            request.touch(&origin, move |origin| bind(&tools, origin, &options, &point)).await?;
        } else {
            let origin = files::shown(&origin);
            return Err(Failure::failed(format_args!("{origin}: only directory and block device are supported")));
        }
    }
    let layout = request.shared.layout.clone();
    let needs_ownership = request.touch(&path, move |path| {
        if read_only {
            return mount::make_read_only(path).map(|()| false).map_err(Failure::failed);
        }
        // A volume that another pod uses stays with the group that it was given.
        let is_owned = fs::metadata(path).is_ok_and(|root| root.mode() & SET_GROUP_ID != 0);
        Ok(!(is_owned && serves_a_pod_elsewhere(&layout, path)?))
    });
    let needs_ownership = needs_ownership.await?;
    Ok(Published { volume: Volume::Path { path, read_only, relabel: !read_only, group: None }, needs_ownership })
}

/// A block device, and how its filesystem is to be mounted.
struct Device {
    path: PathBuf,
    filesystem: String,
    options: Vec<String>,
    read_only: bool,
}

/// Mounts the device once for the node, and binds that for the pod.
async fn mount_and_bind(request: Request<'_>, name: &str, device: Device) -> Result<(), Failure> {
    let (layout, tools) = (request.shared.layout.clone(), request.shared.tools.clone());
    let (point, global) = (request.directory(layout::LOCAL, name), layout.local_mount(name));
    let (across_pods, subject) = (request.lock(&global).await, device.path.clone());
    let work = move || {
        let _held = across_pods;
        if !files::prepare_mount_point(&global)? {
            let Device { path, filesystem, options, read_only } = device;
            prepare_filesystem(&tools, &path, &filesystem, read_only)?;
            command::run(&mut tools.mount(Some(&filesystem), &options, &path.to_string_lossy(), &global))?;
        }
        let bound = bind(&tools, &global, &[], &point);
        // The pod may have been torn down while its device was checked.
        if bound.is_err() && !serves_a_pod_elsewhere(&layout, &global)? {
            mount::unmount(&global).map_err(Failure::failed)?;
        }
        bound
    };
    request.shared.threads.lengthy.run(request.pod.uid(), &subject, work).await
}

fn bind(tools: &Tools, source: &Path, options: &[String], target: &Path) -> Result<(), Failure> {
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
fn serves_a_pod_elsewhere(layout: &Layout, point: &Path) -> Result<bool, Failure> {
    let pods = layout.root().pods();
    let pods = pods.canonicalize().or_cannot("resolve", &pods)?;
    let Some(point) = mount::resolve_parent(point).map_err(Failure::failed)? else { return Ok(false) };
    Ok(MountTable::read().map_err(Failure::failed)?.twins(&point).iter().any(|twin| twin.point.starts_with(&pods)))
}

/// Unmounts the pod's share of the volume, and the device after its last pod.
pub(crate) async fn release(shared: &Shared, lock: &Lock, point: &Path) -> Result<(), Failure> {
    unmount::unmount(shared, lock, point).await?;
    let global = shared.layout.local_mount(point.file_name().unwrap_or_default());
    if let Ok(across_pods) = tokio::time::timeout(DEVICE_LOCK_TIMEOUT, shared.lock(lock.pod(), &global)).await {
        let (layout, owned) = (shared.layout.clone(), global.clone());
        if !across_pods.run(move || serves_a_pod_elsewhere(&layout, &owned)).await? {
            unmount::detach(shared, &across_pods, &global).await?;
        }
    }
    let point = point.to_owned();
    lock.run(move || unmount::remove_if_empty(&point)).await
}

pub(super) async fn link_device(
    request: Request<'_>,
    name: &str,
    source: &api::LocalVolumeSource,
    read_only: bool,
) -> Result<Volume, Failure> {
    let device = without_backsteps("local path", &source.path)?;
    if !request.touch(&device, |device| Ok(files::is_block_device(device))).await? {
        return Err(Failure::failed(format_args!("{} is not a block device", files::shown(&device))));
    }
    let link = request.pod_dir().join(layout::DEVICES).join(layout::LOCAL).join(name);
    let lock = request.lock(&link).await;
    lock.run(move || {
        files::make_parent(&link)?;
        files::unless(ErrorKind::AlreadyExists, symlink(&device, &link)).or_cannot("link", &link)?;
        Ok(Volume::Block { device: link, read_only, group: None })
    })
    .await
}

/// Removes the pod's links to raw devices, with the bind and the loop device by which the kubelet holds each open.
pub(crate) async fn release_devices(shared: &Shared, pod: &PodUid) -> Result<(), Failure> {
    let links = shared.layout.pod(pod).join(layout::DEVICES).join(layout::LOCAL);
    let (layout, tools, uid, directory) = (shared.layout.clone(), shared.tools.clone(), pod.clone(), links.clone());
    let work = move || {
        for link in files::entries(&directory)? {
            let pins = layout.local_pins(&link.file_name());
            if let Ok(pin) = pins.join(uid.as_str()).canonicalize() {
                mount::detach_loop_devices(|| tools.command("losetup"), |backing| backing == pin)
                    .and_then(|()| mount::unmount(&pin))
                    .map_err(Failure::failed)?;
                files::remove_file(&pin)?;
            }
            unmount::remove_if_empty(&pins)?;
            files::remove_file(&link.path())?;
        }
        Ok(())
    };
    shared.threads.unmounts.run(pod, &links, work).await
}
