//! The client of the container runtime: turns pods into CRI sandboxes and containers, and reads back what is there.
//!
//! It spawns no task beyond those of its connections. [`Runtime::monitor`] is the one long-running future, and reports
//! on the channel that it is given. A shared image pull is driven by the callers that wait for it.

#![forbid(unsafe_code)]

mod concurrency;
mod config;
mod containers;
mod cri;
mod files;
mod health;
mod images;
mod inspect;
mod keys;
mod pleg;
mod rpc;
mod sandboxes;
mod settings;
mod streams;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod userns;

use std::{num::NonZero, sync::Arc};

use keelet_model::{
    Failure, event::EventSink, launch::SubPaths, objects::Objects, observation::RuntimeInfo, resources::Resources,
};
use parking_lot::Mutex;

use self::{
    concurrency::ConcurrencyLimit,
    images::{Providers, Pulls},
    rpc::Connection,
    userns::Ranges,
};
pub use self::{
    pleg::FULL_LISTING,
    settings::{CredentialProviderPaths, Observer, RuntimeSettings, Swap},
    streams::ExecOutcome,
};

/// Clones share their connections and limits.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    settings: RuntimeSettings,
    objects: Arc<dyn Objects>,
    sub_paths: Arc<dyn SubPaths>,
    events: EventSink,
    runtime: Connection,
    images: Connection,
    /// What the runtime last said of itself.
    info: Mutex<Option<Arc<RuntimeInfo>>>,
    allocatable: Mutex<Arc<Resources>>,
    set_ups: ConcurrencyLimit,
    /// Removals share these with the stops of sandboxes, and so queue behind those that deletions are waiting for.
    tear_downs: ConcurrencyLimit,
    id_ranges: Ranges,
    providers: Providers,
    pulls: Pulls,
}

impl Runtime {
    /// Connects to nothing yet. Fails only on bad settings: an endpoint, or the credential providers' configuration,
    /// which it reads.
    pub fn new(
        settings: RuntimeSettings,
        objects: Arc<dyn Objects>,
        sub_paths: Arc<dyn SubPaths>,
        events: EventSink,
    ) -> Result<Self, Failure> {
        let image_endpoint = settings.image_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty());
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self(Arc::new(Shared {
            runtime: Connection::new(&settings.endpoint, &settings)?,
            images: Connection::new(image_endpoint.unwrap_or(&settings.endpoint), &settings)?,
            info: Mutex::default(),
            allocatable: Mutex::default(),
            set_ups: ConcurrencyLimit::new(2 * cores),
            tear_downs: ConcurrencyLimit::new(4 * cores),
            id_ranges: Ranges::default(),
            providers: Providers::load(settings.credential_providers.as_ref())?,
            pulls: Pulls::new(&settings),
            settings,
            objects,
            sub_paths,
            events,
        })))
    }

    /// What the downward API reports as the limit of a container that has none.
    pub fn set_allocatable(&self, allocatable: Resources) {
        *self.0.allocatable.lock() = Arc::new(allocatable);
    }

    /// Runs file work off the async thread.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let shared = Arc::clone(&self.0);
        keelet_host::blocking(move || work(&shared)).await
    }
}
