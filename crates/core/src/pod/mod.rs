//! The decisions about one pod.
//!
//! A [`PodSync`] reads the pod's [`PodRecord`] and says what it wants done and what it is waiting for. It runs whenever
//! the record changes or a timer of its own is due, and never depends on why: there are no events to miss.

mod blocked;
mod cause;
mod cgroup;
mod checkpoint;
mod config_change;
mod container_record;
mod containers;
mod dependencies;
pub(crate) mod explain;
mod history;
mod images;
mod inspect;
pub(crate) mod lifecycle;
mod logs;
mod objects;
pub(crate) mod offline;
mod opt_in;
pub(crate) mod orphan;
mod outcome;
mod probes;
mod provision;
mod pull_ahead;
mod record;
pub(crate) mod recover;
mod release;
pub(crate) mod resize;
mod restart_all;
mod sandbox;
pub(crate) mod size;
mod status;
pub(crate) mod status_sync;
mod step;
mod stop;
mod wait;

use std::{net::IpAddr, time::Duration};

use keelet_model::{
    event::{Event, Severity},
    node::NodeObject,
};
use keelet_placement::Placer;

pub use self::{checkpoint::PodCheckpoint, history::Transition};
use self::{
    lifecycle::{Cause, Lifecycle, Termination, TerminationReason},
    step::Step,
};
pub(crate) use self::{
    record::{Origin, PodRecord},
    wait::Wait,
};
use crate::{CoreSettings, Effect, Moment, PodAction, Work, node::health::Health, outbox::Outbox, time::seconds};

/// What a pod may know of the node and of the other pods.
pub(crate) struct NodeView<'a> {
    pub(crate) settings: &'a CoreSettings,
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

pub(crate) struct PodSync<'a> {
    record: &'a mut PodRecord,
    node: NodeView<'a>,
    placer: &'a mut Placer,
    outbox: &'a mut Outbox,
    waits: Vec<(Wait, Moment)>,
}

impl<'a> PodSync<'a> {
    pub(crate) fn new(
        record: &'a mut PodRecord,
        node: NodeView<'a>,
        placer: &'a mut Placer,
        outbox: &'a mut Outbox,
    ) -> Self {
        Self { record, node, placer, outbox, waits: Vec::new() }
    }

    pub(crate) fn run(mut self) {
        self.record.tasks.review(|step| !step.follows_observation());
        self.watch_active_deadline();
        match self.node.health.runtime_problem() {
            Some(problem) => {
                self.wait(Wait::Runtime(problem.to_owned()));
            }
            None if self.record.freshness.current => {
                self.record.tasks.review(Step::follows_observation);
                self.act();
                self.inspect();
            }
            None => {
                self.inspect();
                self.waits = self.record.waits.clone();
            }
        }
        if self.record.freshness.seen {
            self.keep_volumes();
            self.watch_objects();
            self.read_config();
            self.rotate_logs();
            self.probe();
            self.write_checkpoint();
        }
        self.record.status_is_stale |= self.waits != self.record.waits;
        self.sync_status();
        self.keep_stored();
        self.report_bad_annotations();
        self.record.waits = std::mem::take(&mut self.waits);
        let cancelled = self.record.tasks.sweep(self.outbox);
        if cancelled.iter().any(Step::changes_runtime) {
            self.record.freshness.invalidate();
            self.inspect();
        } else if !cancelled.is_empty() {
            // No answer will come to prompt whatever was waiting for it to end.
            self.decide_again();
        }
        self.report_if_blocked();
        if std::mem::take(&mut self.record.history.has_news) && self.record.origin != Origin::Nameless {
            self.outbox.push(Effect::HistoryChanged(self.record.uid().clone()));
        }
    }

