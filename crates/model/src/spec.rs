//! A pod's spec, which the versions of the pod share until it changes.

use std::sync::Arc;

use crate::{Compact, ContainerSpec, PodSpec, api, items};

/// Cheap to clone.
#[derive(Clone)]
pub struct SharedSpec(Arc<Parts>);

#[derive(Clone)]
struct Parts {
    spec: PodSpec,
    /// `ephemeralContainers` in the shape of ordinary ones.
    ephemeral: Box<[ContainerSpec]>,
}

impl From<api::PodSpec> for SharedSpec {
    fn from(mut spec: api::PodSpec) -> Self {
        shrink(&mut spec);
        let ephemeral = items(&spec.ephemeral_containers).iter().map(as_container).map(Compact::pack).collect();
        Self(Arc::new(Parts { spec: PodSpec::pack(spec), ephemeral }))
    }
}

impl PartialEq for SharedSpec {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.get() == other.get()
    }
}

impl SharedSpec {
    /// Uses `other`'s copy of each projection that the two have in common. Nearly all pods have the same for their token.
    #[must_use]
    pub fn sharing_with(mut self, other: &Self) -> Self {
        let volumes = Arc::make_mut(&mut self.0).spec.volumes.iter_mut().flatten();
        for own in volumes.filter_map(|volume| volume.projected.as_mut()) {
            let mut theirs = items(&other.get().volumes).iter().filter_map(|volume| volume.projected.as_ref());
            if let Some(same) = theirs.find(|each| *each == own) {
                *own = same.clone();
            }
        }
        self
    }

    pub(crate) fn get(&self) -> &PodSpec {
        &self.0.spec
    }

    pub(crate) fn ephemeral_containers(&self) -> &[ContainerSpec] {
        &self.0.ephemeral
    }
}

/// A deserialized list has room for at least four elements, and these elements are large.
fn shrink(spec: &mut api::PodSpec) {
    fn shrink_list<T>(list: &mut Option<Vec<T>>) {
        if let Some(list) = list {
            list.shrink_to_fit();
        }
    }
    shrink_list(&mut spec.tolerations);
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
        let probed = json!({"name": "c", "livenessProbe": {"tcpSocket": {"port": 1}}});
        let volumes = json!([{"name": "e", "emptyDir": {}}, {"name": name, "projected": token}]);
        read(json!({"containers": [probed], "affinity": {}, "volumes": volumes}))
    }

    #[test]
    fn it_gives_back_what_it_was_made_from() {
        let without = [json!({"containers": []}), json!({"containers": [], "volumes": []})].map(read);
        for given in without.into_iter().chain([with_token("a", 600)]) {
            assert_eq!(SharedSpec::from(given.clone()).get().unpack(), given);
        }
    }

    #[test]
    fn only_equal_projections_are_shared() {
        let first = SharedSpec::from(with_token("a", 600));
        let address = |spec: &SharedSpec| items(&spec.get().volumes)[1].projected.as_ref().map(Arc::as_ptr);
        for (seconds, is_shared) in [(600, true), (601, false)] {
            let second = SharedSpec::from(with_token("b", seconds)).sharing_with(&first);
            assert_eq!(address(&second) == address(&first), is_shared);
            assert_eq!(second.get().unpack(), with_token("b", seconds));
        }
    }
}
