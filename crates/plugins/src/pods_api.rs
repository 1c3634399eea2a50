//! The Pods API, through which agents on the node learn of its pods without the API server.
//!
//! A watch compares the pods with what it has sent. So a slow client costs no memory and is never dropped, but it
//! may miss a state that a pod has passed through.

mod protobuf;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use keelet_model::{Failure, Pod, PodUid, api};
use prost::Message;
use tokio::sync::watch;
use tonic::Status;

use crate::{
    grpc::{self, Replies, Service},
    proto::pods::{self as wire, EventType},
};

/// A burst of work in the core leads to one comparison.
const SETTLING: Duration = Duration::from_millis(20);

/// The pods that the node's sources have.
#[async_trait]
pub trait LocalPods: Send + Sync {
    /// Waits, for a while at most, until the sources have been heard.
    async fn ready(&self) -> Result<(), Failure>;

    /// As they are now.
    async fn pods(&self) -> Result<Vec<LocalPod>, Failure>;

    /// It is marked whenever a pod may have changed.
    fn changes(&self) -> watch::Receiver<()>;
}

/// A pod, with the status that the node last gave it.
#[derive(Clone, Debug)]
pub struct LocalPod {
    /// Its spec.
    pub pod: Pod,
    /// `None` until there is one.
    pub status: Option<Arc<api::PodStatus>>,
}

pub(crate) struct PodsService(pub(crate) Arc<dyn LocalPods>);

type Pods = BTreeMap<PodUid, LocalPod>;

/// One client's `WatchPods`.
struct Watch {
    source: Arc<dyn LocalPods>,
    changes: watch::Receiver<()>,
    /// What the client will know once `unsent` is empty.
    known: Pods,
    unsent: VecDeque<(EventType, Option<LocalPod>)>,
}

#[async_trait]
impl Service for PodsService {
    async fn answer(&self, method: &str, request: Bytes) -> Result<Replies, Status> {
        self.0.ready().await.map_err(unavailable)?;
        match method {
            "/v1alpha1.Pods/ListPods" => {
                let pods = by_uid(&*self.0).await?.values().map(LocalPod::encode).collect::<Result<_, _>>()?;
                Ok(grpc::reply(&wire::ListPodsResponse { pods }))
            }
            "/v1alpha1.Pods/GetPod" => {
                let wire::GetPodRequest { pod_uid } = grpc::decode(request)?;
                let found = by_uid(&*self.0).await?.into_values().find(|each| each.pod.uid().as_str() == pod_uid);
                let found = found.ok_or_else(|| Status::not_found(format!("pod with UID {pod_uid} not found")))?;
                Ok(grpc::reply(&wire::GetPodResponse { pod: found.encode()? }))
            }
            "/v1alpha1.Pods/WatchPods" => {
                let (source, changes) = (self.0.clone(), self.0.changes());
                let mut watch = Watch { source, changes, known: Pods::new(), unsent: VecDeque::new() };
                watch.compare().await?;
                watch.unsent.push_back((EventType::InitialSyncComplete, None));
                Ok(futures::stream::try_unfold(watch, async |mut watch| Ok(Some((watch.next().await?, watch)))).boxed())
            }
            _ => Err(Status::unimplemented(format!("unknown method {method}"))),
        }
    }
}

impl Watch {
    async fn next(&mut self) -> Result<Vec<u8>, Status> {
        loop {
            if let Some((kind, pod)) = self.unsent.pop_front() {
                let pod = pod.as_ref().map(LocalPod::encode).transpose()?.unwrap_or_default();
                return Ok(wire::WatchPodsEvent { r#type: kind.into(), pod }.encode_to_vec());
            }
            self.changes.changed().await.map_err(|_| Status::unavailable("the agent is stopping"))?;
            tokio::time::sleep(SETTLING).await;
            self.changes.mark_unchanged();
            self.compare().await?;
        }
    }

    /// Deletions come first, since a new pod may have the name of an old one.
    async fn compare(&mut self) -> Result<(), Status> {
        let mut before = std::mem::replace(&mut self.known, by_uid(&*self.source).await?);
        let gone = before.extract_if(.., |uid, _| !self.known.contains_key(uid));
        self.unsent.extend(gone.map(|(_, pod)| (EventType::Deleted, Some(pod))));
        for (uid, now) in &self.known {
            match before.get(uid) {
                None => self.unsent.push_back((EventType::Added, Some(now.clone()))),
                Some(before) if !before.is_same(now) => self.unsent.push_back((EventType::Modified, Some(now.clone()))),
                Some(_) => {}
            }
        }
        Ok(())
    }
}

impl LocalPod {
    fn is_same(&self, other: &Self) -> bool {
        let address = |of: &Self| of.status.as_ref().map(Arc::as_ptr);
        self.pod == other.pod && (address(self) == address(other) || self.status == other.status)
    }

    fn encode(&self) -> Result<Vec<u8>, Status> {
        let json = serde_json::to_vec(&self.pod.to_object(self.status.as_deref().cloned()));
        let object =
            json.and_then(|json| serde_json::from_slice(&json)).map_err(|error| Status::internal(error.to_string()))?;
        Ok(protobuf::encode("Pod", &object))
    }
}

async fn by_uid(source: &dyn LocalPods) -> Result<Pods, Status> {
    Ok(source.pods().await.map_err(unavailable)?.into_iter().map(|each| (each.pod.uid().clone(), each)).collect())
}

fn unavailable(failure: Failure) -> Status {
    Status::unavailable(failure.message)
}
