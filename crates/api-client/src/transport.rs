//! A small pool of connections to one server.

mod dial;
pub(crate) mod proxy;
mod socket;
pub(crate) mod tls;

use std::{error::Error, io::Read, sync::Arc, time::Duration};

use bytes::Bytes;
use flate2::bufread::GzDecoder;
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use keelet_model::{Failure, release::KubeletVersion};
use keelet_retry::{Backoff, LogOnce};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::{dial::Sender, socket::Sockets};
use crate::{
    certificates::Identity,
    client::{Call, Encoding},
    credentials::Proof,
    kubeconfig::Endpoint,
    protobuf,
};

/// The most bytes of one answer, or of one event of a watch.
pub(crate) const LARGEST_ANSWER: usize = 128 << 20;
/// The bounds of the pause after a failure to connect, during which callers share that failure.
const FIRST_REDIAL: Duration = Duration::from_millis(200);
const LONGEST_REDIAL: Duration = Duration::from_secs(5);
const SPARE_CONNECTIONS: usize = 4;

pub(crate) struct Transport {
    endpoint: Endpoint,
    user_agent: String,
    pool: Mutex<Pool>,
    sockets: Sockets,
    /// Held while connecting.
    dialing: tokio::sync::Mutex<(Backoff, LogOnce)>,
    /// Why the last attempt to connect failed, and when the next may be made.
    outage: Mutex<Option<(Failure, Instant)>>,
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
    pub(crate) retry_after: Option<Duration>,
    pub(crate) encoding: Encoding,
    is_compressed: bool,
    body: Incoming,
    connection: watch::Receiver<()>,
}

impl Transport {
    pub(crate) fn new(endpoint: Endpoint, version: KubeletVersion) -> Self {
        Self::with_sockets(endpoint, version, Sockets::default())
    }

    /// For connections that must be made even when the rest of the agent has used up the descriptors.
    pub(crate) fn with_spare_descriptors(endpoint: Endpoint, version: KubeletVersion) -> Self {
        Self::with_sockets(endpoint, version, Sockets::with_spare_descriptors())
    }

    fn with_sockets(endpoint: Endpoint, version: KubeletVersion, sockets: Sockets) -> Self {
        let dialing = (Backoff::new(FIRST_REDIAL, LONGEST_REDIAL), LogOnce::default()).into();
        let user_agent = format!("kubelet/{version} (linux)");
        Self { endpoint, user_agent, pool: Mutex::default(), sockets, dialing, outage: Mutex::default() }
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
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_protobuf = text(header::CONTENT_TYPE).starts_with(protobuf::MEDIA_TYPE);
        Ok(Reply {
            code: head.status,
            retry_after: text(header::RETRY_AFTER).parse().ok().map(Duration::from_secs),
            encoding: if is_protobuf { Encoding::Protobuf } else { Encoding::Json },
            is_compressed: text(header::CONTENT_ENCODING) == "gzip",
            body,
            connection,
        })
    }

    /// Waits out the pause after a failure to connect, if there is one.
    pub(crate) async fn wait_for_redial(&self) {
        let redial_at = self.outage.lock().as_ref().map(|(_, redial_at)| *redial_at);
        if let Some(redial_at) = redial_at {
            sleep_until(redial_at).await;
        }
    }

    /// Replaces the HTTP/1 connections, which have no pings to tell a dead connection from a quiet watch.
    pub(crate) fn retire_unpinged(&self) {
        self.pool.lock().connections.retain(|connection| matches!(connection.sender, Sender::Http2(..)));
    }

    /// Requests under way are finished. New ones get a new connection.
    pub(crate) fn retire_all(&self) {
        self.pool.lock().connections.clear();
    }

    /// Replaces the connections if they were made with another client certificate.
    pub(crate) fn use_identity(&self, proof: &Proof) {
        let mut pool = self.pool.lock();
        if pool.identity != proof.identity {
            *pool = Pool { identity: proof.identity.clone(), connections: Vec::new() };
        }
    }

    fn start_pooled(&self, call: &Call<'_>, proof: &Proof) -> Result<Option<Sent>, Failure> {
        self.use_identity(proof);
        let mut pool = self.pool.lock();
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
        let (backoff, log) = &mut *self.dialing.lock().await;
        if let Some(sent) = self.start_pooled(call, proof)? {
            return Ok(sent);
        }
        if let Some((failure, redial_at)) = &*self.outage.lock()
            && Instant::now() < *redial_at
        {
            return Err(failure.clone());
        }
        match dial::connect(&self.endpoint, &self.sockets, proof.identity.as_deref()).await {
            Ok(sender) => {
                *self.outage.lock() = None;
                if log.succeeded() {
                    backoff.reset();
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
                if log.failed(&failure) {
                    tracing::warn!("{failure}");
                }
                *self.outage.lock() = Some((failure.clone(), Instant::now() + backoff.next_delay()));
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
        request = request.method(call.method.clone()).header(header::USER_AGENT, &self.user_agent);
        request = match call.accept {
            Encoding::Json => request.header(header::ACCEPT, "application/json"),
            Encoding::Protobuf => request.header(header::ACCEPT, format!("{},application/json", protobuf::MEDIA_TYPE)),
        };
        if call.accepts_gzip {
            request = request.header(header::ACCEPT_ENCODING, "gzip");
        }
        if !call.body.is_empty() {
            request = request.header(header::CONTENT_TYPE, call.content_type);
        }
        if let Some(authorization) = &proof.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        for (name, value) in &self.endpoint.impersonation {
            request = request.header(name, value);
        }
        let request = request.body(Full::new(call.body.clone()));
        let request = request.map_err(|error| Failure::failed(format!("cannot ask for {route:?}: {error}")))?;
        Ok((connection.sender.send(request), connection.users.subscribe()))
    }
}

impl Reply {
    /// The whole body.
    pub(crate) async fn rest(&mut self) -> Result<Vec<u8>, Failure> {
        let announced = usize::try_from(self.body.size_hint().lower()).unwrap_or_default();
        let mut bytes = Vec::with_capacity(announced.min(1 << 20));
        while let Some(chunk) = next_chunk(&mut self.body).await? {
            append(&mut bytes, &chunk)?;
        }
        if self.is_compressed { decompress(&bytes) } else { Ok(bytes) }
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
    check_size(bytes.len() + more.len())?;
    bytes.extend_from_slice(more);
    Ok(())
}

fn check_size(size: usize) -> Result<(), Failure> {
    if size > LARGEST_ANSWER {
        return Err(Failure::failed(format!("the API server's answer is over {} MiB", LARGEST_ANSWER >> 20)));
    }
    Ok(())
}

fn decompress(compressed: &[u8]) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let size = GzDecoder::new(compressed).take(LARGEST_ANSWER as u64 + 1).read_to_end(&mut bytes);
    check_size(size.map_err(|error| Failure::failed(error).context("cannot decompress the API server's answer"))?)?;
    Ok(bytes)
}

async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>, Failure> {
    let frame = body.frame().await.transpose().map_err(lost)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn lost(error: hyper::Error) -> Failure {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    Failure::unavailable(format!("lost the connection to the API server: {error}{cause}"))
}
