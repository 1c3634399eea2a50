//! Shows what the agent on this node is doing, and checks whether keelet can take the node over.
//!
//! [`agent`] asks the agent, [`plugin`] asks it through the API server, [`doctor`] examines the node, and [`view`] turns
//! their answers into [`text::Line`]s without any I/O. It owns no state. The live view has one thread besides the
//! runtime's, which sends key presses on a channel. Only `retry` and the commands in [`switch`] may change anything, and
//! only [`bundle`] writes a file.

#![forbid(unsafe_code)]

mod agent;
mod bundle;
mod cli;
mod doctor;
mod live;
mod lookup;
mod mask;
mod output;
mod plugin;
mod switch;
#[cfg(test)]
mod tests;
mod text;
mod units;
mod view;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::{CommandFactory, Parser};
use keelet_model::{Failure, Timestamp, text::printable};

use crate::{
    agent::Agent,
    cli::{Cli, Command, Format},
    output::Output,
    view::top::Board,
};

/// A rate takes two samples.
const SAMPLING_GAP: Duration = Duration::from_millis(500);

fn main() -> ExitCode {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::failed);
    let outcome = runtime.and_then(|runtime| {
        let outcome = if program.ends_with(plugin::PROGRAM) {
            runtime.block_on(plugin::run(plugin::Cli::parse()))
        } else {
            runtime.block_on(run(Cli::parse()))
        };
        // A read that hangs on a dead mount must not keep the command from ending.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|failure| {
        let _ = writeln!(io::stderr(), "error: {}", printable(&failure.message));
        ExitCode::FAILURE
    })
}

async fn run(cli: Cli) -> Result<ExitCode, Failure> {
    let (agent, output) = (Agent::new(cli.socket), Output::detect(cli.output == Some(Format::Json)));
    let namespace = cli.namespace.as_deref();
    let listed = if cli.all_namespaces { None } else { namespace };
    match cli.command {
        Command::Pods => {
            let pods = agent.pods(listed).await?;
            if pods.is_empty() && !output.json {
                let place = listed.map(|name| format!(" in namespace {}", printable(name))).unwrap_or_default();
                let _ = writeln!(io::stderr(), "No pods found{place} on this node.");
            } else {
                output.show(&pods, || view::pods::table(&pods, cli.output == Some(Format::Wide), Timestamp::now()))?;
            }
        }
        Command::Explain { pod } => {
            let explanation = lookup::explain(&agent, &pod, namespace).await?;
            output.show(&explanation, || view::explain::page(&explanation, Timestamp::now(), output.columns))?;
        }
        Command::Retry { pod } => {
            let name = lookup::name(&agent, &pod, namespace).await?;
            let ended = agent.retry(name.clone()).await?;
            output.show(&ended, || view::pods::retried(&name, &ended))?;
        }
        Command::Node => {
            let node = agent.node().await?;
            output.show(&node, || view::node::page(&node, output.columns))?;
        }
        Command::Bundle { file } => {
            let written = bundle::write(&agent, file).await?;
            output.show(&written, || view::report::bundle(&written, output.columns))?;
        }
        Command::Top { once, sort_by } => {
            let mut board = Board::new(agent.top(listed).await?, sort_by);
            if !once && output.is_interactive() {
                return live::run(&agent, listed, board, output.colour).await.map_err(Failure::failed);
            }
            if !output.json {
                tokio::time::sleep(SAMPLING_GAP).await;
                board.update(agent.top(listed).await);
            }
            if let Some(failure) = board.trouble.take() {
                return Err(failure);
            }
            output.show(&board.latest, || board.page(output.columns))?;
        }
        Command::Doctor { run_credential_plugin, cluster, kubeconfig, flags } => {
            let (report, subject) = if cluster {
                (doctor::survey(kubeconfig).await?, "all of this cluster")
            } else {
                (doctor::examine(flags, run_credential_plugin).await?, "this node")
            };
            output.show(&report, || view::report::page(&report, subject, output.columns))?;
            if report.blocked {
                return Ok(ExitCode::FAILURE);
            }
        }
        Command::Verify { timeout, restart } => {
            let containers = switch::verify(&agent, &restart, Duration::from_secs(timeout.into())).await?;
            let line =
                format!("keelet has the node Ready, and kept {}.", units::count(containers, "running container"));
            output.show(&serde_json::json!({"containers": containers}), || vec![text::plain(line)])?;
        }
        Command::Label { remove } => switch::label(!remove).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keeletctl", &mut script);
            output::write(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
