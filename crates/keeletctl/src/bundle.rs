//! `keeletctl bundle`: one archive for a bug report. Everything in it passes through a [`Masker`].
//!
//! It reads no kubeconfig, key, manifest, pod spec, volume or container log into the archive. A part that cannot be had
//! is noted and left out, since a bundle is needed most when the agent is down.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{self, Path, PathBuf},
    process::Stdio,
};

use flate2::{Compression, write::GzEncoder};
use keelet_model::{Failure, Timestamp, control::Explanation};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    agent::Agent,
    doctor::{self, RunningAgent, with_timeout},
    mask::{self, Masker},
    output,
};

const JOURNAL_LINES: &str = "20000";

#[derive(Serialize)]
pub(crate) struct Written {
    pub(crate) path: String,
    /// The parts that were left out, and why.
    pub(crate) missing: Vec<String>,
}

pub(crate) async fn write(agent: &Agent, file: Option<PathBuf>) -> Result<Written, Failure> {
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::failed("only root can ask the agent and read its log: try sudo"));
    }
    let now = Timestamp::now();
    let name = format!("keelet-bundle-{}", now.strftime("%Y%m%d-%H%M%S"));
    let given = file.unwrap_or_else(|| format!("{name}.tar.gz").into());
    let cannot_write = |error| Failure::failed(error).context(format_args!("cannot write {}", given.display()));
    // The doctor changes the working directory.
    let path = path::absolute(&given).map_err(cannot_write)?;

    let mut parts = Parts { masker: Masker::new()?, files: Vec::new(), missing: Vec::new() };
    parts.collect(agent).await;
    let about = json!({"keeletctl": keelet_model::VERSION, "at": now, "missing": parts.missing});
    parts.add_json("bundle.json", Ok(about));

    let file = File::options().write(true).create_new(true).mode(0o600).open(&path).map_err(cannot_write)?;
    if let Err(error) = pack(file, Path::new(&name), &parts.files, now) {
        let _ = fs::remove_file(&path);
        return Err(cannot_write(error));
    }
    Ok(Written { path: given.display().to_string(), missing: parts.missing })
}

struct Parts {
    masker: Masker,
    /// Names and masked contents.
    files: Vec<(&'static str, String)>,
    missing: Vec<String>,
}

impl Parts {
    async fn collect(&mut self, agent: &Agent) {
        self.add_json("node.json", agent.node().await);
        self.add_json("pods.json", explanations(agent).await);
        self.add_json("top.json", agent.top(None).await);
        self.add_json("flags.json", doctor::running_flags().await.map(|flags| mask::flags(&flags)));
        self.add_json("config.json", configuration().await);
        self.add_json("doctor.json", doctor::examine(Vec::new(), false).await);
        let log = with_timeout(journal()).await.map(|log| self.masker.text(&log));
        self.add("agent.log", log);
    }

    fn add_json(&mut self, name: &'static str, part: Result<impl Serialize, Failure>) {
        let masked = part.and_then(|part| {
            let mut value = serde_json::to_value(part).map_err(Failure::failed)?;
            self.masker.json(&mut value);
            output::json(&value)
        });
        self.add(name, masked);
    }

    fn add(&mut self, name: &'static str, masked: Result<String, Failure>) {
        match masked {
            Ok(text) => self.files.push((name, text)),
            Err(failure) => self.missing.push(format!("{name}: {failure}")),
        }
    }
}

async fn explanations(agent: &Agent) -> Result<Vec<Explanation>, Failure> {
    let mut explanations = Vec::new();
    for pod in agent.pods(None).await? {
        explanations.extend(agent.find(pod.uid.as_str()).await?);
    }
    Ok(explanations)
}

async fn configuration() -> Result<Value, Failure> {
    serde_json::from_str(RunningAgent::find().await?.configz()).map_err(Failure::failed)
}

async fn journal() -> Result<String, Failure> {
    let mut command = Command::new("journalctl");
    command.args(["--quiet", "--no-pager", "--output=short-iso-precise", "--lines", JOURNAL_LINES]);
    command.args(["--unit=kubelet.service", "--unit=keelet.service"]).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(|error| Failure::failed(error).context("journalctl"))?;
    if output.stdout.is_empty() {
        let said = String::from_utf8_lossy(&output.stderr);
        let message = format!("the journal has nothing of kubelet.service or keelet.service. {}", said.trim());
        return Err(Failure::failed(message.trim_end()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn pack(file: File, directory: &Path, files: &[(&str, String)], now: Timestamp) -> io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(now.as_second().try_into().unwrap_or_default());
        archive.append_data(&mut header, directory.join(name), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.sync_all()
}
