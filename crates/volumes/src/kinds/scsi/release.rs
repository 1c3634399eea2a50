//! Giving up a pod's LUNs, and disconnecting each after its last pod.

use std::{
    io::ErrorKind,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::future::join_all;
use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, PodUid};
use tokio::time::timeout;

use super::{
    device::{self, names},
    fc,
    iscsi::Target,
    sessions_of,
};
use crate::{
    Shared,
    files::{self, OrCannot},
    kinds::{filesystem::serves_a_pod_elsewhere, local::unpin},
    layout::{self, Layout},
    locks::Lock,
    unmount,
};

/// How long a tear-down waits for other work on its LUN before it fails, to be tried again.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

/// The link to the directory of the LUN that the pod has at `volume`.
pub(super) fn link_for(pod: &Path, volume: &Path) -> PathBuf {
    let within = volume.strip_prefix(pod).unwrap_or(volume);
    pod.join(layout::LUNS).join(within.to_string_lossy().replace('/', "~"))
}

pub(super) fn put_link(link: &Path, directory: &Path) -> Result<(), Failure> {
    files::make_parent(link)?;
    files::unless(ErrorKind::AlreadyExists, symlink(directory, link)).or_cannot("link", link)
}

/// Returns the pod's links. The kubelet makes none, so they are first made from its mounts. `volumes` are the pod's
/// of any kind, and `device_plugins` the directories of its raw devices. This blocks.
pub(crate) fn trace(
    layout: &Layout,
    pod: &PodUid,
    volumes: &[PathBuf],
    device_plugins: &[PathBuf],
) -> Result<Vec<PathBuf>, Failure> {
    let pod_dir = layout.pod(pod);
    for plugin in [layout::ISCSI, layout::FC] {
        for volume in volumes.iter().filter(|volume| volume.parent().is_some_and(|parent| parent.ends_with(plugin))) {
            if let Some(directory) = mounted_from(&layout.luns(plugin, false), volume)? {
                put_link(&link_for(&pod_dir, volume), &directory)?;
            }
        }
        if let Some(devices) = device_plugins.iter().find(|devices| devices.ends_with(plugin)) {
            for directory in pinned(layout, plugin, pod) {
                put_link(&link_for(&pod_dir, directory.file_name().unwrap_or_default().as_ref()), &directory)?;
            }
            files::remove_tree(devices)?;
        }
    }
    Ok(files::entries(&pod_dir.join(layout::LUNS))?.iter().map(std::fs::DirEntry::path).collect())
}

/// The directories of raw devices that hold a bind for the pod.
fn pinned(layout: &Layout, plugin: &str, pod: &PodUid) -> Vec<PathBuf> {
    let inside = |place: PathBuf| names(&place).into_iter().map(move |name| place.join(name));
    let outer = inside(layout.luns(plugin, true));
    let luns: Vec<_> = if plugin == layout::ISCSI { outer.flat_map(inside).collect() } else { outer.collect() };
    luns.into_iter().filter(|directory| names(directory).iter().any(|name| name == pod.as_str())).collect()
}

/// The directory in `luns` whose filesystem is also mounted at `volume`.
fn mounted_from(luns: &Path, volume: &Path) -> Result<Option<PathBuf>, Failure> {
    let [resolved, volume] = [luns, volume].map(|path| mount::resolve_parent(path).map_err(Failure::failed));
    let (Some(resolved), Some(volume)) = (resolved?, volume?) else { return Ok(None) };
    let table = MountTable::read().map_err(Failure::failed)?;
    Ok(table.twins(&volume).iter().find_map(|twin| Some(luns.join(twin.point.strip_prefix(&resolved).ok()?))))
}

/// To be called once the pod's own mounts have gone.
pub(crate) async fn release(shared: &Shared, lock: &Lock, links: &[PathBuf]) -> Result<(), Failure> {
    let outcomes = join_all(links.iter().map(|link| release_one(shared, lock, link))).await;
    let (luns, layout, pod) = (shared.luns.clone(), shared.layout.clone(), lock.pod().clone());
    lock.run(move || {
        luns.forget(&layout, &pod);
        outcomes.into_iter().collect()
    })
    .await
}

/// The link goes last.
async fn release_one(shared: &Shared, lock: &Lock, link: &Path) -> Result<(), Failure> {
    let (pod, owned) = (lock.pod(), link.to_owned());
    let directory = lock.run(move || owned.read_link().or_cannot("read", &owned)).await?;
    let is_in = |plugin, is_block| directory.starts_with(shared.layout.luns(plugin, is_block));
    let is_block = is_in(layout::ISCSI, true) || is_in(layout::FC, true);
    if is_in(layout::ISCSI, false) || is_in(layout::FC, false) {
        let across_pods = wait_for(shared, pod, &directory).await?;
        let (layout, tools, owned, pin) =
            (shared.layout.clone(), shared.tools.clone(), directory.clone(), directory.join(pod.as_str()));
        let is_needed = move || {
            if !is_block {
                return serves_a_pod_elsewhere(&layout, &owned);
            }
            unpin(&tools, &pin)?;
            Ok(names(&owned).iter().any(|name| !name.ends_with(".json")))
        };
        if !shared.threads.unmounts.run(pod, &directory, is_needed).await? {
            if !is_block {
                unmount::unmount(shared, &across_pods, &directory).await?;
            }
            let target = Target::named_by(&directory).filter(|_| is_in(layout::ISCSI, false));
            disconnect(shared, across_pods, directory, target).await?;
        }
    }
    let link = link.to_owned();
    lock.run(move || files::remove_file(&link)).await
}

/// Without a `target` it is a Fibre Channel LUN.
async fn disconnect(shared: &Shared, held: Lock, directory: PathBuf, target: Option<Target>) -> Result<(), Failure> {
    let sessions = match &target {
        Some(target) => Some(wait_for(shared, held.pod(), &sessions_of(shared, &target.iqn)).await?),
        None => None,
    };
    let (pod, subject, tools) = (held.pod().clone(), directory.clone(), shared.tools.clone());
    let siblings = [false, true].map(|is_block| shared.layout.luns(layout::ISCSI, is_block));
    let work = move || {
        let _held = (held, sessions);
        if !directory.exists() {
            return Ok(());
        }
        match target {
            Some(target) => target.disconnect(&tools, &directory, &siblings)?,
            None => device::remove(&tools, &fc::disks(&directory.file_name().unwrap_or_default().to_string_lossy()))?,
        }
        unmount::remove_if_empty(&directory)
    };
    shared.threads.lengthy.run(&pod, &subject, work).await
}

async fn wait_for(shared: &Shared, pod: &PodUid, path: &Path) -> Result<Lock, Failure> {
    let busy = |_| Failure::unavailable(format_args!("{} is still being set up", files::shown(path)));
    timeout(LOCK_TIMEOUT, shared.lock(pod, path)).await.map_err(busy)
}
