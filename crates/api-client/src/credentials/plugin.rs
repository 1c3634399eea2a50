//! Exec credential plugins.

use std::{path::PathBuf, process::Stdio, time::Duration};

use keelet_model::{Failure, Timestamp, text};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{process::Command, time::timeout};

use super::{Material, Proof, User};
use crate::{SetupError, kubeconfig::Section};

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
/// Only for a plugin that has hung. A slow one is no trouble, since calls use the old credentials meanwhile.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Plugin {
    pub(crate) command: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    version: String,
    install_hint: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Output {
    api_version: String,
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

impl Plugin {
    pub(crate) fn new(exec: &Section<'_>, cluster: &Value) -> Result<Self, SetupError> {
        let version = exec.required("apiVersion")?;
        if !VERSIONS.contains(&version) {
            return Err(exec.error("apiVersion", format!("must be {}", VERSIONS.join(" or "))));
        }
        if exec.text("interactiveMode")? == Some("Always") {
            return Err(exec.error("interactiveMode", "cannot be Always: the agent has no terminal"));
        }
        let name = exec.required("command")?;
        let command = match exec.path("command")? {
            Some(path) if name.contains('/') => path,
            // A bare name is looked up in `PATH`.
            _ => name.into(),
        };
        let arguments: Option<_> = exec.list("args")?.iter().map(|each| each.as_str().map(String::from)).collect();
        let arguments = arguments.ok_or_else(|| exec.error("args", "must be a list of strings"))?;
        let mut environment = Vec::new();
        for (index, variable) in exec.list("env")?.iter().enumerate() {
            let variable = exec.within(&format!("env[{index}]"), variable);
            environment.push((variable.required("name")?.into(), variable.text("value")?.unwrap_or_default().into()));
        }
        let mut spec = json!({"interactive": false});
        if exec.flag("provideClusterInfo")? {
            spec["cluster"] = cluster_info(cluster);
        }
        let details = json!({"kind": "ExecCredential", "apiVersion": version, "spec": spec});
        environment.push(("KUBERNETES_EXEC_INFO".into(), details.to_string()));
        let install_hint = exec.text("installHint")?.unwrap_or_default().into();
        Ok(Self { command, arguments, environment, version: version.into(), install_hint })
    }

    /// The credentials, and when they expire.
    pub(super) async fn run(&self) -> Result<(Proof, Option<Timestamp>), Failure> {
        let outcome = self.output().await.and_then(|output| self.interpret(&output));
        outcome.map_err(|cause| {
            Failure::failed(format!("exec plugin {}: {}", self.command.display(), text::printable(cause.trim())))
        })
    }

    async fn output(&self) -> Result<Vec<u8>, String> {
        let mut command = Command::new(&self.command);
        command.args(&self.arguments).envs(self.environment.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
        let output = timeout(TIMEOUT, command.output()).await;
        let output = output.map_err(|_| format!("did not finish within {}", text::duration(TIMEOUT)))?;
        let output = output.map_err(|error| format!("{error} {}", self.install_hint))?;
        if !output.status.success() {
            return Err(format!(
                "{}: {}",
                output.status,
                text::truncate(&String::from_utf8_lossy(&output.stderr), 1024)
            ));
        }
        Ok(output.stdout)
    }

    fn interpret(&self, output: &[u8]) -> Result<(Proof, Option<Timestamp>), String> {
        let output = keelet_yaml::parse(output).map_err(|error| format!("its output: {error}"))?;
        let Output { api_version, status } = serde_path_to_error::deserialize(output)
            .map_err(|error| format!("its output is not an ExecCredential, at {}", error.path()))?;
        if api_version != self.version {
            return Err(format!("its output has apiVersion {api_version:?}, not {:?}", self.version));
        }
        let material = |field: &str, text: Option<String>| {
            text.filter(|text| !text.is_empty()).map(|text| Material::embedded(format!("status.{field}"), text.into()))
        };
        let certificate = material("clientCertificateData", status.client_certificate_data);
        let pair = certificate.zip(material("clientKeyData", status.client_key_data));
        let user = User { pair, token: material("token", status.token), ..User::default() };
        if user.pair.is_none() && user.token.is_none() {
            return Err("its output has neither a token nor a certificate with its key".into());
        }
        Ok((user.read()?, status.expiration_timestamp))
    }
}

fn cluster_info(cluster: &Value) -> Value {
    let mut info = cluster.as_object().cloned().unwrap_or_default();
    let extensions = info.remove("extensions").unwrap_or_default();
    let ours =
        extensions.as_array().into_iter().flatten().find(|each| each["name"] == "client.authentication.k8s.io/exec");
    if let Some(ours) = ours {
        info.insert("config".into(), ours["extension"].clone());
    }
    info.into()
}
