//! Every decision that keelet makes: admission, lifecycle, back-off, probe verdicts, status, eviction and collection.
//!
//! The core does no I/O and has no clock or randomness of its own. Its driver feeds it [`Input`]s with the time,
//! carries out the [`Effect`]s that it yields, and calls again by [`Core::next_deadline`]. The simulator drives this
//! same code.
//!
//! There is one record for each pod, and only a pod whose record changed, or whose timer is due, is looked at. `pod`
//! holds the decisions about one pod, and `node` those that weigh several.

#![forbid(unsafe_code)]

mod effect;
mod input;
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
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use keelet_model::control::Explanation;
use keelet_model::{Failure, PodUid, Source, node::NodeObject};
use keelet_placement::Placer;

pub use self::{
    effect::{ContainerTarget, Effect, Milestone, NodeAction, NodeState, Op, OpId, PodAction, Work},
    input::{Input, Outcome},
    pod::PodCheckpoint,
    settings::{CoreSettings, EvictionSettings, ImageSettings, Recovery, ResourcesByPod},
    time::{Moment, Now},
};
use self::{
    node::{Node, health::Health},
    outbox::Outbox,
    pod::{NodeView, PodRecord, PodSync, Wait},
    records::PodRecords,
};

/// How long a pod is left alone after deciding about it has panicked.
const PANIC_BACKOFF: Duration = Duration::from_secs(10);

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
    /// The last words on pods that have gone, oldest first.
    departed: VecDeque<Explanation>,
}

impl Core {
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
        traces.iter().for_each(|uid| core.discover(uid));
        core.node.touch();
        core.settle();
        core
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.outbox.now = now;
        match input {
            Input::Tick => {}
            Input::Pods(update) => self.on_pod_update(update),
            Input::Manifests(source, pods) => self.on_static_pods(source, pods),
            Input::Runtime(update) => self.on_runtime_update(update),
            Input::Node(object) => {
                self.object = Some(*object);
                self.records.touch_where(|record| {
                    record.is_contingent() || record.api_object.is_none() || !record.lifecycle.is_under_way()
                });
                self.node.touch();
            }
            Input::HostIps(ips) => {
                self.host_ips = ips;
                self.records.touch_where(|_| true);
            }
            Input::Devices(update) => self.on_device_update(update),
            Input::DependencyChanged(uid) => {
                self.records.touch(&uid).into_iter().for_each(PodRecord::on_dependency_changed)
            }
            Input::MemoryAlarm => self.on_memory_alarm(),
            Input::Shutdown(begins) => self.on_shutdown(begins),
            Input::Done(op, result) => self.finish(*op, result),
        }
        self.settle();
    }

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
                self.with_pod_sync(pod.uid(), None, |sync| sync.finish(op.id, &pod, action, result));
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
        let hold = self.admit_or_hold(uid);
        self.with_pod_sync(uid, hold, |sync| sync.run());
        let wake = self.outbox.take_wake();
        if self.records.conclude(uid, wake) {
            self.node.active_pods_changed();
        }
        if self.placer.revision() != revision {
            self.placement_changed();
        }
        self.retire_if_erased(uid);
    }

    /// A panic is a bug, but one pod's bug is no reason for the others to lose their agent.
    fn with_pod_sync(&mut self, uid: &PodUid, hold: Option<Wait>, decide: impl FnOnce(PodSync<'_>)) {
        let mirror_taken = self.is_mirror_taken(uid);
        let Some(record) = self.records.get_mut(uid) else { return };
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
        let sync = PodSync::new(record, node, &mut self.placer, &mut self.outbox);
        if catch_unwind(AssertUnwindSafe(|| decide(sync))).is_err() {
            tracing::error!(%uid, "a bug: deciding about this pod panicked");
            self.outbox.due_or_wake_at(self.outbox.moment() + PANIC_BACKOFF);
        }
    }
}
