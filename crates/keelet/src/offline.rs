//! Joins the offline store to the API client and the Node object.

use std::{path::PathBuf, sync::Arc, time::Duration};

use keelet_api_client::ApiClient;
use keelet_config::{EXTENSIONS_FILE, StoreKey};
use keelet_host::layout::RootDir;
use keelet_model::{
    Failure, Peer, Pod, Source, api,
    node::{NodeObject, StoredPod},
    objects::Objects,
};
use keelet_offline::{Key, OfflineStore, Opened};
use keelet_retry::LogOnce;
use keelet_settings::AgentSettings;
use tokio::sync::watch;

use crate::sync_loop::CoreHandle;

/// The store can seem this much older than it is. Each note is one small write to the disk.
const CONTACT_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Offline {
    pub(crate) store: Arc<OfflineStore>,
    api_client: ApiClient,
    node: watch::Sender<Option<NodeObject>>,
}

impl Offline {
    /// `None` without `offlineStart`.
    pub(crate) fn new(
        settings: &AgentSettings,
        api_client: Option<&ApiClient>,
        live: Arc<dyn Objects>,
        node: &watch::Sender<Option<NodeObject>>,
    ) -> Result<Option<Self>, Failure> {
        let (Some(offline), Some(api_client)) = (&settings.extensions.offline_start, api_client) else {
            return Ok(None);
        };
        let key = read_key(&offline.key).map_err(|failure| failure.context(EXTENSIONS_FILE))?;
        let store = OfflineStore::new(RootDir::new(&settings.config.root_dir), key, &settings.node_name, live);
        Ok(Some(Self { store: Arc::new(store), api_client: api_client.clone(), node: node.clone() }))
    }

    pub(crate) async fn store(&self, pod: &Pod, status: &api::PodStatus) -> Result<(), Failure> {
        let node = self.node.borrow().clone().filter(|node| !node.is_stored);
        let (Some(node), Some(contact)) = (node, self.api_client.last_heartbeat()) else {
            return Err(Failure::away(Peer::ApiServer, "the node's lease has not been renewed yet"));
        };
        self.store.store(pod, status, &node, contact).await
    }

    /// Volumes need the Node's labels and attachments, so the stored Node stands in until the real one is read.
    pub(crate) async fn open(&self) -> Result<Vec<StoredPod>, Failure> {
        let Opened { pods, node } = self.store.open().await?;
        if self.node.borrow().is_none() {
            self.node.send_replace(node);
        }
        Ok(pods)
    }

    /// A heartbeat vouches for the stored pods only once this agent has checked them against the API server's.
    pub(crate) async fn note_contacts(self, core: CoreHandle) {
        let (mut noted, mut log) = (None, LogOnce::default());
        loop {
            let has_listed = core.ask(|core, _| !core.unsynced_sources().contains(&Source::Api)).await == Ok(true);
            tokio::time::sleep(CONTACT_PERIOD).await;
            let Some(contact) = self.api_client.last_heartbeat().filter(|at| has_listed && Some(*at) != noted) else {
                continue;
            };
            match self.store.note_contact(contact).await {
                Ok(()) => {
                    noted = Some(contact);
                    log.succeeded();
                }
                Err(failure) if log.failed(&failure) => tracing::warn!("the offline store is ageing: {failure}"),
                Err(_) => {}
            }
        }
    }
}

fn read_key(source: &StoreKey) -> Result<Key, Failure> {
    let (field, path) = match source {
        StoreKey::File(path) => ("offlineStart.keyFile", Some(path.clone())),
        StoreKey::Credential(name) => {
            let directory = std::env::var_os("CREDENTIALS_DIRECTORY");
            ("offlineStart.keyCredential", directory.map(|directory| PathBuf::from(directory).join(name)))
        }
    };
    let path =
        path.ok_or_else(|| Failure::failed("the service has no credentials: give it LoadCredential=").context(field))?;
    Key::read(&path).map_err(|error| Failure::failed(error).context(field))
}
