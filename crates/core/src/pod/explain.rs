//! A record in words: what the pod waits for, since when, and what a person can do.

use std::time::Duration;

use keelet_model::control::{Explanation, PodSummary, Span, SpanOutcome, Waiting};
use keelet_model::{
    Role, Timestamp,
    launch::Queue,
    text::{duration, truncate},
};

use super::{
    PodRecord, Wait,
    cause::Diagnosis,
    history::LONGEST_TEXT,
    lifecycle::{Cause, Lifecycle, Phase},
    step::Step,
};
use crate::{Moment, Now, tasks::Task, time::between};

/// Background work is mentioned only once it has run for this long.
const SLOW: Duration = Duration::from_secs(5);

/// Who reads an explanation.
#[derive(Clone, Copy)]
pub(crate) enum Reader {
    /// Whoever runs `keeletctl` on the node.
    Operator,
    /// Whoever can read the pod's events or its log, and is not to learn of other pods.
    PodOwner,
}

impl PodRecord {
    /// The steps that the pod is waiting on.
    pub(super) fn pending_steps(&self, now: Moment) -> impl Iterator<Item = (&Step, &Task)> {
        self.tasks.iter().filter(move |(step, task)| {
            let slow = task.running_since().is_some_and(|since| now.since(since) >= SLOW);
            let in_play = task.wanted || task.running_since().is_some();
            in_play && !matches!(step, Step::Probe(..)) && (self.is_on_timeline(step) || task.failure.is_some() || slow)
        })
    }

    fn waiting_for(&self, reader: Reader, now: Now) -> Vec<Waiting> {
        let waits = self.waits.iter().map(|(wait, since)| self.describe_wait(wait, *since, now));
        let steps = self.pending_steps(now.moment).map(|(step, task)| self.describe_task(step, task, reader, now));
        let mut all: Vec<_> = waits.chain(steps).collect();
        all.sort_by_key(|waiting| waiting.last_error.is_none());
        all
    }

    pub(super) fn describe_task(&self, step: &Step, task: &Task, reader: Reader, now: Now) -> Waiting {
        match (task.queue(), reader) {
            (None, _) => self.describe_step(step, task, now),
            (Some((Queue::Pulls { .. }, since)), Reader::PodOwner) => {
                self.describe_wait(&Wait::Queue(Queue::Pulls { behind: Vec::new() }), *since, now)
            }
            (Some((queue, since)), _) => self.describe_wait(&Wait::Queue(queue.clone()), *since, now),
        }
    }

    pub(super) fn describe_wait(&self, wait: &Wait, since: Moment, now: Now) -> Waiting {
        let (container, retry) = match wait {
            Wait::CrashBackOff(name) => {
                (Some(name), self.container_record(name).and_then(|container_record| container_record.restart_at))
            }
            Wait::Probe(name, _) => (Some(name), None),
            _ => (None, None),
        };
        let incident = self.history.incidents.iter().rfind(|incident| Some(&incident.container) == container);
        let mut what = wait.what();
        if let Wait::RunsFromStore(last_contact) = wait {
            let age = Duration::from_secs(between(*last_contact, now.wall).as_secs());
            what += &format!(", which is {} old", duration(age));
        }
        Waiting {
            kind: wait.kind().into(),
            what,
            since: now.wall_at(since),
            failures: incident.map_or(0, |incident| incident.count),
            last_error: wait.detail().map(Into::into).or_else(|| incident.map(|incident| incident.what.clone())),
            next_retry: retry.map(|moment| now.wall_at(moment)),
            advice: wait.advice().map(Into::into),
        }
    }

    fn describe_step(&self, step: &Step, task: &Task, now: Now) -> Waiting {
        let Diagnosis { kind, what, advice } = self.diagnose(step, task.failure.as_ref());
        let idle = task.running_since().is_none();
        let what = match step {
            Step::Stop(name, id) if task.failure.is_none() => {
                let left = self.kills.get(id).map(|kill| kill.deadline.since(now.moment)).unwrap_or_default();
                format!("container {name} to exit; it is killed in {}", duration(Duration::from_secs(left.as_secs())))
            }
            _ => what,
        };
        let fruitless = (idle && task.tries > 0).then(|| "the call succeeded, but nothing changed".to_owned());
        let mut last_error = task.failure.as_ref().map(|failure| failure.message.clone()).or(fruitless);
        if let (Step::PullImage(_), Some(error), [_, ..]) = (step, &mut last_error, &*self.history.unusable_secrets) {
            *error +=
                &format!("; these pull secrets are missing or unusable: {}", self.history.unusable_secrets.join(", "));
        }
        Waiting {
            kind: kind.into(),
            what,
            since: now.wall_at(task.since),
            failures: task.tries,
            last_error,
            next_retry: idle.then(|| now.wall_at(task.retry_at)),
            advice: Some(advice.into()),
        }
    }

