//! What the agent demands of its machine and its own process, and the ways in which it is told to stop.

use std::path::Path;

use keelet_config::Config;
use keelet_host::{
    cgroup::Cgroups,
    process::{self, LockFile},
};
use keelet_model::Failure;
use keelet_settings::AgentSettings;
use tokio::signal::unix::{SignalKind, signal};

pub(crate) const ROOT: &str = "/";

/// Waits for as long as another agent holds `--lock-file`.
pub(crate) fn lock(config: &Config) -> Result<Option<LockFile>, Failure> {
    let acquire = |path: &Path| LockFile::acquire(path).map_err(|error| Failure::failed(error).context("--lock-file"));
    config.process.lock_file.as_deref().map(acquire).transpose()
}

/// Checks the machine, and then sets the kernel's and the process's own limits.
pub(crate) fn prepare_machine(settings: &AgentSettings, cgroups: &Cgroups) -> Result<(), Failure> {
    settings.check_swap()?;
    settings.check_cgroup_version(cgroups)?;
    settings.check_extensions(cgroups)?;
    settings.check_kernel_defaults()?;
    let (root, demands) = (&settings.host_root, &settings.config.process);
    process::apply_kernel_tunables(root, demands.protect_kernel_defaults).map_err(Failure::failed)?;
    process::set_oom_score_adj(root, demands.oom_score_adj);
    process::set_max_open_files(demands.max_open_files);
    if settings.config.memory_qos.is_some_and(|qos| qos.is_tiered || qos.throttling_factor.is_some())
        && !cgroups.is_v2()
    {
        tracing::warn!("memoryThrottlingFactor and memoryReservationPolicy have no effect on cgroup v1");
    }
    if settings.extensions.memory_stalls.is_some() {
        process::lock_program_in_memory();
    }
    Ok(())
}

/// Holds the lock, and ends with the reason to exit.
pub(crate) fn told_to_stop(
    lock: Option<LockFile>,
    yield_lock: bool,
) -> Result<impl Future<Output = &'static str>, Failure> {
    let listen = |kind| signal(kind).map_err(|error| Failure::failed(error).context("cannot listen for signals"));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let contended = async move {
        match lock {
            Some(lock) if yield_lock => match lock.contended().await {
                // The rival gets the lock when this process has ended, and no sooner.
                Ok(file) => std::mem::forget(file),
                Err(error) => tracing::error!(%error, "cannot watch the lock file"),
            },
            _held => std::future::pending().await,
        }
    };
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => "received SIGTERM",
            _ = interrupt.recv() => "received SIGINT",
            () = contended => "another process wants the lock file",
        }
    })
}
