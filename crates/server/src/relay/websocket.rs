//! The two WebSocket protocols that runtimes do not speak. They end here, and the session goes on over SPDY.
//!
//! The API server passes them on only to a node that declares `ExtendWebSocketsToKubelet`.

use std::{future::poll_fn, io, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{SinkExt, StreamExt};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, upgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Notify,
    time::timeout,
};
use tokio_websockets::{CloseCode, Limits, Message, ServerBuilder, WebSocketStream};

use super::{ANSWER_DEADLINE, BUFFER_BYTES, channels, connect, supervise};
use crate::{
    Stdio,
    api::Api,
    reply::{Content, Refusal, Reply},
};

/// For exec and attach.
pub(crate) const CHANNELS: Protocol = Protocol { websocket: "v5.channel.k8s.io", spdy: "v4.channel.k8s.io" };
/// For port-forward: SPDY's own bytes, in binary messages.
pub(crate) const TUNNEL: Protocol = Protocol { websocket: "SPDY/3.1+portforward.k8s.io", spdy: "portforward.k8s.io" };

/// A message is held whole. kubectl's have 32 KiB.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// What RFC 6455 has a server hash the client's key with.
const HANDSHAKE_GUID: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

type Upgraded = TokioIo<upgrade::Upgraded>;

/// A caller's WebSocket, on which one task may send and receive at the same time.
pub(super) struct Socket(Mutex<WebSocketStream<Upgraded>>);

/// A protocol's name for the caller, and for the runtime.
#[derive(Clone, Copy)]
pub(crate) struct Protocol {
    websocket: &'static str,
    spdy: &'static str,
}

impl Protocol {
    /// Whether the caller offers it, and the node is to speak it.
    pub(crate) fn applies(self, api: &Api, request: &Request<Incoming>) -> bool {
        let lists = request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL);
        let mut offered = lists.iter().filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(','));
        api.settings.translate_websockets && is_requested(request) && offered.any(|name| name.trim() == self.websocket)
    }
}

/// Whether the caller asks for a WebSocket of any protocol.
pub(crate) fn is_requested(request: &Request<Incoming>) -> bool {
    let upgrade = request.headers().get(header::UPGRADE);
    upgrade.is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Serves [`CHANNELS`].
pub(crate) async fn command(api: &Api, request: Request<Incoming>, url: &str, stdio: Stdio) -> Result<Reply, Refusal> {
    let idle = api.stream_idle_timeout();
    accept(api, request, url, CHANNELS, move |caller, runtime| channels::translate(caller, runtime, stdio, idle)).await
}

/// Serves [`TUNNEL`].
pub(crate) async fn tunnel(api: &Api, request: Request<Incoming>, url: &str) -> Result<Reply, Refusal> {
    let idle = api.stream_idle_timeout();
    accept(api, request, url, TUNNEL, move |caller, runtime| pass_bytes(caller, runtime, idle)).await
}

/// The caller gets its WebSocket only once the runtime has agreed to SPDY, so that a refusal is a plain reply.
async fn accept<F: Future<Output = ()> + Send>(
    api: &Api,
    mut request: Request<Incoming>,
    url: &str,
    protocol: Protocol,
    session: impl FnOnce(Socket, Upgraded) -> F + Send + 'static,
) -> Result<Reply, Refusal> {
    let key = request.headers().get(header::SEC_WEBSOCKET_KEY);
    let key = key.ok_or_else(|| Refusal::bad_request("the Sec-WebSocket-Key header is required\n"))?;
    let proof = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), HANDSHAKE_GUID].concat()));
    let caller = upgrade::on(&mut request);
    let headers = HeaderMap::from_iter([
        (header::CONNECTION, HeaderValue::from_static("Upgrade")),
        (header::UPGRADE, HeaderValue::from_static("SPDY/3.1")),
        (HeaderName::from_static("x-stream-protocol-version"), HeaderValue::from_static(protocol.spdy)),
    ]);
    let (answer, runtime) = connect(api, url, Method::POST, headers).await?;
    let Some(runtime) = runtime else { return Ok(answer.map(Content::Whole)) };
    let session = async move {
        if let Ok(Ok(caller)) = timeout(ANSWER_DEADLINE, caller).await {
            let server = ServerBuilder::new().limits(Limits::default().max_payload_len(Some(MAX_MESSAGE_BYTES)));
            let caller = Socket(Mutex::new(server.serve(TokioIo::new(caller))));
            session(caller, TokioIo::new(runtime)).await;
        }
    };
    Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "websocket")
        .header(header::SEC_WEBSOCKET_ACCEPT, proof)
        .header(header::SEC_WEBSOCKET_PROTOCOL, protocol.websocket)
        .body(Content::Session(Box::pin(session)))
        .map_err(Refusal::internal)
}

async fn pass_bytes(caller: Socket, runtime: Upgraded, idle: Duration) {
    let (mut from_runtime, mut to_runtime) = tokio::io::split(runtime);
    let moved = Notify::new();
    let input = async {
        while let Some(message) = caller.receive().await {
            moved.notify_one();
            if message.is_binary() && to_runtime.write_all(message.as_payload()).await.is_ok() {
                let _ = to_runtime.flush().await;
            }
        }
        let _ = to_runtime.shutdown().await;
    };
    let output = async {
        loop {
            let mut bytes = Vec::with_capacity(BUFFER_BYTES);
            let is_open = from_runtime.read_buf(&mut bytes).await.is_ok_and(|count| count > 0);
            if !is_open || caller.send(bytes).await.is_err() {
                break;
            }
            moved.notify_one();
        }
        let _ = caller.close().await;
    };
    supervise(input, output, &moved, idle).await;
}

impl Socket {
    /// `None` once the caller has hung up, or broken the protocol.
    pub(super) async fn receive(&self) -> Option<Message> {
        let message = poll_fn(|context| self.0.lock().poll_next_unpin(context)).await?;
        // Pongs are queued without limit, so a caller that does not read them is not read either. After an error, the
        // queue holds the reason for closing.
        if !message.as_ref().is_ok_and(Message::is_binary) {
            self.flush().await.ok()?;
        }
        message.ok()
    }

    /// Sends one binary message.
    pub(super) async fn send(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.write(Message::binary(bytes)).await
    }

    pub(super) async fn close(&self) -> io::Result<()> {
        self.write(Message::close(Some(CloseCode::NORMAL_CLOSURE), "")).await
    }

    async fn write(&self, message: Message) -> io::Result<()> {
        poll_fn(|context| self.0.lock().poll_ready_unpin(context)).await.map_err(io::Error::other)?;
        self.0.lock().start_send_unpin(message).map_err(io::Error::other)?;
        self.flush().await
    }

    async fn flush(&self) -> io::Result<()> {
        poll_fn(|context| self.0.lock().poll_flush_unpin(context)).await.map_err(io::Error::other)
    }
}
