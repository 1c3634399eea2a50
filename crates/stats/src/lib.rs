//! What the node and its pods use, for the Summary API, Prometheus, eviction and `keeletctl top`.
//!
//! Everything is read when it is asked for, on threads of this crate's own. No task runs in between; a request may
//! spawn some that measure volumes or ask the runtime, so that one which hangs holds up no reply. It owns only
//! caches, writes no file, and may not change a pod or decide on an eviction.

#![forbid(unsafe_code)]

mod agent;
mod cadvisor;
mod disks;
mod logs;
mod metrics;
mod pods;
mod rates;
mod resource;
mod runtime;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod threads;
mod usage;
mod volumes;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_host::{
    cgroup::{CgroupManager, Cgroups},
    machine::Machine,
};
use keelet_model::{
    ContainerId, Failure, PodUid,
    release::KubeletVersion,
    usage::{ContainerStats, RuntimeFilesystem, RuntimeFilesystems},
    view::{PodDirectory, PodView},
};

pub use self::agent::{CoreState, FeatureGate};
pub use self::metrics::{Metrics, NodeJoin, PodStart};

/// The part of the configuration that the statistics need.
#[derive(Clone, Debug)]
pub struct StatsSettings {
    pub node_name: String,
    /// The kubelet that keelet stands in for.
    pub version: KubeletVersion,
    /// The directory that holds `proc` and `sys`: `/`, outside tests.
    pub host_root: PathBuf,
    /// `--root-dir`. The filesystem that it is on is `nodefs`.
    pub root_dir: PathBuf,
    /// `podLogsDir`
    pub pod_logs_dir: PathBuf,
    /// `volumeStatsAggPeriod`: how long a volume's figures are kept. Zero leaves volumes out of the reports.
    pub volume_stats_period: Duration,
    /// `--runtime-cgroups`
    pub runtime_cgroup: Option<String>,
    /// The `KubeletPSI` feature gate.
    pub pressure_stalls: bool,
    /// Eviction goes by memory stalls, and so needs those and the page cache measured.
    pub memory_stalls: bool,
    pub feature_gates: Vec<FeatureGate>,
}

/// What only the runtime and the CSI drivers can measure. After a failure, the figures in question are left out.
#[async_trait]
pub trait Storage: Send + Sync {
    /// CRI's `ImageFsInfo`.
    async fn runtime_filesystems(&self) -> Result<RuntimeFilesystems, Failure>;

    /// CRI's `ListContainerStats`.
    async fn container_stats(&self) -> Result<BTreeMap<ContainerId, ContainerStats>, Failure>;

    /// `NodeGetVolumeStats` for the pod's volume of this name. `None` if the driver does not offer it.
    async fn csi_volume(&self, pod: &PodUid, volume: &str) -> Result<Option<VolumeUsage>, Failure>;
}

/// `None` is a figure that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeUsage {
    pub capacity_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub inodes: Option<u64>,
    pub inodes_free: Option<u64>,
    pub inodes_used: Option<u64>,
}

/// Where the figures come from.
pub struct Sources {
    pub machine: Machine,
    pub cgroups: CgroupManager,
    pub pods: Arc<dyn PodDirectory>,
    pub storage: Arc<dyn Storage>,
    pub metrics: Metrics,
}

/// A handle that is cheap to clone. It holds only caches.
#[derive(Clone)]
pub struct Stats(Arc<Node>);

struct Node {
    settings: StatsSettings,
    sources: Sources,
    rates: rates::Rates,
    volumes: volumes::Cache,
    runtime: runtime::Cache,
    slow_walks: usage::SlowWalks,
    threads: threads::Threads,
}

impl Node {
    fn cgroups(&self) -> Cgroups {
        self.sources.cgroups.cgroups()
    }
}

impl Stats {
    /// Reads nothing yet.
    pub fn new(settings: StatsSettings, sources: Sources) -> Self {
        Self(Arc::new(Node {
            settings,
            sources,
            rates: rates::Rates::default(),
            volumes: volumes::Cache::default(),
            runtime: runtime::Cache::default(),
            slow_walks: usage::SlowWalks::default(),
            threads: threads::Threads::default(),
        }))
    }

    async fn pods(&self) -> Vec<PodView> {
        self.0.sources.pods.pods().await
    }

    /// Runs `work` on a thread. Readings of the same `subject` take turns.
    async fn read<T: Send + 'static>(
        &self,
        subject: &str,
        work: impl FnOnce(&Node) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let node = self.0.clone();
        let done = self.0.threads.readings.run(subject, subject, move || work(&node)).await;
        done.map_err(|unfinished| Failure::from(unfinished).context("cannot gather statistics"))
    }
}
