//! Deletes the ResourceSlices of a driver that has gone, so that no pod is scheduled to its devices.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use keelet_api_client::escape;
use tokio::time::{Instant, sleep_until};

use super::driver::DraDriver;
use crate::{
    Api,
    files::{Checkpoint, CheckpointStore},
    registry::PluginRegistry,
    tasks::Backoff,
};

/// Long enough for a driver to be replaced by its next version.
pub(super) const DELAY: Duration = Duration::from_secs(30);

/// `known` lists the drivers that may have slices, so a node that never had one need not ask the API server.
pub(super) async fn wipe_stale(
    api: Arc<dyn Api>,
    drivers: PluginRegistry<DraDriver>,
    node: String,
    known: Checkpoint,
    delay: Duration,
) {
    let mut changes = drivers.changes();
    let mut saved: BTreeSet<String> =
        known.load(|content| serde_json::from_slice(content).map_err(|error| error.to_string())).await;
    // When each is to be wiped. `None` while it is registered.
    let mut deadlines: BTreeMap<String, Option<Instant>> = saved.iter().map(|name| (name.clone(), None)).collect();
    let mut backoff = Backoff::default();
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
            let selector = format!("spec.nodeName={node},spec.driver={name}");
            let path = format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector={}", escape(&selector));
            while let Err(failure) = api.delete(&path).await {
                backoff.pause(format!("delete the ResourceSlices of {name}"), &failure).await;
            }
            backoff = Backoff::default();
            name
        };
        tokio::select! {
            // Dropping the wipe is the point: its driver may be back.
            _ = changes.changed() => {}
            name = wipe => drop(deadlines.remove(&name)),
        }
    }
}
