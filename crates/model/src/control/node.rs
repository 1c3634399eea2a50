//! What `keeletctl node` shows.

use serde::{Deserialize, Serialize};

use super::PodSummary;
use crate::{Source, Timestamp};

/// The node, as its agent sees it now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeExplanation {
    pub name: String,
    /// The kubelet version that the agent is set to.
    pub version: String,
    pub at: Timestamp,
    /// Empty in the agent's first moments.
    pub conditions: Vec<ConditionState>,
    /// Its name and version, from the last time that it answered.
    pub runtime: Option<String>,
    /// Why it does not answer now.
    pub runtime_problem: Option<String>,
    /// `None` on a standalone node.
    pub api_server: Option<ApiServerState>,
    /// The sources of pods that have not been read since the agent started.
    pub unread_sources: Vec<Source>,
    pub certificates: Vec<CertificateState>,
    /// The plugins that have a socket in `plugins_registry`.
    pub plugins: Vec<PluginState>,
    pub devices: Vec<DeviceCount>,
    pub pods: Vec<PodSummary>,
    /// Oldest first, those under earlier agents included.
    #[serde(default)]
    pub condition_changes: Vec<ConditionChange>,
}

/// When one of the Node's conditions turned, and to what.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConditionChange {
    pub at: Timestamp,
    #[serde(flatten)]
    pub condition: ConditionState,
}

/// One of the Node's conditions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConditionState {
    /// Such as `Ready` or `DiskPressure`.
    pub kind: String,
    pub status: bool,
    pub message: String,
}

/// What the API server answered just now when it was asked for the Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiServerState {
    /// Why the Node could not be read.
    pub problem: Option<String>,
    /// Those that keep pods off the node, as `key=value:Effect`. A cordon is among them.
    pub taints: Vec<String>,
}

/// A certificate that the agent has, or waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateState {
    /// `client` or `serving`.
    pub usage: String,
    /// `None` until it is issued.
    pub expires_at: Option<Timestamp>,
    /// Whether the agent requests the next one itself.
    pub renewed: bool,
}

/// A plugin's socket, and how its registration stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PluginState {
    pub socket: String,
    /// `CSIPlugin`, `DRAPlugin` or `DevicePlugin`. Like the name, it is empty until the plugin has answered.
    pub kind: String,
    pub name: String,
    /// Why it is not registered.
    pub problem: Option<String>,
}

/// The devices of one device plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceCount {
    pub resource: String,
    pub healthy: i64,
    pub total: i64,
}