    fn state(&self) -> &'static str {
        match self.lifecycle() {
            Lifecycle::Unclaimed => "Unclaimed",
            Lifecycle::Arrived { .. } => "Pending",
            Lifecycle::Active if self.waits.iter().any(|(wait, _)| matches!(wait, Wait::CrashBackOff(_))) => {
                "CrashLoopBackOff"
            }
            Lifecycle::Active if self.phase() == Phase::Pending => "Starting",
            Lifecycle::Active => "Running",
            Lifecycle::Stopped(..) if self.is_erased() => "Deleted",
            Lifecycle::Stopped(ending, phase) if !self.is_leaving() && ending.cause != Cause::Deleted => phase.as_str(),
            Lifecycle::Stopping(_) | Lifecycle::Stopped(..) => "Terminating",
        }
    }

    /// A static pod has no creation time, and arrives anew in each agent, so its oldest sandbox stands in.
    fn created_at(&self, now: Now) -> Timestamp {
        if let Some(created) = &self.pod.meta().creation_timestamp {
            return created.0;
        }
        self.observation.sandboxes.iter().map(|sandbox| sandbox.created_at).fold(now.wall_at(self.arrived), Ord::min)
    }

    pub(crate) fn summary(&self, reader: Reader, now: Now) -> PodSummary {
        let lasting = || self.containers().filter(|(role, ..)| matches!(role, Role::Sidecar | Role::App));
        PodSummary {
            namespace: self.pod.namespace().into(),
            name: self.pod.name().into(),
            uid: self.uid().clone(),
            source: self.pod.source(),
            state: self.state().into(),
            ready_containers: lasting().filter(|(_, spec, container_record)| container_record.is_ready(spec)).count(),
            containers: lasting().count(),
            restarts: lasting()
                .filter_map(|(_, _, container_record)| container_record.latest.as_ref())
                .fold(0, |sum, instance| instance.attempt.saturating_add(sum)),
            since: self.created_at(now),
            waiting_for: self.waiting_for(reader, now),
        }
    }

    /// Why the node ended or refused the pod, whether this agent did or an earlier one.
    fn verdict(&self, reader: Reader) -> Option<String> {
        if let Some(termination) = self.lifecycle().termination() {
            let detail = match (&self.history.verdict_detail, reader) {
                (Some(detail), Reader::Operator) => format!(" ({detail})"),
                _ => String::new(),
            };
            return Some(format!("{}: {}{detail}", termination.reason, termination.message));
        }
        if !matches!(self.lifecycle().cause(), Some(Cause::Reported(_))) {
            return None;
        }
        let status = &self.api_object.as_ref()?.status;
        Some(format!("{}: {}", status.reason.as_ref()?, status.message.as_deref().unwrap_or_default()))
    }

    pub(crate) fn explain(&self, reader: Reader, now: Now) -> Explanation {
        let span = |step: String, started: Moment, ended: Moment, outcome, tries| Span {
            step,
            started_at: now.wall_at(started),
            millis: ended.since(started).as_millis().try_into().unwrap_or(u64::MAX),
            outcome,
            tries,
        };
        let past = self.history.spans.iter().map(|past| {
            let outcome = if past.succeeded { SpanOutcome::Done } else { SpanOutcome::Failed };
            span(
                truncate(&past.step.to_string(), LONGEST_TEXT).to_owned(),
                past.started,
                past.ended,
                outcome,
                past.tries,
            )
        });
        let running = self.pending_steps(now.moment).filter_map(|(step, task)| {
            Some(span(step.to_string(), task.running_since()?, now.moment, SpanOutcome::Running, 1))
        });
        let mut timeline: Vec<_> = past.chain(running).collect();
        timeline.sort_by_key(|span| span.started_at);
        Explanation {
            pod: self.summary(reader, now),
            verdict: self.verdict(reader),
            timeline,
            incidents: self.history.incidents.clone(),
        }
    }

    /// Ends every back-off of the pod, and says what each was for.
    pub(crate) fn retry(&mut self, now: Now) -> Vec<String> {
        let backing_off =
            self.waiting_for(Reader::Operator, now).into_iter().filter(|waiting| waiting.next_retry.is_some());
        let ended = backing_off.map(|waiting| waiting.what).collect();
        self.tasks.reset_backoff(|_, failure| failure.is_some());
        for container_record in &mut self.container_records {
            if let Some(moment) = &mut container_record.restart_at {
                *moment = now.moment;
            }
        }
        ended
    }
}
