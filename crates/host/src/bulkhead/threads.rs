//! Threads that stay a while after their call, since starting one costs more than most calls do.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, ThreadId},
    time::Duration,
};

use parking_lot::Mutex;

/// Just over the period of the most frequent standing job.
const LINGER: Duration = Duration::from_secs(6);

pub(super) type Work = Box<dyn FnOnce() + Send>;

/// Work never waits for a busy thread. The thread that was busy last is taken first, so that the others can end.
#[derive(Clone, Default)]
pub(super) struct Threads(Arc<Mutex<Vec<Idle>>>);

struct Idle {
    thread: ThreadId,
    inbox: mpsc::SyncSender<Work>,
}

impl Threads {
    pub(super) fn start(&self, work: Work) -> io::Result<()> {
        // The lock is given up first, since the thread may run at once and then want it.
        let idle = self.0.lock().pop();
        if let Some(idle) = idle {
            return idle.inbox.send(work).map_err(|_| io::Error::other("an idle thread has ended"));
        }
        let threads = self.clone();
        let serve = move || std::iter::once(work).chain(std::iter::from_fn(|| threads.next())).for_each(|work| work());
        thread::Builder::new().name("bulkhead".into()).spawn(serve).map(drop)
    }

    /// `None` if this thread is no longer needed.
    fn next(&self) -> Option<Work> {
        let (thread, (inbox, received)) = (thread::current().id(), mpsc::sync_channel(1));
        self.0.lock().push(Idle { thread, inbox });
        received.recv_timeout(LINGER).ok().or_else(|| {
            // If it has been taken in the meantime, its work is on the way. If not, this closes the channel.
            self.0.lock().retain(|idle| idle.thread != thread);
            received.recv().ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_thread_is_used_again_and_a_busy_one_is_not_waited_for() {
        let (threads, (report, reports)) = (Threads::default(), mpsc::channel());
        let start = || {
            let (report, (release, released)) = (report.clone(), mpsc::channel::<()>());
            let work = move || {
                report.send(thread::current().id()).unwrap();
                released.recv().unwrap_err();
            };
            threads.start(Box::new(work)).unwrap();
            (reports.recv().unwrap(), release)
        };
        let ((busy, _held), (first, release)) = (start(), start());
        assert_ne!(busy, first);
        drop(release);
        while threads.0.lock().is_empty() {
            thread::yield_now();
        }
        assert_eq!(start().0, first);
    }
}
