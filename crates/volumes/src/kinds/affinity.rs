//! Whether a persistent volume can be reached from this node.

use std::collections::BTreeMap;

use keelet_model::{api, items};

/// As with the kubelet, labels alone decide: `matchFields` is the scheduler's to check.
pub(super) fn admits(affinity: Option<&api::VolumeNodeAffinity>, labels: &BTreeMap<String, String>) -> bool {
    let Some(required) = affinity.and_then(|affinity| affinity.required.as_ref()) else { return true };
    required.node_selector_terms.iter().any(|term| {
        let expressions = items(&term.match_expressions);
        let is_empty = expressions.is_empty() && items(&term.match_fields).is_empty();
        !is_empty && expressions.iter().all(|expression| holds(expression, labels.get(&expression.key)))
    })
}

fn holds(expression: &api::NodeSelectorRequirement, label: Option<&String>) -> bool {
    let values = items(&expression.values);
    let numbers = || Some((label?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match expression.operator.as_str() {
        "In" => label.is_some_and(|label| values.contains(label)),
        "NotIn" => label.is_none_or(|label| !values.contains(label)),
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => numbers().is_some_and(|(label, bound)| label > bound),
        "Lt" => numbers().is_some_and(|(label, bound)| label < bound),
        _ => false,
    }
}
