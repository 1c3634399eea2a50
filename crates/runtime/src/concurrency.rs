//! Keeps a burst of heavy calls from thrashing the runtime, without letting hung ones block the rest.

use std::{pin::pin, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

/// A call that takes longer than this is presumed stuck, and lets the next one begin.
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// First come, first served.
pub(crate) struct ConcurrencyLimit(Semaphore);

impl ConcurrencyLimit {
    pub(crate) fn new(at_once: usize) -> Self {
        Self(Semaphore::new(at_once))
    }

    pub(crate) async fn take<T>(&self, call: impl Future<Output = T>) -> T {
        let turn = self.0.acquire().await;
        let mut call = pin!(call);
        let prompt = timeout(LONGEST_TURN, &mut call).await;
        drop(turn);
        match prompt {
            Ok(reply) => reply,
            Err(_) => call.await,
        }
    }
}
