//! A pod's recent past, kept within fixed bounds for `keeletctl explain`.

use std::time::Duration;

use keelet_model::control::Incident;
use keelet_model::{Timestamp, text::truncate};

use super::{PodRecord, PodSync, lifecycle::Phase, step::Step};
use crate::{Effect, Milestone, Moment, Now, time::between};

const MOST_SPANS: usize = 32;
const MOST_INCIDENTS: usize = 8;
const NOTABLE_READ: Duration = Duration::from_millis(100);
pub(super) const LONGEST_TEXT: usize = 256;

#[derive(Default)]
pub(crate) struct History {
    pub(super) spans: Vec<Span>,
    pub(super) incidents: Vec<Incident>,
    pub(super) pulling: Duration,
    /// Its start has been counted, or was an earlier agent's to count.
    pub(crate) start_counted: bool,
    /// The pod has had its one event about being blocked, and has not been settled since.
    pub(super) warned: bool,
}

pub(super) struct Span {
    pub(super) step: Step,
    pub(super) started: Moment,
    pub(super) ended: Moment,
    pub(super) succeeded: bool,
    pub(super) tries: u32,
}

impl History {
    pub(super) fn incident(&mut self, at: Timestamp, container: &str, what: String) {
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
    /// Whether the step is a part of the pod's start or stop, rather than housekeeping.
    pub(super) fn is_on_timeline(&self, step: &Step) -> bool {
        match step {
            Step::SetUpVolume(name) => !self.provisions.volumes.contains_key(name),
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
