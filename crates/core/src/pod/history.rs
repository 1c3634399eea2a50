//! A pod's recent past, kept within fixed bounds for `keeletctl explain`.

use std::time::Duration;

use keelet_model::control::Incident;
use keelet_model::{
    Timestamp,
    event::Severity,
    observation::Exit,
    resources::{self, MEMORY},
    text::truncate,
};

use super::{
    PodRecord, PodSync, Wait,
    lifecycle::{Cause, Lifecycle, Phase},
    step::Step,
};
use crate::{Effect, Milestone, Moment, Now, OpId, time::between};

const MOST_SPANS: usize = 32;
const MOST_INCIDENTS: usize = 8;
const NOTABLE_READ: Duration = Duration::from_millis(100);
/// A runtime's error has its cause at the end, after some 200 bytes of context.
pub(super) const LONGEST_TEXT: usize = 512;

#[derive(Default)]
pub(crate) struct History {
    pub(super) spans: Vec<Span>,
    pub(super) incidents: Vec<Incident>,
    /// There is something that the flight recorder has not been told of.
    pub(super) has_news: bool,
    /// Its annotations have changed since they were last checked.
    pub(super) has_new_opt_ins: bool,
    /// The time in which some pull was under way.
    pub(super) pulling: Duration,
    pub(super) last_pull_ended: Moment,
    /// Its start has been counted, or was an earlier agent's to count.
    pub(crate) start_counted: bool,
    /// The `Blocked` event that the pod has had since it was last settled.
    pub(super) blocked: Option<Severity>,
    /// What an operator may know of the pod's rejection, and its owner may not.
    pub(crate) verdict_detail: Option<String>,
    /// The pull secrets that could not be used for the latest pull.
    pub(super) unusable_secrets: Vec<String>,
    /// How often each kind of trouble has been met, by its kind and container, to keep repeats out of the log.
    repeats: Vec<(&'static str, String, u32)>,
}

/// What a pod is going through, between the times in which it is at rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Transition {
    /// Some container is to be started, for the first time or again.
    StartPod,
    /// Its containers are being stopped, or what it held is being given back.
    StopPod,
}

pub(super) struct Span {
    pub(super) step: Step,
    pub(super) started: Moment,
    pub(super) ended: Moment,
    pub(super) succeeded: bool,
    pub(super) tries: u32,
}

impl History {
    /// Counts one more of this trouble. Returns how many that makes if it is to be logged: the 1st, 2nd, 4th, 8th, …
    pub(super) fn count_for_log(&mut self, kind: &'static str, container: &str) -> Option<u32> {
        let earlier = self.repeats.iter().position(|(each, name, _)| *each == kind && name == container);
        let times = earlier.map_or(1, |index| self.repeats.remove(index).2.saturating_add(1));
        push_within(&mut self.repeats, (kind, container.to_owned(), times), MOST_SPANS);
        times.is_power_of_two().then_some(times)
    }

    pub(super) fn incident(&mut self, at: Timestamp, container: &str, what: String) {
        self.has_news = true;
        let what = truncate(what.trim_end(), LONGEST_TEXT).to_owned();
        let earlier = self.incidents.iter().position(|each| each.container == container && each.what == what);
        let count = earlier.map_or(1, |index| self.incidents.remove(index).count.saturating_add(1));
        push_within(&mut self.incidents, Incident { at, container: container.to_owned(), what, count }, MOST_INCIDENTS);
    }
}

fn push_within<T>(list: &mut Vec<T>, entry: T, most: usize) {
    if list.len() >= most {
        list.remove(0);
    }
    list.reserve_exact(1);
    list.push(entry);
}

