//! `/metrics` and `/metrics/probes`: what the agent has recorded, and the gauges that are worked out for each scrape.

use std::collections::{BTreeMap, BTreeSet};

use keelet_host::process;
use keelet_model::{Failure, Role, Timestamp, VERSION, control::PodSummary, items, observation::Stage, view::PodView};

use crate::{
    Node, Stats, VolumeUsage,
    logs::LogUsage,
    metrics::{NodeJoin, Registry},
    text::{Family, Labels, NO_LABELS, Text, counter, gauge, seconds},
    volumes::{mounted, plugin_of},
};

const RUNNING_PODS: Family = gauge("kubelet_running_pods", "Pods that have a running sandbox.");
const CONTAINERS: Family = gauge("kubelet_running_containers", "Containers in the runtime, by state.");
const DESIRED_PODS: Family = gauge("kubelet_desired_pods", "Pods that the node has been given.");
const ACTIVE_PODS: Family = gauge("kubelet_active_pods", "Pods that have not finished.");
const WORKING_PODS: Family =
    gauge("kubelet_working_pods", "Pods by how far they have stopped, and whether a source has them.");
/// Its labels `config` and `static`. keelet always knows where a pod came from, so `runtime_only` stays zero.
const WORKING_CONFIGS: [(&str, &str); 5] =
    [("desired", ""), ("desired", "true"), ("orphan", ""), ("orphan", "true"), ("runtime_only", "unknown")];
const MIRROR_PODS: Family = gauge("kubelet_mirror_pods", "Static pods that have a mirror in the API server.");
const VOLUMES: Family = gauge("volume_manager_total_volumes", "Volumes that are wanted, and that are set up.");
const LOG_BYTES: Family =
    gauge("kubelet_container_log_filesystem_used_bytes", "Bytes that a container's logs take up.");
const EPHEMERAL_CONTAINERS: Family =
    gauge("kubelet_managed_ephemeral_containers", "Ephemeral containers in the node's pods.");
const RESIZES_IN_PROGRESS: Family = gauge("kubelet_pod_in_progress_resizes", "Pods whose resize is being applied.");
const PENDING_RESIZES: Family = gauge("kubelet_pod_pending_resizes", "Pods whose resize is deferred or infeasible.");
const SHARED_POOL: Family =
    gauge("kubelet_cpu_manager_shared_pool_size_millicores", "CPUs that containers share, under the static policy.");
const EXCLUSIVE_CPUS: Family =
    gauge("kubelet_cpu_manager_exclusive_cpu_allocation_count", "CPUs that containers have to themselves.");
const FEATURE_GATES: Family = gauge("kubernetes_feature_enabled", "Whether keelet behaves as with the gate on.");
const WAITING_PODS: Family = gauge("keelet_waiting_pods", "Pods that wait for something, by the kind of wait.");
const LONGEST_WAIT: Family = gauge("keelet_longest_wait_seconds", "Age of the oldest wait of each kind.");
const START_TIME: Family = gauge("process_start_time_seconds", "When the process started, in Unix time.");

mod startup {
    use crate::text::{Family, gauge};

    pub(super) const BEFORE_AGENT: Family =
        gauge("kubelet_node_startup_pre_kubelet_duration_seconds", "Time from the boot until the agent started.");
    pub(super) const BEFORE_REGISTRATION: Family = gauge(
        "kubelet_node_startup_pre_registration_duration_seconds",
        "Time until the agent first tried to register.",
    );
    pub(super) const REGISTRATION: Family =
        gauge("kubelet_node_startup_registration_duration_seconds", "Time that it took to register the node.");
    pub(super) const AFTER_REGISTRATION: Family =
        gauge("kubelet_node_startup_post_registration_duration_seconds", "Time from registration until Ready.");
    pub(super) const WHOLE: Family = gauge("kubelet_node_startup_duration_seconds", "Time from the boot until Ready.");
}

