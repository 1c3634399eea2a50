//! One-shot notice of a change to a file, for any number of files on one inotify instance.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use futures::StreamExt;
use inotify::{EventMask, Inotify, WatchMask, Watches};
use keelet_host::standing;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::AbortHandle};

/// The bell of each watch descriptor.
type Armed = Arc<Mutex<HashMap<i32, Arc<Notify>>>>;

pub(crate) struct Alarms {
    watches: Watches,
    armed: Armed,
    dispatcher: AbortHandle,
}

impl Alarms {
    pub(crate) fn start() -> io::Result<Self> {
        let mut events = Inotify::init()?.into_event_stream(vec![0; 1024])?;
        let (watches, armed) = (events.watches(), Armed::default());
        let waiting = armed.clone();
        let dispatcher = standing::spawn("the watch on the sizes of container logs", async move {
            while let Some(Ok(event)) = events.next().await {
                let mut waiting = waiting.lock();
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    for (_, bell) in waiting.drain() {
                        bell.notify_one();
                    }
                } else if let Some(bell) = waiting.remove(&event.wd.get_watch_descriptor_id()) {
                    bell.notify_one();
                }
            }
        });
        Ok(Self { watches, armed, dispatcher })
    }

    /// Rings `bell` once, when the file is next written, moved or removed. Blocks.
    pub(crate) fn arm(&self, path: &Path, bell: Arc<Notify>) -> io::Result<()> {
        let mask = WatchMask::MODIFY | WatchMask::MOVE_SELF | WatchMask::ATTRIB | WatchMask::ONESHOT;
        let add = || self.watches.clone().add(path, mask).map(|watch| watch.get_watch_descriptor_id());
        // Adding a watch can hang, so no lock is held meanwhile, and the watch may fire before its bell is known.
        // Adding it again tells: one that has fired is gone, and the new one has another descriptor.
        let watch = add()?;
        self.armed.lock().insert(watch, bell.clone());
        if add().ok() != Some(watch) {
            self.armed.lock().remove(&watch);
            bell.notify_one();
        }
        Ok(())
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        self.dispatcher.abort();
    }
}
