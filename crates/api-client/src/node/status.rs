//! Turns a report into a Node's status, around whatever others have written there.

use std::collections::BTreeMap;

use keelet_model::{
    Quantity, Timestamp, api,
    node::{Condition, NodeReport},
    resources::{self, HUGEPAGES_PREFIX, Resources, is_extended},
};
use serde_json::{Value, json};

use super::{Registration, object::Node};

/// For a Node that is being created.
pub(super) fn whole(report: &NodeReport, registration: &Registration, now: Timestamp) -> Value {
    let node = Node::default();
    let mut status = common(report, &node, registration, now);
    status["capacity"] = json!(resources::to_api(&report.capacity));
    status["allocatable"] = json!(resources::to_api(&report.allocatable));
    status["addresses"] = json!(addresses(report, &node, registration));
    status
}

/// A strategic merge patch. `previous` is the report that was last written, if any was.
pub(super) fn patch(
    report: &NodeReport,
    previous: Option<&NodeReport>,
    node: &Node,
    registration: &Registration,
    now: Timestamp,
) -> Value {
    let mut status = common(report, node, registration, now);
    let withdrawn = |name: &str| match previous {
        Some(previous) => previous.capacity.contains_key(name),
        None => registration.register && registration.reset_extended_resources,
    };
    for (field, (held, wanted)) in ["capacity", "allocatable"].into_iter().zip(amounts(report, node, &withdrawn)) {
        // Others' amounts are sent only to change them, so that a newer one is not overwritten.
        let gone = held.keys().filter(|name| !wanted.contains_key(*name)).map(|name| (name, None));
        let set = wanted
            .iter()
            .filter(|(name, amount)| report.capacity.contains_key(*name) || held.get(*name) != Some(amount));
        let changes: BTreeMap<_, _> = gone.chain(set.map(|(name, amount)| (name, Some(amount.to_api())))).collect();
        status[field] = json!(changes);
    }
    if let Some(addresses) = addresses(report, node, registration) {
        status["addresses"] = addresses.iter().map(|each| json!(each)).chain([json!({"$patch": "replace"})]).collect();
    }
    status
}

/// Whether the Node says something other than the report, in a field that others are known to write.
pub(super) fn differs(report: &NodeReport, node: &Node, registration: &Registration) -> bool {
    let shown = |ours: &Condition| {
        let same = |its: &super::object::Condition| its.status == word(ours.status) && its.reason == ours.reason;
        node.status.conditions.iter().any(|its| its.r#type == ours.kind && same(its))
    };
    !report.conditions.iter().all(shown)
        || amounts(report, node, &|_| false).iter().any(|(held, wanted)| held != wanted)
        || addresses(report, node, registration).is_some_and(|addresses| addresses != node.status.addresses)
        || report.volumes_in_use.as_ref().is_some_and(|volumes| *volumes != node.status.volumes_in_use)
}

/// The reasons of the events that tell what changed between two reports.
pub(super) fn transitions(before: &NodeReport, after: &NodeReport) -> impl Iterator<Item = &'static str> {
    after.conditions.iter().filter_map(|now| {
        let was = before.conditions.iter().find(|was| was.kind == now.kind).map(|was| was.status);
        match (now.kind, now.status) {
            _ if was == Some(now.status) => None,
            ("Ready", true) => Some("NodeReady"),
            ("Ready", false) if was.is_some() => Some("NodeNotReady"),
            ("MemoryPressure", true) => Some("NodeHasInsufficientMemory"),
            ("MemoryPressure", false) => Some("NodeHasSufficientMemory"),
            ("DiskPressure", true) => Some("NodeHasDiskPressure"),
            ("DiskPressure", false) => Some("NodeHasNoDiskPressure"),
            ("PIDPressure", true) => Some("NodeHasInsufficientPID"),
            ("PIDPressure", false) => Some("NodeHasSufficientPID"),
            _ => None,
        }
    })
}

/// What needs no event from an agent that has just started: a Node that is Ready has been so all along.
pub(super) fn already_announced(node: &Node) -> Vec<Condition> {
    let ready = node.status.conditions.iter().filter(|its| its.r#type == "Ready" && its.status == word(true));
    ready.map(|_| Condition { kind: "Ready", status: true, reason: "KubeletReady", message: String::new() }).collect()
}

fn common(report: &NodeReport, node: &Node, registration: &Registration, now: Timestamp) -> Value {
    let now = format!("{now:.0}");
    let condition = |ours: &Condition| {
        let status = word(ours.status);
        let unchanged = node.status.conditions.iter().find(|its| its.r#type == ours.kind && its.status == status);
        json!({
            "type": ours.kind, "status": status, "reason": ours.reason, "message": ours.message, "lastHeartbeatTime": now,
            "lastTransitionTime": unchanged.and_then(|its| its.last_transition_time.as_ref()).unwrap_or(&now),
        })
    };
    let mut status = json!({
        "conditions": report.conditions.iter().map(condition).collect::<Value>(),
        "daemonEndpoints": {"kubeletEndpoint": {"Port": report.port}},
        "nodeInfo": report.info,
        "images": report.images,
        "runtimeHandlers": report.runtime_handlers,
        "features": report.features,
    });
    // Left out of a patch, the field would keep what the kubelet declared.
    let declared = &registration.declared_features;
    status["declaredFeatures"] = if declared.is_empty() { Value::Null } else { json!(declared) };
    if let Some(volumes) = &report.volumes_in_use {
        status["volumesInUse"] = json!(volumes);
    }
    status
}

fn word(status: bool) -> &'static str {
    if status { "True" } else { "False" }
}

/// `None` to leave them alone. With a cloud provider, the node's own stand only while the Node has none.
fn addresses<'a>(report: &'a NodeReport, node: &Node, registration: &Registration) -> Option<&'a [api::NodeAddress]> {
    let ours = !registration.external_cloud_provider || node.status.addresses.is_empty();
    (ours && !report.addresses.is_empty()).then_some(&report.addresses)
}

