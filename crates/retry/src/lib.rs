//! What every retry loop outside the core needs: a pause that grows, and a log that does not repeat itself.
//!
//! It owns no task, channel or file, and may not depend on another crate of keelet's, so that all of them can use it.
//! The core may not use it: its back-off must follow from its inputs alone.

#![forbid(unsafe_code)]

use std::{fmt::Display, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Exponential back-off with jitter, so that nodes which fail together do not come back together.
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// The upper bound of the delay starts at `first` and doubles up to `longest`. Each delay is drawn from between
    /// half of the bound and all of it.
    pub fn new(first: Duration, longest: Duration) -> Self {
        // `backon` adds up to 100% of jitter to the delays that it is given.
        let builder = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        Self { first, longest, delays: builder.with_jitter().without_max_times().build() }
    }

    /// Counts a failure, and returns how long to wait before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.longest)
    }

    /// Counts a failure, and waits until the next attempt is due.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Goes back to the first delay, after a success.
    pub fn reset(&mut self) {
        *self = Self::new(self.first, self.longest);
    }
}

/// Remembers a job's current problem, so that the job logs it once and not at every attempt.
///
/// The caller does the logging, which keeps its own level, fields and source line.
#[derive(Debug, Default)]
pub struct LogOnce {
    problem: Option<String>,
}

impl LogOnce {
    /// Records a problem. Returns whether it differs from the one before, and so should be logged.
    #[must_use]
    pub fn failed(&mut self, problem: impl Display) -> bool {
        let problem = Some(problem.to_string());
        let is_new = self.problem != problem;
        self.problem = problem;
        is_new
    }

    /// Forgets the problem. Returns whether there was one, for a caller that logs recoveries.
    pub fn succeeded(&mut self) -> bool {
        self.problem.take().is_some()
    }

    /// Whether the latest attempt failed.
    pub fn is_failing(&self) -> bool {
        self.problem.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_start_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(6));
        for _ in 0..100 {
            for bound in [1, 2, 4, 6, 6].map(Duration::from_secs) {
                let delay = backoff.next_delay();
                assert!(bound / 2 <= delay && delay <= bound, "{delay:?} for a bound of {bound:?}");
            }
            backoff.reset();
        }
    }

    #[test]
    fn nodes_that_fail_together_spread_out() {
        let delay = |_| Backoff::new(Duration::from_secs(20), Duration::from_secs(20)).next_delay().as_secs();
        let seconds: BTreeSet<u64> = (0..5000).map(delay).collect();
        assert!((10..20).all(|second| seconds.contains(&second)), "{seconds:?}");
    }

    #[test]
    fn problem_is_logged_when_it_is_new_or_has_come_back() {
        let mut log = LogOnce::default();
        assert!(!log.succeeded());
        assert_eq!(["refused", "refused", "timed out"].map(|problem| log.failed(problem)), [true, false, true]);
        assert!(log.is_failing());
        assert!(log.succeeded());
        assert!(log.failed("timed out"));
    }
}
