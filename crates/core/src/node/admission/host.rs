//! What a pod can ask for that this machine, or keelet, does not allow.

use keelet_model::{Pod, items, release::Releases, text::quote};

use crate::{CoreSettings, pod::lifecycle::Termination};

/// These are confined to the pod, and cannot take more than its share of anything.
const SAFE_SYSCTLS: [(&str, Releases); 14] = [
    ("kernel.shm_rmid_forced", Releases::ALL),
    ("net.ipv4.ip_local_port_range", Releases::ALL),
    ("net.ipv4.ip_local_reserved_ports", Releases::ALL),
    ("net.ipv4.ip_unprivileged_port_start", Releases::ALL),
    ("net.ipv4.ping_group_range", Releases::ALL),
    ("net.ipv4.tcp_fin_timeout", Releases::ALL),
    ("net.ipv4.tcp_keepalive_intvl", Releases::ALL),
    ("net.ipv4.tcp_keepalive_probes", Releases::ALL),
    ("net.ipv4.tcp_keepalive_time", Releases::ALL),
    ("net.ipv4.tcp_notsent_lowat", Releases::since(37)),
    ("net.ipv4.tcp_rmem", Releases::ALL),
    ("net.ipv4.tcp_slow_start_after_idle", Releases::since(37)),
    ("net.ipv4.tcp_syncookies", Releases::ALL),
    ("net.ipv4.tcp_wmem", Releases::ALL),
];

pub(super) fn refusal(pod: &Pod, settings: &CoreSettings) -> Option<Termination> {
    let unsupported = || {
        let unsupported = crate::pod_fields::unsupported(pod).into_iter().find(|unsupported| unsupported.refuse)?;
        Some(Termination::rejection("UnsupportedField", format!("{}: {}", unsupported.field, unsupported.why)))
    };
    other_os(pod)
        .or_else(|| forbidden_sysctl(pod, settings))
        .or_else(|| lacks_apparmor(pod, settings))
        .or_else(unsupported)
}

fn other_os(pod: &Pod) -> Option<Termination> {
    let label = pod.meta().labels.as_ref().and_then(|labels| labels.get("kubernetes.io/os"));
    if label.is_some_and(|os| os != "linux") {
        let message = "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label";
        return Some(Termination::rejection("PodOSSelectorNodeLabelDoesNotMatch", message));
    }
    let foreign = pod.spec().os.as_ref().is_some_and(|os| os.name != "linux");
    foreign.then(|| {
        Termination::rejection("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS")
    })
}

fn forbidden_sysctl(pod: &Pod, settings: &CoreSettings) -> Option<Termination> {
    items(&pod.spec().security_context.as_ref()?.sysctls).iter().find_map(|sysctl| {
        let name = dotted(&sysctl.name);
        let allows = |pattern: &String| {
            let pattern = dotted(pattern);
            pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
        };
        let is_safe = SAFE_SYSCTLS.iter().any(|(safe, releases)| *safe == name && releases.contains(settings.release));
        let why = if !is_safe && !settings.unsafe_sysctls.iter().any(allows) {
            "not allowlisted"
        } else if name.starts_with("net.") {
            pod.host_network().then_some("not allowed with host net enabled")?
        } else {
            (pod.spec().host_ipc == Some(true)).then_some("not allowed with host ipc enabled")?
        };
        Some(Termination::rejection("SysctlForbidden", format!("forbidden sysctl: {} {why}", quote(&sysctl.name))))
    })
}

/// A name can be written as a path, and then a dot is part of a component.
fn dotted(name: &str) -> String {
    let is_path = name.chars().find(|each| matches!(each, '.' | '/')) == Some('/');
    let swap = |each| match each {
        '/' if is_path => '.',
        '.' if is_path => '/',
        other => other,
    };
    name.chars().map(swap).collect()
}

fn lacks_apparmor(pod: &Pod, settings: &CoreSettings) -> Option<Termination> {
    let of_pod = pod.spec().security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
    let is_confined = |container: &keelet_model::ContainerSpec| {
        let own = container.security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
        match (own, pod.annotation(&format!("container.apparmor.security.beta.kubernetes.io/{}", container.name))) {
            (None, Some(annotation)) => annotation != "unconfined",
            (own, _) => own.or(of_pod).is_some_and(|profile| profile.type_ != "Unconfined"),
        }
    };
    let lacking = !settings.apparmor && pod.containers().any(|(_, container)| is_confined(container));
    lacking.then(|| Termination::rejection("AppArmor", "Cannot enforce AppArmor: AppArmor is not enabled on the host"))
}

#[cfg(test)]
mod tests {
    use keelet_model::release::Release;
    use serde_json::{Value, json};

    use super::*;

    fn reason(spec: Value) -> Option<String> {
        reason_in(Release::default(), spec)
    }

    fn reason_in(release: Release, mut spec: Value) -> Option<String> {
        spec["containers"] = json!([{"name": "c"}]);
        let object = json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": spec});
        let pod = Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap();
        let settings =
            CoreSettings { release, unsafe_sysctls: vec!["net/core/somax*".into()], ..CoreSettings::default() };
        refusal(&pod, &settings).map(|termination| termination.reason.to_string())
    }

    #[test]
    fn sysctls_must_be_allowed_and_in_a_namespace_of_the_pods_own() {
        let with = |name: &str, host_network: bool| {
            reason(json!({"hostNetwork": host_network, "securityContext": {"sysctls": [{"name": name, "value": "1"}]}}))
        };
        assert_eq!((with("net.core.somaxconn", false), with("kernel/shm_rmid_forced", true)), (None, None));
        assert_eq!(with("kernel.msgmax", false).unwrap(), "SysctlForbidden");
        assert_eq!(with("net.core.somaxconn", true).unwrap(), "SysctlForbidden");
    }

    #[test]
    fn a_sysctl_is_safe_from_the_release_that_says_so() {
        let spec = json!({"securityContext": {"sysctls": [{"name": "net.ipv4.tcp_notsent_lowat", "value": "1"}]}});
        assert_eq!(reason_in(Release::new(36), spec.clone()).unwrap(), "SysctlForbidden");
        assert_eq!(reason_in(Release::new(37), spec), None);
    }

    #[test]
    fn what_the_machine_cannot_enforce_is_refused() {
        let profile = |kind: &str| reason(json!({"securityContext": {"appArmorProfile": {"type": kind}}}));
        assert_eq!((profile("RuntimeDefault").as_deref(), profile("Unconfined")), (Some("AppArmor"), None));
        assert_eq!(reason(json!({"os": {"name": "windows"}})).unwrap(), "PodOSNotSupported");
    }
}
