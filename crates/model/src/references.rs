//! The ConfigMaps and Secrets that a pod's spec names, and what it takes from each.

use crate::{ContainerSpec, Pod, VolumeSpec, api, items};

/// One mention of a ConfigMap or a Secret.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reference<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub keys: Keys<'a>,
    /// The object, or the keys, may be absent.
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ConfigMap,
    Secret,
}

/// Which of an object's keys are taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys<'a> {
    All,
    One(&'a str),
    /// As files with other names.
    Items(&'a [api::KeyToPath]),
}

fn reference<'a>(kind: Kind, name: &'a str, keys: Keys<'a>, optional: Option<bool>) -> Reference<'a> {
    Reference { kind, name, keys, optional: optional == Some(true) }
}

fn files(chosen: &Option<Vec<api::KeyToPath>>) -> Keys<'_> {
    if items(chosen).is_empty() { Keys::All } else { Keys::Items(items(chosen)) }
}

/// Those of `envFrom` and `env`.
pub fn of_variables(container: &ContainerSpec) -> Vec<Reference<'_>> {
    let mut found = Vec::new();
    for source in items(&container.env_from) {
        found.extend(
            source.config_map_ref.iter().map(|it| reference(Kind::ConfigMap, &it.name, Keys::All, it.optional)),
        );
        found.extend(source.secret_ref.iter().map(|it| reference(Kind::Secret, &it.name, Keys::All, it.optional)));
    }
    for source in items(&container.env).iter().filter_map(|variable| variable.value_from.as_ref()) {
        if let Some(it) = &source.config_map_key_ref {
            found.push(reference(Kind::ConfigMap, &it.name, Keys::One(&it.key), it.optional));
        }
        if let Some(it) = &source.secret_key_ref {
            found.push(reference(Kind::Secret, &it.name, Keys::One(&it.key), it.optional));
        }
    }
    found
}

/// Those from which the volume's files are written.
pub fn of_volume(volume: &VolumeSpec) -> Vec<Reference<'_>> {
    let mut found = Vec::new();
    if let Some(it) = &volume.config_map {
        found.push(reference(Kind::ConfigMap, &it.name, files(&it.items), it.optional));
    }
    if let Some(it) = &volume.secret {
        found.push(reference(
            Kind::Secret,
            it.secret_name.as_deref().unwrap_or_default(),
            files(&it.items),
            it.optional,
        ));
    }
    for source in volume.projected.iter().flat_map(|projected| items(&projected.sources)) {
        if let Some(it) = &source.config_map {
            found.push(reference(Kind::ConfigMap, &it.name, files(&it.items), it.optional));
        }
        if let Some(it) = &source.secret {
            found.push(reference(Kind::Secret, &it.name, files(&it.items), it.optional));
        }
    }
    found
}

/// The names in `imagePullSecrets`.
pub fn pull_secrets(pod: &Pod) -> impl Iterator<Item = &str> {
    items(&pod.spec().image_pull_secrets).iter().map(|secret| secret.name.as_str()).filter(|name| !name.is_empty())
}
