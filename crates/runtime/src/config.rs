//! Builds CRI configs from a pod's spec. Nothing here writes or calls anything: what it needs is handed in.

mod container;
mod dns;
mod env_file;
mod environment;
mod mounts;
mod names;
mod resources;
mod sandbox;
mod security;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::Path};

use keelet_model::{Failure, Pod, launch::SandboxContext, observation::RuntimeInfo};

pub(crate) use self::{
    container::{Prepared, container, log_name},
    environment::{EnvFiles, Environment},
    mounts::sub_path,
    names::hosts,
    resources::{container_resources, overhead, sandbox_resources},
    sandbox::sandbox,
};
use crate::keys;

/// The reason and the message of an event about the pod.
pub(crate) type Warning = (&'static str, String);

/// What a pod's configs depend on, beyond its spec and the settings.
pub(crate) struct Facts<'a> {
    pub(crate) context: &'a SandboxContext,
    pub(crate) support: Support,
    /// The text of the node's file.
    pub(crate) resolv_conf: String,
}

/// The fields that a runtime ignores in silence unless it says that it knows them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Support {
    recursive_read_only: bool,
    user_namespaces: bool,
    strict_groups: bool,
}

impl Support {
    pub(crate) fn of(info: &RuntimeInfo, handler: &str) -> Self {
        let handler = info.handlers.iter().find(|each| text(&each.name) == handler);
        let features = handler.and_then(|handler| handler.features.clone()).unwrap_or_default();
        Self {
            recursive_read_only: features.recursive_read_only_mounts == Some(true),
            user_namespaces: features.user_namespaces == Some(true),
            strict_groups: info.features.as_ref().is_some_and(|all| all.supplemental_groups_policy == Some(true)),
        }
    }

    pub(crate) fn check(self, pod: &Pod, handler: &str) -> Result<(), Failure> {
        if pod.spec().host_users == Some(false) && !self.user_namespaces {
            return Err(Failure::failed(format_args!(
                "can't set `spec.hostUsers: false`, RuntimeClass handler {handler:?} does not support user namespaces"
            )));
        }
        if security::wants_strict_groups(pod) && !self.strict_groups {
            return Err(Failure::failed("SupplementalGroupsPolicy=Strict is not supported in this node"));
        }
        Ok(())
    }
}

/// Reads an optional API string: absent and empty mean the same.
pub(crate) fn text(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or_default()
}

/// As Go turns bytes into JSON: each one that is not part of a character becomes U+FFFD.
pub(crate) fn lossy_text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text
}

pub(crate) fn path_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn with_pod_labels(pod: &Pod, mut labels: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let own =
        [(keys::POD_NAME, pod.name()), (keys::POD_NAMESPACE, pod.namespace()), (keys::POD_UID, pod.uid().as_str())];
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    labels
}
