//! The configuration as each part of the agent takes it, and the checks that the agent starts with.
//!
//! The agent and `keeletctl doctor` both come through here, so that the doctor judges what the agent would do. It owns
//! no task, channel or file. It reads the machine with blocking calls, and may change nothing on it.

#![forbid(unsafe_code)]

mod checks;

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use keelet_api_client::{NodeStartup, Registration};
use keelet_config::{Authorization, Config, EXTENSIONS_FILE, Extensions, GateState};
use keelet_core::{EvictionSettings, ImageSettings, OfflineSettings, StallSettings};
use keelet_host::{
    cgroup,
    layout::RootDir,
    machine::{AddressSettings, Machine},
    selinux,
};
use keelet_model::{
    Failure, Source,
    resources::{CPU, MEMORY, Resources},
    selinux::ContextMounts,
};
use keelet_runtime::{CredentialProviderPaths, Swap};
use keelet_static_pods::{DirectorySource, StaticPodSettings, UrlSource};
use keelet_stats::{FeatureGate, Metrics, NodeJoin};

/// Device plugins look here whatever the root directory is.
const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
/// However seldom volumes are measured for the statistics, a pod's storage limits are checked this often.
const LONGEST_STORAGE_CHECK: Duration = Duration::from_secs(20);

/// The configuration, and the machine that it is for.
pub struct AgentSettings {
    pub config: Config,
    pub extensions: Extensions,
    pub machine: Machine,
    /// `--hostname-override`, or else the host name.
    pub node_name: String,
    /// Where `/proc` and `/sys` are: `/`, except in tests.
    pub host_root: PathBuf,
}

impl AgentSettings {
    /// Reads the machine, and keelet's own settings, under `host_root`.
    pub fn read(config: Config, host_root: &Path) -> Result<Self, Failure> {
        let machine = Machine::read(host_root).map_err(Failure::failed)?;
        let node_name = config.node.name_override.clone().unwrap_or_else(|| machine.hostname.clone());
        let extensions =
            Extensions::read(&host_root.join(EXTENSIONS_FILE.trim_start_matches('/'))).map_err(Failure::failed)?;
        Ok(Self { config, extensions, machine, node_name, host_root: host_root.into() })
    }

    /// For the core.
    pub fn core(&self, allocatable: Resources) -> keelet_core::CoreSettings {
        let Self { config, extensions, machine, node_name, .. } = self;
        let (eviction, collection) = (&config.eviction, &config.collection);
        let sources = [
            config.cluster.as_ref().map(|_| Source::Api),
            config.static_pods.path.as_ref().map(|_| Source::File),
            config.static_pods.url.as_ref().map(|_| Source::Http),
        ];
        let pinned = [
            config.placement.static_cpus.as_ref().map(|_| CPU),
            config.placement.static_memory.as_ref().map(|_| MEMORY),
        ];
        let storage_check =
            config.server.volume_stats_period.unwrap_or(LONGEST_STORAGE_CHECK).min(LONGEST_STORAGE_CHECK);
        keelet_core::CoreSettings {
            node_name: node_name.clone(),
            release: config.version.release,
            node_labels: self.registration().initial_labels(node_name),
            pod_cidrs: config.pods.cidr.iter().flat_map(|cidrs| cidrs.split(',')).map(Into::into).collect(),
            sources: sources.into_iter().flatten().collect(),
            allocatable,
            runtime_timeout: config.runtime.request_timeout,
            longest_crash_back_off: config.pods.max_restart_back_off,
            crash_back_off_floor: extensions.crash_back_off_floor,
            offline: extensions.offline_start.as_ref().map(|it| OfflineSettings { wait: it.wait, max_age: it.max_age }),
            max_dead_containers: collection.max_dead_per_container.unwrap_or(usize::MAX),
            dead_container_min_age: collection.container_min_age,
            unsafe_sysctls: config.pods.allowed_unsafe_sysctls.clone(),
            apparmor: machine.apparmor,
            device_health: config.gates.is_on("ResourceHealthStatus"),
            pod_level_status: config.gates.is_on("InPlacePodLevelResourcesVerticalScaling"),
            memory_qos: config.memory_qos,
            cpu_quota_period: config.cgroups.cpu_quota_period,
            pod_pids_limit: config.cgroups.pod_pids_limit,
            hugepage_sizes: machine.hugepages.keys().copied().collect(),
            qos_reserved_memory: config.reserved.qos_memory_percent.map(|percent| f64::from(percent) / 100.0),
            pinned_resources: pinned.into_iter().flatten().collect(),
            eviction: EvictionSettings {
                thresholds: eviction.thresholds.clone(),
                pressure_transition: eviction.pressure_transition_period,
                max_pod_grace: eviction.max_pod_grace,
                storage_check_period: eviction.local_storage_isolation.then_some(storage_check),
                stalls: extensions.memory_stalls.map(|it| StallSettings { percent: it.percent, period: it.period }),
            },
            images: ImageSettings {
                high_percent: collection.image_high_percent.into(),
                low_percent: collection.image_low_percent.into(),
                min_age: collection.image_min_age,
                max_age: collection.image_max_age,
                reported: config.node.max_images.unwrap_or(usize::MAX),
                parallel_pulls: config.runtime.max_parallel_pulls.unwrap_or(usize::MAX),
                verification: config.runtime.pull_verification.clone(),
            },
            shutdown_groups: config.shutdown.iter().map(|stage| (stage.priority, stage.grace)).collect(),
        }
    }

