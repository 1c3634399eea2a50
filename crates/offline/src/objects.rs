//! Answers from the open store for the pods in it, and from the API server otherwise.

use std::sync::Arc;

use async_trait::async_trait;
use keelet_model::{
    Failure, Pod, api,
    objects::{ObjectKey, Objects, Secret, ServiceLink, Token, Verb},
};
use serde_json::Value;

use crate::{
    OfflineStore,
    snapshot::{self, Needs},
};

impl OfflineStore {
    fn needs_of(&self, pod: &Pod) -> Option<Arc<Needs>> {
        self.open.lock().get(pod.uid()).cloned()
    }
}

#[async_trait]
impl Objects for OfflineStore {
    async fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        let Some(needs) = self.needs_of(pod) else { return self.live.config_map(pod, name).await };
        Ok(needs.config_maps.get(name).cloned())
    }

    async fn secret(&self, pod: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        let Some(needs) = self.needs_of(pod) else { return self.live.secret(pod, name).await };
        Ok(needs.secrets.get(name).cloned().map(Secret))
    }

    /// A stored token is given even if it has expired: most pods never use theirs, and need only the file.
    async fn token(&self, pod: &Pod, audiences: &[String], lifetime_seconds: Option<i64>) -> Result<Token, Failure> {
        let needs = self.needs_of(pod);
        match needs.iter().flat_map(|needs| &needs.tokens).find(|token| token.audiences == audiences) {
            Some(token) => Ok(Token { value: token.value.clone(), expires_at: token.expires_at }),
            None => self.live.token(pod, audiences, lifetime_seconds).await,
        }
    }

    async fn services(&self, pod: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        let Some(needs) = self.needs_of(pod) else { return self.live.services(pod).await };
        Ok(needs.services.iter().map(|service| Arc::new(service.into())).collect())
    }

    async fn runtime_handler(&self, pod: &Pod, class: &str) -> Result<Option<String>, Failure> {
        let Some(needs) = self.needs_of(pod) else { return self.live.runtime_handler(pod, class).await };
        Ok(needs.runtime_handler.clone())
    }

    async fn volume_claim(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        let Some(needs) = self.needs_of(pod) else { return self.live.volume_claim(pod, name).await };
        Ok(needs.volume_claims.get(name).cloned())
    }

    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        let stored = self.open.lock().values().find_map(|needs| needs.persistent_volumes.get(name).cloned());
        if stored.is_some() { Ok(stored) } else { self.live.persistent_volume(name).await }
    }

    async fn service_account(&self, pod: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        self.live.service_account(pod).await
    }

    async fn request(&self, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure> {
        let path = snapshot::path(key).filter(|_| matches!(verb, Verb::Get));
        let stored =
            path.and_then(|path| self.open.lock().values().find_map(|needs| needs.for_plugins.get(&path).cloned()));
        match stored {
            Some(object) => Ok(object),
            None => self.live.request(key, verb).await,
        }
    }
}
