//! This node's pods: the watch, and the writes.

mod patch;

use std::collections::HashMap;

use http::{Method, StatusCode};
use keelet_model::{
    Failure, Pod, PodUid, Source, Timestamp, annotation, api,
    meta::{ObjectMeta, OwnerReference},
    node::{ApiPod, ObjectRef, PodUpdate},
    text::printable,
};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use crate::{
    ApiClient, PatchKind,
    answer::Answer,
    client::{Call, decode, encode, escape, namespaced},
    watch::{Change, Header},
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
        struct Stored {
            status: api::PodStatus,
        }
        let path = path_of(pod) + "/status";
        let call = Call::patch(&path, PatchKind::Strategic, &patch::status(&pod.uid, old, new)?)?;
        let Some(bytes) = unless_gone(self.call(&call).await?)? else { return Ok(None) };
        let resource_version = decode::<Header<'_>>(&bytes)?.metadata.resource_version;
        Ok(Some(Written { status: decode::<Stored>(&bytes)?.status, resource_version }))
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

#[derive(Default)]
struct Reader {
    first_seen: HashMap<PodUid, Timestamp>,
    listed: Vec<ApiPod>,
}

impl Reader {
    fn update(&mut self, change: Change<'_>) -> Option<PodUpdate> {
        match change {
            Change::Listing => self.listed = Vec::new(),
            Change::Failed(_) => {}
            Change::Item(object) => {
                let pod = self.read(object)?;
                self.listed.push(pod);
            }
            Change::Listed => {
                let mut pods = std::mem::take(&mut self.listed);
                pods.sort_by_key(|each| each.pod.meta().creation_timestamp.as_ref().map(|time| time.0));
                self.first_seen = pods.iter().filter_map(|each| self.first_seen.remove_entry(each.pod.uid())).collect();
                return Some(PodUpdate::Listed(pods));
            }
            Change::Put(object) => return self.read(object).map(PodUpdate::Changed),
            Change::Deleted(object) => {
                let last = self.read(object)?;
                self.first_seen.remove(last.pod.uid());
                return Some(PodUpdate::Deleted(last));
            }
        }
        None
    }

    fn read(&mut self, object: &[u8]) -> Option<ApiPod> {
        let report = |failure: &Failure| {
            let meta = decode::<Header<'_>>(object).unwrap_or_default().metadata;
            tracing::error!("{}", printable(&format!("ignoring pod {}/{}: {failure}", meta.namespace, meta.name)));
        };
        self.try_read(object).inspect_err(report).ok()
    }

    fn try_read(&mut self, object: &[u8]) -> Result<ApiPod, Failure> {
        let mut object: api::Pod = decode(object)?;
        let uid = PodUid::new(object.metadata.uid.as_deref().unwrap_or_default()).map_err(Failure::failed)?;
        let seen = self.first_seen.entry(uid).or_insert_with(Timestamp::now);
        let annotations = object.metadata.annotations.get_or_insert_default();
        annotations.insert(annotation::SOURCE.into(), Source::Api.as_str().into());
        annotations.insert(annotation::SEEN.into(), format!("{seen:.9}"));
        let mut status = Box::new(object.status.take().unwrap_or_default());
        // A decoded list has room to spare, and these elements are large.
        for list in [&mut status.container_statuses, &mut status.init_container_statuses].into_iter().flatten() {
            list.shrink_to_fit();
        }
        let pod = Pod::new(object).map_err(Failure::failed)?;
        Ok(ApiPod { pod: pod.with_extended_resource_claim(status.extended_resource_claim_status.as_ref()), status })
    }
}
