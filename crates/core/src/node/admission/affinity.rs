//! Whether a pod asks for this node: its selector, its required affinity, and the node's taints.

use std::collections::BTreeMap;

use keelet_model::{Pod, api, items};

use crate::pod::lifecycle::Termination;

type Labels = BTreeMap<String, String>;

pub(super) fn mismatch(pod: &Pod, node_name: &str, labels: &Labels, taints: &[api::Taint]) -> Option<Termination> {
    let spec = pod.spec();
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let selected = spec.node_selector.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && required
            .is_none_or(|selector| keelet_model::selector::selects(selector, Some(&node_name.to_owned()), labels));
    if !selected {
        let message = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
        return Some(Termination::rejection("NodeAffinity", message));
    }
    let repels = |taint: &api::Taint| {
        taint.effect == "NoExecute" && !items(&spec.tolerations).iter().any(|toleration| tolerates(toleration, taint))
    };
    let message = "Predicate TaintToleration failed: node(s) had taints that the pod didn't tolerate";
    (!pod.is_static() && taints.iter().any(repels)).then(|| Termination::rejection("TaintToleration", message))
}

pub(crate) fn tolerates(toleration: &api::Toleration, taint: &api::Taint) -> bool {
    let covers =
        |pattern: &Option<String>, value: &str| pattern.as_deref().is_none_or(|each| each.is_empty() || each == value);
    let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    covers(&toleration.effect, &taint.effect)
        && covers(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}
