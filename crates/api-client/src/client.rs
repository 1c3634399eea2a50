//! Calls by URL path. The generic methods only encode and decode.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, StatusCode};
use keelet_model::{Failure, Peer, Timestamp};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time;

use crate::{
    ApiClientSettings, answer::Answer, credentials::Credentials, exchange::Lanes, kubeconfig::Endpoint, protobuf,
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The pauses after a 403, in milliseconds. The Node authorizer learns of a pod at about the same time as the node.
const AUTHORIZER_PAUSES: [u64; 7] = [2, 5, 10, 20, 40, 80, 160];

/// The way to the API server. Clones share connections, credentials and the rate limit.
///
/// A path is such as `/api/v1/nodes/name`; pass names through [`escape`]. A path with an empty or dotted segment is
/// refused.
#[derive(Clone)]
pub struct ApiClient(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) settings: ApiClientSettings,
    pub(crate) credentials: Credentials,
    pub(crate) lanes: Lanes,
    pub(crate) last_heartbeat: parking_lot::Mutex<Option<keelet_model::Timestamp>>,
}

/// How the server applies a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchKind {
    Json,
    Merge,
    Strategic,
}

/// One request, for the `rest_client` metrics.
#[derive(Clone, Copy, Debug)]
pub struct Observed<'a> {
    pub verb: &'a str,
    /// `None` if no answer came.
    pub code: Option<u16>,
    pub host: &'a str,
    pub duration: Duration,
}

/// Called after each request.
pub type Observer = Arc<dyn Fn(Observed<'_>) + Send + Sync>;

/// Whom a request is for, which decides what it shares with others and what it waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// For a pod or a plugin. It counts against `kubeAPIQPS`.
    Ordinary,
    /// For a caller of the node API. Strangers can cause these, so they have a rate limit of their own.
    Review,
    /// A watch, or a page of the list before it.
    Watch,
    /// The event writer has its own rate limit.
    Event,
    /// The lease and the Node's status. They have no rate limit, and their own connection, resolver and descriptors.
    Heartbeat,
}

/// The form in which an answer is asked for. The server may send plain JSON all the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    Json,
    /// Only for the kinds that `protobuf` knows.
    Protobuf,
}

pub(crate) struct Call<'a> {
    pub(crate) accept: Encoding,
    /// Not for a watch, which is read as it comes.
    pub(crate) accepts_gzip: bool,
    pub(crate) method: Method,
    pub(crate) path: &'a str,
    pub(crate) content_type: &'static str,
    pub(crate) body: Bytes,
    pub(crate) lane: Lane,
    pub(crate) timeout: Duration,
}

/// Makes a name safe as one path segment or query value.
pub fn escape(name: &str) -> impl fmt::Display {
    const SPECIAL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(name, SPECIAL)
}

