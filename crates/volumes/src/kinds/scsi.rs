//! `iscsi` and `fc`: a LUN that the node connects to, and that its pods share as a filesystem or as a raw device.
//!
//! A LUN has one directory on the node, at the kubelet's place, for as long as the node may be connected to it. Its
//! filesystem is mounted there, or for a raw device it holds a bind for each pod. A link in the pod's directory, made
//! before anything else, leads a tear-down to it.

mod device;
mod fc;
mod in_use;
mod iscsi;
mod release;

use std::{
    fs::File,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Instant,
};

use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, VolumeSpec, api, launch::Volume, selinux, storage::Published};

pub(crate) use self::{
    in_use::InUse,
    release::{release, trace},
};
use super::{
    Request,
    filesystem::{self, Filesystem},
};
use crate::{
    Shared,
    checkpoint::{self, Recovered},
    command::Tools,
    files::{self, OrCannot},
    layout::{self, Layout},
    locks::Lock,
};

/// A LUN, and how to reach it.
#[derive(Clone)]
pub(super) enum Lun {
    Iscsi(Box<iscsi::Lun>),
    Fc(fc::Lun),
}

/// How a pod uses a LUN.
pub(super) struct Use<'a> {
    /// The PersistentVolume's name, or an inline volume's own.
    pub(super) name: &'a str,
    pub(super) read_only: bool,
    /// `None` for an inline volume.
    pub(super) persistent: Option<&'a api::PersistentVolumeSpec>,
    pub(super) options: Vec<String>,
}

impl Lun {
    /// `None` if the pod's volume is of another kind. The flag is its `readOnly`.
    pub(super) fn inline(volume: &VolumeSpec, namespace: &str) -> Option<(Result<Self, Failure>, bool)> {
        if let Some(source) = &volume.iscsi {
            return Some((
                Self::iscsi(&iscsi::as_persistent(source, namespace), &volume.name),
                source.read_only == Some(true),
            ));
        }
        volume.fc.as_ref().map(|source| (fc::Lun::new(source).map(Self::Fc), source.read_only == Some(true)))
    }

    /// `None` if the volume is of another kind.
    pub(super) fn persistent(spec: &api::PersistentVolumeSpec, name: &str) -> Option<Result<Self, Failure>> {
        let iscsi = spec.iscsi.as_ref().map(|source| Self::iscsi(source, name));
        iscsi.or_else(|| spec.fc.as_ref().map(|source| fc::Lun::new(source).map(Self::Fc)))
    }

    fn iscsi(source: &api::ISCSIPersistentVolumeSource, name: &str) -> Result<Self, Failure> {
        iscsi::Lun::new(source, name).map(|lun| Self::Iscsi(Box::new(lun)))
    }

    pub(super) fn plugin(&self) -> &'static str {
        match self {
            Self::Iscsi(_) => layout::ISCSI,
            Self::Fc(_) => layout::FC,
        }
    }

    /// As the Node's status lists it.
    fn unique_name(&self) -> String {
        let name = match self {
            Self::Iscsi(lun) => &lun.volume_name,
            Self::Fc(lun) => &lun.volume_name,
        };
        format!("{}/{name}", self.plugin().replace('~', "/"))
    }

    fn directory(&self, layout: &Layout, is_block: bool) -> PathBuf {
        layout.luns(self.plugin(), is_block).join(match self {
            Self::Iscsi(lun) => lun.target.directory(),
            Self::Fc(lun) => lun.directory().into(),
        })
    }

    /// Makes the directory, and returns the device. This blocks, and drops `target` when the session is in place.
    fn connect(&self, tools: &Tools, directory: &Path, target: Option<Lock>) -> Result<PathBuf, Failure> {
        let _held = target;
        files::make_dirs(directory)?;
        match self {
            Self::Iscsi(lun) => lun.connect(tools, directory),
            Self::Fc(lun) => lun.connect(),
        }
    }
}

pub(super) async fn set_up_inline(request: Request<'_>, lun: Lun, read_only: bool) -> Result<Volume, Failure> {
    let recovered = checkpoint::recover(request).await?;
    if let Some(volume) = recovered.in_place() {
        return Ok(volume.clone());
    }
    let (plugin, began) = (lun.plugin(), Instant::now());
    let usage = Use { name: request.name, read_only, persistent: None, options: Vec::new() };
    let published = request.measured(plugin, began, set_up(request, lun, usage, &recovered).await);
    recovered.finish(request, published).await
}

pub(super) async fn set_up(
    request: Request<'_>,
    mut lun: Lun,
    usage: Use<'_>,
    recovered: &Recovered,
) -> Result<Published, Failure> {
    let Request { shared, pod, .. } = request;
    let is_block = usage.persistent.is_some_and(|spec| spec.volume_mode.as_deref() == Some("Block"));
    let (directory, read_only) = (lun.directory(&shared.layout, is_block), usage.read_only);
    let path = if is_block { request.pod_dir().join(layout::DEVICES) } else { request.pod_dir().join(layout::VOLUMES) };
    let path = path.join(lun.plugin()).join(usage.name);
    shared.luns.want(pod.uid(), lun.unique_name());
    if !is_block {
        recovered.begin(request, path.clone()).await?;
    }
    let share = if is_block { directory.join(pod.uid().as_str()) } else { path.clone() };
    let (link, target, place) = (release::link_for(&request.pod_dir(), &path), directory.clone(), share.clone());
    let prepare = move || {
        release::put_link(&link, &target)?;
        if is_block { files::is_mounted(&place) } else { files::prepare_mount_point(&place) }
    };
    let is_in_place = request.lock(&path).await.run(prepare).await?;
    if !is_in_place {
        in_use::wait_until_attached(request, &lun.unique_name()).await?;
        if let Lun::Iscsi(lun) = &mut lun {
            lun.read_chap_secret(&*shared.objects, pod.namespace()).await?;
        }
        if is_block {
            pin(request, lun, directory).await?
        } else {
            mount(request, lun, directory, &path, usage).await?
        }
    }
    if is_block {
        return link_device(request, share, path, read_only).await;
    }
    let needs_ownership = filesystem::finish(request, &path, read_only).await?;
    let has_label = shared.context_mounts.is_some() && request.touch(&path, mount_label).await?.flatten().is_some();
    let relabel = !read_only && !has_label;
    Ok(Published { volume: Volume::Path { path, read_only, relabel, group: None }, needs_ownership })
}

