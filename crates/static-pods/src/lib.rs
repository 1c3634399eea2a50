//! Static pods: turns the manifests in a directory, or at a URL, into pods.
//!
//! [`watch_dir`] and [`watch_url`] are one task each. Each sends its source's complete set of pods once it has read
//! the source, and again whenever the set changes. Each ends when the channel closes.

#![forbid(unsafe_code)]

mod changes;
mod conform;
mod decode;
mod defaults;
mod directory;
mod field;
mod last_good;
mod layout;
mod problem;
mod references;
mod uid;
mod url;
mod validate;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

pub use directory::{Loaded, load_dir, watch_dir};
use keelet_model::{Pod, Source};
pub use problem::{Problem, Severity};
use tokio::sync::mpsc;
pub use url::watch_url;

/// Has no `Debug`: the URL and its headers can hold credentials.
#[derive(Clone, Default)]
pub struct StaticPodSettings {
    pub node_name: String,
    /// `staticPodPath`: a directory or a single file.
    pub path: PathBuf,
    pub file_check_frequency: Duration,
    /// Where the last good copy of each file is kept. It is created when needed.
    pub state_dir: PathBuf,
    /// `staticPodURL`
    pub url: String,
    /// `staticPodURLHeader`
    pub url_headers: BTreeMap<String, Vec<String>>,
    pub http_check_frequency: Duration,
    /// Set when the `PreventStaticPodAPIReferences` feature gate is off.
    pub allow_api_references: bool,
}

/// All the pods of one source.
pub type Update = (Source, Vec<Pod>);

/// A frequency of zero would keep a core busy.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// Passes on only what is news.
struct Publisher {
    source: Source,
    channel: mpsc::Sender<Update>,
    sent: Option<Vec<Pod>>,
    logged: Vec<Problem>,
}

impl Publisher {
    fn new(source: Source, channel: mpsc::Sender<Update>) -> Self {
        Self { source, channel, sent: None, logged: Vec::new() }
    }

    /// `pods` is `None` if the source could not be read.
    async fn publish(&mut self, pods: Option<Vec<Pod>>, problems: Vec<Problem>) {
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
}

#[cfg(test)]
mod tests;
