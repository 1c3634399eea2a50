//! What is done again when an object, a token or a driver that a pod depends on has changed.

use keelet_model::{
    Pod, VolumeSpec, items,
    objects::Dependency,
    references::{self, Kind},
};

use super::{PodRecord, step::Step};

impl PodRecord {
    /// Refreshes the volumes that are made from it, and retries at once the steps that may have failed for want of it.
    pub(crate) fn on_dependency_changed(&mut self, dependency: &Dependency) {
        let pod = self.pod.clone();
        let is_affected = |volume: &VolumeSpec| depends_on(&pod, volume, dependency);
        self.refresh_volumes(is_affected);
        if matches!(dependency, Dependency::ConfigMap(_) | Dependency::Secret(_)) {
            self.config.invalidate();
        }
        if !matches!(dependency, Dependency::Driver | Dependency::TrustBundle | Dependency::PodCertificate) {
            self.offline.invalidate();
        }
        self.tasks.reset_backoff(|step, _| match step {
            Step::SetUpVolume(name) => pod.volumes().iter().any(|volume| volume.name == *name && is_affected(volume)),
            // A registry is asked again early only if the login may be another.
            Step::PullImage(_) => matches!(dependency, Dependency::Secret(_) | Dependency::Token),
            step => step.reads_objects(),
        });
    }
}

/// Whether the volume's files are written from API objects or tokens.
pub(super) fn is_made_from_objects(volume: &VolumeSpec) -> bool {
    volume.config_map.is_some() || volume.secret.is_some() || volume.projected.is_some()
}

/// Whether a CSI driver may serve it: every kind but those that keelet always sets up by itself.
fn may_have_driver(volume: &VolumeSpec) -> bool {
    !(is_made_from_objects(volume)
        || volume.downward_api.is_some()
        || volume.empty_dir.is_some()
        || volume.host_path.is_some()
        || volume.nfs.is_some())
}

fn depends_on(pod: &Pod, volume: &VolumeSpec, dependency: &Dependency) -> bool {
    let mut projections = volume.projected.iter().flat_map(|projected| items(&projected.sources));
    let names = |kind, name: &str| references::of_volume(volume).iter().any(|it| (it.kind, it.name) == (kind, name));
    match dependency {
        Dependency::ConfigMap(name) => names(Kind::ConfigMap, name),
        Dependency::Secret(name) => names(Kind::Secret, name),
        Dependency::VolumeClaim(name) => pod.claim_of(volume).as_ref() == Some(name),
        // A CSI driver can ask for the pod's tokens too.
        Dependency::Token => projections.any(|each| each.service_account_token.is_some()) || may_have_driver(volume),
        Dependency::TrustBundle => projections.any(|each| each.cluster_trust_bundle.is_some()),
        Dependency::PodCertificate => projections.any(|each| each.pod_certificate.is_some()),
        Dependency::Driver => may_have_driver(volume),
        Dependency::RuntimeClass => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_concerns_only_the_volumes_that_are_made_from_it() {
        let projected = json!({"sources": [{"configMap": {"name": "b"}}, {"secret": {"name": "a"}}]});
        let volumes = json!([
            {"name": "map-a", "configMap": {"name": "a"}},
            {"name": "map-b", "configMap": {"name": "b"}},
            {"name": "secret-a", "secret": {"secretName": "a"}},
            {"name": "both", "projected": projected},
            {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
            {"name": "claim", "persistentVolumeClaim": {"claimName": "a"}},
            {"name": "own", "ephemeral": {}},
            {"name": "scratch", "emptyDir": {}},
        ]);
        let object = json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": {"volumes": volumes}});
        let pod = Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap();
        for (dependency, expected) in [
            (Dependency::ConfigMap("a".into()), "map-a"),
            (Dependency::ConfigMap("b".into()), "map-b both"),
            (Dependency::Secret("a".into()), "secret-a both"),
            (Dependency::VolumeClaim("a".into()), "claim"),
            (Dependency::VolumeClaim("p-own".into()), "own"),
            (Dependency::Token, "token claim own"),
            (Dependency::Driver, "claim own"),
            (Dependency::RuntimeClass, ""),
        ] {
            let affected = pod.volumes().iter().filter(|volume| depends_on(&pod, volume, &dependency));
            assert_eq!(affected.map(|volume| &*volume.name).collect::<Vec<_>>().join(" "), expected, "{dependency:?}");
        }
    }
}
