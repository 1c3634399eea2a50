//! Tasks, locks by key, wake-ups for the core, and retries.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::BoxFuture;
use keelet_model::{Failure, PodUid};
use keelet_retry::{Backoff, LogOnce};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, mpsc::UnboundedSender};
use tokio_util::task::AbortOnDropHandle;

/// A task whose panic ends the process. It is aborted when this is dropped.
pub(crate) struct Standing(tokio::task::AbortHandle);

impl Standing {
    pub(crate) fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(keelet_host::standing::spawn_finite(name, task))
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

/// Runs the work to its end even if the caller stops waiting, so the locks that it holds cover the whole of its calls.
pub(crate) async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Failure>> + Send + 'static,
) -> Result<T, Failure> {
    tokio::spawn(work).await.map_err(Failure::unknown)?
}

/// A lock for each key, which takes memory only while it is wanted.
pub(crate) struct Locks<K>(Mutex<BTreeMap<K, Weak<RwLock<()>>>>);

impl<K: Ord + Clone> Locks<K> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(crate) async fn shared(&self, key: &K) -> OwnedRwLockReadGuard<()> {
        self.of(key).read_owned().await
    }

    pub(crate) async fn exclusive(&self, key: &K) -> OwnedRwLockWriteGuard<()> {
        self.of(key).write_owned().await
    }

    fn of(&self, key: &K) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.clone(), Arc::downgrade(&lock));
        lock
    }
}

/// Tells the core when a call for a pod has become worth repeating.
pub(crate) struct Wakeups {
    core: UnboundedSender<PodUid>,
    pending: Mutex<BTreeMap<(PodUid, String), AbortOnDropHandle<()>>>,
}

impl Wakeups {
    pub(crate) fn new(core: UnboundedSender<PodUid>) -> Self {
        Self { core, pending: Mutex::default() }
    }

    /// Replaces the pod's earlier wake-up on the same subject.
    pub(crate) fn set(&self, pod: &PodUid, subject: &str, due: BoxFuture<'static, ()>) {
        let (core, uid) = (self.core.clone(), pod.clone());
        let task = spawn(async move {
            due.await;
            // This fails only if the agent is ending.
            let _ = core.send(uid);
        });
        self.pending.lock().insert((pod.clone(), subject.to_owned()), task);
    }

    pub(crate) fn after(&self, pod: &PodUid, subject: &str, delay: Duration) {
        self.set(pod, subject, Box::pin(tokio::time::sleep(delay)));
    }

    pub(crate) fn forget(&self, pod: &PodUid) {
        self.pending.lock().retain(|(uid, _), _| uid != pod);
    }
}

/// Paces and logs the retries of work that belongs to no pod.
pub(crate) struct Retries {
    backoff: Backoff,
    log: LogOnce,
    has_failed: bool,
}

impl Default for Retries {
    fn default() -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(60));
        Self { backoff, log: LogOnce::default(), has_failed: false }
    }
}

impl Retries {
    /// Returns the wait before the next attempt. A first failure is usually a socket that does not listen yet, so
    /// warnings begin with the second.
    pub(crate) fn after_failure(&mut self, doing: impl Display, failure: &Failure) -> tokio::time::Sleep {
        if self.has_failed && self.log.failed(failure) {
            tracing::warn!("cannot {doing}, and will keep trying: {failure}");
        } else {
            tracing::debug!("cannot {doing}: {failure}");
        }
        self.has_failed = true;
        tokio::time::sleep(self.backoff.next_delay())
    }
}
