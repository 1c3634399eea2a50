//! Node selectors and label selectors.

use std::collections::BTreeMap;

use crate::{api, items, meta::LabelSelector};

/// Whether any term matches the node. Without its `name`, `matchFields` is passed over.
pub fn selects(selector: &api::NodeSelector, name: Option<&String>, labels: &BTreeMap<String, String>) -> bool {
    let node_field = |field: &api::NodeSelectorRequirement| if field.key == "metadata.name" { name } else { None };
    selector.node_selector_terms.iter().any(|term| {
        let (expressions, fields) = (items(&term.match_expressions), items(&term.match_fields));
        !(expressions.is_empty() && fields.is_empty())
            && expressions.iter().all(|each| holds(&each.operator, items(&each.values), labels.get(&each.key)))
            && (name.is_none()
                || fields.iter().all(|field| holds(&field.operator, items(&field.values), node_field(field))))
    })
}

/// An empty selector matches everything.
pub fn matches_labels(selector: &LabelSelector, labels: &BTreeMap<String, String>) -> bool {
    selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && items(&selector.match_expressions)
            .iter()
            .all(|each| holds(&each.operator, items(&each.values), labels.get(&each.key)))
}

fn holds(operator: &str, values: &[String], label: Option<&String>) -> bool {
    let numbers = || Some((label?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match operator {
        "In" => label.is_some_and(|label| values.contains(label)),
        "NotIn" => label.is_none_or(|label| !values.contains(label)),
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => numbers().is_some_and(|(label, bound)| label > bound),
        "Lt" => numbers().is_some_and(|(label, bound)| label < bound),
        _ => false,
    }
}
