//! The agent: flags, wiring, and the loop that drives the core.
//!
//! Everything runs on one thread, with others for blocking calls and for the log. Sources (the API server, manifests,
//! the runtime, plugins, logind, the kernel) send inputs down one channel to [`sync_loop`], which owns the core. Each
//! operation that the core asks for runs as a task of its own in [`execute`], and its end is an input like any other.
//! The node API and `keeletctl` read the core through the same channel.
//!
//! This crate owns that channel, the control socket and the core's checkpoint files, and may decide nothing. Nothing
//! is saved at the end, since starting is recovering: on a signal, or when a standing task dies, the process waits only
//! for the starts that are under way.

#![forbid(unsafe_code)]

mod adapters;
mod checkpoints;
mod control;
mod execute;
mod logging;
mod offline;
mod operations;
mod preflight;
mod report;
mod shutdown;
mod start;
mod sync_loop;
mod traces;

use std::{fmt::Display, io::Write, process::ExitCode, time::Duration};

use keelet_config::{Invocation, Loaded};
use keelet_host::{allocator, standing};
use keelet_model::Failure;

/// Blocking calls are brief, so the threads of a burst are not kept for the next.
const IDLE_THREAD: Duration = Duration::from_secs(6);

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> ExitCode {
    allocator::keep_freed_blocks();
    match keelet_config::from_args(std::env::args_os().skip(1)) {
        Ok(Invocation::Help(text) | Invocation::Version(text)) => {
            std::io::stdout().write_all(text.as_bytes()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        Ok(Invocation::Run(loaded)) => {
            let process = &loaded.config.process;
            let _flush = match logging::start(process.json_logs, process.verbosity) {
                Ok(guard) => guard,
                Err(error) => return refuse_to_start(format_args!("cannot start the log: {error}")),
            };
            match run(*loaded) {
                Ok(why) => {
                    tracing::info!("exiting: {why}. Pods keep running");
                    ExitCode::SUCCESS
                }
                Err(failure) => {
                    tracing::error!("exiting: {failure}");
                    ExitCode::FAILURE
                }
            }
        }
        Err(error) => refuse_to_start(error),
    }
}

/// For an error from before there is a log.
fn refuse_to_start(error: impl Display) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "keelet: {error}");
    ExitCode::FAILURE
}

/// Runs the agent, and says why it ended.
fn run(Loaded { config, warnings }: Loaded) -> Result<&'static str, Failure> {
    tracing::info!(version = keelet_model::VERSION, kubernetes = %config.version, "keelet is starting");
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    let lock = preflight::lock(&config)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(IDLE_THREAD).build();
    let runtime = runtime.map_err(|error| Failure::failed(error).context("cannot start the async runtime"))?;
    let end = runtime.block_on(async {
        let told_to_stop = preflight::told_to_stop(lock, config.process.exit_on_lock_contention)?;
        let mut sync_loop = None;
        let agent = Box::pin(async { Ok(sync_loop.insert(Box::new(start::start(config).await?)).run().await) });
        let end = until_stopped(agent, told_to_stop).await;
        if let Some(sync_loop) = &mut sync_loop {
            sync_loop.finish_starts().await;
        }
        end
    });
    // A call into a dead mount may never return, and must not keep the process from ending.
    runtime.shutdown_background();
    end
}

/// Runs `agent` until it ends, it is told to stop, or one of its standing tasks dies.
async fn until_stopped(
    agent: impl Future<Output = Result<&'static str, Failure>>,
    told_to_stop: impl Future<Output = &'static str>,
) -> Result<&'static str, Failure> {
    tokio::select! {
        why = told_to_stop => Ok(why),
        end = agent => end,
        death = standing::first_death() => Err(Failure::failed(format_args!("a bug: {death}"))),
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn the_death_of_a_standing_task_ends_the_agent() {
        let agent = async {
            standing::spawn("the pod watch", async {});
            pending().await
        };
        assert_eq!(until_stopped(agent, pending()).await.unwrap_err().message, "a bug: the pod watch has ended");
    }
}
