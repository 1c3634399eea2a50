//! What the node API needs from the rest of the agent.
//!
//! A [`Failure`]'s message goes to the caller, who has been authorized by then. Any call may be dropped at any await.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_model::{
    ContainerId, Failure, PodName, SandboxId,
    access::Reviews,
    request::{RequestLabels, Stdio},
    view::PodDirectory,
};

/// The rest of the agent, as the endpoints see it.
pub struct Backends {
    pub pods: Arc<dyn PodDirectory>,
    pub containers: Arc<dyn Containers>,
    pub agent: Arc<dyn Agent>,
    /// Needed for webhook authentication or authorization.
    pub reviews: Option<Arc<dyn Reviews>>,
    pub observer: Option<Observer>,
}

/// The container runtime. Streaming URLs are passed on as the runtime gives them.
#[async_trait]
pub trait Containers: Send + Sync {
    /// Prepares a command, and returns the URL that runs it.
    async fn exec_url(&self, id: &ContainerId, command: Vec<String>, stdio: Stdio) -> Result<String, Failure>;

    /// Returns the URL of a running container's streams.
    async fn attach_url(&self, id: &ContainerId, stdio: Stdio) -> Result<String, Failure>;

    /// Returns the URL that leads to a sandbox's ports.
    async fn port_forward_url(&self, id: &SandboxId, ports: Vec<u16>) -> Result<String, Failure>;

    /// Runs a command to its end. Gives its exit code, and its standard output followed by its standard error.
    async fn run(&self, id: &ContainerId, command: Vec<String>) -> Result<(i32, Vec<u8>), Failure>;

    /// Saves a container's state in `archive`.
    async fn checkpoint(&self, id: &ContainerId, archive: &Path, timeout: Option<Duration>) -> Result<(), Failure>;

    /// `None` if the runtime has no such container. It is asked once a second while a log is followed.
    async fn log(&self, id: &ContainerId) -> Result<Option<ContainerLog>, Failure>;
}

/// Where a container's log is, and whether it can still grow.
#[derive(Clone, Debug)]
pub struct ContainerLog {
    pub path: PathBuf,
    pub running: bool,
}

/// What the agent says of itself and of the node.
#[async_trait]
pub trait Agent: Send + Sync {
    /// The whole body of a reply.
    async fn report(&self, report: Report) -> Result<Bytes, Failure>;

    /// JSON: what the pod's owner may know of it, which is nothing of other pods. `None` if there is no such pod.
    async fn explain(&self, pod: PodName) -> Result<Option<Bytes>, Failure>;

    /// The `syncloop` health check: whether the core makes progress.
    async fn sync_loop_health(&self) -> Result<(), Failure>;

    /// Changes the level that `-v` set.
    fn set_verbosity(&self, level: u8);
}

/// A document that the agent writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// JSON: `{"kubeletconfig":{…}}`.
    Config,
    /// JSON.
    Summary {
        only_cpu_and_memory: bool,
    },
    /// JSON: what `keeletctl node` shows.
    Node,
    /// This and the rest are in Prometheus's text format.
    AgentMetrics,
    ResourceMetrics,
    CadvisorMetrics,
    ProbeMetrics,
}

/// Called with `None` when a request arrives, and with its duration when it is over.
pub type Observer = Arc<dyn Fn(RequestLabels, Option<Duration>) + Send + Sync>;
