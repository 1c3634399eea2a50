//! Leaves a busy API server alone for as long as it asks.

use std::{pin::pin, time::Duration};

use keelet_model::Failure;
use keelet_retry::{Backoff, LogOnce};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::retry::jitter;

/// How long the one request that tries the server again keeps the others waiting for its answer.
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// The pause that all requests of one kind observe together, such as the watches of ConfigMaps.
///
/// After a pause, one request goes ahead. The others follow only if the server takes it, so three hundred watches
/// cost a busy server no more than one does.
pub(crate) struct Throttle {
    /// A server that asks for more gets this.
    longest_pause: Duration,
    state: Mutex<State>,
    turn: tokio::sync::Mutex<()>,
}

struct State {
    /// Set from a refusal until the next request that is taken.
    paused_until: Option<Instant>,
    backoff: Backoff,
    log: LogOnce,
}

/// Permission to send one request.
pub(crate) struct Turn<'a>(Option<tokio::sync::MutexGuard<'a, ()>>);

impl Throttle {
    pub(crate) fn new(longest_pause: Duration) -> Self {
        let backoff = Backoff::new(Duration::from_secs(1), longest_pause.min(Duration::from_secs(16)));
        let state = Mutex::new(State { paused_until: None, backoff, log: LogOnce::default() });
        Self { longest_pause, state, turn: tokio::sync::Mutex::default() }
    }

    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.state.lock().paused_until
    }

    /// Waits until a request may be sent. Callers are served in order of arrival.
    pub(crate) async fn wait(&self) -> Turn<'_> {
        if self.paused_until().is_none() {
            return Turn(None);
        }
        let turn = self.turn.lock().await;
        loop {
            match self.paused_until() {
                None => return Turn(None),
                Some(until) if until <= Instant::now() => return Turn(Some(turn)),
                Some(until) => sleep_until(until).await,
            }
        }
    }

    /// Begins a pause of at least `retry_after`, which grows while refusals go on.
    pub(crate) fn pause(&self, retry_after: Duration) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let mut pause = jitter(retry_after, 1.0, 1.25).min(self.longest_pause);
        // Requests that were sent together and refused together count as one refusal.
        if state.paused_until.is_none_or(|until| until <= now) {
            pause = pause.max(state.backoff.next_delay());
        }
        state.paused_until = state.paused_until.max(Some(now + pause));
    }

    /// Whether this refusal differs from the last, and so should be logged.
    pub(crate) fn is_new(&self, refusal: &Failure) -> bool {
        self.state.lock().log.failed(refusal)
    }

    /// The server has taken a request. One that was sent before the pause began does not cut it short.
    pub(crate) fn resume(&self) {
        let mut state = self.state.lock();
        state.log.succeeded();
        if state.paused_until.take_if(|until| *until <= Instant::now()).is_some() {
            state.backoff.reset();
        }
    }
}

impl Turn<'_> {
    /// Runs the request, which must tell the [`Throttle`] how it was answered.
    pub(crate) async fn take<T>(self, request: impl Future<Output = T>) -> T {
        let mut request = pin!(request);
        if let Some(_others_wait) = self.0
            && let Ok(outcome) = timeout(LONGEST_TURN, &mut request).await
        {
            return outcome;
        }
        request.await
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn many_requests_cost_one_for_each_pause_and_then_go_together() {
        let (throttle, began, sent) = (Throttle::new(Duration::MAX), Instant::now(), Mutex::new(Vec::new()));
        let retry_after = Duration::from_secs(20);
        throttle.pause(retry_after);
        let request = async || {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let mut sent = sent.lock();
            sent.push(began.elapsed());
            if sent.len() <= 2 { throttle.pause(retry_after) } else { throttle.resume() }
        };
        join_all((0..300).map(|_| async { throttle.wait().await.take(request()).await })).await;
        let sent = sent.into_inner();
        assert!(sent[0] >= retry_after && sent[1] >= sent[0] + retry_after && sent[2] >= sent[1] + retry_after);
        assert!(sent[299] - sent[2] < Duration::from_secs(1));
    }

    #[tokio::test(start_paused = true)]
    async fn pause_is_bounded_and_a_late_success_does_not_end_it() {
        let throttle = Throttle::new(Duration::from_secs(10));
        throttle.pause(Duration::MAX);
        throttle.resume();
        assert_eq!(throttle.paused_until(), Some(Instant::now() + Duration::from_secs(10)));
    }
}
