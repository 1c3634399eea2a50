//! The node's part in growing a volume, once its controller has done the other.

use std::sync::Arc;

use keelet_model::{
    ApiQuantity, Failure, Pod, Quantity, Timestamp, api,
    event::{Event, Severity},
    meter::StorageOperation,
    objects::ObjectKey,
};
use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;

use super::{
    Reconciler,
    driver::{Capability, failed},
    layout::text,
    spec::Spec,
};
use crate::{cluster, proto::csi as wire, tasks::run_detached};

const PENDING: &str = "NodeResizePending";
const IN_PROGRESS: &str = "NodeResizeInProgress";
const INFEASIBLE: &str = "NodeResizeInfeasible";
const NODE_ERROR: &str = "NodeResizeError";
const RESIZE_CONDITIONS: [&str; 4] = ["Resizing", "FileSystemResizePending", "ControllerResizeError", NODE_ERROR];
const NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";

fn storage(sizes: Option<&std::collections::BTreeMap<String, ApiQuantity>>) -> Quantity {
    sizes.and_then(|sizes| sizes.get("storage")).map(Quantity::of).unwrap_or_default()
}

impl Reconciler {
    /// A failure here is an event and a later retry: the volume is usable at its old size.
    pub(super) async fn expand_if_due(
        self: &Arc<Self>,
        pod: &Pod,
        spec: &Spec,
        volume: &api::PersistentVolume,
        claim: &api::PersistentVolumeClaim,
        known_size: u64,
    ) {
        if spec.read_only {
            return;
        }
        let size = storage(volume.spec.as_ref().and_then(|spec| spec.capacity.as_ref()));
        let claimed = storage(claim.status.as_ref().and_then(|status| status.capacity.as_ref()));
        let requested = storage(claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()));
        let mut known_size = if known_size == 0 { claimed.bytes() } else { known_size };
        self.note_size(spec, known_size);
        if size.bytes() > known_size {
            let claim = claim.metadata.name.clone().unwrap_or_default();
            let guard = self.volume_locks.exclusive(&spec.volume).await;
            let (this, pod, spec) = (self.clone(), pod.clone(), spec.clone());
            let has_grown = run_detached(async move {
                let _guard = guard;
                Ok(this.expand_and_report(&pod, &spec, &claim, size).await)
            });
            if has_grown.await == Ok(true) {
                known_size = size.bytes();
            }
        }
        // Nothing watches the PersistentVolume, whose new size may come after the claim's last change.
        if size.bytes().max(requested.bytes()) > known_size {
            self.wakeups.after(pod.uid(), "expand", self.sync_frequency);
        }
    }

    /// Says whether the volume now has this size.
    async fn expand_and_report(&self, pod: &Pod, spec: &Spec, claim: &str, size: Quantity) -> bool {
        let (name, node) = (&spec.name, &self.node_name);
        let tell = |severity, reason, message: String| (self.events)(Event::about_pod(pod, severity, reason, message));
        match self.expand(spec, ObjectKey::VolumeClaimStatus { namespace: pod.namespace(), name: claim }, size).await {
            Ok(Progress::NotDue) => return false,
            Ok(Progress::Needless) => {}
            Ok(Progress::Expanded) => {
                let message = format!("MountVolume.NodeExpandVolume succeeded for volume {name:?} {node}");
                tell(Severity::Normal, "FileSystemResizeSuccessful", message);
            }
            Err(failure) => {
                let message = format!("NodeExpandVolume.NodeExpandVolume failed for volume {name:?} : {failure}");
                tell(Severity::Warning, "VolumeResizeFailed", message);
                return false;
            }
        }
        self.note_size(spec, size.bytes());
        true
    }

    fn note_size(&self, spec: &Spec, bytes: u64) {
        let mut state = self.state.lock();
        if let Some(in_place) = state.publications.get_mut(&spec.pod_volume).and_then(|each| each.done.as_mut()) {
            in_place.size = in_place.size.max(bytes);
        }
    }

    async fn expand(&self, spec: &Spec, key: ObjectKey<'_>, size: Quantity) -> Result<Progress, Failure> {
        let Some(mut claim) = cluster::read::<Value>(&*self.objects, key).await? else { return Ok(Progress::NotDue) };
        let status = &claim["status"];
        let claimed: Quantity =
            status["capacity"]["storage"].as_str().and_then(|text| text.parse().ok()).unwrap_or_default();
        let phase = status["allocatedResourceStatuses"]["storage"].as_str().unwrap_or_default().to_owned();
        let recorded = claimed.bytes() >= size.bytes() && phase.is_empty();
        if recorded {
            // Another node may have finished first, and each must grow its own view of a shared volume.
            let required = claim["metadata"]["annotations"][NOT_REQUIRED].is_null();
            if !(spec.allows("ReadWriteMany") && required) {
                return Ok(Progress::Needless);
            }
        } else if ![PENDING, IN_PROGRESS].contains(&phase.as_str()) {
            // A resizer that knows nothing of phases sets neither field.
            let by_an_old_resizer = phase.is_empty() && status["allocatedResources"].is_null();
            if !by_an_old_resizer {
                return Ok(Progress::NotDue);
            }
        }

        let driver = self.driver(&spec.volume)?;
        let capabilities = driver.capabilities().await?;
        if !capabilities.has(Capability::Expand) {
            let unable =
                || Failure::failed(format_args!("driver {} does not support node expansion", spec.volume.driver));
            return if phase.is_empty() { Ok(Progress::Needless) } else { Err(unable()) };
        }
        let staging = self.layout.staging(&spec.volume, &spec.pod_volume.name, spec.pod_volume.block);
        let request = wire::NodeExpandVolumeRequest {
            volume_id: spec.volume.handle.clone(),
            volume_path: text(&self.layout.target(&spec.pod_volume)),
            capacity_range: Some(wire::CapacityRange { required_bytes: size.units() }),
            staging_target_path: if capabilities.has(Capability::Stage) { text(&staging.path) } else { String::new() },
            volume_capability: Some(spec.capability(&capabilities)),
            secrets: self.secrets(spec.expand_secret.as_ref()).await?,
        };
        if phase == PENDING {
            claim =
                self.set_status(key, &claim, json!({"allocatedResourceStatuses": {"storage": IN_PROGRESS}})).await?;
        }
        let began = Instant::now();
        let outcome = driver.call("NodeExpandVolume", &request, spec.migrated).await;
        self.measure(&spec.volume, StorageOperation::Resize, spec.migrated, began, outcome.is_err());
        if !recorded && let Some(status) = status_after(&claim, size, &outcome) {
            self.set_status(key, &claim, status).await?;
        }
        outcome.map(|()| Progress::Expanded).map_err(failed("NodeExpandVolume"))
    }

    async fn set_status(&self, key: ObjectKey<'_>, claim: &Value, status: Value) -> Result<Value, Failure> {
        let patch = json!({"metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]}, "status": status});
        cluster::patch(&*self.objects, key, &patch).await
    }
}

enum Progress {
    NotDue,
    Needless,
    Expanded,
}

/// `None` if there is nothing new to say: each change to the claim brings another attempt.
fn status_after(claim: &Value, size: Quantity, outcome: &Result<(), tonic::Status>) -> Option<Value> {
    let conditions = claim["status"]["conditions"].as_array().into_iter().flatten();
    let Err(error) = outcome else {
        let kept: Vec<_> =
            conditions.filter(|each| RESIZE_CONDITIONS.iter().all(|kind| each["type"] != *kind)).collect();
        let capacity = json!({"storage": size.to_string()});
        return Some(json!({"capacity": capacity, "conditions": kept, "allocatedResourceStatuses": {"storage": null}}));
    };
    let infeasible = match error.code() {
        Code::InvalidArgument | Code::OutOfRange | Code::NotFound => true,
        // The call may still be running, or must wait until the volume is next mounted.
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Unavailable
        | Code::ResourceExhausted
        | Code::Aborted
        | Code::FailedPrecondition => return None,
        _ => false,
    };
    if !infeasible && conditions.clone().any(|each| each["type"] == NODE_ERROR) {
        return None;
    }
    let mut conditions: Vec<_> = conditions.filter(|each| each["type"] != NODE_ERROR).cloned().collect();
    let (now, message) = (format!("{:.0}", Timestamp::now()), format!("failed to expand pvc with {}", error.message()));
    conditions.push(json!({"type": NODE_ERROR, "status": "True", "lastTransitionTime": now, "message": message}));
    let mut status = json!({"conditions": conditions});
    if infeasible {
        status["allocatedResourceStatuses"] = json!({"storage": INFEASIBLE});
    }
    Some(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_final_error_reaches_the_claim_and_only_once() {
        let after = |claim: &Value, code| status_after(claim, Quantity::ZERO, &Err(tonic::Status::new(code, "no")));
        assert_eq!(after(&json!({}), Code::DeadlineExceeded), None);
        let status = after(&json!({}), Code::Internal).unwrap();
        assert!(status["conditions"][0]["type"] == NODE_ERROR && status["allocatedResourceStatuses"].is_null());
        let claim = json!({"status": status});
        assert_eq!(after(&claim, Code::Internal), None);
        assert_eq!(after(&claim, Code::OutOfRange).unwrap()["allocatedResourceStatuses"]["storage"], INFEASIBLE);
    }
}
