//! Staging and publishing.

use std::sync::Arc;

use keelet_host::selinux;
use keelet_model::{
    Failure, Pod,
    launch::Volume,
    meter::StorageOperation,
    storage::{CsiSource, Published},
};
use tokio::time::Instant;

use super::{
    Reconciler,
    disk::Change,
    driver::{Capability, DriverClient, failed, is_final},
    label::WantedLabel,
    layout::{Staging, VolumeData, text},
    spec::{Spec, Strings},
    state::InPlace,
};
use crate::{
    proto::csi::{self as wire, volume_capability::AccessType},
    tasks::run_detached,
};

/// All that one publication needs, so that it can go on without its caller.
struct Job {
    spec: Spec,
    driver: Arc<DriverClient>,
    staging: Option<Staging>,
    stages: bool,
    request: wire::NodePublishVolumeRequest,
    /// `None` if the volume cannot be mounted with an SELinux label.
    wanted_label: Option<WantedLabel>,
    /// The label that is in the request.
    label: Option<String>,
    outcome: InPlace,
}

impl Job {
    fn mount_with(&mut self, label: String) {
        let capability = self.request.volume_capability.as_mut();
        if let Some(AccessType::Mount(mount)) = capability.and_then(|capability| capability.access_type.as_mut()) {
            mount.mount_flags.push(keelet_model::selinux::mount_option(&label));
        }
        self.label = Some(label);
    }
}

impl Reconciler {
    pub(super) async fn publish(
        self: &Arc<Self>,
        pod: &Pod,
        name: &str,
        source: CsiSource<'_>,
    ) -> Result<Published, Failure> {
        let spec = Spec::new(pod, name, source)?;
        let known = self.check_pod_volume(&spec)?;
        let in_place = match known {
            Some(in_place) if !in_place.republish => in_place,
            _ => {
                let driver = self.drivers.get(&spec.volume.driver);
                let outcome = self.put_in_place(pod, name, &spec).await;
                outcome.inspect_err(|_| self.wake_on_registration(pod.uid(), &spec.volume, driver))?
            }
        };
        if let Some(publication) = self.state.lock().publications.get_mut(&spec.pod_volume) {
            publication.names.insert(name.to_owned());
        }
        if in_place.republish {
            self.wakeups.after(pod.uid(), "republish", self.sync_frequency);
        }
        if let CsiSource::Persistent { volume, claim: Some(claim), .. } = source {
            self.expand_if_due(pod, &spec, volume, claim, in_place.size).await;
        }
        let (path, read_only) = (self.layout.target(&spec.pod_volume), spec.read_only);
        let volume = if spec.pod_volume.block {
            Volume::Block { device: path, read_only, group: None }
        } else {
            Volume::Path { path, read_only, relabel: in_place.keeps_labels && !read_only, group: None }
        };
        Ok(Published { volume, needs_ownership: in_place.needs_ownership })
    }

    /// Says how the volume is in place, if it is. Fails if the pod may not have it.
    fn check_pod_volume(&self, spec: &Spec) -> Result<Option<InPlace>, Failure> {
        let state = self.state.lock();
        if !state.is_reconstructed() {
            return Err(Failure::unavailable("the CSI volumes on this node could not be read yet"));
        }
        match state.publications.get(&spec.pod_volume) {
            Some(own) if own.volume == spec.volume => Ok(own.done),
            Some(_) => {
                Err(Failure::failed(format_args!("the pod has another CSI volume named {:?}", spec.pod_volume.name)))
            }
            None if spec.allows("ReadWriteOncePod")
                && state.users(&spec.volume).any(|pod| *pod != spec.pod_volume.pod) =>
            {
                Err(Failure::failed(
                    "volume uses the ReadWriteOncePod access mode and is already in use by another pod",
                ))
            }
            None => Ok(None),
        }
    }

    async fn put_in_place(self: &Arc<Self>, pod: &Pod, name: &str, spec: &Spec) -> Result<InPlace, Failure> {
        let mut job = self.prepare(pod, name, spec).await?;
        self.update(|state| state.want(pod.uid(), &spec.volume));
        let guard = self.volume_locks.exclusive(&spec.volume).await;
        if let Some(wanted) = job.wanted_label.take()
            && let Some(label) = self.settle_label(spec, job.staging.as_ref(), wanted).await?
        {
            job.mount_with(label);
        }
        let this = self.clone();
        run_detached(async move {
            let _guard = guard;
            let began = Instant::now();
            let outcome = this.stage_and_publish(&job).await;
            this.measure(&job.spec.volume, StorageOperation::Mount, job.spec.migrated, began, outcome.is_err());
            outcome
        })
        .await
    }

