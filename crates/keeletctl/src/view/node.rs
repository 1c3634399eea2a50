//! `keeletctl node`.

use std::collections::BTreeMap;

use keelet_model::{
    Source, Timestamp,
    control::{CertificateState, ConditionChange, NodeExplanation, PluginState},
};

use crate::{
    text::{Line, Style, hanging, plain, spaces},
    units::{between, count},
};

const LABEL_WIDTH: usize = 14;
const SHOWN_CHANGES: usize = 8;

pub(crate) fn page(node: &NodeExplanation, columns: Option<usize>) -> Vec<Line> {
    let mut lines = Vec::new();
    let mut field = |name: &str, values: Vec<String>| {
        let mut label = plain(name).left(LABEL_WIDTH);
        for value in values {
            lines.extend(hanging(label, Style::Plain, &value, columns));
            label = spaces(LABEL_WIDTH);
        }
    };
    let conditions = node.conditions.iter().map(|each| format!("{}={}", each.kind, each.status));
    let api_server = match &node.api_server {
        None => "none: the node is standalone",
        Some(state) if state.problem.is_some() => "does not give the Node",
        Some(_) => "answers",
    };
    let devices =
        node.devices.iter().map(|each| format!("{}: {} of {} healthy", each.resource, each.healthy, each.total));
    field("Node:", vec![format!("{} ({})", node.name, node.version)]);
    field("Conditions:", vec![Vec::from_iter(conditions).join(", ")]);
    field("Runtime:", vec![node.runtime.clone().unwrap_or_else(|| "has not answered yet".into())]);
    field("API server:", vec![api_server.into()]);
    field("Certificates:", node.certificates.iter().map(|each| certificate(each, node.at)).collect());
    field("Plugins:", node.plugins.iter().filter(|each| each.problem.is_none()).map(plugin).collect());
    field("Devices:", devices.collect());
    field("Pods:", vec![pods(node)]);
    let change = |ConditionChange { at, condition }: &ConditionChange| {
        format!("{} ago, {}={}: {}", between(*at, node.at), condition.kind, condition.status, condition.message)
    };
    field("Changes:", node.condition_changes.iter().rev().take(SHOWN_CHANGES).map(change).collect());

    let obstacles = obstacles(node);
    lines.push(Line::default());
    lines.push(if obstacles.is_empty() {
        plain("Nothing holds the node back.")
    } else {
        Style::Bold.of("Held back by")
    });
    for obstacle in obstacles {
        lines.extend(hanging(plain("  - "), Style::Bad, &obstacle, columns));
    }
    lines
}

fn certificate(certificate: &CertificateState, now: Timestamp) -> String {
    let state = match certificate.expires_at {
        None => "not issued yet".to_owned(),
        Some(expiry) if expiry <= now => format!("expired {} ago", between(expiry, now)),
        Some(expiry) => format!("expires in {}", between(now, expiry)),
    };
    let renewal = if certificate.renewed { "keelet renews it" } else { "keelet does not renew it" };
    format!("{}: {state}; {renewal}", certificate.usage)
}

fn plugin(plugin: &PluginState) -> String {
    if plugin.name.is_empty() { plugin.socket.clone() } else { format!("{} ({})", plugin.name, plugin.kind) }
}

/// Counts each pod under its first wait.
fn pods(node: &NodeExplanation) -> String {
    let mut waits = BTreeMap::<&str, usize>::new();
    for waiting in node.pods.iter().filter_map(|pod| pod.waiting_for.first()) {
        *waits.entry(&waiting.kind).or_default() += 1;
    }
    let kinds = Vec::from_iter(waits.iter().map(|(kind, pods)| format!("{kind}: {pods}"))).join(", ");
    match waits.values().sum::<usize>() {
        0 => node.pods.len().to_string(),
        waiting => format!("{}, of which {waiting} waiting ({kinds})", node.pods.len()),
    }
}

/// Causes come before what follows from them.
fn obstacles(node: &NodeExplanation) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(problem) = &node.runtime_problem {
        found.push(format!("The container runtime does not answer: {problem}"));
    }
    for certificate in &node.certificates {
        let usage = &certificate.usage;
        match certificate.expires_at {
            None => found.push(format!("The {usage} certificate is not issued yet: see kubectl get csr")),
            Some(expiry) if expiry <= node.at => found.push(format!("The {usage} certificate expired at {expiry}")),
            Some(_) => {}
        }
    }
    let api_server = node.api_server.clone().unwrap_or_default();
    if let Some(problem) = &api_server.problem {
        found.push(format!("The Node cannot be read from the API server: {problem}"));
    }
    for source in &node.unread_sources {
        let source = match source {
            Source::Api => "the API server",
            Source::File => "staticPodPath",
            Source::Http => "staticPodURL",
        };
        found.push(format!("No pods have been read from {source} yet, so none of them is started or stopped"));
    }
    for condition in &node.conditions {
        match (condition.kind.as_str(), condition.status) {
            ("Ready", false) => found.push(format!("The node is not ready: {}", condition.message)),
            ("Ready", true) | (_, false) => {}
            (kind, true) => found.push(format!("{kind}: {}", condition.message)),
        }
    }
    if !api_server.taints.is_empty() {
        let (number, taints) = (count(api_server.taints.len(), "taint"), api_server.taints.join(", "));
        found.push(format!("Pods must tolerate {number} to come here: {taints}"));
    }
    for each in &node.plugins {
        if let Some(problem) = &each.problem {
            found.push(format!("The plugin {} is not registered: {problem}", plugin(each)));
        }
    }
    for each in node.devices.iter().filter(|each| each.healthy < each.total) {
        found.push(format!("Some devices of {} are unhealthy, or their plugin is away", each.resource));
    }
    found
}
