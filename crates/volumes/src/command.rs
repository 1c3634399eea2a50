//! The node's own programs, for what takes more than a system call.

use std::{
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::Arc,
};

use keelet_model::{
    Failure,
    text::{printable, truncate},
};
use rustix::process::{Pid, Signal};

use crate::files::OrCannot;

#[derive(Clone)]
pub(crate) struct Tools(Arc<Path>);

impl Tools {
    pub(crate) fn new(directory: Option<PathBuf>) -> Self {
        Self(directory.unwrap_or_default().into())
    }

    pub(crate) fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.join(name));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command
    }

    pub(crate) fn mount(&self, filesystem: Option<&str>, options: &[String], source: &str, target: &Path) -> Command {
        let mut command = self.command("mount");
        if let Some(filesystem) = filesystem {
            command.args(["-t", filesystem]);
        }
        if !options.is_empty() {
            command.args(["-o", &options.join(",")]);
        }
        command.args(["--", source]).arg(target);
        command
    }
}

/// Blocks until the program ends, whatever its status.
pub(crate) fn output(command: &mut Command) -> Result<Output, Failure> {
    command.output().or_cannot("run", command.get_program().as_ref())
}

/// Blocks until the program has succeeded or failed.
pub(crate) fn run(command: &mut Command) -> Result<(), Failure> {
    let output = output(command)?;
    check(command, &output)
}

/// Takes no thread. Dropping the future kills the program and its helpers.
pub(crate) async fn run_killable(command: Command) -> Result<(), Failure> {
    struct Group(Option<Pid>);
    impl Drop for Group {
        fn drop(&mut self) {
            if let Some(group) = self.0 {
                let _already_gone = rustix::process::kill_process_group(group, Signal::KILL);
            }
        }
    }

    let mut command = tokio::process::Command::from(command);
    let output: io::Result<Output> = async {
        let child = command.spawn()?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        let output = child.wait_with_output().await;
        group.0 = None;
        output
    }
    .await;
    check(command.as_std(), &output.or_cannot("run", command.as_std().get_program().as_ref())?)
}

/// The message leaves the arguments out: mount options can hold credentials.
pub(crate) fn check(command: &Command, output: &Output) -> Result<(), Failure> {
    if output.status.success() {
        return Ok(());
    }
    let name = Path::new(command.get_program()).file_name().unwrap_or_default().display();
    let said = String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    Err(Failure::failed(format_args!("{name} failed: {}: {}", output.status, printable(truncate(said.trim(), 1024)))))
}
