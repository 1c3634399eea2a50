//! Node pressure, and the pods that are evicted to relieve it.

mod rank;
mod reclaim;
mod stalls;
mod storage;

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    Pod, PodUid,
    event::{Annotations, Event, Severity},
    eviction::{Pressure, Threshold},
    items,
    node::Condition,
    resources::QosClass,
    usage::{NodeUsage, PodUsage},
};

use self::{reclaim::Reclaim, stalls::Stalls};
use super::NodeTask;
use crate::{
    Core, Effect, EvictionSettings, Milestone, Moment, NodeAction,
    pod::{
        PodRecord,
        lifecycle::{Cause, Termination, TerminationReason},
    },
};

/// How often the node is measured while no threshold is crossed, and while one is.
const CALM_PERIOD: Duration = Duration::from_secs(5);
const PRESSED_PERIOD: Duration = Duration::from_secs(1);
/// The least time between two measurements, however often the kernel raises the alarm.
const ALARM_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Eviction {
    pub(super) usage: Option<NodeUsage>,
    measured_at: Moment,
    measure_at: Moment,
    /// Since when each threshold has been crossed, by its index in the settings.
    crossed: BTreeMap<usize, Moment>,
    /// When each kind of pressure was last seen. Its condition stays set for the transition period after that.
    last_pressed: BTreeMap<Pressure, Moment>,
    reclaim: Reclaim,
    stalls: Stalls,
    check_storage_at: Moment,
}

impl EvictionSettings {
    /// The longest grace period that an earlier agent can have given a pod that it ended for this reason.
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

/// Critical pods are spared, and so is a pod that has done its work and only waits for its sidecars to stop.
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
        self.follow_remedy();
        if self.outbox.due_or_wake_at(self.node.eviction.measure_at) {
            self.want(NodeTask::MeasureNode, || NodeAction::MeasureNode);
        }
        self.check_storage_limits();
    }

    pub(super) fn node_measured(&mut self, usage: NodeUsage, began: Moment) {
        let now = self.outbox.moment();
        for (index, threshold) in self.settings.eviction.thresholds.clone().iter().enumerate() {
            let was_crossed = self.node.eviction.crossed.contains_key(&index);
            let is_crossed =
                threshold.is_crossed(&usage, was_crossed) && !self.is_crossed_by_cache(threshold, &usage, was_crossed);
            let eviction = &mut self.node.eviction;
            if is_crossed {
                eviction.crossed.entry(index).or_insert(now);
                eviction.last_pressed.insert(threshold.signal.pressure(), now);
            } else {
                eviction.crossed.remove(&index);
            }
        }
        let (eviction, transition) = (&mut self.node.eviction, self.settings.eviction.pressure_transition);
        eviction.last_pressed.retain(|_, last| *last == now || now.since(*last) < transition);
        let calm = if self.settings.eviction.stalls.is_some() { stalls::SAMPLE_PERIOD } else { CALM_PERIOD };
        let period = if eviction.crossed.is_empty() { calm } else { PRESSED_PERIOD };
        eviction.usage = Some(usage);
        eviction.measured_at = now;
        eviction.measure_at = now + period;
        self.reclaim(began);
        self.watch_stalls(&usage);
    }

    /// The threshold to act on: memory comes first, and a hard threshold before a soft one.
    fn most_urgent(&self) -> Option<&Threshold> {
        let due = self.node.eviction.crossed.iter().filter_map(|(index, since)| {
            let threshold = self.settings.eviction.thresholds.get(*index)?;
            (self.outbox.moment().since(*since) >= threshold.grace.unwrap_or_default()).then_some(threshold)
        });
        due.min_by_key(|threshold| (threshold.signal.pressure(), threshold.grace.is_some(), threshold.signal))
    }

    fn measure_pods(&self, pods: &[PodUid], disk: bool) -> NodeAction {
        NodeAction::MeasurePods { pods: pods.iter().filter_map(|uid| self.view(uid)).collect(), disk }
    }

    fn evict(
        &mut self,
        uid: &PodUid,
        termination: Termination,
        grace: Duration,
        signal: &'static str,
        annotations: Annotations,
    ) {
        let Some(record) = self.records.touch(uid) else { return };
        let event = Event::about_pod(&record.pod, Severity::Warning, "Evicted", termination.message.clone());
        self.outbox.event(Event { annotations, ..event });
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
            let action = self.measure_pods(&pods, true);
            self.want(NodeTask::MeasureStorage, || action);
        }
    }

    pub(super) fn enforce_storage_limits(&mut self, usage: &BTreeMap<PodUid, PodUsage>) {
        let node = self.node.eviction.usage.unwrap_or_default();
        for (uid, usage) in usage {
            let record = self.records.get(uid).filter(|record| is_evictable(record) && record.lifecycle().is_active());
            if let Some((signal, message)) = record.and_then(|record| storage::breach(&record.pod, usage, &node)) {
                let termination = Termination::new(TerminationReason::Evicted, message);
                self.evict(uid, termination, Duration::ZERO, signal, Annotations::new());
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
