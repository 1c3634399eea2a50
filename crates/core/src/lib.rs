//! Every decision that keelet makes: admission, lifecycle, back-off, probe verdicts, status, eviction and collection.
//!
//! The core does no I/O and has no clock or randomness of its own. Its driver feeds it [`Input`]s with the time,
//! carries out the [`Effect`]s that it yields, and calls again by [`Core::next_deadline`]. The simulator drives this
//! same code.
//!
//! There is one record for each pod, and only a pod whose record changed, or whose timer is due, is looked at. `pod`
//! holds the decisions about one pod, and `node` those that weigh several.

#![forbid(unsafe_code)]

mod agenda;
mod effect;
mod input;
mod node;
mod pod;
pub mod pod_fields;
mod query;
mod records;
mod settings;
mod tally;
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

use self::{
    agenda::Agenda,
    node::{Node, health::Health},
    pod::{Pass, Record, Surroundings, Wait},
    records::Records,
};
pub use self::{
    effect::{Effect, Milestone, NodeAction, NodeState, Op, OpId, PodAction, Target, Work},
    input::{Input, Outcome},
    pod::Memo,
    settings::{EvictionSettings, ImageSettings, Recovery, Settings, Sizes},
    time::{Moment, Now},
};

/// How long a pod is left alone after deciding about it has panicked.
const AFTER_PANIC: Duration = Duration::from_secs(10);

pub struct Core {
    settings: Settings,
    records: Records,
    node: Node,
    health: Health,
    placer: Placer,
    agenda: Agenda,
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
    pub fn new(settings: Settings, mut recovery: Recovery, now: Now) -> Self {
        let mut core = Self {
            settings,
            records: Records::default(),
            node: Node::default(),
            health: Health::default(),
            placer: std::mem::take(&mut recovery.placer),
            agenda: Agenda::default(),
            object: None,
            host_ips: Vec::new(),
            synced: BTreeSet::new(),
            recovery,
            departed: VecDeque::new(),
        };
        core.agenda.now = now;
        let Recovery { memos, allocated, actuated, .. } = &core.recovery;
        let on_disk = memos.keys().chain(allocated.keys()).chain(actuated.keys());
        let traces: Vec<PodUid> = on_disk.cloned().chain(core.placer.pods()).collect();
        traces.iter().for_each(|uid| core.found(uid));
        core.node.touch();
        core.settle();
        core
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.agenda.now = now;
        match input {
            Input::Tick => {}
            Input::Pods(news) => self.hear_api(news),
            Input::Manifests(source, pods) => self.hear_manifests(source, pods),
            Input::Runtime(news) => self.hear_runtime(news),
            Input::Node(object) => {
                self.object = Some(*object);
                self.records.touch_where(|record| {
                    record.is_contingent() || record.remote.is_none() || !record.life.is_under_way()
                });
                self.node.touch();
            }
            Input::HostIps(ips) => {
                self.host_ips = ips;
                self.records.touch_where(|_| true);
            }
            Input::Devices(news) => self.hear_devices(news),
            Input::Nudge(uid) => self.records.touch(&uid).into_iter().for_each(Record::nudge),
            Input::MemoryAlarm => self.hear_memory_alarm(),
            Input::Shutdown(begins) => self.hear_shutdown(begins),
            Input::Done(op, result) => self.finish(*op, result),
        }
        self.settle();
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.agenda.pop()
    }

    /// When to send [`Input::Tick`], unless other input comes first.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.records.next_wake().into_iter().chain(self.node.wake_at).min()
    }

    fn finish(&mut self, op: Op, result: Result<Outcome, Failure>) {
        match op.work {
            Work::Node(action) => self.finish_chore(op.id, action, result),
            Work::Pod(pod, action) => {
                if matches!(action, PodAction::PullImage(_)) && result.is_ok() {
                    self.node.images.expect_change(self.agenda.moment());
                    self.node.touch();
                }
                if let PodAction::CreateContainer { launch, .. } = &action {
                    self.node.images.note_use(&launch.image.id);
                }
                self.with_pass(pod.uid(), None, |pass| pass.finish(op.id, &pod, action, result));
                self.records.mark(pod.uid());
            }
        }
    }

    /// Decides until nothing more follows.
    fn settle(&mut self) {
        let now = self.agenda.moment();
        self.records.mark_due(now);
        loop {
            while let Some(uid) = self.records.next_marked() {
                self.visit(&uid);
            }
            if !self.node.take_due(now) {
                return;
            }
            self.tend_node();
            self.node.wake_at = self.agenda.take_wake();
        }
    }

    fn visit(&mut self, uid: &PodUid) {
        let revision = self.placer.revision();
        let hold = self.judge(uid);
        self.with_pass(uid, hold, |pass| pass.run());
        let wake = self.agenda.take_wake();
        if self.records.conclude(uid, wake) {
            self.node.touch_census();
        }
        if self.placer.revision() != revision {
            self.placement_changed();
        }
        self.retire_if_erased(uid);
    }

    /// A panic is a bug, but one pod's bug is no reason for the others to lose their agent.
    fn with_pass(&mut self, uid: &PodUid, hold: Option<Wait>, decide: impl FnOnce(Pass<'_>)) {
        let mirror_taken = self.is_mirror_taken(uid);
        let Some(record) = self.records.get_mut(uid) else { return };
        let node = Surroundings {
            settings: &self.settings,
            health: &self.health,
            object: self.object.as_ref(),
            host_ips: &self.host_ips,
            api_listed: self.synced.contains(&Source::Api),
            placement_saved: self.node.has_saved(&self.placer),
            hold,
            mirror_taken,
        };
        let pass = Pass::new(record, node, &mut self.placer, &mut self.agenda);
        if catch_unwind(AssertUnwindSafe(|| decide(pass))).is_err() {
            tracing::error!(%uid, "a bug: deciding about this pod panicked");
            self.agenda.reached(self.agenda.moment() + AFTER_PANIC);
        }
    }
}
