//! Threads for calls that may never return, such as a `stat` on a dead mount or a lookup at a deaf name server.
//!
//! Such a call cannot be cancelled, so it must not run on tokio's blocking pool, which all healthy work shares.

mod threads;

use std::{
    fmt, io,
    sync::Arc,
    time::{Duration, Instant},
};

use keelet_model::{Failure, text::printable};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use self::threads::{Threads, Work};

/// Runs blocking calls so that one which hangs holds up only its own subject and its own owner.
///
/// The subject of a call is what may hang: a path, a volume, a host name. The owner is whom the call is for, as a rule
/// a pod. There is at most one call for each subject, and each owner has its own share of threads. Owners have no
/// queue in common, so any number of stuck ones delay no other.
#[derive(Clone)]
pub struct Bulkhead(Arc<Shared>);

struct Shared {
    threads_per_owner: usize,
    timeout: Duration,
    running: Mutex<Vec<Call>>,
    call_returned: Notify,
    threads: Threads,
}

struct Call {
    owner: String,
    subject: String,
    started: Instant,
}

/// A call's place among those that run. Its thread holds it, so the place stays taken if the caller gives up.
struct Permit {
    shared: Arc<Shared>,
    subject: String,
}

/// Why [`Bulkhead::run`] has no result. Each variant names a subject.
#[derive(Debug)]
pub enum Unfinished {
    /// The call began and has not returned in time. It may yet take effect.
    TimedOut(String),
    /// The call never began, because an earlier one for this subject has not returned.
    Blocked(String),
    /// The call never began, because the system refused a thread.
    NoThread(String, io::Error),
    /// The call panicked.
    Panicked(String),
}

impl Bulkhead {
    /// `timeout` is how long a caller waits in all: for its turn, and then for the call.
    pub fn new(threads_per_owner: usize, timeout: Duration) -> Self {
        let (running, call_returned, threads) = Default::default();
        Self(Arc::new(Shared { threads_per_owner, timeout, running, call_returned, threads }))
    }

    /// Runs `work` on a thread of its own, once no other call for `subject` runs and `owner` has a thread to spare.
    ///
    /// This fails at once if the calls in the way are overdue themselves. Work that has begun runs to its end, even
    /// if this times out or is dropped. It must leave its thread as it found it, for the next call.
    pub async fn run<T: Send + 'static>(
        &self,
        owner: &str,
        subject: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Unfinished> {
        let deadline = tokio::time::Instant::now() + self.0.timeout;
        let permit = self.wait_for_permit(owner, subject, deadline).await?;
        let (sender, receiver) = oneshot::channel();
        let call: Work = Box::new(move || {
            let result = work();
            // Before the answer, so that the caller's next call finds the place free.
            drop(permit);
            let _ = sender.send(result);
        });
        self.0.threads.start(call).map_err(|error| Unfinished::NoThread(subject.into(), error))?;
        match tokio::time::timeout_at(deadline, receiver).await {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(_)) => Err(Unfinished::Panicked(subject.into())),
            Err(_) => Err(Unfinished::TimedOut(subject.into())),
        }
    }

    async fn wait_for_permit(
        &self,
        owner: &str,
        subject: &str,
        deadline: tokio::time::Instant,
    ) -> Result<Permit, Unfinished> {
        loop {
            // Made before the attempt, so that a call which returns just after it is not missed.
            let call_returned = self.0.call_returned.notified();
            let (ahead, running_for) = match self.try_permit(owner, subject) {
                Ok(permit) => return Ok(permit),
                Err(in_the_way) => in_the_way,
            };
            if running_for >= self.0.timeout || tokio::time::timeout_at(deadline, call_returned).await.is_err() {
                return Err(Unfinished::Blocked(ahead));
            }
        }
    }

    /// The error is the subject and the age of the youngest call whose return would make room.
    fn try_permit(&self, owner: &str, subject: &str) -> Result<Permit, (String, Duration)> {
        let mut running = self.0.running.lock();
        let mut in_the_way = running.iter().find(|call| call.subject == subject);
        let mut owned = running.iter().filter(|call| call.owner == owner);
        if in_the_way.is_none() && owned.clone().count() >= self.0.threads_per_owner {
            in_the_way = owned.next_back();
        }
        if let Some(call) = in_the_way {
            return Err((call.subject.clone(), call.started.elapsed()));
        }
        running.push(Call { owner: owner.into(), subject: subject.into(), started: Instant::now() });
        Ok(Permit { shared: self.0.clone(), subject: subject.into() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shared.running.lock().retain(|call| call.subject != self.subject);
        self.shared.call_returned.notify_waiters();
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut(subject) => write!(f, "timed out waiting for {}", printable(subject)),
            Self::Blocked(subject) => write!(f, "an earlier call for {} has not returned", printable(subject)),
            Self::NoThread(subject, error) => write!(f, "cannot start a thread for {}: {error}", printable(subject)),
            Self::Panicked(subject) => write!(f, "the call for {} panicked", printable(subject)),
        }
    }
}

