//! Passes on what a source holds, when that is news.

use keelet_model::{Pod, Source};
use tokio::sync::mpsc;

use crate::{Loaded, Problem, Severity, Update};

pub(crate) struct Publisher {
    source: Source,
    channel: mpsc::Sender<Update>,
    sent: Option<Vec<Pod>>,
    logged: Vec<Problem>,
}

impl Publisher {
    pub(crate) fn new(source: Source, channel: mpsc::Sender<Update>) -> Self {
        Self { source, channel, sent: None, logged: Vec::new() }
    }

    /// Logs each problem that the last call did not have, and sends the pods if they have changed.
    pub(crate) async fn publish(&mut self, Loaded { pods, problems }: Loaded) {
        for problem in problems.iter().filter(|problem| !self.logged.contains(problem)) {
            match problem.severity {
                Severity::Error => tracing::error!("static pods: {problem}"),
                Severity::Warning => tracing::warn!("static pods: {problem}"),
            }
        }
        self.logged = problems;
        if let Some(pods) = pods.filter(|pods| self.sent.as_ref() != Some(pods)) {
            // The watcher notices a closed channel when it next waits.
            let _ = self.channel.send((self.source, pods.clone())).await;
            self.sent = Some(pods);
        }
    }

    /// Returns once nobody listens any more.
    pub(crate) async fn closed(&self) {
        self.channel.closed().await;
    }
}
