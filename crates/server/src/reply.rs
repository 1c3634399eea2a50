//! What a handler answers with.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, future::BoxFuture, stream::BoxStream};
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use tokio::{sync::mpsc, time::timeout};

pub(crate) const JSON: &str = "application/json";
pub(crate) const TEXT: &str = "text/plain; charset=utf-8";
pub(crate) const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(crate) type Chunks = BoxStream<'static, io::Result<Bytes>>;
pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Reply = Response<Content>;

pub(crate) enum Content {
    Whole(Bytes),
    Chunks(Chunks),
    /// What carries on once the connection has switched protocols.
    Session(BoxFuture<'static, ()>),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn no_such_page() -> Self {
        Self::not_found("404 page not found\n")
    }

    pub(crate) fn disabled(subject: &str) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("{subject} disabled.\n"))
    }

    pub(crate) fn into_reply(self) -> Reply {
        let mut reply = whole(TEXT, self.message);
        *reply.status_mut() = self.status;
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            reply.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        reply
    }
}

pub(crate) fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    typed(content_type, Content::Whole(body.into()))
}

pub(crate) fn streamed(content_type: &'static str, chunks: Chunks) -> Reply {
    typed(content_type, Content::Chunks(chunks))
}

fn typed(content_type: &'static str, content: Content) -> Reply {
    let mut reply = Response::new(content);
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    reply
}

impl Content {
    /// Keeps `held` until the content is sent, or its client has gone or has taken nothing for `time_limit`.
    pub(crate) fn into_body(self, time_limit: Duration, held: impl Send + 'static) -> Body {
        let bytes = match self {
            Self::Whole(bytes) => bytes,
            Self::Chunks(chunks) => return pumped(chunks, time_limit, held),
            Self::Session(session) => {
                tokio::spawn(async move {
                    session.await;
                    drop(held);
                });
                Bytes::new()
            }
        };
        Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
    }
}

/// hyper does not poll a body whose client has stalled, so only a task of its own can give up on that client.
fn pumped(mut chunks: Chunks, time_limit: Duration, held: impl Send + 'static) -> Body {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let pump = async {
            while let Ok(Ok(slot)) = timeout(time_limit, sender.reserve()).await {
                let chunk = chunks.next().await;
                let last = !matches!(chunk, Some(Ok(_)));
                slot.send(chunk);
                if last {
                    break;
                }
            }
        };
        tokio::select! {
            () = pump => {}
            () = sender.closed() => {}
        }
        drop(held);
    });
    // A reply that was given up must not look complete.
    let frames = futures::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|chunk| chunk.unwrap_or_else(|| Some(Err(io::ErrorKind::TimedOut.into()))))
    });
    StreamBody::new(frames.fuse().map(|chunk| chunk.map(Frame::data))).boxed_unsync()
}