impl std::error::Error for Unfinished {}

impl From<Unfinished> for Failure {
    fn from(unfinished: Unfinished) -> Self {
        Self::unknown(unfinished)
    }
}

impl From<Unfinished> for io::Error {
    fn from(unfinished: Unfinished) -> Self {
        let kind = match &unfinished {
            Unfinished::TimedOut(_) | Unfinished::Blocked(_) => io::ErrorKind::TimedOut,
            Unfinished::NoThread(_, error) => error.kind(),
            Unfinished::Panicked(_) => io::ErrorKind::Other,
        };
        Self::new(kind, unfinished)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    /// Begins a call and abandons it. It returns when the sender is dropped.
    fn hang(bulkhead: &Bulkhead, owner: &str, subject: &str) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        assert!(bulkhead.run(owner, subject, move || released.recv()).now_or_never().is_none());
        release
    }

    #[tokio::test]
    async fn many_stuck_owners_do_not_delay_a_healthy_one() {
        let bulkhead = Bulkhead::new(1, LONG);
        let _stuck: Vec<_> = (0..600).map(|pod| hang(&bulkhead, &pod.to_string(), &format!("/mnt/{pod}"))).collect();
        assert_eq!(bulkhead.run("healthy", "/var", || 7).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_call_waits_for_the_abandoned_one_on_its_subject() {
        let bulkhead = Bulkhead::new(4, LONG);
        let release = hang(&bulkhead, "a", "/mnt");
        let mut second = Box::pin(bulkhead.run("b", "/mnt", || 2));
        assert!(second.as_mut().now_or_never().is_none());
        assert_eq!(bulkhead.0.running.lock().len(), 1);
        drop(release);
        assert_eq!(second.await.unwrap(), 2);
    }

    #[tokio::test]
    async fn an_owner_gets_no_more_than_its_share() {
        let bulkhead = Bulkhead::new(2, LONG);
        let _stuck: Vec<_> = (0..10).map(|volume| hang(&bulkhead, "pod", &volume.to_string())).collect();
        assert_eq!(bulkhead.0.running.lock().len(), 2);
    }

    #[tokio::test]
    async fn an_overdue_call_fails_its_caller_and_then_the_next_at_once() {
        let bulkhead = Bulkhead::new(1, Duration::from_millis(10));
        let (_release, released) = mpsc::channel::<()>();
        let first = bulkhead.run("pod", "/mnt", move || released.recv()).await;
        assert_eq!(first.unwrap_err().to_string(), "timed out waiting for /mnt");
        tokio::time::sleep(Duration::from_millis(10)).await;
        for (owner, subject) in [("other", "/mnt"), ("pod", "/other")] {
            let next = bulkhead.run(owner, subject, || ()).now_or_never().unwrap();
            assert_eq!(next.unwrap_err().to_string(), "an earlier call for /mnt has not returned");
        }
    }

    #[tokio::test]
    async fn a_panic_frees_the_subject() {
        let bulkhead = Bulkhead::new(1, LONG);
        let panicked = bulkhead.run::<()>("pod", "/mnt", || panic!("on purpose")).await;
        assert!(matches!(panicked, Err(Unfinished::Panicked(_))));
        bulkhead.run("pod", "/mnt", || ()).await.unwrap();
    }
}