    /// For the cgroup manager.
    pub fn cgroups(&self) -> cgroup::CgroupSettings {
        let Config { cgroups, gates, .. } = &self.config;
        cgroup::CgroupSettings {
            host_root: self.host_root.clone(),
            cgroup_root: cgroups.root.clone(),
            per_qos: cgroups.per_qos,
            unavailable_bytes: if gates.is_on("HugepageAwareEviction") { self.machine.hugepage_bytes() } else { 0 },
        }
    }

    /// For the API client. `None` on a standalone node.
    pub fn api_client(&self, metrics: Metrics) -> Option<keelet_api_client::ApiClientSettings> {
        let cluster = self.config.cluster.as_ref()?;
        let (renewals, joins) = (metrics.clone(), metrics.clone());
        Some(keelet_api_client::ApiClientSettings {
            node_name: self.node_name.clone(),
            version: self.config.version,
            kubeconfig: cluster.kubeconfig.clone(),
            bootstrap_kubeconfig: cluster.bootstrap_kubeconfig.clone(),
            cert_dir: self.config.cert_dir.clone(),
            rotate_certificates: cluster.rotate_certificates,
            qps: cluster.request_rate.per_second,
            burst: cluster.request_rate.burst,
            observer: Some(Arc::new(move |call| metrics.api_request(call.host, call.verb, call.code, call.duration))),
            renewal_failed: Some(Arc::new(move |certificate| renewals.certificate_renewal_failed(certificate))),
            node_startup: Some(Arc::new(move |NodeStartup { first_attempt, registered, ready }| {
                joins.node_joining(NodeJoin { first_attempt, registered, ready });
            })),
        })
    }

    /// What the Node object is created and kept with.
    pub fn registration(&self) -> Registration {
        let node = &self.config.node;
        let given: Vec<_> = node.ips.iter().filter(|ip| !ip.is_unspecified()).map(IpAddr::to_string).collect();
        Registration {
            register: node.register,
            labels: node.labels.clone(),
            architecture: self.machine.architecture.into(),
            taints: node.taints.clone(),
            provider_id: node.provider_id.clone(),
            controller_attach_detach: node.controller_attaches,
            external_cloud_provider: node.external_cloud_provider,
            provided_node_ip: (!given.is_empty()).then(|| given.join(",")),
            reset_extended_resources: keelet_host::fs::entries(Path::new(DEVICE_PLUGINS))
                .is_ok_and(|entries| entries.is_empty()),
            declared_features: self.config.gates.declared_features(),
            report_frequency: node.status_report_frequency,
            lease_duration: node.lease_duration,
        }
    }

    /// For choosing the node's addresses.
    pub fn addresses(&self) -> AddressSettings {
        let node = &self.config.node;
        AddressSettings {
            node_ips: node.ips.clone(),
            hostname: self.node_name.clone(),
            external_cloud_provider: node.external_cloud_provider,
        }
    }

