//! Relieves a shortage with one remedy at a time, and measures the node again after each.
//!
//! A full disk first costs the dead containers, then the unused images, and only then a running pod.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    PodUid, Quantity,
    event::{Event, Severity},
    eviction::{Pressure, Signal, Threshold},
    usage::{NodeUsage, PodUsage, Supply},
};

use super::{is_evictable, rank};
use crate::{
    Core, Moment,
    node::NodeTask,
    pod::{
        PodRecord,
        lifecycle::{Lifecycle, Termination, TerminationReason},
    },
};

/// How long a clean-up may take before the next remedy is tried regardless. An evicted pod has its grace period too.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a disk eviction waits for the figures of every pod, since the one that is missing may be the culprit's.
const FIGURES_TIMEOUT: Duration = Duration::from_secs(20);
/// How long after the runtime first answers an eviction waits for every pod to have been inspected.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a round in which nothing could be done.
const REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Reclaim {
    /// What is being relieved.
    pressure: Option<Pressure>,
    step: Step,
    /// A measurement begun before this does not show what the last remedy achieved.
    settled_at: Moment,
    /// Since when the choice of a victim has been put off for want of figures.
    figures_missing_since: Option<Moment>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum Step {
    #[default]
    Idle,
    RemovingContainers {
        until: Moment,
    },
    /// If the next measurement still finds the disk short, images go.
    ContainersRemoved,
    RemovingImages,
    /// Nothing is left to clean, so if the next measurement still finds a shortage, a pod goes.
    Cleaned,
    MeasuringPods,
    Evicting {
        victim: PodUid,
        until: Moment,
    },
    Resting {
        until: Moment,
    },
}

/// Whether it has just ended, and its containers and `emptyDir` volumes will be gone or free to remove in a moment.
fn is_being_cleaned_up(record: &PodRecord, now: Moment) -> bool {
    let lifecycle = record.lifecycle();
    let has_content = !record.released.volumes || !record.observation.instances.is_empty();
    lifecycle.is_stopped() && has_content && lifecycle.ending().is_some_and(|it| now < it.since + CLEAN_UP_TIMEOUT)
}

impl Core {
    /// Notices that the remedy under way has run its course.
    pub(super) fn follow_remedy(&mut self) {
        let now = self.outbox.moment();
        let reclaim = &self.node.eviction.reclaim;
        let next = match &reclaim.step {
            &Step::RemovingContainers { until } => {
                // Pods go on finishing meanwhile.
                self.records.touch_where(PodRecord::reclaim_dead_containers);
                let is_busy =
                    |record: &PodRecord| record.has_reclaimed_containers() || is_being_cleaned_up(record, now);
                if now < until && self.records.iter().any(is_busy) {
                    return;
                }
                Step::ContainersRemoved
            }
            Step::RemovingImages if !self.node.images.is_reclaiming() => Step::Cleaned,
            Step::Evicting { victim, until } => {
                // A victim whose volumes will not go must not hold up the relief of another shortage.
                let is_overtaken = self.most_urgent().is_some_and(|it| Some(it.signal.pressure()) != reclaim.pressure);
                let is_done = |record: &PodRecord| {
                    let is_emptied = record.released.is_complete() && record.observation.is_empty();
                    is_emptied || (is_overtaken && record.lifecycle().is_stopped())
                };
                if now < *until && !self.records.get(victim).is_none_or(is_done) {
                    return;
                }
                Step::Idle
            }
            Step::Resting { until } if *until <= now => Step::Idle,
            _ => return,
        };
        let eviction = &mut self.node.eviction;
        eviction.reclaim.step = next;
        eviction.reclaim.settled_at = now;
        eviction.measure_soon();
    }

    /// Acts on a measurement of the node that `began` at that moment.
    pub(super) fn reclaim(&mut self, began: Moment) {
        let signal = self.most_urgent().map(|threshold| threshold.signal);
        let has_unseen_pods = self.is_recovering() && self.records.iter().any(|record| !record.freshness.seen);
        let reclaim = &mut self.node.eviction.reclaim;
        if began < reclaim.settled_at || matches!(reclaim.step, Step::Evicting { .. }) {
            return;
        }
        // So memory does not wait for a disk's slow remedies.
        if reclaim.pressure != signal.map(Signal::pressure) {
            *reclaim = Reclaim { pressure: signal.map(Signal::pressure), ..Reclaim::default() };
        }
        let Some(signal) = signal else { return };
        self.node.eviction.reclaim.step = match reclaim.step {
            // Their dead containers would be passed over, and a running pod would pay for it.
            Step::Idle if has_unseen_pods && signal.pressure() == Pressure::Disk => return,
            Step::Idle => {
                reclaim.figures_missing_since = None;
                let message = format!("Attempting to reclaim {}", signal.resource());
                self.outbox.event(Event::about_node(Severity::Warning, "EvictionThresholdMet", message));
                self.remove_dead_containers(signal)
            }
            Step::ContainersRemoved => self.remove_unused_images(signal),
            Step::Cleaned => self.measure_candidates(signal),
            _ => return,
        };
    }

    fn is_recovering(&self) -> bool {
        self.health.first_up.is_none_or(|first_up| self.outbox.moment() < first_up + RECOVERY_TIMEOUT)
    }

    fn remove_dead_containers(&mut self, signal: Signal) -> Step {
        if signal.pressure() != Pressure::Disk {
            return self.measure_candidates(signal);
        }
        let now = self.outbox.moment();
        // A container that would not go in an earlier round is not waited for again.
        let mut expects_relief = false;
        self.records.touch_where(|record| {
            let has_more = record.reclaim_dead_containers();
            expects_relief |= has_more || is_being_cleaned_up(record, now);
            has_more
        });
        if expects_relief {
            Step::RemovingContainers { until: now + CLEAN_UP_TIMEOUT }
        } else {
            self.remove_unused_images(signal)
        }
    }

    fn remove_unused_images(&mut self, signal: Signal) -> Step {
        if !self.node.eviction.usage.is_some_and(|usage| signal.is_eased_by_images(&usage)) {
            return self.measure_candidates(signal);
        }
        self.node.images.begin_reclaim();
        Step::RemovingImages
    }

    fn measure_candidates(&mut self, signal: Signal) -> Step {
        // The culprit may be a pod that the last agent started, and that this one has not found running yet.
        let is_unknown =
            |record: &PodRecord| matches!(record.lifecycle(), Lifecycle::Arrived { .. }) && !record.freshness.seen;
        if self.is_recovering() && self.records.iter().any(is_unknown) {
            return Step::Cleaned;
        }
        let pods = self.records.uids_where(is_evictable);
        if pods.is_empty() {
            return Step::Resting { until: self.outbox.moment() + REST };
        }
        let action = self.measure_pods(&pods, signal.pressure() == Pressure::Disk);
        let has_begun = self.want(NodeTask::MeasureCandidates(signal.pressure()), || action);
        if has_begun { Step::MeasuringPods } else { Step::Cleaned }
    }

    /// `usage` is empty if the measurement failed.
    pub(in crate::node) fn candidates_measured(&mut self, pressure: Pressure, usage: &BTreeMap<PodUid, PodUsage>) {
        let reclaim = &self.node.eviction.reclaim;
        if reclaim.step == Step::MeasuringPods && reclaim.pressure == Some(pressure) {
            let step = self.eviction_under_way().unwrap_or_else(|| self.evict_one(pressure, usage));
            self.node.eviction.reclaim.step = step;
        }
    }

    /// One that an earlier agent began may be all that it takes.
    pub(super) fn eviction_under_way(&self) -> Option<Step> {
        self.records.iter().filter(|record| record.lifecycle().is_under_way()).find_map(|record| {
            record.lifecycle().termination().filter(|termination| termination.reason == TerminationReason::Evicted)?;
            let until = record.lifecycle().ending()?.deadline + CLEAN_UP_TIMEOUT;
            (self.outbox.moment() < until).then(|| Step::Evicting { victim: record.uid().clone(), until })
        })
    }

    /// A pod without figures is never the victim. While there is one, another pod is the victim only if those with
    /// figures hold enough to end the shortage: otherwise they would all go, and for nothing.
    fn evict_one(&mut self, pressure: Pressure, usage: &BTreeMap<PodUid, PodUsage>) -> Step {
        let now = self.outbox.moment();
        let threshold = self.most_urgent().copied().filter(|threshold| threshold.signal.pressure() == pressure);
        let (Some(threshold), Some(node)) = (threshold, self.node.eviction.usage) else { return Step::Idle };
        let signal = threshold.signal;

        let mut measured = Vec::new();
        let mut unmeasured = 0;
        for record in self.records.iter().filter(|record| is_evictable(record)) {
            match usage.get(record.uid()).and_then(|usage| rank::used(usage, signal, &node)) {
                Some(used) => measured.push((record, used)),
                None => unmeasured += 1,
            }
        }
        if unmeasured > 0 {
            let since = *self.node.eviction.reclaim.figures_missing_since.get_or_insert(now);
            let has_waited = now.since(since) >= FIGURES_TIMEOUT;
            let held = measured.iter().map(|(_, used)| *used).fold(0, u64::saturating_add);
            let would_help = held >= shortfall(&threshold, &node);
            if has_waited && !would_help {
                tracing::warn!(signal = signal.name(), unmeasured, "evicting no pod, since some cannot be measured");
                return Step::Resting { until: now + REST };
            }
            // Memory and processes run out too fast to wait.
            if !would_help || (pressure == Pressure::Disk && !has_waited) {
                return Step::Cleaned;
            }
        }
        let Some((victim, used)) = rank::first(measured, signal) else { return Step::Idle };

        let mut message = format!("The node was low on resource: {}. ", signal.resource());
        if let Some(supply) = signal.supply(&node) {
            let limit = Quantity::from_bytes(threshold.below.of(supply.capacity));
            message += &format!("Threshold quantity: {limit}, available: {}. ", Quantity::from_bytes(supply.available));
        }
        message += &rank::describe(victim, used, signal);
        let most = if threshold.grace.is_some() { self.settings.eviction.max_pod_grace } else { Some(Duration::ZERO) };
        let grace = victim.pod.termination_grace().min(most.unwrap_or(Duration::MAX));
        let annotations = usage.get(victim.uid()).map(|usage| rank::annotations(&victim.pod, usage, signal));
        let victim = victim.uid().clone();
        let termination = Termination::disruption(TerminationReason::Evicted, message);
        self.evict(&victim, termination, grace, signal.name(), annotations.unwrap_or_default());
        Step::Evicting { victim, until: now + grace + CLEAN_UP_TIMEOUT }
    }
}

/// How much must be freed to be back at the threshold. It is at least 1.
fn shortfall(threshold: &Threshold, node: &NodeUsage) -> u64 {
    let Supply { available, capacity } = threshold.signal.supply(node).unwrap_or_default();
    threshold.below.of(capacity).saturating_sub(available).max(1)
}