pub(crate) fn namespaced(namespace: &str, resource: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{}/{resource}/{}", escape(namespace), escape(name))
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, Failure> {
    serde_json::to_vec(value).map_err(|error| Failure::failed(format!("cannot encode the request: {error}")))
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(bytes).map_err(undecodable)
}

/// Gives the place only: the decoder's own message can quote a secret value.
fn undecodable(error: serde_json::Error) -> Failure {
    let (kind, column) = (error.classify(), error.column());
    Failure::failed(format!("cannot decode the API server's answer: {kind:?} error at column {column}"))
        .with_peer(Peer::ApiServer)
}

impl<'a> Call<'a> {
    pub(crate) fn new(method: Method, path: &'a str, body: Vec<u8>) -> Self {
        let (accept, content_type) = (Encoding::Json, "application/json");
        let (lane, timeout) = (Lane::Ordinary, TIMEOUT);
        Self { accept, accepts_gzip: false, method, path, content_type, body: body.into(), lane, timeout }
    }

    pub(crate) fn get(path: &'a str) -> Self {
        Self::new(Method::GET, path, Vec::new())
    }

    pub(crate) fn post(path: &'a str, body: &impl Serialize) -> Result<Self, Failure> {
        Ok(Self::new(Method::POST, path, encode(body)?))
    }

    pub(crate) fn put_protobuf(path: &'a str, body: Vec<u8>) -> Self {
        Self { content_type: protobuf::MEDIA_TYPE, ..Self::new(Method::PUT, path, body) }.accepting(Encoding::Protobuf)
    }

    pub(crate) fn patch(path: &'a str, kind: PatchKind, body: &impl Serialize) -> Result<Self, Failure> {
        let content_type = match kind {
            PatchKind::Json => "application/json-patch+json",
            PatchKind::Merge => "application/merge-patch+json",
            PatchKind::Strategic => "application/strategic-merge-patch+json",
        };
        Ok(Self { content_type, ..Self::new(Method::PATCH, path, encode(body)?) })
    }

    pub(crate) fn lane(self, lane: Lane) -> Self {
        Self { lane, ..self }
    }

    pub(crate) fn accepting(self, accept: Encoding) -> Self {
        Self { accept, ..self }
    }

    pub(crate) fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl ApiClient {
    pub(crate) fn assemble(settings: ApiClientSettings, endpoint: Endpoint, credentials: Credentials) -> Self {
        Self(Arc::new(Shared {
            lanes: Lanes::new(&settings, endpoint),
            credentials,
            settings,
            last_heartbeat: Default::default(),
        }))
    }

    /// The name of this node's Node object.
    pub fn node_name(&self) -> &str {
        &self.0.settings.node_name
    }

    /// When the client certificate in use expires, if there is one.
    pub fn client_certificate_expiry(&self) -> Option<Timestamp> {
        self.0.credentials.identity().map(|identity| identity.not_after)
    }

    /// `None` if there is no such object. A 403 is retried for a moment, since the Node authorizer's often passes.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        self.get_bytes(path).await?.as_deref().map(decode).transpose()
    }

    /// Posts to a collection. `None` if the object already exists.
    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &impl Serialize) -> Result<Option<T>, Failure> {
        self.write(Call::post(path, object)?, StatusCode::CONFLICT).await?.as_deref().map(decode).transpose()
    }

    /// `None` if there is no such object.
    pub async fn patch<T: DeserializeOwned>(
        &self,
        path: &str,
        kind: PatchKind,
        patch: &impl Serialize,
    ) -> Result<Option<T>, Failure> {
        self.write(Call::patch(path, kind, patch)?, StatusCode::NOT_FOUND).await?.as_deref().map(decode).transpose()
    }

    /// Replaces an object. `None` if someone else changed it first: read it again.
    pub async fn update<T: DeserializeOwned>(&self, path: &str, object: &impl Serialize) -> Result<Option<T>, Failure> {
        let call = Call::new(Method::PUT, path, encode(object)?);
        self.write(call, StatusCode::CONFLICT).await?.as_deref().map(decode).transpose()
    }

    /// An object that is already gone is a success.
    pub async fn delete(&self, path: &str) -> Result<(), Failure> {
        self.write(Call::new(Method::DELETE, path, Vec::new()), StatusCode::NOT_FOUND).await.map(drop)
    }

    pub(crate) async fn get_bytes(&self, path: &str) -> Result<Option<Vec<u8>>, Failure> {
        self.call_once_authorized(&Call::get(path)).await?.unless(StatusCode::NOT_FOUND)
    }

    async fn write(&self, call: Call<'_>, expected: StatusCode) -> Result<Option<Vec<u8>>, Failure> {
        self.call(&call).await?.unless(expected)
    }

    /// For a call that the Node authorizer allows only once it has seen the pod.
    pub(crate) async fn call_once_authorized(&self, call: &Call<'_>) -> Result<Answer, Failure> {
        for pause in AUTHORIZER_PAUSES {
            let answer = self.call(call).await?;
            if !answer.is(StatusCode::FORBIDDEN) {
                return Ok(answer);
            }
            time::sleep(Duration::from_millis(pause)).await;
        }
        self.call(call).await
    }
}
