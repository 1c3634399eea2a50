//! Reads the API objects that a pod's spec names. Each read is an operation of its own, whose result the core hands to
//! the operation that needs it, so no call to the runtime waits for the API server.

use std::collections::BTreeSet;

use futures::future::{join, join_all};
use keelet_model::{
    Failure, Pod, WaitingReason,
    launch::EnvSources,
    objects::Objects,
    references::{self, Keys, Kind, Reference},
};

use crate::config::text;

/// The handler of the pod's RuntimeClass.
pub async fn read_runtime_handler(objects: &dyn Objects, pod: &Pod) -> Result<String, Failure> {
    let class = text(&pod.spec().runtime_class_name);
    let handler = objects.runtime_handler(pod, class).await?;
    handler.ok_or_else(|| Failure::failed(format_args!("RuntimeClass {class:?} not found")))
}

/// The Services, ConfigMaps and Secrets that the container's variables come from, all read at once.
pub async fn read_env_sources(objects: &dyn Objects, pod: &Pod, container: &str) -> Result<EnvSources, Failure> {
    let references = pod.container(container).map(|(_, it)| references::of_variables(it)).unwrap_or_default();
    let (services, sources) = join(objects.services(pod), read_references(objects, pod, &references)).await;
    let complete = || {
        let sources = EnvSources { services: services?, ..sources? };
        for Reference { kind, name, .. } in references.iter().filter(|reference| !reference.optional) {
            match kind {
                Kind::ConfigMap if !sources.config_maps.contains_key(*name) => {
                    return Err(Failure::failed(format_args!("configmap {name:?} not found")));
                }
                Kind::Secret if !sources.secrets.contains_key(*name) => {
                    return Err(Failure::failed(format_args!("secret {name:?} not found")));
                }
                _ => {}
            }
        }
        Ok(sources)
    };
    complete().map_err(|failure| failure.with_reason(WaitingReason::CreateContainerConfigError))
}

/// Subscribes the pod to all that a restart of its containers would read, so that it is at hand if the API server is
/// away by then. What does not exist is no failure here.
pub async fn watch_objects(objects: &dyn Objects, pod: &Pod) -> Result<(), Failure> {
    let mut all: Vec<_> = pod.containers().flat_map(|(_, container)| references::of_variables(container)).collect();
    let login = |name| Reference { kind: Kind::Secret, name, keys: Keys::All, optional: true };
    all.extend(references::pull_secrets(pod).map(login));
    read_references(objects, pod, &all).await.map(drop)
}

/// Reads each object once, and all to the end, since a read also subscribes the pod. An absent one is left out.
pub(crate) async fn read_references(
    objects: &dyn Objects,
    pod: &Pod,
    references: &[Reference<'_>],
) -> Result<EnvSources, Failure> {
    let names = |kind| references.iter().filter(|it| it.kind == kind).map(|it| it.name).collect::<BTreeSet<_>>();
    let (map_names, secret_names) = (names(Kind::ConfigMap), names(Kind::Secret));
    let config_maps: Vec<_> = map_names.iter().map(|name| objects.config_map(pod, name)).collect();
    let secrets: Vec<_> = secret_names.iter().map(|name| objects.secret(pod, name)).collect();
    let (config_maps, secrets) = join(join_all(config_maps), join_all(secrets)).await;
    let mut sources = EnvSources::default();
    for (name, found) in map_names.into_iter().zip(config_maps) {
        sources.config_maps.extend(found?.map(|map| (name.to_owned(), map)));
    }
    for (name, found) in secret_names.into_iter().zip(secrets) {
        sources.secrets.extend(found?.map(|secret| (name.to_owned(), secret)));
    }
    Ok(sources)
}
