//! Static pods: turns the manifests in a directory, or at a URL, into pods.
//!
//! [`watch_dir`] and [`watch_url`] are one task each. Each sends its source's complete set of pods once it has read
//! the source, and again whenever the set changes. Each ends when the channel closes. The crate owns one inotify
//! instance and `keelet/manifests` in the root directory. It may not ask the runtime or the API server, since static
//! pods must be known while both are down.

#![forbid(unsafe_code)]

mod adoption;
mod changes;
mod conform;
mod decode;
mod defaults;
mod directory;
mod field;
mod files;
mod layout;
mod problem;
mod publisher;
mod references;
mod store;
mod uid;
mod url;
mod validate;

use std::{path::PathBuf, time::Duration};

pub use directory::{load_dir, watch_dir};
use keelet_host::layout::RootDir;
use keelet_model::{Pod, Source, release::Release};
pub use problem::{Problem, Severity};
pub use url::{load_url, watch_url};

/// A frequency of zero would keep a core busy.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// What both sources need.
#[derive(Clone, Debug)]
pub struct StaticPodSettings {
    pub node_name: String,
    /// It decides which fields a manifest may have, and the UID of a pod that is not yet on the node.
    pub release: Release,
    /// Set when the `PreventStaticPodAPIReferences` feature gate is off.
    pub allow_api_references: bool,
    /// Whether a pod that has resources of its own gets the rest of them from its containers'.
    pub default_pod_limits: bool,
    pub root_dir: RootDir,
    /// Its directories' names tell under which UID another agent ran a pod.
    pub pod_logs_dir: PathBuf,
}

/// `staticPodPath`
#[derive(Clone, Debug)]
pub struct DirectorySource {
    /// A directory or a single file.
    pub path: PathBuf,
    /// How often it is read even if inotify has reported nothing.
    pub check_frequency: Duration,
}

/// `staticPodURL`. It has no `Debug`: the URL and its headers can hold credentials.
#[derive(Clone)]
pub struct UrlSource {
    /// As it was given, which is part of each pod's UID.
    pub url: String,
    /// Names and values.
    pub headers: Vec<(String, String)>,
    pub check_frequency: Duration,
}

/// All the pods of one source.
pub type Update = (Source, Vec<Pod>);

/// What one reading of a source gave.
#[derive(Debug)]
pub struct Loaded {
    /// `None` if the source could not be read, which is not the same as having no pods.
    pub pods: Option<Vec<Pod>>,
    pub problems: Vec<Problem>,
}

impl Loaded {
    fn unreadable(problem: Problem) -> Self {
        Self { pods: None, problems: vec![problem] }
    }
}

#[cfg(test)]
mod tests;
