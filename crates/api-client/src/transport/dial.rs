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
use keelet_net::{Batched, Url};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};

use super::{proxy, tls};
use crate::{certificates::Identity, kubeconfig::Endpoint};

/// For each address. It is short because the kernel's own retries soon come seconds apart.
const TCP_TIMEOUT: Duration = Duration::from_millis(3500);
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

pub(super) async fn connect(endpoint: &Endpoint, identity: Option<&Identity>) -> io::Result<Sender> {
    timeout(TIMEOUT, establish(endpoint, identity)).await?
}

async fn establish(endpoint: &Endpoint, identity: Option<&Identity>) -> io::Result<Sender> {
    let io = match &endpoint.proxy {
        Some(proxy) => proxy::tunnel(proxy, &endpoint.server)
            .await
            .map_err(|error| io::Error::other(format!("proxy {}: {error}", proxy.authority())))?,
        None => tcp(&endpoint.server).await?,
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

pub(super) async fn tcp(url: &Url) -> io::Result<Box<dyn Io>> {
    let mut last = io::Error::other("the name has no address");
    for address in lookup_host((url.host(), url.address().port)).await? {
        match timeout(TCP_TIMEOUT, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                let probes = TcpKeepalive::new().with_time(PING_AFTER * 2).with_interval(PING_TIMEOUT).with_retries(3);
                SockRef::from(&stream).set_tcp_keepalive(&probes)?;
                return Ok(Box::new(stream));
            }
            Err(error) => last = error,
        }
    }
    Err(last)
}
