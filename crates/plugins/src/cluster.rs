//! Typed reads and patches of API objects, through [`Objects`].

use keelet_model::{
    Failure,
    objects::{ObjectKey, Objects, Verb},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// `None` if there is no such object.
pub(crate) async fn read<T: DeserializeOwned>(objects: &dyn Objects, key: ObjectKey<'_>) -> Result<Option<T>, Failure> {
    let object = objects.request(key, Verb::Get).await?.map(serde_json::from_value).transpose();
    object.map_err(|error| Failure::failed(format_args!("cannot decode {key:?}: {error}")))
}

/// Sends a JSON merge patch, and returns the patched object.
pub(crate) async fn patch(objects: &dyn Objects, key: ObjectKey<'_>, patch: &Value) -> Result<Value, Failure> {
    Ok(objects.request(key, Verb::Patch(patch)).await?.unwrap_or_default())
}
