//! This node's pods: the watch, and the writes.

mod patch;
mod reader;

use http::{Method, StatusCode};
use keelet_model::{
    Failure, Pod, annotation, api,
    meta::{ObjectMeta, OwnerReference},
    node::{ObjectRef, PodUpdate},
};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use self::reader::Reader;
use crate::{
    ApiClient, PatchKind,
    answer::Answer,
    client::{Call, decode, encode, escape, namespaced},
    watch::{Change, Metadata},
};

/// A pod's status as the server stored it.
#[derive(Clone, Debug, PartialEq)]
pub struct Written {
    pub status: api::PodStatus,
    pub resource_version: String,
}

impl ApiClient {
    /// Reports this node's pods until the receiver is dropped.
    pub async fn watch_pods(&self, tx: mpsc::UnboundedSender<PodUpdate>) {
        let mut reader = Reader::default();
        let mut sink = |change: Change<'_>| {
            if let Some(update) = reader.update(change) {
                let _ = tx.send(update);
            }
        };
        let selector = format!("spec.nodeName%3D{}", escape(self.node_name()));
        tokio::select! {
            () = self.follow("/api/v1/pods", &selector, &mut sink) => {}
            () = tx.closed() => {}
        }
    }

    /// Makes all that the node owns of the status equal to `new`, whatever the server holds. `old` only tells which of
    /// others' conditions the caller means to change. `None` if the object is gone or has another UID.
    pub async fn patch_status(
        &self,
        pod: &ObjectRef,
        old: &api::PodStatus,
        new: &api::PodStatus,
    ) -> Result<Option<Written>, Failure> {
        #[derive(Deserialize)]
        struct Stored<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
            status: api::PodStatus,
        }
        let path = path_of(pod) + "/status";
        let call = Call::patch(&path, PatchKind::Strategic, &patch::status(&pod.uid, old, new)?)?;
        let Some(bytes) = unless_gone(self.call(&call).await?)? else { return Ok(None) };
        let Stored { metadata, status } = decode(&bytes)?;
        Ok(Some(Written { status, resource_version: metadata.resource_version }))
    }

    /// Removes the object at once. One that is gone, or has another UID, is a success.
    pub async fn delete_pod(&self, pod: &ObjectRef) -> Result<(), Failure> {
        let options = encode(&json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}))?;
        unless_gone(self.call(&Call::new(Method::DELETE, &path_of(pod), options)).await?).map(drop)
    }

    /// Shows a static pod in the API. A pod of that name that already exists is a success.
    pub async fn create_mirror(&self, pod: &Pod, node_uid: &str) -> Result<(), Failure> {
        let mut mirror = pod.to_object(None);
        let mut annotations = mirror.metadata.annotations.unwrap_or_default();
        let hash = pod.annotation(annotation::HASH).unwrap_or(pod.uid().as_str());
        annotations.insert(annotation::MIRROR.into(), hash.into());
        mirror.metadata = ObjectMeta {
            annotations: Some(annotations),
            owner_references: Some(vec![OwnerReference { controller: Some(true), ..self.as_owner(node_uid) }]),
            uid: None,
            resource_version: None,
            ..mirror.metadata
        };
        let path = format!("/api/v1/namespaces/{}/pods", escape(pod.namespace()));
        self.call(&Call::post(&path, &mirror)?).await?.unless(StatusCode::CONFLICT).map(drop)
    }

    pub(crate) fn as_owner(&self, node_uid: &str) -> OwnerReference {
        let (name, uid) = (self.node_name().into(), node_uid.into());
        OwnerReference { api_version: "v1".into(), kind: "Node".into(), name, uid, ..OwnerReference::default() }
    }
}

fn path_of(pod: &ObjectRef) -> String {
    namespaced(&pod.name.namespace, "pods", &pod.name.name)
}

/// `None` if the pod is gone, or its name now belongs to another, here or on another node.
fn unless_gone(answer: Answer) -> Result<Option<Vec<u8>>, Failure> {
    let says = |code, words: &str| answer.is(code) && answer.failure().message.contains(words);
    let gone = answer.is_object_missing()
        || says(StatusCode::CONFLICT, "UID in ")
        || says(StatusCode::UNPROCESSABLE_ENTITY, "metadata.uid")
        || says(StatusCode::FORBIDDEN, "spec.nodeName set to itself");
    if gone { Ok(None) } else { answer.success().map(Some) }
}
