//! How a new record learns what earlier agents did with its pod, from the API's last status and the memo.

use keelet_model::{
    ContainerId, SandboxId, api, items,
    observation::{Exit, Run, RunState},
};

use super::{
    Record,
    slot::{exit_of, recalled_run},
};

pub(crate) fn container_statuses(status: &api::PodStatus) -> impl Iterator<Item = &api::ContainerStatus> {
    let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
    lists.into_iter().flat_map(items)
}

impl Record {
    /// Fills the slots afresh. The observation, if there is one, must be applied again after this.
    pub(crate) fn recall_runs(&mut self, status: Option<&api::PodStatus>) {
        for slot in &mut self.slots {
            (slot.latest, slot.previous, slot.created) = (None, None, None);
            let reported = status.into_iter().flat_map(container_statuses).find(|each| each.name == slot.name);
            reported.into_iter().flat_map(reported_runs).for_each(|run| slot.note(run));
            let Some(remembered) = self.memo.as_ref().and_then(|memo| memo.run_of(&slot.name)) else { continue };
            match slot.latest.as_mut().filter(|latest| latest.id == remembered.id) {
                None => slot.note(remembered),
                Some(latest) => {
                    (latest.sandbox, latest.crash_streak) = (remembered.sandbox, remembered.crash_streak);
                    if exit_of(latest).is_none() {
                        latest.state = remembered.state;
                    }
                }
            }
        }
    }

    /// Until its probes have spoken, a run that was reported as started or ready stays so.
    pub(crate) fn recall_readiness(&mut self, status: &api::PodStatus) {
        for reported in container_statuses(status) {
            if let Some(slot) = self.slot_mut(&reported.name) {
                slot.probes.inherit(bare_id(reported.container_id.as_deref()), reported);
            }
        }
    }
}

/// The runs that a container's status tells of, oldest first.
fn reported_runs(status: &api::ContainerStatus) -> impl Iterator<Item = Run> {
    let run = |id: Option<&str>, attempt: u32, state: RunState| Run {
        image: status.image.clone(),
        image_ref: status.image_id.clone(),
        user: status.user.clone(),
        ..recalled_run(&status.name, bare_id(id), SandboxId::new(""), attempt, state)
    };
    let ended = |state: &Option<api::ContainerState>, attempt: u32| {
        let ended = state.as_ref()?.terminated.as_ref()?;
        let exit = Exit {
            code: ended.exit_code,
            reason: ended.reason.clone().unwrap_or_default(),
            message: ended.message.clone().unwrap_or_default(),
            finished_at: ended.finished_at.as_ref().map(|time| time.0),
        };
        let started_at = ended.started_at.as_ref().map(|time| time.0);
        Some(Run { started_at, ..run(ended.container_id.as_deref(), attempt, RunState::Exited(exit)) })
    };
    let attempt = status.restart_count.max(0).unsigned_abs();
    let running = status.state.as_ref().and_then(|state| state.running.as_ref()).map(|running| Run {
        started_at: running.started_at.as_ref().map(|time| time.0),
        ..run(status.container_id.as_deref(), attempt, RunState::Running)
    });
    // A run is reported as waiting while its `postStart` hook is under way, or its state is unknown.
    let last_id = status.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.container_id.as_deref());
    let waiting_id = status.container_id.as_deref().filter(|id| Some(*id) != last_id);
    let waiting = || Some(run(Some(waiting_id?), attempt, RunState::Running));
    let current = running.or_else(|| ended(&status.state, attempt)).or_else(waiting);
    let last = ended(&status.last_state, if current.is_some() { attempt.saturating_sub(1) } else { attempt });
    last.into_iter().chain(current)
}

/// Strips `containerd://` and the like.
fn bare_id(id: Option<&str>) -> ContainerId {
    let id = id.unwrap_or_default();
    ContainerId::new(id.split_once("://").map_or(id, |(_, bare)| bare))
}
