//! The config of one run of a container.

use std::collections::BTreeMap;

use keelet_model::{ContainerSpec, Failure, Pod, hash::container_hash, items, launch::ContainerLaunch};

use super::{Environment, Facts, container_resources, mounts, security, text, with_pod_labels};
use crate::{RuntimeSettings, cri, keys, userns};

/// What took I/O to get ready.
#[derive(Default)]
pub(crate) struct Prepared {
    pub(crate) environment: Environment,
    /// For each of `volumeMounts` that has a subPath: where it is bound, or for an image volume the subPath itself.
    pub(crate) sub_paths: Vec<Option<String>>,
    /// `/etc/hosts` and the termination message.
    pub(crate) own_mounts: Vec<cri::Mount>,
}

pub(crate) fn container(
    settings: &RuntimeSettings,
    pod: &Pod,
    container: &ContainerSpec,
    launch: &ContainerLaunch,
    facts: &Facts,
    prepared: Prepared,
) -> Result<cri::ContainerConfig, Failure> {
    if container.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.stop_signal.is_some()) {
        return Err(Failure::failed("the alpha field lifecycle.stopSignal is not supported"));
    }
    let Prepared { environment, sub_paths, own_mounts } = prepared;
    let mut mounts: Vec<_> = mounts::granted(launch).collect();
    for (mount, sub_path) in items(&container.volume_mounts).iter().zip(sub_paths) {
        mounts.push(mounts::volume(settings, pod, launch, facts, mount, sub_path)?);
    }
    mounts.extend(own_mounts);
    if let Some(range) = facts.context.id_range {
        for mount in &mut mounts {
            mount.uid_mappings = userns::mappings(range);
            mount.gid_mappings = userns::mappings(range);
        }
    }
    let expanded = |words| items(words).iter().map(|word: &String| environment.expand(word)).collect();
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: container.name.clone(), attempt: launch.attempt }),
        image: Some(cri::ImageSpec {
            image: launch.image.id.clone(),
            user_specified_image: text(&container.image).to_owned(),
            ..Default::default()
        }),
        command: expanded(&container.command),
        args: expanded(&container.args),
        working_dir: text(&container.working_dir).to_owned(),
        envs: environment.into_pairs(),
        mounts,
        devices: mounts::devices(container, launch)?,
        labels: with_pod_labels(pod, [(keys::CONTAINER_NAME.to_owned(), container.name.clone())].into()),
        annotations: annotations(pod, container, launch),
        log_path: log_name(&container.name, launch.attempt),
        stdin: container.stdin == Some(true),
        stdin_once: container.stdin_once == Some(true),
        tty: container.tty == Some(true),
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(container_resources(settings, pod, container, &launch.grants.placement)),
            security_context: Some(security::for_container(settings, pod, container, launch, facts)?),
        }),
        cdi_devices: launch.grants.cdi_devices.iter().map(cri::Text::of).collect(),
    })
}

/// Relative to the pod's log directory.
pub(crate) fn log_name(container: &str, attempt: u32) -> String {
    format!("{container}/{attempt}.log")
}

fn annotations(pod: &Pod, container: &ContainerSpec, launch: &ContainerLaunch) -> BTreeMap<String, String> {
    let json = |encoded: serde_json::Result<Vec<u8>>| String::from_utf8(encoded.ok()?).ok();
    let pre_stop = container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.as_ref());
    let ports = container.ports.as_ref().filter(|ports| !ports.is_empty());
    let own = [
        (keys::HASH, Some(format!("{:x}", container_hash(container)))),
        (keys::RESTART_COUNT, Some(launch.attempt.to_string())),
        (keys::CRASH_STREAK, (launch.crash_streak > 0).then(|| launch.crash_streak.to_string())),
        (keys::CONFIG_DIGEST, launch.config.map(|digest| digest.to_string())),
        (keys::MESSAGE_PATH, Some(text(&container.termination_message_path).to_owned())),
        (keys::MESSAGE_POLICY, Some(text(&container.termination_message_policy).to_owned())),
        (keys::DELETION_GRACE, pod.meta().deletion_grace_period_seconds.map(|seconds| seconds.to_string())),
        (keys::TERMINATION_GRACE, pod.spec().termination_grace_period_seconds.map(|seconds| seconds.to_string())),
        (keys::PRE_STOP, pre_stop.and_then(|handler| json(serde_json::to_vec(handler)))),
        (keys::PORTS, ports.and_then(|ports| json(serde_json::to_vec(ports)))),
    ];
    let mut annotations = launch.grants.annotations.clone();
    annotations.extend(own.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    annotations
}
