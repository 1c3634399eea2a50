//! One piece of work at a time for each part of the file tree.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use keelet_model::{Failure, PodUid};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::threads::Pool;

pub(crate) struct Locks {
    held: Mutex<Vec<PathBuf>>,
    released: Notify,
    threads: Pool,
}

impl Default for Locks {
    fn default() -> Self {
        Self { held: Mutex::default(), released: Notify::new(), threads: Pool::new(4, 300) }
    }
}

/// Covers a path with all that is beneath it, until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Lock(Arc<Held>);

struct Held {
    locks: Arc<Locks>,
    pod: PodUid,
    path: PathBuf,
}

impl Locks {
    pub(crate) async fn lock(self: &Arc<Self>, pod: &PodUid, path: &Path) -> Lock {
        loop {
            let released = self.released.notified();
            {
                let mut held = self.held.lock();
                if !held.iter().any(|other| other.starts_with(path) || path.starts_with(other)) {
                    held.push(path.to_owned());
                    return Lock(Arc::new(Held { locks: self.clone(), pod: pod.clone(), path: path.to_owned() }));
                }
            }
            released.await;
        }
    }
}

impl Lock {
    pub(crate) fn pod(&self) -> &PodUid {
        &self.0.pod
    }

    /// Runs work that touches only the agent's own files. The lock is held until the work ends, even if this future is dropped.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let held = self.0.clone();
        let work = move || {
            let _held = held;
            work()
        };
        self.0.locks.threads.run(&self.0.pod, &self.0.path, work).await
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.locks.held.lock().retain(|path| *path != self.path);
        self.locks.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_work_holds_up_its_own_path_only() {
        let (locks, pod) = (Arc::<Locks>::default(), &PodUid::new("a").unwrap());
        let (finish, stuck) = std::sync::mpsc::channel::<()>();
        let work = async { locks.lock(pod, "/pods/a/v".as_ref()).await.run(move || Ok(stuck.recv())).await };
        assert!(work.now_or_never().is_none());
        let is_free = |path: &str| locks.lock(pod, path.as_ref()).now_or_never().is_some();
        assert_eq!(["/pods/a/v", "/pods/a", "/pods/a/w", "/pods/b"].map(is_free), [false, false, true, true]);
        drop(finish);
        locks.lock(pod, "/pods/a".as_ref()).await;
    }
}
