//! Delays the machine's shutdown for the core, and carries its times over the reboot in the kubelet's file.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use keelet_config::Config;
use keelet_core::Input;
use keelet_host::{
    blocking_io,
    fs::write_atomic,
    layout::RootDir,
    logind::{self, Inhibitor},
};
use keelet_model::Timestamp;
use keelet_stats::Metrics;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{preflight::ROOT, sync_loop::CoreHandle};

/// The times are worth no longer a delay.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct ShutdownDelay {
    inhibitor: Arc<Inhibitor>,
    file: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Times {
    start_time: Timestamp,
    end_time: Timestamp,
}

impl ShutdownDelay {
    /// `None` if pods get no time at a shutdown.
    pub(crate) async fn start(config: &Config, core: &CoreHandle, metrics: &Metrics) -> Option<Self> {
        let delay: Duration = config.shutdown.iter().map(|stage| stage.grace).sum();
        if delay.is_zero() {
            return None;
        }
        let file = RootDir::new(&config.root_dir).shutdown_times();
        let last = tokio::fs::read(&file).await.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let Times { start_time, end_time } = last.unwrap_or_default();
        metrics.last_shutdown(start_time, end_time);
        let (inhibitor, announcements) = logind::start(Path::new(ROOT), delay);
        core.relay(announcements, Input::Shutdown);
        Some(Self { inhibitor: Arc::new(inhibitor), file })
    }

    pub(crate) fn end(&self, began: Timestamp) {
        let (inhibitor, file) = (self.inhibitor.clone(), self.file.clone());
        let times = Times { start_time: began, end_time: Timestamp::now() };
        tokio::spawn(async move {
            let write = blocking_io(move || write_atomic(&file, &serde_json::to_vec(&times)?, 0o644));
            if let Ok(Err(failure)) = timeout(WRITE_TIMEOUT, write).await {
                tracing::warn!("cannot note the times of this shutdown: {failure}");
            }
            inhibitor.release();
        });
    }
}