/// What the Node holds and what it should, for capacity and then for allocatable. An extended resource that is
/// `withdrawn` goes to zero; any other that the report lacks is someone else's, and all of it is allocatable.
fn amounts(report: &NodeReport, node: &Node, withdrawn: &dyn Fn(&str) -> bool) -> [(Resources, Resources); 2] {
    let held = resources::from_api(Some(&node.status.capacity));
    let mut others = held.clone();
    others.retain(|name, _| !report.capacity.contains_key(name) && !name.starts_with(HUGEPAGES_PREFIX));
    for (_, amount) in others.iter_mut().filter(|(name, _)| is_extended(name) && withdrawn(name)) {
        *amount = Quantity::ZERO;
    }
    let with = |ours: &Resources| others.clone().into_iter().chain(ours.clone()).collect();
    [(held, with(&report.capacity)), (resources::from_api(Some(&node.status.allocatable)), with(&report.allocatable))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_resources_stay_and_transition_times_are_kept() {
        let node: Node = serde_json::from_value(json!({"status": {
            "capacity": {"pods": "1", "a.test/dongle": "4", "a.test/gpu": "2", "hugepages-1Gi": "0"},
            "allocatable": {"a.test/removed": "1"},
            "conditions": [
                {"type": "Ready", "status": "Unknown", "lastTransitionTime": "then"},
                {"type": "DiskPressure", "status": "False", "lastTransitionTime": "then"},
            ],
        }}))
        .unwrap();
        let condition = |kind, status| Condition { kind, status, reason: "R", message: String::new() };
        let one = |name: &str| Resources::from([(name.into(), Quantity::from_units(110))]);
        let conditions = vec![condition("Ready", true), condition("DiskPressure", false)];
        let report =
            NodeReport { capacity: one("pods"), allocatable: one("pods"), conditions, ..NodeReport::default() };
        let previous = NodeReport { capacity: one("a.test/gpu"), ..NodeReport::default() };
        let patch = patch(&report, Some(&previous), &node, &Registration::default(), Timestamp::UNIX_EPOCH);
        assert_eq!(patch["capacity"], json!({"pods": "110", "a.test/gpu": "0", "hugepages-1Gi": null}));
        assert_eq!(
            patch["allocatable"],
            json!({"pods": "110", "a.test/dongle": "4", "a.test/gpu": "0", "a.test/removed": null})
        );
        assert_eq!(
            [0, 1].map(|index| &patch["conditions"][index]["lastTransitionTime"]),
            ["1970-01-01T00:00:00Z", "then"]
        );
        assert_eq!((patch.get("volumesInUse"), patch.get("addresses")), (None, None));
        assert_eq!(transitions(&previous, &report).collect::<Vec<_>>(), ["NodeReady", "NodeHasNoDiskPressure"]);
    }

    #[test]
    fn a_node_that_was_ready_under_the_last_agent_is_not_announced_again() {
        let ready = Condition { kind: "Ready", status: true, reason: "R", message: String::new() };
        let report = NodeReport { conditions: vec![ready], ..NodeReport::default() };
        for (stored, events) in [("True", 0), ("Unknown", 1)] {
            let node = json!({"status": {"conditions": [{"type": "Ready", "status": stored}]}});
            let conditions = already_announced(&serde_json::from_value(node).unwrap());
            assert_eq!(transitions(&NodeReport { conditions, ..NodeReport::default() }, &report).count(), events);
        }
    }

    #[test]
    fn declared_features_are_written_even_if_there_are_none() {
        for (declared_features, written) in [(vec![], Value::Null), (vec!["A", "B"], json!(["A", "B"]))] {
            let registration = Registration { declared_features, ..Registration::default() };
            let patch = patch(&NodeReport::default(), None, &Node::default(), &registration, Timestamp::UNIX_EPOCH);
            assert_eq!(patch.get("declaredFeatures"), Some(&written));
        }
    }

    #[test]
    fn a_cloud_node_writes_its_own_addresses_only_while_it_has_none() {
        let own = vec![api::NodeAddress { type_: "InternalIP".into(), address: "10.0.0.1".into() }];
        let report = NodeReport { addresses: own.clone(), ..NodeReport::default() };
        let registration = Registration { external_cloud_provider: true, ..Registration::default() };
        let mut node = Node::default();
        assert_eq!(addresses(&report, &node, &registration), Some(&own[..]));
        node.status.addresses = vec![api::NodeAddress::default()];
        assert_eq!(addresses(&report, &node, &registration), None);
    }
}