    /// The part of [`Self::runtime`] that is enough to ask the runtime what it has.
    pub fn runtime_connection(&self) -> keelet_runtime::RuntimeSettings {
        let runtime = &self.config.runtime;
        let endpoint = |socket: &Path| format!("unix://{}", socket.display());
        keelet_runtime::RuntimeSettings {
            endpoint: endpoint(&runtime.socket),
            image_endpoint: (runtime.image_socket != runtime.socket).then(|| endpoint(&runtime.image_socket)),
            request_timeout: runtime.request_timeout,
            root_dir: RootDir::new(&self.config.root_dir),
            pod_logs_dir: self.config.pod_logs_dir.clone(),
            credential_providers: (runtime.credential_providers.clone())
                .map(|paths| CredentialProviderPaths { config: paths.config, bin_dir: paths.bin_dir }),
            ..keelet_runtime::RuntimeSettings::default()
        }
    }

    /// For the CRI client.
    pub fn runtime(
        &self,
        cgroups: &cgroup::Cgroups,
        allocatable: Resources,
        metrics: Metrics,
    ) -> keelet_runtime::RuntimeSettings {
        let Self { config, machine, .. } = self;
        let (runtime, pods, defaults) = (&config.runtime, &config.pods, self.runtime_connection());
        keelet_runtime::RuntimeSettings {
            node_ips: config.node.ips.clone(),
            cluster_dns: pods.cluster_dns.clone(),
            cluster_domain: pods.cluster_domain.clone().unwrap_or_default(),
            resolv_conf: pods.resolv_conf.clone(),
            cpu_cfs_quota: config.cgroups.cpu_quota_period.is_some(),
            cpu_cfs_period: config.cgroups.cpu_quota_period.unwrap_or(defaults.cpu_cfs_period),
            seccomp_default: pods.seccomp_default,
            apparmor_enabled: machine.apparmor,
            selinux_enabled: machine.selinux,
            cgroup_v2: cgroups.is_v2(),
            single_process_oom_kill: config.cgroups.single_process_oom_kill,
            swap: match config.cgroups.limited_swap && cgroups.is_v2() {
                _ if !cgroups.accounts_for_swap() => Swap::Unaccounted,
                true => Swap::Limited { machine_bytes: machine.swap_bytes },
                false => Swap::Denied,
            },
            memory_qos: config.memory_qos,
            allocatable,
            machine_memory_bytes: machine.memory_bytes,
            hugepage_sizes: machine.hugepages.keys().copied().collect(),
            max_pods: pods.max,
            ids_per_pod: pods.ids_per_user_namespace,
            max_parallel_pulls: runtime.max_parallel_pulls,
            record_pulls: runtime.pull_verification.is_some(),
            registry_pull_qps: runtime.pull_rate.map_or(0, |rate| rate.per_second),
            registry_burst: runtime.pull_rate.map_or(0, |rate| rate.burst),
            observer: Some(Arc::new(move |operation, took, succeeded| match operation {
                keelet_runtime::FULL_LISTING => metrics.relisted(took),
                _ => metrics.runtime_operation(operation, took, !succeeded),
            })),
            ..defaults
        }
    }

    /// `None` without SELinux, or with a policy that has no labels for containers.
    fn context_mounts(&self) -> Option<ContextMounts> {
        Some(ContextMounts {
            file_label: self.machine.selinux.then(|| selinux::container_file_label(&self.host_root))??,
            for_read_write_once_pod: self.config.gates.is_on("SELinuxMountReadWriteOncePod"),
            for_every_access_mode: self.config.gates.is_on("SELinuxMount"),
        })
    }

    /// For the volume manager.
    pub fn volumes(&self) -> keelet_volumes::VolumeSettings {
        keelet_volumes::VolumeSettings {
            root: self.config.root_dir.clone(),
            tools: None,
            context_mounts: self.context_mounts(),
        }
    }

    /// For both sources of static pods.
    pub fn static_pods(&self) -> StaticPodSettings {
        StaticPodSettings {
            node_name: self.node_name.clone(),
            release: self.config.version.release,
            allow_api_references: self.config.features.static_pod_api_references,
            default_pod_limits: self.config.gates.is_on("PodLevelResourcesFixDefaulting"),
            root_dir: RootDir::new(&self.config.root_dir),
            pod_logs_dir: self.config.pod_logs_dir.clone(),
        }
    }

