//! What the kinds that hold files made from API objects have in common.

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use keelet_model::{Failure, FailureKind, Pod, api, items, launch::Volume, text::printable};

use super::{
    Request,
    empty_dir::{self, Medium, Scratch},
};
use crate::{
    atomic::{self, Content, File},
    files, layout, sub_path,
};

/// Which keys of which ConfigMap or Secret become files.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub(super) object: &'a str,
    pub(super) items: &'a [api::KeyToPath],
    pub(super) optional: bool,
    pub(super) default_mode: Option<i32>,
}

/// A ConfigMap or a Secret.
pub(super) trait Data: Send + Sync + 'static {
    fn keys(&self) -> impl Iterator<Item = &String>;

    fn get(&self, key: &str) -> Option<&[u8]>;
}

/// One value of a cached object. A copy would double the memory of a pod's objects while its volumes wait for a thread.
struct Value<D>(Arc<D>, String);

impl<D: Data> AsRef<[u8]> for Value<D> {
    fn as_ref(&self) -> &[u8] {
        self.0.get(&self.1).unwrap_or_default()
    }
}

impl<'a> Selection<'a> {
    pub(super) fn new(
        object: &'a str,
        keys: &'a Option<Vec<api::KeyToPath>>,
        optional: Option<bool>,
        default_mode: Option<i32>,
    ) -> Self {
        Self { object, items: items(keys), optional: optional == Some(true), default_mode }
    }

    /// What a `kind` of object that does not exist comes to.
    pub(super) fn absent(self, kind: &str) -> Result<Content, Failure> {
        if self.optional {
            return Ok(Content::default());
        }
        Err(Failure::failed(format_args!("{kind} {:?} not found", self.object)))
    }

    pub(super) fn pick(self, data: &Arc<impl Data>, missing_key: &str) -> Result<Content, Failure> {
        let value = |key: &String| Bytes::from_owner(Value(data.clone(), key.clone()));
        let mut content = Content::default();
        if self.items.is_empty() {
            for key in data.keys() {
                content.add(key, file(value(key), self.default_mode))?;
            }
        }
        for item in self.items {
            match data.get(&item.key) {
                Some(_) => content.add(&item.path, file(value(&item.key), item.mode.or(self.default_mode)))?,
                None if self.optional => {}
                None => {
                    let key = printable(&item.key);
                    return Err(Failure::failed(format_args!("{missing_key}: {key} (in {:?})", self.object)));
                }
            }
        }
        Ok(content)
    }
}

pub(super) fn file(bytes: impl Into<Bytes>, mode: Option<i32>) -> File {
    File { bytes: bytes.into(), mode: mode.map_or(0o644, |mode| mode.cast_unsigned() & 0o777), user: None }
}

pub(super) async fn set_up(
    request: Request<'_>,
    plugin: &str,
    content: Result<Content, Failure>,
) -> Result<Volume, Failure> {
    let medium = if plugin == layout::CONFIG_MAP { Medium::Disk } else { empty_dir::memory(request, None) };
    let scratch = Scratch::new(request, plugin, medium);
    let nested = nested_mount_points(request.pod, request.name);
    let binds = request.pod_dir().join(layout::SUB_PATHS).join(request.name);
    let lock = request.lock(&scratch.path).await;
    lock.run(move || {
        let in_use = sub_path::bound_generations(&binds)?;
        match content {
            Ok(content) => {
                scratch.ensure()?;
                for point in nested {
                    files::make_dirs_with(&scratch.path.join(point), 0o755)?;
                }
                atomic::write(&scratch.path, &content, scratch.ownership, &in_use)?;
            }
            Err(failure) if failure.kind != FailureKind::Failed && atomic::settle(&scratch.path, &in_use)? => {
                tracing::debug!(volume = %scratch.path.display(), %failure, "keeping the content that is in place");
            }
            Err(failure) => return Err(failure),
        }
        Ok(Volume::Path { path: scratch.path, read_only: true, relabel: true, group: None })
    })
    .await
}

/// Where containers mount other volumes directly inside this one. It is read-only, so the runtime cannot make them.
fn nested_mount_points(pod: &Pod, volume: &str) -> Vec<PathBuf> {
    let is_plain = |path: &&Path| path.components().all(|part| matches!(part, Component::Normal(_)));
    let mut points = Vec::new();
    for mounts in pod.containers().map(|(_, container)| items(&container.volume_mounts)) {
        for outer in mounts.iter().filter(|mount| mount.name == volume) {
            let inside =
                mounts.iter().filter_map(|inner| Path::new(&inner.mount_path).strip_prefix(&outer.mount_path).ok());
            let mut inside: Vec<_> = inside.filter(|path| !path.as_os_str().is_empty()).filter(is_plain).collect();
            inside.sort();
            inside.dedup_by(|later, earlier| later.starts_with(earlier));
            points.extend(inside.into_iter().map(Path::to_owned));
        }
    }
    points
}
