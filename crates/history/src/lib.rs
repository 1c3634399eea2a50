//! The flight recorder: what happened to pods and to the node's conditions, kept on disk for `keeletctl`.
//!
//! It owns `keelet/history/` and one thread for it. [`Recorder::run`] is the one long-running future. Nothing waits for
//! it, and nothing that it stores is used for a decision, so a disk that is full, damaged or hung costs only history.

#![forbid(unsafe_code)]

mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use keelet_host::Bulkhead;
use keelet_model::{
    Failure, PodUid, Timestamp,
    control::{ConditionChange, ConditionState, Explanation},
    node::Condition,
};
use keelet_retry::LogOnce;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use self::store::{MOST_CHANGES, MOST_PODS, Store};

/// Lets the steps of one start or stop share a write.
const GATHERING: Duration = Duration::from_secs(1);
/// Keeps a probe that fails every second from wearing the disk.
const REST: Duration = Duration::from_secs(4);
const PRUNE_PERIOD: Duration = Duration::from_secs(3600);
/// The bound on the number of pods can be overrun by this many writes.
const WRITES_BETWEEN_PRUNES: usize = 100;
/// Within the time for which `keeletctl` waits.
const DISK_TIMEOUT: Duration = Duration::from_secs(3);

/// Clones share what has yet to be written.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    store: Store,
    disk: Bulkhead,
    pending: Mutex<Pending>,
    /// The conditions as they were last noted.
    conditions: Mutex<BTreeMap<&'static str, bool>>,
    news: Notify,
}

#[derive(Default)]
struct Pending {
    changed: BTreeSet<PodUid>,
    departed: Vec<Explanation>,
    conditions: Vec<ConditionChange>,
}

impl Recorder {
    /// Touches nothing yet. What the directory holds from before this moment is taken to be earlier agents'.
    pub fn new(directory: PathBuf) -> Self {
        Self(Arc::new(Shared {
            store: Store::new(directory, Timestamp::now()),
            disk: Bulkhead::new(1, DISK_TIMEOUT),
            pending: Mutex::default(),
            conditions: Mutex::default(),
            news: Notify::new(),
        }))
    }

    /// The pod has something new in its timeline, its incidents or its verdict.
    pub fn pod_changed(&self, uid: PodUid) {
        let mut pending = self.0.pending.lock();
        if pending.changed.len() < MOST_PODS {
            pending.changed.insert(uid);
        }
        self.0.news.notify_one();
    }

    /// The last word on a pod whose record is dropped.
    pub fn pod_departed(&self, explanation: Explanation) {
        let mut pending = self.0.pending.lock();
        if pending.departed.len() < MOST_PODS {
            pending.departed.push(explanation);
        }
        self.0.news.notify_one();
    }

    /// The node's conditions as they are now, changed or not.
    pub fn note_conditions(&self, conditions: &[Condition]) {
        let (mut known, mut pending) = (self.0.conditions.lock(), self.0.pending.lock());
        for Condition { kind, status, message, .. } in conditions {
            if known.insert(kind, *status) != Some(*status) && pending.conditions.len() < MOST_CHANGES {
                let condition = ConditionState { kind: (*kind).into(), status: *status, message: message.clone() };
                pending.conditions.push(ConditionChange { at: Timestamp::now(), condition });
                self.0.news.notify_one();
            }
        }
    }

    /// Writes what has been noted. `explain` gives the present state of those of the pods that the node still has.
    pub async fn run<F: Future<Output = Vec<Explanation>>>(self, explain: impl Fn(BTreeSet<PodUid>) -> F) {
        let (mut log, mut writes, mut prune_at) = (LogOnce::default(), 0, Instant::now());
        loop {
            let _ = timeout(PRUNE_PERIOD, self.0.news.notified()).await;
            sleep(GATHERING).await;
            let Pending { changed, departed: mut pods, conditions } = std::mem::take(&mut *self.0.pending.lock());
            pods.extend(explain(changed).await);
            writes += pods.len();
            let must_prune = writes >= WRITES_BETWEEN_PRUNES || prune_at <= Instant::now();
            if must_prune {
                (writes, prune_at) = (0, Instant::now() + PRUNE_PERIOD);
            }
            // Pruning goes first, since it may be what makes room.
            let written = self.on_disk(move |store| {
                let pruned = if must_prune { store.prune(Timestamp::now()) } else { Ok(()) };
                let pods = pods.into_iter().map(|pod| store.write_pod(pod));
                pods.fold(pruned.and(store.write_conditions(conditions)), Result::and).map_err(Failure::failed)
            });
            match written.await {
                Ok(()) => drop(log.succeeded()),
                Err(failure) if log.failed(&failure) => {
                    tracing::warn!(error = failure.message, "history is being lost")
                }
                Err(_) => {}
            }
            sleep(REST).await;
        }
    }

    /// Adds what earlier agents saw of the pod, as far as it can be read.
    pub async fn complete(&self, explanation: Explanation) -> Explanation {
        let own = explanation.clone();
        self.on_disk(move |store| Ok(store.complete(own))).await.unwrap_or(explanation)
    }

    /// The recorded pods that have this name or UID, the latest first. Each is shown as deleted.
    pub async fn find(&self, word: String) -> Result<Vec<Explanation>, Failure> {
        self.on_disk(move |store| store.find(&word).map_err(Failure::failed)).await
    }

    /// The changes of the node's conditions, oldest first, as far as they can be read.
    pub async fn condition_changes(&self) -> Vec<ConditionChange> {
        self.on_disk(|store| Ok(store.condition_changes())).await.unwrap_or_default()
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        const SUBJECT: &str = "the history of pods";
        let shared = Arc::clone(&self.0);
        self.0.disk.run(SUBJECT, SUBJECT, move || work(&shared.store)).await?
    }
}
