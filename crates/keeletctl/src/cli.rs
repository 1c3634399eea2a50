//! The command line.

use std::{ffi::OsString, path::PathBuf};

use clap::{Parser, Subcommand, ValueEnum};
use keelet_model::{Failure, PodName};

use crate::view::top::Order;

/// Ask keelet what the pods on this node are waiting for. It works while the API server is down.
#[derive(Debug, Parser)]
#[command(
    name = "keeletctl",
    version,
    after_help = "Examples:
  # Find the pod that is stuck, and learn why
  keeletctl pods
  keeletctl explain kube-system/coredns-5d78c9869d-x2x7q

  # Check whether keelet can replace the kubelet that runs here
  keeletctl doctor"
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Show only this namespace, or look for NAME in it
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    /// Show every namespace, which is the default
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub(crate) output: Option<Format>,
    /// The agent's control socket
    #[arg(long, global = true, value_name = "PATH", default_value = keelet_model::control::SOCKET)]
    pub(crate) socket: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Json,
    Wide,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// List each pod, its state, and what it is waiting for
    #[command(aliases = ["pod", "po"], after_help = "Examples:
  # List one namespace, with UIDs and last errors
  keeletctl pods -n kube-system -o wide

  # Name the pods that are waiting for something
  keeletctl pods -o json | jq -r '.[] | select(.waitingFor != []) | .name'")]
    Pods,
    /// Show what blocks a pod, how its start or stop went, and its recent incidents
    #[command(after_help = "Examples:
  # Explain a pod, even one that was deleted last night
  keeletctl explain shop/web-0

  # Find it in any namespace, by its name or its UID
  keeletctl explain web-0

  # Get the duration of each step
  keeletctl explain web-0 -n shop -o json | jq .timeline")]
    Explain {
        /// NAMESPACE/NAME, a bare NAME, or a UID
        pod: String,
    },
    /// End a pod's pull or crash back-off now
    #[command(after_help = "Examples:
  # Pull again, now that the image has been pushed
  keeletctl retry shop/web-0")]
    Retry {
        /// NAMESPACE/NAME, a bare NAME, or a UID
        pod: String,
    },
    /// Show the node's conditions, credentials and plugins, and what holds it back
    #[command(aliases = ["nodes", "no"], after_help = "Examples:
  # Learn why the node is not ready, or gets no pods
  keeletctl node")]
    Node,
    /// Write one archive for a bug report, with secrets masked
    #[command(after_help = "Examples:
  # Write keelet-bundle-DATE-TIME.tar.gz here
  keeletctl bundle")]
    Bundle {
        /// The archive, which must not exist yet
        file: Option<PathBuf>,
    },
    /// Watch the pods' CPU, memory and waits, and the node's pressure
    #[command(after_help = "Examples:
  # Watch the node; q quits
  keeletctl top

  # Print the pods that use the most memory
  keeletctl top --once --sort-by memory | head")]
    Top {
        /// Print one frame, as when the output is not a terminal
        #[arg(long)]
        once: bool,
        /// What comes first
        #[arg(long, value_name = "ORDER", default_value = "waiting")]
        sort_by: Order,
    },
    /// Check whether keelet can take this node over. It changes nothing, and fails only if something blocks a swap
    #[command(after_help = "Examples:
  # Use the flags of the kubelet that is running
  keeletctl doctor

  # From anywhere, check the releases, pods, volumes and classes of the whole cluster
  keeletctl doctor --cluster

  # Use these flags instead
  keeletctl doctor -- --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf")]
    Doctor {
        /// Run the kubeconfig's exec plugin, which may write files or renew credentials
        #[arg(long)]
        run_credential_plugin: bool,
        /// Check the whole cluster through its API server, in place of this node
        #[arg(long, conflicts_with_all = ["flags", "run_credential_plugin"])]
        cluster: bool,
        /// For --cluster. By default $KUBECONFIG, or else ~/.kube/config
        #[arg(long, requires = "cluster", value_name = "PATH")]
        kubeconfig: Option<PathBuf>,
        /// By default, those of the kubelet or keelet that is running
        #[arg(last = true, value_name = "KUBELET FLAGS")]
        flags: Vec<OsString>,
    },
    /// Run a command that restarts the agent, and check that keelet has the node Ready with the same containers
    #[command(after_help = "Examples:
  # This is what keelet-switch on --verify runs
  keeletctl verify -- systemctl restart kubelet")]
    Verify {
        /// How long the node may take to be Ready
        #[arg(long, value_name = "SECONDS", default_value_t = 120)]
        timeout: u32,
        #[arg(last = true, required = true, value_name = "COMMAND")]
        restart: Vec<OsString>,
    },
    /// Give the Node the label keelet.io/active=true, with the credentials of the agent that is running
    #[command(after_help = "Examples:
  # Take the label off, if keelet-switch off could not reach the API server
  keeletctl label --remove")]
    Label {
        /// Take the label off instead
        #[arg(long)]
        remove: bool,
    },
    /// Print a shell's completion script
    #[command(
        alias = "completion",
        after_help = "Examples:
  # Complete in this shell
  source <(keeletctl completions bash)"
    )]
    Completions { shell: clap_complete::Shell },
}

/// A bare name is taken to be in the namespace of `-n`, or else in `default`.
pub(crate) fn pod_name(text: &str, chosen: Option<&str>) -> Result<PodName, Failure> {
    let (namespace, name) = text.split_once('/').unwrap_or((chosen.unwrap_or("default"), text));
    if namespace.is_empty() || name.is_empty() || name.contains('/') {
        return Err(Failure::failed(format_args!("{text:?} is not a pod: write NAMESPACE/NAME")));
    }
    match chosen.filter(|chosen| *chosen != namespace) {
        Some(other) => Err(Failure::failed(format_args!("{text:?} is not in the namespace {other:?} that -n names"))),
        None => Ok(PodName { namespace: namespace.into(), name: name.into() }),
    }
}
