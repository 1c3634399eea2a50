//! The client of the container runtime: turns pods into CRI sandboxes and containers, and reads back what is there.
//!
//! It owns each pod's log directory and the links to its logs, its `/etc/hosts`, its termination messages and its range
//! of user ids, and the records of image pulls. It has a task for each connection and each image pull.
//! [`Runtime::run_pleg`] is the one long-running future, and reports on the channel that it is given.
//!
//! It may not decide what to run or when to try again. Nor may a call to the runtime wait for the API server: only the
//! functions that are handed [`Objects`](keelet_model::objects::Objects) read from it, and they change nothing.

#![forbid(unsafe_code)]

mod concurrency;
mod config;
mod config_digest;
mod containers;
mod cri;
mod files;
mod health;
mod images;
mod inspect;
mod keys;
mod objects;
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

use std::{collections::BTreeMap, num::NonZero, sync::Arc, time::Duration};

use keelet_host::Bulkhead;
use keelet_model::{
    ContainerId, Failure, PodUid,
    event::EventSink,
    launch::{Queue, SubPaths},
    observation::RuntimeInfo,
};
use parking_lot::Mutex;

pub use self::{
    concurrency::OnQueue,
    config_digest::digest_config,
    objects::{read_env_sources, read_runtime_handler, watch_objects},
    pleg::FULL_LISTING,
    settings::{CredentialProviderPaths, Observer, RuntimeSettings, Swap},
    streams::ExecOutcome,
};
use self::{
    concurrency::{ConcurrencyLimit, StopLimits},
    images::{Providers, PullRecords, Pulls},
    rpc::Connection,
};

/// How long file work may take before its disk counts as hung.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// The container runtime and its image service. Clones share their connections and limits.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    settings: RuntimeSettings,
    sub_paths: Arc<dyn SubPaths>,
    events: EventSink,
    disk: Bulkhead,
    runtime: Connection,
    images: Connection,
    /// What the runtime last said of itself.
    info: Mutex<Option<Arc<RuntimeInfo>>>,
    set_ups: ConcurrencyLimit,
    /// Removals share these with the stops of sandboxes, and so queue behind those that deletions are waiting for.
    tear_downs: ConcurrencyLimit,
    stops: StopLimits,
    providers: Providers,
    pulls: Pulls,
    /// The images that each container mounts as volumes. Only its status has them, and they never change.
    mounted_images: Mutex<BTreeMap<ContainerId, Box<[String]>>>,
    /// `None` if pulls are not recorded.
    pull_records: Option<Arc<Mutex<PullRecords>>>,
}

impl Runtime {
    /// Connects to nothing yet. Fails only on bad settings: an endpoint, or the credential providers' configuration,
    /// which it reads.
    pub fn new(settings: RuntimeSettings, sub_paths: Arc<dyn SubPaths>, events: EventSink) -> Result<Self, Failure> {
        let image_endpoint = settings.image_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty());
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self(Arc::new(Shared {
            runtime: Connection::new(&settings.endpoint, &settings)?,
            images: Connection::new(image_endpoint.unwrap_or(&settings.endpoint), &settings)?,
            info: Mutex::default(),
            set_ups: ConcurrencyLimit::new(Queue::SandboxCreations, 2 * cores),
            tear_downs: ConcurrencyLimit::new(Queue::TearDowns, 4 * cores),
            stops: StopLimits::default(),
            disk: Bulkhead::new(1, DISK_TIMEOUT),
            providers: Providers::load(settings.credential_providers.as_ref())?,
            pulls: Pulls::new(&settings),
            mounted_images: Mutex::default(),
            pull_records: settings
                .record_pulls
                .then(|| Arc::new(Mutex::new(PullRecords::new(&settings.root_dir.image_manager())))),
            settings,
            sub_paths,
            events,
        })))
    }

    /// Runs file work for a pod. Each pod has one thread for it, so a disk that hangs costs no other pod anything.
    async fn on_disk<T: Send + 'static>(
        &self,
        pod: &PodUid,
        work: impl FnOnce(&RuntimeSettings) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.on_disk_for_node(&format!("the files of pod {pod}"), work).await
    }

    /// Runs file work that belongs to no one pod. Calls with the same `subject` take turns.
    async fn on_disk_for_node<T: Send + 'static>(
        &self,
        subject: &str,
        work: impl FnOnce(&RuntimeSettings) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let shared = Arc::clone(&self.0);
        self.0.disk.run(subject, subject, move || work(&shared.settings)).await?
    }
}
