//! Rate limits, and the pauses between attempts.

use std::time::Duration;

use keelet_model::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

/// A token bucket that serves callers in order of arrival.
pub(crate) struct Limiter {
    interval: Duration,
    /// The time that an empty bucket takes to fill.
    depth: Duration,
    full_at: Mutex<Instant>,
}

impl Limiter {
    /// A rate of zero is no limit.
    pub(crate) fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
        Self { interval, depth: interval.saturating_mul(burst.max(1)), full_at: Mutex::new(Instant::now()) }
    }

    pub(crate) async fn admit(&self) {
        let now = Instant::now();
        let wait = self.reserve(now);
        if !wait.is_zero() {
            sleep_until(now + wait).await;
        }
    }

    fn reserve(&self, now: Instant) -> Duration {
        let mut full_at = self.full_at.lock();
        *full_at = now.max(*full_at) + self.interval;
        (*full_at - now).saturating_sub(self.depth)
    }
}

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

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::failed)?.map_err(Failure::failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn burst_passes_at_once_and_the_rest_at_the_rate() {
        let (limiter, unlimited) = (Limiter::new(10, 3), Limiter::new(0, 0));
        let now = Instant::now();
        assert_eq!([(); 5].map(|()| limiter.reserve(now).as_millis()), [0, 0, 0, 100, 200]);
        assert!(limiter.reserve(now + Duration::from_secs(1)).is_zero());
        assert!((0..1000).all(|_| unlimited.reserve(now).is_zero()));
    }
}
