//! The pod conditions that the node owns.

use keelet_model::{Role, api, items, text::quote};

use crate::{
    Now,
    pod::{
        PodRecord,
        lifecycle::{DISRUPTION_TARGET, Phase, TERMINATION_BY_KUBELET},
        restart_all,
    },
    time::api_time,
};

#[derive(Clone, Default)]
struct Finding {
    holds: bool,
    reason: Option<&'static str>,
    message: Option<String>,
}

impl Finding {
    fn plain(holds: bool) -> Self {
        Self { holds, ..Self::default() }
    }

    fn because(holds: bool, reason: &'static str, message: Option<String>) -> Self {
        Self { holds, reason: Some(reason), message }
    }
}

/// Sets the node's own conditions among those that `status` already has. `last` supplies the times of transition.
pub(super) fn set(status: &mut api::PodStatus, record: &PodRecord, last: &api::PodStatus, now: Now) {
    let containers_ready = containers_ready(record);
    let active = record.lifecycle().is_active();
    let pending = if active { record.resizing.obstacle.as_ref() } else { None };
    let in_progress = (active && record.resizing.from.is_some()).then(|| match record.resize_failure() {
        Some(failure) => Finding::because(true, "Error", Some(failure.to_owned())),
        None => Finding::plain(true),
    });
    let mut findings = vec![
        (
            "PodResizePending",
            pending.map(|obstacle| Finding::because(true, obstacle.kind.as_str(), Some(obstacle.message.clone()))),
        ),
        ("PodResizeInProgress", in_progress),
        (
            "PodReadyToStartContainers",
            Some(Finding::plain(record.sandbox().is_some() && !record.lifecycle().is_stopped())),
        ),
        ("Initialized", Some(initialized(record))),
        ("Ready", Some(ready(record, status, &containers_ready))),
        ("ContainersReady", Some(containers_ready)),
        ("PodScheduled", Some(Finding::plain(true))),
    ];
    if record.pod.may_restart_all() {
        findings.push((restart_all::CONDITION, Some(all_containers_restarting(record))));
    }
    if let Some(termination) = record.lifecycle().termination().filter(|termination| termination.disruption) {
        let finding = Finding::because(true, TERMINATION_BY_KUBELET, Some(termination.message.clone()));
        findings.push((DISRUPTION_TARGET, Some(finding)));
    }

    let conditions = status.conditions.get_or_insert_default();
    for (kind, finding) in findings {
        let Some(finding) = finding else {
            conditions.retain(|condition| condition.type_ != kind);
            continue;
        };
        let value = if finding.holds { "True" } else { "False" };
        let unchanged = items(&last.conditions).iter().find(|each| each.type_ == kind && each.status == value);
        let condition = api::PodCondition {
            type_: kind.into(),
            status: value.into(),
            reason: finding.reason.map(Into::into),
            message: finding.message,
            last_transition_time: unchanged
                .and_then(|each| each.last_transition_time.clone())
                .or(Some(api_time(now.wall))),
            last_probe_time: None,
            observed_generation: status.observed_generation,
        };
        match conditions.iter_mut().find(|each| each.type_ == kind) {
            Some(place) => *place = condition,
            None => conditions.push(condition),
        }
    }
    conditions.shrink_to_fit();
    conditions.shrink_to_fit();
}

fn all_containers_restarting(record: &PodRecord) -> Finding {
    match record.phase() {
        Phase::Succeeded => Finding::because(false, "PodCompleted", None),
        Phase::Failed => Finding::because(false, "PodFailed", None),
        _ if record.lifecycle().is_active() && record.is_restarting_all() => {
            let message = "container exited with restart policy rule".to_owned();
            Finding::because(true, "RestartAllContainersStarted", Some(message))
        }
        _ => Finding::plain(false),
    }
}

fn initialized(record: &PodRecord) -> Finding {
    match record.incomplete_init().as_slice() {
        _ if record.phase() == Phase::Succeeded => Finding::because(true, "PodCompleted", None),
        [] => Finding::plain(true),
        names => {
            let message = format!("containers with incomplete status: [{}]", names.join(" "));
            Finding::because(false, "ContainersNotInitialized", Some(message))
        }
    }
}

fn containers_ready(record: &PodRecord) -> Finding {
    let lasting = record.containers().filter(|(role, ..)| matches!(role, Role::Sidecar | Role::App));
    let unready: Vec<_> = lasting
        .filter(|(_, spec, container_record)| !container_record.is_ready(spec))
        .map(|(_, spec, _)| &*spec.name)
        .collect();
    match record.phase() {
        Phase::Succeeded => Finding::because(false, "PodCompleted", None),
        Phase::Failed => Finding::because(false, "PodFailed", None),
        _ if unready.is_empty() => Finding::plain(true),
        _ => {
            let message = format!("containers with unready status: [{}]", unready.join(" "));
            Finding::because(false, "ContainersNotReady", Some(message))
        }
    }
}

fn ready(record: &PodRecord, status: &api::PodStatus, containers_ready: &Finding) -> Finding {
    let closed = items(&record.pod.spec().readiness_gates).iter().filter_map(|gate| {
        let name = quote(&gate.condition_type);
        match items(&status.conditions).iter().find(|each| each.type_ == gate.condition_type) {
            None => Some(format!("corresponding condition of pod readiness gate {name} does not exist.")),
            Some(condition) if condition.status == "True" => None,
            Some(condition) => {
                Some(format!("the status of pod readiness gate {name} is not \"True\", but {}", condition.status))
            }
        }
    });
    match closed.collect::<Vec<_>>().as_slice() {
        closed @ [_, ..] if containers_ready.holds => {
            Finding::because(false, "ReadinessGatesNotReady", Some(closed.join(", ")))
        }
        _ => containers_ready.clone(),
    }
}
