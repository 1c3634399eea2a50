//! The counters and histograms that the agent records as it works.

mod families;
mod plugins;
mod registry;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use keelet_model::{
    Pod, PodUid, Role, Timestamp,
    access::Certificate,
    probe::{ProbeKind, ProbeResult},
    request::RequestLabels,
    share::{Manager, Pinning},
};
use parking_lot::Mutex;

use self::families::*;
pub(crate) use self::registry::Registry;
use crate::text::{Family, NO_LABELS, Text};

const MI: u64 = 1 << 20;
const GI: u64 = 1 << 30;
/// The classes of image size, each with its upper bound.
const IMAGE_SIZES: [(u64, &str); 11] = [
    (10 * MI, "0-10MB"),
    (100 * MI, "10MB-100MB"),
    (500 * MI, "100MB-500MB"),
    (GI, "500MB-1GB"),
    (5 * GI, "1GB-5GB"),
    (10 * GI, "5GB-10GB"),
    (20 * GI, "10GB-20GB"),
    (30 * GI, "20GB-30GB"),
    (40 * GI, "30GB-40GB"),
    (60 * GI, "40GB-60GB"),
    (100 * GI, "60GB-100GB"),
];

/// A handle that is cheap to clone. A series stays for good once recorded, so a label takes a value from a small set,
/// never a pod's name or an error's text. Only probes are by pod, until [`Self::forget_pod`].
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Recorded>>);

#[derive(Default)]
struct Recorded {
    agent: Registry,
    probes: BTreeMap<PodUid, Registry>,
    expiries: BTreeMap<Certificate, Timestamp>,
    last_relist: Option<Instant>,
    node_join: Option<NodeJoin>,
}

/// When a new Node took each step of joining the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeJoin {
    pub first_attempt: Timestamp,
    pub registered: Timestamp,
    pub ready: Option<Timestamp>,
}

/// How long a pod took until all of its containers had started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PodStart {
    /// From when the node first saw it.
    pub since_seen: Duration,
    /// From its creation in the API server.
    pub since_created: Option<Duration>,
    /// The part of that which went on pulling images, if it is known.
    pub pulling: Option<Duration>,
}

impl Metrics {
    /// `operation` is the kubelet's name, such as `start_container`, `pull_image` or `list_podsandbox`.
    pub fn runtime_operation(&self, operation: &str, took: Duration, failed: bool) {
        let labels = [("operation_type", operation)];
        self.count(&RUNTIME_OPERATIONS, &labels);
        self.time(&RUNTIME_DURATION, &labels, took);
        if failed {
            self.count(&RUNTIME_ERRORS, &labels);
        }
    }

    /// An attempt to start a sandbox. The default runtime handler's name is empty.
    pub fn sandbox_started(&self, handler: &str, took: Duration, failed: bool) {
        let labels = [("runtime_handler", handler)];
        self.count(&STARTED_PODS, &[]);
        self.time(&SANDBOX_DURATION, &labels, took);
        self.record(&STARTED_POD_ERRORS, &[], u8::from(failed).into());
        if failed {
            self.count(&SANDBOX_ERRORS, &labels);
        }
    }

    /// An attempt to start a container. `failure` is a reason such as `ErrImagePull`.
    pub fn container_started(&self, role: Role, failure: Option<&str>) {
        let kind = match role {
            Role::Init | Role::Sidecar => "init_container",
            Role::Ephemeral => "ephemeral_container",
            Role::App => "container",
        };
        self.count(&STARTED_CONTAINERS, &[("container_type", kind)]);
        if let Some(code) = failure {
            self.count(&STARTED_CONTAINER_ERRORS, &[("code", code), ("container_type", kind)]);
        }
    }

    /// All of a pod's containers have started for the first time.
    pub fn pod_started(&self, start: PodStart) {
        self.time(&POD_START, &[], start.since_seen);
        if let Some(total) = start.since_created {
            self.time(&POD_START_TOTAL, &[], total);
            if let Some(pulling) = start.pulling {
                self.time(&POD_START_SLI, &[], total.saturating_sub(pulling));
            }
        }
    }

