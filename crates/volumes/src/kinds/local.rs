//! `local` persistent volumes: a directory, the filesystem on a device, or the raw device.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_host::mount;
use keelet_model::{Failure, PodUid, api, launch::Volume, storage::Published};

use super::{
    Request,
    filesystem::{self, Filesystem, bind, serves_a_pod_elsewhere},
    host_path::without_backsteps,
};
use crate::{
    Shared,
    command::Tools,
    files::{self, OrCannot},
    layout,
    locks::Lock,
    unmount,
};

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
            let filesystem = Filesystem::new(source.fs_type.as_deref(), options, read_only);
            mount_and_bind(request, name, origin, filesystem).await?;
        } else if kind.is_dir() {
            let (tools, point) = (request.shared.tools.clone(), path.clone());
            request.touch(&origin, move |origin| bind(&tools, origin, &options, &point)).await?;
        } else {
            let origin = files::shown(&origin);
            return Err(Failure::failed(format_args!("{origin}: only directory and block device are supported")));
        }
    }
    let needs_ownership = filesystem::finish(request, &path, read_only).await?;
    Ok(Published { volume: Volume::Path { path, read_only, relabel: !read_only, group: None }, needs_ownership })
}

/// Mounts the device once for the node, and binds that for the pod.
async fn mount_and_bind(
    request: Request<'_>,
    name: &str,
    device: PathBuf,
    filesystem: Filesystem,
) -> Result<(), Failure> {
    let (layout, tools) = (request.shared.layout.clone(), request.shared.tools.clone());
    let (point, global) = (request.directory(layout::LOCAL, name), layout.local_mount(name));
    let (across_pods, subject) = (request.lock(&global).await, device.clone());
    let work = move || {
        let _held = across_pods;
        if !files::prepare_mount_point(&global)? {
            filesystem.mount(&tools, &device, &global)?;
        }
        filesystem::share(&layout, &tools, &global, &point)
    };
    request.shared.threads.lengthy.run(request.pod.uid(), &subject, work).await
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
            unpin(&tools, &pins.join(uid.as_str()))?;
            unmount::remove_if_empty(&pins)?;
            files::remove_file(&link.path())?;
        }
        Ok(())
    };
    shared.threads.unmounts.run(pod, &links, work).await
}

/// Removes a pod's bind of a raw device, if it has one, with the loop device that the kubelet puts on it. This blocks.
pub(super) fn unpin(tools: &Tools, pin: &Path) -> Result<(), Failure> {
    let Ok(pin) = pin.canonicalize() else { return Ok(()) };
    mount::detach_loop_devices(|| tools.command("losetup"), |backing| backing == pin)
        .and_then(|()| mount::unmount(&pin))
        .map_err(Failure::failed)?;
    files::remove_file(&pin)
}
