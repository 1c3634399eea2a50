//! Notice of changes in the directories of followed logs. Every follower shares one inotify instance, since a user
//! may have only 128 by default, and the pods that run as root need theirs.

use std::{collections::HashMap, ffi::OsString, io, path::Path, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask, Watches};
use keelet_host::standing;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::AbortHandle, time::sleep};

/// The least time between two looks at a busy log.
const PACE: Duration = Duration::from_millis(10);

/// The subscribers to each watch descriptor.
type Subscribers = Arc<Mutex<HashMap<i32, Vec<Arc<Inbox>>>>>;

pub(crate) struct DirectoryWatcher {
    watches: Watches,
    subscribers: Subscribers,
    dispatcher: AbortHandle,
}

/// What has happened in a directory besides writes.
#[derive(Default)]
pub(crate) struct Changes {
    /// A file may have appeared.
    pub(crate) rescan: bool,
    /// The files that their writer has closed.
    pub(crate) closed: Vec<OsString>,
}

#[derive(Default)]
struct Inbox {
    changes: Mutex<Changes>,
    changed: Notify,
}

/// The directory is watched until its last subscription is dropped.
pub(crate) struct Subscription {
    watcher: Arc<DirectoryWatcher>,
    watch: WatchDescriptor,
    inbox: Arc<Inbox>,
}

impl DirectoryWatcher {
    pub(crate) fn start() -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream(vec![0; 1024])?;
        let (watches, subscribers) = (events.watches(), Subscribers::default());
        let dispatcher = standing::spawn("the watch on followed logs", dispatch(events, subscribers.clone()));
        Ok(Self { watches, subscribers, dispatcher })
    }

    /// Blocks.
    pub(crate) fn subscribe(self: &Arc<Self>, directory: &Path) -> io::Result<Subscription> {
        let mask = WatchMask::MODIFY | WatchMask::CREATE | WatchMask::MOVED_TO | WatchMask::CLOSE_WRITE;
        let (watch, inbox) = (self.watches.clone().add(directory, mask)?, Arc::<Inbox>::default());
        self.subscribers.lock().entry(watch.get_watch_descriptor_id()).or_default().push(inbox.clone());
        let subscription = Subscription { watcher: self.clone(), watch, inbox };
        // Adding a watch can hang, so no lock was held, and the last earlier subscriber may have removed it since.
        if self.watches.clone().add(directory, mask)? != subscription.watch {
            return self.subscribe(directory);
        }
        Ok(subscription)
    }
}

impl Drop for DirectoryWatcher {
    fn drop(&mut self) {
        self.dispatcher.abort();
    }
}

impl Subscription {
    /// Waits until a file has been written or has changed otherwise. It is cancel safe.
    pub(crate) async fn next(&self) -> Changes {
        self.inbox.changed.notified().await;
        std::mem::take(&mut self.inbox.changes.lock())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let (mut subscribers, id) = (self.watcher.subscribers.lock(), self.watch.get_watch_descriptor_id());
        let inboxes = subscribers.entry(id).or_default();
        inboxes.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
        if inboxes.is_empty() {
            subscribers.remove(&id);
            // It fails if the directory has gone, and the watch with it.
            let _ = self.watcher.watches.clone().remove(self.watch.clone());
        }
    }
}

async fn dispatch(mut events: EventStream<Vec<u8>>, subscribers: Subscribers) {
    while let Some(Ok(first)) = events.next().await {
        deliver(&first, &subscribers);
        while let Some(Some(Ok(event))) = events.next().now_or_never() {
            deliver(&event, &subscribers);
        }
        // Meanwhile the kernel merges the events of a run of writes.
        sleep(PACE).await;
    }
}

fn deliver(event: &EventOwned, subscribers: &Subscribers) {
    let subscribers = subscribers.lock();
    let concerned: Vec<_> = if event.mask.contains(EventMask::Q_OVERFLOW) {
        subscribers.values().flatten().collect()
    } else {
        subscribers.get(&event.wd.get_watch_descriptor_id()).into_iter().flatten().collect()
    };
    for inbox in concerned {
        let mut changes = inbox.changes.lock();
        changes.rescan |= event.mask != EventMask::MODIFY;
        if event.mask == EventMask::CLOSE_WRITE {
            changes.closed.extend(event.name.clone());
        }
        inbox.changed.notify_one();
    }
}