    /// The decisions that need a current observation.
    fn act(&mut self) {
        if let Some(hold) = self.node.hold.take() {
            self.wait(hold);
            return;
        }
        if self.record.lifecycle().is_active() && self.record.has_finished() {
            self.record.end(Cause::Finished, self.record.pod.termination_grace(), self.outbox.moment());
        }
        match *self.record.lifecycle() {
            Lifecycle::Unclaimed | Lifecycle::Arrived { .. } => {}
            Lifecycle::Active => {
                self.name_store_wait();
                let provided = self.provide();
                let is_restarting = self.restart_all();
                if let Some(sandbox) = self.keep_sandbox(provided)
                    && !is_restarting
                {
                    self.run_containers(&sandbox, provided);
                }
                if provided && !is_restarting {
                    self.pull_ahead();
                }
                self.follow_resize();
                self.drive_kills();
                self.garbage_collect_containers();
            }
            Lifecycle::Stopping(_) | Lifecycle::Stopped(..) => {
                let at_rest = self.stop_containers();
                if at_rest && !self.holds_devices() {
                    self.record.finish_stopping();
                }
                if at_rest || self.record.lifecycle().is_stopped() {
                    self.release();
                }
            }
        }
    }

    fn watch_active_deadline(&mut self) {
        if !self.record.lifecycle().is_active() {
            return;
        }
        let Some(limit) = self.record.pod.spec().active_deadline_seconds else { return };
        let Some(started) = self.record.status.as_ref().and_then(|status| status.start_time.as_ref()) else { return };
        // A pod may have finished in time while no agent was looking.
        let undecided = self.record.freshness.seen && !self.record.has_finished();
        if self.outbox.due_or_wake_at(self.outbox.now.after(Some(started.0), seconds(limit))) && undecided {
            let termination = Termination::new(
                TerminationReason::DeadlineExceeded,
                "Pod was active on the node longer than the specified deadline",
            );
            self.event(Severity::Normal, termination.reason.as_str(), termination.message.clone());
            self.record.end(Cause::Killed(termination), self.record.pod.termination_grace(), self.outbox.moment());
        }
    }

    /// Asks for a step, and says whether it started just now.
    fn want(&mut self, step: Step, action: impl FnOnce() -> PodAction) -> bool {
        let PodRecord { pod, tasks, status_is_stale, .. } = &mut *self.record;
        let (routine, runtime_timeout) = (step.is_routine(), self.node.settings.runtime_timeout);
        let started = tasks.want(step, self.outbox, || {
            let action = action();
            let timeout = action.timeout(pod, runtime_timeout);
            (Work::Pod(pod.clone(), action), timeout)
        });
        *status_is_stale |= started && !routine;
        started
    }

    /// Asks for another sync at once, because this one has changed the record after the steps that read it.
    fn decide_again(&mut self) {
        self.outbox.wake_at(self.outbox.moment() + Duration::from_millis(1));
    }

    /// Names a wait, and returns the moment at which it began.
    fn wait(&mut self, wait: Wait) -> Moment {
        let earlier = self.record.waits.iter().find(|(each, _)| *each == wait);
        let since = earlier.map_or(self.outbox.moment(), |(_, since)| *since);
        let is_new = earlier.is_none();
        if !self.waits.iter().any(|(each, _)| *each == wait) {
            if is_new {
                self.log_wait(&wait);
            }
            self.waits.push((wait, since));
        }
        since
    }

    /// Names a wait, and says whether it has lasted for `delay`.
    fn wait_at_least(&mut self, wait: Wait, delay: Duration) -> bool {
        let since = self.wait(wait);
        self.outbox.due_or_wake_at(since + delay)
    }

    fn event(&mut self, severity: Severity, reason: &str, message: impl Into<String>) {
        self.outbox.event(Event::about_pod(&self.record.pod, severity, reason, message));
    }

    fn container_event(&mut self, container: &str, severity: Severity, reason: &str, message: impl Into<String>) {
        let pod = &self.record.pod;
        self.outbox.event(Event::about_pod(pod, severity, reason, message).in_container(pod, container));
    }
}
