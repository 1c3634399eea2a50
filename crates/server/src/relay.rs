//! Joins a caller to the runtime's streaming server. After the upgrade, SPDY and WebSocket are both just bytes,
//! unless the runtime does not speak the caller's protocol: see [`websocket`].

mod channels;
mod spdy;
pub(crate) mod websocket;

use std::{error::Error, io, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{body::Incoming, upgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
    time::timeout,
};

use crate::{
    api::Api,
    listener::Transport,
    reply::{Content, Refusal, Reply},
    tls,
};

const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
/// How long one side has to hang up after the other has. Closing at once could reset away the end of the output.
const LINGER: Duration = Duration::from_secs(5);
const BUFFER_BYTES: usize = 16 << 10;
const MAX_REFUSAL_BYTES: usize = 16 << 10;

type Problem = Box<dyn Error + Send + Sync>;

pub(crate) fn require_upgrade(request: &Request<Incoming>) -> Result<(), Refusal> {
    match request.extensions().get::<upgrade::OnUpgrade>() {
        Some(_) => Ok(()),
        None => Err(Refusal::bad_request("Upgrade request required")),
    }
}

pub(crate) async fn relay(api: &Api, mut request: Request<Incoming>, url: &str) -> Result<Reply, Refusal> {
    let caller = upgrade::on(&mut request);
    let (head, _) = request.into_parts();
    let (answer, runtime) = connect(api, url, head.method, head.headers).await?;
    let idle = api.stream_idle_timeout();
    Ok(answer.map(|refusal| match runtime {
        None => Content::Whole(refusal),
        Some(runtime) => Content::Session(Box::pin(async move {
            if let Ok(Ok(caller)) = timeout(ANSWER_DEADLINE, caller).await {
                join(TokioIo::new(caller), TokioIo::new(runtime), idle).await;
            }
        })),
    }))
}

/// The runtime's answer, and the connection if it has agreed to switch protocols.
async fn connect(
    api: &Api,
    url: &str,
    method: Method,
    headers: HeaderMap,
) -> Result<(Response<Bytes>, Option<upgrade::Upgraded>), Refusal> {
    // The URL holds a one-time token, so no message repeats it.
    let failed = |error: Problem| Refusal::internal(format!("error dialing the runtime's streaming server: {error}"));
    let url = absolute(url, api.settings.streaming_address.as_deref()).map_err(failed)?;
    let answer = timeout(ANSWER_DEADLINE, ask_runtime(&url, method, headers)).await;
    answer.unwrap_or_else(|late| Err(late.into())).map_err(failed)
}

/// cri-dockerd leaves out the scheme, and some runtimes the address too.
fn absolute(url: &str, default_address: Option<&str>) -> Result<Uri, Problem> {
    Ok(if url.starts_with("//") {
        format!("http:{url}").parse()?
    } else if url.starts_with('/') {
        format!("http://{}{url}", default_address.ok_or("the runtime's URL names no address")?).parse()?
    } else {
        url.parse()?
    })
}

async fn ask_runtime(
    url: &Uri,
    method: Method,
    mut headers: HeaderMap,
) -> Result<(Response<Bytes>, Option<upgrade::Upgraded>), Problem> {
    let authority = url.authority().ok_or("the runtime's URL names no address")?;
    let secure = url.scheme_str() == Some("https");
    let host = match authority.host().trim_matches(['[', ']']) {
        "" => "127.0.0.1",
        host => host,
    };
    let tcp = TcpStream::connect((host, authority.port_u16().unwrap_or(if secure { 443 } else { 80 }))).await?;
    tcp.set_nodelay(true)?;
    let transport: Box<dyn Transport> =
        if secure { Box::new(tls::connect_to_runtime(tcp).await?) } else { Box::new(tcp) };
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(transport)).await?;
    tokio::spawn(connection.with_upgrades());

    for private in [header::AUTHORIZATION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
        headers.remove(private);
    }
    headers.insert(header::HOST, authority.as_str().parse()?);
    let target = url.path_and_query().map_or("/", |target| target.as_str());
    let mut request = Request::builder().method(method).uri(target).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers;
    let mut answer = sender.send_request(request).await?;
    let switched = answer.status() == StatusCode::SWITCHING_PROTOCOLS;
    let runtime = if switched { Some(upgrade::on(&mut answer).await?) } else { None };
    let (mut head, body) = answer.into_parts();
    head.headers.remove(header::TRANSFER_ENCODING);
    let body = Limited::new(body, MAX_REFUSAL_BYTES).collect().await?.to_bytes();
    Ok((Response::from_parts(head, body), runtime))
}

/// Copies both ways.
async fn join(caller: impl Transport, runtime: impl Transport, idle: Duration) {
    let ((mut from_caller, to_caller), (from_runtime, to_runtime)) =
        (tokio::io::split(caller), tokio::io::split(runtime));
    let moved = Notify::new();
    let input = async {
        let _ = pipe(&mut from_caller, to_runtime, &moved).await;
        let _ = tokio::io::copy(&mut from_caller, &mut tokio::io::sink()).await;
    };
    let output = async {
        let _ = pipe(from_runtime, to_caller, &moved).await;
    };
    supervise(input, output, &moved, idle).await;
}

/// Runs a session's two directions until either side is done, or nothing has `moved` for `idle`.
async fn supervise(input: impl Future<Output = ()>, output: impl Future<Output = ()>, moved: &Notify, idle: Duration) {
    let session = async {
        let (mut input, mut output) = (std::pin::pin!(input), std::pin::pin!(output));
        tokio::select! {
            () = &mut input => {
                let _ = timeout(LINGER, output).await;
            }
            () = &mut output => {
                let _ = timeout(LINGER, input).await;
            }
        }
    };
    tokio::select! {
        () = session => {}
        () = async { while timeout(idle, moved.notified()).await.is_ok() {} } => {
            tracing::debug!("closed an idle stream");
        }
    }
}

/// However the input ends, the other side is told.
async fn pipe(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, moved: &Notify) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
        moved.notify_one();
    }
    to.shutdown().await
}
