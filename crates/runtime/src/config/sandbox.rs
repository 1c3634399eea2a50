//! The config of a pod's sandbox.

use keelet_model::{Failure, Pod, api, items};

use super::{Facts, Warning, dns, names, path_text, resources, security, text, with_pod_labels};
use crate::{RuntimeSettings, cri};

pub(crate) fn sandbox(
    settings: &RuntimeSettings,
    pod: &Pod,
    facts: &Facts,
    attempt: u32,
    cgroup_parent: &str,
) -> Result<(cri::PodSandboxConfig, Vec<Warning>), Failure> {
    let (dns_config, warnings) = dns::config(settings, pod, &facts.resolv_conf);
    let sysctls = pod.spec().security_context.iter().flat_map(|context| items(&context.sysctls));
    let config = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: pod.name().to_owned(),
            uid: pod.uid().to_string(),
            namespace: pod.namespace().to_owned(),
            attempt,
        }),
        hostname: if pod.host_network() { String::new() } else { names::kernel_hostname(settings, pod)? },
        log_directory: path_text(&settings.log_dir(pod)),
        dns_config: Some(dns_config),
        port_mappings: port_mappings(pod),
        labels: with_pod_labels(pod, pod.meta().labels.clone().unwrap_or_default()),
        annotations: pod.meta().annotations.clone().unwrap_or_default(),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent: cgroup_parent.to_owned(),
            security_context: Some(security::for_sandbox(pod, facts)),
            sysctls: sysctls.map(|sysctl| (dotted(&sysctl.name), sysctl.value.clone())).collect(),
            overhead: Some(resources::overhead(settings, pod)),
            resources: Some(resources::sandbox_resources(settings, pod)),
        }),
    };
    Ok((config, warnings))
}

/// The kubelet opens no `hostPort` of a sidecar, and a change of agent must not expose one.
fn port_mappings(pod: &Pod) -> Vec<cri::PortMapping> {
    let mut mappings = Vec::new();
    for mapping in pod.spec().containers.iter().flat_map(|container| items(&container.ports)).map(port_mapping) {
        if !mappings.contains(&mapping) {
            mappings.push(mapping);
        }
    }
    mappings
}

fn port_mapping(port: &api::ContainerPort) -> cri::PortMapping {
    cri::PortMapping {
        protocol: cri::Protocol::from_str_name(text(&port.protocol)).unwrap_or_default().into(),
        container_port: port.container_port,
        host_port: port.host_port.unwrap_or_default(),
        host_ip: text(&port.host_ip).to_owned(),
    }
}

/// Where a name's first separator is a slash, dots and slashes have swapped roles: see sysctl.d(5).
fn dotted(name: &str) -> String {
    let swap = |c| match c {
        '/' => '.',
        '.' => '/',
        other => other,
    };
    if name.matches(['.', '/']).next() == Some("/") { name.chars().map(swap).collect() } else { name.to_owned() }
}
