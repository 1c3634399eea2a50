//! Turn-taking, reminders and back-off.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::BoxFuture;
use keelet_model::{Failure, PodUid};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, mpsc::UnboundedSender};
use tokio_util::task::AbortOnDropHandle;

pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

/// Runs the work to its end even if the caller stops waiting, so the locks that it holds cover the whole of its calls.
pub(crate) async fn to_the_end<T: Send + 'static>(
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

    pub(crate) async fn alone(&self, key: &K) -> OwnedRwLockWriteGuard<()> {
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
pub(crate) struct Reminders {
    core: UnboundedSender<PodUid>,
    pending: Mutex<BTreeMap<(PodUid, String), AbortOnDropHandle<()>>>,
}

impl Reminders {
    pub(crate) fn new(core: UnboundedSender<PodUid>) -> Self {
        Self { core, pending: Mutex::default() }
    }

    /// Replaces the pod's earlier reminder on the same subject.
    pub(crate) fn set(&self, pod: &PodUid, subject: &str, due: BoxFuture<'static, ()>) {
        let (core, uid) = (self.core.clone(), pod.clone());
        let task = spawn(async move {
            due.await;
            drop(core.send(uid));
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

/// Paces the retries of work that belongs to no pod.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(60);

    /// A first failure is usually a socket that does not listen yet, so the warning comes with the second.
    pub(crate) fn pause(&mut self, doing: impl Display, failure: &Failure) -> tokio::time::Sleep {
        let delay = Self::FIRST.saturating_mul(2_u32.saturating_pow(self.failures)).min(Self::LONGEST);
        self.failures = self.failures.saturating_add(1);
        if self.failures == 2 {
            tracing::warn!("cannot {doing}, and will keep trying: {failure}");
        } else {
            tracing::debug!(failures = self.failures, "cannot {doing}: {failure}");
        }
        tokio::time::sleep(delay)
    }
}
