//! One-shot notice of a change to a file, for any number of files on one inotify instance.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use futures::StreamExt;
use inotify::{EventMask, Inotify, WatchMask, Watches};
use tokio::{
    sync::{Mutex, Notify},
    task::AbortHandle,
};

type Armed = Arc<Mutex<HashMap<i32, Arc<Notify>>>>;

pub(crate) struct Alarms {
    watches: Watches,
    /// Locked while a watch is added, so that its event cannot arrive before its entry.
    armed: Armed,
    dispatcher: AbortHandle,
}

impl Alarms {
    pub(crate) fn start() -> io::Result<Self> {
        let mut events = Inotify::init()?.into_event_stream(vec![0; 1024])?;
        let (watches, armed) = (events.watches(), Armed::default());
        let waiting = armed.clone();
        let dispatcher = tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let mut waiting = waiting.lock().await;
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    waiting.drain().for_each(|(_, bell)| bell.notify_one());
                } else if let Some(bell) = waiting.remove(&event.wd.get_watch_descriptor_id()) {
                    bell.notify_one();
                }
            }
        });
        Ok(Self { watches, armed, dispatcher: dispatcher.abort_handle() })
    }

    /// Rings `bell` once, when the file is next written, moved or removed. Blocks.
    pub(crate) fn arm(&self, path: &Path, bell: Arc<Notify>) -> io::Result<()> {
        let mask = WatchMask::MODIFY | WatchMask::MOVE_SELF | WatchMask::ATTRIB | WatchMask::ONESHOT;
        let mut armed = self.armed.blocking_lock();
        armed.insert(self.watches.clone().add(path, mask)?.get_watch_descriptor_id(), bell);
        Ok(())
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        self.dispatcher.abort();
    }
}