impl PodRecord {
    /// Makes an incident of a container's exit. It is logged too, unless it is an earlier agent's news.
    pub(super) fn note_exit(&mut self, container: &str, exit: &Exit, is_news: bool, now: Now) {
        let mut what = format!("exited with code {} ({})", exit.code, exit.reason);
        if exit.is_oom_kill() {
            let own = self.pod.container(container).and_then(|(_, spec)| spec.resources.as_ref());
            let limits = [own, resources::pod_level(&self.pod)].map(|scope| resources::limit(scope, MEMORY));
            what += &match limits {
                [own, _] if !own.is_zero() => format!(", with a memory limit of {own}"),
                [_, whole] if !whole.is_zero() => format!(", with the pod's memory limit of {whole}"),
                _ => ", with no memory limit: the node ran short".to_owned(),
            };
        }
        // The message is left out of the log, since it can be the container's own output.
        let pod = self.pod.full_name();
        if is_news && exit.is_oom_kill() {
            if let Some(times) = self.history.count_for_log("OOM kill", container) {
                tracing::warn!(%pod, container, times, "a container {what}");
            }
        } else if is_news {
            tracing::debug!(%pod, container, "a container {what}");
        }
        if !exit.message.is_empty() {
            what += &format!(": {}", exit.message.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        self.history.incident(exit.finished_at.unwrap_or(now.wall), container, what);
    }

    pub(crate) fn transition(&self) -> Option<Transition> {
        match self.lifecycle() {
            Lifecycle::Unclaimed | Lifecycle::Arrived { .. } => None,
            Lifecycle::Active => (self.freshness.seen && self.has_idle_container()).then_some(Transition::StartPod),
            Lifecycle::Stopped(ending, _) if self.released.is_complete() && ending.cause != Cause::Deleted => {
                self.is_leaving().then_some(Transition::StopPod)
            }
            Lifecycle::Stopping(_) | Lifecycle::Stopped(..) => Some(Transition::StopPod),
        }
    }

    /// The name of the step that the operation carries out, and its description. A probe is no part of a transition.
    pub(crate) fn step_of(&self, op: OpId) -> Option<(&'static str, String)> {
        let step = self.tasks.key_of(op).filter(|step| !matches!(step, Step::Probe(..)))?;
        Some((step.into(), step.to_string()))
    }

    /// Whether the step is a part of the pod's start or stop, rather than housekeeping.
    pub(super) fn is_on_timeline(&self, step: &Step) -> bool {
        match step {
            Step::SetUpVolume(name) => !self.provisions.has_volume(name),
            step => !step.is_routine(),
        }
    }

    pub(super) fn note_span(&mut self, step: &Step, started: Moment, ended: Moment, succeeded: bool) {
        if !self.is_on_timeline(step) {
            return;
        }
        // A pod that waits for an image looks it up every few seconds. That is one span, and so are a step's retries.
        let is_lookup = |step: &Step| matches!(step, Step::FindImage(_));
        let polls = is_lookup(step) && self.history.spans.last().is_some_and(|last| is_lookup(&last.step));
        if succeeded && !polls {
            tracing::debug!(pod = %self.pod.full_name(), took = ?ended.since(started), "done: {step}");
        }
        self.history.has_news |= !polls;
        match self.history.spans.iter_mut().rfind(|span| span.step.is_same_work(step)) {
            Some(span) if polls || !span.succeeded => {
                span.ended = ended;
                span.succeeded = succeeded;
                span.tries = span.tries.saturating_add(1);
            }
            // Each try of a step has a read before it, which as a rule is answered from memory.
            _ if step.is_read() && succeeded && ended.since(started) < NOTABLE_READ => {}
            _ => {
                let span = Span { step: step.clone(), started, ended, succeeded, tries: 1 };
                push_within(&mut self.history.spans, span, MOST_SPANS);
            }
        }
    }
}

impl PodSync<'_> {
    /// Logs a wait that has just begun, if it is a failure of the pod's own. The node logs its outages once for all.
    pub(super) fn log_wait(&mut self, wait: &Wait) {
        let is_nodes = matches!(wait, Wait::Runtime(_) | Wait::Network(_) | Wait::NodeCgroups);
        let container = if let Wait::CrashBackOff(name) = wait { name.as_str() } else { "" };
        let pod = self.record.pod.full_name();
        if !wait.is_failure() || is_nodes {
            tracing::debug!(%pod, "waiting for {}", wait.what());
        } else if let Some(times) = self.record.history.count_for_log(wait.kind(), container) {
            let exit_code = self.record.container_record(container).and_then(|it| it.exit()).map(|exit| exit.code);
            tracing::warn!(%pod, times, exit_code, error = wait.detail(), "waiting for {}", wait.what());
        }
    }

    pub(super) fn note_milestones(&mut self) {
        let record = &*self.record;
        if record.history.start_counted || !record.lifecycle().is_active() || record.phase() != Phase::Running {
            return;
        }
        let Now { moment, wall } = self.outbox.now;
        let since_created = record.pod.meta().creation_timestamp.as_ref().map(|created| between(created.0, wall));
        let (took, pulling) = (moment.since(record.arrived), record.history.pulling);
        self.outbox.push(Effect::Milestone(Milestone::PodStarted { took, since_created, pulling }));
        self.record.history.start_counted = true;
    }
}
