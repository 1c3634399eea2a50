//! Carries out the core's operations, by handing each to the crate whose job it is. Nothing is decided here.

mod node;
mod pod;

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use keelet_api_client::{ApiClient, CertificateManager, ObjectManager};
use keelet_core::{ContainerLog, Input, Milestone, Op, Outcome, Work};
use keelet_host::cgroup::CgroupManager;
use keelet_logs::Rotator;
use keelet_model::{Failure, Pod, PodUid, node::NodeObject, objects::Objects};
use keelet_node_status::Capacity;
use keelet_plugins::Plugins;
use keelet_probes::Prober;
use keelet_runtime::Runtime;
use keelet_stats::{Metrics, PodStart, Stats};
use keelet_volumes::Volumes;
use tokio::sync::watch;

use crate::{checkpoints::CheckpointStore, offline::Offline, sync_loop::CoreHandle};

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
    /// These three are `None` on a standalone node.
    pub(crate) api_client: Option<ApiClient>,
    pub(crate) object_manager: Arc<Option<ObjectManager>>,
    pub(crate) certificates: Option<Arc<CertificateManager>>,
    /// The object manager, behind the offline store if there is one.
    pub(crate) objects: Arc<dyn Objects>,
    pub(crate) offline: Option<Offline>,
    pub(crate) object: watch::Receiver<Option<NodeObject>>,
    /// Whether there is an attach/detach controller, and the node has left attaching to it.
    pub(crate) controller_attaches: bool,
    pub(crate) capacity: Capacity,
    pub(crate) metrics: Metrics,
}

impl Executor {
    pub(crate) async fn execute(&self, op: &Op) -> Result<Outcome, Failure> {
        match &op.work {
            Work::Node(action) => self.for_node(action).await,
            Work::Pod(pod, action) => {
                let began = std::time::Instant::now();
                let on_queue = |queue| self.core.tell(Input::Queued { pod: pod.uid().clone(), op: op.id, queue });
                let result = self.for_pod(pod, action, &on_queue).await;
                self.measure(pod, action, &result, began.elapsed());
                result
            }
        }
    }

    fn offline(&self) -> Result<&Offline, Failure> {
        self.offline.as_ref().ok_or_else(|| Failure::failed("this node has no offline store"))
    }

    pub(crate) fn rotate_logs(&self, pod: &Pod, logs: Vec<ContainerLog>) {
        if let Some(rotator) = &self.rotator {
            let with_path = |log: ContainerLog| (log.id, self.runtime.log_file(pod, &log.name, log.attempt));
            rotator.set_logs(pod.uid(), logs.into_iter().map(with_path).collect());
        }
    }

    pub(crate) fn release_objects(&self, pod: &PodUid) {
        if let Some(objects) = &*self.object_manager {
            objects.release(pod);
        }
        if let Some(certificates) = &self.certificates {
            certificates.release(pod);
        }
    }

    /// `deciding` is how long the core took over the input that led to it.
    pub(crate) fn count(&self, milestone: Milestone, deciding: Duration) {
        match milestone {
            Milestone::PodStarted { took, since_created, pulling } => {
                self.metrics.pod_started(PodStart { since_seen: took, since_created, pulling: Some(pulling) });
            }
            Milestone::PodForgotten(uid) => self.metrics.forget_pod(&uid),
            Milestone::ImageUnavailable { role, reason } => {
                self.metrics.container_started(role, Some(&reason.to_string()))
            }
            Milestone::Pinned(pinning) => {
                self.metrics.pinned(pinning);
                self.metrics.alignment_requested(deciding);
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
