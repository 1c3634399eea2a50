//! `kubectl keelet`: this program under the name `kubectl-keelet`, which asks nodes through the API server.
//!
//! Every request is made by `kubectl`, so contexts, logins and proxies work as they do there.

use std::{
    ffi::OsString,
    io::{self, Write},
    process::{ExitCode, Stdio},
};

use clap::{Args, Parser, Subcommand};
use futures::{StreamExt, stream};
use keelet_api_client::escape;
use keelet_model::{
    Failure, Timestamp, api,
    control::{EXPLAIN_SINCE_TIME, Explanation, NODE_EXPLANATION_PATH, NodeExplanation},
    text::printable,
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::process::Command;

use crate::{
    cli::{self, Format},
    output::Output,
    view,
};

pub(crate) const PROGRAM: &str = "kubectl-keelet";
const REQUESTS_AT_ONCE: usize = 8;

/// Ask keelet, through the API server, what pods and nodes are waiting for.
#[derive(Debug, Parser)]
#[command(name = PROGRAM, bin_name = "kubectl keelet", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Question,
    /// By default, that of the current context
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    kubectl: Kubectl,
}

#[derive(Debug, Subcommand)]
enum Question {
    /// Show what blocks a pod, how its start or stop went, and its recent incidents. It takes get on pods and pods/log
    Explain {
        /// NAME or NAMESPACE/NAME
        pod: String,
    },
    /// List pods, their state, and what each is waiting for. It takes list on pods, and get on pods/log
    #[command(aliases = ["pod", "po"])]
    Pods {
        /// List every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        /// List only pods with these labels
        #[arg(short = 'l', long)]
        selector: Option<String>,
    },
    /// Show a node's conditions, credentials and plugins, and what holds it back. It takes get on nodes/proxy
    #[command(aliases = ["nodes", "no"])]
    Node { name: String },
}

#[derive(Debug, Args)]
struct Kubectl {
    /// As for kubectl
    #[arg(long, global = true, value_name = "PATH")]
    kubeconfig: Option<OsString>,
    /// As for kubectl
    #[arg(long, global = true)]
    context: Option<OsString>,
    /// As for kubectl
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<OsString>,
}

#[derive(Deserialize)]
struct PodList {
    items: Vec<api::Pod>,
}

pub(crate) async fn run(cli: Cli) -> Result<ExitCode, Failure> {
    let (kubectl, output) = (&cli.kubectl, Output::detect(cli.output == Some(Format::Json)));
    let in_namespace = |namespace: Option<&str>| namespace.map(|namespace| format!("--namespace={namespace}"));
    match cli.command {
        Question::Explain { pod: text } => {
            let name = cli::pod_name(&text, cli.namespace.as_deref())?;
            let namespace = if text.contains('/') { Some(name.namespace.as_str()) } else { cli.namespace.as_deref() };
            let mut arguments = Vec::from_iter(in_namespace(namespace));
            arguments.extend(["--output=json".into(), "--".into(), "pod".into(), name.name]);
            let explanation = kubectl.explain(&kubectl.get(arguments).await?).await?;
            output.show(&explanation, || view::explain::page(&explanation, Timestamp::now(), output.columns))?;
        }
        Question::Pods { all_namespaces, selector } => {
            let mut arguments = vec!["pods".to_owned(), "--output=json".into()];
            arguments.extend(in_namespace(cli.namespace.as_deref()));
            arguments.extend(selector.map(|selector| format!("--selector={selector}")));
            arguments.push(format!("--all-namespaces={all_namespaces}"));
            let PodList { items } = kubectl.get(arguments).await?;
            let mut answers = stream::iter(&items).map(|pod| kubectl.explain(pod)).buffered(REQUESTS_AT_ONCE);
            let mut pods = Vec::new();
            while let Some(answer) = answers.next().await {
                match answer {
                    Ok(explanation) => pods.push(explanation.pod),
                    Err(failure) => drop(writeln!(io::stderr(), "warning: {}", printable(&failure.message))),
                }
            }
            if pods.is_empty() && !items.is_empty() {
                return Err(Failure::failed("none of the pods could be explained"));
            }
            output.show(&pods, || view::pods::table(&pods, cli.output == Some(Format::Wide), Timestamp::now()))?;
        }
        Question::Node { name } => {
            let path = format!("--raw=/api/v1/nodes/{}/proxy/{NODE_EXPLANATION_PATH}", escape(&name));
            let node = kubectl.get::<NodeExplanation>(vec![path]).await;
            let node = node.map_err(|failure| failure.context(format_args!("cannot ask keelet on node {name}")))?;
            output.show(&node, || view::node::page(&node, output.columns))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Kubectl {
    async fn explain(&self, pod: &api::Pod) -> Result<Explanation, Failure> {
        let [namespace, name] = [&pod.metadata.namespace, &pod.metadata.name].map(|it| it.as_deref().unwrap_or(""));
        let spec = pod.spec.as_ref();
        let Some(node) = spec.and_then(|spec| spec.node_name.as_deref()).filter(|node| !node.is_empty()) else {
            return Err(Failure::failed(format_args!("pod {namespace}/{name} has no node yet: see kubectl describe")));
        };
        let container = spec.and_then(|spec| spec.containers.first()).map_or("", |container| &container.name);
        let log = format!("/api/v1/namespaces/{}/pods/{}/log", escape(namespace), escape(name));
        let path = format!("--raw={log}?container={}&sinceTime={EXPLAIN_SINCE_TIME}", escape(container));
        let answer = self.get(vec![path]).await;
        answer.map_err(|failure| failure.context(format_args!("cannot ask keelet on {node} about {namespace}/{name}")))
    }

    async fn get<T: DeserializeOwned>(&self, arguments: Vec<String>) -> Result<T, Failure> {
        let mut command = Command::new("kubectl");
        command.args(["get", "--request-timeout=30s"]);
        for (flag, value) in [("--kubeconfig", &self.kubeconfig), ("--context", &self.context), ("--as", &self.user)] {
            if let Some(value) = value {
                command.arg(flag).arg(value);
            }
        }
        let done = command.args(arguments).stdin(Stdio::inherit()).output().await;
        let done = done.map_err(|error| Failure::failed(format_args!("cannot run kubectl: {error}")))?;
        if !done.status.success() {
            return Err(Failure::failed(String::from_utf8_lossy(&done.stderr).trim()));
        }
        serde_json::from_slice(&done.stdout).map_err(|_| Failure::failed("the answer is not keelet's"))
    }
}
