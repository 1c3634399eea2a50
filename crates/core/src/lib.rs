//! Every decision that keelet makes: admission, life cycle, back-off, probe results, status, eviction and garbage
//! collection.
//!
//! It owns one record for each pod, and no task, channel or file. It may not do I/O, read a clock or draw a random
//! number, which lets the simulator drive this same code. [`Core`] says how to call it.
//!
//! Only a pod whose record changed, or whose timer is due, is synced. `pod` holds the decisions about one pod, and
//! `node` those that weigh several.

#![forbid(unsafe_code)]

mod effect;
mod input;
mod isolation;
mod node;
mod outbox;
mod pod;
pub mod pod_fields;
mod query;
mod records;
mod requests;
mod settings;
mod tasks;
mod time;

use std::{
    collections::{BTreeSet, VecDeque},
    net::IpAddr,
};

use keelet_model::control::Explanation;
use keelet_model::{Failure, PodUid, Source, node::NodeObject};
use keelet_placement::Placer;

pub use self::{
    effect::{ContainerLog, ContainerTarget, Effect, Milestone, NodeAction, NodeState, Op, OpId, PodAction, Work},
    input::{Input, Outcome},
    pod::{PodCheckpoint, Transition, size::PodSize},
    settings::{
        CoreSettings, EvictionSettings, ImageSettings, OfflineSettings, Recovery, ResourcesByPod, StallSettings,
    },
    time::{Moment, Now},
};
use self::{
    node::{Node, health::Health},
    outbox::Outbox,
    pod::{NodeView, PodSync, Wait},
    records::PodRecords,
};

/// The state of the node and its pods, and the decisions that follow from it.
///
/// # Calling it
///
/// 1. Hand each [`Input`] to [`handle`](Self::handle), with a [`Now`] whose `moment` never goes back. No call blocks.
/// 2. After [`new`](Self::new), `handle` and [`retry`](Self::retry), call [`poll_effect`](Self::poll_effect) until it
///    returns `None`, and carry the effects out in that order.
/// 3. Answer each [`Effect::Start`] with exactly one [`Input::Done`], by the operation's timeout at the latest. One
///    that [`Effect::Cancel`] has named needs no answer. Operations may run side by side and end in any order.
/// 4. Then ask for [`next_deadline`](Self::next_deadline), and send [`Input::Tick`] if nothing else has come by then.
///    An early or needless tick is harmless.
///
/// There is nothing to call at exit: the next agent recovers from [`Recovery`], the runtime and the API server.
pub struct Core {
    settings: CoreSettings,
    records: PodRecords,
    node: Node,
    health: Health,
    placer: Placer,
    outbox: Outbox,
    object: Option<NodeObject>,
    host_ips: Vec<IpAddr>,
    /// The sources that have said which pods they have. Nothing of a pod is removed before its source has.
    synced: BTreeSet<Source>,
    /// What an earlier agent left about pods that have no record yet.
    recovery: Recovery,
    /// The final explanations of pods whose records are gone, oldest first.
    departed: VecDeque<Explanation>,
}

impl Core {
    /// Begins with a record for each pod that `recovery` names.
    pub fn new(settings: CoreSettings, mut recovery: Recovery, now: Now) -> Self {
        let mut core = Self {
            settings,
            records: PodRecords::default(),
            node: Node::default(),
            health: Health::default(),
            placer: std::mem::take(&mut recovery.placer),
            outbox: Outbox::default(),
            object: None,
            host_ips: Vec::new(),
            synced: BTreeSet::new(),
            recovery,
            departed: VecDeque::new(),
        };
        core.outbox.now = now;
        let Recovery { pod_checkpoints, allocated, actuated, .. } = &core.recovery;
        let on_disk = pod_checkpoints.keys().chain(allocated.keys()).chain(actuated.keys());
        let traces: Vec<PodUid> = on_disk.cloned().chain(core.placer.pods()).collect();
        for uid in &traces {
            core.discover(uid);
        }
        core.node.touch();
        core.settle();
        core
    }

