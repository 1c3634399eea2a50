//! The strategic merge patch that sets a pod's status.

use keelet_model::{Failure, PodUid, api::PodStatus, items};
use serde_json::{Map, Value, json};

use crate::client::{decode, encode};

/// Sent as null when they are absent, so that they go whatever the server holds.
const CLEARABLE: [&str; 10] = [
    "containerStatuses",
    "ephemeralContainerStatuses",
    "hostIP",
    "hostIPs",
    "initContainerStatuses",
    "message",
    "podIP",
    "podIPs",
    "reason",
    "resize",
];
/// The scheduler's and the controllers'.
const FOREIGN: [&str; 3] = ["extendedResourceClaimStatus", "nominatedNodeName", "resourceClaimStatuses"];
const OWN_CONDITIONS: [&str; 6] =
    ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodResizePending", "PodResizeInProgress"];

pub(super) fn status(uid: &PodUid, old: &PodStatus, new: &PodStatus) -> Result<Value, Failure> {
    let Value::Object(mut status) = decode(&encode(new)?)? else { return Err(Failure::failed("a status is a map")) };
    for field in FOREIGN {
        status.remove(field);
    }
    for field in CLEARABLE {
        status.entry(field).or_insert(Value::Null);
    }
    let sizes = PodStatus {
        allocated_resources: old.allocated_resources.clone(),
        resources: old.resources.clone(),
        ..PodStatus::default()
    };
    clear_vanished(&mut status, decode(&encode(&sizes)?)?);
    // The server would merge these with what it has.
    for field in ["hostIPs", "podIPs"] {
        if let Some(Value::Array(list)) = status.get_mut(field) {
            list.push(json!({"$patch": "replace"}));
        }
    }
    let (before, after) = (items(&old.conditions), items(&new.conditions));
    let mut conditions = Vec::new();
    for (condition, encoded) in
        after.iter().zip(status.get("conditions").and_then(Value::as_array).into_iter().flatten())
    {
        if OWN_CONDITIONS.contains(&&*condition.type_) || !before.contains(condition) {
            let mut encoded = encoded.as_object().cloned().unwrap_or_default();
            for field in ["lastProbeTime", "message", "observedGeneration", "reason"] {
                encoded.entry(field).or_insert(Value::Null);
            }
            conditions.push(encoded.into());
        }
    }
    let others = before.iter().map(|condition| &*condition.type_).filter(|kind| !OWN_CONDITIONS.contains(kind));
    let gone = others.chain(OWN_CONDITIONS).filter(|kind| after.iter().all(|condition| condition.type_ != *kind));
    conditions.extend(gone.map(|kind| json!({"type": kind, "$patch": "delete"})));
    status.insert("conditions".into(), Value::Array(conditions));
    let mut patch = json!({"metadata": {"uid": uid}});
    patch["status"] = status.into();
    Ok(patch)
}

/// A patch merges maps, so a key that is to go must be named.
fn clear_vanished(new: &mut Map<String, Value>, old: Map<String, Value>) {
    for (key, old) in old {
        if let (Value::Object(new), Value::Object(old)) = (new.entry(key).or_insert(Value::Null), old) {
            clear_vanished(new, old);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(old: Value, new: Value) -> Value {
        let read = |value: Value| decode(&encode(&value).unwrap()).unwrap();
        status(&PodUid::new("u").unwrap(), &read(old), &read(new)).unwrap()
    }

    #[test]
    fn own_fields_are_sent_even_if_they_seem_unchanged() {
        let same = json!({
            "podIPs": [{"ip": "10.0.0.2"}], "nominatedNodeName": "n", "conditions": [{"type": "Ready", "status": "True"}],
        });
        let patch = patch(same.clone(), same);
        let status = &patch["status"];
        assert_eq!(patch["metadata"]["uid"], "u");
        assert_eq!(status["podIPs"], json!([{"ip": "10.0.0.2"}, {"$patch": "replace"}]));
        assert_eq!((status.get("reason"), status.get("nominatedNodeName")), (Some(&Value::Null), None));
        assert_eq!(status["conditions"][0].get("reason"), Some(&Value::Null));
        assert!(
            status["conditions"].as_array().unwrap().contains(&json!({"type": "PodResizePending", "$patch": "delete"}))
        );
    }

    #[test]
    fn sizes_that_another_agent_reported_are_not_inherited() {
        let old = json!({"allocatedResources": {"cpu": "1"}, "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}});
        let status = &patch(old, json!({"resources": {"limits": {"memory": "2Gi"}}}))["status"];
        assert_eq!(status.get("allocatedResources"), Some(&Value::Null));
        assert_eq!(status["resources"], json!({"limits": {"cpu": null, "memory": "2Gi"}}));
    }

    #[test]
    fn others_conditions_are_touched_only_if_the_caller_changed_them() {
        let with = |kinds: [&str; 2]| json!({"conditions": kinds.map(|kind| json!({"type": kind, "status": "True"}))});
        let patch = patch(with(["gate", "dropped"]), with(["gate", "DisruptionTarget"]));
        let conditions = patch["status"]["conditions"].as_array().unwrap();
        let find = |kind: &str| conditions.iter().find(|condition| condition["type"] == kind);
        assert_eq!(find("gate"), None);
        assert_eq!(find("DisruptionTarget").unwrap()["status"], "True");
        assert_eq!(find("dropped").unwrap()["$patch"], "delete");
    }
}
