//! `emptyDir`: a directory that lasts as long as the pod, on disk, in memory or in huge pages.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use keelet_host::mount::{self, MountTable};
use keelet_model::{Failure, Pod, Quantity, api, launch::Volume, resources};

use super::Request;
use crate::{
    files::{self, OrCannot},
    layout,
    ownership::Ownership,
};

const MEMORY: &str = "Memory";
const HUGE_PAGES: &str = "HugePages";

#[derive(Clone, Copy)]
pub(super) enum Medium {
    Disk,
    Memory { bytes: Option<u64> },
    HugePages { page_bytes: u64 },
}

/// The directory itself, which the kinds that hold generated files have too.
pub(super) struct Scratch {
    pub(super) path: PathBuf,
    pub(super) ownership: Option<Ownership>,
    ready: PathBuf,
    medium: Medium,
}

impl Scratch {
    pub(super) fn new(request: Request<'_>, plugin: &str, medium: Medium) -> Self {
        let is_generated = plugin != layout::EMPTY_DIR;
        let mark = format!("{}{}/ready", if is_generated { "wrapped_" } else { "" }, request.name);
        Self {
            path: request.directory(plugin, request.name),
            ownership: Ownership::of(request.pod, is_generated),
            ready: request.pod_dir().join(layout::READY_MARKS).join(mark),
            medium,
        }
    }

    /// Once it is ready, its mode and owner are the pod's to change.
    pub(super) fn ensure(&self) -> Result<(), Failure> {
        // A container may have mounted something on the directory itself, which must not be asked anything.
        if files::is_mounted(&self.path)? || (matches!(self.medium, Medium::Disk) && self.path.is_dir()) {
            if self.ready.exists() {
                return Ok(());
            }
        } else {
            // The mark outlives a reboot, and the mount does not.
            files::remove_file(&self.ready)?;
            files::make_dirs(&self.path)?;
            match self.medium {
                Medium::Disk => Ok(()),
                Medium::Memory { bytes } => mount::tmpfs(&self.path, bytes),
                Medium::HugePages { page_bytes } => mount::hugetlbfs(&self.path, page_bytes),
            }
            .map_err(Failure::failed)?;
        }
        if matches!(self.medium, Medium::Disk) {
            files::set_mode(&self.path, 0o777)?;
        }
        if let Some(ownership) = self.ownership {
            ownership.apply(&self.path, &|| true)?;
        }
        files::make_parent(&self.ready)?;
        File::create(&self.ready).map(drop).or_cannot("create", &self.ready)
    }

    /// Follows the pod's memory limit. A volume that holds too much to shrink is still a good volume.
    fn resize(&self) {
        let Medium::Memory { bytes: Some(bytes) } = self.medium else { return };
        if let Err(error) = resize(&self.path, bytes) {
            tracing::warn!(%error, bytes, "an emptyDir in memory keeps its size");
        }
    }
}

/// Leaves the size alone if a container has covered the memory with a mount of another kind, which may hang.
fn resize(point: &Path, bytes: u64) -> io::Result<()> {
    let Some(resolved) = mount::resolve_parent(point)? else { return Ok(()) };
    if MountTable::read()?.at(&resolved).is_none_or(|mount| mount.filesystem != "tmpfs") {
        return Ok(());
    }
    let pages = |bytes: u64| bytes.div_ceil(rustix::param::page_size() as u64);
    let capacity = keelet_host::fs::filesystem(point)?.bytes.capacity;
    if pages(capacity) == pages(bytes) { Ok(()) } else { mount::resize_tmpfs(point, bytes) }
}

pub(super) async fn set_up(request: Request<'_>, source: &api::EmptyDirVolumeSource) -> Result<Volume, Failure> {
    let medium = match source.medium.as_deref().unwrap_or_default() {
        "" => Medium::Disk,
        MEMORY => memory(request, source.size_limit.as_ref().map(Quantity::of)),
        other => Medium::HugePages { page_bytes: page_size(request.pod, other)? },
    };
    let scratch = Scratch::new(request, layout::EMPTY_DIR, medium);
    let lock = request.lock(&scratch.path).await;
    lock.run(move || {
        scratch.ensure()?;
        scratch.resize();
        Ok(Volume::Path { path: scratch.path, read_only: false, relabel: true, group: None })
    })
    .await
}

/// As large as the least of what the node can allocate, the pod's limit, and the volume's own.
pub(super) fn memory(request: Request<'_>, size_limit: Option<Quantity>) -> Medium {
    let is_limited = resources::is_limited(request.pod, resources::MEMORY);
    let pod_limit = is_limited.then(|| resources::pod_limits(request.pod).remove(resources::MEMORY)).flatten();
    let bounds = [request.context.allocatable.get(resources::MEMORY).copied(), pod_limit, size_limit];
    Medium::Memory { bytes: bounds.into_iter().flatten().map(Quantity::bytes).filter(|bytes| *bytes > 0).min() }
}

fn page_size(pod: &Pod, medium: &str) -> Result<u64, Failure> {
    let requested: BTreeSet<u64> =
        resources::pod_requests(pod).keys().filter_map(|resource| resources::hugepage_size(resource)).collect();
    let named = |size| resources::hugepage_size(&format!("{}{size}", resources::HUGEPAGES_PREFIX));
    let size = match medium.split_once('-') {
        None if medium == HUGE_PAGES && requested.len() > 1 => {
            let fault = "can't be used if container requests multiple huge page sizes";
            return Err(Failure::failed(format_args!("medium: {medium} {fault}")));
        }
        None if medium == HUGE_PAGES => requested.first().copied(),
        Some((HUGE_PAGES, size)) => named(size).filter(|size| requested.contains(size)),
        _ => return Err(Failure::failed(format_args!("unknown storage medium {medium:?}"))),
    };
    let fault = "hugePages storage requested, but there is no resource request for huge pages";
    size.ok_or_else(|| Failure::failed(format_args!("medium {medium:?}: {fault}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tests::pod;

    #[test]
    fn the_page_size_must_be_one_that_the_pod_requests() {
        let asking = |requests| pod(json!({"containers": [{"name": "c", "resources": {"requests": requests}}]}));
        let one = asking(json!({"hugepages-2Mi": "4Mi"}));
        let two = asking(json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"}));
        assert_eq!(page_size(&one, "HugePages"), Ok(2 << 20));
        assert_eq!(page_size(&two, "HugePages-1Gi"), Ok(1 << 30));
        assert!(page_size(&two, "HugePages").unwrap_err().message.contains("multiple huge page sizes"));
        assert!(page_size(&one, "HugePages-1Gi").unwrap_err().message.contains("no resource request"));
        assert_eq!(page_size(&one, "Tape").unwrap_err().message, r#"unknown storage medium "Tape""#);
    }
}
