//! The settings that keelet honours, checked and typed. Every path is absolute.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

pub use keelet_model::eviction::{Amount, Signal, Threshold};
use keelet_model::{
    api,
    pull_access::Verification,
    release::KubeletVersion,
    resources::{MemoryQos, Resources},
};

use crate::Gates;

/// All that the flags and files say, with the release's defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The kubelet that keelet stands in for. Its release decides the defaults.
    pub version: KubeletVersion,
    pub root_dir: PathBuf,
    pub pod_logs_dir: PathBuf,
    pub cert_dir: PathBuf,
    pub process: Process,
    /// `None` is standalone mode.
    pub cluster: Option<Cluster>,
    pub node: Node,
    pub server: Server,
    pub static_pods: StaticPods,
    pub pods: Pods,
    pub runtime: Runtime,
    pub cgroups: Cgroups,
    /// `None` if the feature is off.
    pub memory_qos: Option<MemoryQos>,
    pub reserved: Reserved,
    pub placement: keelet_placement::PlacementSettings,
    pub eviction: Eviction,
    pub collection: Collection,
    /// `None` if container logs are never rotated.
    pub log_rotation: Option<LogRotation>,
    /// From the lowest priority up. Empty if the machine's shutdown is not delayed.
    pub shutdown: Vec<ShutdownStage>,
    /// `None` if no trace is sampled.
    pub tracing: Option<Tracing>,
    pub features: Features,
    pub gates: Gates,
    /// The whole JSON body of `/configz`.
    pub configz: String,
    /// For `/flagz`: each flag's name, and the value in force.
    pub flagz: BTreeMap<String, String>,
}

/// The agent's own process, and what it demands of the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub json_logs: bool,
    pub verbosity: u32,
    pub lock_file: Option<PathBuf>,
    pub exit_on_lock_contention: bool,
    pub oom_score_adj: i32,
    pub max_open_files: u64,
    pub protect_kernel_defaults: bool,
    pub fail_swap_on: bool,
    pub fail_cgroup_v1: bool,
    pub iptables_chains: bool,
}

/// How the API server is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub kubeconfig: PathBuf,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    pub rotate_certificates: bool,
    pub request_rate: Rate,
    /// `None` is no limit.
    pub event_rate: Option<Rate>,
}

/// A token bucket. Neither number is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub per_second: u32,
    pub burst: u32,
}

/// What the Node object is registered and reported with.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Trimmed and in lower case.
    pub name_override: Option<String>,
    /// None, one (which may be unspecified, to pick a family), or one of each family.
    pub ips: Vec<IpAddr>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<api::Taint>,
    pub provider_id: Option<String>,
    pub external_cloud_provider: bool,
    pub register: bool,
    pub controller_attaches: bool,
    pub status_report_frequency: Duration,
    pub lease_duration: Duration,
    /// `None` is all.
    pub max_images: Option<usize>,
}

/// The node's API: its ports, and who may call what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// Each is `None` where it is switched off.
    pub https: Option<SocketAddr>,
    pub read_only: Option<SocketAddr>,
    pub healthz: Option<SocketAddr>,
    pub tls: Tls,
    pub anonymous: bool,
    pub client_ca_file: Option<PathBuf>,
    /// How long a token's review is cached. `None` if tokens are not accepted.
    pub token_cache: Option<Duration>,
    pub authorization: Authorization,
    pub debugging_handlers: bool,
    pub system_log_handler: bool,
    pub system_log_query: bool,
    pub debug_flags_handler: bool,
    /// `None` is no limit.
    pub stream_idle_timeout: Option<Duration>,
    /// `None` if volumes are not measured.
    pub volume_stats_period: Option<Duration>,
}

/// The TLS of the HTTPS port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// The certificate and its key.
    pub files: Option<(PathBuf, PathBuf)>,
    /// Request the serving certificate from the cluster.
    pub bootstrap: bool,
    /// Otherwise 1.2 is offered as well.
    pub only_1_3: bool,
    /// IANA names of TLS 1.2 suites with ECDHE and an AEAD. Empty is all of them.
    pub cipher_suites: Vec<String>,
}

/// Who decides what a caller of the node's API may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authorization {
    AlwaysAllow,
    Webhook { allowed_ttl: Duration, denied_ttl: Duration },
}

