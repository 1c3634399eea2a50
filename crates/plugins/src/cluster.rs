//! The little that plugins need of the API server.

use async_trait::async_trait;
use keelet_api_client::{ApiClient, PatchKind};
use keelet_model::Failure;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Objects by path. [`ApiClient`] implements it.
#[async_trait]
pub trait Api: Send + Sync {
    /// `None` if there is no such object.
    async fn get(&self, path: &str) -> Result<Option<Value>, Failure>;

    /// Posts to a collection. An object that exists already is a failure.
    async fn create(&self, path: &str, object: &Value) -> Result<(), Failure>;

    /// Sends a JSON merge patch, and returns the result. An absent object is a failure.
    async fn merge(&self, path: &str, patch: &Value) -> Result<Value, Failure>;

    /// An absent object is a success.
    async fn delete(&self, path: &str) -> Result<(), Failure>;
}

pub(crate) async fn read<T: DeserializeOwned>(api: &dyn Api, path: &str) -> Result<Option<T>, Failure> {
    let object = api.get(path).await?.map(serde_json::from_value).transpose();
    object.map_err(|error| Failure::failed(format_args!("cannot decode {path}: {error}")))
}

#[async_trait]
impl Api for ApiClient {
    async fn get(&self, path: &str) -> Result<Option<Value>, Failure> {
        ApiClient::get(self, path).await
    }

    async fn create(&self, path: &str, object: &Value) -> Result<(), Failure> {
        let created: Option<Value> = ApiClient::create(self, path, object).await?;
        created.map(drop).ok_or_else(|| Failure::failed(format_args!("the object in {path} already exists")))
    }

    async fn merge(&self, path: &str, patch: &Value) -> Result<Value, Failure> {
        let patched = self.patch(path, PatchKind::Merge, patch).await?;
        patched.ok_or_else(|| Failure::failed(format_args!("{path} not found")))
    }

    async fn delete(&self, path: &str) -> Result<(), Failure> {
        ApiClient::delete(self, path).await
    }
}

/// Stands in for the API server of a node that has none.
pub(crate) struct Standalone;

fn no_server<T>(path: &str) -> Result<T, Failure> {
    Err(Failure::failed(format_args!("{path} is out of reach: this node runs without an API server")))
}

#[async_trait]
impl Api for Standalone {
    async fn get(&self, path: &str) -> Result<Option<Value>, Failure> {
        no_server(path)
    }

    async fn create(&self, path: &str, _: &Value) -> Result<(), Failure> {
        no_server(path)
    }

    async fn merge(&self, path: &str, _: &Value) -> Result<Value, Failure> {
        no_server(path)
    }

    async fn delete(&self, path: &str) -> Result<(), Failure> {
        no_server(path)
    }
}