type ClaimSeries = (Family, fn(&VolumeUsage) -> Option<u64>);

const CLAIMS: [ClaimSeries; 6] = [
    (gauge("kubelet_volume_stats_capacity_bytes", "Size of the volume."), |usage| usage.capacity_bytes),
    (gauge("kubelet_volume_stats_available_bytes", "Bytes free in the volume."), |usage| usage.available_bytes),
    (gauge("kubelet_volume_stats_used_bytes", "Bytes in use in the volume."), |usage| usage.used_bytes),
    (gauge("kubelet_volume_stats_inodes", "Inodes in the volume."), |usage| usage.inodes),
    (gauge("kubelet_volume_stats_inodes_free", "Inodes free in the volume."), |usage| usage.inodes_free),
    (gauge("kubelet_volume_stats_inodes_used", "Inodes in use in the volume."), |usage| usage.inodes_used),
];

/// What `/metrics` needs from the core, beyond the pods' views.
#[derive(Clone, Debug, Default)]
pub struct CoreState {
    /// They say what each pod is waiting for.
    pub pods: Vec<PodSummary>,
    /// Both are zero without the static CPU policy.
    pub shared_cpus: usize,
    pub exclusive_cpus: usize,
}

/// One series of `kubernetes_feature_enabled`.
#[derive(Clone, Copy, Debug)]
pub struct FeatureGate {
    pub name: &'static str,
    /// `ALPHA`, `BETA`, or empty.
    pub stage: &'static str,
    pub is_in_effect: bool,
}

impl Stats {
    /// `/metrics`
    pub async fn agent_metrics(&self, core: CoreState) -> Result<String, Failure> {
        let pods = self.pods().await;
        let (logs, ()) = tokio::join!(self.measure_logs(&pods), self.measure_volumes(&pods, true));
        self.read("/metrics", move |node| {
            let mut text = Text::default();
            node.sources.metrics.write_agent(&mut text);
            node.write_identity(&mut text);
            node.write_process(&mut text);
            node.write_claims(&mut text, &pods);
            node.write_startup(&mut text);
            count(&pods, &logs).write(&mut text);
            write_waits(&mut text, &core.pods, Timestamp::now());
            text.sample(&SHARED_POOL, NO_LABELS, core.shared_cpus * 1000);
            text.sample(&EXCLUSIVE_CPUS, NO_LABELS, core.exclusive_cpus);
            text.finish()
        })
        .await
    }

    /// `/metrics/probes`
    pub async fn probe_metrics(&self) -> Result<String, Failure> {
        self.read("/metrics/probes", |node| node.with_start_time(node.sources.metrics.probes())).await
    }
}

impl Node {
    fn with_start_time(&self, registry: Registry) -> String {
        let mut text = Text::default();
        registry.write(&mut text);
        if let Some(usage) = process::usage(&self.settings.host_root) {
            self.write_start_time(&mut text, &usage);
        }
        text.finish()
    }

    fn write_start_time(&self, text: &mut Text, usage: &process::Usage) {
        if let Some(boot) = self.sources.machine.booted_at {
            text.sample(&START_TIME, NO_LABELS, boot.as_second() as f64 + usage.started_after_boot.as_secs_f64());
        }
    }

    fn write_identity(&self, text: &mut Text) {
        let kubelet = self.settings.version;
        let build = Labels::new(&[
            ("compiler", "rustc"),
            ("git_version", &kubelet.to_string()),
            ("major", "1"),
            ("minor", &kubelet.release.minor().to_string()),
            ("platform", &format!("linux/{}", self.sources.machine.architecture)),
        ]);
        let name = Labels::new(&[("node", &self.settings.node_name)]);
        let version = Labels::new(&[("version", VERSION)]);
        text.sample(&gauge("kubernetes_build_info", "Always 1. The labels give the Kubernetes version."), &build, 1);
        text.sample(&gauge("keelet_build_info", "Always 1. The label gives keelet's own version."), &version, 1);
        text.sample(&gauge("kubelet_node_name", "Always 1. The label gives the node's name."), &name, 1);
        let cgroups = if self.cgroups().is_v2() { 2 } else { 1 };
        text.sample(&gauge("kubelet_cgroup_version", "The host's cgroup version."), NO_LABELS, cgroups);
        for gate in &self.settings.feature_gates {
            let labels = Labels::new(&[("name", gate.name), ("stage", gate.stage)]);
            text.sample(&FEATURE_GATES, &labels, u8::from(gate.is_in_effect));
        }
    }

