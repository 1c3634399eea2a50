//! Specs for pods that are on the node but in no source: enough to name them and stop them properly.

use std::collections::BTreeMap;

use keelet_model::{
    Compact, Pod, PodName, PodUid, Source, annotation, api,
    meta::ObjectMeta,
    observation::{ContainerInstance, Observation},
};

pub(crate) fn placeholder(uid: &PodUid) -> Option<Pod> {
    let name = PodName { namespace: "unknown".into(), name: uid.to_string() };
    build(uid, &name, Source::Api, api::PodSpec::default())
}

pub(super) fn from_observation(uid: &PodUid, observation: &Observation) -> Option<Pod> {
    let (name, source) = observation.owner.as_ref()?;
    let latest: BTreeMap<_, _> = observation.instances.iter().map(|instance| (&instance.name, instance)).collect();
    let grace = latest.values().filter_map(|instance| instance.stop_spec.grace).max();
    let spec = api::PodSpec {
        containers: latest.values().copied().map(container).collect(),
        host_network: observation.latest_sandbox().map(|sandbox| sandbox.host_network),
        termination_grace_period_seconds: grace.and_then(|grace| grace.as_secs().try_into().ok()),
        ..Default::default()
    };
    build(uid, name, *source, spec)
}

pub(crate) fn from_mirror(uid: &PodUid, mirror: &Pod, source: Source) -> Option<Pod> {
    build(uid, mirror.full_name(), source, mirror.spec().unpack())
}

fn container(instance: &ContainerInstance) -> api::Container {
    let pre_stop = instance.stop_spec.pre_stop.as_deref().cloned();
    api::Container {
        name: instance.name.clone(),
        image: Some(instance.image.clone()),
        ports: Some(instance.stop_spec.ports.clone()),
        lifecycle: pre_stop.is_some().then(|| api::Lifecycle { pre_stop, ..Default::default() }),
        ..Default::default()
    }
}

/// `None` if the runtime's names are not fit for a pod.
fn build(uid: &PodUid, name: &PodName, source: Source, spec: api::PodSpec) -> Option<Pod> {
    let metadata = ObjectMeta {
        uid: Some(uid.to_string()),
        namespace: Some(name.namespace.clone()),
        name: Some(name.name.clone()),
        annotations: Some([(annotation::SOURCE.into(), source.as_str().into())].into()),
        ..Default::default()
    };
    Pod::new(api::Pod { metadata, spec: Some(spec), status: None }).ok()
}
