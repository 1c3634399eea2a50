//! Node pressure, and the pods that are evicted to relieve it.

mod rank;
mod storage;

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    Pod, PodUid, Quantity,
    event::{Event, Severity},
    eviction::{Pressure, Threshold},
    items,
    node::Condition,
    resources::QosClass,
    usage::{NodeUsage, PodUsage},
};

use super::NodeTask;
use crate::{
    Core, Effect, EvictionSettings, Milestone, Moment, NodeAction,
    pod::{
        PodRecord,
        lifecycle::{Cause, Termination, TerminationReason},
    },
};

const CALM_PERIOD: Duration = Duration::from_secs(5);
const PRESSED_PERIOD: Duration = Duration::from_secs(1);
/// The least time between two measurements, however often the kernel raises the alarm.
const ALARM_PERIOD: Duration = Duration::from_millis(100);
/// How long after its grace period an evicted pod gets to give everything back, before the next is chosen regardless.
const CLEAN_UP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Eviction {
    pub(super) usage: Option<NodeUsage>,
    measured_at: Moment,
    measure_at: Moment,
    /// Since when each threshold has been crossed, by its index in the settings.
    crossed: BTreeMap<usize, Moment>,
    last_pressed: BTreeMap<Pressure, Moment>,
    reclaim: ReclaimStep,
    /// A measurement begun before this does not show what the last relief achieved.
    settled_at: Moment,
    check_storage_at: Moment,
}

/// One remedy at a time, each followed by a fresh measurement.
#[derive(Default, PartialEq)]
enum ReclaimStep {
    #[default]
    None,
    RemovingImages,
    /// The images have been dealt with, so a disk that is still short costs a pod.
    ImagesRemoved,
    Choosing,
    Evicting {
        victim: PodUid,
        until: Moment,
    },
}

impl EvictionSettings {
    /// The most grace that a pod can have been given with this termination reason, for an agent that finds it already passed.
    pub(crate) fn most_grace(&self, termination: &Termination) -> Duration {
        let has_soft = self.thresholds.iter().any(|threshold| threshold.grace.is_some());
        match termination.reason {
            TerminationReason::Evicted if has_soft => self.max_pod_grace.unwrap_or(Duration::MAX),
            TerminationReason::Evicted => Duration::ZERO,
            _ => Duration::MAX,
        }
    }
}

impl Eviction {
    pub(super) fn measure_soon(&mut self) {
        self.measure_at = self.measure_at.min(self.measured_at + ALARM_PERIOD);
    }
}

/// A pod whose phase is decided is not: its work is done, and only its sidecars are still stopping.
fn is_evictable(record: &PodRecord) -> bool {
    record.holds_resources()
        && !record.pod.is_critical()
        && matches!(record.lifecycle().cause(), None | Some(Cause::Deleted))
}

impl Core {
    pub(crate) fn on_memory_alarm(&mut self) {
        self.node.eviction.measure_soon();
        self.node.touch();
    }

    pub(super) fn watch_pressure(&mut self) {
        let (now, eviction) = (self.outbox.moment(), &mut self.node.eviction);
        let next = match &eviction.reclaim {
            ReclaimStep::RemovingImages if !self.node.images.is_reclaiming() => Some(ReclaimStep::ImagesRemoved),
            ReclaimStep::Evicting { victim, until } => {
                let is_emptied = |record: &PodRecord| record.released.is_complete() && record.observation.is_empty();
                (self.records.get(victim).is_none_or(is_emptied) || *until <= now).then_some(ReclaimStep::None)
            }
            _ => None,
        };
        if let Some(next) = next {
            (eviction.reclaim, eviction.settled_at) = (next, now);
            eviction.measure_soon();
        }
        if self.outbox.due_or_wake_at(eviction.measure_at) {
            self.want(NodeTask::MeasureNode, || NodeAction::MeasureNode);
        }
        self.check_storage_limits();
    }

