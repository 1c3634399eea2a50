//! The work that one pod, or the node, has under way.
//!
//! A sync says what it wants, and this table decides whether that starts now. Every operation goes through it, so
//! nothing runs twice at once and nothing repeats without backing off: not even a call that keeps succeeding and
//! changes nothing.

use std::time::Duration;

use keelet_model::{Failure, launch::Queue};

use crate::{Effect, Moment, OpId, Work, outbox::Outbox, time::doubled};

/// How long after its back-off a step that nobody wants any more is remembered.
const MEMORY: Duration = Duration::from_secs(60);

/// Names one piece of work.
pub(crate) trait TaskKey: Clone + PartialEq {
    fn policy(&self) -> RetryPolicy;
}

#[derive(Clone, Copy)]
pub(crate) struct RetryPolicy {
    pub(crate) first_retry: Duration,
    pub(crate) longest_retry: Duration,
    /// How long it may go on once it is no longer wanted.
    pub(crate) cancel_after: Duration,
    /// One success should be enough, so a repeat backs off as a failure does.
    pub(crate) once: bool,
}

pub(crate) struct Task {
    running: Option<Running>,
    /// When it was first wanted.
    pub(crate) since: Moment,
    pub(crate) tries: u32,
    pub(crate) retry_at: Moment,
    pub(crate) failure: Option<Failure>,
    pub(crate) wanted: bool,
}

struct Running {
    op: OpId,
    since: Moment,
    unwanted_since: Option<Moment>,
    /// What it depends on changed while it ran, so its failure is already out of date.
    overtaken: bool,
    /// The queue in which it waits for its turn, and since when.
    queue: Option<Box<(Queue, Moment)>>,
    /// How long it has waited in the queues that it has left.
    queued_for: Duration,
}

pub(crate) struct Finished<K> {
    pub(crate) key: K,
    pub(crate) started: Moment,
    /// How much of its time it waited for its turn.
    pub(crate) queued_for: Duration,
    /// Whether its failure is worth a line in the log. Repeats are only counted.
    pub(crate) is_new_failure: bool,
}

/// A list, because it holds a handful.
pub(crate) struct Tasks<K>(Vec<(K, Task)>);

impl<K> Default for Tasks<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl Task {
    pub(crate) fn running_since(&self) -> Option<Moment> {
        self.running.as_ref().map(|running| running.since)
    }

    /// The queue in which it waits for its turn, and since when.
    pub(crate) fn queue(&self) -> Option<&(Queue, Moment)> {
        self.running.as_ref()?.queue.as_deref()
    }

    fn is_outdated(&self, now: Moment) -> bool {
        self.running.is_none() && !self.wanted && now >= self.retry_at + MEMORY
    }
}

