//! Graceful node shutdown: pods are stopped group by group, lowest priority first.
//!
//! Drivers run in critical pods, so within its time a group also unmounts its volumes before the next is stopped.

use std::time::Duration;

use crate::{
    Core, Effect, Moment,
    pod::{
        Origin, PodRecord,
        lifecycle::{Cause, Termination, TerminationReason},
    },
};

/// How long the machine is kept up, once the pods have stopped, for their statuses to reach the API server.
const FINAL_STATUS_TIMEOUT: Duration = Duration::from_secs(3);
const RECHECK_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Shutdown {
    /// The index of the group that is being stopped, and since when.
    group: usize,
    since: Moment,
    announced: Moment,
    allowed: bool,
}

impl Core {
    pub(crate) fn on_shutdown(&mut self, begins: bool) {
        let since = self.outbox.moment();
        if begins {
            self.node.shutdown.get_or_insert(Shutdown { group: 0, since, announced: since, allowed: false });
        } else if self.node.shutdown.take().is_some() {
            // Controllers replace other pods, but nobody else would bring a static pod back.
            self.records.touch_where(|record| {
                let is_victim = record.lifecycle().ends_for(&TerminationReason::Terminated)
                    || record.lifecycle().ends_for(&TerminationReason::NodeShutdown);
                if is_victim && record.pod.is_static() && record.origin == Origin::Wanted {
                    record.origin = Origin::Withdrawn;
                    record.successor = Some(record.pod.clone());
                }
                is_victim
            });
        }
        self.node.touch();
    }

    pub(super) fn shut_down(&mut self) {
        let now = self.outbox.moment();
        let Some(shutdown) = self.node.shutdown.as_mut().filter(|shutdown| !shutdown.allowed) else { return };
        let groups = &self.settings.shutdown_groups;
        let group_of = |record: &PodRecord| groups.range(..=record.pod.priority()).count().saturating_sub(1);
        while let Some(period) = groups.values().nth(shutdown.group) {
            let deadline = shutdown.since + *period;
            let mut busy = false;
            self.records.touch_where(|record| {
                let in_group = group_of(record) == shutdown.group;
                let is_member = in_group && record.lifecycle().is_under_way();
                busy |= is_member || (in_group && record.needs_drivers());
                let is_due =
                    is_member && record.lifecycle().ending().is_none_or(|ending| ending.deadline > deadline.max(now));
                if is_due {
                    let termination = Termination::disruption(
                        TerminationReason::Terminated,
                        "Pod was terminated in response to imminent node shutdown.",
                    );
                    record.end(
                        Cause::Killed(termination),
                        deadline.since(now).min(record.pod.termination_grace()),
                        now,
                    );
                }
                is_due
            });
            if busy && !self.outbox.due_or_wake_at(deadline) {
                return;
            }
            shutdown.group += 1;
            shutdown.since = now;
        }
        if self.records.iter().all(PodRecord::is_reported)
            || self.outbox.due_or_wake_at(shutdown.since + FINAL_STATUS_TIMEOUT)
        {
            shutdown.allowed = true;
            self.outbox.push(Effect::AllowShutdown { announced: self.outbox.now.wall_at(shutdown.announced) });
        } else {
            self.outbox.wake_at(now + RECHECK_PERIOD);
        }
    }
}
