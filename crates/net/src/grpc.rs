//! What keelet's gRPC clients share.

mod channel;

use std::io;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, header, request};
use http_body_util::Full;
use keelet_model::{Failure, FailureKind};
use tonic::{Code, Status};

pub use self::channel::{Channel, Error, Messages, watch_server};

/// Before each message come a flag for compression, and its length.
const PREFIX: usize = 5;

/// Worded as Go's gRPC words it, which is what people search for.
pub fn failure(status: Status) -> Failure {
    let kind = match status.code() {
        Code::DeadlineExceeded | Code::Cancelled => FailureKind::Unknown,
        Code::Unavailable => FailureKind::Unavailable,
        _ => FailureKind::Failed,
    };
    Failure::new(kind, format_args!("rpc error: code = {:?} desc = {}", status.code(), status.message()))
}

/// A call of one message, for [`exchange_http2`](crate::fetch::exchange_http2).
pub fn unary_request(authority: &str, method: &str, message: &[u8]) -> Result<Request<Full<Bytes>>, Failure> {
    let body = framed(message).map_err(Failure::failed)?;
    request_head(authority, method).body(body.into()).map_err(Failure::failed)
}

fn request_head(authority: &str, method: &str) -> request::Builder {
    Request::post(["http://", authority, method].concat())
        .header(header::CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") })
        .header(header::TE, const { HeaderValue::from_static("trailers") })
}

fn framed(message: &[u8]) -> io::Result<Bytes> {
    let length = u32::try_from(message.len()).map_err(io::Error::other)?;
    Ok([&[0][..], &length.to_be_bytes(), message].concat().into())
}

/// How a call went, by its answer's headers and trailers.
pub fn outcome(headers: &HeaderMap) -> Result<(), Failure> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() == Code::Ok => Ok(()),
        Some(status) => Err(failure(status)),
        None => Err(Failure::failed("the answer has no gRPC status")),
    }
}