impl<K: TaskKey> Tasks<K> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &Task)> {
        self.0.iter().map(|(key, task)| (key, task))
    }

    pub(crate) fn get(&self, key: &K) -> Option<&Task> {
        self.iter().find(|(each, _)| *each == key).map(|(_, task)| task)
    }

    /// The task that the operation is running for.
    pub(crate) fn key_of(&self, op: OpId) -> Option<&K> {
        self.iter().find(|(_, task)| task.running.as_ref().is_some_and(|it| it.op == op)).map(|(key, _)| key)
    }

    pub(crate) fn failure(&self, key: &K) -> Option<&Failure> {
        self.get(key)?.failure.as_ref()
    }

    pub(crate) fn is_running(&self, key: &K) -> bool {
        self.any_running(|each| each == key)
    }

    pub(crate) fn any_running(&self, which: impl Fn(&K) -> bool) -> bool {
        self.iter().any(|(key, task)| task.running.is_some() && which(key))
    }

    /// Begins a sync over the chosen tasks: each counts as unwanted until the sync asks for it.
    pub(crate) fn review(&mut self, which: impl Fn(&K) -> bool) {
        for (key, task) in &mut self.0 {
            if which(key) {
                task.wanted = false;
            }
        }
    }

    /// Starts the work unless it is running or backing off, and says whether it did.
    pub(crate) fn want(&mut self, key: K, outbox: &mut Outbox, work: impl FnOnce() -> (Work, Duration)) -> bool {
        let now = outbox.moment();
        if self.get(&key).is_none() {
            self.0.reserve_exact(1);
            let task = Task { running: None, since: now, tries: 0, retry_at: now, failure: None, wanted: true };
            self.0.push((key.clone(), task));
        }
        let Some((_, task)) = self.0.iter_mut().find(|(each, _)| *each == key) else { return false };
        task.wanted = true;
        if task.running.is_some() || !outbox.due_or_wake_at(task.retry_at) {
            return false;
        }
        let (work, timeout) = work();
        let op = outbox.start(work, timeout);
        task.running = Some(Running {
            op,
            since: now,
            unwanted_since: None,
            overtaken: false,
            queue: None,
            queued_for: Duration::ZERO,
        });
        true
    }

    /// Keeps wanting those of the chosen tasks that are running, and says whether there are any.
    pub(crate) fn carry_on(&mut self, which: impl Fn(&K) -> bool) -> bool {
        let mut any = false;
        for (key, task) in &mut self.0 {
            if task.running.is_some() && which(key) {
                task.wanted = true;
                any = true;
            }
        }
        any
    }

    /// Whether the task is backing off from a failure. If so it stays wanted.
    pub(crate) fn wait_out_backoff(&mut self, key: &K, outbox: &mut Outbox) -> bool {
        let Some((_, task)) = self.0.iter_mut().find(|(each, _)| each == key) else { return false };
        let waiting = task.running.is_none() && task.failure.is_some() && !outbox.due_or_wake_at(task.retry_at);
        task.wanted |= waiting;
        waiting
    }

    /// Whether the task is running or backing off, so that wanting it would not start it. If so it stays wanted.
    pub(crate) fn keep_until_due(&mut self, key: &K, outbox: &mut Outbox) -> bool {
        let Some((_, task)) = self.0.iter_mut().find(|(each, _)| each == key) else { return false };
        let busy = task.running.is_some() || !outbox.due_or_wake_at(task.retry_at);
        task.wanted |= busy;
        busy
    }

    /// The operation waits in this queue from now on, or in none.
    pub(crate) fn set_queue(&mut self, op: OpId, queue: Option<Queue>, now: Moment) {
        let mut running = self.0.iter_mut().filter_map(|(_, task)| task.running.as_mut());
        let Some(running) = running.find(|running| running.op == op) else { return };
        let since = running.queue.take().map_or(now, |queued| queued.1);
        match queue {
            Some(queue) => running.queue = Some(Box::new((queue, since))),
            None => running.queued_for += now.since(since),
        }
    }

    /// Ends a sync. Cancels what has gone unwanted for too long, and returns the keys of those.
    pub(crate) fn sweep(&mut self, outbox: &mut Outbox) -> Vec<K> {
        let (now, mut cancelled) = (outbox.moment(), Vec::new());
        self.0.retain_mut(|(key, task)| match &mut task.running {
            None => !task.is_outdated(now),
            Some(running) if task.wanted => {
                running.unwanted_since = None;
                true
            }
            Some(running) => {
                let expired =
                    outbox.due_or_wake_at(*running.unwanted_since.get_or_insert(now) + key.policy().cancel_after);
                if expired {
                    outbox.push(Effect::Cancel(running.op));
                    cancelled.push(key.clone());
                }
                !expired
            }
        });
        cancelled
    }

    /// Frees what the next sweep would forget. A settled pod may have none for days.
    pub(crate) fn shrink(&mut self, now: Moment) {
        self.0.retain(|(_, task)| !task.is_outdated(now));
        self.0.shrink_to_fit();
    }

    /// Cancels the task and forgets its back-off, so that it can be started afresh.
    pub(crate) fn abort(&mut self, key: &K, outbox: &mut Outbox) {
        if let Some(running) = self.get(key).and_then(|task| task.running.as_ref()) {
            outbox.push(Effect::Cancel(running.op));
        }
        self.0.retain(|(each, _)| each != key);
    }

    pub(crate) fn abort_all(&mut self, outbox: &mut Outbox) {
        for running in self.0.drain(..).filter_map(|(_, task)| task.running) {
            outbox.push(Effect::Cancel(running.op));
        }
    }

    /// Ends the back-off of the chosen tasks, because another try might now go differently.
    pub(crate) fn reset_backoff(&mut self, which: impl Fn(&K, Option<&Failure>) -> bool) {
        for (_, task) in self.0.iter_mut().filter(|(key, task)| which(key, task.failure.as_ref())) {
            match &mut task.running {
                Some(running) => running.overtaken = true,
                None if task.failure.is_some() => task.retry_at = task.since,
                None => {}
            }
        }
    }

    /// `None` if the operation was cancelled.
    pub(crate) fn finish(&mut self, op: OpId, now: Moment, failure: Option<&Failure>) -> Option<Finished<K>> {
        let index = self.iter().position(|(_, task)| task.running.as_ref().is_some_and(|running| running.op == op))?;
        let (key, task) = self.0.get_mut(index)?;
        let (key, running) = (key.clone(), task.running.take()?);
        let policy = key.policy();
        let delay = doubled(policy.first_retry, task.tries, policy.longest_retry);
        task.retry_at = if running.overtaken && failure.is_some() { now } else { now + delay };
        task.tries = task.tries.saturating_add(1);
        // A message can differ each time, by an id or a port, so even changed ones are thinned out.
        let is_new_failure =
            task.failure.is_none() || (task.failure.as_ref() != failure && task.tries.is_power_of_two());
        task.failure = failure.cloned();
        task.wanted = failure.is_some();
        if failure.is_none() && !policy.once {
            self.0.remove(index);
        }
        Some(Finished { key, started: running.since, queued_for: running.queued_for, is_new_failure })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NodeAction, time::seconds};

    impl TaskKey for bool {
        fn policy(&self) -> RetryPolicy {
            RetryPolicy { first_retry: seconds(1), longest_retry: seconds(8), cancel_after: seconds(5), once: *self }
        }
    }

    fn work() -> (Work, Duration) {
        (Work::Node(NodeAction::MeasureNode), seconds(1))
    }

    /// The seconds at which a task that is always wanted, and ends at once, is started.
    fn starts(once: bool, failure: Option<Failure>) -> Vec<i32> {
        let (mut tasks, mut outbox) = (Tasks::default(), Outbox::default());
        let started = |second: &i32| {
            outbox.now.moment = Moment(seconds(*second));
            tasks.want(once, &mut outbox, work);
            let Some(Effect::Start(op)) = outbox.pop() else { return false };
            tasks.finish(op.id, outbox.moment(), failure.as_ref()).is_some()
        };
        (0..32).filter(started).collect()
    }

    #[test]
    fn failures_and_fruitless_successes_back_off_alike() {
        assert_eq!(starts(false, Some(Failure::failed("no"))), [0, 1, 3, 7, 15, 23, 31]);
        assert_eq!(starts(true, None), [0, 1, 3, 7, 15, 23, 31]);
        assert_eq!(starts(false, None).len(), 32);
    }

    #[test]
    fn unwanted_work_is_cancelled_after_its_delay() {
        let (mut tasks, mut outbox) = (Tasks::default(), Outbox::default());
        tasks.want(true, &mut outbox, work);
        tasks.review(|_| true);
        assert!(tasks.sweep(&mut outbox).is_empty());
        outbox.now.moment = outbox.take_wake().unwrap();
        assert_eq!((tasks.sweep(&mut outbox), outbox.moment()), (vec![true], Moment(seconds(5))));
    }
}
