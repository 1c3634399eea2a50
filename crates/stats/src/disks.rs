//! The node's filesystems, and the runtime's figures for them.

use std::{collections::BTreeMap, time::Duration};

use keelet_host::fs;
use keelet_model::{
    ContainerId, Failure,
    usage::{DiskUsage, Filesystem},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Node, RuntimeFilesystem, RuntimeFilesystems, Stats};

/// How long the runtime may keep a report, or an eviction, waiting.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(5);
/// Runtimes measure their layers about this often.
pub(crate) const USAGE_AGE: Duration = Duration::from_secs(10);
/// For callers that need only to know where the filesystems are.
pub(crate) const LOCATION_AGE: Duration = Duration::from_secs(300);

pub(crate) type Layers = BTreeMap<ContainerId, DiskUsage>;

/// The runtime's last answer, and when it was last asked.
#[derive(Default)]
pub(crate) struct Cache(Mutex<(RuntimeFilesystems, Option<Instant>)>);

pub(crate) struct Disks {
    pub(crate) node: Option<Filesystem>,
    pub(crate) images: Option<Filesystem>,
    pub(crate) containers: Option<Filesystem>,
}

impl Stats {
    /// While the runtime is away, its last answer stands: its disk may be why it is away.
    pub(crate) async fn runtime_filesystems(&self, max_age: Duration) -> RuntimeFilesystems {
        let cache = &self.0.runtime_disks.0;
        let (mut known, asked) = cache.lock().clone();
        if known.images.is_none() || asked.is_none_or(|asked| asked.elapsed() >= max_age) {
            known = in_time(self.0.sources.storage.runtime_filesystems()).await.unwrap_or(known);
            known.containers = known.containers.or_else(|| known.images.clone());
            *cache.lock() = (known.clone(), Some(Instant::now()));
        }
        known
    }

    pub(crate) async fn writable_layers(&self) -> Layers {
        in_time(self.0.sources.storage.writable_layers()).await.unwrap_or_default()
    }
}

impl Node {
    pub(crate) fn disks(&self, runtime: &RuntimeFilesystems) -> Disks {
        let measure = |place: &Option<RuntimeFilesystem>| fs::filesystem(&place.as_ref()?.mount_point).ok();
        Disks {
            node: fs::filesystem(&self.settings.root_dir).ok(),
            images: measure(&runtime.images),
            containers: measure(&runtime.containers),
        }
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, Failure>>) -> Option<T> {
    let answer = tokio::time::timeout(RUNTIME_TIMEOUT, call).await.map_err(Failure::unknown).flatten();
    answer.inspect_err(|failure| tracing::debug!(%failure, "the runtime gave no disk figures")).ok()
}
