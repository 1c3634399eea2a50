//! The series of volumes, CSI drivers, device plugins, DRA drivers and the pod-resources API.

use keelet_model::meter::{Call, Measurement, Meter, PodResourcesMethod, StorageOperation};

use super::{Metrics, families::DEFAULT};
use crate::text::{Family, counter, gauge, histogram};

const STORAGE: &[f64] = &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0];
/// Fifteen even steps on a logarithmic scale from 0.1 to 40, rounded.
const DRA: &[f64] = &[0.1, 0.153, 0.235, 0.361, 0.554, 0.85, 1.304, 2.0, 3.068, 4.707, 7.221, 11.08, 17.0, 26.07, 40.0];

const STORAGE_DURATION: Family =
    histogram("storage_operation_duration_seconds", "Duration of operations on volumes.", STORAGE);
const CSI_CALLS: Family = histogram("csi_operations_seconds", "Duration of calls to CSI drivers.", STORAGE);
const DRA_CALLS: Family = histogram("dra_grpc_operations_duration_seconds", "Duration of calls to DRA drivers.", DRA);
const DRA_OPERATIONS: Family =
    histogram("dra_operations_duration_seconds", "Time to prepare or unprepare all claims of a pod.", DRA);
const CLAIMS_IN_USE: Family = gauge("dra_resource_claims_in_use", "ResourceClaims in use, by driver and for <any>.");
const REGISTRATIONS: Family = counter("kubelet_device_plugin_registration_total", "Registrations of device plugins.");
const ALLOCATIONS: Family =
    histogram("kubelet_device_plugin_alloc_duration_seconds", "Duration of a device plugin's Allocate.", DEFAULT);
const REQUESTS: Family = counter("kubelet_pod_resources_endpoint_requests_total", "Requests to the pod-resources API.");
const LISTS: Family = counter("kubelet_pod_resources_endpoint_requests_list", "Requests for List.");
const LIST_ERRORS: Family = counter("kubelet_pod_resources_endpoint_errors_list", "Failed requests for List.");
const GETS: Family = counter("kubelet_pod_resources_endpoint_requests_get", "Requests for Get.");
const GET_ERRORS: Family = counter("kubelet_pod_resources_endpoint_errors_get", "Failed requests for Get.");
const ALLOCATABLE: Family =
    counter("kubelet_pod_resources_endpoint_requests_get_allocatable", "Requests for GetAllocatableResources.");
const ALLOCATABLE_ERRORS: Family =
    counter("kubelet_pod_resources_endpoint_errors_get_allocatable", "Failed requests for GetAllocatableResources.");

impl Metrics {
    /// For the volumes and the plugins.
    pub fn meter(&self) -> Meter {
        let metrics = self.clone();
        Meter::new(move |measurement| metrics.take(measurement))
    }

    fn take(&self, measurement: Measurement<'_>) {
        match measurement {
            Measurement::Storage { plugin, operation, migrated, failed, took } => {
                let labels = [
                    ("migrated", boolean(migrated)),
                    ("operation_name", operation_name(operation)),
                    ("status", if failed { "fail-unknown" } else { "success" }),
                    ("volume_plugin", plugin),
                ];
                self.time(&STORAGE_DURATION, &labels, took);
            }
            Measurement::CsiCall { call, migrated } => {
                let [driver, code, method] = call_labels(call);
                self.time(&CSI_CALLS, &[driver, code, method, ("migrated", boolean(migrated))], call.took);
            }
            Measurement::DraCall(call) => self.time(&DRA_CALLS, &call_labels(call), call.took),
            Measurement::DraOperation { operation, failed, took } => {
                self.time(&DRA_OPERATIONS, &[("is_error", boolean(failed)), ("operation_name", operation)], took);
            }
            Measurement::ClaimsInUse { total, by_driver } => {
                let agent = &mut self.0.lock().agent;
                agent.clear(&CLAIMS_IN_USE);
                for (driver, count) in by_driver.iter().chain([&("<any>", total)]) {
                    agent.set(&CLAIMS_IN_USE, &[("driver_name", driver)], *count as f64);
                }
            }
            Measurement::DevicePluginRegistered { resource } => {
                self.count(&REGISTRATIONS, &[("resource_name", resource)]);
            }
            Measurement::DevicesAllocated { resource, took } => {
                self.time(&ALLOCATIONS, &[("resource_name", resource)], took);
            }
            Measurement::PodResourcesRequest { version, method, failed } => {
                let (requests, errors) = match method {
                    PodResourcesMethod::List => (&LISTS, &LIST_ERRORS),
                    PodResourcesMethod::Get => (&GETS, &GET_ERRORS),
                    PodResourcesMethod::GetAllocatable => (&ALLOCATABLE, &ALLOCATABLE_ERRORS),
                };
                let labels = [("server_api_version", version)];
                self.count(&REQUESTS, &labels);
                self.count(requests, &labels);
                if failed {
                    self.count(errors, &labels);
                }
            }
        }
    }
}

fn call_labels(call: Call<'_>) -> [(&'static str, &str); 3] {
    [("driver_name", call.driver), ("grpc_status_code", call.code), ("method_name", call.method)]
}

fn operation_name(operation: StorageOperation) -> &'static str {
    match operation {
        StorageOperation::Mount => "volume_mount",
        StorageOperation::Unmount => "volume_unmount",
        StorageOperation::UnmountDevice => "unmount_device",
        StorageOperation::Resize => "volume_fs_resize",
    }
}

fn boolean(value: bool) -> &'static str {
    if value { "true" } else { "false" }
}
