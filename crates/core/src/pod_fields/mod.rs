//! Says which fields of a pod keelet does not support.
//!
//! `fields.txt` classifies every field that a `PodSpec` can hold. Tests hold it to the API's schema, to the checks
//! here, and to `docs/compatibility.md`.

mod table;
#[cfg(test)]
mod tests;

use keelet_model::{Pod, Role, api, items};

use crate::pod_fields::table::Class;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// Such as `spec.containers{main}.lifecycle.stopSignal`.
    pub field: String,
    /// The pod must not run without it. Otherwise a warning is enough.
    pub refuse: bool,
    pub why: &'static str,
}

/// Volume kinds are left out: setting such a volume up fails, and names its kind.
pub fn unsupported(pod: &Pod) -> Vec<Unsupported> {
    let mut found = Vec::new();
    let relabelling =
        pod.spec().security_context.as_ref().and_then(|context| context.se_linux_change_policy.as_deref());
    if relabelling == Some("MountOption") {
        found.push(classify("PodSecurityContext", "spec.securityContext.seLinuxChangePolicy".into()));
    }
    for (role, container) in pod.containers() {
        let list = match role {
            Role::Init | Role::Sidecar => "initContainers",
            Role::App => "containers",
            Role::Ephemeral => "ephemeralContainers",
        };
        check_container(pod, role, container, |owner, path| {
            found.push(classify(owner, format!("spec.{list}{{{}}}.{path}", container.name)));
        });
    }
    found
}

/// `report` takes the API type that has the field, and the field's path within the container.
fn check_container(pod: &Pod, role: Role, container: &api::Container, mut report: impl FnMut(&str, &str)) {
    let of_pod = pod.spec().restart_policy.as_deref().unwrap_or("Always");
    if role != Role::Sidecar && container.restart_policy.as_deref().is_some_and(|own| own != of_pod) {
        report("Container", "restartPolicy");
    }
    if !items(&container.restart_policy_rules).is_empty() {
        report("Container", "restartPolicyRules");
    }
    for variable in items(&container.env) {
        if variable.value_from.as_ref().is_some_and(|source| source.file_key_ref.is_some()) {
            report("EnvVarSource", &format!("env{{{}}}.valueFrom.fileKeyRef", variable.name));
        }
    }
    let Some(lifecycle) = &container.lifecycle else { return };
    if lifecycle.stop_signal.is_some() {
        report("Lifecycle", "lifecycle.stopSignal");
    }
    for (hook, path) in
        [(&lifecycle.post_start, "lifecycle.postStart.tcpSocket"), (&lifecycle.pre_stop, "lifecycle.preStop.tcpSocket")]
    {
        if hook.as_ref().is_some_and(|handler| handler.tcp_socket.is_some()) {
            report("LifecycleHandler", path);
        }
    }
}

fn classify(owner: &str, field: String) -> Unsupported {
    let row = table::find(owner, field.rsplit('.').next().unwrap_or_default());
    let refuse = row.is_none_or(|row| row.class != Class::Warned);
    Unsupported { field, refuse, why: row.map_or("it is not supported", table::Row::why) }
}