    fn write_process(&self, text: &mut Text) {
        let Some(usage) = process::usage(&self.settings.host_root) else { return };
        text.sample(&counter("process_cpu_seconds_total", "CPU time used."), NO_LABELS, seconds(usage.cpu_nanos));
        self.write_start_time(text, &usage);
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory.", Some(usage.resident_bytes)),
            ("process_virtual_memory_bytes", "Virtual memory.", Some(usage.virtual_bytes)),
            ("process_open_fds", "Open file descriptors.", Some(usage.open_files)),
            ("process_max_fds", "The limit on open file descriptors.", usage.max_open_files),
        ] {
            if let Some(value) = value {
                text.sample(&gauge(name, help), NO_LABELS, value);
            }
        }
    }

    /// Only an agent that has created its Node has these, since a restart is no start-up of the node.
    fn write_startup(&self, text: &mut Text) {
        let Some(NodeJoin { first_attempt, registered, ready }) = self.sources.metrics.node_join() else { return };
        let booted = self.sources.machine.booted_at;
        let started = process::usage(&self.settings.host_root)
            .and_then(|usage| booted?.checked_add(usage.started_after_boot).ok());
        let (attempted, registered) = (Some(first_attempt), Some(registered));
        for (family, from, to) in [
            (&startup::BEFORE_AGENT, booted, started),
            (&startup::BEFORE_REGISTRATION, started, attempted),
            (&startup::REGISTRATION, attempted, registered),
            (&startup::AFTER_REGISTRATION, registered, ready),
            (&startup::WHOLE, booted, ready),
        ] {
            if let Some((from, to)) = from.zip(to) {
                text.sample(family, NO_LABELS, to.duration_since(from).as_secs_f64().max(0.0));
            }
        }
    }

    /// A claim that several pods share appears once.
    fn write_claims(&self, text: &mut Text, pods: &[PodView]) {
        let mut claims = BTreeMap::new();
        for (view, volume) in pods.iter().flat_map(|view| mounted(view).map(move |volume| (view, volume))) {
            if let Some(claim) = volume.claim(view)
                && let Some((_, usage)) = self.volumes.get(view, &volume)
            {
                let labels = Labels::new(&[("namespace", view.pod.namespace()), ("persistentvolumeclaim", &claim)]);
                claims.insert(labels, usage);
            }
        }
        for (family, get) in &CLAIMS {
            for (labels, value) in claims.iter().filter_map(|(labels, usage)| Some((labels, get(usage)?))) {
                text.sample(family, labels, value);
            }
        }
    }
}

