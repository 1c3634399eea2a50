//! What the agent and `keeletctl` say to each other: one line of JSON each way, over a socket that only root can open.
//!
//! `keeletctl -o json` prints these types as they are, so a field can be added but not renamed or removed.

mod node;

pub use self::node::*;
use crate::{PodName, PodUid, Source, Timestamp};
use serde::{Deserialize, Serialize};

/// Where the agent listens.
pub const SOCKET: &str = "/run/keelet/control.sock";

/// A request for a container's log since this time is answered with the pod's [`Explanation`]. `pods/log` is the only
/// way to a node that is read-only and within a namespace, and the API server passes on none but its own parameters.
pub const EXPLAIN_SINCE_TIME: &str = "9000-01-01T00:00:00Z";

/// Where the node API serves the [`NodeExplanation`].
pub const NODE_EXPLANATION_PATH: &str = "statusz/keelet";

/// One for each command of `keeletctl` that asks the agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    Pods,
    Explain(PodName),
    Retry(PodName),
    Top,
    /// The pods that have this name or this UID, in any namespace, those that have gone included.
    Find(String),
    Node,
}

/// The agent's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Pods(Vec<PodSummary>),
    Explanation(Box<Explanation>),
    /// The waits that were cut short. Empty if the pod was not backing off.
    Retried(Vec<String>),
    Top(Top),
    Found(Vec<Explanation>),
    Node(Box<NodeExplanation>),
    Error(String),
}

/// One row of `keeletctl pods`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSummary {
    pub namespace: String,
    pub name: String,
    pub uid: PodUid,
    pub source: Source,
    /// One word, such as `Starting`, `Running`, `Terminating`, `Failed` or `Deleted`.
    pub state: String,
    pub ready_containers: usize,
    pub containers: usize,
    pub restarts: u32,
    pub since: Timestamp,
    /// Empty for a settled pod. The likeliest cause comes first.
    pub waiting_for: Vec<Waiting>,
}

/// One thing that a pod is waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    /// A stable name for the kind of wait, such as `Volume` or `CrashBackOff`.
    pub kind: String,
    /// Completes "waiting for …".
    pub what: String,
    pub since: Timestamp,
    pub failures: u32,
    pub last_error: Option<String>,
    pub next_retry: Option<Timestamp>,
    /// What a person can do.
    pub advice: Option<String>,
}

/// What `keeletctl explain` shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    #[serde(flatten)]
    pub pod: PodSummary,
    /// Why the node ended or refused the pod, if it did.
    pub verdict: Option<String>,
    /// The latest steps of its start or stop, oldest first.
    pub timeline: Vec<Span>,
    /// Its latest exits, OOM kills and probe failures, oldest first.
    pub incidents: Vec<Incident>,
}

/// One step of a pod's start or stop, and how long it took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    pub step: String,
    pub started_at: Timestamp,
    pub millis: u64,
    pub outcome: SpanOutcome,
    /// Repeats of one step share a span.
    pub tries: u32,
}

/// How the latest try of a step went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SpanOutcome {
    Done,
    Failed,
    Running,
}

/// Something that went wrong with a container, with its repeats counted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    /// The latest time that it happened.
    pub at: Timestamp,
    pub container: String,
    pub what: String,
    pub count: u32,
}

/// One frame of `keeletctl top`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Top {
    pub node: String,
    pub at: Timestamp,
    /// Why the node is not ready, if it is not.
    pub not_ready: Option<String>,
    /// The pressure conditions that are true, such as `MemoryPressure`.
    pub pressure: Vec<String>,
    pub cpu_capacity_millis: u64,
    pub memory_capacity_bytes: u64,
    pub usage: Option<Sample>,
    pub pods: Vec<(PodSummary, Option<Sample>)>,
}

/// What the node or a pod uses at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    /// A running total: a rate takes two samples.
    pub cpu_nanos: u64,
    pub working_set_bytes: u64,
}
