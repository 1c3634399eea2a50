//! The API's defaults for a pod. Those of [`for_struct`] are part of the UID.

use keelet_model::{
    Quantity,
    resources::{CPU, HUGEPAGES_PREFIX, MEMORY},
};
use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

/// Fills in one struct of the layout, whose members have had their turn.
pub(crate) fn for_struct(kind: &str, object: &mut Object) {
    let text = |name: &str| object.get(name).and_then(Value::as_str).unwrap_or_default();
    let defaults = match kind {
        "PodSpec" => json!({
            "dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "schedulerName": "default-scheduler",
            "securityContext": {}, "terminationGracePeriodSeconds": 30, "enableServiceLinks": true,
        }),
        "Container" => json!({
            "imagePullPolicy": pull_policy(text("image")), "resources": {},
            "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        }),
        "ContainerPort" => json!({"protocol": "TCP"}),
        "Probe" => json!({"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3}),
        "HTTPGetAction" => json!({"path": "/", "scheme": "HTTP"}),
        "GRPCAction" => json!({"service": ""}),
        "ObjectFieldSelector" => json!({"apiVersion": "v1"}),
        "FileKeySelector" => json!({"optional": false}),
        "Volume" if object.keys().all(|key| key == "name") => json!({"emptyDir": {}}),
        "HostPathVolumeSource" => json!({"type": ""}),
        "SecretVolumeSource" | "ConfigMapVolumeSource" | "DownwardAPIVolumeSource" | "ProjectedVolumeSource" => {
            json!({"defaultMode": 0o644})
        }
        "ServiceAccountTokenProjection" => json!({"expirationSeconds": 3600}),
        "PersistentVolumeClaimSpec" => json!({"volumeMode": "Filesystem"}),
        "ImageVolumeSource" => json!({"pullPolicy": pull_policy(text("reference"))}),
        "ISCSIVolumeSource" => json!({"iscsiInterface": "default"}),
        "RBDVolumeSource" => json!({"pool": "rbd", "user": "admin", "keyring": "/etc/ceph/keyring"}),
        "ScaleIOVolumeSource" => json!({"storageMode": "ThinProvisioned", "fsType": "xfs"}),
        "AzureDiskVolumeSource" => {
            json!({"cachingMode": "ReadWrite", "kind": "Shared", "fsType": "ext4", "readOnly": false})
        }
        _ => return,
    };
    if let Value::Object(defaults) = defaults {
        fill(object, defaults);
    }
    if kind == "PodSpec" {
        for_spec(object);
    }
}

fn fill(object: &mut Object, defaults: impl IntoIterator<Item = (String, Value)>) {
    for (name, value) in defaults {
        object.entry(name).or_insert(value);
    }
}

/// An image with neither tag nor digest means `latest`. A name that is no image reference has no tag at all.
fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    let (repository, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, ""));
    let path = repository.split_once('/').map_or(repository, |(_, path)| path);
    let valid =
        !path.is_empty() && path.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'..=b'/' | b'_'));
    if valid && (tag == "latest" || (tag.is_empty() && !digest)) { "Always" } else { "IfNotPresent" }
}

fn for_spec(spec: &mut Object) {
    if let Some(account) = spec.get("serviceAccount").cloned() {
        spec.entry("serviceAccountName").or_insert(account);
    }
    if let Some(grace) = spec.get_mut("terminationGracePeriodSeconds").filter(|grace| grace.as_i64() < Some(0)) {
        *grace = 1.into();
    }
    let host_network = spec.contains_key("hostNetwork");
    for list in ["initContainers", "containers"] {
        for container in objects(spec.get_mut(list)) {
            if let Some(Value::Object(resources)) = container.get_mut("resources")
                && let Some(Value::Object(limits)) = resources.get("limits").cloned()
            {
                fill_list(resources, "requests", limits);
            }
            if host_network {
                for port in objects(container.get_mut("ports")) {
                    fill(port, port.get("containerPort").cloned().map(|number| ("hostPort".to_owned(), number)));
                }
            }
        }
    }
    for_pod_resources(spec);
}

/// With pod-level limits, the pod requests what its containers do, or else its limit.
fn for_pod_resources(spec: &mut Object) {
    let (requested, limited) = (aggregate(spec, "requests"), aggregate(spec, "limits"));
    let Some(Value::Object(resources)) = spec.get_mut("resources") else { return };
    let list =
        |resources: &Object, name: &str| resources.get(name).and_then(Value::as_object).cloned().unwrap_or_default();
    let is_huge = |name: &str| name.starts_with(HUGEPAGES_PREFIX);
    let requests = list(resources, "requests");
    let huge: Object = limited.into_iter().filter(|(name, _)| is_huge(name) && !requests.contains_key(name)).collect();
    let is_sized = !requests.is_empty() || !list(resources, "limits").is_empty();
    if is_sized && !huge.is_empty() {
        fill_list(resources, "limits", huge);
    }
    let limits = list(resources, "limits");
    if !limits.is_empty() {
        fill_list(
            resources,
            "requests",
            requested.into_iter().filter(|(name, _)| name == CPU || name == MEMORY).collect(),
        );
        fill_list(resources, "requests", limits);
    }
}

/// A pod with any resources of its own requests what its containers do, and is limited in what all of them are.
pub(crate) fn complete_pod_resources(spec: &mut Object) {
    let containers =
        ["initContainers", "containers"].into_iter().filter_map(|list| spec.get(list)?.as_array()).flatten();
    let (mut requested, mut limited) = (aggregate(spec, "requests"), aggregate(spec, "limits"));
    requested.retain(|name, _| name == CPU || name == MEMORY);
    limited.retain(|name, _| {
        requested.contains_key(name) && containers.clone().all(|each| each["resources"]["limits"].get(name).is_some())
    });
    let Some(Value::Object(resources)) = spec.get_mut("resources") else { return };
    if !resources.values().any(|list| list.as_object().is_some_and(|list| !list.is_empty())) {
        return;
    }
    fill_list(resources, "requests", requested);
    for (name, limit) in &mut limited {
        if let Some(request) = resources["requests"].get(name).filter(|request| amount(request) > amount(limit)) {
            *limit = request.clone();
        }
    }
    fill_list(resources, "limits", limited);
}

fn amount(value: &Value) -> Quantity {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// The most that the containers need at one time. A lone amount keeps its spelling, which is part of the UID.
fn aggregate(spec: &Object, list: &str) -> Object {
    let (mut running, mut peak) = (Object::new(), Object::new());
    for (group, is_init) in [("initContainers", true), ("containers", false)] {
        for container in spec.get(group).and_then(Value::as_array).into_iter().flatten() {
            for (name, own) in container["resources"][list].as_object().into_iter().flatten() {
                let total =
                    running.get(name).map_or(own.clone(), |so_far| (amount(so_far) + amount(own)).to_string().into());
                if peak.get(name).is_none_or(|most| amount(most) < amount(&total)) {
                    peak.insert(name.clone(), total.clone());
                }
                if !is_init || container["restartPolicy"] == "Always" {
                    running.insert(name.clone(), total);
                }
            }
        }
    }
    peak
}

fn fill_list(resources: &mut Object, name: &str, defaults: Object) {
    if let Value::Object(list) = resources.entry(name).or_insert_with(|| json!({})) {
        fill(list, defaults);
    }
}

fn objects(list: Option<&mut Value>) -> impl Iterator<Item = &mut Object> {
    list.and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}
