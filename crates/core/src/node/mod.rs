//! The decisions that weigh several pods, or the node as a whole.

mod admission;
mod eviction;
pub(crate) mod health;
mod housekeeping;
mod image_gc;
mod offline;
mod pleg;
mod shutdown;
mod sources;

use std::{fmt, time::Duration};

use keelet_model::{Failure, FailureKind, eviction::Pressure};

pub(crate) use self::admission::tolerates;
use self::{
    eviction::Eviction, housekeeping::Housekeeping, image_gc::Images, offline::OfflineStore, shutdown::Shutdown,
};
use crate::{
    Core, Moment, NodeAction, NodeState, OpId, Outcome, Work,
    tasks::{RetryPolicy, TaskKey, Tasks},
};

const NODE_TASK_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Node {
    tasks: Tasks<NodeTask>,
    touched: bool,
    pub(crate) wake_at: Option<Moment>,
    housekeeping: Housekeeping,
    eviction: Eviction,
    pub(crate) images: Images,
    shutdown: Option<Shutdown>,
    store: OfflineStore,
    reported: Option<NodeState>,
}

/// Names one operation of the node.
#[derive(Clone, Debug, PartialEq)]
enum NodeTask {
    EnsureCgroups,
    SetPodCidrs,
    FindOrphans,
    MeasureNode,
    /// To choose the pod that is evicted to relieve this pressure.
    MeasureCandidates(Pressure),
    /// To enforce pods' own storage limits.
    MeasureStorage,
    /// To see who suffers from memory stalls, and who goes for them.
    MeasureStalled,
    ReclaimCache,
    OpenStore,
    CloseStore,
    ListImages,
    RemoveImage(String),
    PrunePullRecords,
    CheckpointResources,
    CheckpointPlacement,
}

impl Node {
    pub(crate) fn touch(&mut self) {
        self.touched = true;
    }

    /// The set of pods, or what one of them holds, has changed.
    pub(crate) fn active_pods_changed(&mut self) {
        self.housekeeping.active_pods_changed = true;
        self.touch();
    }

    pub(crate) fn take_due(&mut self, now: Moment) -> bool {
        let timer_fired = self.wake_at.take_if(|moment| *moment <= now).is_some();
        std::mem::take(&mut self.touched) || timer_fired
    }
}

impl Core {
    pub(crate) fn sync_node(&mut self) {
        self.node.tasks.review(|_| true);
        self.node.tasks.carry_on(|_| true);
        self.do_housekeeping();
        self.open_or_close_store();
        self.watch_pressure();
        self.garbage_collect_images();
        self.shut_down();
        self.report();
        self.node.tasks.sweep(&mut self.outbox);
    }

    /// Asks for a node task, and says whether it started just now.
    fn want(&mut self, task: NodeTask, action: impl FnOnce() -> NodeAction) -> bool {
        self.node.tasks.want(task, &mut self.outbox, || (Work::Node(action()), NODE_TASK_TIMEOUT))
    }

    pub(crate) fn finish_node_task(&mut self, op: OpId, action: NodeAction, result: Result<Outcome, Failure>) {
        let Some(finished) = self.node.tasks.finish(op, self.outbox.moment(), result.as_ref().err()) else { return };
        self.node.touch();
        if let Err(failure) = &result
            && finished.is_new_failure
            && failure.kind != FailureKind::Unavailable
        {
            tracing::warn!(error = failure.message, "cannot {}", finished.key);
        }
        match (finished.key, action, result) {
            (NodeTask::MeasureNode, _, Ok(Outcome::NodeUsage(usage))) => self.node_measured(*usage, finished.started),
            (NodeTask::MeasureCandidates(pressure), _, Ok(Outcome::PodUsage(usage))) => {
                self.candidates_measured(pressure, &usage)
            }
            (NodeTask::MeasureCandidates(pressure), ..) => self.candidates_measured(pressure, &Default::default()),
            (NodeTask::MeasureStorage, _, Ok(Outcome::PodUsage(usage))) => self.enforce_storage_limits(&usage),
            (NodeTask::MeasureStalled, _, Ok(Outcome::PodUsage(usage))) => self.stalled_pods_measured(&usage),
            (NodeTask::OpenStore, _, Ok(Outcome::Stored(pods))) => self.store_opened(pods),
            (NodeTask::CloseStore, _, Ok(_)) => self.store_closed(),
            (_, _, Ok(Outcome::Images { images, in_use })) => self.images_listed(images, &in_use),
            (NodeTask::ListImages, ..) => self.node.images.give_up_reclaim(),
            (NodeTask::RemoveImage(id), _, result) => self.image_removed(&id, result.is_ok()),
            (_, _, Ok(Outcome::Orphans(uids))) => self.on_orphans_found(&uids),
            (_, action, result) => self.on_housekeeping_done(action, result.is_ok()),
        }
    }
}

impl TaskKey for NodeTask {
    fn policy(&self) -> RetryPolicy {
        let longest_retry = match self {
            Self::EnsureCgroups
            | Self::MeasureNode
            | Self::MeasureCandidates(_)
            | Self::MeasureStalled
            | Self::OpenStore => 5,
            _ => 60,
        };
        RetryPolicy {
            first_retry: Duration::from_millis(250),
            longest_retry: Duration::from_secs(longest_retry),
            cancel_after: Duration::MAX,
            once: false,
        }
    }
}

impl fmt::Display for NodeTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EnsureCgroups => "set up the node's cgroups",
            Self::SetPodCidrs => "tell the runtime the pod CIDR",
            Self::FindOrphans => "look for what is left of old pods",
            Self::MeasureNode => "measure the node",
            Self::MeasureCandidates(_) | Self::MeasureStorage | Self::MeasureStalled => "measure pods",
            Self::ReclaimCache => "reclaim page cache",
            Self::OpenStore => "read the offline store",
            Self::CloseStore => "close the offline store",
            Self::ListImages => "list images",
            Self::PrunePullRecords => "prune the records of image pulls",
            Self::RemoveImage(id) => return write!(f, "remove image {id}"),
            Self::CheckpointResources => "write the checkpoints of pod resources",
            Self::CheckpointPlacement => "write the checkpoints of CPUs, memory and devices",
        })
    }
}
