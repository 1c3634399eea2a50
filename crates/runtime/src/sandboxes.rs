//! Makes, resizes, stops and removes sandboxes.

use std::time::Duration;

use keelet_model::{
    Failure, Pod, SandboxId, Timestamp,
    event::{Event, Severity},
    launch::SandboxContext,
    observation::Sandbox,
};
use prost::Message;
use tonic::Code;

use crate::{
    OnQueue, Runtime,
    config::{self, Facts, Support},
    cri, files,
    rpc::{self, found},
};

/// A sandbox of Docker's that is not ready or has no address, and is younger than this, is taken to be in the making.
const MAKING_TIME: Duration = Duration::from_secs(10);
const MAKING_POLL: Duration = Duration::from_millis(250);

impl Runtime {
    /// Makes the pod's log directory, and then its sandbox.
    pub async fn run_sandbox(
        &self,
        pod: &Pod,
        attempt: u32,
        context: &SandboxContext,
        cgroup_parent: &str,
        on_queue: OnQueue<'_>,
    ) -> Result<SandboxId, Failure> {
        let request = Box::pin(self.prepare_sandbox(pod, attempt, context, cgroup_parent)).await?.encode_to_vec();
        let timeout = self.0.settings.request_timeout.saturating_mul(2);
        let call = self.0.runtime.call_encoded::<cri::Text>(timeout, rpc::RUN_SANDBOX, request);
        Ok(SandboxId::new(&self.0.set_ups.run(on_queue, call).await?.value))
    }

    async fn prepare_sandbox(
        &self,
        pod: &Pod,
        attempt: u32,
        context: &SandboxContext,
        cgroup_parent: &str,
    ) -> Result<cri::RunPodSandboxRequest, Failure> {
        let support = self.check_support(pod, context).await?;
        let log_dir = self.0.settings.log_dir(pod);
        let resolv_conf = self.on_disk(pod.uid(), move |settings| {
            files::make_dir(&log_dir, 0o755)?;
            files::read_resolv_conf(settings)
        });
        let facts = Facts { context, support, resolv_conf: resolv_conf.await? };
        let (config, warnings) = config::sandbox(&self.0.settings, pod, &facts, attempt, cgroup_parent)?;
        for (reason, message) in warnings {
            self.warn(pod, reason, message);
        }
        Ok(cri::RunPodSandboxRequest { config: Some(config), runtime_handler: context.runtime_handler.clone() })
    }

    /// Tells the runtime, and through it any NRI plugin, what the pod's containers now have in all. Most runtimes do
    /// not want to know, which is no failure.
    pub async fn update_sandbox(&self, pod: &Pod, id: &SandboxId) -> Result<(), Failure> {
        let request = cri::UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: id.to_string(),
            overhead: Some(config::overhead(&self.0.settings, pod)),
            resources: Some(config::sandbox_resources(&self.0.settings, pod)),
        };
        match self.0.runtime.call(rpc::UPDATE_SANDBOX, &request).await {
            Err(error) if error.is(Code::Unimplemented) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Ends the sandbox's processes and tears its network down. One that is unknown has been stopped.
    pub async fn stop_sandbox(&self, id: &SandboxId, on_queue: OnQueue<'_>) -> Result<(), Failure> {
        if self.info().await?.name == "docker" {
            tokio::time::timeout(MAKING_TIME, self.wait_until_made(id)).await.unwrap_or(Ok(()))?;
        }
        self.tear_down(rpc::STOP_SANDBOX, id.as_str(), on_queue).await
    }

    /// cri-dockerd leaves the network of a sandbox that it is still making alone, and so would leak its address.
    async fn wait_until_made(&self, id: &SandboxId) -> Result<(), Failure> {
        let is_in_the_making = |sandbox: Sandbox| {
            let is_made = sandbox.ready && (sandbox.host_network || !sandbox.ips.is_empty());
            !is_made && Timestamp::now().duration_since(sandbox.created_at).unsigned_abs() < MAKING_TIME
        };
        while self.sandbox_status(id.as_str()).await?.is_some_and(is_in_the_making) {
            tokio::time::sleep(MAKING_POLL).await;
        }
        Ok(())
    }

    /// One that is unknown has been removed.
    pub async fn remove_sandbox(&self, id: &SandboxId, on_queue: OnQueue<'_>) -> Result<(), Failure> {
        self.tear_down(rpc::REMOVE_SANDBOX, id.as_str(), on_queue).await
    }

    /// Calls a method that stops or removes `id`, in its turn.
    pub(crate) async fn tear_down(&self, method: rpc::Method, id: &str, on_queue: OnQueue<'_>) -> Result<(), Failure> {
        let request = cri::Text::of(id);
        found::<()>(self.0.tear_downs.run(on_queue, self.0.runtime.call(method, &request)).await)?;
        Ok(())
    }

    pub(crate) fn warn(&self, pod: &Pod, reason: &str, message: String) {
        (self.0.events)(Event::about_pod(pod, Severity::Warning, reason, message));
    }

    /// What the pod's runtime handler can do. It fails if the pod needs more.
    pub(crate) async fn check_support(&self, pod: &Pod, context: &SandboxContext) -> Result<Support, Failure> {
        let support = Support::of(&*self.info().await?, &context.runtime_handler);
        support.check(pod, &context.runtime_handler)?;
        Ok(support)
    }
}
