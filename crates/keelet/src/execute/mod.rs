//! Carries out the core's operations, by handing each to the crate whose job it is. Nothing is decided here.

mod node;
mod pod;

use std::sync::Arc;

use futures::future::BoxFuture;
use keelet_api_client::{ApiClient, ObjectManager};
use keelet_core::{Milestone, Outcome, Work};
use keelet_host::cgroup::CgroupManager;
use keelet_logs::Rotator;
use keelet_model::{Failure, node::NodeObject};
use keelet_node_status::Capacity;
use keelet_plugins::Plugins;
use keelet_probes::Prober;
use keelet_runtime::Runtime;
use keelet_stats::{Metrics, PodStart, Stats};
use keelet_volumes::Volumes;
use tokio::sync::watch;

use crate::{checkpoints::CheckpointStore, sync_loop::CoreHandle};

/// Each kind of operation has a future of its own size, so a probe does not pay for the state of a pull.
type Pending<'a> = BoxFuture<'a, Result<Outcome, Failure>>;

pub(crate) struct Executor {
    pub(crate) core: CoreHandle,
    pub(crate) runtime: Runtime,
    pub(crate) volumes: Volumes,
    pub(crate) plugins: Plugins,
    pub(crate) prober: Prober,
    pub(crate) cgroup_manager: CgroupManager,
    pub(crate) stats: Stats,
    pub(crate) store: CheckpointStore,
    pub(crate) rotator: Option<Rotator>,
    /// Both are `None` on a standalone node.
    pub(crate) api_client: Option<ApiClient>,
    pub(crate) objects: Option<Arc<ObjectManager>>,
    pub(crate) object: watch::Receiver<Option<NodeObject>>,
    pub(crate) capacity: Capacity,
    pub(crate) metrics: Metrics,
}

impl Executor {
    pub(crate) async fn execute(&self, work: &Work) -> Result<Outcome, Failure> {
        match work {
            Work::Node(action) => self.for_node(action).await,
            Work::Pod(pod, action) => {
                let began = std::time::Instant::now();
                let result = self.for_pod(pod, action).await;
                self.measure(pod, action, &result, began.elapsed());
                result
            }
        }
    }

    pub(crate) fn count(&self, milestone: Milestone) {
        match milestone {
            Milestone::PodStarted { took, since_created, pulling } => {
                self.metrics.pod_started(PodStart { since_seen: took, since_created, pulling: Some(pulling) });
            }
            Milestone::PodForgotten(uid) => {
                self.metrics.forget_pod(&uid);
                self.objects.iter().for_each(|objects| objects.release(&uid));
            }
            Milestone::Evicted { signal } => self.metrics.evicted(signal),
            Milestone::Preempted { resource } => self.metrics.preempted(&resource),
            Milestone::Rejected { reason } => self.metrics.rejected(&reason),
            Milestone::ImageCollected { reason } => self.metrics.image_collected(reason),
        }
    }
}

/// For a call whose success is all that the core needs to know.
fn done<'a, T: 'a>(call: impl Future<Output = Result<T, Failure>> + Send + 'a) -> Pending<'a> {
    yielding(call, |_| Outcome::Done)
}

fn yielding<'a, T>(call: impl Future<Output = Result<T, Failure>> + Send + 'a, outcome: fn(T) -> Outcome) -> Pending<'a>
where
    T: 'a,
{
    Box::pin(futures::TryFutureExt::map_ok(call, outcome))
}
