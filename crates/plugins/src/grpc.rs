//! gRPC over Unix sockets. Messages cross this layer as bytes, so the transport is compiled once for all of them.

mod authority;
mod server;

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
pub(crate) use keelet_net::grpc::failure;
use keelet_net::grpc::{Channel, Error, Messages, watch_server};
use prost::Message;
use tonic::{Code, Status};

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
    fn channel(&self) -> Channel {
        Channel::new(self.0.clone(), LARGEST_MESSAGE)
    }

    /// Connects, and returns a future that ends when the connection does.
    pub(crate) async fn watch(&self) -> Result<impl Future<Output = ()> + use<>, Status> {
        watch_server(&self.0).await.map_err(|error| self.status(error))
    }

    /// Makes a call with an empty request, and any number of answers.
    pub(crate) async fn subscribe(&self, method: &str) -> Result<Messages, Status> {
        self.channel().stream(method, &[], None).await.map_err(|error| self.status(error))
    }

    /// A plugin that has given no whole answer is unavailable, and may still be at work on the call.
    pub(crate) fn status(&self, error: Error) -> Status {
        match error {
            Error::Status(status) => status,
            Error::Transport(cause) => Status::unavailable(format!("cannot reach {}: {cause}", self.0.display())),
        }
    }
}

#[async_trait]
impl Transport for Socket {
    async fn exchange(&self, method: &str, request: Vec<u8>, timeout: Duration) -> Result<Bytes, Status> {
        match tokio::time::timeout(timeout, self.channel().unary(method, &request, timeout)).await {
            Ok(answer) => answer.map_err(|error| self.status(error)),
            Err(_) => Err(Status::deadline_exceeded("context deadline exceeded")),
        }
    }
}