    /// `operation` is `create`, `update`, `sync` or `kill`.
    pub fn pod_work(&self, operation: &str, took: Duration) {
        self.time(&POD_WORK, &[("operation_type", operation)], took);
    }

    /// From a change of a pod's status until the API server has it.
    pub fn status_synced(&self, took: Duration) {
        self.time(&STATUS_SYNC, &[], took);
    }

    /// `operation` is `create`, `update` or `destroy`.
    pub fn cgroup_operation(&self, operation: &str, took: Duration) {
        self.time(&CGROUP_DURATION, &[("operation_type", operation)], took);
    }

    /// A pull that succeeded.
    pub fn image_pulled(&self, size_bytes: u64, took: Duration) {
        let size = IMAGE_SIZES.iter().find(|(most, _)| size_bytes <= *most).map_or("GT100GB", |(_, label)| label);
        self.time(&PULL_DURATION, &[("image_size_in_bytes", size)], took);
    }

    /// `reason` is `age` or `space`.
    pub fn image_collected(&self, reason: &str) {
        self.count(&IMAGES_COLLECTED, &[("reason", reason)]);
    }

    /// Rotated logs were deleted before collectors had had their time.
    pub fn log_bytes_dropped(&self, bytes: u64) {
        self.record(&LOG_BYTES_DROPPED, &[], bytes as f64);
    }

    /// A listing of all that the runtime has. The interval is the time since the previous call.
    pub fn relisted(&self, took: Duration) {
        self.time(&RELIST_DURATION, &[], took);
        let mut recorded = self.0.lock();
        recorded.agent.set(&LAST_RELIST, &[], Timestamp::now().as_second() as f64);
        if let Some(previous) = recorded.last_relist.replace(Instant::now()) {
            recorded.agent.record(&RELIST_INTERVAL, &[], previous.elapsed().as_secs_f64());
        }
    }

    /// `signal` is like `memory.available`.
    pub fn evicted(&self, signal: &str) {
        self.count(&EVICTIONS, &[("eviction_signal", signal)]);
    }

    /// `resource` is the one that the critical pod lacked.
    pub fn preempted(&self, resource: &str) {
        self.count(&PREEMPTIONS, &[("preemption_signal", resource)]);
    }

    /// `reason` is the one in the pod's status. All extended resources count as one, since users name them.
    pub fn rejected(&self, reason: &str) {
        let extended = reason.starts_with("OutOf") && reason.contains('/');
        self.count(&REJECTIONS, &[("reason", if extended { "OutOfExtendedResources" } else { reason })]);
    }

    /// The topology manager has been asked about a pod. `took` is the whole decision of which that was a part.
    pub fn alignment_requested(&self, took: Duration) {
        self.count(&TOPOLOGY_REQUESTS, &[]);
        self.record(&TOPOLOGY_DURATION, &[], took.as_secs_f64() * 1000.0);
    }

    /// When the graceful shutdown before this boot began and ended. Zero stands for unknown.
    pub fn last_shutdown(&self, start: Timestamp, end: Timestamp) {
        for (family, time) in [(&SHUTDOWN_START, start), (&SHUTDOWN_END, end)] {
            self.0.lock().agent.set(family, &[], time.as_second().max(0) as f64);
        }
    }

    /// The resource managers have answered a pod.
    pub fn pinned(&self, pinning: Pinning) {
        let refusals = |manager| u32::from(pinning.refused_by == Some(manager));
        for (family, count) in [
            (&CPU_PINNINGS, pinning.cpus),
            (&CPU_PINNING_ERRORS, refusals(Manager::Cpu)),
            (&MEMORY_PINNINGS, pinning.memory),
            (&MEMORY_PINNING_ERRORS, refusals(Manager::Memory)),
            (&TOPOLOGY_ERRORS, refusals(Manager::Topology)),
        ] {
            self.record(family, &[], count.into());
        }
    }

    /// `status` is `None` if no reply came.
    pub fn api_request(&self, host: &str, method: &str, status: Option<u16>, took: Duration) {
        let code = status.map_or_else(|| "<error>".to_owned(), |status| status.to_string());
        self.count(&API_REQUESTS, &[("code", &code), ("host", host), ("method", method)]);
        self.time(&API_DURATION, &[("host", host), ("verb", method)], took);
    }

