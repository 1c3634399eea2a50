//! What the binary tells the runtime client of the configuration and the machine.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use keelet_host::layout::{self, RootDir};
use keelet_model::{
    Pod,
    resources::{MemoryQos, Resources},
};

/// Hears of each finished call: its `operation_type` in the kubelet's metrics, its duration, and whether it succeeded.
pub type Observer = Arc<dyn Fn(&'static str, Duration, bool) + Send + Sync>;

/// The defaults are the kubelet's. The facts about the machine must be filled in.
#[derive(Clone)]
pub struct RuntimeSettings {
    /// `unix:///path`, or a bare path.
    pub endpoint: String,
    /// `None` where the runtime serves images too.
    pub image_endpoint: Option<String>,
    /// `runtimeRequestTimeout`.
    pub request_timeout: Duration,
    /// `--root-dir`.
    pub root_dir: RootDir,
    /// `podLogsDir`.
    pub pod_logs_dir: PathBuf,
    /// Where log collectors find a link to each container's log.
    pub container_logs_dir: PathBuf,
    /// The node's addresses, if they are configured. They choose the loopback resolver when there is no `resolv_conf`.
    pub node_ips: Vec<IpAddr>,
    /// `clusterDNS`.
    pub cluster_dns: Vec<IpAddr>,
    /// `clusterDomain`.
    pub cluster_domain: String,
    /// `resolvConf`. `None` gives pods nothing of the node's resolver.
    pub resolv_conf: Option<PathBuf>,
    /// `cpuCFSQuota`.
    pub cpu_cfs_quota: bool,
    /// `cpuCFSQuotaPeriod`.
    pub cpu_cfs_period: Duration,
    /// `seccompDefault`.
    pub seccomp_default: bool,
    /// The machine enforces AppArmor.
    pub apparmor_enabled: bool,
    /// The machine has SELinux enabled.
    pub selinux_enabled: bool,
    /// The machine has cgroup v2.
    pub cgroup_v2: bool,
    /// `singleProcessOOMKill`.
    pub single_process_oom_kill: bool,
    /// `memorySwap`, as far as the machine allows.
    pub swap: Swap,
    /// `None` if the feature is off.
    pub memory_qos: Option<MemoryQos>,
    /// It stands in for the limits of a container that has none.
    pub allocatable: Resources,
    /// The size of the machine's memory.
    pub machine_memory_bytes: u64,
    /// The sizes of huge page that the machine has, in bytes. A container gets none that it does not ask for.
    pub hugepage_sizes: Vec<u64>,
    /// `maxPods`, which sizes the default pool of user ids.
    pub max_pods: u32,
    /// The length of each user namespace's id range.
    pub ids_per_pod: u32,
    /// `Some(1)` for serial pulls, `None` for no limit.
    pub max_parallel_pulls: Option<usize>,
    /// Zero is no limit.
    pub registry_pull_qps: u32,
    /// `registryBurst`.
    pub registry_burst: u32,
    /// Whether it is recorded whose credentials each image was pulled with.
    pub record_pulls: bool,
    /// `None` if there are no providers.
    pub credential_providers: Option<CredentialProviderPaths>,
    /// For the metrics.
    pub observer: Option<Observer>,
}

/// Where the image credential providers are configured and installed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CredentialProviderPaths {
    /// A file, or a directory of them.
    pub config: PathBuf,
    /// Holds the providers' programs.
    pub bin_dir: PathBuf,
}

/// Whether containers may use swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swap {
    /// The kernel does not account for swap by cgroup, so no limit can be set.
    Unaccounted,
    /// `NoSwap`
    Denied,
    /// `LimitedSwap`, with the size of the machine's swap.
    Limited { machine_bytes: u64 },
}

impl Default for RuntimeSettings {
    fn default() -> Self {
        Self {
            endpoint: "unix:///run/containerd/containerd.sock".into(),
            image_endpoint: None,
            request_timeout: Duration::from_secs(120),
            root_dir: RootDir::new("/var/lib/kubelet"),
            pod_logs_dir: "/var/log/pods".into(),
            container_logs_dir: "/var/log/containers".into(),
            node_ips: Vec::new(),
            cluster_dns: Vec::new(),
            cluster_domain: String::new(),
            resolv_conf: Some("/etc/resolv.conf".into()),
            cpu_cfs_quota: true,
            cpu_cfs_period: Duration::from_millis(100),
            seccomp_default: false,
            apparmor_enabled: false,
            selinux_enabled: false,
            cgroup_v2: false,
            single_process_oom_kill: false,
            swap: Swap::Unaccounted,
            memory_qos: None,
            allocatable: Resources::new(),
            machine_memory_bytes: 0,
            hugepage_sizes: Vec::new(),
            max_pods: 110,
            ids_per_pod: 65_536,
            max_parallel_pulls: Some(1),
            registry_pull_qps: 5,
            registry_burst: 10,
            record_pulls: false,
            credential_providers: None,
            observer: None,
        }
    }
}

impl RuntimeSettings {
    pub(crate) fn log_dir(&self, pod: &Pod) -> PathBuf {
        layout::pod_log_dir(&self.pod_logs_dir, pod)
    }
}
