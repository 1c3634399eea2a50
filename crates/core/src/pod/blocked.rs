//! The `Blocked` event, for a pod that has waited for a minute. It is a warning only if something has failed.

use std::time::Duration;

use keelet_model::{control::Waiting, event::Severity, probe::ProbeKind};

use super::{PodRecord, PodSync, Wait, explain::Reader, lifecycle::Phase, step::Step};
use crate::{Moment, Now, tasks::Task};

const BLOCKED: Duration = Duration::from_secs(60);

/// One thing that holds a pod up.
enum Holdup<'a> {
    Wait(&'a Wait, Moment),
    Step(&'a Step, &'a Task),
}

impl Holdup<'_> {
    fn since(&self) -> Moment {
        match self {
            Self::Wait(_, since) => *since,
            Self::Step(_, task) => task.since,
        }
    }
}

impl PodRecord {
    /// An outage of the runtime or the API server is left out: that is the node's to report, not every running pod's.
    fn holdups(&self, now: Moment) -> impl Iterator<Item = Holdup<'_>> {
        let is_outage = |wait: &Wait| match wait {
            Wait::Runtime(_) => self.lifecycle().is_stopped() || self.phase() == Phase::Running,
            wait => matches!(wait, Wait::RunsFromStore(_)),
        };
        let waits = self.waits.iter().filter(move |(wait, _)| !is_outage(wait));
        let steps = self.pending_steps(now).filter(|(step, _)| !step.calls_api());
        waits.map(|(wait, since)| Holdup::Wait(wait, *since)).chain(steps.map(|(step, task)| Holdup::Step(step, task)))
    }

    fn is_failure(&self, holdup: &Holdup<'_>) -> bool {
        match holdup {
            Holdup::Step(_, task) => task.tries > 0,
            // A startup probe is expected to fail until the application is up.
            Holdup::Wait(Wait::Probe(name, kind), _) => {
                *kind != ProbeKind::Startup && self.container_record(name).is_some_and(|it| it.probes.is_failing(*kind))
            }
            Holdup::Wait(wait, _) => wait.is_failure(),
        }
    }

    fn describe(&self, holdup: &Holdup<'_>, now: Now) -> Waiting {
        match holdup {
            Holdup::Wait(wait, since) => self.describe_wait(wait, *since, now),
            Holdup::Step(step, task) => self.describe_task(step, task, Reader::PodOwner, now),
        }
    }
}

impl PodSync<'_> {
    /// A pod gets one event for a long wait, and one more if that turns into a failure.
    pub(super) fn report_if_blocked(&mut self) {
        let (record, now) = (&*self.record, self.outbox.now);
        let worst = record.holdups(now.moment).min_by_key(|holdup| (!record.is_failure(holdup), holdup.since()));
        let Some(worst) = worst else {
            // A crash loop runs for a moment between its back-offs, and is still the same trouble.
            let steady = record.container_records.iter().all(|container_record| container_record.crash_streak() == 0);
            if steady && record.freshness.current {
                self.record.history.blocked = None;
            }
            return;
        };
        let severity = if record.is_failure(&worst) { Severity::Warning } else { Severity::Normal };
        let is_news = record.history.blocked.is_none_or(|sent| sent == Severity::Normal && severity != sent);
        if !is_news || record.lifecycle().is_unclaimed() || !self.outbox.due_or_wake_at(worst.since() + BLOCKED) {
            return;
        }
        let Waiting { what, last_error, advice, .. } = record.describe(&worst, now);
        let error = last_error.map(|error| format!(" Last error: {error}.")).unwrap_or_default();
        let message =
            format!("For a minute the pod has been waiting for {what}.{error} {}", advice.unwrap_or_default());
        self.event(severity, "Blocked", message.trim_end());
        self.record.history.blocked = Some(severity);
    }
}
