//! The pauses between attempts, and the tasks that make them.

use std::time::Duration;

use keelet_model::{Failure, FailureKind};
use tokio::time::sleep;

/// Paces and logs the failures of one standing job: each cause is logged once, then counted.
pub(crate) struct Retry {
    job: String,
    last: Option<Failure>,
    failures: u32,
    delay: Duration,
}

impl Retry {
    const FIRST: Duration = Duration::from_millis(50);

    pub(crate) fn new(job: impl Into<String>) -> Self {
        Self { job: job.into(), last: None, failures: 0, delay: Self::FIRST }
    }

    /// Notes the failure and waits until the next attempt is due.
    pub(crate) async fn failed(&mut self, failure: Failure) {
        // An absent server costs nothing to try, and one that refuses is spared.
        let away = failure.kind == FailureKind::Unavailable;
        let longest = Duration::from_secs(if away { 1 } else { 8 });
        if self.last.as_ref().is_none_or(|last| last.kind != failure.kind) {
            self.delay = Self::FIRST;
            // The transport reports an outage, once for all jobs.
            if away {
                tracing::debug!("cannot {}: {failure}", self.job);
            }
        }
        if !away && self.last.as_ref() != Some(&failure) {
            tracing::warn!(failures = self.failures + 1, "cannot {}: {failure}", self.job);
        }
        self.last = Some(failure);
        self.failures = self.failures.saturating_add(1);
        sleep(jitter(self.delay, 0.75, 1.25)).await;
        self.delay = longest.min(self.delay * 2);
    }

    pub(crate) fn succeeded(&mut self) {
        if self.last.take().is_some() {
            tracing::debug!(failures = self.failures, "able to {} again", self.job);
            self.failures = 0;
        }
    }
}

/// Between `least` and `most` times the duration, so that nodes do not act in step.
pub(crate) fn jitter(duration: Duration, least: f64, most: f64) -> Duration {
    let factor = least + fastrand::f64() * (most - least);
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(duration)
}

/// A task that ends with its owner.
pub(crate) struct Task(tokio::task::AbortHandle);

impl Task {
    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        let work: futures::future::BoxFuture<'static, ()> = Box::pin(work);
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
