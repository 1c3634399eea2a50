//! Runs file work off the async thread, so that a log on a disk that hangs holds up only its own pod.

use std::{io, path::Path, sync::LazyLock, time::Duration};

use keelet_host::Bulkhead;

/// For all that readers and followers do.
pub(crate) static READS: Threads = Threads(LazyLock::new(|| Bulkhead::new(4, Duration::from_secs(30))));
/// Apart from reads, so that no number of readers keeps a log from being rotated.
pub(crate) static ROTATIONS: Threads = Threads(LazyLock::new(|| Bulkhead::new(2, Duration::from_secs(30))));
pub(crate) static COMPRESSIONS: Threads = Threads(LazyLock::new(|| Bulkhead::new(1, Duration::from_secs(300))));

/// The threads for one kind of work, of which each pod has its share.
pub(crate) struct Threads(LazyLock<Bulkhead>);

impl Threads {
    /// `log` is the path of the live file, `POD/CONTAINER/ATTEMPT.log`.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        log: &Path,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let pod = log.ancestors().nth(2).unwrap_or(log);
        self.0.run(&pod.to_string_lossy(), &log.to_string_lossy(), work).await?
    }
}
