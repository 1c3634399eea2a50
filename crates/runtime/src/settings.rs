//! What the binary tells the runtime client of the configuration and the machine.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use keelet_model::{Pod, PodUid};

/// Hears of each finished call: its `operation_type` in the kubelet's metrics, its duration, and whether it succeeded.
pub type Observer = Arc<dyn Fn(&'static str, Duration, bool) + Send + Sync>;

/// The defaults are the kubelet's. The facts about the machine must be filled in.
#[derive(Clone)]
pub struct RuntimeSettings {
    /// `unix:///path`, or a bare path.
    pub endpoint: String,
    /// `None` where the runtime serves images too.
    pub image_endpoint: Option<String>,
    pub request_timeout: Duration,
    pub root_dir: PathBuf,
    pub pod_logs_dir: PathBuf,
    /// Where log collectors find a link to each container's log.
    pub container_logs_dir: PathBuf,
    /// The node's addresses, if they are configured. They choose the loopback resolver when there is no `resolv_conf`.
    pub node_ips: Vec<IpAddr>,
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    pub resolv_conf: Option<PathBuf>,
    pub cpu_cfs_quota: bool,
    pub cpu_cfs_period: Duration,
    pub seccomp_default: bool,
    pub apparmor_enabled: bool,
    pub selinux_enabled: bool,
    pub cgroup_v2: bool,
    pub single_process_oom_kill: bool,
    pub swap: Swap,
    pub machine_memory_bytes: u64,
    /// The sizes of huge page that the machine has, in bytes. A container gets none that it does not ask for.
    pub hugepage_sizes: Vec<u64>,
    pub max_pods: u32,
    /// The length of each user namespace's id range.
    pub ids_per_pod: u32,
    /// `Some(1)` for serial pulls, `None` for no limit.
    pub max_parallel_pulls: Option<usize>,
    /// Zero is no limit.
    pub registry_pull_qps: u32,
    pub registry_burst: u32,
    pub credential_providers: Option<CredentialProviderPaths>,
    pub observer: Option<Observer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CredentialProviderPaths {
    /// A file, or a directory of them.
    pub config: PathBuf,
    pub bin_dir: PathBuf,
}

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
            root_dir: "/var/lib/kubelet".into(),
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
            machine_memory_bytes: 0,
            hugepage_sizes: Vec::new(),
            max_pods: 110,
            ids_per_pod: 65_536,
            max_parallel_pulls: Some(1),
            registry_pull_qps: 5,
            registry_burst: 10,
            credential_providers: None,
            observer: None,
        }
    }
}

impl RuntimeSettings {
    pub(crate) fn pods_dir(&self) -> PathBuf {
        self.root_dir.join("pods")
    }

    pub(crate) fn pod_dir(&self, uid: &PodUid) -> PathBuf {
        self.pods_dir().join(uid.as_str())
    }

    pub(crate) fn log_dir(&self, pod: &Pod) -> PathBuf {
        self.pod_logs_dir.join(format!("{}_{}_{}", pod.namespace(), pod.name(), pod.uid()))
    }
}
