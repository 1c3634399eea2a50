//! Reads the API objects that a pod's spec names. Each read is an operation of its own, whose result the core hands to
//! the operation that needs it, so no call to the runtime waits for the API server.

use std::collections::BTreeSet;

use futures::future::{join, join_all, join3};
use keelet_model::{Failure, Pod, WaitingReason, api, items, launch::EnvSources, objects::Objects};

use crate::config::text;

/// The handler of the pod's RuntimeClass.
pub async fn read_runtime_handler(objects: &dyn Objects, pod: &Pod) -> Result<String, Failure> {
    let class = text(&pod.spec().runtime_class_name);
    let handler = objects.runtime_handler(pod, class).await?;
    handler.ok_or_else(|| Failure::failed(format_args!("RuntimeClass {class:?} not found")))
}

/// The Services, ConfigMaps and Secrets that the container's variables come from, all read at once.
pub async fn read_env_sources(objects: &dyn Objects, pod: &Pod, container: &str) -> Result<EnvSources, Failure> {
    let references = References::of(pod.container(container).map(|(_, container)| container));
    references
        .read(objects, pod)
        .await
        .map_err(|failure| failure.with_reason(WaitingReason::CreateContainerConfigError))
}

/// Subscribes the pod to all that a restart of its containers would read, so that it is at hand if the API server is
/// away by then. What does not exist is no failure here.
pub async fn watch_objects(objects: &dyn Objects, pod: &Pod) -> Result<(), Failure> {
    let References { config_maps, mut secrets, .. } = References::of(pod.containers().map(|(_, container)| container));
    secrets.extend(pull_secret_names(pod));
    let (config_maps, secrets) = join(
        join_all(config_maps.into_iter().map(|name| objects.config_map(pod, name))),
        join_all(secrets.into_iter().map(|name| objects.secret(pod, name))),
    )
    .await;
    let mut failures =
        config_maps.into_iter().filter_map(Result::err).chain(secrets.into_iter().filter_map(Result::err));
    failures.next().map_or(Ok(()), Err)
}

pub(crate) fn pull_secret_names(pod: &Pod) -> impl Iterator<Item = &str> {
    items(&pod.spec().image_pull_secrets).iter().map(|secret| secret.name.as_str()).filter(|name| !name.is_empty())
}

/// The names that `env` and `envFrom` refer to.
#[derive(Default)]
struct References<'a> {
    config_maps: BTreeSet<&'a str>,
    secrets: BTreeSet<&'a str>,
    /// Those that some reference does not call optional.
    required_config_maps: BTreeSet<&'a str>,
    required_secrets: BTreeSet<&'a str>,
}

impl<'a> References<'a> {
    fn of(containers: impl IntoIterator<Item = &'a api::Container>) -> Self {
        let mut references = Self::default();
        for container in containers {
            for source in items(&container.env_from) {
                match (&source.config_map_ref, &source.secret_ref) {
                    (Some(map), _) => references.add_config_map(&map.name, map.optional),
                    (None, Some(secret)) => references.add_secret(&secret.name, secret.optional),
                    (None, None) => {}
                }
            }
            for source in items(&container.env).iter().filter_map(|variable| variable.value_from.as_ref()) {
                match (&source.config_map_key_ref, &source.secret_key_ref) {
                    (Some(map), _) => references.add_config_map(&map.name, map.optional),
                    (None, Some(secret)) => references.add_secret(&secret.name, secret.optional),
                    (None, None) => {}
                }
            }
        }
        references
    }

    fn add_config_map(&mut self, name: &'a str, optional: Option<bool>) {
        self.config_maps.insert(name);
        if optional != Some(true) {
            self.required_config_maps.insert(name);
        }
    }

    fn add_secret(&mut self, name: &'a str, optional: Option<bool>) {
        self.secrets.insert(name);
        if optional != Some(true) {
            self.required_secrets.insert(name);
        }
    }

    async fn read(&self, objects: &dyn Objects, pod: &Pod) -> Result<EnvSources, Failure> {
        let config_maps: Vec<_> = self.config_maps.iter().map(|name| objects.config_map(pod, name)).collect();
        let secrets: Vec<_> = self.secrets.iter().map(|name| objects.secret(pod, name)).collect();
        let (services, config_maps, secrets) =
            join3(objects.services(pod), join_all(config_maps), join_all(secrets)).await;
        let mut sources = EnvSources { services: services?, ..EnvSources::default() };
        for (name, found) in self.config_maps.iter().zip(config_maps) {
            if let Some(map) = found? {
                sources.config_maps.insert((*name).to_owned(), map);
            } else if self.required_config_maps.contains(name) {
                return Err(Failure::failed(format_args!("configmap {name:?} not found")));
            }
        }
        for (name, found) in self.secrets.iter().zip(secrets) {
            if let Some(secret) = found? {
                sources.secrets.insert((*name).to_owned(), secret);
            } else if self.required_secrets.contains(name) {
                return Err(Failure::failed(format_args!("secret {name:?} not found")));
            }
        }
        Ok(sources)
    }
}
