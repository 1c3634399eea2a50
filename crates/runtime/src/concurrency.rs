//! Keeps a burst of heavy calls from thrashing the runtime, without letting hung ones block the rest.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use keelet_model::{PodUid, launch::Queue};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

/// A call that takes longer than this is presumed stuck, and lets the next one begin.
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// containerd's shim, which serves one pod, deadlocks if over 32 exits queue up while it signals a container
/// (containerd#13814). Each stop causes a few: the container's, and those of the `runc` commands that it takes.
const STOPS_AT_ONCE: usize = 8;
/// By then a stop has sent its signal, and only waits for the process.
const LONGEST_STOP_TURN: Duration = Duration::from_millis(500);
/// A shorter wait is usual in a burst, and is not reported: that would cost the core two syncs for each call.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// Hears that an operation has begun to wait in one of this crate's queues, and `None` when its turn has come.
pub type OnQueue<'a> = &'a (dyn Fn(Option<Queue>) + Sync);

/// First come, first served.
pub(crate) struct ConcurrencyLimit {
    queue: Queue,
    turns: Semaphore,
    longest_turn: Duration,
}

/// A limit on the stops of containers for each pod that has any under way.
#[derive(Default)]
pub(crate) struct StopLimits(Mutex<BTreeMap<PodUid, Weak<ConcurrencyLimit>>>);

impl StopLimits {
    pub(crate) fn of(&self, pod: &PodUid) -> Arc<ConcurrencyLimit> {
        let mut limits = self.0.lock();
        if let Some(limit) = limits.get(pod).and_then(Weak::upgrade) {
            return limit;
        }
        limits.retain(|_, limit| limit.strong_count() > 0);
        let limit = Arc::new(ConcurrencyLimit {
            longest_turn: LONGEST_STOP_TURN,
            ..ConcurrencyLimit::new(Queue::TearDowns, STOPS_AT_ONCE)
        });
        limits.insert(pod.clone(), Arc::downgrade(&limit));
        limit
    }
}

impl ConcurrencyLimit {
    pub(crate) fn new(queue: Queue, at_once: usize) -> Self {
        Self { queue, turns: Semaphore::new(at_once), longest_turn: LONGEST_TURN }
    }

    pub(crate) async fn run<T>(&self, on_queue: OnQueue<'_>, call: impl Future<Output = T>) -> T {
        let mut acquire = pin!(self.turns.acquire());
        let turn = match timeout(NOTABLE_WAIT, &mut acquire).await {
            Ok(turn) => turn,
            Err(_) => {
                on_queue(Some(self.queue.clone()));
                let turn = acquire.await;
                on_queue(None);
                turn
            }
        };
        let mut call = pin!(call);
        let prompt = timeout(self.longest_turn, &mut call).await;
        drop(turn);
        match prompt {
            Ok(reply) => reply,
            Err(_) => call.await,
        }
    }
}
