//! A small pool of connections to one server.

mod dial;
pub(crate) mod proxy;
pub(crate) mod tls;

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use keelet_model::{Failure, KUBERNETES_VERSION};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::dial::Sender;
use crate::{certificates::Identity, client::Call, credentials::Proof, kubeconfig::Endpoint};

/// The most bytes of one answer, or of one event of a watch.
pub(crate) const LARGEST_ANSWER: usize = 128 << 20;
/// For this long after an attempt to connect has failed, callers share its failure.
const REDIAL_PAUSE: Duration = Duration::from_millis(200);
const SPARE_CONNECTIONS: usize = 4;

pub(crate) struct Transport {
    endpoint: Endpoint,
    pool: Mutex<Pool>,
    /// Held while connecting. It keeps the last attempt's failure.
    dialing: tokio::sync::Mutex<Option<(Instant, Failure)>>,
}

#[derive(Default)]
struct Pool {
    /// The client certificate with which the connections were made.
    identity: Option<Arc<Identity>>,
    connections: Vec<Connection>,
}

struct Connection {
    sender: Sender,
    /// Each request holds a receiver, which counts it, and tells a watch when the connection has left the pool.
    users: watch::Sender<()>,
}

type Sent = (BoxFuture<'static, hyper::Result<Response<Incoming>>>, watch::Receiver<()>);

/// An answer whose body is still to be read.
pub(crate) struct Reply {
    pub(crate) code: StatusCode,
    body: Incoming,
    connection: watch::Receiver<()>,
}

impl Transport {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, pool: Mutex::default(), dialing: tokio::sync::Mutex::default() }
    }

    pub(crate) fn authority(&self) -> &str {
        self.endpoint.server.authority()
    }

    pub(crate) async fn send(&self, call: &Call<'_>, proof: &Proof) -> Result<Reply, Failure> {
        let (response, connection) = match self.start_pooled(call, proof)? {
            Some(sent) => sent,
            None => Box::pin(self.start_anew(call, proof)).await?,
        };
        let (head, body) = response.await.map_err(lost)?.into_parts();
        Ok(Reply { code: head.status, body, connection })
    }

    /// After a timeout. HTTP/1 has no pings to tell a dead connection from a quiet watch, so all such are replaced.
    pub(crate) fn suspect(&self) {
        self.pool.lock().connections.retain(|connection| matches!(connection.sender, Sender::Http2(..)));
    }

    fn start_pooled(&self, call: &Call<'_>, proof: &Proof) -> Result<Option<Sent>, Failure> {
        let mut pool = self.pool.lock();
        if pool.identity != proof.identity {
            *pool = Pool { identity: proof.identity.clone(), connections: Vec::new() };
        }
        let mut spare = 0;
        pool.connections.retain(|connection| {
            let idle = connection.users.is_closed();
            spare += usize::from(idle);
            !connection.sender.is_closed() && (!idle || spare <= SPARE_CONNECTIONS)
        });
        let free = pool.connections.iter_mut().find(|each| each.users.receiver_count() < each.sender.capacity());
        free.map(|connection| self.start(connection, call, proof)).transpose()
    }

    async fn start_anew(&self, call: &Call<'_>, proof: &Proof) -> Result<Sent, Failure> {
        let mut last = self.dialing.lock().await;
        if let Some(sent) = self.start_pooled(call, proof)? {
            return Ok(sent);
        }
        if let Some((_, failure)) = last.as_ref().filter(|(at, _)| at.elapsed() < REDIAL_PAUSE) {
            return Err(failure.clone());
        }
        match dial::connect(&self.endpoint, proof.identity.as_deref()).await {
            Ok(sender) => {
                if last.take().is_some() {
                    tracing::info!("connected to the API server at {}", self.authority());
                }
                let mut connection = Connection { sender, users: watch::Sender::new(()) };
                let sent = self.start(&mut connection, call, proof);
                let mut pool = self.pool.lock();
                if pool.identity == proof.identity {
                    pool.connections.push(connection);
                }
                sent
            }
            Err(cause) => {
                let failure =
                    Failure::unavailable(format!("cannot reach the API server at {}: {cause}", self.authority()));
                if last.as_ref().is_none_or(|(_, before)| *before != failure) {
                    tracing::warn!("{failure}");
                }
                *last = Some((Instant::now(), failure.clone()));
                Err(failure)
            }
        }
    }

    fn start(&self, connection: &mut Connection, call: &Call<'_>, proof: &Proof) -> Result<Sent, Failure> {
        let route = call.path.split('?').next().unwrap_or_default();
        if route.split('/').skip(1).any(|segment| matches!(segment, "" | "." | "..")) {
            return Err(Failure::failed(format!("{route:?} does not name an API object")));
        }
        let (authority, prefix, path) = (self.authority(), self.endpoint.prefix(), call.path);
        let mut request = match connection.sender {
            Sender::Http2(..) => Request::builder().uri(format!("https://{authority}{prefix}{path}")),
            Sender::Http1(_) => Request::builder().uri(format!("{prefix}{path}")).header(header::HOST, authority),
        };
        request = request
            .method(call.method.clone())
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, format!("kubelet/{KUBERNETES_VERSION} (linux)"));
        if !call.body.is_empty() {
            request = request.header(header::CONTENT_TYPE, call.content_type);
        }
        if let Some(authorization) = &proof.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.body(Full::new(call.body.clone()));
        let request = request.map_err(|error| Failure::failed(format!("cannot ask for {route:?}: {error}")))?;
        Ok((connection.sender.send(request), connection.users.subscribe()))
    }
}

impl Reply {
    pub(crate) async fn rest(&mut self) -> Result<Vec<u8>, Failure> {
        let announced = usize::try_from(self.body.size_hint().lower()).unwrap_or_default();
        let mut bytes = Vec::with_capacity(announced.min(1 << 20));
        while let Some(chunk) = next_chunk(&mut self.body).await? {
            append(&mut bytes, &chunk)?;
        }
        Ok(bytes)
    }

    /// More of a watch. It also ends when its connection is retired, so that it resumes with current credentials.
    pub(crate) async fn more(&mut self) -> Result<Option<Bytes>, Failure> {
        tokio::select! {
            biased;
            chunk = next_chunk(&mut self.body) => chunk,
            _ = self.connection.changed() => Ok(None),
        }
    }
}

pub(crate) fn append(bytes: &mut Vec<u8>, more: &[u8]) -> Result<(), Failure> {
    if bytes.len() + more.len() > LARGEST_ANSWER {
        return Err(Failure::failed(format!("the API server's answer is over {} MiB", LARGEST_ANSWER >> 20)));
    }
    bytes.extend_from_slice(more);
    Ok(())
}

async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>, Failure> {
    let frame = body.frame().await.transpose().map_err(lost)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn lost(error: hyper::Error) -> Failure {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    Failure::unavailable(format!("lost the connection to the API server: {error}{cause}"))
}
