//! Each pod's share of the agent's descriptors.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use keelet_model::PodUid;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// Limits how many probes and hooks of one pod have a socket at a time.
pub(crate) struct SocketShares {
    per_pod: usize,
    pods: Mutex<HashMap<PodUid, Weak<Semaphore>>>,
}

impl SocketShares {
    pub(crate) fn new(per_pod: usize) -> Self {
        Self { per_pod, pods: Mutex::default() }
    }

    /// Runs `work` once the pod has a socket to spare. The wait is no part of a probe's timeout.
    pub(crate) async fn run<T>(&self, pod: &PodUid, work: impl Future<Output = T>) -> T {
        let share = self.share_of(pod);
        let _permit = share.acquire().await;
        work.await
    }

    fn share_of(&self, pod: &PodUid) -> Arc<Semaphore> {
        let mut pods = self.pods.lock();
        if let Some(share) = pods.get(pod).and_then(Weak::upgrade) {
            return share;
        }
        pods.retain(|_, share| share.strong_count() > 0);
        let share = Arc::new(Semaphore::new(self.per_pod));
        pods.insert(pod.clone(), Arc::downgrade(&share));
        share
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn pod_that_has_used_its_share_delays_only_itself() {
        let shares = SocketShares::new(1);
        let [greedy, bystander] = ["a", "b"].map(|uid| PodUid::new(uid).unwrap());
        let mut stuck = Box::pin(shares.run(&greedy, pending::<()>()));
        assert!(poll!(&mut stuck).is_pending());
        assert_eq!(shares.run(&greedy, ready(1)).now_or_never(), None);
        assert_eq!(shares.run(&bystander, ready(2)).now_or_never(), Some(2));
        drop(stuck);
        assert_eq!(shares.run(&greedy, ready(3)).now_or_never(), Some(3));
    }
}
