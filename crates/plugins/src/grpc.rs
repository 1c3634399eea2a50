//! gRPC over Unix sockets. Messages cross this layer as bytes, so the transport is compiled once for all of them.

mod authority;
mod server;

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_net::grpc::Verbatim;
pub(crate) use keelet_net::grpc::failure;
use prost::Message;
use tokio::{net::UnixStream, task::JoinHandle};
use tonic::{Code, Status, Streaming, body::Body};

pub(crate) use self::server::{Replies, Service, listen, reply};

const LARGEST_MESSAGE: usize = 16 << 20;

/// A plugin, as far as calling it goes.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// `method` is a full path, such as `/csi.v1.Node/NodeGetInfo`.
    async fn exchange(&self, method: &str, request: Vec<u8>, timeout: Duration) -> Result<Bytes, Status>;
}

pub(crate) async fn call<Answer: Message + Default>(
    transport: &dyn Transport,
    method: &str,
    request: &impl Message,
    timeout: Duration,
) -> Result<Answer, Status> {
    decode(transport.exchange(method, request.encode_to_vec(), timeout).await?)
}

/// How a call ended, as Go spells it.
pub(crate) fn code_name<T>(outcome: &Result<T, Status>) -> String {
    match outcome.as_ref().map_err(Status::code) {
        Ok(_) | Err(Code::Ok) => "OK".into(),
        Err(Code::Cancelled) => "Canceled".into(),
        Err(code) => format!("{code:?}"),
    }
}

pub(crate) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Status> {
    M::decode(bytes).map_err(|error| Status::internal(error.to_string()))
}

/// A plugin's socket. Each call has a connection of its own: an idle plugin costs nothing, and may restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Socket(pub(crate) PathBuf);

impl Socket {
    /// The task ends when the connection does.
    pub(crate) async fn connect(&self) -> Result<(SendRequest<Body>, JoinHandle<()>), Status> {
        let refused = |error: &dyn std::error::Error| {
            Status::unavailable(format!("cannot connect to {}: {error}", self.0.display()))
        };
        let stream = UnixStream::connect(&self.0).await.map_err(|error| refused(&error))?;
        let (sender, connection) =
            handshake(TokioExecutor::new(), TokioIo::new(stream)).await.map_err(|error| refused(&error))?;
        Ok((sender, tokio::spawn(async { drop(connection.await) })))
    }

    /// Makes a call that has any number of answers.
    pub(crate) async fn open(
        &self,
        method: &str,
        request: Vec<u8>,
        timeout: Option<Duration>,
    ) -> Result<Streaming<Bytes>, Status> {
        let path = method.parse().map_err(|_| Status::internal(format!("{method:?} is not a method")))?;
        let (mut sender, _) = self.connect().await?;
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut client = tonic::client::Grpc::with_origin(service, http::Uri::from_static("http://localhost"))
            .max_decoding_message_size(LARGEST_MESSAGE);
        let mut request = tonic::Request::new(request);
        if let Some(timeout) = timeout {
            request.set_timeout(timeout);
        }
        Ok(client.server_streaming(request, path, Verbatim).await?.into_inner())
    }
}

#[async_trait]
impl Transport for Socket {
    async fn exchange(&self, method: &str, request: Vec<u8>, timeout: Duration) -> Result<Bytes, Status> {
        let exchange = async {
            let mut answers = self.open(method, request, Some(timeout)).await?;
            let answer = answers.message().await?;
            answers.trailers().await?;
            answer.ok_or_else(|| Status::internal("the plugin sent no answer"))
        };
        let late = |_| Status::deadline_exceeded("context deadline exceeded");
        tokio::time::timeout(timeout, exchange).await.map_err(late)?
    }
}