/// Where static pods come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaticPods {
    pub path: Option<PathBuf>,
    pub file_check_frequency: Duration,
    pub url: Option<String>,
    pub url_headers: Headers,
    pub http_check_frequency: Duration,
}

/// Names and values. `Debug` shows only the names.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers(pub Vec<(String, String)>);

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

/// Limits and defaults that hold for every pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pods {
    pub max: u32,
    pub max_per_core: Option<u32>,
    pub sync_frequency: Duration,
    pub max_restart_back_off: Duration,
    /// For standalone mode.
    pub cidr: Option<String>,
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: Option<String>,
    pub resolv_conf: Option<PathBuf>,
    pub allowed_unsafe_sysctls: Vec<String>,
    pub seccomp_default: bool,
    pub ids_per_user_namespace: u32,
}

/// How the container runtime is reached, and how images are pulled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runtime {
    pub socket: PathBuf,
    /// The same as `socket`, unless another is given.
    pub image_socket: PathBuf,
    pub request_timeout: Duration,
    /// `None` is no limit, and serial pulls are 1.
    pub max_parallel_pulls: Option<usize>,
    pub pull_rate: Option<Rate>,
    /// `None` if it is not recorded whose credentials each image was pulled with.
    pub pull_verification: Option<Verification>,
    pub credential_providers: Option<CredentialProviders>,
}

/// The image credential providers' configuration and programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CredentialProviders {
    pub config: PathBuf,
    pub bin_dir: PathBuf,
}

/// Where pods' cgroups are made, and what they enforce.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroups {
    /// The driver to use if the runtime names none: systemd, or else cgroupfs.
    pub systemd: bool,
    /// `/` unless another is given.
    pub root: String,
    pub per_qos: bool,
    /// `None` if CPU limits are not enforced.
    pub cpu_quota_period: Option<Duration>,
    pub pod_pids_limit: Option<u64>,
    pub single_process_oom_kill: bool,
    pub limited_swap: bool,
    /// Where the runtime's own usage is read.
    pub runtime: Option<String>,
}

/// What is kept back from pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reserved {
    pub kube: Reservation,
    /// Its CPU is the size of `reservedSystemCPUs` where that is given.
    pub system: Reservation,
    /// Limit all pods together to what is not reserved.
    pub enforce_on_pods: bool,
    pub allocatable_ignores_eviction: bool,
    /// How much of the memory that a QoS class requests is kept from the classes below it.
    pub qos_memory_percent: Option<u8>,
}

/// `kubeReserved` or `systemReserved`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    /// Any of `cpu`, `memory`, `ephemeral-storage` and `pid`.
    pub amounts: Resources,
    pub enforcement: Option<Enforcement>,
}

/// The cgroup that is held to a reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enforcement {
    pub cgroup: String,
    pub cpu_only: bool,
}

/// When pods are evicted.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    /// The hard ones first.
    pub thresholds: Vec<Threshold>,
    pub pressure_transition_period: Duration,
    /// For soft evictions. `None` leaves it to the pod.
    pub max_pod_grace: Option<Duration>,
    pub local_storage_isolation: bool,
}

/// Garbage collection of images and dead containers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Collection {
    /// 100 turns collection by disk use off.
    pub image_high_percent: u8,
    pub image_low_percent: u8,
    pub image_min_age: Duration,
    pub image_max_age: Option<Duration>,
    pub container_min_age: Duration,
    /// `None` is no limit.
    pub max_dead_per_container: Option<usize>,
}

/// When a container's log is rotated, and how many files are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogRotation {
    pub max_bytes: u64,
    /// At least 2.
    pub max_files: usize,
    pub check_interval: Duration,
}

/// The time given to the pods from this priority up to the next stage's. Lower ones join the first stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShutdownStage {
    pub priority: i32,
    pub grace: Duration,
}

/// Where the spans of pods go, and how many do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tracing {
    pub collector: Collector,
    /// Of a million traces, how many are sampled.
    pub per_million: u32,
}

/// Where an OpenTelemetry collector listens for gRPC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collector {
    Tcp {
        host: String,
        port: u16,
    },
    /// A path that begins with a NUL is an abstract socket.
    Unix(PathBuf),
}

/// The feature gates that do more than allow a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub container_checkpoints: bool,
    pub exec_probe_timeout: bool,
    pub fine_grained_authorization: bool,
    pub pressure_stats: bool,
    pub split_log_streams: bool,
    pub static_pod_api_references: bool,
}
