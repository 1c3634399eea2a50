//! Turns values that are each valid into a [`Config`], checking the rules that join them.

mod eviction;
mod node;
mod placement;
mod reserved;
mod server;
mod tracing;

use std::{net::IpAddr, path::PathBuf, time::Duration};

use keelet_model::{
    pull_access::{Verification, untagged},
    release::KubeletVersion,
};
use serde_json::Value;

use crate::{Error, Gates, bad_value::BadValue, config::*, gates, kind, values::Values};

const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const NAMESPACED_SYSCTLS: [&str; 5] = ["kernel.sem", "kernel.shm", "kernel.msg", "fs.mqueue.", "net."];

pub(crate) fn config(version: KubeletVersion, values: &Values) -> Result<Config, Error> {
    gates::check(values)?;
    let gates = Gates::new(values);
    let directory = |key| values.path(key).ok_or_else(|| values.error(key, "must not be empty"));
    let reserved = reserved::reserved(values)?;
    let eviction = eviction::eviction(values, reserved.enforce_on_pods)?;
    Ok(Config {
        version,
        root_dir: directory("root-dir")?,
        pod_logs_dir: directory("podLogsDir")?,
        cert_dir: directory("cert-dir")?,
        process: process(values)?,
        cluster: cluster(values),
        node: node::node(values)?,
        static_pods: static_pods(values),
        pods: pods(values)?,
        runtime: runtime(values)?,
        cgroups: cgroups(values)?,
        memory_qos: reserved::memory_qos(values)?,
        placement: placement::placement(values, &reserved, &eviction)?,
        reserved,
        eviction,
        collection: collection(values)?,
        log_rotation: log_rotation(values),
        shutdown: shutdown(values)?,
        server: server::server(values)?,
        tracing: tracing::tracing(values)?,
        features: Features {
            container_checkpoints: gates.is_on("ContainerCheckpoint"),
            exec_probe_timeout: gates.is_on("ExecProbeTimeout"),
            fine_grained_authorization: gates.is_on("KubeletFineGrainedAuthz"),
            pressure_stats: gates.is_on("KubeletPSI"),
            split_log_streams: gates.is_on("PodLogsQuerySplitStreams"),
            static_pod_api_references: !gates.is_on("PreventStaticPodAPIReferences"),
        },
        gates,
        configz: values.configz(),
        flagz: values.flagz(),
    })
}

fn process(values: &Values) -> Result<Process, Error> {
    let json_logs = values.text("logging.format") == "json";
    gates::allow(values, json_logs, "logging.format", "LoggingBetaOptions")?;
    let (lock_file, exit_on_lock_contention) = (values.path("lock-file"), values.is_on("exit-on-lock-contention"));
    values.require(lock_file.is_some() || !exit_on_lock_contention, "exit-on-lock-contention", "needs --lock-file")?;
    Ok(Process {
        json_logs,
        verbosity: values.count("logging.verbosity"),
        lock_file,
        exit_on_lock_contention,
        oom_score_adj: values.count("oomScoreAdj"),
        max_open_files: values.count("maxOpenFiles"),
        protect_kernel_defaults: values.is_on("protectKernelDefaults"),
        fail_swap_on: values.is_on("failSwapOn"),
        fail_cgroup_v1: values.is_on("failCgroupV1"),
        iptables_chains: values.is_on("makeIPTablesUtilChains"),
    })
}

fn cluster(values: &Values) -> Option<Cluster> {
    Some(Cluster {
        kubeconfig: values.path("kubeconfig")?,
        bootstrap_kubeconfig: values.path("bootstrap-kubeconfig"),
        rotate_certificates: values.is_on("rotateCertificates"),
        request_rate: rate(values, "kubeAPIQPS", "kubeAPIBurst").unwrap_or(Rate { per_second: 50, burst: 100 }),
        event_rate: rate(values, "eventRecordQPS", "eventBurst"),
    })
}

