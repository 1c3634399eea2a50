//! The gRPC probe: one call of `grpc.health.v1.Health/Check`, without TLS.

use std::time::Duration;

use http::{StatusCode, header};
use keelet_model::{Failure, probe::ProbeResult, text};
use keelet_net::{
    fetch::{Error, Reply, exchange_http2},
    grpc::unary_request,
    tcp::{Address, Dialer},
};
use prost::Message;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout_at},
};

use crate::{OUTPUT_LIMIT, excerpt, unless_exhausted};

const CODES: &str = "OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied \
    ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable DataLoss Unauthenticated";
/// A message follows a compression flag and a four-byte length.
const PREFIX: usize = 5;

#[derive(Message)]
struct CheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct CheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub(crate) async fn probe(
    dialer: Dialer<'_>,
    user_agent: &str,
    address: &Address,
    service: &str,
    timeout: Duration,
) -> Result<ProbeResult, Failure> {
    let (deadline, limit) = (Instant::now() + timeout, text::duration(timeout));
    let checked = match timeout_at(deadline, dialer.connect(address)).await {
        Ok(Ok(stream)) => Box::pin(check(stream, user_agent, address, service, deadline, &limit)).await,
        Ok(Err(error)) => {
            Err(format!("error: failed to connect service at \"{address}\": {}", unless_exhausted(error)?))
        }
        Err(_) => {
            Err(format!("timeout: failed to connect service \"{address}\" within {limit}: context deadline exceeded"))
        }
    };
    Ok(checked.map_or_else(ProbeResult::Failed, |()| ProbeResult::Passed))
}

/// The error is the failed probe's message.
async fn check(
    stream: TcpStream,
    user_agent: &str,
    address: &Address,
    service: &str,
    deadline: Instant,
    limit: &str,
) -> Result<(), String> {
    let message = CheckRequest { service: service.to_owned() }.encode_to_vec();
    let mut request =
        unary_request(&address.to_string(), "/grpc.health.v1.Health/Check", &message).map_err(call_failed)?;
    request.headers_mut().insert(header::USER_AGENT, user_agent.parse().map_err(call_failed)?);
    match exchange_http2(Box::new(stream), request, OUTPUT_LIMIT, Some(deadline)).await {
        Ok(reply) if reply.body.is_ok() || Instant::now() < deadline => interpret(reply),
        Ok(_) | Err(Error::Timeout) => Err(format!("timeout: health rpc did not complete within {limit}")),
        Err(error) => Err(call_failed(error)),
    }
}

fn interpret(reply: Reply) -> Result<(), String> {
    let body = reply.body.map_err(call_failed)?;
    let code = reply.headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok());
    let detail = reply.headers.get("grpc-message").map(|detail| detail.as_bytes()).unwrap_or_default();
    let detail = excerpt(&percent_encoding::percent_decode(detail).collect::<Vec<_>>());
    match code.map(|code| CODES.split(' ').nth(code).unwrap_or("Unknown")) {
        Some("OK") if reply.status == StatusCode::OK => {}
        Some("Unimplemented") => {
            let lacks = "this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            return Err(format!("error: {lacks}: {detail}"));
        }
        Some(code) => return Err(call_failed(format_args!("rpc error: code = {code} desc = {detail}"))),
        None => return Err(call_failed(format_args!("HTTP status {} without a gRPC status", reply.status))),
    }
    let message = body.get(PREFIX..).ok_or_else(|| call_failed("the answer has no message"))?;
    let status = match CheckResponse::decode(message).map_err(call_failed)?.status {
        1 => return Ok(()),
        2 => "NOT_SERVING",
        3 => "SERVICE_UNKNOWN",
        _ => "UNKNOWN",
    };
    Err(format!("service unhealthy (responded with \"{status}\")"))
}

fn call_failed(cause: impl std::fmt::Display) -> String {
    format!("error: health rpc probe failed: {cause}")
}
