//! Judges memory by stalls, not by page cache: cache is reclaimed rather than evicted for, and thrashing evicts.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    PodUid,
    event::{Event, Severity},
    eviction::{Pressure, Signal, Threshold},
    text::duration,
    usage::{NodeUsage, PodStalls, PodUsage},
};

use super::{is_evictable, rank};
use crate::{
    Core, Moment, NodeAction,
    node::NodeTask,
    pod::lifecycle::{Termination, TerminationReason},
};

/// How often the node is measured at least.
pub(super) const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// Samples that are closer than this say little.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(900);
/// Pods share the node's stalls between them, so each counts as stalled at this part of the threshold.
const POD_SHARE: u32 = 4;

#[derive(Default)]
pub(super) struct Stalls {
    /// When the last sample was taken, and the running total of stalls then.
    last: Option<(Moment, Duration)>,
    /// Since when each sample has been above the threshold.
    since: Option<Moment>,
    /// Each pod's totals early in that time.
    baseline: Option<(Moment, BTreeMap<PodUid, PodStalls>)>,
}

impl Core {
    /// Has cache reclaimed, and says so, if the threshold is crossed only because recently used cache counts as used.
    pub(super) fn is_crossed_by_cache(&mut self, threshold: &Threshold, usage: &NodeUsage, was_crossed: bool) -> bool {
        if self.settings.eviction.stalls.is_none() || threshold.is_crossed(&usage.without_cache(), was_crossed) {
            return false;
        }
        let Some(supply) = threshold.signal.supply(usage) else { return false };
        // Twice the threshold, so that this is not needed again at once.
        let bytes = threshold.below.of(supply.capacity).saturating_mul(2).saturating_sub(supply.available);
        let of_pods = threshold.signal == Signal::AllocatableMemory;
        self.want(NodeTask::ReclaimCache, || NodeAction::ReclaimCache { of_pods, bytes });
        true
    }

    pub(super) fn watch_stalls(&mut self, usage: &NodeUsage) {
        let (Some(settings), Some(total)) = (self.settings.eviction.stalls, usage.pods_stalled) else { return };
        let (now, is_evicting) = (self.outbox.moment(), self.eviction_under_way().is_some());
        let stalls = &mut self.node.eviction.stalls;
        let (before, earlier_total) = *stalls.last.get_or_insert((now, total));
        if now.since(before) < SHORTEST_SAMPLE {
            return;
        }
        stalls.last = Some((now, total));
        let is_stalling = total.saturating_sub(earlier_total) >= now.since(before) / 100 * settings.percent.into();
        // What one eviction has achieved is seen before there is another.
        if !is_stalling || is_evicting {
            (stalls.since, stalls.baseline) = (None, None);
        } else if now.since(*stalls.since.get_or_insert(before)) >= settings.period || stalls.baseline.is_none() {
            let action = self.measure_pods(&self.records.uids_where(|record| record.holds_resources()), false);
            self.want(NodeTask::MeasureStalled, || action);
        }
    }

    pub(in crate::node) fn stalled_pods_measured(&mut self, usage: &BTreeMap<PodUid, PodUsage>) {
        let (now, stalls) = (self.outbox.moment(), &mut self.node.eviction.stalls);
        let (Some(settings), Some(_)) = (self.settings.eviction.stalls, stalls.since) else { return };
        let mut totals = usage.iter().filter_map(|(uid, pod)| Some((uid, pod.memory_stalls?)));
        let Some((then, baseline)) = stalls.baseline.take() else {
            stalls.baseline = Some((now, totals.map(|(uid, totals)| (uid.clone(), totals)).collect()));
            return;
        };
        stalls.since = None;
        let much = now.since(then) / 100 * settings.percent.into() / POD_SHARE;
        // A pod that thrashes against a limit of its own has asked for that, and no eviction would help it.
        let suffers = |(uid, later): (&PodUid, PodStalls)| {
            baseline.get(uid).is_some_and(|earlier| {
                later.limit_hits == earlier.limit_hits && later.time.saturating_sub(earlier.time) > much
            })
        };
        if !totals.any(suffers) || self.eviction_under_way().is_some() {
            return;
        }
        self.node.eviction.last_pressed.insert(Pressure::Memory, self.outbox.moment());
        let candidates = self.records.iter().filter(|record| is_evictable(record));
        // Idle cache is gone by now, so what a pod still holds is in use.
        let measured =
            candidates.filter_map(|record| Some((record, usage.get(record.uid())?.memory_stalls?.usage_bytes)));
        let Some((victim, used)) = rank::first(measured.collect(), Signal::Memory) else { return };
        let message = format!(
            "The node was low on resource: memory. For {}, pods were stalled on memory over {}% of the time. {}",
            duration(settings.period),
            settings.percent,
            rank::describe(victim, used, Signal::Memory)
        );
        let annotations = usage.get(victim.uid()).map(|usage| rank::annotations(&victim.pod, usage, Signal::Memory));
        let (victim, termination) =
            (victim.uid().clone(), Termination::disruption(TerminationReason::Evicted, message));
        self.outbox.event(Event::about_node(Severity::Warning, "EvictionThresholdMet", "Attempting to reclaim memory"));
        self.evict(&victim, termination, Duration::ZERO, "memory.stalls", annotations.unwrap_or_default());
    }
}