    /// `None` without `staticPodPath`.
    pub fn static_pod_directory(&self) -> Option<DirectorySource> {
        let pods = &self.config.static_pods;
        Some(DirectorySource { path: pods.path.clone()?, check_frequency: pods.file_check_frequency })
    }

    /// `None` without `staticPodURL`.
    pub fn static_pod_url(&self) -> Option<UrlSource> {
        let pods = &self.config.static_pods;
        let headers = pods.url_headers.0.clone();
        Some(UrlSource { url: pods.url.clone()?, headers, check_frequency: pods.http_check_frequency })
    }

    /// For the plugin managers.
    pub fn plugins(&self) -> keelet_plugins::PluginSettings {
        keelet_plugins::PluginSettings {
            node_name: self.node_name.clone(),
            root_dir: self.config.root_dir.clone(),
            device_plugin_dir: DEVICE_PLUGINS.into(),
            sync_frequency: self.config.pods.sync_frequency,
            device_health: self.config.gates.is_on("ResourceHealthStatus"),
            resource_slices: self.config.gates.is_on("DynamicResourceAllocation"),
            context_mounts: self.context_mounts(),
        }
    }

    /// For the statistics.
    pub fn stats(&self) -> keelet_stats::StatsSettings {
        let config = &self.config;
        let series = |GateState { name, stage, is_in_effect }| FeatureGate { name, stage, is_in_effect };
        keelet_stats::StatsSettings {
            node_name: self.node_name.clone(),
            version: config.version,
            host_root: self.host_root.clone(),
            root_dir: config.root_dir.clone(),
            pod_logs_dir: config.pod_logs_dir.clone(),
            volume_stats_period: config.server.volume_stats_period.unwrap_or_default(),
            runtime_cgroup: config.cgroups.runtime.clone(),
            pressure_stalls: config.features.pressure_stats,
            memory_stalls: self.extensions.memory_stalls.is_some(),
            feature_gates: config.gates.states().into_iter().map(series).collect(),
        }
    }

    /// `None` if container logs are never rotated.
    pub fn rotation(&self) -> Option<keelet_logs::RotationSettings> {
        self.config.log_rotation.map(|rotation| keelet_logs::RotationSettings {
            max_size: rotation.max_bytes,
            max_files: rotation.max_files,
            max_workers: 1,
            monitor_interval: rotation.check_interval,
        })
    }

    /// For the node's API.
    pub fn server(&self) -> keelet_server::ServerSettings {
        let Config { server, features, gates, .. } = &self.config;
        keelet_server::ServerSettings {
            node_name: self.node_name.clone(),
            version: self.config.version,
            tls_min_version: if server.tls.only_1_3 { "VersionTLS13".into() } else { String::new() },
            tls_cipher_suites: server.tls.cipher_suites.clone(),
            client_ca_file: server.client_ca_file.clone(),
            token_cache_ttl: server.token_cache,
            anonymous: server.anonymous,
            authorization: match server.authorization {
                Authorization::AlwaysAllow => keelet_server::Authorization::AlwaysAllow,
                Authorization::Webhook { allowed_ttl, denied_ttl } => {
                    keelet_server::Authorization::Webhook { authorized_ttl: allowed_ttl, unauthorized_ttl: denied_ttl }
                }
            },
            fine_grained_authorization: features.fine_grained_authorization,
            enable_debugging_handlers: server.debugging_handlers,
            enable_system_log_handler: server.system_log_handler,
            enable_system_log_query: server.system_log_query,
            enable_debug_flags_handler: server.debug_flags_handler,
            statusz: gates.is_on("ComponentStatusz"),
            flagz: gates.is_on("ComponentFlagz").then(|| self.config.flagz.clone()),
            translate_websockets: gates.is_on("ExtendWebSocketsToKubelet"),
            split_log_streams: features.split_log_streams,
            stream_idle_timeout: server.stream_idle_timeout.unwrap_or_default(),
            checkpoint_dir: features
                .container_checkpoints
                .then(|| RootDir::new(&self.config.root_dir).container_checkpoints()),
            ..keelet_server::ServerSettings::default()
        }
    }
}
