//! The status of one container.

use keelet_model::{
    AfterExit, ContainerSpec, Role, api, items,
    observation::{ContainerInstance, Exit, InstanceState},
};

use super::list;
use crate::{
    pod::{
        NodeView, PodRecord,
        container_record::{ContainerRecord, Waiting, exit_of, unknown_exit},
        recover::container_statuses,
        restart_all,
    },
    time::api_time,
};

pub(super) fn build(
    record: &PodRecord,
    node: &NodeView<'_>,
    role: Role,
    spec: &ContainerSpec,
    container_record: &ContainerRecord,
) -> api::ContainerStatus {
    let runtime = node.health.runtime_name();
    let latest = container_record.latest.as_deref();
    let (state, last) = states(record, role, spec, container_record, runtime);
    // A count that was reported stands, though every record of it be gone. A mirror's may be that of an earlier life.
    let theirs = record.api_status().filter(|_| !record.pod.is_static());
    let reported = theirs.into_iter().chain(&record.status).flat_map(|status| container_statuses(status));
    let reported_count =
        reported.filter(|each| each.name == spec.name).map(|each| each.restart_count).max().unwrap_or(0);
    if state.terminated.is_none()
        && let Some(sealed) = record.sealed_status(role, spec)
    {
        return api::ContainerStatus { restart_count: sealed.restart_count.max(reported_count), ..sealed.clone() };
    }
    let actuated = if container_record.live().is_some() { container_record.actuated.as_ref() } else { None };
    let text = |text: &String| (!text.is_empty()).then(|| text.clone());
    let requests = spec.resources.as_ref().and_then(|resources| resources.requests.clone());
    // Even if every record of the last attempt is gone, its mark or the instance that follows it tells its number.
    let before_next = container_record.created.as_ref().and_then(|created| created.attempt.checked_sub(1));
    let implied = container_record.superseded.max(before_next);
    let last_attempt = latest.map(|instance| instance.attempt).max(implied).unwrap_or(0);

    api::ContainerStatus {
        name: spec.name.clone(),
        image: latest.and_then(|instance| text(&instance.image)).or_else(|| spec.image.clone()).unwrap_or_default(),
        image_id: latest.map(|instance| instance.image_ref.clone()).unwrap_or_default(),
        container_id: latest.and_then(|instance| full_id(runtime, instance)),
        restart_count: last_attempt.try_into().unwrap_or(i32::MAX).max(reported_count),
        ready: match role {
            Role::Init => container_record.succeeded(),
            Role::Sidecar | Role::App => container_record.is_ready(spec),
            Role::Ephemeral => false,
        },
        started: (role != Role::Ephemeral).then(|| container_record.is_started(spec)),
        state: Some(state),
        last_state: Some(last.and_then(|instance| ended(runtime, container_record, instance)).unwrap_or_default()),
        allocated_resources: requests.filter(|requests| !requests.is_empty()),
        resources: latest.map(|_| actuated.or(spec.resources.as_ref()).cloned().unwrap_or_default()),
        user: latest.and_then(|instance| instance.user.clone()),
        volume_mounts: list(items(&spec.volume_mounts).iter().map(|mount| mount_status(node, mount))),
        ..Default::default()
    }
}

/// Whether the API server lets no instance follow one that ended so.
fn is_last_exit(record: &PodRecord, role: Role, spec: &ContainerSpec, code: i32) -> bool {
    record.pod.restart_rules(role, spec).after_code(code) == AfterExit::Nothing
        && (role == Role::Ephemeral || !record.pod.may_restart_all())
}

impl PodRecord {
    /// What the API server holds of a container that it takes to have ended for good. It refuses a whole status that
    /// says otherwise, as of an init container that runs again in a new sandbox.
    pub(crate) fn sealed_status(&self, role: Role, spec: &ContainerSpec) -> Option<&api::ContainerStatus> {
        let theirs = container_statuses(&self.api_object.as_ref()?.status).find(|each| each.name == spec.name)?;
        is_last_exit(self, role, spec, theirs.state.as_ref()?.terminated.as_ref()?.exit_code).then_some(theirs)
    }
}

