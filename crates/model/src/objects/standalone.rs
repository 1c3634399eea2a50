//! A standalone node is said in one way: whatever would reach the API server is `None`.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use super::{ObjectKey, Objects, Secret, ServiceLink, Token, Verb};
use crate::{Failure, Pod, api};

/// The client, or else the failure of every call that needs one. `what` completes "cannot reach …".
pub fn unless_standalone<'a, T>(client: &'a Option<T>, what: &str) -> Result<&'a T, Failure> {
    let standalone =
        || Failure::failed(format_args!("cannot reach {what}: the node is standalone, with no API server"));
    client.as_ref().ok_or_else(standalone)
}

/// `None` has no Services, and fails for anything else.
#[async_trait]
impl<T: Objects> Objects for Option<T> {
    async fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        unless_standalone(self, "a ConfigMap")?.config_map(pod, name).await
    }

    async fn secret(&self, pod: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        unless_standalone(self, "a Secret")?.secret(pod, name).await
    }

    async fn token(&self, pod: &Pod, audiences: &[String], lifetime_seconds: Option<i64>) -> Result<Token, Failure> {
        unless_standalone(self, "a token")?.token(pod, audiences, lifetime_seconds).await
    }

    async fn services(&self, pod: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        match self {
            Some(objects) => objects.services(pod).await,
            None => Ok(Vec::new()),
        }
    }

    async fn runtime_handler(&self, pod: &Pod, class: &str) -> Result<Option<String>, Failure> {
        unless_standalone(self, "a RuntimeClass")?.runtime_handler(pod, class).await
    }

    async fn volume_claim(&self, pod: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        unless_standalone(self, "a PersistentVolumeClaim")?.volume_claim(pod, name).await
    }

    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        unless_standalone(self, "a PersistentVolume")?.persistent_volume(name).await
    }

    async fn service_account(&self, pod: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        unless_standalone(self, "a ServiceAccount")?.service_account(pod).await
    }

    async fn request(&self, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure> {
        unless_standalone(self, "an object that a plugin needs")?.request(key, verb).await
    }
}