    pub(super) fn node_measured(&mut self, usage: NodeUsage, began: Moment) {
        let (now, eviction) = (self.outbox.moment(), &mut self.node.eviction);
        for (index, threshold) in self.settings.eviction.thresholds.iter().enumerate() {
            if threshold.is_crossed(&usage, eviction.crossed.contains_key(&index)) {
                eviction.crossed.entry(index).or_insert(now);
                eviction.last_pressed.insert(threshold.signal.pressure(), now);
            } else {
                eviction.crossed.remove(&index);
            }
        }
        let transition = self.settings.eviction.pressure_transition;
        eviction.last_pressed.retain(|_, last| *last == now || now.since(*last) < transition);
        let period = if eviction.crossed.is_empty() { CALM_PERIOD } else { PRESSED_PERIOD };
        (eviction.usage, eviction.measured_at, eviction.measure_at) = (Some(usage), now, now + period);
        if began >= eviction.settled_at && matches!(eviction.reclaim, ReclaimStep::None | ReclaimStep::ImagesRemoved) {
            self.reclaim();
        }
    }

    /// The threshold to act on: memory comes first, and a hard threshold before a soft one.
    fn most_urgent(&self) -> Option<&Threshold> {
        let due = self.node.eviction.crossed.iter().filter_map(|(index, since)| {
            let threshold = self.settings.eviction.thresholds.get(*index)?;
            (self.outbox.moment().since(*since) >= threshold.grace.unwrap_or_default()).then_some(threshold)
        });
        due.min_by_key(|threshold| (threshold.signal.pressure(), threshold.grace.is_some(), threshold.signal))
    }

    fn reclaim(&mut self) {
        let images_removed = std::mem::take(&mut self.node.eviction.reclaim) == ReclaimStep::ImagesRemoved;
        let Some(signal) = self.most_urgent().map(|threshold| threshold.signal) else { return };
        let disk = signal.pressure() == Pressure::Disk;
        if !images_removed {
            let message = format!("Attempting to reclaim {}", signal.resource());
            self.outbox.event(Event::about_node(Severity::Warning, "EvictionThresholdMet", message));
        }
        let pods = self.records.uids_where(is_evictable);
        if !images_removed && self.node.eviction.usage.is_some_and(|usage| signal.is_eased_by_images(&usage)) {
            self.node.images.begin_reclaim();
            self.node.eviction.reclaim = ReclaimStep::RemovingImages;
        } else if pods.is_empty() {
            // Nothing can be done, so there is no hurry.
            self.node.eviction.settled_at = self.outbox.moment() + 2 * CALM_PERIOD;
        } else if self.want(NodeTask::MeasureCandidates, || NodeAction::MeasurePods { pods, disk }) {
            self.node.eviction.reclaim = ReclaimStep::Choosing;
        }
    }

    /// One that an earlier agent began may be all that it takes.
    fn eviction_under_way(&self) -> Option<ReclaimStep> {
        self.records.iter().filter(|record| record.lifecycle().is_under_way()).find_map(|record| {
            record.lifecycle().termination().filter(|termination| termination.reason == TerminationReason::Evicted)?;
            let until = record.lifecycle().ending()?.deadline + CLEAN_UP;
            (self.outbox.moment() < until).then(|| ReclaimStep::Evicting { victim: record.uid().clone(), until })
        })
    }