/// The container's state, and the instance that its last state tells of.
fn states<'a>(
    record: &PodRecord,
    role: Role,
    spec: &ContainerSpec,
    container_record: &'a ContainerRecord,
    runtime: &str,
) -> (api::ContainerState, Option<&'a ContainerInstance>) {
    let waiting = |reason: String, message: Option<String>| api::ContainerState {
        waiting: Some(api::ContainerStateWaiting { reason: Some(reason), message }),
        ..Default::default()
    };
    let held_up = |why: &Waiting| waiting(why.reason.to_string(), Some(why.message.clone()));
    let because = |reason: &str| waiting(reason.into(), None);
    let has_init = !items(&record.pod.spec().init_containers).is_empty();
    let creating =
        || because(if has_init && role != Role::Ephemeral { "PodInitializing" } else { "ContainerCreating" });
    let previous = container_record.previous.as_deref();
    let is_passed = || role == Role::Init && !record.incomplete_init().contains(&container_record.name.as_str());
    // A run from before a restart of all containers says nothing of the one that the pod has since got past.
    let latest = container_record.latest.as_deref().filter(|_| !(container_record.is_superseded() && is_passed()));
    let Some(instance) = latest else {
        let skipped = role == Role::App && record.lifecycle().is_stopped() && record.incomplete_init().is_empty();
        let state = if skipped {
            terminated(runtime, None, &unknown_exit())
        } else if is_passed() {
            let message = "Its record is gone, but a later container has started, so it succeeded".into();
            terminated(runtime, None, &Exit { code: 0, reason: "Completed".into(), message, finished_at: None })
        } else {
            container_record.waiting.as_ref().map_or_else(creating, held_up)
        };
        return (state, None);
    };
    let restarts = record.lifecycle().is_active() && !container_record.is_done(record.pod.restart_rules(role, spec));
    match (&instance.state, &container_record.waiting) {
        (InstanceState::Exited(_), Some(why)) if restarts => (held_up(why), Some(instance)),
        (InstanceState::Exited(_), None) if restarts && container_record.is_superseded() => {
            (waiting(restart_all::REASON.into(), Some(restart_all::MESSAGE.into())), Some(instance))
        }
        // The API server would take this exit for the last, and refuse to hear of the instance that follows.
        (InstanceState::Exited(exit), None) if restarts && is_last_exit(record, role, spec, exit.code) => {
            (creating(), Some(instance))
        }
        (InstanceState::Exited(_), _) => (ended(runtime, container_record, instance).unwrap_or_default(), previous),
        (InstanceState::Unknown, _) => (because("ContainerStatusUnknown"), previous),
        _ if container_record.awaits_post_start() => (creating(), previous),
        _ => {
            let running = api::ContainerStateRunning { started_at: instance.started_at.map(api_time) };
            (api::ContainerState { running: Some(running), ..Default::default() }, previous)
        }
    }
}

/// The state of an instance that has exited.
fn ended(
    runtime: &str,
    container_record: &ContainerRecord,
    instance: &ContainerInstance,
) -> Option<api::ContainerState> {
    let exit = exit_of(instance)?;
    let is_latest = container_record.latest.as_ref().is_some_and(|latest| latest.id == instance.id);
    if container_record.superseded == Some(instance.attempt) || (is_latest && container_record.is_superseded()) {
        return Some(terminated(runtime, Some(instance), &restart_all::reported_exit(exit)));
    }
    Some(terminated(runtime, Some(instance), exit))
}

fn terminated(runtime: &str, instance: Option<&ContainerInstance>, exit: &Exit) -> api::ContainerState {
    let text = |text: &String| (!text.is_empty()).then(|| text.clone());
    let terminated = api::ContainerStateTerminated {
        container_id: instance.and_then(|instance| full_id(runtime, instance)),
        exit_code: exit.code,
        reason: text(&exit.reason),
        message: text(&exit.message),
        started_at: instance.and_then(|instance| instance.started_at).map(api_time),
        finished_at: exit.finished_at.map(api_time),
        signal: None,
    };
    api::ContainerState { terminated: Some(terminated), ..Default::default() }
}

fn full_id(runtime: &str, instance: &ContainerInstance) -> Option<String> {
    (!instance.id.as_str().is_empty()).then(|| format!("{runtime}://{}", instance.id))
}

fn mount_status(node: &NodeView<'_>, mount: &api::VolumeMount) -> api::VolumeMountStatus {
    let read_only = mount.read_only.filter(|read_only| *read_only);
    let recursive = match mount.recursive_read_only.as_deref() {
        Some("Enabled") => true,
        Some("IfPossible") => node.health.has_recursive_read_only(),
        _ => false,
    };
    api::VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only,
        recursive_read_only: read_only.map(|_| if recursive { "Enabled" } else { "Disabled" }.into()),
        volume_status: None,
    }
}
