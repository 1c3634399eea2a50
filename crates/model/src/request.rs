//! Requests to the node API, as the runtime and the metrics see them.

/// The streams of an exec or attach session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stdio {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub tty: bool,
}

/// The labels of the `kubelet_http_*` metrics. None holds a caller's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestLabels {
    pub method: &'static str,
    pub path: &'static str,
    /// `readwrite` or `readonly`.
    pub server_type: &'static str,
    pub long_running: bool,
}
