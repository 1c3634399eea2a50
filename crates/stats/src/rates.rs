//! Turns CPU counters into rates, by remembering what each was when it was last asked for.

use std::{collections::HashMap, time::Duration};

use keelet_model::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A rate over less than this says more about the scheduler than about the load.
pub(crate) const SHORTEST_WINDOW: Duration = Duration::from_millis(500);
/// A rate over more than this is no longer the current one.
const LONGEST_WINDOW: Duration = Duration::from_secs(150);

#[derive(Default)]
pub(crate) struct Rates(Mutex<HashMap<Box<str>, Reading>>);

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_nanos: u64,
    nano_cores: Option<u64>,
}

impl Rates {
    /// Forgets the readings that are too old to use, and so the cgroups that are gone.
    pub(crate) fn expire(&self) {
        let mut readings = self.0.lock();
        readings.retain(|_, reading| reading.at.elapsed() < LONGEST_WINDOW);
        let needed = readings.len() * 2;
        readings.shrink_to(needed);
    }

    pub(crate) fn knows(&self, key: &str) -> bool {
        self.0.lock().contains_key(key)
    }

    /// The rate since the last reading. For a cgroup that is new, it is the rate since it `started`.
    pub(crate) fn nano_cores(&self, key: &str, cpu_nanos: u64, started: Option<Timestamp>) -> Option<u64> {
        let mut readings = self.0.lock();
        let at = Instant::now();
        let since = match readings.get(key).filter(|last| last.cpu_nanos <= cpu_nanos) {
            Some(last) if at - last.at < SHORTEST_WINDOW => return last.nano_cores,
            Some(last) => Some((at - last.at, cpu_nanos - last.cpu_nanos)),
            None => started.and_then(|then| Some((Timestamp::now().duration_since(then).try_into().ok()?, cpu_nanos))),
        };
        let since = since.filter(|(window, _)| (SHORTEST_WINDOW..LONGEST_WINDOW).contains(window));
        let nano_cores = since.map(|(window, used)| (used as f64 / window.as_secs_f64()) as u64);
        readings.insert(key.into(), Reading { at, cpu_nanos, nano_cores });
        nano_cores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_a_window_of_sensible_length() {
        let rates = Rates::default();
        let age = |by| {
            for reading in rates.0.lock().values_mut() {
                reading.at -= by;
            }
        };
        let ago = |seconds| Some(Timestamp::now() - Duration::from_secs(seconds));
        assert_eq!(rates.nano_cores("old", 1_000, ago(3600)), None);
        assert!((90..=100).contains(&rates.nano_cores("new", 10_000, ago(100)).unwrap()));

        age(Duration::from_secs(10));
        let rate = rates.nano_cores("old", 2_000, None);
        assert!((70..=100).contains(&rate.unwrap()));
        assert_eq!(rates.nano_cores("old", 9_000, None), rate);
        assert_eq!(rates.nano_cores("old", 5, None), None, "the counter began again");

        age(LONGEST_WINDOW);
        rates.expire();
        assert!(!rates.knows("old"));
    }
}
