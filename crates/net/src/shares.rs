//! Each owner's share of something that all have in common, such as descriptors or a rate limit.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Limits how much one owner has under way at a time. An owner with nothing under way takes no memory for long.
pub struct Shares {
    per_owner: usize,
    owners: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Shares {
    /// Each owner gets this many places.
    pub fn new(per_owner: usize) -> Self {
        Self { per_owner, owners: Mutex::default() }
    }

    /// Runs `work` once the owner has a place to spare.
    pub async fn run<T>(&self, owner: &str, work: impl Future<Output = T>) -> T {
        let _place = self.share_of(owner).acquire_owned().await;
        work.await
    }

    /// One of the owner's places, for as long as it is kept. `None` if all are taken.
    pub fn try_take(&self, owner: &str) -> Option<OwnedSemaphorePermit> {
        self.share_of(owner).try_acquire_owned().ok()
    }

    fn share_of(&self, owner: &str) -> Arc<Semaphore> {
        let mut owners = self.owners.lock();
        if let Some(share) = owners.get(owner).and_then(Weak::upgrade) {
            return share;
        }
        owners.retain(|_, share| share.strong_count() > 0);
        let share = Arc::new(Semaphore::new(self.per_owner));
        owners.insert(owner.into(), Arc::downgrade(&share));
        share
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn owner_that_has_used_its_share_delays_only_itself() {
        let shares = Shares::new(1);
        let place = shares.try_take("greedy").unwrap();
        assert!(shares.try_take("greedy").is_none());
        assert_eq!(shares.run("greedy", ready(1)).now_or_never(), None);
        assert_eq!(shares.run("bystander", ready(2)).now_or_never(), Some(2));
        drop(place);
        assert_eq!(shares.run("greedy", ready(3)).now_or_never(), Some(3));
    }
}
