//! The status of one container.

use keelet_model::{
    RestartPolicy, Role, api, items,
    observation::{Exit, Run, RunState},
};

use super::list;
use crate::{
    pod::{
        Record, Surroundings,
        life::Life,
        recall::container_statuses,
        slot::{Slot, exit_of, runs_once, unknown_exit},
    },
    time::api_time,
};

pub(super) fn build(
    record: &Record,
    node: &Surroundings<'_>,
    role: Role,
    spec: &api::Container,
    slot: &Slot,
) -> api::ContainerStatus {
    let runtime = node.health.runtime_name();
    let latest = slot.latest.as_deref();
    let (state, last) = states(record, role, slot, runtime);
    if let Some(sealed) = record.sealed_status(role, &spec.name).filter(|_| state.terminated.is_none()) {
        return sealed.clone();
    }
    let actuated = slot.actuated.as_ref().filter(|_| slot.live().is_some());
    let text = |text: &String| (!text.is_empty()).then(|| text.clone());
    let requests = spec.resources.as_ref().and_then(|resources| resources.requests.clone());
    api::ContainerStatus {
        name: spec.name.clone(),
        image: latest.and_then(|run| text(&run.image)).or_else(|| spec.image.clone()).unwrap_or_default(),
        image_id: latest.map(|run| run.image_ref.clone()).unwrap_or_default(),
        container_id: latest.and_then(|run| full_id(runtime, run)),
        restart_count: latest.map_or(0, |run| run.attempt.try_into().unwrap_or(i32::MAX)),
        ready: match role {
            Role::Init => slot.succeeded(),
            Role::Sidecar | Role::App => slot.is_ready(spec),
            Role::Ephemeral => false,
        },
        started: (role != Role::Ephemeral).then(|| slot.is_started(spec)),
        state: Some(state),
        last_state: Some(last.and_then(|run| Some(terminated(runtime, Some(run), exit_of(run)?))).unwrap_or_default()),
        allocated_resources: requests.filter(|requests| !requests.is_empty()),
        resources: latest.map(|_| actuated.or(spec.resources.as_ref()).cloned().unwrap_or_default()),
        user: latest.and_then(|run| run.user.clone()),
        volume_mounts: list(items(&spec.volume_mounts).iter().map(|mount| mount_status(node, mount))),
        ..Default::default()
    }
}

/// Whether the restart policy lets no run follow one that ended so.
fn is_last_exit(record: &Record, role: Role, code: i32) -> bool {
    let policy = record.pod.restart_policy();
    runs_once(role, policy) || (role != Role::Sidecar && policy == RestartPolicy::OnFailure && code == 0)
}

impl Record {
    /// What the API server holds of a container that it takes to have ended for good. It refuses a whole status that
    /// says otherwise, as of an init container that runs again in a new sandbox.
    pub(crate) fn sealed_status(&self, role: Role, name: &str) -> Option<&api::ContainerStatus> {
        let theirs = container_statuses(&self.remote.as_ref()?.status).find(|each| each.name == name)?;
        is_last_exit(self, role, theirs.state.as_ref()?.terminated.as_ref()?.exit_code).then_some(theirs)
    }
}

/// The container's state, and the run that its last state tells of.
fn states<'a>(record: &Record, role: Role, slot: &'a Slot, runtime: &str) -> (api::ContainerState, Option<&'a Run>) {
    let waiting = |waiting| api::ContainerState { waiting: Some(waiting), ..Default::default() };
    let because = |reason: &str| waiting(api::ContainerStateWaiting { reason: Some(reason.into()), message: None });
    let has_init = !items(&record.pod.spec().init_containers).is_empty();
    let creating =
        || because(if has_init && role != Role::Ephemeral { "PodInitializing" } else { "ContainerCreating" });
    let previous = slot.previous.as_deref();
    let Some(run) = slot.latest.as_deref() else {
        let skipped = role == Role::App && record.life.is_stopped() && record.incomplete_init().is_empty();
        let state = if skipped {
            terminated(runtime, None, &unknown_exit())
        } else if role == Role::Init && !record.incomplete_init().contains(&slot.name.as_str()) {
            let message = "Its record is gone, but a later container has started, so it succeeded".into();
            terminated(runtime, None, &Exit { code: 0, reason: "Completed".into(), message, finished_at: None })
        } else {
            slot.waiting.clone().map_or_else(creating, waiting)
        };
        return (state, None);
    };
    let restarts = record.life == Life::Active && !slot.is_done(role, record.pod.restart_policy());
    match (&run.state, &slot.waiting) {
        (RunState::Exited(_), Some(reason)) if restarts => (waiting(reason.clone()), Some(run)),
        // The API server would take this exit for the last, and refuse to hear of the run that follows.
        (RunState::Exited(exit), None) if restarts && is_last_exit(record, role, exit.code) => (creating(), Some(run)),
        (RunState::Exited(exit), _) => (terminated(runtime, Some(run), exit), previous),
        (RunState::Unknown, _) => (because("ContainerStatusUnknown"), previous),
        _ if slot.awaits_post_start() => (creating(), previous),
        _ => {
            let running = api::ContainerStateRunning { started_at: run.started_at.map(api_time) };
            (api::ContainerState { running: Some(running), ..Default::default() }, previous)
        }
    }
}

fn terminated(runtime: &str, run: Option<&Run>, exit: &Exit) -> api::ContainerState {
    let text = |text: &String| (!text.is_empty()).then(|| text.clone());
    let terminated = api::ContainerStateTerminated {
        container_id: run.and_then(|run| full_id(runtime, run)),
        exit_code: exit.code,
        reason: text(&exit.reason),
        message: text(&exit.message),
        started_at: run.and_then(|run| run.started_at).map(api_time),
        finished_at: exit.finished_at.map(api_time),
        signal: None,
    };
    api::ContainerState { terminated: Some(terminated), ..Default::default() }
}

fn full_id(runtime: &str, run: &Run) -> Option<String> {
    (!run.id.as_str().is_empty()).then(|| format!("{runtime}://{}", run.id))
}

fn mount_status(node: &Surroundings<'_>, mount: &api::VolumeMount) -> api::VolumeMountStatus {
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
    }
}
