//! The agent: flags, wiring, and the loop that drives the core.
//!
//! Everything runs on one thread, with a pool for blocking calls. Sources (the API server, manifests, the runtime,
//! plugins, logind, the kernel) send inputs down one channel to [`driver`], which owns the core. Each operation that
//! the core asks for runs as a task of its own in [`execute`], and its end is an input like any other. The node API
//! and `keeletctl` read the core through the same channel. There is no shutdown path: starting is recovering.

#![forbid(unsafe_code)]

mod adapters;
mod capacity;
mod cgroup_manager;
mod checkpoints;
mod control;
mod execute;
mod logging;
mod preflight;
mod report;
mod settings;
mod start;
mod sync_loop;

use std::{io::Write, process::ExitCode, time::Duration};

use keelet_config::{Invocation, Loaded};
use keelet_model::Failure;

/// Blocking calls are brief, so the threads of a burst are not kept for the next.
const IDLE_THREAD: Duration = Duration::from_secs(6);

fn main() -> ExitCode {
    keelet_host::process::tune_allocator();
    match keelet_config::from_args(std::env::args_os().skip(1)) {
        Ok(Invocation::Help(text) | Invocation::Version(text)) => {
            std::io::stdout().write_all(text.as_bytes()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        Ok(Invocation::Run(loaded)) => match run(*loaded) {
            Ok(why) => {
                tracing::info!("exiting: {why}. Pods keep running");
                ExitCode::SUCCESS
            }
            Err(failure) => {
                tracing::error!("exiting: {failure}");
                ExitCode::FAILURE
            }
        },
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "keelet: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the agent, and says why it ended.
fn run(Loaded { config, warnings }: Loaded) -> Result<&'static str, Failure> {
    logging::start(config.process.json_logs, config.process.verbosity);
    tracing::info!(
        version = keelet_model::VERSION,
        kubernetes = keelet_model::KUBERNETES_VERSION,
        "keelet is starting"
    );
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let lock = preflight::lock(&config)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(IDLE_THREAD).build();
    let runtime = runtime.map_err(|error| Failure::failed(error).context("cannot start the async runtime"))?;
    let end = runtime.block_on(async {
        let told_to_stop = preflight::told_to_stop(lock, config.process.exit_on_lock_contention)?;
        tokio::select! {
            why = told_to_stop => Ok(why),
            failure = Box::pin(async { Ok::<_, Failure>(start::start(config).await?.run().await) }) => failure,
        }
    });
    // A call into a dead mount may never return, and must not keep the process from ending.
    runtime.shutdown_background();
    end
}