fn rate(values: &Values, per_second: &str, burst: &str) -> Option<Rate> {
    let rate = Rate { per_second: values.count(per_second), burst: values.count::<u32>(burst).max(1) };
    (rate.per_second > 0).then_some(rate)
}

fn static_pods(values: &Values) -> StaticPods {
    let mut headers = Vec::new();
    for (name, list) in values.entries("staticPodURLHeader") {
        let texts = list.as_array().into_iter().flatten().filter_map(Value::as_str);
        headers.extend(texts.map(|text| (name.to_owned(), text.to_owned())));
    }
    StaticPods {
        path: values.path("staticPodPath"),
        file_check_frequency: values.duration("fileCheckFrequency"),
        url: values.optional("staticPodURL"),
        url_headers: Headers(headers),
        http_check_frequency: values.duration("httpCheckFrequency"),
    }
}

fn pods(values: &Values) -> Result<Pods, Error> {
    const BACK_OFF: &str = "crashLoopBackOff.maxContainerRestartPeriod";
    gates::allow(values, values.is_given(BACK_OFF), BACK_OFF, "KubeletCrashLoopBackOffMax")?;
    let ids: u32 = values.count("userNamespaces.idsPerPod");
    values.require(ids.is_multiple_of(65536), "userNamespaces.idsPerPod", "must be a multiple of 65536")?;
    let sysctls = values.list("allowedUnsafeSysctls");
    for sysctl in &sysctls {
        let dotted = sysctl.replace('/', ".");
        let cause = format!("{sysctl:?} is not known to be namespaced, so a pod would set it for the whole node");
        values.require(
            NAMESPACED_SYSCTLS.iter().any(|prefix| dotted.starts_with(prefix)),
            "allowedUnsafeSysctls",
            &cause,
        )?;
    }
    Ok(Pods {
        max: values.count("maxPods"),
        max_per_core: values.number("podsPerCore").filter(|most| *most > 0),
        sync_frequency: values.duration("syncFrequency"),
        max_restart_back_off: nonzero(values.duration(BACK_OFF)).unwrap_or(Duration::from_secs(300)),
        cidr: values.optional("podCIDR"),
        cluster_dns: addresses(values, "clusterDNS", values.list("clusterDNS")),
        cluster_domain: values.optional("clusterDomain"),
        resolv_conf: values.path("resolvConf"),
        allowed_unsafe_sysctls: sysctls.into_iter().map(Into::into).collect(),
        seccomp_default: values.is_on("seccompDefault"),
        ids_per_user_namespace: ids,
    })
}

/// The kubelet starts in spite of a bad address, so a node that has one must survive the swap.
fn addresses(values: &Values, key: &str, texts: Vec<&str>) -> Vec<IpAddr> {
    let parse = |text: &str| {
        let address = kind::ip(text.trim());
        if address.is_none() {
            values.warn(key, format_args!("{text:?} is not an IP address, and is ignored."));
        }
        address
    };
    texts.into_iter().filter_map(parse).collect()
}

fn runtime(values: &Values) -> Result<Runtime, Error> {
    let socket_at = |key| {
        let text = values.text(key);
        let path = PathBuf::from(match text.split_once(':') {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => rest.strip_prefix("//").unwrap_or(rest),
            _ => text,
        });
        values.require(path.is_absolute(), key, "must be a socket such as unix:///run/containerd/containerd.sock")?;
        Ok::<_, Error>(path)
    };
    let socket = socket_at("containerRuntimeEndpoint")?;
    let separate = !values.text("imageServiceEndpoint").is_empty();
    let (serial, parallel) = (values.is_on("serializeImagePulls"), values.number("maxParallelImagePulls"));
    let cause = "cannot be above 1 unless serializeImagePulls is false";
    values.require(!serial || parallel <= Some(1), "maxParallelImagePulls", cause)?;
    let providers = both(values, "image-credential-provider-config", "image-credential-provider-bin-dir")?;
    Ok(Runtime {
        image_socket: if separate { socket_at("imageServiceEndpoint")? } else { socket.clone() },
        socket,
        request_timeout: values.duration("runtimeRequestTimeout"),
        max_parallel_pulls: if serial { Some(1) } else { parallel },
        pull_rate: rate(values, "registryPullQPS", "registryBurst"),
        pull_verification: pull_verification(values)?,
        credential_providers: providers.map(|(config, bin_dir)| CredentialProviders { config, bin_dir }),
    })
}

