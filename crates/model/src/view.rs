//! Read-only copies of the core's records, for the node API and the statistics.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;

use crate::{Pod, PodName, PodUid, api, launch::Volume, observation::Observation};

/// One pod as the core has it at one moment.
#[derive(Clone, Debug)]
pub struct PodView {
    /// Its source still has it.
    pub is_wanted: bool,
    /// Its containers are being stopped for good, or have been.
    pub is_ending: bool,
    pub pod: Pod,
    /// The UID under which the API server knows a static pod.
    pub mirror_uid: Option<PodUid>,
    pub status: Arc<api::PodStatus>,
    pub observation: Observation,
    /// The volumes that are set up, by name.
    pub volumes: BTreeMap<String, Volume>,
}

/// How the node API and the statistics ask the core for pods.
#[async_trait]
pub trait PodDirectory: Send + Sync {
    /// Every pod that the node has a record of, terminating and finished ones too.
    async fn pods(&self) -> Vec<PodView>;

    /// Of several pods with this name, the one that the API server shows.
    async fn pod(&self, name: &PodName) -> Option<PodView>;
}
