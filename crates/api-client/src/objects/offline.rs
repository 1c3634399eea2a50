//! Standalone mode: there is no API server to ask.

use std::sync::Arc;

use async_trait::async_trait;
use keelet_model::{
    Failure, Pod, api,
    objects::{ObjectKey, Objects, Secret, ServiceLink, Token, Verb},
};
use serde_json::Value;

/// It has no services, and fails for anything else.
#[derive(Clone, Copy, Debug)]
pub struct Offline;

fn refuse<T>(kind: &str, name: &str) -> Result<T, Failure> {
    Err(Failure::failed(format!("cannot get {kind} {name:?}: the node is standalone, with no API server")))
}

#[async_trait]
impl Objects for Offline {
    async fn config_map(&self, _: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        refuse("configmap", name)
    }

    async fn secret(&self, _: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        refuse("secret", name)
    }

    async fn token(&self, pod: &Pod, _: &[String], _: Option<i64>) -> Result<Token, Failure> {
        refuse("a token for pod", pod.name())
    }

    async fn services(&self, _: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        Ok(Vec::new())
    }

    async fn runtime_handler(&self, _: &Pod, class: &str) -> Result<Option<String>, Failure> {
        refuse("RuntimeClass", class)
    }

    async fn volume_claim(&self, _: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        refuse("PersistentVolumeClaim", name)
    }

    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        refuse("PersistentVolume", name)
    }

    async fn service_account(&self, pod: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        refuse("the service account of pod", pod.name())
    }

    async fn request(&self, key: ObjectKey<'_>, _: Verb<'_>) -> Result<Option<Value>, Failure> {
        Err(Failure::failed(format!("cannot reach {key:?}: the node is standalone, with no API server")))
    }
}
