//! The objects that pods refer to.

mod cache;
mod direct;
mod services;
mod tokens;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use keelet_model::{
    Failure, Pod, PodUid, api,
    objects::{Dependency, ObjectKey, Objects, Secret, ServiceLink, Token, Verb},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc;

use self::{
    cache::{Cache, Freshness, Kind},
    direct::Direct,
    services::Services,
    tokens::Tokens,
};
use crate::{
    ApiClient,
    client::{escape, namespaced},
};

/// Takes each change, with a pod that it concerns.
pub(crate) type Changes = mpsc::UnboundedSender<(PodUid, Dependency)>;

pub struct ObjectManager {
    api_client: ApiClient,
    cache: Cache,
    direct: Direct,
    tokens: Tokens,
    services: Services,
}

impl ObjectManager {
    /// `changed` gets each object that has changed and each token that is due, by pod. Call it within the runtime.
    pub fn new(api_client: ApiClient, changed: Changes) -> Self {
        let (cache, tokens) = (Cache::new(api_client.clone(), changed.clone()), Tokens::new(changed));
        Self { services: Services::new(api_client.clone()), api_client, cache, direct: Direct::default(), tokens }
    }

    /// Sets how often an object that cannot be watched is read again. The default is a minute.
    pub fn polling_every(self, period: Duration) -> Self {
        Self { cache: self.cache.polling_every(period), ..self }
    }

    /// Ends the pod's subscriptions, and forgets its tokens and every object that no other pod uses.
    pub fn release(&self, pod: &PodUid) {
        self.cache.release(pod);
        self.tokens.release(pod);
    }
}

#[derive(Deserialize)]
struct RuntimeClass {
    handler: String,
}

impl Kind for RuntimeClass {}

impl Kind for api::ConfigMap {
    fn freshness(&self) -> Freshness {
        if self.immutable == Some(true) { Freshness::Immutable } else { Freshness::Watched }
    }
}

impl Kind for api::Secret {
    fn freshness(&self) -> Freshness {
        if self.immutable == Some(true) { Freshness::Immutable } else { Freshness::Watched }
    }
}

/// A node may read a claim, but not watch one.
impl Kind for api::PersistentVolumeClaim {
    const WHILE_ABSENT: Freshness = Freshness::Awaited;

    fn freshness(&self) -> Freshness {
        let phase = self.status.as_ref().and_then(|status| status.phase.as_deref());
        if phase == Some("Bound") { Freshness::Polled } else { Freshness::Awaited }
    }
}

pub(crate) fn service_account_path(pod: &Pod) -> String {
    let name = pod.spec().service_account_name.as_deref().filter(|name| !name.is_empty());
    namespaced(pod.namespace(), "serviceaccounts", name.unwrap_or("default"))
}

#[async_trait]
impl Objects for ObjectManager {
    async fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        let path = namespaced(pod.namespace(), "configmaps", name);
        self.cache.read(pod.uid(), &path, Dependency::ConfigMap(name.into())).await
    }

    async fn secret(&self, pod: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        let path = namespaced(pod.namespace(), "secrets", name);
        Ok(self.cache.read(pod.uid(), &path, Dependency::Secret(name.into())).await?.map(Secret))
    }

    async fn token(&self, pod: &Pod, audiences: &[String], lifetime_seconds: Option<i64>) -> Result<Token, Failure> {
        self.tokens.get(&self.api_client, pod, audiences, lifetime_seconds).await
    }

    async fn services(&self, pod: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        self.services.of(pod).await
    }

    async fn runtime_handler(&self, pod: &Pod, class: &str) -> Result<Option<String>, Failure> {
        let path = format!("/apis/node.k8s.io/v1/runtimeclasses/{}", escape(class));
        let class = self.cache.read::<RuntimeClass>(pod.uid(), &path, Dependency::RuntimeClass).await?;
        Ok(class.map(|class| class.handler.clone()))
    }

    async fn volume_claim(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        let path = namespaced(pod.namespace(), "persistentvolumeclaims", name);
        self.cache.read(pod.uid(), &path, Dependency::VolumeClaim(name.into())).await
    }

    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        Ok(self.api_client.get(&format!("/api/v1/persistentvolumes/{}", escape(name))).await?.map(Arc::new))
    }

    async fn service_account(&self, pod: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        Ok(self.api_client.get(&service_account_path(pod)).await?.map(Arc::new))
    }

    async fn request(&self, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure> {
        self.direct.request(&self.api_client, key, verb).await
    }
}
