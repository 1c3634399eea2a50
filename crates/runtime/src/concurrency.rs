//! Keeps a burst of heavy calls from thrashing the runtime, without letting hung ones block the rest.

use std::{pin::pin, time::Duration};

use keelet_model::launch::Queue;
use tokio::{sync::Semaphore, time::timeout};

/// A call that takes longer than this is presumed stuck, and lets the next one begin.
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// A shorter wait is usual in a burst, and is not reported: that would cost the core two syncs for each call.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// Hears that an operation has begun to wait in one of this crate's queues, and `None` when its turn has come.
pub type OnQueue<'a> = &'a (dyn Fn(Option<Queue>) + Sync);

/// First come, first served.
pub(crate) struct ConcurrencyLimit {
    queue: Queue,
    turns: Semaphore,
}

impl ConcurrencyLimit {
    pub(crate) fn new(queue: Queue, at_once: usize) -> Self {
        Self { queue, turns: Semaphore::new(at_once) }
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
        let prompt = timeout(LONGEST_TURN, &mut call).await;
        drop(turn);
        match prompt {
            Ok(reply) => reply,
            Err(_) => call.await,
        }
    }
}