    pub(super) fn evict_one(&mut self, usage: &BTreeMap<PodUid, PodUsage>) {
        if let Some(reclaim) = self.eviction_under_way() {
            self.node.eviction.reclaim = reclaim;
            return;
        }
        self.node.eviction.reclaim = ReclaimStep::None;
        let (Some(threshold), Some(node)) = (self.most_urgent(), &self.node.eviction.usage) else { return };
        let candidates = self.records.iter().filter(|record| is_evictable(record));
        let Some(victim) = rank::first(candidates, usage, threshold.signal, node) else { return };
        let (signal, uid) = (threshold.signal, victim.uid().clone());
        let mut message = format!("The node was low on resource: {}. ", signal.resource());
        if let Some(supply) = signal.supply(node) {
            let (limit, available) =
                (Quantity::from_bytes(threshold.below.of(supply.capacity)), Quantity::from_bytes(supply.available));
            message += &format!("Threshold quantity: {limit}, available: {available}. ");
        }
        message += &rank::describe(victim, usage.get(&uid), signal, node);
        let most = if threshold.grace.is_some() { self.settings.eviction.max_pod_grace } else { Some(Duration::ZERO) };
        let grace = victim.pod.termination_grace().min(most.unwrap_or(Duration::MAX));
        self.evict(&uid, Termination::disruption(TerminationReason::Evicted, message), grace, signal.name());
        self.node.eviction.reclaim =
            ReclaimStep::Evicting { victim: uid, until: self.outbox.moment() + grace + CLEAN_UP };
    }

    fn evict(&mut self, uid: &PodUid, termination: Termination, grace: Duration, signal: &'static str) {
        let Some(record) = self.records.touch(uid) else { return };
        tracing::warn!(pod = %record.pod.full_name(), signal, "evicting: {}", termination.message);
        self.outbox.event(Event::about_pod(&record.pod, Severity::Warning, "Evicted", termination.message.clone()));
        self.outbox.push(Effect::Milestone(Milestone::Evicted { signal }));
        record.end(Cause::Killed(termination), grace, self.outbox.moment());
    }

    fn check_storage_limits(&mut self) {
        let Some(period) = self.settings.eviction.storage_check_period else { return };
        if !self.outbox.due_or_wake_at(self.node.eviction.check_storage_at) {
            return;
        }
        self.node.eviction.check_storage_at = self.outbox.moment() + period;
        self.outbox.wake_at(self.node.eviction.check_storage_at);
        let pods = self.records.uids_where(|record| is_evictable(record) && storage::has_limits(&record.pod));
        if !pods.is_empty() {
            self.want(NodeTask::MeasureStorage, || NodeAction::MeasurePods { pods, disk: true });
        }
    }

    pub(super) fn enforce_storage_limits(&mut self, usage: &BTreeMap<PodUid, PodUsage>) {
        for (uid, usage) in usage {
            let record = self.records.get(uid).filter(|record| is_evictable(record) && record.lifecycle().is_active());
            if let Some((signal, message)) = record.and_then(|record| storage::breach(&record.pod, usage)) {
                self.evict(uid, Termination::new(TerminationReason::Evicted, message), Duration::ZERO, signal);
            }
        }
    }

    pub(super) fn pressure_conditions(&self) -> Vec<Condition> {
        Pressure::ALL.map(|pressure| pressure.condition(self.node.eviction.last_pressed.contains_key(&pressure))).into()
    }

    /// A node under pressure takes critical pods, and under memory pressure alone any that has asked for memory or CPU.
    pub(super) fn pressure_rejection(&self, pod: &Pod) -> Option<Termination> {
        let pressed: Vec<_> = self.node.eviction.last_pressed.keys().copied().collect();
        let taint = keelet_model::api::Taint {
            key: "node.kubernetes.io/memory-pressure".into(),
            effect: "NoSchedule".into(),
            ..Default::default()
        };
        let tolerant = items(&pod.spec().tolerations).iter().any(|each| super::admission::tolerates(each, &taint));
        let bearable = pressed == [Pressure::Memory] && (tolerant || QosClass::of(pod) != QosClass::BestEffort);
        if pressed.is_empty() || bearable || pod.is_critical() {
            return None;
        }
        let names: Vec<_> = pressed.iter().map(|pressure| pressure.condition(true).kind).collect();
        Some(Termination::new(TerminationReason::Evicted, format!("The node had condition: [{}]. ", names.join(" "))))
    }
}