    /// Takes in one input, and decides all that follows from it.
    pub fn handle(&mut self, now: Now, input: Input) {
        self.outbox.now = now;
        match input {
            Input::Tick => {}
            Input::Pods(update) => self.on_pod_update(update),
            Input::Manifests(source, pods) => self.on_static_pods(source, pods),
            Input::Runtime(update) => self.on_runtime_update(update),
            Input::Node(object) if object.is_stored => {
                self.settings.pod_cidrs = object.pod_cidrs;
                self.node.touch();
            }
            Input::Node(object) => {
                self.object = Some(*object);
                self.records.touch_where(|record| {
                    record.is_contingent() || record.api_object.is_none() || !record.lifecycle().is_under_way()
                });
                self.node.touch();
            }
            Input::HostIps(ips) => {
                self.host_ips = ips;
                self.records.touch_where(|_| true);
            }
            Input::Devices(update) => self.on_device_update(update),
            Input::ClaimHealth(health) => {
                if let Some(record) = self.records.touch(&health.pod) {
                    record.provisions.claim_health = health.containers;
                }
            }
            Input::DependencyChanged(uid, dependency) => {
                if let Some(record) = self.records.touch(&uid) {
                    record.on_dependency_changed(&dependency);
                }
            }
            Input::MemoryAlarm => self.on_memory_alarm(),
            Input::Shutdown(begins) => self.on_shutdown(begins),
            Input::Queued { pod, op, queue } => {
                if let Some(record) = self.records.get_mut(&pod) {
                    record.tasks.set_queue(op, queue, now.moment);
                }
            }
            Input::Done(op, result) => self.finish(*op, result),
        }
        self.settle();
    }

    /// The next thing to do, oldest first.
    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.outbox.pop()
    }

    /// When to send [`Input::Tick`], unless other input comes first.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.records.next_wake().into_iter().chain(self.node.wake_at).min()
    }

    fn finish(&mut self, op: Op, result: Result<Outcome, Failure>) {
        match op.work {
            Work::Node(action) => self.finish_node_task(op.id, action, result),
            Work::Pod(pod, action) => {
                if matches!(action, PodAction::PullImage(_)) && result.is_ok() {
                    self.node.images.expect_change(self.outbox.moment());
                    self.node.touch();
                }
                if let PodAction::CreateContainer { launch, .. } = &action {
                    self.node.images.note_use(&launch.image.id);
                }
                self.isolate(pod.uid(), |core| {
                    if let Some(sync) = core.pod_sync(pod.uid(), None) {
                        sync.finish(op.id, &pod, action, result);
                    }
                });
                self.records.mark(pod.uid());
            }
        }
    }

    /// Decides until nothing more follows.
    fn settle(&mut self) {
        let now = self.outbox.moment();
        self.records.mark_due(now);
        loop {
            while let Some(uid) = self.records.next_marked() {
                self.sync_pod(&uid);
            }
            if !self.node.take_due(now) {
                return;
            }
            self.sync_node();
            self.node.wake_at = self.outbox.take_wake();
        }
    }

    fn sync_pod(&mut self, uid: &PodUid) {
        let revision = self.placer.revision();
        self.isolate(uid, |core| {
            if core.stays_quarantined(uid) {
                return;
            }
            let hold = core.admit_or_hold(uid);
            if let Some(sync) = core.pod_sync(uid, hold) {
                sync.run();
            }
        });
        if let Some(until) = self.records.get(uid).and_then(|record| record.quarantined_until()) {
            self.outbox.wake_at(until);
        }
        let wake = self.outbox.take_wake();
        if self.records.conclude(uid, wake) {
            self.node.active_pods_changed();
        }
        if self.placer.revision() != revision {
            self.placement_changed();
        }
        self.isolate(uid, |core| core.retire_if_erased(uid));
    }

    /// `None` if the pod has no record.
    fn pod_sync(&mut self, uid: &PodUid, hold: Option<Wait>) -> Option<PodSync<'_>> {
        let mirror_taken = self.is_mirror_taken(uid);
        let record = self.records.get_mut(uid)?;
        let node = NodeView {
            settings: &self.settings,
            health: &self.health,
            object: self.object.as_ref(),
            host_ips: &self.host_ips,
            api_listed: self.synced.contains(&Source::Api),
            placement_saved: self.node.has_saved(&self.placer),
            hold,
            mirror_taken,
        };
        Some(PodSync::new(record, node, &mut self.placer, &mut self.outbox))
    }
}
