//! What the node registers with.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::api::Taint;
use serde_json::Value;

use super::{addresses, fields};
use crate::{Error, Node, bad_value::BadValue, kind, values::Values};

/// The labels in Kubernetes' own namespaces that NodeRestriction lets a node set.
const OWN_LABELS: &str = "kubernetes.io/hostname kubernetes.io/os kubernetes.io/arch beta.kubernetes.io/os \
    beta.kubernetes.io/arch beta.kubernetes.io/instance-type topology.kubernetes.io/zone topology.kubernetes.io/region \
    failure-domain.beta.kubernetes.io/zone failure-domain.beta.kubernetes.io/region";

pub(super) fn node(values: &Values) -> Result<Node, Error> {
    let ips = addresses(values, "node-ip", kind::parts(values.text("node-ip"), ',').collect());
    let usable = match ips.as_slice() {
        [] | [_] => true,
        [a, b] => a.is_ipv4() != b.is_ipv4() && !a.is_unspecified() && !b.is_unspecified(),
        _ => false,
    };
    values.require(usable, "node-ip", "must be one address, or one specific address of each family")?;
    let name = values.optional("hostname-override").map(|name| name.trim().to_lowercase());
    values.require(name.as_deref() != Some(""), "hostname-override", "must not be blank")?;
    Ok(Node {
        name_override: name,
        ips,
        labels: labels(values)?,
        taints: values.items("registerWithTaints").iter().map(|each| taint(values, each)).collect::<Result<_, _>>()?,
        provider_id: values.optional("providerID"),
        external_cloud_provider: values.text("cloud-provider") == "external",
        register: values.is_on("registerNode"),
        controller_attaches: values.is_on("enableControllerAttachDetach"),
        status_report_frequency: values.duration("nodeStatusReportFrequency"),
        lease_duration: Duration::from_secs(values.count("nodeLeaseDurationSeconds")),
        max_images: values.number("nodeStatusMaxImages"),
    })
}

fn labels(values: &Values) -> Result<BTreeMap<String, String>, Error> {
    let mut labels = BTreeMap::new();
    for (key, value) in values.pairs("node-labels") {
        check_label(values, "node-labels", key, value)?;
        let namespace = format!(".{}", key.split_once('/').unwrap_or_default().0);
        let under = |domains: [&str; 2]| domains.iter().any(|domain| namespace.ends_with(domain));
        let allowed = !under([".kubernetes.io", ".k8s.io"])
            || under([".kubelet.kubernetes.io", ".node.kubernetes.io"])
            || OWN_LABELS.split(' ').any(|own| own == key);
        let cause = format!("a node may not give itself the label {key}; use a prefix such as node.kubernetes.io");
        values.require(allowed, "node-labels", &cause)?;
        labels.insert(key.into(), value.into());
    }
    Ok(labels)
}

fn taint(values: &Values, record: &Value) -> Result<Taint, Error> {
    const KEY: &str = "registerWithTaints";
    let [key, value, effect, added] = fields(values, KEY, record, ["key", "value", "effect", "timeAdded"]);
    values.require(added.is_null(), KEY, "timeAdded cannot be given")?;
    values.require(
        value.is_null() || value.is_string(),
        KEY,
        format!("value {}", BadValue::mismatch("a string", value)),
    )?;
    let [key, value, effect] = [key, value, effect].map(|each| each.as_str().unwrap_or_default());
    check_label(values, KEY, key, value)?;
    let cause = format!("the effect of {key} must be NoSchedule, PreferNoSchedule or NoExecute, not {effect:?}");
    values.require(matches!(effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute"), KEY, &cause)?;
    let value = (!value.is_empty()).then(|| value.into());
    Ok(Taint { key: key.into(), value, effect: effect.into(), time_added: None })
}

fn check_label(values: &Values, setting: &str, key: &str, value: &str) -> Result<(), Error> {
    let is_word = |text: &str, inner: &str| {
        let plain = |c: char| c.is_ascii_alphanumeric();
        text.starts_with(plain) && text.ends_with(plain) && text.chars().all(|c| plain(c) || inner.contains(c))
    };
    let is_name = |text: &str| text.len() <= 63 && is_word(text, "-_.");
    let is_domain = |text: &str| {
        text.len() <= 253 && !text.contains(char::is_uppercase) && text.split('.').all(|part| is_word(part, "-"))
    };
    let valid_key = key.split_once('/').map_or(is_name(key), |(domain, name)| is_domain(domain) && is_name(name));
    values.require(valid_key, setting, format!("{key:?} is not a key such as rack or example.com/rack"))?;
    let cause = format!("{key}: {value:?} must be at most 63 letters and digits, with -, _ or . between them");
    values.require(value.is_empty() || is_name(value), setting, &cause)
}
