//! Deletes the ResourceSlices of a driver that has gone, so that no pod is scheduled to its devices.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use keelet_model::{
    Failure,
    objects::{ObjectKey, Objects, Verb},
};
use tokio::time::{Instant, sleep_until};

use super::driver::DraDriver;
use crate::{
    files::{Checkpoint, CheckpointStore},
    registry::PluginRegistry,
    tasks::Retries,
};

/// Long enough for a driver to be replaced by its next version.
pub(super) const DELAY: Duration = Duration::from_secs(30);

/// `known` lists the drivers that may have slices, so a node that never had one need not ask the API server.
pub(super) async fn wipe_stale(
    objects: Arc<dyn Objects>,
    drivers: PluginRegistry<DraDriver>,
    node: String,
    known: Checkpoint,
    delay: Duration,
) {
    let mut changes = drivers.changes();
    let mut saved: BTreeSet<String> =
        known.load(|content| serde_json::from_slice(content).map_err(Failure::failed)).await;
    // When each is to be wiped. `None` while it is registered.
    let mut deadlines: BTreeMap<String, Option<Instant>> = saved.iter().map(|name| (name.clone(), None)).collect();
    let mut retries = Retries::default();
    loop {
        changes.mark_unchanged();
        let registered = drivers.all();
        for deadline in deadlines.values_mut() {
            deadline.get_or_insert(Instant::now() + delay);
        }
        deadlines.extend(registered.into_keys().map(|name| (name, None)));
        if !deadlines.keys().eq(&saved) {
            saved = deadlines.keys().cloned().collect();
            if let Err(failure) = known.save(serde_json::json!(saved).to_string().into_bytes()).await {
                tracing::warn!("cannot note the DRA drivers of this node: {failure}");
            }
        }
        let next = deadlines.iter().filter_map(|(name, deadline)| Some(((*deadline)?, name.clone()))).min();
        let wipe = async {
            let Some((deadline, name)) = next else { return std::future::pending().await };
            sleep_until(deadline).await;
            let slices = ObjectKey::ResourceSlices { node: &node, driver: &name };
            while let Err(failure) = objects.request(slices, Verb::Delete).await {
                retries.after_failure(format!("delete the ResourceSlices of {name}"), &failure).await;
            }
            retries = Retries::default();
            name
        };
        tokio::select! {
            // Dropping the wipe is the point: its driver may be back.
            _ = changes.changed() => {}
            name = wipe => {
                deadlines.remove(&name);
            }
        }
    }
}