    /// Call it with `None` when a request arrives, and with its duration when it is over.
    pub fn http_request(&self, request: RequestLabels, took: Option<Duration>) {
        let labels = [
            ("long_running", if request.long_running { "true" } else { "false" }),
            ("method", request.method),
            ("path", request.path),
            ("server_type", request.server_type),
        ];
        self.record(&HTTP_IN_FLIGHT, &labels, if took.is_some() { -1.0 } else { 1.0 });
        match took {
            Some(took) => self.time(&HTTP_DURATION, &labels, took),
            None => self.count(&HTTP_REQUESTS, &labels),
        }
    }

    /// How far a Node that this agent has created has come.
    pub fn node_joining(&self, join: NodeJoin) {
        self.0.lock().node_join = Some(join);
    }

    /// For a certificate that the agent rotates.
    pub fn certificate_expires(&self, certificate: Certificate, at: Timestamp) {
        self.0.lock().expiries.insert(certificate, at);
        self.record(renewal_errors(certificate), &[], 0.0);
    }

    /// An attempt to rotate a certificate failed.
    pub fn certificate_renewal_failed(&self, certificate: Certificate) {
        self.count(renewal_errors(certificate), &[]);
    }

    /// `result` is `None` if the probe could not be run.
    pub fn probed(&self, pod: &Pod, container: &str, kind: ProbeKind, result: Option<&ProbeResult>, took: Duration) {
        let result = match result {
            Some(ProbeResult::Passed | ProbeResult::Warning(_)) => "successful",
            Some(ProbeResult::Failed(_)) => "failed",
            None => "unknown",
        };
        let [container, namespace, name, kind] = [
            ("container", container),
            ("namespace", pod.namespace()),
            ("pod", pod.name()),
            ("probe_type", kind.as_str()),
        ];
        let mut recorded = self.0.lock();
        let series = recorded.probes.entry(pod.uid().clone()).or_default();
        let labels = [container, namespace, name, ("pod_uid", pod.uid().as_str()), kind, ("result", result)];
        series.record(&PROBES, &labels, 1.0);
        if result != "failed" {
            series.record(&PROBE_DURATION, &[container, namespace, name, kind], took.as_secs_f64());
        }
    }

    /// Drops the pod's series. Call it after the pod's last probe has ended.
    pub fn forget_pod(&self, uid: &PodUid) {
        self.0.lock().probes.remove(uid);
    }

    /// The lock is not held while text is written, since the async thread needs it.
    pub(crate) fn write_agent(&self, text: &mut Text) {
        let (mut agent, expiries) = {
            let recorded = self.0.lock();
            (recorded.agent.clone(), recorded.expiries.clone())
        };
        // An alert on its increase would miss the first drop if the series began with it.
        agent.record(&LOG_BYTES_DROPPED, &[], 0.0);
        agent.write(text);
        for (certificate, expiry) in expiries {
            let family = if certificate == Certificate::Client { &CLIENT_TTL } else { &SERVER_TTL };
            text.sample(family, NO_LABELS, expiry.as_second() - Timestamp::now().as_second());
        }
    }

    pub(crate) fn node_join(&self) -> Option<NodeJoin> {
        self.0.lock().node_join
    }

    /// Durations carry no UID, so those of two pods with one name are added up.
    pub(crate) fn probes(&self) -> Registry {
        let mut all = Registry::default();
        for series in self.0.lock().probes.values() {
            all.merge(series);
        }
        all
    }

    fn count(&self, family: &'static Family, labels: &[(&'static str, &str)]) {
        self.record(family, labels, 1.0);
    }

    fn time(&self, family: &'static Family, labels: &[(&'static str, &str)], took: Duration) {
        self.record(family, labels, took.as_secs_f64());
    }

    fn record(&self, family: &'static Family, labels: &[(&'static str, &str)], value: f64) {
        self.0.lock().agent.record(family, labels, value);
    }
}

fn renewal_errors(certificate: Certificate) -> &'static Family {
    match certificate {
        Certificate::Client => &CLIENT_RENEWAL_ERRORS,
        Certificate::Server => &SERVER_RENEWAL_ERRORS,
    }
}
