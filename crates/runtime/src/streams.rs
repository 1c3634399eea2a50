//! Commands in containers, and the URLs at which the runtime serves interactive streams.

use std::time::Duration;

use keelet_model::{ContainerId, Failure, SandboxId, request::Stdio};
use tonic::Code;

use crate::{
    Runtime, cri,
    rpc::{self, CallError},
};

/// What became of a command. Trouble of the runtime's own is a [`Failure`] instead, and says nothing about the command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExecOutcome {
    /// `output` is standard output, then standard error.
    Exited {
        code: i32,
        output: Vec<u8>,
    },
    TimedOut,
    /// The program is missing or cannot be executed, in the runtime's words.
    CannotRun(String),
}

impl Runtime {
    /// With no `timeout`, the command may run until this future is dropped.
    pub async fn exec_sync(
        &self,
        id: &ContainerId,
        argv: &[String],
        timeout: Option<Duration>,
    ) -> Result<ExecOutcome, Failure> {
        let seconds = timeout.map_or(0, rpc::seconds);
        let request = cri::ExecSyncRequest { container_id: id.to_string(), cmd: argv.to_vec(), timeout: seconds };
        let time_limit = timeout.unwrap_or(Duration::MAX).saturating_add(self.0.settings.request_timeout);
        outcome(self.0.runtime.call_within(time_limit, rpc::EXEC_SYNC, &request).await)
    }

    pub async fn exec_url(&self, id: &ContainerId, argv: &[String], stdio: Stdio) -> Result<String, Failure> {
        let Stdio { stdin, stdout, stderr, tty } = stdio;
        let (container_id, cmd) = (id.to_string(), argv.to_vec());
        self.url(rpc::EXEC, &cri::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr: stderr && !tty }).await
    }

    /// `stdio.tty` must be that of the container's spec.
    pub async fn attach_url(&self, id: &ContainerId, stdio: Stdio) -> Result<String, Failure> {
        let Stdio { stdin, stdout, stderr, tty } = stdio;
        let container_id = id.to_string();
        self.url(rpc::ATTACH, &cri::AttachRequest { container_id, stdin, tty, stdout, stderr: stderr && !tty }).await
    }

    pub async fn port_forward_url(&self, id: &SandboxId, ports: &[u16]) -> Result<String, Failure> {
        let port = ports.iter().copied().map(i32::from).collect();
        self.url(rpc::PORT_FORWARD, &cri::PortForwardRequest { pod_sandbox_id: id.to_string(), port }).await
    }

    async fn url(&self, method: rpc::Method, request: &impl prost::Message) -> Result<String, Failure> {
        Ok(self.0.runtime.call::<cri::Text>(method, request).await?.value)
    }
}

fn outcome(reply: Result<cri::ExecSyncResponse, CallError>) -> Result<ExecOutcome, Failure> {
    match reply {
        // CRI-O's way to say so.
        Ok(reply) if reply.exit_code == -1 && reply.stderr.starts_with(b"command timed out") => {
            Ok(ExecOutcome::TimedOut)
        }
        Ok(reply) => Ok(ExecOutcome::Exited { code: reply.exit_code, output: [reply.stdout, reply.stderr].concat() }),
        Err(error) if error.is(Code::DeadlineExceeded) => Ok(ExecOutcome::TimedOut),
        Err(CallError::Refused(status)) if blames_the_program(status.message()) => {
            Ok(ExecOutcome::CannotRun(status.message().to_owned()))
        }
        Err(error) => Err(error.into()),
    }
}

/// runc and crun have no code for this, and the same errno can also come from their own files.
fn blames_the_program(message: &str) -> bool {
    let message = message.to_ascii_lowercase();
    let about_the_program = ["exec: \"", "exec: \\\"", "executable", "exec container process", "exec /"];
    let causes = ["not found", "no such file", "permission denied", "is a directory", "exec format error"];
    about_the_program.iter().any(|words| message.contains(words)) && causes.iter().any(|words| message.contains(words))
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;

    #[test]
    fn the_commands_faults_are_told_from_the_runtimes() {
        let refused = |code, text: &str| outcome(Err(CallError::Refused(Status::new(code, text))));
        for text in [
            r#"unable to start container process: exec: "nope": executable file not found in $PATH"#,
            r#"unable to start container process: exec: "/nope": stat /nope: no such file or directory"#,
            "executable file `nope` not found in $PATH: No such file or directory",
        ] {
            assert_eq!(refused(Code::Unknown, text), Ok(ExecOutcome::CannotRun(text.into())));
        }
        assert!(refused(Code::Unknown, "exec failed: open /sys/fs/cgroup/x: no such file or directory").is_err());
        assert!(refused(Code::NotFound, "failed to exec in container: task not found").is_err());
        assert_eq!(refused(Code::DeadlineExceeded, "timeout 1s exceeded"), Ok(ExecOutcome::TimedOut));
        let crio = cri::ExecSyncResponse { stderr: "command timed out".into(), exit_code: -1, ..Default::default() };
        assert_eq!(outcome(Ok(crio)), Ok(ExecOutcome::TimedOut));
    }
}
