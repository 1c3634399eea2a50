//! Serves gRPC on a Unix socket.

use std::{convert::Infallible, fs, io, os::unix::fs::PermissionsExt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::{Buf, BufMut, Bytes};
use futures::{StreamExt, stream::BoxStream};
use hyper::{body::Incoming, server::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_host::fs::cannot;
use prost::Message;
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::authority;
use crate::{files, tasks::Standing};

pub(crate) type Replies = BoxStream<'static, Result<Vec<u8>, Status>>;

#[async_trait]
pub(crate) trait Service: Send + Sync {
    async fn answer(&self, method: &str, request: Bytes) -> Result<Replies, Status>;
}

pub(crate) fn reply(message: &impl Message) -> Replies {
    futures::stream::iter([Ok(message.encode_to_vec())]).boxed()
}

/// Replaces whatever is at `path` with a socket for its owner alone, and serves it until the handle is dropped.
pub(crate) fn listen(path: &Path, service: Arc<dyn Service>) -> io::Result<Standing> {
    path.parent().map_or(Ok(()), files::make_dir)?;
    files::remove_file(path)?;
    let listener = UnixListener::bind(path).map_err(cannot("listen on", path))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o700)).map_err(cannot("protect", path))?;
    Ok(Standing::spawn("a server for plugins", async move {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        connections.spawn(serve_connection(stream, service.clone()));
                    }
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                },
                Some(_) = connections.join_next() => {}
            }
        }
    }))
}

async fn serve_connection(stream: UnixStream, service: Arc<dyn Service>) {
    let (from_client, to_client) = stream.into_split();
    let (mended, to_server) = tokio::io::duplex(16 << 10);
    let respond = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let (service, method) = (service.clone(), request.uri().path().to_owned());
        let handler = tower::service_fn(move |request: tonic::Request<Bytes>| {
            let (service, method) = (service.clone(), method.clone());
            async move { service.answer(&method, request.into_inner()).await.map(tonic::Response::new) }
        });
        async move { Ok::<_, Infallible>(tonic::server::Grpc::new(Verbatim).server_streaming(handler, request).await) }
    });
    let io = TokioIo::new(tokio::io::join(mended, to_client));
    // Either one ending is the end of the connection.
    tokio::select! {
        _ = authority::relay(from_client, to_server) => {}
        _ = http2::Builder::new(TokioExecutor::new()).serve_connection(io, respond) => {}
    }
}

/// Passes messages through tonic as bytes, so that its machinery is compiled once for all of them.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
