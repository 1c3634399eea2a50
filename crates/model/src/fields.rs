//! The downward API: a pod's own fields and resources as text, for environment variables and files alike.

use std::collections::BTreeMap;

use crate::{
    Failure, Pod, Quantity, api,
    resources::{self, CPU, HUGEPAGES_PREFIX, Resources},
    text::quote,
};

/// The value of a `metadata.*` or `spec.*` field path.
pub fn field(pod: &Pod, path: &str) -> Result<String, Failure> {
    let (meta, spec) = (pod.meta(), pod.spec());
    let subscripted = path.strip_suffix("']").and_then(|rest| rest.split_once("['"));
    let value = match subscripted.map_or((path, None), |(map, key)| (map, Some(key))) {
        ("metadata.name", None) => Some(pod.name().to_owned()),
        ("metadata.namespace", None) => Some(pod.namespace().to_owned()),
        ("metadata.uid", None) => Some(pod.uid().to_string()),
        ("metadata.labels", key) => meta.labels.as_ref().and_then(|map| entries(map, key)),
        ("metadata.annotations", key) => meta.annotations.as_ref().and_then(|map| entries(map, key)),
        ("spec.nodeName" | "spec.host", None) => spec.node_name.clone(),
        ("spec.serviceAccountName", None) => spec.service_account_name.clone(),
        _ => return Err(Failure::failed(format_args!("unsupported fieldPath: {path:?}"))),
    };
    Ok(value.unwrap_or_default())
}

/// A request or limit in units of the selector's divisor, rounded up. `default_container` serves where the selector
/// names none. A container without a limit may use what its pod may, or else all that the node can allocate.
pub fn resource(
    pod: &Pod,
    default_container: &str,
    selector: &api::ResourceFieldSelector,
    allocatable: &Resources,
) -> Result<String, Failure> {
    let container = selector.container_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(default_container);
    let (_, container) =
        pod.container(container).ok_or_else(|| Failure::failed(format_args!("container {container:?} not found")))?;
    let own = container.resources.as_ref();
    let (name, amount) = match selector.resource.split_once('.') {
        Some(("requests", name)) => (name, resources::request(own, name)),
        Some(("limits", name)) if name.starts_with(HUGEPAGES_PREFIX) => (name, resources::limit(own, name)),
        Some(("limits", name)) => {
            let limits = [own, resources::pod_level(pod)].map(|scope| resources::limit(scope, name));
            let limit = limits.into_iter().find(|limit| !limit.is_zero());
            (name, limit.or_else(|| allocatable.get(name).copied()).unwrap_or_default())
        }
        _ => return Err(Failure::failed(format_args!("unsupported container resource: {:?}", selector.resource))),
    };
    let divisor = selector.divisor.as_ref().map(Quantity::of).filter(|divisor| *divisor > Quantity::ZERO);
    let scale = if name == CPU { Quantity::millis } else { Quantity::units };
    let divisor = scale(divisor.unwrap_or(Quantity::from_units(1)));
    Ok(scale(amount).unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
}

fn entries(map: &BTreeMap<String, String>, key: Option<&str>) -> Option<String> {
    match key {
        Some(key) => map.get(key).cloned(),
        None => Some(map.iter().map(|(key, value)| format!("{key}={}", quote(value))).collect::<Vec<_>>().join("\n")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::tests::try_pod;

    #[test]
    fn maps_are_sorted_and_quoted_and_single_keys_are_bare() {
        let pod = try_pod(json!({"containers": [{"name": "c"}]})).unwrap();
        assert_eq!(field(&pod, "metadata.labels").unwrap(), "a=\"say \\\"hi\\\"\\n\"\nb=\"2\"");
        assert_eq!(field(&pod, "metadata.labels['b']").unwrap(), "2");
        assert_eq!(field(&pod, "metadata.annotations['absent']").unwrap(), "");
        assert!(field(&pod, "spec.volumes").is_err());
    }

    #[test]
    fn resources_round_up_and_a_missing_limit_is_the_nodes() {
        let pod = try_pod(json!({"containers": [{"name": "c", "resources": {"limits": {"cpu": "1200m"}}}]})).unwrap();
        let allocatable = Resources::from([("memory".to_owned(), Quantity::from_bytes(3 << 20))]);
        let read = |selector| resource(&pod, "c", &serde_json::from_value(selector).unwrap(), &allocatable).unwrap();
        assert_eq!(read(json!({"resource": "limits.cpu", "divisor": "0"})), "2");
        assert_eq!(read(json!({"resource": "limits.memory", "divisor": "1Mi"})), "3");
        assert_eq!(read(json!({"resource": "requests.memory"})), "0");
    }
}
