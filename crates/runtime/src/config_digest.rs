//! Digests of what containers take from ConfigMaps and Secrets, by which the core sees a change without seeing a value.
//!
//! Containers carry their digest, so a change to how it is computed would restart each one that follows its objects.

use std::{collections::BTreeMap, path::Path};

use keelet_model::{
    ContainerSpec, Failure, Pod, VolumeSpec, api, items,
    launch::EnvSources,
    objects::Objects,
    references::{self, Keys, Kind, Reference},
    reload::ConfigDigest,
};
use ring::digest::{Context, SHA256};

use crate::objects::read_references;

/// By container name. One that lacks an object or a key that it requires is left out: it could not start again.
pub async fn digest_config(
    objects: &dyn Objects,
    pod: &Pod,
    containers: &[String],
) -> Result<BTreeMap<String, ConfigDigest>, Failure> {
    let mut digests = BTreeMap::new();
    for (_, container) in pod.containers().filter(|(_, container)| containers.contains(&container.name)) {
        let mut all = references::of_variables(container);
        all.extend(mounts(pod, container).flat_map(|(_, volume)| references::of_volume(volume)));
        let sources = read_references(objects, pod, &all).await?;
        digests.extend(digest(pod, container, &sources).map(|digest| (container.name.clone(), digest)));
    }
    Ok(digests)
}

fn mounts<'a>(
    pod: &'a Pod,
    container: &'a ContainerSpec,
) -> impl Iterator<Item = (&'a api::VolumeMount, &'a VolumeSpec)> {
    let with_volume =
        |mount: &'a api::VolumeMount| Some((mount, pod.volumes().iter().find(|it| it.name == mount.name)?));
    items(&container.volume_mounts).iter().filter_map(with_volume)
}

fn digest(pod: &Pod, container: &ContainerSpec, sources: &EnvSources) -> Option<ConfigDigest> {
    // With the UID in it, a digest does not show that two pods have the same Secret.
    let [mut fixed, mut files] = [(); 2].map(|()| Hasher::new(pod.uid().as_str()));
    for reference in references::of_variables(container) {
        fixed.add(selected(reference, sources)?);
    }
    for (mount, volume) in mounts(pod, container) {
        let sub_path = Path::new(mount.sub_path.as_deref().unwrap_or_default().trim_start_matches("./"));
        let is_whole = [&mount.sub_path, &mount.sub_path_expr].iter().all(|it| it.as_deref().is_none_or(str::is_empty));
        for reference in references::of_volume(volume) {
            let mut entries = selected(reference, sources)?;
            entries.retain(|(path, _)| sub_path == "." || Path::new(path).starts_with(sub_path));
            if is_whole { files.add(entries) } else { fixed.add(entries) }
        }
    }
    Some(ConfigDigest { fixed: fixed.finish(), files: files.finish() })
}

/// Each value under the name that the container sees. `None` if something that is required is absent.
fn selected<'a>(reference: Reference<'a>, sources: &'a EnvSources) -> Option<Vec<(&'a str, &'a [u8])>> {
    let Some(data) = data(reference, sources) else { return reference.optional.then(Vec::new) };
    let wanted = match reference.keys {
        Keys::All => return Some(data.into_iter().collect()),
        Keys::One(key) => vec![(key, key)],
        Keys::Items(files) => files.iter().map(|file| (file.key.as_str(), file.path.as_str())).collect(),
    };
    let found: Vec<_> = wanted.iter().filter_map(|(key, name)| Some((*name, *data.get(key)?))).collect();
    (reference.optional || found.len() == wanted.len()).then_some(found)
}

fn data<'a>(reference: Reference<'_>, sources: &'a EnvSources) -> Option<BTreeMap<&'a str, &'a [u8]>> {
    let (text, binary) = match reference.kind {
        Kind::ConfigMap => sources.config_maps.get(reference.name).map(|map| (&map.data, &map.binary_data))?,
        Kind::Secret => (&None, &sources.secrets.get(reference.name)?.0.data),
    };
    let text = text.iter().flatten().map(|(key, value)| (key.as_str(), value.as_bytes()));
    Some(text.chain(binary.iter().flatten().map(|(key, value)| (key.as_str(), value.0.as_slice()))).collect())
}

struct Hasher(Context);

impl Hasher {
    fn new(salt: &str) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(salt.as_bytes());
        Self(context)
    }

    fn add(&mut self, entries: Vec<(&str, &[u8])>) {
        self.0.update(&(entries.len() as u64).to_be_bytes());
        for part in entries.into_iter().flat_map(|(name, value)| [name.as_bytes(), value]) {
            self.0.update(&(part.len() as u64).to_be_bytes());
            self.0.update(part);
        }
    }

    fn finish(self) -> u64 {
        self.0.finish().as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn digest_with(data: Value) -> Option<ConfigDigest> {
        let spec = json!({
            "containers": [{
                "name": "main",
                "env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "variable"}}}],
                "volumeMounts": [
                    {"name": "all", "mountPath": "/one", "subPath": "pinned"},
                    {"name": "some", "mountPath": "/some"},
                ],
            }],
            "volumes": [
                {"name": "all", "configMap": {"name": "c"}},
                {"name": "some", "configMap": {"name": "c", "optional": true, "items": [{"key": "file", "path": "f"}]}},
            ],
        });
        let object = json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": spec});
        let pod = Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap();
        let map = serde_json::from_slice(json!({"data": data}).to_string().as_bytes()).unwrap();
        let sources = EnvSources { config_maps: [("c".into(), map)].into(), ..EnvSources::default() };
        digest(&pod, &pod.spec().containers[0], &sources)
    }

    #[test]
    fn only_what_the_container_takes_counts() {
        let before = digest_with(json!({"variable": "1"})).unwrap();
        let changes = |key: &str| {
            let mut data = json!({"variable": "1"});
            data[key] = "2".into();
            let after = digest_with(data).unwrap();
            (after.fixed != before.fixed, after.files != before.files)
        };
        let expected = [(true, false), (true, false), (false, true), (false, false)];
        assert_eq!(["variable", "pinned", "file", "unused"].map(changes), expected);
        assert_eq!(digest_with(json!({"pinned": "1"})), None);
    }

    #[test]
    fn the_digest_that_running_containers_carry_stays_the_same() {
        let digest = digest_with(json!({"variable": "1", "pinned": "2", "file": "3"})).unwrap();
        assert_eq!(digest.to_string(), "d0eca44680d9161c766f31f35becfd5e");
        assert_eq!(digest.to_string().parse(), Ok(digest));
    }
}
