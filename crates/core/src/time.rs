//! Time, as the driver tells it.

use std::{ops::Add, time::Duration};

use keelet_model::{Timestamp, meta};

/// A reading of the monotonic clock: the time since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub Duration);

/// Timers run on `moment`. `wall` can jump, and serves only to date things for others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub moment: Moment,
    pub wall: Timestamp,
}

impl Moment {
    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    /// The first multiple of `step` that is not before it.
    pub(crate) fn rounded_up(self, step: Duration) -> Self {
        let nanos = self.0.as_nanos().checked_next_multiple_of(step.as_nanos());
        nanos.and_then(|nanos| nanos.try_into().ok()).map_or(self, |nanos| Self(Duration::from_nanos(nanos)))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Now {
    /// The moment at which `duration` will have passed since `start`. A step of the wall clock can shorten the wait,
    /// but cannot make it longer than `duration`.
    pub(crate) fn after(self, start: Option<Timestamp>, duration: Duration) -> Moment {
        self.moment + duration.saturating_sub(start.map(|start| between(start, self.wall)).unwrap_or_default())
    }

    pub(crate) fn wall_at(self, moment: Moment) -> Timestamp {
        let ahead = self.wall.checked_add(moment.since(self.moment)).unwrap_or(Timestamp::MAX);
        ahead.checked_sub(self.moment.since(moment)).unwrap_or(Timestamp::MIN)
    }
}

/// Zero if `end` is before `start`.
pub(crate) fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// The API keeps whole seconds. A finer time would never equal what the server sends back.
pub(crate) fn api_time(time: Timestamp) -> meta::Time {
    meta::Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// A count of seconds from a spec, with negative ones taken as zero.
pub(crate) fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(count.into().max(0).unsigned_abs())
}

/// `first`, doubled `doublings` times, up to `most`.
pub(crate) fn doubled(first: Duration, doublings: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << doublings.min(20)).min(most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_in_the_future_does_not_lengthen_a_wait() {
        let now = Now { moment: Moment(seconds(5)), wall: Timestamp::from_second(1000).unwrap() };
        let wait = |start| now.after(Timestamp::from_second(start).ok(), seconds(10)).since(now.moment).as_secs();
        assert_eq!([0, 996, 1000, 9999].map(wait), [0, 6, 10, 10]);
    }
}
