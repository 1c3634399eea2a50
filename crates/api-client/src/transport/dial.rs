//! Makes one connection: TCP, a proxy's tunnel, TLS, then HTTP/2 or HTTP/1.1.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::Full;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use keelet_net::Batched;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use super::{socket::Sockets, tls};
use crate::{certificates::Identity, kubeconfig::Endpoint};

const TIMEOUT: Duration = Duration::from_secs(15);
/// A dead connection is noticed within the sum, well before the node controller's 50 seconds of grace are over.
const PING_AFTER: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// What an API server allows by default.
const STREAMS: usize = 100;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    /// With the number of streams that the server allows.
    Http2(http2::SendRequest<Full<Bytes>>, Arc<AtomicUsize>),
}

impl Sender {
    pub(super) fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender, _) => sender.is_closed(),
        }
    }

    /// How many requests can be under way at once. One more would wait for a watch to end.
    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Http1(sender) => sender.is_ready().into(),
            Self::Http2(_, streams) => streams.load(Ordering::Relaxed),
        }
    }

    pub(super) fn send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> BoxFuture<'static, hyper::Result<Response<Incoming>>> {
        match self {
            Self::Http1(sender) => Box::pin(sender.send_request(request)),
            Self::Http2(sender, _) => Box::pin(sender.send_request(request)),
        }
    }
}

pub(super) async fn connect(endpoint: &Endpoint, sockets: &Sockets, identity: Option<&Identity>) -> io::Result<Sender> {
    timeout(TIMEOUT, establish(endpoint, sockets, identity)).await?
}

async fn establish(endpoint: &Endpoint, sockets: &Sockets, identity: Option<&Identity>) -> io::Result<Sender> {
    let io = match &endpoint.proxy {
        Some(proxy) => proxy.tunnel(sockets, &endpoint.server).await?,
        None => Box::new(sockets.connect(&endpoint.server.address()).await?),
    };
    let (io, multiplexed) = match &endpoint.trust {
        Some(trust) => tls::secure(io, trust, identity, &[b"h2", b"http/1.1"]).await?,
        None => (io, false),
    };
    // A connection's error reaches each request on it, so its task has nothing to report.
    if multiplexed {
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_max_send_streams(STREAMS)
            .handshake(TokioIo::new(Batched::new(io)))
            .await
            .map_err(io::Error::other)?;
        let streams = Arc::new(AtomicUsize::new(STREAMS));
        let allowed = streams.clone();
        tokio::spawn(poll_fn(move |context| {
            allowed.store(connection.current_max_send_streams(), Ordering::Relaxed);
            Pin::new(&mut connection).poll(context)
        }));
        Ok(Sender::Http2(sender, streams))
    } else {
        let (sender, connection) = http1::handshake(TokioIo::new(io)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Sender::Http1(sender))
    }
}
