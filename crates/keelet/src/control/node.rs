//! Gathers the facts that `keeletctl node` shows.

use std::time::Duration;

use keelet_api_client::{ApiClient, certificate_expiry, escape};
use keelet_core::NodeState;
use keelet_model::{
    Failure, api,
    control::{ApiServerState, CertificateState, ConditionState, DeviceCount, NodeExplanation},
    node::Condition,
};

use super::Control;

/// Well within the time for which `keeletctl` waits.
const API_TIMEOUT: Duration = Duration::from_secs(3);

impl Control {
    pub(crate) async fn node(&self) -> Result<NodeExplanation, Failure> {
        let api_server = match &self.api_client {
            Some(api_client) => Some(api_server(api_client).await),
            None => None,
        };
        let (at, pods, unread_sources, runtime_problem) = self
            .core
            .ask(|core, now| {
                (now.wall, core.summaries(now), core.unsynced_sources(), core.runtime_problem().map(str::to_owned))
            })
            .await?;
        let state = self.states.borrow().clone();
        let condition = |Condition { kind, status, message, .. }| ConditionState { kind: kind.into(), status, message };
        Ok(NodeExplanation {
            name: self.settings.node_name.clone(),
            version: self.settings.config.version.to_string(),
            at,
            devices: devices(&state),
            conditions: state.conditions.into_iter().map(condition).collect(),
            runtime: state.runtime.map(|info| format!("{} {}", info.name, info.version)),
            runtime_problem,
            api_server,
            unread_sources,
            certificates: self.certificates(),
            plugins: self.plugins.list(),
            condition_changes: self.recorder.condition_changes().await,
            pods,
        })
    }

    /// A node that has a token or an exec plugin has no client certificate.
    fn certificates(&self) -> Vec<CertificateState> {
        let config = &self.settings.config;
        let mut certificates = Vec::new();
        if let Some(cluster) = &config.cluster {
            let expires_at = self.api_client.as_ref().and_then(ApiClient::client_certificate_expiry);
            if expires_at.is_some() {
                let renewed = cluster.rotate_certificates;
                certificates.push(CertificateState { usage: "client".into(), expires_at, renewed });
            }
        }
        if config.server.https.is_some() {
            let expires_at = self.certificate.borrow().as_deref().and_then(certificate_expiry);
            let renewed = config.server.tls.bootstrap && config.server.tls.files.is_none();
            certificates.push(CertificateState { usage: "serving".into(), expires_at, renewed });
        }
        certificates
    }
}

async fn api_server(api_client: &ApiClient) -> ApiServerState {
    let path = format!("/api/v1/nodes/{}", escape(api_client.node_name()));
    let problem = match tokio::time::timeout(API_TIMEOUT, api_client.get::<api::Node>(&path)).await {
        Ok(Ok(Some(node))) => {
            let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
            let taints = taints.iter().filter(|taint| taint.effect != "PreferNoSchedule").map(spell).collect();
            return ApiServerState { problem: None, taints };
        }
        Ok(Ok(None)) => "it does not exist".to_owned(),
        Ok(Err(failure)) => failure.message,
        Err(_) => format!("no answer within {API_TIMEOUT:?}"),
    };
    ApiServerState { problem: Some(problem), taints: Vec::new() }
}

fn spell(api::Taint { key, value, effect, .. }: &api::Taint) -> String {
    match value {
        Some(value) if !value.is_empty() => format!("{key}={value}:{effect}"),
        _ => format!("{key}:{effect}"),
    }
}

fn devices(state: &NodeState) -> Vec<DeviceCount> {
    let mut counts = Vec::new();
    for (resource, total) in &state.device_capacity {
        let healthy = state.device_allocatable.get(resource).map_or(0, |healthy| healthy.units());
        counts.push(DeviceCount { resource: resource.clone(), healthy, total: total.units() });
    }
    counts
}
