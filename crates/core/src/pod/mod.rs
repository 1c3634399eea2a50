//! The decisions about one pod.
//!
//! A [`Pass`] reads the pod's [`Record`] and says what it wants done and what it is waiting for. It runs whenever the
//! record changes or a timer of its own is due, and never depends on why: there are no events to miss.

mod cgroup;
mod containers;
mod explain;
mod history;
mod images;
pub(crate) mod life;
mod look;
mod memo;
mod outcome;
mod probes;
mod provision;
pub(crate) mod publish;
pub(crate) mod recall;
mod record;
mod release;
pub(crate) mod resize;
mod sandbox;
mod slot;
mod status;
mod step;
mod stop;
pub(crate) mod stray;
mod wait;

use std::{net::IpAddr, time::Duration};

use keelet_model::{
    event::{Event, Severity},
    node::NodeObject,
};
use keelet_placement::Placer;

pub use self::memo::Memo;
use self::{
    life::{Cause, Life, Verdict},
    step::Step,
};
pub(crate) use self::{
    record::{Origin, Record},
    wait::Wait,
};
use crate::{Moment, PodAction, Settings, Work, agenda::Agenda, node::health::Health, time::seconds};

/// What a pod may know of the node and of the other pods.
pub(crate) struct Surroundings<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) health: &'a Health,
    pub(crate) object: Option<&'a NodeObject>,
    pub(crate) host_ips: &'a [IpAddr],
    pub(crate) api_listed: bool,
    /// The checkpoints hold every CPU and device that has been given out, or cannot be written.
    pub(crate) placement_saved: bool,
    /// What keeps the pod from being admitted or, if it is a static pod, from starting.
    pub(crate) hold: Option<Wait>,
    /// The mirror of another version of this static pod still exists.
    pub(crate) mirror_taken: bool,
}

pub(crate) struct Pass<'a> {
    record: &'a mut Record,
    node: Surroundings<'a>,
    placer: &'a mut Placer,
    agenda: &'a mut Agenda,
    waits: Vec<(Wait, Moment)>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(
        record: &'a mut Record,
        node: Surroundings<'a>,
        placer: &'a mut Placer,
        agenda: &'a mut Agenda,
    ) -> Self {
        Self { record, node, placer, agenda, waits: Vec::new() }
    }

    pub(crate) fn run(mut self) {
        self.record.tasks.review(|step| !step.follows_observation());
        self.watch_active_deadline();
        match self.node.health.runtime_problem() {
            Some(problem) => {
                self.wait(Wait::Runtime(problem.to_owned()));
            }
            None if self.record.sight.current => {
                self.look();
                self.record.tasks.review(Step::follows_observation);
                self.act();
            }
            None => {
                self.look();
                self.waits = self.record.waits.clone();
            }
        }
        if self.record.sight.seen {
            self.keep_volumes();
            self.probe();
            self.remember();
        }
        self.record.status_is_stale |= self.waits != self.record.waits;
        self.publish();
        self.record.waits = std::mem::take(&mut self.waits);
        let cancelled = self.record.tasks.sweep(self.agenda);
        if cancelled.iter().any(Step::changes_runtime) {
            self.record.sight.void();
            self.look();
        } else if !cancelled.is_empty() {
            // No answer will come to prompt whatever was waiting for it to end.
            self.decide_again();
        }
        self.warn_if_blocked();
    }

    /// The decisions that need a current observation.
    fn act(&mut self) {
        if let Some(hold) = self.node.hold.take() {
            self.wait(hold);
            return;
        }
        if self.record.life == Life::Active && self.record.has_finished() {
            self.record.end(Cause::Finished, self.record.pod.termination_grace(), self.agenda.moment());
        }
        match self.record.life {
            Life::Unclaimed | Life::Arrived { .. } => {}
            Life::Active => {
                let provided = self.provide();
                if let Some(sandbox) = self.keep_sandbox() {
                    self.run_containers(&sandbox, provided);
                }
                self.follow_resize();
                self.drive_kills();
                self.remove_dead_runs();
            }
            Life::Stopping(_) | Life::Stopped(..) => {
                self.stop_containers();
                self.release();
            }
        }
    }

    fn watch_active_deadline(&mut self) {
        let (Life::Active, Some(limit)) = (&self.record.life, self.record.pod.spec().active_deadline_seconds) else {
            return;
        };
        let Some(started) = self.record.status.as_ref().and_then(|status| status.start_time.as_ref()) else { return };
        // A pod may have finished in time while no agent was looking.
        let undecided = self.record.sight.seen && !self.record.has_finished();
        if self.agenda.reached(self.agenda.now.after(Some(started.0), seconds(limit))) && undecided {
            let verdict =
                Verdict::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline");
            self.event(Severity::Normal, &verdict.reason, verdict.message.clone());
            self.record.end(Cause::Condemned(verdict), self.record.pod.termination_grace(), self.agenda.moment());
        }
    }

    /// Asks for a step, and says whether it started just now.
    fn want(&mut self, step: Step, action: impl FnOnce() -> PodAction) -> bool {
        let Record { pod, tasks, status_is_stale, .. } = &mut *self.record;
        let (routine, runtime_timeout) = (step.is_routine(), self.node.settings.runtime_timeout);
        let started = tasks.want(step, self.agenda, || {
            let action = action();
            let timeout = action.timeout(pod, runtime_timeout);
            (Work::Pod(pod.clone(), action), timeout)
        });
        *status_is_stale |= started && !routine;
        started
    }

    /// Has the next pass draw the consequences of this one.
    fn decide_again(&mut self) {
        self.agenda.reached(self.agenda.moment() + Duration::from_millis(1));
    }

    /// Names a wait, and returns the moment at which it began.
    fn wait(&mut self, wait: Wait) -> Moment {
        let earlier = self.record.waits.iter().find(|(each, _)| *each == wait);
        let since = earlier.map_or(self.agenda.moment(), |(_, since)| *since);
        if !self.waits.iter().any(|(each, _)| *each == wait) {
            self.waits.push((wait, since));
        }
        since
    }

    /// Names a wait, and says whether it has lasted for `patience`.
    fn outwaited(&mut self, wait: Wait, patience: Duration) -> bool {
        let since = self.wait(wait);
        self.agenda.reached(since + patience)
    }

    fn event(&mut self, severity: Severity, reason: &str, message: impl Into<String>) {
        self.agenda.event(Event::about_pod(&self.record.pod, severity, reason, message));
    }

    fn container_event(&mut self, container: &str, severity: Severity, reason: &str, message: impl Into<String>) {
        let pod = &self.record.pod;
        self.agenda.event(Event::about_pod(pod, severity, reason, message).in_container(pod, container));
    }
}
