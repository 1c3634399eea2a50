//! Keeps calls within a rate.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// A token bucket that serves callers in order of arrival.
pub struct Limiter {
    interval: Duration,
    /// The time that an empty bucket takes to fill.
    depth: Duration,
    full_at: Mutex<Instant>,
}

impl Limiter {
    /// A rate of zero is no limit.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
        Self { interval, depth: interval.saturating_mul(burst.max(1)), full_at: Mutex::new(Instant::now()) }
    }

    /// Waits until the caller may make one call.
    pub async fn admit(&self) {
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
