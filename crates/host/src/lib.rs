//! The machine under keelet: files, mounts, cgroups, hardware, the process itself, and logind.
//!
//! It owns the pods' cgroups, the layout of the root directory, and all of keelet's `unsafe` code. It may not decide
//! anything about a pod, or talk to the runtime or the API server.
//!
//! [`logind::start`] spawns the one task here, which reports shutdowns on a channel. Each D-Bus connection has a reader
//! of its own. [`process::keep_iptables_chains`] and [`cgroup::MemoryAlarm`] are futures for the caller to drive.

pub mod allocator;
mod bulkhead;
mod bus;
pub mod cgroup;
pub mod fs;
mod kernel;
pub mod layout;
pub mod logind;
pub mod machine;
pub mod mount;
pub mod process;
pub mod selinux;
mod socket;
pub mod standing;
#[cfg(test)]
mod testing;
pub mod umask;

use keelet_model::Failure;

pub use self::{
    bulkhead::{Bulkhead, Unfinished},
    socket::Socket,
};

/// Runs work that may block on the pool of threads that is kept for it. Work that may never return belongs in a
/// [`Bulkhead`].
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    // Boxed, so that tokio's task machinery is compiled once for each result type and not for each closure.
    let work: Box<dyn FnOnce() -> Result<T, Failure> + Send> = Box::new(work);
    tokio::task::spawn_blocking(work).await.map_err(Failure::unknown)?
}

/// As [`blocking`], for work whose errors name their path.
pub async fn blocking_io<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    blocking(|| work().map_err(Failure::failed)).await
}
