//! Combines similar events, counts repeated ones, and holds back floods. It keeps hashes, never text.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use keelet_model::{
    Timestamp,
    event::{Event, Subject},
};

/// This many different messages for one reason, with no gap of `SIMILAR_SECONDS`, become one event.
const SIMILAR_MESSAGES: usize = 10;
const SIMILAR_SECONDS: i64 = 600;
/// An object may have this many events of one severity at once, and then one in `REFILL_SECONDS`.
const BURST: i64 = 25;
const REFILL_SECONDS: i64 = 300;
const GENERATION: usize = 896;

/// One Event object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Series {
    /// The nanosecond of the first occurrence.
    pub(super) id: i64,
    pub(super) count: u32,
}

#[derive(Default)]
pub(super) struct Correlator {
    hasher: RandomState,
    similar: Recent<Similar>,
    series: Recent<Series>,
    /// The second at which each object's allowance is whole again.
    allowances: Recent<i64>,
    last_id: i64,
}

#[derive(Default)]
struct Similar {
    messages: Vec<u64>,
    last_second: i64,
}

/// A map that forgets what has not been used for between one and two generations of new keys.
#[derive(Default)]
struct Recent<T> {
    young: HashMap<u64, T>,
    old: HashMap<u64, T>,
}

impl<T: Default> Recent<T> {
    fn entry(&mut self, key: u64) -> &mut T {
        let survivor = self.old.remove(&key);
        if self.young.len() >= GENERATION && !self.young.contains_key(&key) {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.entry(key).or_insert_with(|| survivor.unwrap_or_default())
    }
}

impl Correlator {
    /// The series to write, or `None` if the event is only counted. A combined event's message says so.
    pub(super) fn count(&mut self, event: &mut Event, at: Timestamp) -> Option<Series> {
        let second = at.as_second();
        let uid = match &event.subject {
            Subject::Node => None,
            Subject::Pod { uid, .. } => Some(uid),
        };
        let source = self.hasher.hash_one((uid, event.severity));
        let mut key = self.hasher.hash_one((source, &event.reason));
        let similar = self.similar.entry(key);
        if second - std::mem::replace(&mut similar.last_second, second) > SIMILAR_SECONDS {
            similar.messages.clear();
        }
        let message = self.hasher.hash_one(&event.message);
        if !similar.messages.contains(&message) {
            similar.messages.push(message);
        }
        if similar.messages.len() < SIMILAR_MESSAGES {
            key = self.hasher.hash_one(&*event);
        } else {
            similar.messages.remove(0);
            event.message.insert_str(0, "(combined from similar events): ");
        }

        let series = self.series.entry(key);
        if series.count == 0 {
            let nanosecond = i64::try_from(at.as_nanosecond()).unwrap_or_default();
            self.last_id = if nanosecond == self.last_id { nanosecond + 1 } else { nanosecond };
            series.id = self.last_id;
        }
        series.count = series.count.saturating_add(1);

        let whole_at = self.allowances.entry(source);
        let after = second.max(*whole_at) + REFILL_SECONDS;
        (after - second <= BURST * REFILL_SECONDS).then(|| {
            *whole_at = after;
            *series
        })
    }
}

#[cfg(test)]
mod tests {
    use keelet_model::event::Severity;

    use super::*;

    fn count(correlator: &mut Correlator, reason: &str, message: &str, second: i64) -> Option<(u32, String)> {
        let mut event = Event::about_node(Severity::Warning, reason, message);
        let series = correlator.count(&mut event, Timestamp::from_second(second).unwrap())?;
        Some((series.count, event.message))
    }

    #[test]
    fn flood_is_held_back_but_still_counted() {
        let mut correlator = Correlator::default();
        assert_eq!((0..40).filter_map(|_| count(&mut correlator, "R", "m", 1)).count(), 25);
        assert_eq!(count(&mut correlator, "R", "m", 301), Some((41, "m".into())));
    }

    #[test]
    fn tenth_different_message_is_combined_until_a_lull() {
        let mut correlator = Correlator::default();
        let written: Vec<_> = (0..11).filter_map(|n| count(&mut correlator, "R", &n.to_string(), 1)).collect();
        assert_eq!(written[8], (1, "8".into()));
        assert_eq!(written[10], (2, "(combined from similar events): 10".into()));
        assert_eq!(count(&mut correlator, "R", "later", 700), Some((1, "later".into())));
    }

    #[test]
    fn memory_is_bounded() {
        let mut correlator = Correlator::default();
        for n in 0..5000 {
            count(&mut correlator, &n.to_string(), "m", n);
        }
        assert!(correlator.series.young.len() + correlator.series.old.len() <= 2 * GENERATION);
    }
}
