//! Requests to the node API, as the runtime and the metrics see them.

use crate::Pod;

/// With `"true"`, a request for the log of one of the pod's containers reaches back into its rotated files.
pub const READ_ROTATED_LOGS: &str = "keelet.io/read-rotated-logs";

/// Whether the pod has asked for [`READ_ROTATED_LOGS`]. `None` if its value is neither `true` nor `false`.
pub fn reads_rotated_logs(pod: &Pod) -> Option<bool> {
    pod.annotation(READ_ROTATED_LOGS).map_or(Some(false), |value| value.parse().ok())
}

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
