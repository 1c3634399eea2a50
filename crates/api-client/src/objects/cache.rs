//! One copy and one watch of each object, shared by the pods that use it.

use std::{
    any::Any,
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use keelet_model::{Failure, PodUid, objects::Dependency};
use keelet_retry::Backoff;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::Changes;
use crate::{
    ApiClient,
    client::decode,
    retry::{Task, jitter},
    watch::Header,
};

const FASTEST_POLL: Duration = Duration::from_millis(500);
const SLOWEST_AWAITED_POLL: Duration = Duration::from_secs(5);
const DEFAULT_POLL: Duration = Duration::from_secs(60);
/// How long a new pod waits for a fresh copy of an object before it gets the cached one.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);

/// How a cached object is kept up to date.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freshness {
    Watched,
    /// Read again only for a new pod, in case it was deleted and made anew.
    Immutable,
    /// Read again after each use, and now and then.
    Polled,
    /// Polled often, since a pod is waiting for it to change.
    Awaited,
}

pub(super) trait Kind: DeserializeOwned + Send + Sync + 'static {
    const WHILE_ABSENT: Freshness = Freshness::Watched;

    fn freshness(&self) -> Freshness {
        Freshness::Watched
    }
}

type Object = Arc<dyn Any + Send + Sync>;
type Decoded = Result<(Object, Freshness), Failure>;

/// A `Kind` without its type, so that the cache's code exists once.
#[derive(Clone, Copy)]
struct Codec {
    decode: fn(&[u8]) -> Decoded,
    while_absent: Freshness,
}

pub(super) struct Cache {
    api_client: ApiClient,
    changed: Changes,
    poll: Duration,
    /// Each refresh that has outlasted [`REFRESH_TIMEOUT`] holds a receiver. While there is one, the server is stalled.
    overdue: watch::Sender<()>,
    /// By path.
    entries: Mutex<HashMap<String, Arc<Entry>>>,
}

struct Entry {
    api_client: ApiClient,
    changed: Changes,
    path: String,
    /// The object as pods are told of it.
    dependency: Dependency,
    codec: Codec,
    poll: Duration,
    /// Held during a direct read, so that pods that start together share one.
    reading: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pods: BTreeSet<PodUid>,
    /// `None` until the server has answered.
    known: Option<Known>,
    /// Counts changes, so that a slow read does not undo what the watch has brought since.
    changes: u64,
    /// A pod was told that the object could not be read.
    owed: bool,
    updater: Option<(Freshness, Task)>,
}

struct Known {
    object: Option<Object>,
    version: String,
    freshness: Freshness,
}

impl Cache {
    pub(super) fn new(api_client: ApiClient, changed: Changes) -> Self {
        Self { api_client, changed, poll: DEFAULT_POLL, overdue: watch::Sender::new(()), entries: Mutex::default() }
    }

    pub(super) fn polling_every(self, period: Duration) -> Self {
        Self { poll: period.max(FASTEST_POLL), ..self }
    }

    pub(super) async fn read<T: Kind>(
        &self,
        pod: &PodUid,
        path: &str,
        dependency: Dependency,
    ) -> Result<Option<Arc<T>>, Failure> {
        let decode = |bytes: &[u8]| {
            let object: T = decode(bytes)?;
            let freshness = object.freshness();
            Ok((Arc::new(object) as Object, freshness))
        };
        let entry = self.entry(path, dependency, Codec { decode, while_absent: T::WHILE_ABSENT });
        Ok(entry.read(pod, &self.overdue).await?.and_then(|object| object.downcast().ok()))
    }

    pub(super) fn release(&self, pod: &PodUid) {
        self.entries.lock().retain(|_, entry| {
            let pods = &mut entry.state.lock().pods;
            pods.remove(pod);
            !pods.is_empty()
        });
    }

    fn entry(&self, path: &str, dependency: Dependency, codec: Codec) -> Arc<Entry> {
        let new = || {
            let (api_client, changed) = (self.api_client.clone(), self.changed.clone());
            let (reading, state) = Default::default();
            Arc::new(Entry {
                api_client,
                changed,
                path: path.into(),
                dependency,
                codec,
                poll: self.poll,
                reading,
                state,
            })
        };
        self.entries.lock().entry(path.into()).or_insert_with(new).clone()
    }
}

impl Entry {
    /// A pod that has had the object gets the cached copy at once, and is told if that turns out to be old.
    async fn read(self: &Arc<Self>, pod: &PodUid, overdue: &watch::Sender<()>) -> Result<Option<Object>, Failure> {
        let (is_newcomer, known, changes) = {
            let mut state = self.state.lock();
            let known = state.known.as_ref().map(|known| (known.freshness, known.object.is_some()));
            (state.pods.insert(pod.clone()), known, state.changes)
        };
        let mut outcome = Ok(());
        match known {
            None => {
                let _unanswered = Unanswered(self);
                outcome = self.fetch(changes, Some(pod)).await;
            }
            Some((Freshness::Watched, true)) => {}
            // An object is often created just before its pod, and neither a watch nor a poll may have told yet.
            Some(_) if is_newcomer => self.refresh_unless_stalled(changes, overdue).await,
            Some((Freshness::Polled | Freshness::Awaited, _)) if self.reading.try_lock().is_ok() => {
                self.spawn_refresh(changes);
            }
            Some(_) => {}
        }
        match &self.state.lock().known {
            Some(known) => Ok(known.object.clone()),
            None => outcome.map(|()| None),
        }
    }

