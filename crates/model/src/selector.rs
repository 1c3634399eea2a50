//! Node selectors, as pods and persistent volumes use them.

use std::collections::BTreeMap;

use crate::{api, items};

/// Whether any term matches the node. Without its `name`, `matchFields` is passed over.
pub fn selects(selector: &api::NodeSelector, name: Option<&String>, labels: &BTreeMap<String, String>) -> bool {
    let node_field = |field: &api::NodeSelectorRequirement| if field.key == "metadata.name" { name } else { None };
    selector.node_selector_terms.iter().any(|term| {
        let (expressions, fields) = (items(&term.match_expressions), items(&term.match_fields));
        !(expressions.is_empty() && fields.is_empty())
            && expressions.iter().all(|expression| holds(expression, labels.get(&expression.key)))
            && (name.is_none() || fields.iter().all(|field| holds(field, node_field(field))))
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
