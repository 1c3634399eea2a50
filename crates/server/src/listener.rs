//! Listening sockets, and the life of a connection.

use std::{
    convert::Infallible,
    io,
    net::{Ipv6Addr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use keelet_retry::LogOnce;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use crate::{
    StartError,
    api::{Api, Connection},
    auth::Peer,
    load::{ConnectionSlot, LoadLimiter},
};

const BACKLOG: i32 = 1024;
/// An exec's whole command comes in the URL, over HTTP/1.1.
const MAX_HEADER_BYTES: u32 = 128 << 10;
const MAX_HTTP2_HEADER_BYTES: u32 = 32 << 10;
const MAX_HTTP2_STREAMS: u32 = 100;
const HTTP2_BUFFER_BYTES: u32 = 64 << 10;
const KEEPALIVE: Duration = Duration::from_secs(15);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

/// Which of the node's three ports a listener is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// The node API, over TLS.
    Secure,
    /// Pods and figures, for anyone.
    ReadOnly,
    /// `/healthz` alone, for anyone.
    Health,
}

/// A bound port. Connections queue on it until it is served.
#[derive(Debug)]
pub struct Listener {
    port: Port,
    address: SocketAddr,
    socket: TcpListener,
}

impl Listener {
    /// Call it inside the tokio runtime. As in Go, `0.0.0.0` takes IPv6 too, where the machine has it.
    pub fn bind(port: Port, address: SocketAddr) -> Result<Self, StartError> {
        let both_families = SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port()));
        let socket = address.ip().is_unspecified().then(|| listen(both_families).ok()).flatten();
        let bound = socket.map_or_else(|| listen(address), Ok).and_then(|socket| Ok((socket.local_addr()?, socket)));
        let setting = match port {
            Port::Secure => "address and port",
            Port::ReadOnly => "address and readOnlyPort",
            Port::Health => "healthzBindAddress and healthzPort",
        };
        let (address, socket) = bound.map_err(|cause| StartError::Bind { setting, address, cause })?;
        Ok(Self { port, address, socket })
    }

    /// The address that was bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) async fn serve(self, api: Arc<Api>) {
        let limiter = LoadLimiter::new(self.port, api.settings.limits);
        let mut log = LogOnce::default();
        loop {
            match self.socket.accept().await {
                Ok((tcp, from)) => {
                    log.succeeded();
                    let (api, port, slot) = (api.clone(), self.port, limiter.slot(from.ip()));
                    tokio::spawn(async move {
                        let outcome = tokio::select! {
                            outcome = serve_connection(api, port, tcp, slot.clone()) => outcome,
                            () = slot.evicted.notified() => Err(io::Error::other("closed to make room")),
                        };
                        if let Err(error) = outcome {
                            tracing::debug!(%from, %error, "a connection failed");
                        }
                    });
                    // Lets the evicted close before more are taken.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    if log.failed(&error) {
                        tracing::warn!(address = %self.address, %error, "cannot accept connections");
                    }
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Tells a client that has left out the `s` of `https` so, in words that it can read.
async fn refuse_plain_http(tcp: &mut TcpStream) -> io::Result<()> {
    let mut first = [0];
    // A TLS record begins with a control character, and an HTTP request with its method.
    if tcp.peek(&mut first).await? == 0 || !first[0].is_ascii_uppercase() {
        return Ok(());
    }
    // Closing with the request unread would reset the connection, and lose the reply.
    let _ = tcp.read(&mut vec![0; 4096]).await?;
    tcp.write_all(b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n").await?;
    Err(io::ErrorKind::InvalidData.into())
}

async fn serve_connection(api: Arc<Api>, port: Port, mut tcp: TcpStream, slot: Arc<ConnectionSlot>) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    SockRef::from(&tcp).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    let mut peer = Peer::default();
    let mut http = auto::Builder::new(TokioExecutor::new());
    let transport: Box<dyn Transport> = if port == Port::Secure {
        timeout(api.settings.limits.handshake, refuse_plain_http(&mut tcp)).await??;
        let trust = api.auth.trust().await;
        let tls = timeout(api.settings.limits.handshake, api.tls.accept(tcp, trust.as_ref())).await??;
        peer.certificates = tls.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        Box::new(tls)
    } else {
        Box::new(tcp)
    };
    http.http1().max_buf_size(MAX_HEADER_BYTES as usize);
    http.http2()
        .max_header_list_size(MAX_HTTP2_HEADER_BYTES)
        // Where no credentials are needed, the bound on connections is the bound on requests too.
        .max_concurrent_streams(if port == Port::Secure { MAX_HTTP2_STREAMS } else { 1 })
        .max_send_buf_size(HTTP2_BUFFER_BYTES as usize)
        .initial_stream_window_size(HTTP2_BUFFER_BYTES)
        .initial_connection_window_size(HTTP2_BUFFER_BYTES);
    let connection = Arc::new(Connection { port, peer, slot: slot.clone() });
    let service = service_fn(move |request| {
        let (api, connection) = (api.clone(), connection.clone());
        async move { Ok::<_, Infallible>(api.answer(&connection, request).await) }
    });
    let mut serving = pin!(http.serve_connection_with_upgrades(TokioIo::new(transport), service));
    // A client that was let in gets a second period, to take the end of its last reply.
    for _ in 0..2 {
        tokio::select! {
            result = serving.as_mut() => return result.map_err(io::Error::other),
            () = slot.idle() => serving.as_mut().graceful_shutdown(),
        }
        if !slot.was_ever_let_in() {
            break;
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
