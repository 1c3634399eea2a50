//! Says which fields of a pod keelet does not support.
//!
//! `fields.txt` classifies every field that a `PodSpec` can hold. Tests hold it to the API's schema, to the checks
//! here, and to `docs/compatibility.md`.

mod table;
#[cfg(test)]
mod tests;

use keelet_model::{ContainerSpec, Pod, Role, VolumeSpec, api, items, probe::ProbeKind};

use crate::pod_fields::table::Class;

/// A field that a pod sets, and that keelet does not act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// Such as `spec.containers{main}.lifecycle.stopSignal`.
    pub field: String,
    /// The pod must not run without it. Otherwise a warning is enough.
    pub refuse: bool,
    /// What keelet does instead.
    pub why: &'static str,
}

/// Volume kinds are left out: setting such a volume up fails, and names its kind.
pub fn unsupported(pod: &Pod) -> Vec<Unsupported> {
    let mut found = Vec::new();
    for (role, container) in pod.containers() {
        let list = match role {
            Role::Init | Role::Sidecar => "initContainers",
            Role::App => "containers",
            Role::Ephemeral => "ephemeralContainers",
        };
        check_container(container, |owner, path| {
            found.push(classify(owner, format!("spec.{list}{{{}}}.{path}", container.name)));
        });
    }
    for volume in pod.volumes() {
        check_volume(volume, |owner, path| {
            found.push(classify(owner, format!("spec.volumes{{{}}}.{path}", volume.name)));
        });
    }
    found
}

/// `report` takes the API type that has the field, and the field's path within the volume.
fn check_volume(volume: &VolumeSpec, mut report: impl FnMut(&str, &str)) {
    let mut report_if = |is_set: bool, owner: &str, path: &str| {
        if is_set {
            report(owner, path);
        }
    };
    let key_has_user = |keys: &Option<Vec<api::KeyToPath>>| items(keys).iter().any(|key| key.user.is_some());
    let file_has_user =
        |files: &Option<Vec<api::DownwardAPIVolumeFile>>| items(files).iter().any(|file| file.user.is_some());
    if let Some(source) = &volume.empty_dir {
        report_if(source.mode.is_some(), "EmptyDirVolumeSource", "emptyDir.mode");
    }
    if let Some(source) = &volume.config_map {
        report_if(source.default_user.is_some(), "ConfigMapVolumeSource", "configMap.defaultUser");
        report_if(key_has_user(&source.items), "KeyToPath", "configMap.items.user");
    }
    if let Some(source) = &volume.secret {
        report_if(source.default_user.is_some(), "SecretVolumeSource", "secret.defaultUser");
        report_if(key_has_user(&source.items), "KeyToPath", "secret.items.user");
    }
    if let Some(source) = &volume.downward_api {
        report_if(source.default_user.is_some(), "DownwardAPIVolumeSource", "downwardAPI.defaultUser");
        report_if(file_has_user(&source.items), "DownwardAPIVolumeFile", "downwardAPI.items.user");
    }
    let Some(projected) = &volume.projected else { return };
    report_if(projected.default_user.is_some(), "ProjectedVolumeSource", "projected.defaultUser");
    for projection in items(&projected.sources) {
        if let Some(source) = &projection.config_map {
            report_if(key_has_user(&source.items), "KeyToPath", "projected.sources.configMap.items.user");
        }
        if let Some(source) = &projection.secret {
            report_if(key_has_user(&source.items), "KeyToPath", "projected.sources.secret.items.user");
        }
        if let Some(source) = &projection.downward_api {
            report_if(
                file_has_user(&source.items),
                "DownwardAPIVolumeFile",
                "projected.sources.downwardAPI.items.user",
            );
        }
        if let Some(source) = &projection.cluster_trust_bundle {
            report_if(
                source.user.is_some(),
                "ClusterTrustBundleProjection",
                "projected.sources.clusterTrustBundle.user",
            );
        }
        if let Some(source) = &projection.pod_certificate {
            report_if(source.user.is_some(), "PodCertificateProjection", "projected.sources.podCertificate.user");
        }
        if let Some(source) = &projection.service_account_token {
            let path = "projected.sources.serviceAccountToken.user";
            report_if(source.user.is_some(), "ServiceAccountTokenProjection", path);
        }
    }
}

/// `report` takes the API type that has the field, and the field's path within the container.
fn check_container(container: &ContainerSpec, mut report: impl FnMut(&str, &str)) {
    for mount in items(&container.volume_mounts).iter().filter(|mount| !items(&mount.bind_mount_options).is_empty()) {
        report("VolumeMount", &format!("volumeMounts{{{}}}.bindMountOptions", mount.name));
    }
    for kind in ProbeKind::ALL {
        let Some(probe) = kind.of(container) else { continue };
        let path = |field: &str| format!("{}Probe.{field}", kind.as_str().to_lowercase());
        if probe.http_get.as_ref().is_some_and(wants_http2) {
            report("HTTPGetAction", &path("httpGet.protocol"));
        }
        if probe.grpc.as_ref().is_some_and(|grpc| grpc.mode.as_deref() == Some("TLS")) {
            report("GRPCAction", &path("grpc.mode"));
        }
    }
    let Some(lifecycle) = &container.lifecycle else { return };
    if lifecycle.stop_signal.is_some() {
        report("Lifecycle", "lifecycle.stopSignal");
    }
    for (name, hook) in [("postStart", &lifecycle.post_start), ("preStop", &lifecycle.pre_stop)] {
        let Some(hook) = hook else { continue };
        if hook.tcp_socket.is_some() {
            report("LifecycleHandler", &format!("lifecycle.{name}.tcpSocket"));
        }
        if hook.http_get.as_ref().is_some_and(wants_http2) {
            report("HTTPGetAction", &format!("lifecycle.{name}.httpGet.protocol"));
        }
    }
}

fn wants_http2(action: &api::HTTPGetAction) -> bool {
    action.protocol.as_deref() == Some("HTTP2")
}

fn classify(owner: &str, field: String) -> Unsupported {
    let row = table::find(owner, field.rsplit('.').next().unwrap_or_default());
    let refuse = row.is_none_or(|row| row.class != Class::Warned);
    Unsupported { field, refuse, why: row.map_or("it is not supported", table::Row::why) }
}
