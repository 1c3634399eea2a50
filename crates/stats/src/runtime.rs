//! The figures that only the container runtime has, from a runtime that may be slow or away.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use keelet_model::{
    ContainerId, Failure,
    usage::{ContainerStats, RuntimeFilesystems},
    view::PodView,
};
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use crate::Stats;

/// How long one call to the runtime may keep reports and evictions waiting. The call itself goes on.
const WAIT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Callers that come this close together share one list of containers.
const SHARED_FOR: Duration = Duration::from_secs(2);
/// Runtimes measure their layers about this often.
pub(crate) const USAGE_AGE: Duration = Duration::from_secs(10);
/// For callers that need only to know where the filesystems are.
pub(crate) const LOCATION_AGE: Duration = Duration::from_secs(300);

pub(crate) type Containers = BTreeMap<ContainerId, ContainerStats>;

#[derive(Default)]
pub(crate) struct Cache {
    filesystems: Query<RuntimeFilesystems>,
    containers: Query<Containers>,
}

/// A question to the runtime that is never asked twice at once. An answer that comes late serves the next caller.
#[derive(Default)]
struct Query<T>(watch::Sender<QueryState<T>>);

#[derive(Default)]
struct QueryState<T> {
    answer: Option<(Instant, Arc<T>)>,
    pending_since: Option<Instant>,
}

impl<T: Send + Sync + 'static> Query<T> {
    /// The last answer, if it arrived within `max_age`.
    fn answer(&self, max_age: Duration) -> Option<Arc<T>> {
        let state = self.0.borrow();
        let (arrived, answer) = state.answer.as_ref()?;
        (arrived.elapsed() < max_age).then(|| answer.clone())
    }

    /// Makes the call in the background, unless one is under way or the last answer is younger than `max_age`.
    fn refresh(&self, max_age: Duration, call: impl Future<Output = Result<T, Failure>> + Send + 'static) {
        let is_pending = self.0.borrow().pending_since.is_some_and(|since| since.elapsed() < CALL_TIMEOUT);
        if is_pending || self.answer(max_age).is_some() {
            return;
        }
        self.0.send_modify(|state| state.pending_since = Some(Instant::now()));
        let state = self.0.clone();
        tokio::spawn(async move {
            let result = timeout(CALL_TIMEOUT, call).await.map_err(Failure::unknown).flatten();
            state.send_modify(|state| {
                state.pending_since = None;
                match result {
                    Ok(answer) => state.answer = Some((Instant::now(), Arc::new(answer))),
                    Err(failure) => tracing::debug!(%failure, "the runtime gave no figures"),
                }
            });
        });
    }

    /// Waits for the call that is under way, until [`WAIT`] after it began.
    async fn wait(&self) {
        let mut states = self.0.subscribe();
        let Some(since) = states.borrow().pending_since else { return };
        let _ = timeout_at(since + WAIT, states.wait_for(|state| state.pending_since != Some(since))).await;
    }
}

impl Stats {
    /// While the runtime is away, its last answer stands: its disk may be why it is away. Only a caller that wants
    /// more than [`LOCATION_AGE`] waits for an answer that is being renewed.
    pub(crate) async fn runtime_filesystems(&self, max_age: Duration) -> RuntimeFilesystems {
        let query = &self.0.runtime.filesystems;
        let storage = self.0.sources.storage.clone();
        query.refresh(max_age, async move { storage.runtime_filesystems().await });
        if max_age < LOCATION_AGE || query.answer(Duration::MAX).is_none() {
            query.wait().await;
        }
        let mut known = query.answer(Duration::MAX).as_deref().cloned().unwrap_or_default();
        known.containers = known.containers.or_else(|| known.images.clone());
        known
    }

    /// Empty if the runtime has not answered lately.
    pub(crate) async fn runtime_containers(&self) -> Arc<Containers> {
        let query = &self.0.runtime.containers;
        let storage = self.0.sources.storage.clone();
        query.refresh(SHARED_FOR, async move { storage.container_stats().await });
        query.wait().await;
        query.answer(USAGE_AGE).unwrap_or_default()
    }

    /// For CPU and memory, the runtime is asked only if some container has no cgroup on the node.
    pub(crate) async fn runtime_containers_if_needed(&self, pods: &[PodView]) -> Arc<Containers> {
        let is_needed = pods.iter().filter_map(|view| self.0.live_pod(view)).any(|pod| !pod.without_cgroup.is_empty());
        if is_needed { self.runtime_containers().await } else { Arc::default() }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_slow_call_is_not_repeated_and_its_late_answer_is_kept() {
        let query = Query::<u8>::default();
        let (answer, answered) = oneshot::channel();
        query.refresh(Duration::ZERO, answered.map(|answer| answer.map_err(Failure::failed)));
        query.refresh(Duration::ZERO, async { Ok(2) });
        query.0.send_modify(|state| state.pending_since = Some(Instant::now() - WAIT));
        query.wait().await;
        assert_eq!(query.answer(Duration::MAX), None);

        answer.send(1).unwrap();
        query.0.subscribe().wait_for(|state| state.pending_since.is_none()).await.unwrap();
        assert_eq!(query.answer(Duration::MAX), Some(Arc::new(1)));
        assert_eq!(query.answer(Duration::ZERO), None);
    }
}
