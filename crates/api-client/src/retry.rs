//! The pauses between attempts, and the tasks that make them.

use std::time::Duration;

use keelet_host::standing;
use keelet_model::{Failure, FailureKind};
use keelet_retry::{Backoff, LogOnce};

/// Paces and logs the failures of one standing job.
pub(crate) struct Retry {
    job: String,
    backoff: Backoff,
    log: LogOnce,
}

impl Retry {
    /// Backs off as the kubelet does for its lease. `job` completes "cannot …".
    pub(crate) fn new(job: impl Into<String>) -> Self {
        Self::with_backoff(job, Backoff::new(Duration::from_millis(200), Duration::from_secs(7)))
    }

    pub(crate) fn with_backoff(job: impl Into<String>, backoff: Backoff) -> Self {
        Self { job: job.into(), backoff, log: LogOnce::default() }
    }

    /// Notes the failure and waits until the next attempt is due.
    pub(crate) async fn failed(&mut self, failure: Failure) {
        if self.log.failed(&failure) {
            // An outage is reported where it is found, once for all jobs.
            if failure.kind == FailureKind::Unavailable {
                tracing::debug!("cannot {}: {failure}", self.job);
            } else {
                tracing::warn!("cannot {}: {failure}", self.job);
            }
        }
        self.backoff.wait().await;
    }

    pub(crate) fn succeeded(&mut self) {
        if self.log.succeeded() {
            tracing::debug!("able to {} again", self.job);
            self.backoff.reset();
        }
    }
}

/// Between `least` and `most` times the duration, so that nodes do not act in step.
pub(crate) fn jitter(duration: Duration, least: f64, most: f64) -> Duration {
    let factor = least + fastrand::f64() * (most - least);
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(duration)
}

/// A standing task that ends with its owner.
pub(crate) struct Task(tokio::task::AbortHandle);

impl Task {
    pub(crate) fn spawn(name: &'static str, work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(standing::spawn_finite(name, work))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
