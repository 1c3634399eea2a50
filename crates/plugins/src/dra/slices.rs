//! Deletes the ResourceSlices of a driver that has gone, so that no pod is scheduled to its devices.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use keelet_model::objects::{Drivers, ObjectKey, Objects, Verb};
use tokio::time::{Instant, sleep_until};

use super::driver::DraDriver;
use crate::{registry::PluginRegistry, tasks::Retries};

/// Long enough for a driver to be replaced by its next version, or to register with a new agent.
pub(super) const DELAY: Duration = Duration::from_secs(30);

/// The kubelet deletes every slice at its start, and has the drivers publish them again. This spares those that register.
pub(super) async fn wipe_stale(
    objects: Arc<dyn Objects>,
    drivers: PluginRegistry<DraDriver>,
    node: String,
    delay: Duration,
) {
    let mut changes = drivers.changes();
    // When each is to be wiped. `None` while it is registered.
    let mut deadlines = BTreeMap::<String, Option<Instant>>::new();
    // The same for all that have not been heard of.
    let mut strangers = Some(Instant::now() + delay);
    let mut retries = Retries::default();
    loop {
        changes.mark_unchanged();
        for deadline in deadlines.values_mut() {
            deadline.get_or_insert(Instant::now() + delay);
        }
        deadlines.extend(drivers.all().into_keys().map(|name| (name, None)));
        let known: Vec<_> = deadlines.keys().cloned().collect();
        let named = deadlines.iter().filter_map(|(name, deadline)| Some(((*deadline)?, Some(name.clone()))));
        let next = named.chain(strangers.map(|deadline| (deadline, None))).min();
        let wipe = async {
            let Some((deadline, name)) = next else { return std::future::pending().await };
            sleep_until(deadline).await;
            let drivers = name.as_deref().map_or(Drivers::AllBut(&known), Drivers::One);
            while let Err(failure) =
                objects.request(ObjectKey::ResourceSlices { node: &node, drivers }, Verb::Delete).await
            {
                retries.after_failure("delete the ResourceSlices of drivers that have gone", &failure).await;
            }
            retries = Retries::default();
            name
        };
        tokio::select! {
            // Dropping the wipe is the point: its driver may be back.
            _ = changes.changed() => {}
            wiped = wipe => match wiped {
                Some(name) => drop(deadlines.remove(&name)),
                None => strangers = None,
            }
        }
    }
}
