//! The SELinux label that a volume is mounted with. All pods share its filesystem, and so its label.

use keelet_model::{Failure, Pod, selinux};

use super::{
    Reconciler,
    layout::{RECORD, Staging},
    reconstruct,
    spec::{DriverSpec, Spec},
};

/// The label that a pod would like, or why it can have none. `Ok(None)` asks for relabelling.
pub(super) type WantedLabel = Result<Option<String>, Failure>;

impl Reconciler {
    /// `None` if this volume is never mounted with a label. `name` is the pod's own for it.
    pub(super) fn wanted_label(
        &self,
        pod: &Pod,
        name: &str,
        spec: &Spec,
        driver_spec: &DriverSpec,
    ) -> Option<WantedLabel> {
        let is_possible = driver_spec.se_linux_mount && !spec.inline && !spec.pod_volume.block;
        Some(self.context_mounts.as_ref().filter(|_| is_possible)?.label(pod, name, &spec.access_modes))
    }

    /// A pod keeps the label that it has been published with, whichever agent did that. The caller holds the volume's lock.
    pub(super) async fn settle_label(
        &self,
        spec: &Spec,
        staging: Option<&Staging>,
        wanted: WantedLabel,
    ) -> Result<Option<String>, Failure> {
        let own = self.layout.pod_volume(&spec.pod_volume).join(RECORD);
        let mut others = Vec::from_iter(staging.map(|staging| self.layout.staging_record(staging)));
        for (pod_volume, publication) in &self.state.lock().publications {
            if publication.volume == spec.volume && !pod_volume.block {
                others.push(self.layout.pod_volume(pod_volume).join(RECORD));
            }
        }
        let read = move || {
            let other = others.iter().find_map(|path| reconstruct::read(path).transpose()).transpose()?;
            Ok((reconstruct::read(&own)?, other))
        };
        match keelet_host::blocking_io(read).await? {
            (Some(own), _) => Ok(own.mount_label),
            (None, Some(other)) => selinux::shared_label(&spec.name, other.mount_label, wanted?.as_deref()),
            (None, None) => wanted,
        }
    }
}
