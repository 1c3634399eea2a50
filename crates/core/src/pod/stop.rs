//! Stopping containers: the `preStop` hook, the grace period, and the order of sidecars.

use std::time::Duration;

use keelet_model::{
    Role,
    event::Severity,
    observation::{Run, RunState},
};

use super::{
    Pass, Wait,
    life::{Cause, Life, Phase},
    step::Step,
};
use crate::{Moment, PodAction};

/// A process gets this long between SIGTERM and SIGKILL, even if its hook used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// How long a condemned pod's containers wait for its verdict to reach the disk.
const VERDICT_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Kill {
    pub(crate) deadline: Moment,
    pub(crate) hook_done: bool,
    /// The runtime has said that it stopped the run.
    pub(crate) confirmed: bool,
}

impl Pass<'_> {
    /// Marks a run to be stopped within `grace`, or sooner if it already is. With `replace`, another run follows
    /// whatever its exit code.
    pub(super) fn kill(&mut self, run: &Run, grace: Duration, replace: bool, message: String) {
        let deadline = self.agenda.moment() + grace;
        match self.record.kills.get_mut(&run.id) {
            Some(kill) if deadline < kill.deadline => {
                kill.deadline = deadline;
                self.record.tasks.abort(&Step::Stop(run.name.clone(), run.id.clone()), self.agenda);
            }
            Some(_) => {}
            None => {
                self.record.kills.insert(run.id.clone(), Kill { deadline, hook_done: false, confirmed: false });
                self.container_event(&run.name, Severity::Normal, "Killing", message);
                if let Some(slot) =
                    self.record.slot_mut(&run.name).filter(|slot| slot.live().is_some_and(|live| live.id == run.id))
                {
                    slot.replacing = replace;
                }
            }
        }
    }

    pub(super) fn drive_kills(&mut self) {
        let doomed: Vec<Run> =
            self.record.live_runs().filter(|run| self.record.kills.contains_key(&run.id)).cloned().collect();
        for run in &doomed {
            self.drive_kill(run);
        }
    }

    fn drive_kill(&mut self, run: &Run) {
        let Some(&Kill { deadline, hook_done, .. }) = self.record.kills.get(&run.id) else { return };
        let (pod, name, id) = (self.record.pod.clone(), run.name.clone(), run.id.clone());
        let hook = match pod.container(&name) {
            Some((_, container)) => container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.as_ref()),
            None => run.stop_recipe.pre_stop.as_deref(),
        };
        let hook = hook.filter(|_| !hook_done && run.state == RunState::Running);
        if let Some(handler) = hook.filter(|_| !self.agenda.reached(deadline)) {
            let (target, handler) = (self.record.target(run, self.node.host_ips), Box::new(handler.clone()));
            self.want(Step::PreStop(name, id), || PodAction::Hook { target, handler });
        } else if self.serves_others(&name) && !self.agenda.reached(deadline) {
            self.wait(Wait::SidecarTurn(name));
        } else {
            let left = deadline.since(self.agenda.moment());
            let whole_seconds = Duration::from_secs(left.as_secs().saturating_add(u64::from(left.subsec_nanos() > 0)));
            let grace = whole_seconds.max(LEAST_GRACE);
            self.want(Step::Stop(name, id.clone()), || PodAction::StopContainer { id, grace });
        }
    }

    /// Whether it is a sidecar of a stopping pod, and an app or a later sidecar still runs.
    fn serves_others(&self, name: &str) -> bool {
        let mut from_here = self.record.containers().skip_while(|(_, container, _)| container.name != name);
        self.record.life.ending().is_some()
            && from_here.next().is_some_and(|(role, ..)| role == Role::Sidecar)
            && from_here.any(|(role, _, slot)| role != Role::Ephemeral && slot.live().is_some())
    }

    /// Stops every container of an ending pod, and fixes its phase once none can run.
    pub(super) fn stop_containers(&mut self) {
        let Some(ending) = self.record.life.ending().cloned() else { return };
        // If the agent died between the kill and the memo, its successor would take a clean exit for success.
        let unrecorded = matches!(ending.cause, Cause::Condemned(_))
            && !self.record.pod.is_static()
            && self.record.memo.as_ref().is_none_or(|memo| memo.verdict.is_none());
        if unrecorded && !self.agenda.reached(ending.since + VERDICT_PATIENCE) {
            return;
        }
        let live: Vec<Run> = self.record.live_runs().cloned().collect();
        for run in &live {
            let grace = ending.deadline.since(self.agenda.moment());
            self.kill(run, grace, false, format!("Stopping container {}", run.name));
        }
        self.drive_kills();

        // A start that was asked for can still land. Removing the container rules that out.
        let launching = self.record.tasks.any_running(|step| matches!(step, Step::Create(..) | Step::Start(..)));
        let unstarted = self.record.observation.runs.iter().filter(|run| run.state == RunState::Created);
        let unstarted: Vec<Run> =
            unstarted.filter(|run| !self.record.stopped_sandboxes.contains(&run.sandbox)).cloned().collect();
        for run in unstarted.iter().filter(|_| !launching) {
            self.want(Step::Remove(run.name.clone(), run.id.clone()), || PodAction::RemoveContainer(run.id.clone()));
        }
        if live.is_empty() && !launching {
            self.stop_sandboxes();
            if unstarted.is_empty() && !self.record.life.is_stopped() {
                let succeeded = self
                    .record
                    .containers()
                    .all(|(role, _, slot)| role != Role::App || slot.exit().is_some_and(|exit| exit.code == 0));
                let phase = match ending.cause {
                    Cause::Reported(phase) => phase,
                    Cause::Finished | Cause::Deleted if succeeded => Phase::Succeeded,
                    _ => Phase::Failed,
                };
                self.record.life = Life::Stopped(ending, phase);
                self.record.status_is_stale = true;
            }
        }
    }

    fn stop_sandboxes(&mut self) {
        if self.record.tasks.is_running(&Step::RunSandbox) {
            return;
        }
        let open: Vec<_> = self.record.open_sandboxes().cloned().collect();
        for id in open {
            self.want(Step::StopSandbox(id.clone()), || PodAction::StopSandbox(id));
        }
    }
}
