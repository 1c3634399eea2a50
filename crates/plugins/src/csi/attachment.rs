//! Waiting for the attach-detach controller and the driver's attacher to bring a volume to this node.

use std::time::Duration;

use keelet_model::{Failure, Peer, PodUid, WaitingReason, node::NodeObject, objects::ObjectKey};
use serde::Deserialize;
use tokio::time::{Instant, timeout};
use tonic::Code;

use super::{
    Reconciler,
    layout::VolumeId,
    spec::{DriverSpec, Strings},
};
use crate::cluster;

/// Reporting a volume in use takes a moment, which is not worth a failure and its event.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a pod waits on a node that has no room for its volume. Another pod's may be about to be detached.
pub(super) const ATTACH_LIMIT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
struct Attachment {
    metadata: serde_json::Value,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    attached: bool,
    attachment_metadata: Strings,
    attach_error: AttachError,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachError {
    /// gRPC's.
    error_code: i32,
    message: String,
}

impl Reconciler {
    /// Reports the volume in use, so that it is not detached, and returns what its attacher has to tell the driver.
    pub(super) async fn attachment(
        &self,
        pod: &PodUid,
        volume: &VolumeId,
        driver_spec: &DriverSpec,
    ) -> Result<Strings, Failure> {
        let since = self.update(|state| state.want_attached(pod, volume));
        let name = volume.unique_name();
        let ready = || {
            let (mut node, name) = (self.node.clone(), name.clone());
            Box::pin(async move {
                if node.wait_for(|node| awaited(node.as_ref(), &name).is_none()).await.is_err() {
                    std::future::pending().await
                }
            })
        };
        drop(timeout(IN_USE_TIMEOUT, ready()).await);
        let id = volume.attachment(&self.node_name);
        let awaited = awaited(self.node.borrow().as_ref(), &name);
        if let Some(cause) = awaited {
            self.wakeups.set(pod, &name, ready());
            if driver_spec.node_allocatable_update_period_seconds.is_some() {
                self.check_attach_limit(volume, &id, since).await?;
            }
            return Err(Failure::away(
                Peer::CsiDriver,
                format_args!("{cause} for volume {name:?} (VolumeAttachment {id})"),
            ));
        }
        let state = match self.read_attachment(&id).await? {
            None => "does not exist",
            Some(found) if found.metadata.get("deletionTimestamp").is_some() => "is being deleted",
            Some(found) if !found.status.attached => "is not attached",
            Some(found) => return Ok(found.status.attachment_metadata),
        };
        Err(Failure::away(
            Peer::CsiDriver,
            format_args!("waiting for VolumeAttachment {id} of volume {name:?}, which {state}"),
        ))
    }

    async fn read_attachment(&self, id: &str) -> Result<Option<Attachment>, Failure> {
        cluster::read(&*self.objects, ObjectKey::VolumeAttachment(id)).await
    }

    /// Fails if the attacher has found the node full. The CSINode then promises too much, so the driver is asked anew.
    async fn check_attach_limit(&self, volume: &VolumeId, id: &str, waiting_since: Instant) -> Result<(), Failure> {
        let Some(attachment) = self.read_attachment(id).await? else { return Ok(()) };
        let AttachError { error_code, message } = attachment.status.attach_error;
        if Code::from_i32(error_code) != Code::ResourceExhausted {
            return Ok(());
        }
        self.refresh_max_volumes(&*self.driver(volume)?).await;
        let name = volume.unique_name();
        let message = format!("Node has reached its volume attachment limit, and cannot attach {name:?}: {message}");
        if waiting_since.elapsed() < ATTACH_LIMIT_TIMEOUT {
            return Err(Failure::away(Peer::CsiDriver, message));
        }
        Err(Failure::failed(message)
            .with_peer(Peer::CsiDriver)
            .with_reason(WaitingReason::VolumeAttachmentLimitExceeded))
    }
}

/// What the Node must still say before the volume may be staged.
fn awaited(node: Option<&NodeObject>, volume: &str) -> Option<&'static str> {
    match node {
        Some(node) if !node.volumes_attached.contains(volume) => Some("Volume not attached according to node status"),
        Some(node) if node.volumes_in_use.contains(volume) => None,
        _ => Some("Volume has not been added to the list of VolumesInUse in the node's volume status"),
    }
}
