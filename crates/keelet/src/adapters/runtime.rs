//! The container runtime, as the node API, the probes and the statistics need it.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_model::{
    ContainerId, Failure, PodUid, SandboxId,
    request::Stdio,
    usage::{ContainerStats, RuntimeFilesystems},
};
use keelet_plugins::Csi;
use keelet_probes::Exec;
use keelet_runtime::{ExecOutcome, Runtime};
use keelet_server::{ContainerLog, Containers};
use keelet_stats::{Storage, VolumeUsage};

pub(crate) struct Streams {
    pub(crate) runtime: Runtime,
    /// The `ExecProbeTimeout` feature gate. Without it a probe that times out has no result.
    pub(crate) timeouts_fail: bool,
}

pub(crate) struct Disks {
    pub(crate) runtime: Runtime,
    pub(crate) csi: Arc<Csi>,
}

#[async_trait]
impl Containers for Streams {
    async fn exec_url(&self, id: &ContainerId, command: Vec<String>, stdio: Stdio) -> Result<String, Failure> {
        self.runtime.exec_url(id, &command, stdio).await
    }

    async fn attach_url(&self, id: &ContainerId, stdio: Stdio) -> Result<String, Failure> {
        self.runtime.attach_url(id, stdio).await
    }

    async fn port_forward_url(&self, id: &SandboxId, ports: Vec<u16>) -> Result<String, Failure> {
        self.runtime.port_forward_url(id, &ports).await
    }

    async fn run(&self, id: &ContainerId, command: Vec<String>) -> Result<(i32, Vec<u8>), Failure> {
        match self.runtime.exec_sync(id, &command, None).await? {
            ExecOutcome::Exited { code, output } => Ok((code, output)),
            ExecOutcome::TimedOut => Err(Failure::unknown("the command timed out")),
            ExecOutcome::CannotRun(why) => Err(Failure::failed(why)),
        }
    }

    async fn checkpoint(&self, id: &ContainerId, archive: &Path, timeout: Option<Duration>) -> Result<(), Failure> {
        self.runtime.checkpoint(id, archive, timeout).await
    }

    async fn log(&self, id: &ContainerId) -> Result<Option<ContainerLog>, Failure> {
        Ok(self.runtime.log_state(id).await?.map(|(path, running)| ContainerLog { path, running }))
    }
}

#[async_trait]
impl Exec for Streams {
    async fn exec(
        &self,
        id: &ContainerId,
        command: Vec<String>,
        timeout: Option<Duration>,
    ) -> Result<keelet_probes::ExecOutcome, Failure> {
        match self.runtime.exec_sync(id, &command, timeout).await? {
            ExecOutcome::Exited { code, output } => Ok(keelet_probes::ExecOutcome::Exited { code, output }),
            ExecOutcome::TimedOut if self.timeouts_fail => Ok(keelet_probes::ExecOutcome::TimedOut),
            ExecOutcome::TimedOut => Err(Failure::unknown("the command timed out")),
            // Pods with such a probe run under the kubelet, and a change of agent must not make them crash.
            ExecOutcome::CannotRun(why) => Err(Failure::failed(why)),
        }
    }
}

#[async_trait]
impl Storage for Disks {
    async fn runtime_filesystems(&self) -> Result<RuntimeFilesystems, Failure> {
        self.runtime.image_filesystems().await
    }

    async fn container_stats(&self) -> Result<BTreeMap<ContainerId, ContainerStats>, Failure> {
        self.runtime.container_stats().await
    }

    async fn csi_volume(&self, pod: &PodUid, volume: &str) -> Result<Option<VolumeUsage>, Failure> {
        Ok(self.csi.volume_stats(pod, volume).await?.map(|stats| VolumeUsage {
            capacity_bytes: stats.bytes.map(|bytes| bytes.capacity),
            available_bytes: stats.bytes.map(|bytes| bytes.available),
            used_bytes: stats.bytes.map(|bytes| bytes.used),
            inodes: stats.inodes.map(|inodes| inodes.capacity),
            inodes_free: stats.inodes.map(|inodes| inodes.available),
            inodes_used: stats.inodes.map(|inodes| inodes.used),
        }))
    }
}
