//! The decisions that weigh several pods, or the node as a whole.

mod admission;
mod eviction;
pub(crate) mod health;
mod images;
mod runtime;
mod shutdown;
mod sources;
mod upkeep;

use std::{fmt, time::Duration};

use keelet_model::{Failure, FailureKind};

use self::{eviction::Eviction, images::Images, shutdown::Shutdown, upkeep::Upkeep};
use crate::{
    Core, Moment, NodeAction, NodeState, OpId, Outcome, Work,
    tasks::{Key, Policy, Tasks},
};

const CHORE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Node {
    tasks: Tasks<Chore>,
    touched: bool,
    pub(crate) wake_at: Option<Moment>,
    upkeep: Upkeep,
    eviction: Eviction,
    pub(crate) images: Images,
    shutdown: Option<Shutdown>,
    reported: Option<NodeState>,
}

/// Names one operation of the node.
#[derive(Clone, Debug, PartialEq)]
enum Chore {
    EnsureCgroups,
    SetPodCidrs,
    FindLeftovers,
    MeasureNode,
    /// To choose a pod to evict.
    MeasureCandidates,
    /// To enforce pods' own storage limits.
    MeasureStorage,
    ListImages,
    RemoveImage(String),
    SaveSizes,
    SavePlacement,
}

impl Node {
    pub(crate) fn touch(&mut self) {
        self.touched = true;
    }

    /// The set of pods, or what one of them holds, has changed.
    pub(crate) fn touch_census(&mut self) {
        self.upkeep.census_is_stale = true;
        self.touch();
    }

    pub(crate) fn take_due(&mut self, now: Moment) -> bool {
        std::mem::take(&mut self.touched) | self.wake_at.take_if(|moment| *moment <= now).is_some()
    }
}

impl Core {
    pub(crate) fn tend_node(&mut self) {
        self.node.tasks.review(|_| true);
        self.node.tasks.carry_on(|_| true);
        self.keep_up();
        self.watch_pressure();
        self.collect_images();
        self.shut_down();
        self.report();
        self.node.tasks.sweep(&mut self.agenda);
    }

    /// Asks for a chore, and says whether it started just now.
    fn want(&mut self, chore: Chore, action: impl FnOnce() -> NodeAction) -> bool {
        self.node.tasks.want(chore, &mut self.agenda, || (Work::Node(action()), CHORE_TIMEOUT))
    }

    pub(crate) fn finish_chore(&mut self, op: OpId, action: NodeAction, result: Result<Outcome, Failure>) {
        let Some(finished) = self.node.tasks.finish(op, self.agenda.moment(), result.as_ref().err()) else { return };
        self.node.touch();
        if let Err(failure) = &result
            && finished.is_news
            && failure.kind != FailureKind::Unavailable
        {
            tracing::warn!(error = failure.message, "cannot {}", finished.key);
        }
        match (finished.key, action, result) {
            (Chore::MeasureNode, _, Ok(Outcome::NodeUsage(usage))) => self.node_measured(*usage, finished.started),
            (Chore::MeasureCandidates, _, Ok(Outcome::PodUsage(usage))) => self.evict_one(&usage),
            // A shortage is not left to grow for want of figures.
            (Chore::MeasureCandidates, ..) => self.evict_one(&Default::default()),
            (Chore::MeasureStorage, _, Ok(Outcome::PodUsage(usage))) => self.enforce_storage_limits(&usage),
            (_, _, Ok(Outcome::Images { images, in_use })) => self.images_listed(images, &in_use),
            (Chore::ListImages, ..) => self.node.images.give_up_reclaim(),
            (Chore::RemoveImage(id), _, result) => self.image_removed(&id, result.is_ok()),
            (_, _, Ok(Outcome::Leftovers(uids))) => self.leftovers_found(&uids),
            (_, action, result) => self.kept_up(action, result.is_ok()),
        }
    }
}

impl Key for Chore {
    fn policy(&self) -> Policy {
        let longest_retry = match self {
            Self::EnsureCgroups | Self::MeasureNode => 5,
            _ => 60,
        };
        Policy {
            first_retry: Duration::from_millis(250),
            longest_retry: Duration::from_secs(longest_retry),
            patience: Duration::MAX,
            once: false,
        }
    }
}

impl fmt::Display for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EnsureCgroups => "set up the node's cgroups",
            Self::SetPodCidrs => "tell the runtime the pod CIDR",
            Self::FindLeftovers => "look for what is left of old pods",
            Self::MeasureNode => "measure the node",
            Self::MeasureCandidates | Self::MeasureStorage => "measure pods",
            Self::ListImages => "list images",
            Self::RemoveImage(id) => return write!(f, "remove image {id}"),
            Self::SaveSizes => "write the checkpoints of pod resources",
            Self::SavePlacement => "write the checkpoints of CPUs, memory and devices",
        })
    }
}
