//! Calls by URL path. The generic methods only encode and decode.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, StatusCode};
use keelet_model::{Failure, FailureKind, Timestamp, text};
use keelet_net::Limiter;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::watch, time};

use crate::{
    ApiClientSettings,
    credentials::Credentials,
    kubeconfig::Endpoint,
    transport::{Reply, Transport},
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
    transport: Transport,
    ordinary: Limiter,
    reviews: Limiter,
    /// Each ordinary call holds a receiver while it is under way.
    busy: watch::Sender<()>,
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

/// Which rate limit a call counts against.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Ordinary,
    /// Strangers can cause these, so they have a limit of their own.
    Review,
    /// For callers that pace themselves: heartbeats, watches and events.
    Exempt,
}

pub(crate) struct Call<'a> {
    pub(crate) method: Method,
    pub(crate) path: &'a str,
    pub(crate) content_type: &'static str,
    pub(crate) body: Bytes,
    lane: Lane,
    timeout: Duration,
}

/// The server's whole answer, whatever its code.
pub(crate) struct Answer {
    pub(crate) code: StatusCode,
    body: Vec<u8>,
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
}

impl<'a> Call<'a> {
    pub(crate) fn new(method: Method, path: &'a str, body: Vec<u8>) -> Self {
        let content_type = "application/json";
        Self { method, path, content_type, body: body.into(), lane: Lane::Ordinary, timeout: TIMEOUT }
    }

    pub(crate) fn get(path: &'a str) -> Self {
        Self::new(Method::GET, path, Vec::new())
    }

    pub(crate) fn post(path: &'a str, body: &impl Serialize) -> Result<Self, Failure> {
        Ok(Self::new(Method::POST, path, encode(body)?))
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

    pub(crate) fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl Answer {
    pub(crate) async fn read(mut reply: Reply) -> Result<Self, Failure> {
        Ok(Self { code: reply.code, body: reply.rest().await? })
    }

    pub(crate) fn success(self) -> Result<Vec<u8>, Failure> {
        if self.code.is_success() { Ok(self.body) } else { Err(self.failure()) }
    }

    /// `None` if the code is the one that the caller expects.
    pub(crate) fn unless(self, code: StatusCode) -> Result<Option<Vec<u8>>, Failure> {
        if self.code == code { Ok(None) } else { self.success().map(Some) }
    }

    pub(crate) fn failure(&self) -> Failure {
        #[derive(Deserialize)]
        struct Status {
            message: String,
        }
        let kind = match self.code.as_u16() {
            429 | 502 | 503 => FailureKind::Unavailable,
            504 => FailureKind::Unknown,
            _ => FailureKind::Failed,
        };
        match decode::<Status>(&self.body) {
            Ok(status) => Failure::new(kind, text::printable(text::truncate(&status.message, 2048))),
            Err(_) => Failure::new(kind, format!("the API server answered {}", self.code)),
        }
    }
}

impl ApiClient {
    pub(crate) fn assemble(settings: ApiClientSettings, endpoint: Endpoint, credentials: Credentials) -> Self {
        let limiter = || Limiter::new(settings.qps, settings.burst);
        let (ordinary, reviews, busy) = (limiter(), limiter(), watch::Sender::new(()));
        Self(Arc::new(Shared { transport: Transport::new(endpoint), credentials, settings, ordinary, reviews, busy }))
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
            if answer.code != StatusCode::FORBIDDEN {
                return Ok(answer);
            }
            time::sleep(Duration::from_millis(pause)).await;
        }
        self.call(call).await
    }

    pub(crate) async fn call(&self, call: &Call<'_>) -> Result<Answer, Failure> {
        let _busy = matches!(call.lane, Lane::Ordinary).then(|| self.0.busy.subscribe());
        match call.lane {
            Lane::Ordinary => self.0.ordinary.admit().await,
            Lane::Review => self.0.reviews.admit().await,
            Lane::Exempt => {}
        }
        // Boxed, so that the future of every caller stays small.
        let exchange = Box::pin(async { Answer::read(self.open(call).await?).await });
        time::timeout(call.timeout, exchange).await.unwrap_or_else(|_| {
            self.0.transport.suspect();
            Err(Failure::unknown(format!("the API server did not answer within {}", text::duration(call.timeout))))
        })
    }

    /// Returns once the answer's head has come.
    pub(crate) async fn open(&self, call: &Call<'_>) -> Result<Reply, Failure> {
        let Shared { credentials, transport, settings, .. } = &*self.0;
        let proof = credentials.current().await?;
        let began = Instant::now();
        let reply = transport.send(call, &proof).await;
        let code = reply.as_ref().ok().map(|reply| reply.code.as_u16());
        if code == Some(401) {
            credentials.refused();
        }
        if let Some(observer) = &settings.observer {
            observer(Observed {
                verb: call.method.as_str(),
                code,
                host: transport.authority(),
                duration: began.elapsed(),
            });
        }
        reply
    }

    /// Waits until no ordinary call is under way.
    pub(crate) async fn idle(&self) {
        self.0.busy.closed().await;
    }
}
