//! The node API's settings, and why it may refuse to start.

use std::{collections::BTreeMap, io, net::SocketAddr, path::PathBuf, time::Duration};

use keelet_model::release::KubeletVersion;

/// The default is the kubelet's, for a configuration file.
#[derive(Clone, Debug)]
pub struct ServerSettings {
    pub node_name: String,
    /// The kubelet that keelet stands in for.
    pub version: KubeletVersion,
    /// `tlsMinVersion` and `tlsCipherSuites`, by Go's names. Empty means the default.
    pub tls_min_version: String,
    pub tls_cipher_suites: Vec<String>,
    pub client_ca_file: Option<PathBuf>,
    /// How long a token's review is kept. `None` turns token authentication off.
    pub token_cache_ttl: Option<Duration>,
    pub anonymous: bool,
    pub authorization: Authorization,
    /// The `KubeletFineGrainedAuthz` feature gate.
    pub fine_grained_authorization: bool,
    pub enable_debugging_handlers: bool,
    pub enable_system_log_handler: bool,
    /// `enableSystemLogQuery`, with the `NodeLogQuery` feature gate.
    pub enable_system_log_query: bool,
    pub enable_debug_flags_handler: bool,
    /// The `ComponentStatusz` feature gate.
    pub statusz: bool,
    /// Each flag's name and value. `None` if the `ComponentFlagz` feature gate is off.
    pub flagz: Option<BTreeMap<String, String>>,
    /// The `ExtendWebSocketsToKubelet` feature gate.
    pub translate_websockets: bool,
    /// The `PodLogsQuerySplitStreams` feature gate.
    pub split_log_streams: bool,
    /// `streamingConnectionIdleTimeout`. Zero means none.
    pub stream_idle_timeout: Duration,
    /// What `/logs/` serves.
    pub system_log_dir: PathBuf,
    /// The program that answers log queries.
    pub journalctl: PathBuf,
    /// `checkpoints` under the root directory. `None` if the `ContainerCheckpoint` feature gate is off.
    pub checkpoint_dir: Option<PathBuf>,
    /// The `host:port` for a streaming URL that names none.
    pub streaming_address: Option<String>,
    pub limits: Limits,
}

/// `authorization.mode`, with how long a webhook's decisions are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authorization {
    AlwaysAllow,
    Webhook { authorized_ttl: Duration, unauthorized_ttl: Duration },
}

/// What a client can hold, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For the TLS handshake, and for a request's body.
    pub handshake: Duration,
    /// For a new connection to make a request that is let in.
    pub first_request: Duration,
    /// For a connection between requests, and for a client that stops reading a reply.
    pub idle: Duration,
    /// Connections, for each port, that are not serving an authorized request.
    pub spare_connections: usize,
    /// Authorized requests under way, for each port: logs and sessions, and the rest.
    pub streams: usize,
    pub requests: usize,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            node_name: String::new(),
            version: KubeletVersion::DEFAULT,
            tls_min_version: String::new(),
            tls_cipher_suites: Vec::new(),
            client_ca_file: None,
            token_cache_ttl: Some(Duration::from_secs(120)),
            anonymous: false,
            authorization: Authorization::Webhook {
                authorized_ttl: Duration::from_secs(300),
                unauthorized_ttl: Duration::from_secs(30),
            },
            fine_grained_authorization: true,
            enable_debugging_handlers: true,
            enable_system_log_handler: true,
            enable_system_log_query: false,
            enable_debug_flags_handler: true,
            statusz: false,
            flagz: None,
            translate_websockets: false,
            split_log_streams: false,
            stream_idle_timeout: Duration::from_secs(4 * 3600),
            system_log_dir: "/var/log".into(),
            journalctl: "journalctl".into(),
            checkpoint_dir: Some("/var/lib/kubelet/checkpoints".into()),
            streaming_address: None,
            limits: Limits {
                handshake: Duration::from_secs(10),
                first_request: Duration::from_secs(32),
                idle: Duration::from_secs(90),
                spare_connections: 256,
                streams: 1000,
                requests: 256,
            },
        }
    }
}

/// Why the node API cannot start. It names the setting.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address} ({setting}): {cause}")]
    Bind { setting: &'static str, address: SocketAddr, cause: io::Error },
    #[error("{setting}: {problem}")]
    Setting { setting: &'static str, problem: String },
}

impl StartError {
    pub(crate) fn setting(setting: &'static str, problem: impl ToString) -> Self {
        Self::Setting { setting, problem: problem.to_string() }
    }
}