/// Mounts the LUN's filesystem once for the node, and binds that at `point`.
async fn mount(
    request: Request<'_>,
    lun: Lun,
    directory: PathBuf,
    point: &Path,
    usage: Use<'_>,
) -> Result<(), Failure> {
    let Request { shared, pod, name, .. } = request;
    let wanted = match shared.context_mounts.as_ref().zip(usage.persistent) {
        Some((node, spec)) => node.label(pod, name, keelet_model::items(&spec.access_modes))?,
        None => None,
    };
    let fs_type = match &lun {
        Lun::Iscsi(lun) => lun.fs_type.clone(),
        Lun::Fc(lun) => lun.fs_type.clone(),
    };
    let mut filesystem = Filesystem::new(fs_type.as_deref(), usage.options, usage.read_only);
    filesystem.options.extend(usage.read_only.then(|| "ro".to_owned()));
    filesystem.options.extend(wanted.as_deref().map(selinux::mount_option));
    let (layout, tools, point) = (shared.layout.clone(), shared.tools.clone(), point.to_owned());
    let volume = usage.name.to_owned();
    with_locks(request, lun, directory, move |lun, directory, target| {
        if let Some(held) = mount_label(directory)? {
            selinux::shared_label(&volume, held, wanted.as_deref())?;
        } else {
            filesystem.mount(&tools, &lun.connect(&tools, directory, target)?, directory)?;
        }
        filesystem::share(&layout, &tools, directory, &point)
    })
    .await
}

/// Binds the device at a file with the pod's name, which is how the kubelet counts a raw device's users.
async fn pin(request: Request<'_>, lun: Lun, directory: PathBuf) -> Result<(), Failure> {
    let (tools, pin) = (request.shared.tools.clone(), directory.join(request.pod.uid().as_str()));
    with_locks(request, lun, directory, move |lun, directory, target| {
        let device = lun.connect(&tools, directory, target)?;
        if files::is_mounted(&pin)? {
            return Ok(());
        }
        File::create(&pin).or_cannot("create", &pin)?;
        mount::bind(&device, &pin).map_err(Failure::failed)
    })
    .await
}

/// The link leads to the pod's bind and not into `/dev`, where after a reboot the name may be another disk's.
async fn link_device(request: Request<'_>, pin: PathBuf, link: PathBuf, read_only: bool) -> Result<Published, Failure> {
    let lock = request.lock(&link).await;
    lock.run(move || {
        files::make_parent(&link)?;
        files::remove_file(&link)?;
        symlink(&pin, &link).or_cannot("link", &link)?;
        Ok(Published { volume: Volume::Block { device: link, read_only, group: None }, needs_ownership: false })
    })
    .await
}

/// Runs lengthy work under the lock of the LUN's directory, and hands it the lock of the sessions that LUNs share.
async fn with_locks(
    request: Request<'_>,
    lun: Lun,
    directory: PathBuf,
    work: impl FnOnce(&Lun, &Path, Option<Lock>) -> Result<(), Failure> + Send + 'static,
) -> Result<(), Failure> {
    let across_pods = request.lock(&directory).await;
    let target = match &lun {
        Lun::Iscsi(lun) => Some(request.lock(&sessions_of(request.shared, &lun.target.iqn)).await),
        Lun::Fc(_) => None,
    };
    let subject = directory.clone();
    let work = move || {
        let _held = across_pods;
        work(&lun, &directory, target)
    };
    request.shared.threads.lengthy.run(request.pod.uid(), &subject, work).await
}

/// The name of a lock. Nothing is kept there.
fn sessions_of(shared: &Shared, iqn: &str) -> PathBuf {
    shared.layout.root().plugins().join("keelet~sessions").join(iqn)
}

/// The `context=` of what is mounted at the path. The outer `None` says that nothing is.
fn mount_label(path: &Path) -> Result<Option<Option<String>>, Failure> {
    let Some(path) = mount::resolve_parent(path).map_err(Failure::failed)? else { return Ok(None) };
    Ok(MountTable::read().map_err(Failure::failed)?.at(&path).map(|mount| mount.selinux_context().map(Into::into)))
}

/// A name from a spec, which must stay one step of a path.
fn step(field: &str, text: &str) -> Result<(), Failure> {
    if matches!(text, "" | "." | ".." | layout::DEVICES) || text.contains(|each: char| each == '/' || each.is_control())
    {
        return Err(Failure::failed(format_args!("{field}: {text:?} cannot be part of a path")));
    }
    Ok(())
}
