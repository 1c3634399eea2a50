//! A bounded cache of decisions. It holds digests of the questions, so no token stays in memory.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

const CAPACITY: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub(crate) fn of(question: &[u8]) -> Self {
        let mut key = Self::default();
        key.0.copy_from_slice(digest(&SHA256, question).as_ref());
        key
    }
}

/// Refusals are kept apart, so that a flood of them displaces no grant.
pub(crate) struct DecisionCache<T> {
    granted: BoundedCache<T>,
    refused: BoundedCache<()>,
}

impl<T: Clone> DecisionCache<T> {
    pub(crate) fn new(granted_ttl: Duration, refused_ttl: Duration) -> Self {
        Self { granted: BoundedCache::new(granted_ttl), refused: BoundedCache::new(refused_ttl) }
    }

    /// `Some(None)` is a remembered refusal.
    pub(crate) fn get(&self, key: Key) -> Option<Option<T>> {
        self.granted.get(key).map(Some).or_else(|| self.refused.get(key).map(|()| None))
    }

    pub(crate) fn insert(&self, key: Key, decision: Option<T>) {
        match decision {
            Some(grant) => self.granted.insert(key, grant),
            None => {
                self.granted.entries.lock().remove(&key);
                self.refused.insert(key, ());
            }
        }
    }
}

struct BoundedCache<T> {
    ttl: Duration,
    entries: Mutex<BTreeMap<Key, (Instant, T)>>,
}

impl<T: Clone> BoundedCache<T> {
    fn new(ttl: Duration) -> Self {
        Self { ttl, entries: Mutex::default() }
    }

    fn get(&self, key: Key) -> Option<T> {
        self.entries.lock().get(&key).filter(|(at, _)| at.elapsed() < self.ttl).map(|(_, value)| value.clone())
    }

    fn insert(&self, key: Key, value: T) {
        let (mut entries, now) = (self.entries.lock(), Instant::now());
        entries.retain(|_, (at, _)| now.duration_since(*at) < self.ttl);
        if entries.len() >= CAPACITY
            && let Some(oldest) = entries.iter().min_by_key(|(_, (at, _))| *at).map(|(key, _)| *key)
        {
            entries.remove(&oldest);
        }
        entries.insert(key, (now, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_bounded_and_displace_no_grant() {
        let decisions = DecisionCache::new(Duration::MAX, Duration::MAX);
        decisions.insert(Key::of(b"good"), Some(1));
        for number in 0..CAPACITY + 10 {
            decisions.insert(Key::of(&number.to_be_bytes()), None);
        }
        assert_eq!(decisions.refused.entries.lock().len(), CAPACITY);
        assert_eq!(decisions.get(Key::of(b"good")), Some(Some(1)));
    }

    #[test]
    fn each_kind_expires_on_its_own() {
        let decisions = DecisionCache::new(Duration::ZERO, Duration::MAX);
        decisions.insert(Key::of(b"good"), Some(1));
        decisions.insert(Key::of(b"bad"), None);
        assert_eq!([decisions.get(Key::of(b"good")), decisions.get(Key::of(b"bad"))], [None, Some(None)]);
    }
}
