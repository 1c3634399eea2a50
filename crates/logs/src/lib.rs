//! Container logs: reading them as `kubectl logs` asks, and rotating them.
//!
//! Tasks and channels:
//! - Each followed log has a tracker task. It opens every new file as soon as the runtime makes it, and queues it for
//!   the reader, so a slow client misses nothing that rotation removes meanwhile.
//! - The [`Rotator`] has a task for each running container, asleep until the log is written, and one task that hands
//!   out the events of their shared inotify instance. Compression runs beside them.

#![forbid(unsafe_code)]

mod alarms;
mod files;
mod follow;
mod line;
mod reader;
mod render;
mod rotator;
mod tail;
#[cfg(test)]
mod tests;

use std::io;

pub use line::Output;
pub use reader::{LogStream, follow, read};
pub use render::Options;
pub use rotator::{Reopen, RotationSettings, Rotator};
pub use tail::tail_for_message;

/// Runs file I/O off the async thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
