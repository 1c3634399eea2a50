//! Makes, stops and removes sandboxes.

use keelet_model::{
    Failure, Pod, SandboxId,
    event::{Event, Severity},
};

use crate::{
    Runtime,
    config::{self, Facts, Support, text},
    cri, files,
    rpc::{self, found},
};

/// On a PersistentVolume: a group that every pod which uses it joins.
const VOLUME_GROUP: &str = "pv.beta.kubernetes.io/gid";

impl Runtime {
    pub async fn run_sandbox(&self, pod: &Pod, attempt: u32, cgroup_parent: &str) -> Result<SandboxId, Failure> {
        let facts = self.facts(pod, None).await?;
        let (config, warnings) = config::sandbox(&self.0.settings, pod, &facts, attempt, cgroup_parent)?;
        for (reason, message) in warnings {
            self.warn(pod, reason, message);
        }
        let request = cri::RunPodSandboxRequest { config: Some(config), runtime_handler: facts.handler };
        let timeout = self.0.settings.request_timeout.saturating_mul(2);

        let call = self.0.runtime.call_within::<cri::Text>(timeout, rpc::RUN_SANDBOX, &request);
        Ok(SandboxId::new(&self.0.set_ups.take(call).await?.value))
    }

    pub async fn stop_sandbox(&self, id: &SandboxId) -> Result<(), Failure> {
        found::<()>(self.0.tear_downs.take(self.0.runtime.call(rpc::STOP_SANDBOX, &cri::Text::of(id))).await).map(drop)
    }

    pub async fn remove_sandbox(&self, id: &SandboxId) -> Result<(), Failure> {
        found::<()>(self.0.tear_downs.take(self.0.runtime.call(rpc::REMOVE_SANDBOX, &cri::Text::of(id))).await)
            .map(drop)
    }

    pub(crate) fn warn(&self, pod: &Pod, reason: &str, message: String) {
        (self.0.events)(Event::about_pod(pod, Severity::Warning, reason, message));
    }

    /// Gathers what the pod's configs depend on. In the same hop to the disk, it makes the pod's log directory and the
    /// files of the container, if there is one.
    pub(crate) async fn facts(&self, pod: &Pod, container: Option<files::ContainerFiles>) -> Result<Facts, Failure> {
        let handler = self.handler(pod).await?;
        let support = Support::of(&*self.info().await?, &handler);
        support.check(pod, &handler)?;
        let volume_groups = self.volume_groups(pod).await;
        let pod = pod.clone();
        self.blocking(move |shared| {
            let settings = &shared.settings;
            files::make_dir(&settings.log_dir(&pod), 0o755)?;
            container.map(|files| files.make()).transpose()?;
            let own_users = pod.spec().host_users == Some(false);
            let id_range = own_users.then(|| shared.id_ranges.claim(settings, pod.uid())).transpose()?;
            let resolv_conf = settings.resolv_conf.as_deref().map(files::read_text).transpose()?.unwrap_or_default();
            Ok(Facts { handler, support, id_range, resolv_conf, volume_groups })
        })
        .await
    }

    async fn handler(&self, pod: &Pod) -> Result<String, Failure> {
        match text(&pod.spec().runtime_class_name) {
            "" => Ok(String::new()),
            class => (self.0.objects.runtime_handler(pod, class).await.map_err(Failure::failed)?)
                .ok_or_else(|| Failure::failed(format_args!("RuntimeClass {class:?} not found"))),
        }
    }

    /// A lookup that fails is not fatal: containers must be able to restart while the API server is away.
    async fn volume_groups(&self, pod: &Pod) -> Vec<i64> {
        let mut groups = Vec::new();
        for volume in pod.volumes() {
            let claim = match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(source), _) => source.claim_name.clone(),
                (None, Some(_)) => format!("{}-{}", pod.name(), volume.name),
                (None, None) => continue,
            };
            match self.volume_group(pod, &claim).await {
                Ok(group) => groups.extend(group),
                Err(failure) => tracing::warn!(?pod, claim, error = failure.message, "cannot read {VOLUME_GROUP}"),
            }
        }
        groups
    }

    async fn volume_group(&self, pod: &Pod, claim: &str) -> Result<Option<i64>, Failure> {
        let claim = self.0.objects.volume_claim(pod, claim).await?;
        let Some(name) = claim.and_then(|claim| claim.spec.as_ref()?.volume_name.clone()) else { return Ok(None) };
        let volume = self.0.objects.persistent_volume(&name).await?;
        Ok(volume.and_then(|volume| volume.metadata.annotations.as_ref()?.get(VOLUME_GROUP)?.parse().ok()))
    }
}