fn count(pods: &[PodView], logs: &LogUsage) -> Registry {
    let mut counts = Registry::default();
    let mut add = |family: &'static Family, labels: &[(&'static str, &str)], amount: u64| {
        counts.record(family, labels, amount as f64);
    };
    // These are there even when they are zero.
    add(&RUNNING_PODS, &[], 0);
    add(&MIRROR_PODS, &[], 0);
    add(&EPHEMERAL_CONTAINERS, &[], 0);
    add(&RESIZES_IN_PROGRESS, &[], 0);
    add(&CONTAINERS, &[("container_state", "running")], 0);
    for is_static in ["", "true"] {
        add(&DESIRED_PODS, &[("static", is_static)], 0);
        add(&ACTIVE_PODS, &[("static", is_static)], 0);
    }
    for lifecycle in ["sync", "terminating", "terminated"] {
        for (config, is_static) in WORKING_CONFIGS {
            add(&WORKING_PODS, &[("config", config), ("lifecycle", lifecycle), ("static", is_static)], 0);
        }
    }
    for view in pods {
        let (pod, observation) = (&view.pod, &view.observation);
        let active = !matches!(view.status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let is_static = [("static", if pod.is_static() { "true" } else { "" })];
        add(&RUNNING_PODS, &[], observation.sandboxes.iter().any(|sandbox| sandbox.ready).into());
        add(&MIRROR_PODS, &[], view.mirror_uid.is_some().into());
        let ephemeral = pod.containers().filter(|(role, _)| *role == Role::Ephemeral);
        add(&EPHEMERAL_CONTAINERS, &[], ephemeral.count() as u64);
        add(&DESIRED_PODS, &is_static, view.is_wanted.into());
        add(&ACTIVE_PODS, &is_static, (view.is_wanted && active).into());
        let lifecycle = match (view.is_ending, active) {
            (false, _) => "sync",
            (true, true) => "terminating",
            (true, false) => "terminated",
        };
        let config = if view.is_wanted { "desired" } else { "orphan" };
        add(&WORKING_PODS, &[("config", config), ("lifecycle", lifecycle), is_static[0]], 1);
        for instance in &observation.instances {
            add(&CONTAINERS, &[("container_state", state_label(instance.state.stage()))], 1);
        }
        if active {
            for condition in items(&view.status.conditions).iter().filter(|condition| condition.status == "True") {
                let reason = condition.reason.as_deref().unwrap_or_default();
                match condition.type_.as_str() {
                    "PodResizeInProgress" => add(&RESIZES_IN_PROGRESS, &[], 1),
                    "PodResizePending" => add(&PENDING_RESIZES, &[("reason", &reason.to_lowercase())], 1),
                    _ => {}
                }
            }
            for (_, container) in pod.containers() {
                let uid = ("uid", pod.uid().as_str());
                let labels =
                    [("container", &*container.name), ("namespace", pod.namespace()), ("pod", pod.name()), uid];
                if let Some(logs) = logs.of(pod, &container.name) {
                    add(&LOG_BYTES, &labels, logs.bytes);
                }
            }
        }
        let set_up = mounted(view).map(|volume| (volume.plugin, true));
        let pending = pod.volumes().iter().filter(|spec| active && !view.volumes.contains_key(&spec.name));
        for (plugin, actual) in set_up.chain(pending.filter_map(|spec| Some((plugin_of(spec)?, false)))) {
            let plugin = format!("kubernetes.io/{plugin}");
            add(&VOLUMES, &[("plugin_name", &plugin), ("state", "actual_state_of_world")], actual.into());
            add(&VOLUMES, &[("plugin_name", &plugin), ("state", "desired_state_of_world")], active.into());
        }
    }
    counts
}

/// A pod counts once for each kind, however many volumes or containers it waits for.
fn write_waits(text: &mut Text, summaries: &[PodSummary], now: Timestamp) {
    let mut kinds = BTreeMap::new();
    for summary in summaries {
        for wait in &summary.waiting_for {
            let labels = Labels::new(&[("kind", &wait.kind)]);
            let (pods, oldest) = kinds.entry(labels).or_insert_with(|| (BTreeSet::new(), now));
            pods.insert(&summary.uid);
            *oldest = wait.since.min(*oldest);
        }
    }
    for (labels, (pods, _)) in &kinds {
        text.sample(&WAITING_PODS, labels, pods.len());
    }
    for (labels, (_, oldest)) in &kinds {
        text.sample(&LONGEST_WAIT, labels, now.duration_since(*oldest).as_secs());
    }
}

fn state_label(stage: Stage) -> &'static str {
    match stage {
        Stage::Created => "created",
        Stage::Running => "running",
        Stage::Exited => "exited",
        Stage::Unknown => "unknown",
    }
}
