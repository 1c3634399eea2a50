//! The threads on which figures are read. Any reading can meet a mount that hangs, so none uses the shared pool.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use keelet_host::Bulkhead;

/// How long eviction waits for the walk of one pod's files.
pub(crate) const WALK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a measurement has the disk to itself before the next one starts beside it.
const HEAD_START: Duration = Duration::from_millis(50);

/// Each kind of reading has its own, so that what hangs in a report cannot hold up an eviction.
pub(crate) struct Threads {
    /// One for each endpoint, and for each of eviction's readings of the cgroups.
    pub(crate) readings: Bulkhead,
    /// One for each of the node's filesystems.
    pub(crate) filesystems: Bulkhead,
    /// A few for each pod's volumes, for the reports.
    pub(crate) volumes: Bulkhead,
    /// One for the logs of all pods, for the reports.
    pub(crate) all_logs: Bulkhead,
    /// One for each pod's logs, while that one is held up.
    pub(crate) logs: Bulkhead,
    /// One for each pod's local storage, for eviction.
    pub(crate) local_storage: Bulkhead,
}

impl Default for Threads {
    fn default() -> Self {
        Self {
            readings: Bulkhead::new(1, Duration::from_secs(60)),
            filesystems: Bulkhead::new(1, Duration::from_secs(3)),
            volumes: Bulkhead::new(4, WALK_TIMEOUT),
            all_logs: Bulkhead::new(1, Duration::from_millis(500)),
            logs: Bulkhead::new(1, Duration::from_secs(2)),
            local_storage: Bulkhead::new(1, WALK_TIMEOUT),
        }
    }
}

/// Runs the jobs one after another while they are quick, and does not wait for one that is slow. So a healthy node
/// uses one thread at a time, and a job that hangs delays the rest by [`HEAD_START`].
pub(crate) async fn staggered<F: Future>(jobs: Vec<F>) -> Vec<F::Output> {
    let mut running = FuturesUnordered::new();
    let mut results = Vec::new();
    for job in jobs {
        running.push(job);
        if let Ok(Some(result)) = tokio::time::timeout(HEAD_START, running.next()).await {
            results.push(result);
        }
    }
    while let Some(result) = running.next().await {
        results.push(result);
    }
    results
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_job_that_hangs_does_not_keep_the_next_from_starting() {
        let (release, released) = oneshot::channel();
        let jobs = vec![released.map(|_| "stuck").boxed(), async { release.send(()).map_or("", |()| "next") }.boxed()];
        assert_eq!(staggered(jobs).await, ["next", "stuck"]);
    }
}