    async fn refresh_unless_stalled(self: &Arc<Self>, changes: u64, overdue: &watch::Sender<()>) {
        let mut refresh = self.spawn_refresh(changes);
        let is_stalled = overdue.receiver_count() > 0;
        if !is_stalled && timeout(REFRESH_TIMEOUT, &mut refresh).await.is_err() {
            let marker = overdue.subscribe();
            tokio::spawn(async move {
                let _ = refresh.await;
                drop(marker);
            });
        }
    }

    fn spawn_refresh(self: &Arc<Self>, changes: u64) -> tokio::task::JoinHandle<()> {
        let entry = self.clone();
        tokio::spawn(async move { entry.refresh(changes).await })
    }

    async fn refresh(self: &Arc<Self>, changes: u64) {
        if let Err(failure) = self.fetch(changes, None).await {
            tracing::debug!("cannot read {}: {failure}", self.path);
        }
    }

    /// A direct read, which is quicker than a list. It counts only if nothing has changed since `changes`.
    async fn fetch(self: &Arc<Self>, changes: u64, reader: Option<&PodUid>) -> Result<(), Failure> {
        let _alone = self.reading.lock().await;
        let outdated = || self.state.lock().changes != changes;
        if outdated() {
            return Ok(());
        }
        let bytes = self.api_client.get_bytes(&self.path).await?;
        if outdated() { Ok(()) } else { self.store(bytes.as_deref(), reader) }
    }

    /// Tells the pods of a change, except the one that is about to be given the object.
    fn store(self: &Arc<Self>, bytes: Option<&[u8]>, reader: Option<&PodUid>) -> Result<(), Failure> {
        let header = bytes.map(decode::<Header<'_>>).transpose()?.unwrap_or_default();
        let mut state = self.state.lock();
        if state.known.as_ref().is_some_and(|known| known.version == header.metadata.resource_version) {
            return Ok(());
        }
        let (object, freshness) = bytes.map(|bytes| (self.codec.decode)(&header.slim(bytes))).transpose()?.unzip();
        let freshness = freshness.unwrap_or(self.codec.while_absent);
        let before = state.known.replace(Known { object, version: header.metadata.resource_version, freshness });
        state.changes += 1;
        if std::mem::take(&mut state.owed) || before.is_some() {
            for pod in state.pods.iter().filter(|pod| Some(*pod) != reader) {
                let _ = self.changed.send((pod.clone(), self.dependency.clone()));
            }
        }
        self.keep(&mut state, freshness);
        Ok(())
    }

    fn keep(self: &Arc<Self>, state: &mut State, freshness: Freshness) {
        if state.updater.as_ref().is_some_and(|(running, _)| *running == freshness) {
            return;
        }
        let entry = Arc::downgrade(self);
        let task = match freshness {
            Freshness::Immutable => None,
            Freshness::Watched => {
                Some(Task::spawn("the watch of an object", follow(entry, self.api_client.clone(), self.path.clone())))
            }
            Freshness::Polled => Some(Task::spawn("the poll of an object", poll(entry, self.poll, self.poll))),
            Freshness::Awaited => Some(Task::spawn(
                "the poll of an object",
                poll(entry, FASTEST_POLL, SLOWEST_AWAITED_POLL.min(self.poll)),
            )),
        };
        state.updater = task.map(|task| (freshness, task));
    }
}

/// If a first read fails or is dropped, the pods still hear when the object can be read.
struct Unanswered<'a>(&'a Arc<Entry>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.known.is_none() {
            state.owed = true;
            self.0.keep(&mut state, self.0.codec.while_absent);
        }
    }
}

async fn follow(entry: Weak<Entry>, api_client: ApiClient, path: String) {
    let mut sink = |bytes: Option<&[u8]>| {
        if let Some(Err(failure)) = entry.upgrade().map(|entry| entry.store(bytes, None)) {
            tracing::warn!("ignoring a change of {path}: {failure}");
        }
    };
    api_client.follow_one(&path, &mut sink).await;
}

async fn poll(entry: Weak<Entry>, first: Duration, longest: Duration) {
    let mut pauses = Backoff::new(first, longest);
    loop {
        // A steady period is kept to, where a back-off would shorten it by a quarter.
        sleep(if first == longest { jitter(first, 0.8, 1.2) } else { pauses.next_delay() }).await;
        let Some(entry) = entry.upgrade() else { return };
        let changes = entry.state.lock().changes;
        entry.refresh(changes).await;
    }
}
