//! A record in words: what the pod waits for, since when, and what a person can do.

use std::time::Duration;

use keelet_model::control::{Explanation, PodSummary, Span, SpanOutcome, Waiting};
use keelet_model::{
    Role, Timestamp,
    event::Severity,
    launch::Queue,
    text::{duration, truncate},
};

use super::{
    PodRecord, PodSync, Wait,
    history::LONGEST_TEXT,
    lifecycle::{Cause, Lifecycle, Phase},
    step::Step,
};
use crate::{Moment, Now, tasks::Task};

/// A pod that has waited this long for one thing gets an event about it.
const BLOCKED: Duration = Duration::from_secs(60);
/// Background work is mentioned only once it has run for this long.
const SLOW: Duration = Duration::from_secs(5);

/// Who reads an explanation.
#[derive(Clone, Copy)]
enum Reader {
    /// Whoever runs `keeletctl` on the node.
    Operator,
    /// Whoever can read the pod's events, and is not to learn of other pods' images.
    PodOwner,
}

impl PodRecord {
    /// The steps that the pod is waiting on.
    fn pending_steps(&self, now: Moment) -> impl Iterator<Item = (&Step, &Task)> {
        self.tasks.iter().filter(move |(step, task)| {
            let slow = task.running_since().is_some_and(|since| now.since(since) >= SLOW);
            let in_play = task.wanted || task.running_since().is_some();
            in_play && !matches!(step, Step::Probe(..)) && (self.is_on_timeline(step) || task.failure.is_some() || slow)
        })
    }

    fn waiting_for(&self, reader: Reader, now: Now) -> Vec<Waiting> {
        let steps = self.pending_steps(now.moment).map(|(step, task)| match (task.queue(), reader) {
            (None, _) => self.describe_step(step, task, now),
            (Some((Queue::Pulls { .. }, since)), Reader::PodOwner) => {
                self.describe_wait(&Wait::Queue(Queue::Pulls { behind: Vec::new() }), *since, now)
            }
            (Some((queue, since)), _) => self.describe_wait(&Wait::Queue(queue.clone()), *since, now),
        });
        let mut all: Vec<_> =
            self.waits.iter().map(|(wait, since)| self.describe_wait(wait, *since, now)).chain(steps).collect();
        all.sort_by_key(|waiting| waiting.last_error.is_none());
        all
    }

    fn describe_wait(&self, wait: &Wait, since: Moment, now: Now) -> Waiting {
        let (container, retry) = match wait {
            Wait::CrashBackOff(name) => {
                (Some(name), self.container_record(name).and_then(|container_record| container_record.restart_at))
            }
            Wait::Probe(name, _) => (Some(name), None),
            _ => (None, None),
        };
        let incident = self.history.incidents.iter().rfind(|incident| Some(&incident.container) == container);
        Waiting {
            kind: wait.kind().into(),
            what: wait.what(),
            since: now.wall_at(since),
            failures: incident.map_or(0, |incident| incident.count),
            last_error: wait.detail().map(Into::into).or_else(|| incident.map(|incident| incident.what.clone())),
            next_retry: retry.map(|moment| now.wall_at(moment)),
            advice: wait.advice().map(Into::into),
        }
    }

    fn describe_step(&self, step: &Step, task: &Task, now: Now) -> Waiting {
        let (kind, actor, advice) = step.explanation();
        let idle = task.running_since().is_none();
        let what = match step {
            Step::Stop(name, id) if task.failure.is_none() => {
                let left = self.kills.get(id).map(|kill| kill.deadline.since(now.moment)).unwrap_or_default();
                format!("container {name} to exit; it is killed in {}", duration(Duration::from_secs(left.as_secs())))
            }
            _ => format!("{actor} to {step}"),
        };
        let fruitless = (idle && task.tries > 0).then(|| "the call succeeded, but nothing changed".to_owned());
        Waiting {
            kind: kind.into(),
            what,
            since: now.wall_at(task.since),
            failures: task.tries,
            last_error: task.failure.as_ref().map(|failure| failure.message.clone()).or(fruitless),
            next_retry: idle.then(|| now.wall_at(task.retry_at)),
            advice: Some(advice.into()),
        }
    }

    fn state(&self) -> &'static str {
        match self.lifecycle() {
            Lifecycle::Unclaimed => "Unclaimed",
            Lifecycle::Arrived { .. } => "Pending",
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

    pub(crate) fn summary(&self, now: Now) -> PodSummary {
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
            waiting_for: self.waiting_for(Reader::Operator, now),
        }
    }

