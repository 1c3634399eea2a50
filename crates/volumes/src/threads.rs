//! Threads for calls into filesystems that are not the agent's own, any of which may hang.
//!
//! Each kind of work has a bulkhead of its own, so that a stuck set-up leaves the pod its threads for the tear-down.

use std::{path::Path, time::Duration};

use keelet_host::Bulkhead;
use keelet_model::{Failure, PodUid};

pub(crate) struct Threads {
    /// For a few system calls, such as a `stat` of a host path.
    pub(crate) quick: Pool,
    /// For `fsGroup`, `fsck` and `mkfs`, which take as long as the volume is large.
    pub(crate) lengthy: Pool,
    pub(crate) unmounts: Pool,
}

/// Runs at most one call for each path, and a few for each pod.
#[derive(Clone)]
pub(crate) struct Pool(Bulkhead);

impl Default for Threads {
    fn default() -> Self {
        Self { quick: Pool::new(8, 10), lengthy: Pool::new(4, 300), unmounts: Pool::new(16, 10) }
    }
}

impl Pool {
    pub(crate) fn new(threads_per_pod: usize, timeout_seconds: u64) -> Self {
        Self(Bulkhead::new(threads_per_pod, Duration::from_secs(timeout_seconds)))
    }

    /// Work that overruns fails with an unknown outcome, and still runs to its end.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        pod: &PodUid,
        path: &Path,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        // Boxed, so that the bulkhead is compiled once for each result type and not for each closure.
        let work: Box<dyn FnOnce() -> Result<T, Failure> + Send> = Box::new(work);
        self.0.run(pod.as_str(), &path.to_string_lossy(), work).await?
    }
}