fn pull_verification(values: &Values) -> Result<Option<Verification>, Error> {
    const GATE: &str = "KubeletEnsureSecretPulledImages";
    const POLICY: &str = "imagePullCredentialsVerificationPolicy";
    const ALLOWLIST: &str = "preloadedImagesVerificationAllowlist";
    let is_chosen = values.is_given(POLICY) && !values.text(POLICY).is_empty();
    gates::allow(values, is_chosen, POLICY, GATE)?;
    let patterns = values.list(ALLOWLIST);
    for pattern in &patterns {
        let is_name = |name: &str| !name.is_empty() && !name.contains(|c: char| c == '*' || c.is_whitespace());
        let is_valid = match pattern.strip_suffix("/*") {
            Some(prefix) => is_name(prefix),
            None => is_name(pattern) && untagged(pattern) == *pattern,
        };
        let cause = format!("{pattern:?} is neither an image's name without tag or digest, nor a prefix with /*");
        values.require(is_valid, ALLOWLIST, cause)?;
    }
    let policy = match values.text(POLICY) {
        "NeverVerifyAllowlistedImages" => Verification::UnlessListed(patterns.into_iter().map(Into::into).collect()),
        _ if !patterns.is_empty() => {
            return Err(values.error(ALLOWLIST, format!("needs {POLICY}: NeverVerifyAllowlistedImages")));
        }
        "NeverVerify" => Verification::Never,
        "AlwaysVerify" => Verification::Always,
        _ => Verification::UnlessPreloaded,
    };
    Ok((is_chosen || Gates::new(values).is_on(GATE)).then_some(policy))
}

/// Two paths that are of use only together.
fn both(values: &Values, first: &str, second: &str) -> Result<Option<(PathBuf, PathBuf)>, Error> {
    match (values.path(first), values.path(second)) {
        (Some(_), None) => Err(values.error(first, format!("needs {second} too"))),
        (None, Some(_)) => Err(values.error(second, format!("needs {first} too"))),
        (first, second) => Ok(first.zip(second)),
    }
}

fn cgroups(values: &Values) -> Result<Cgroups, Error> {
    let (root, period) = (values.optional("cgroupRoot"), values.duration("cpuCFSQuotaPeriod"));
    gates::allow(values, period != Duration::from_millis(100), "cpuCFSQuotaPeriod", "CustomCPUCFSQuotaPeriod")?;
    values.require(root.is_some() || values.text("systemCgroups").is_empty(), "systemCgroups", "needs cgroupRoot")?;
    Ok(Cgroups {
        systemd: values.text("cgroupDriver") == "systemd",
        root: root.unwrap_or_else(|| "/".into()),
        per_qos: values.is_on("cgroupsPerQOS"),
        cpu_quota_period: values.is_on("cpuCFSQuota").then_some(period),
        pod_pids_limit: values.number("podPidsLimit").filter(|most| *most > 0),
        single_process_oom_kill: values.is_on("singleProcessOOMKill"),
        limited_swap: values.text("memorySwap.swapBehavior") == "LimitedSwap",
        runtime: values.optional("runtime-cgroups"),
    })
}

