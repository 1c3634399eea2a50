//! Probes and hooks that run a command in the container.

use std::time::Duration;

use async_trait::async_trait;
use keelet_model::{ContainerId, ContainerSpec, Failure, api, items, probe::ProbeResult, text};

use crate::{ProbeTarget, excerpt};

/// The runtime's `ExecSync`.
#[async_trait]
pub trait Exec: Send + Sync {
    /// An error means that the runtime could not run the command, which says nothing about the application.
    async fn exec(
        &self,
        id: &ContainerId,
        command: Vec<String>,
        timeout: Option<Duration>,
    ) -> Result<ExecOutcome, Failure>;
}

/// How a command that the runtime did run has ended.
pub enum ExecOutcome {
    /// `output` is standard output followed by standard error.
    Exited {
        code: i32,
        output: Vec<u8>,
    },
    TimedOut,
}

pub(crate) async fn probe(
    runtime: &dyn Exec,
    action: &api::ExecAction,
    target: ProbeTarget<'_>,
    timeout: Duration,
) -> Result<ProbeResult, Failure> {
    let command = || items(&action.command).iter().map(|word| expand(word, target.container)).collect::<Vec<_>>();
    Ok(match runtime.exec(target.id, command(), Some(timeout)).await? {
        ExecOutcome::Exited { code: 0, .. } => ProbeResult::Passed,
        ExecOutcome::Exited { output, .. } => ProbeResult::Failed(excerpt(&output)),
        ExecOutcome::TimedOut => ProbeResult::Failed(format!(
            "command timed out: {} timed out after {}",
            text::quote(&command().join(" ")),
            text::duration(timeout)
        )),
    })
}

pub(crate) async fn hook(runtime: &dyn Exec, action: &api::ExecAction, target: ProbeTarget<'_>) -> Result<(), Failure> {
    let command = items(&action.command);
    let line = command.join(" ");
    let failure = match runtime.exec(target.id, command.to_vec(), None).await {
        Ok(ExecOutcome::Exited { code: 0, .. }) => return Ok(()),
        Ok(ExecOutcome::Exited { code, output }) => Failure::failed(format_args!(
            "command '{line}' exited with {code}, message: {}",
            text::quote(&excerpt(&output))
        )),
        Ok(ExecOutcome::TimedOut) => Failure::unknown("command timed out"),
        Err(failure) => failure,
    };
    let name = &target.container.name;
    Err(failure.context(format_args!("Exec lifecycle hook ([{line}]) for Container {name:?} failed - error")))
}

/// A variable stands for its literal value, which is empty for one with `valueFrom`.
fn expand(word: &str, container: &ContainerSpec) -> String {
    text::expand(word, |name| {
        let variable = items(&container.env).iter().rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default())
    })
}