    pub(crate) fn explain(&self, now: Now) -> Explanation {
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
            pod: self.summary(now),
            verdict: self
                .lifecycle()
                .termination()
                .map(|termination| format!("{}: {}", termination.reason, termination.message)),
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

impl Step {
    /// The kind of wait, who is being waited for, and what a person can do.
    fn explanation(&self) -> (&'static str, &'static str, &'static str) {
        use Step::*;
        const RUNTIME: &str = "the runtime";
        match self {
            SetUpVolume(_) => {
                ("Volume", "keelet", "Create or mend what the error names. The pod goes on as soon as it is there.")
            }
            TearDownVolumes | RemoveFiles => (
                "Volume",
                "keelet",
                "Find what keeps the mount busy, or look at its driver. Nothing is deleted through a mount.",
            ),
            EnsureCgroup | RemoveCgroup => (
                "Cgroup",
                "keelet",
                "Look for a process in uninterruptible sleep in the cgroup, and at systemd's journal.",
            ),
            PrepareClaims | UnprepareClaims => ("Claim", "the DRA driver", "Look at the driver's pod on this node."),
            ChooseDevices(_) | AllocateDevices(_) => {
                ("DevicePlugin", "the device plugin", "Look at the plugin's pod on this node.")
            }
            ReadRuntimeClass | ReadEnvSources(_) | WatchObjects => (
                "Object",
                "keelet",
                "Create what the error names, or check that the node reaches the API server: keeletctl doctor.",
            ),
            AllocateUserIds | ReleaseUserIds => {
                ("UserNamespace", "keelet", "Check the subordinate ids of the user kubelet: getsubids kubelet.")
            }
            FindLogins(_) => ("Image", "keelet", "Check the pull secrets and the credential providers."),
            RunSandbox | StopSandbox(_) | RemoveSandbox(_) => {
                ("Sandbox", RUNTIME, "Read the runtime's log. The network plugin is the usual cause.")
            }
            FindImage(_) | PullImage(_) => (
                "Image",
                RUNTIME,
                "Check the image's name, its pull secret and the registry. keeletctl retry pulls again now.",
            ),
            PostStart(..) | PreStop(..) => {
                ("Hook", "the container", "The hook has not returned. Look at what it runs.")
            }
            Stop(..) => ("Container", RUNTIME, "Delete the pod again with a shorter --grace-period to kill it sooner."),
            Create(..) | Start(..) => {
                ("Container", RUNTIME, "Mend what the error names, or else read the runtime's log.")
            }
            MeasureMemory(_) => ("Resize", "keelet", "Have the container free some memory, or raise the limit again."),
            Inspect | ResizeSandbox | Resize(_) | Move(_) | Probe(..) | Remove(..) => {
                ("Runtime", RUNTIME, "Read the runtime's log.")
            }
            WriteCheckpoint => ("Disk", "keelet", "Check that the root directory's filesystem is writable."),
            WriteStatus | DeleteObject | CreateMirror => {
                ("ApiServer", "keelet", "Check that the node reaches the API server: keeletctl doctor.")
            }
        }
    }
}

impl PodSync<'_> {
    pub(super) fn warn_if_blocked(&mut self) {
        let (record, now) = (&*self.record, self.outbox.now);
        // An outage of the runtime or the API server is the node's to report, not every running pod's.
        let settled = record.lifecycle().is_stopped() || record.phase() == Phase::Running;
        let waits = record.waits.iter().filter(|(wait, _)| !(settled && matches!(wait, Wait::Runtime(_))));
        let steps = record.pending_steps(now.moment).filter(|(step, _)| !step.calls_api());
        let Some(since) = waits.map(|(_, since)| *since).chain(steps.map(|(_, task)| task.since)).min() else {
            // A crash loop runs for a moment between its back-offs, and is still the same trouble.
            let steady = record.container_records.iter().all(|container_record| container_record.crash_streak() == 0);
            if steady && self.record.freshness.current {
                self.record.history.warned = false;
            }
            return;
        };
        if record.history.warned || record.lifecycle().is_unclaimed() || !self.outbox.due_or_wake_at(since + BLOCKED) {
            return;
        }
        let Some(Waiting { what, last_error, advice, .. }) =
            record.waiting_for(Reader::PodOwner, now).into_iter().next()
        else {
            return;
        };
        let error = last_error.map(|error| format!(" Last error: {error}.")).unwrap_or_default();
        let message =
            format!("For a minute the pod has been waiting for {what}.{error} {}", advice.unwrap_or_default());
        self.event(Severity::Warning, "Blocked", message.trim_end());
        self.record.history.warned = true;
    }
}
