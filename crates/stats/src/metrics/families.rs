//! The families that the agent records, with the kubelet's names and buckets.

use crate::text::{Family, counter, gauge, histogram};

pub(super) const DEFAULT: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
const API: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const STATUS: &[f64] = &[0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 20.0, 30.0, 45.0, 60.0];

const STARTS: &[f64] = &[
    0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 180.0, 240.0, 300.0, 360.0, 480.0,
    600.0, 900.0, 1200.0, 1800.0, 2700.0, 3600.0,
];
const PULLS: &[f64] = &[
    1.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 180.0, 240.0, 300.0, 360.0, 480.0, 600.0, 900.0, 1200.0, 1800.0, 2700.0,
    3600.0,
];
const ADMISSIONS_MS: &[f64] = &[0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2, 102.4, 204.8, 409.6, 819.2];
const RUNTIME: &[f64] = &{
    let (mut bounds, mut index) = ([0.005; 14], 1);
    while index < bounds.len() {
        bounds[index] = bounds[index - 1] * 2.5;
        index += 1;
    }
    bounds
};

pub(super) const RUNTIME_OPERATIONS: Family = counter("kubelet_runtime_operations_total", "Calls to the runtime.");
pub(super) const RUNTIME_ERRORS: Family =
    counter("kubelet_runtime_operations_errors_total", "Calls to the runtime that failed.");
pub(super) const RUNTIME_DURATION: Family =
    histogram("kubelet_runtime_operations_duration_seconds", "Duration of calls to the runtime.", RUNTIME);
pub(super) const SANDBOX_DURATION: Family =
    histogram("kubelet_run_podsandbox_duration_seconds", "Time to start a sandbox.", DEFAULT);
pub(super) const SANDBOX_ERRORS: Family =
    counter("kubelet_run_podsandbox_errors_total", "Sandboxes that failed to start.");
pub(super) const STARTED_PODS: Family = counter("kubelet_started_pods_total", "Attempts to start a sandbox.");
pub(super) const STARTED_POD_ERRORS: Family =
    counter("kubelet_started_pods_errors_total", "Failed attempts to start a sandbox.");
pub(super) const STARTED_CONTAINERS: Family =
    counter("kubelet_started_containers_total", "Attempts to start a container.");
pub(super) const STARTED_CONTAINER_ERRORS: Family =
    counter("kubelet_started_containers_errors_total", "Failed attempts to start a container.");
pub(super) const POD_START: Family =
    histogram("kubelet_pod_start_duration_seconds", "Time from first seeing a pod until it runs.", STARTS);
pub(super) const POD_START_TOTAL: Family =
    histogram("kubelet_pod_start_total_duration_seconds", "Time from a pod's creation until it runs.", STARTS);
pub(super) const POD_START_SLI: Family = histogram(
    "kubelet_pod_start_sli_duration_seconds",
    "Time from a pod's creation until it runs, less pulls.",
    STARTS,
);
pub(super) const POD_WORK: Family =
    histogram("kubelet_pod_worker_duration_seconds", "Duration of a piece of work on a pod.", DEFAULT);
pub(super) const STATUS_SYNC: Family =
    histogram("kubelet_pod_status_sync_duration_seconds", "Time until a change of status is in the API.", STATUS);
pub(super) const CGROUP_DURATION: Family =
    histogram("kubelet_cgroup_manager_duration_seconds", "Duration of changes to cgroups.", DEFAULT);

pub(super) const PULL_DURATION: Family =
    histogram("kubelet_image_pull_duration_seconds", "Time to pull an image.", PULLS);
pub(super) const IMAGES_COLLECTED: Family =
    counter("kubelet_image_garbage_collected_total", "Images that were removed.");
pub(super) const LOG_BYTES_DROPPED: Family = counter(
    "keelet_container_log_dropped_bytes_total",
    "Bytes of rotated container logs that were deleted within containerLogMonitorInterval of being written.",
);
pub(super) const RELIST_DURATION: Family =
    histogram("kubelet_pleg_relist_duration_seconds", "Time to list what the runtime has.", DEFAULT);