    /// Changes nothing on the node, so it may be dropped anywhere.
    async fn prepare(&self, pod: &Pod, name: &str, spec: &Spec) -> Result<Job, Failure> {
        let driver = self.driver(&spec.volume)?;
        let driver_spec = self.driver_spec(spec).await?;
        let publish_context = if spec.needs_attachment(&driver_spec) {
            self.attachment(pod.uid(), &spec.volume, &driver_spec).await?
        } else {
            Strings::new()
        };
        let capabilities = driver.capabilities().await?;
        let stages = !spec.inline && capabilities.has(Capability::Stage);
        let staging = (stages || spec.pod_volume.block)
            .then(|| self.layout.staging(&spec.volume, &spec.pod_volume.name, spec.pod_volume.block));
        let mut request = wire::NodePublishVolumeRequest {
            volume_id: spec.volume.handle.clone(),
            publish_context,
            staging_target_path: staging.as_ref().map(|staging| text(&staging.path)).unwrap_or_default(),
            target_path: text(&self.layout.target(&spec.pod_volume)),
            volume_capability: Some(spec.capability(&capabilities)),
            readonly: spec.read_only,
            secrets: self.secrets(spec.publish_secret.as_ref()).await?,
            volume_context: spec.volume_context(pod, &driver_spec),
        };
        if let Some(tokens) = self.tokens(pod, &driver_spec).await? {
            let in_secrets = driver_spec.service_account_token_in_secrets;
            let field = if in_secrets { &mut request.secrets } else { &mut request.volume_context };
            field.insert("csi.storage.k8s.io/serviceAccount.tokens".into(), tokens);
        }
        let outcome = InPlace {
            needs_ownership: spec.needs_ownership(&driver_spec, &capabilities),
            keeps_labels: false,
            republish: driver_spec.requires_republish,
            size: 0,
        };
        let wanted_label = self.wanted_label(pod, name, spec, &driver_spec);
        Ok(Job { spec: spec.clone(), driver, staging, stages, request, wanted_label, label: None, outcome })
    }

    /// The caller holds the volume's lock.
    async fn stage_and_publish(&self, job: &Job) -> Result<InPlace, Failure> {
        let Job { spec, driver, request, .. } = job;
        let Spec { pod_volume, volume, .. } = spec;
        // Another call may have had the lock since the first check.
        let earlier = self.check_pod_volume(spec)?;
        let mut is_first_attempt = false;
        match earlier {
            Some(in_place) if !in_place.republish => return Ok(in_place),
            Some(_) => {}
            None => {
                if let Some(staging) = &job.staging {
                    self.stage(job, staging).await?;
                }
                is_first_attempt = self.record_publication(job).await?;
            }
        }
        if let Err(status) = driver.call("NodePublishVolume", request, spec.migrated).await {
            // Erasing fails if the driver has left something mounted, which must then be unpublished after all.
            let erase = Change::ErasePodVolume(pod_volume.clone());
            if is_first_attempt && is_final(&status) && self.disk.apply(&self.layout, erase).await.is_ok() {
                self.update(|state| state.publications.remove(pod_volume));
            }
            return Err(failed("NodePublishVolume")(status));
        }
        if pod_volume.block {
            self.disk.apply(&self.layout, Change::Map(pod_volume.clone())).await?;
        }
        let in_place = match earlier {
            Some(earlier) => InPlace { keeps_labels: earlier.keeps_labels, size: earlier.size, ..job.outcome },
            None if job.label.is_some() => job.outcome,
            None => {
                let target = self.layout.target(pod_volume);
                let keeps_labels = keelet_host::blocking_io(move || selinux::keeps_labels(&target)).await?;
                InPlace { keeps_labels, ..job.outcome }
            }
        };
        self.update(|state| state.publication(pod_volume, volume).done = Some(in_place));
        Ok(in_place)
    }

    /// Notes that the volume is about to be published, and says whether that is the first attempt.
    ///
    /// Until this point the pod can end without waiting for the driver. From here on it waits to be unpublished.
    async fn record_publication(&self, Job { spec, label, .. }: &Job) -> Result<bool, Failure> {
        let Spec { pod_volume, volume, .. } = spec;
        let is_first_attempt = self.update(|state| {
            if !state.wants(&pod_volume.pod, volume) {
                return Err(Failure::failed("the pod has ended"));
            }
            let is_first_attempt = !state.publications.contains_key(pod_volume);
            state.publication(pod_volume, volume).driverless_since = None;
            Ok(is_first_attempt)
        })?;
        let record = VolumeData::new(volume, &spec.name, &self.node_name, spec.lifecycle_mode(), label.clone());
        self.disk.apply(&self.layout, Change::RecordPodVolume(pod_volume.clone(), record)).await?;
        Ok(is_first_attempt)
    }

    /// Does nothing to a volume that is known to be staged. One that the driver refuses outright leaves no record.
    async fn stage(&self, job: &Job, staging: &Staging) -> Result<(), Failure> {
        let earlier = self.state.lock().stagings.get(&staging.path).map(|staged| staged.done);
        if earlier == Some(true) {
            return Ok(());
        }
        let secrets = if job.stages { self.secrets(job.spec.stage_secret.as_ref()).await? } else { Strings::new() };
        self.update(|state| state.staged(staging).done = false);
        let record = VolumeData::new(&staging.volume, &staging.name, &self.node_name, "", job.label.clone());
        self.disk.apply(&self.layout, Change::RecordStaging(staging.clone(), record)).await?;
        let request = wire::NodeStageVolumeRequest {
            volume_id: job.request.volume_id.clone(),
            publish_context: job.request.publish_context.clone(),
            staging_target_path: job.request.staging_target_path.clone(),
            volume_capability: job.request.volume_capability.clone(),
            secrets,
            volume_context: job.spec.attributes.clone(),
        };
        if job.stages
            && let Err(status) = job.driver.call("NodeStageVolume", &request, job.spec.migrated).await
        {
            let erase = Change::EraseStaging(staging.clone());
            if earlier.is_none() && is_final(&status) && self.disk.apply(&self.layout, erase).await.is_ok() {
                self.update(|state| state.stagings.remove(&staging.path));
            }
            return Err(failed("NodeStageVolume")(status));
        }
        self.update(|state| state.staged(staging).done = true);
        Ok(())
    }
}