fn collection(values: &Values) -> Result<Collection, Error> {
    let (high, low) = (values.count("imageGCHighThresholdPercent"), values.count("imageGCLowThresholdPercent"));
    let cause = format!("imageGCLowThresholdPercent ({low}) must be below imageGCHighThresholdPercent ({high})");
    let blamed = ["imageGCHighThresholdPercent", "imageGCLowThresholdPercent"];
    values.require(low < high, if values.is_given(blamed[1]) { blamed[1] } else { blamed[0] }, &cause)?;
    let (min_age, max_age) = (values.duration("imageMinimumGCAge"), nonzero(values.duration("imageMaximumGCAge")));
    gates::allow(values, max_age.is_some(), "imageMaximumGCAge", "ImageMaximumGCAge")?;
    values.require(max_age.is_none_or(|age| age > min_age), "imageMaximumGCAge", "must be above imageMinimumGCAge")?;
    Ok(Collection {
        image_high_percent: high,
        image_low_percent: low,
        image_min_age: min_age,
        image_max_age: max_age,
        container_min_age: values.duration("minimum-container-ttl-duration"),
        max_dead_per_container: values.number("maximum-dead-containers-per-container"),
    })
}

fn log_rotation(values: &Values) -> Option<LogRotation> {
    Some(LogRotation {
        max_bytes: kind::quantity(values.text("containerLogMaxSize")).ok()?.units().try_into().ok()?,
        max_files: values.count("containerLogMaxFiles"),
        check_interval: values.duration("containerLogMonitorInterval"),
    })
}

fn shutdown(values: &Values) -> Result<Vec<ShutdownStage>, Error> {
    const BY_PRIORITY: &str = "shutdownGracePeriodByPodPriority";
    let period = |key| {
        let period = values.duration(key);
        gates::allow(values, !period.is_zero(), key, "GracefulNodeShutdown")?;
        values.require(period.is_zero() || period.as_secs() > 0, key, "must be 0s or at least 1s").map(|()| period)
    };
    let (total, critical) = (period("shutdownGracePeriod")?, period("shutdownGracePeriodCriticalPods")?);
    values.require(critical <= total, "shutdownGracePeriodCriticalPods", "must be at most shutdownGracePeriod")?;
    let listed = values.items(BY_PRIORITY);
    if !total.is_zero() {
        values.require(listed.is_empty(), BY_PRIORITY, "cannot be given with shutdownGracePeriod")?;
        let ordinary = ShutdownStage { priority: 0, grace: total - critical };
        return Ok(vec![ordinary, ShutdownStage { priority: CRITICAL_PRIORITY, grace: critical }]);
    }
    for gate in ["GracefulNodeShutdown", "GracefulNodeShutdownBasedOnPodPriority"] {
        gates::allow(values, !listed.is_empty(), BY_PRIORITY, gate)?;
    }
    let mut stages = Vec::new();
    for record in listed {
        let [priority, seconds] = fields(values, BY_PRIORITY, record, ["priority", "shutdownGracePeriodSeconds"]);
        let (priority, seconds) = whole::<i32>(priority).zip(whole::<u32>(seconds)).ok_or_else(|| {
            values.error(BY_PRIORITY, BadValue::mismatch("a priority and a number of seconds", record))
        })?;
        stages.push(ShutdownStage { priority, grace: Duration::from_secs(seconds.into()) });
    }
    stages.sort_unstable();
    Ok(stages)
}

/// The named fields of one item of the list `key`. Any others are warned about.
fn fields<'a, const N: usize>(values: &Values, key: &str, record: &'a Value, names: [&str; N]) -> [&'a Value; N] {
    for (name, _) in record.as_object().into_iter().flatten().filter(|(name, _)| !names.contains(&name.as_str())) {
        values.warn(key, format!("{name} is not one of its fields, and is ignored."));
    }
    names.map(|name| record.get(name).unwrap_or(&Value::Null))
}

/// An absent number is zero.
fn whole<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    value.as_i64().or(value.is_null().then_some(0))?.try_into().ok()
}

fn nonzero(duration: Duration) -> Option<Duration> {
    (!duration.is_zero()).then_some(duration)
}