pub(super) const RELIST_INTERVAL: Family =
    histogram("kubelet_pleg_relist_interval_seconds", "Time from one listing to the next.", DEFAULT);
pub(super) const LAST_RELIST: Family = gauge("kubelet_pleg_last_seen_seconds", "The last listing, in Unix time.");
pub(super) const EVICTIONS: Family = counter("kubelet_evictions", "Pods that were evicted.");
pub(super) const PREEMPTIONS: Family = counter("kubelet_preemptions", "Pods that made room for a critical pod.");
pub(super) const REJECTIONS: Family = counter("kubelet_admission_rejections_total", "Pods that were not admitted.");
pub(super) const API_REQUESTS: Family = counter("rest_client_requests_total", "Requests to the API server.");
pub(super) const API_DURATION: Family =
    histogram("rest_client_request_duration_seconds", "Duration of requests to the API server.", API);
pub(super) const HTTP_REQUESTS: Family = counter("kubelet_http_requests_total", "Requests to the node API.");
pub(super) const HTTP_IN_FLIGHT: Family =
    gauge("kubelet_http_inflight_requests", "Requests to the node API that are being served.");
pub(super) const HTTP_DURATION: Family =
    histogram("kubelet_http_requests_duration_seconds", "Duration of requests to the node API.", DEFAULT);
pub(super) const CLIENT_TTL: Family =
    gauge("kubelet_certificate_manager_client_ttl_seconds", "Time until the client certificate expires.");
pub(super) const SERVER_TTL: Family =
    gauge("kubelet_certificate_manager_server_ttl_seconds", "Time until the serving certificate expires.");
pub(super) const CLIENT_RENEWAL_ERRORS: Family =
    counter("kubelet_certificate_manager_client_expiration_renew_errors", "Failed client certificate renewals.");
pub(super) const SERVER_RENEWAL_ERRORS: Family =
    counter("kubelet_server_expiration_renew_errors", "Failed serving certificate renewals.");
pub(super) const PROBES: Family = counter("prober_probe_total", "Probes, by result.");
pub(super) const PROBE_DURATION: Family =
    histogram("prober_probe_duration_seconds", "Duration of the probes that did not fail.", DEFAULT);
pub(super) const CPU_PINNINGS: Family =
    counter("kubelet_cpu_manager_pinning_requests_total", "Containers that asked for CPUs of their own.");
pub(super) const CPU_PINNING_ERRORS: Family =
    counter("kubelet_cpu_manager_pinning_errors_total", "Requests for CPUs that were refused.");
pub(super) const MEMORY_PINNINGS: Family =
    counter("kubelet_memory_manager_pinning_requests_total", "Containers that asked for pinned memory.");
pub(super) const MEMORY_PINNING_ERRORS: Family =
    counter("kubelet_memory_manager_pinning_errors_total", "Requests for pinned memory that were refused.");
pub(super) const SHUTDOWN_START: Family =
    gauge("kubelet_graceful_shutdown_start_time_seconds", "When the last graceful shutdown began, in Unix time.");
pub(super) const SHUTDOWN_END: Family =
    gauge("kubelet_graceful_shutdown_end_time_seconds", "When the last graceful shutdown ended, in Unix time.");
pub(super) const TOPOLOGY_REQUESTS: Family =
    counter("kubelet_topology_manager_admission_requests_total", "Pods that the topology manager was asked about.");
pub(super) const TOPOLOGY_DURATION: Family =
    histogram("kubelet_topology_manager_admission_duration_ms", "Milliseconds to decide on a pod.", ADMISSIONS_MS);
pub(super) const TOPOLOGY_ERRORS: Family =
    counter("kubelet_topology_manager_admission_errors_total", "Pods whose resources could not be aligned.");
