//! Container logs: reading them as `kubectl logs` asks, and rotating them.
//!
//! It owns the rotated files in each container's log directory. It may not call the runtime but through [`Reopen`],
//! nor decide which containers run. Its file work has threads of its own, in a bounded share for each pod.
//!
//! Tasks:
//! - Each followed log has a tracker task, which opens every new file as soon as the runtime makes it and queues it
//!   for the reader. [`Followers`] has one task that hands out the events of their shared inotify instance.
//! - The [`Rotator`] has a task for each running container, asleep until the log is written, and one task that hands
//!   out the events of their shared inotify instance. Compression runs beside them.

#![forbid(unsafe_code)]

mod alarms;
mod changes;
mod disk;
mod files;
mod follow;
mod history;
mod line;
mod reader;
mod render;
mod rotator;
mod segment;
mod tail;
#[cfg(test)]
mod tests;

pub use follow::Followers;
pub use line::Output;
pub use reader::{LogStream, read};
pub use render::Options;
pub use rotator::{OnDropped, Reopen, RotationSettings, Rotator};
pub use tail::tail_for_message;
