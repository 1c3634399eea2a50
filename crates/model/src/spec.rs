//! A pod's spec, laid out to take little memory. The versions of a pod share it until it changes.

use std::sync::Arc;

use crate::{VolumeSpec, api, items};

/// Cheap to clone. It has no `Debug`: an environment can hold secrets.
#[derive(Clone)]
pub struct Spec(Arc<Parts>);

#[derive(Clone, PartialEq)]
struct Parts {
    /// Its list of volumes has been emptied.
    fields: api::PodSpec,
    volumes: Box<[VolumeSpec]>,
    /// `ephemeralContainers` in the shape of ordinary ones.
    ephemeral: Box<[api::Container]>,
}

impl From<api::PodSpec> for Spec {
    fn from(mut fields: api::PodSpec) -> Self {
        shrink(&mut fields);
        let given = fields.volumes.as_mut().map(std::mem::take).unwrap_or_default();
        // Collecting would reuse the list's own block, which is ten times too large.
        let mut volumes = Vec::with_capacity(given.len());
        volumes.extend(given.into_iter().map(VolumeSpec::from));
        let ephemeral = items(&fields.ephemeral_containers).iter().map(as_container).collect();
        Self(Arc::new(Parts { fields, volumes: volumes.into(), ephemeral }))
    }
}

impl PartialEq for Spec {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Spec {
    /// Uses `other`'s copy of each projection that the two have in common. Nearly all pods have the same for their token.
    #[must_use]
    pub fn sharing_with(mut self, other: &Self) -> Self {
        for own in Arc::make_mut(&mut self.0).volumes.iter_mut().filter_map(|volume| volume.projected.as_mut()) {
            let mut theirs = other.volumes().iter().filter_map(|volume| volume.projected.as_ref());
            if let Some(same) = theirs.find(|each| *each == own) {
                *own = same.clone();
            }
        }
        self
    }

    pub(crate) fn fields(&self) -> &api::PodSpec {
        &self.0.fields
    }

    pub(crate) fn volumes(&self) -> &[VolumeSpec] {
        &self.0.volumes
    }

    pub(crate) fn ephemeral_containers(&self) -> &[api::Container] {
        &self.0.ephemeral
    }

    pub(crate) fn to_object(&self) -> api::PodSpec {
        let mut spec = self.0.fields.clone();
        if let Some(volumes) = &mut spec.volumes {
            volumes.extend(self.volumes().iter().map(api::Volume::from));
        }
        spec
    }
}

/// A deserialized list has room for at least four elements, and these elements are kilobytes each.
fn shrink(spec: &mut api::PodSpec) {
    fn shrink_list<T>(list: &mut Option<Vec<T>>) {
        if let Some(list) = list {
            list.shrink_to_fit();
        }
    }
    spec.containers.shrink_to_fit();
    shrink_list(&mut spec.init_containers);
    shrink_list(&mut spec.volumes);
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        shrink_list(&mut container.env);
        shrink_list(&mut container.volume_mounts);
    }
    for projected in spec.volumes.iter_mut().flatten().filter_map(|volume| volume.projected.as_mut()) {
        shrink_list(&mut projected.sources);
        for downward in projected.sources.iter_mut().flatten().filter_map(|source| source.downward_api.as_mut()) {
            shrink_list(&mut downward.items);
        }
    }
}

fn as_container(ephemeral: &api::EphemeralContainer) -> api::Container {
    macro_rules! copy {
        ($($field:ident)*) => { api::Container { $($field: ephemeral.$field.clone()),* } };
    }
    copy!(
        args command env env_from image image_pull_policy lifecycle liveness_probe name ports readiness_probe
        resize_policy resources restart_policy restart_policy_rules security_context startup_probe stdin stdin_once
        termination_message_path termination_message_policy tty volume_devices volume_mounts working_dir
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(spec: Value) -> api::PodSpec {
        serde_json::from_value(spec).unwrap()
    }

    fn with_token(name: &str, seconds: u32) -> api::PodSpec {
        let token = json!({"sources": [{"serviceAccountToken": {"path": "token", "expirationSeconds": seconds}}]});
        read(json!({"containers": [], "volumes": [{"name": "e", "emptyDir": {}}, {"name": name, "projected": token}]}))
    }

    #[test]
    fn it_gives_back_what_it_was_made_from() {
        let without = [json!({"containers": []}), json!({"containers": [], "volumes": []})].map(read);
        for given in without.into_iter().chain([with_token("a", 600)]) {
            assert_eq!(Spec::from(given.clone()).to_object(), given);
        }
    }

    #[test]
    fn only_equal_projections_are_shared() {
        let first = Spec::from(with_token("a", 600));
        let address = |spec: &Spec| spec.volumes()[1].projected.as_ref().map(Arc::as_ptr);
        for (seconds, is_shared) in [(600, true), (601, false)] {
            let second = Spec::from(with_token("b", seconds)).sharing_with(&first);
            assert_eq!(address(&second) == address(&first), is_shared);
            assert_eq!(second.to_object(), with_token("b", seconds));
        }
    }
}
