//! Translates `v5.channel.k8s.io` into the SPDY streams of `v4.channel.k8s.io`.
//!
//! Runtimes speak only v4, and over a WebSocket that cannot close standard input, on which `kubectl cp` depends.
//! A message's first byte names its channel.

use std::{io, time::Duration};

use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    sync::Notify,
    time::timeout,
};

use super::{
    ANSWER_DEADLINE,
    spdy::{self, Frame, Writer},
    supervise,
    websocket::Socket,
};
use crate::{Stdio, listener::Transport};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
/// Carries one `Status`, at the end.
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
/// Its one byte is the channel that the caller has finished with.
const CLOSE: u8 = 255;

fn stream_id(channel: u8) -> u32 {
    2 * u32::from(channel) + 1
}

/// Runs the session to its end.
pub(super) async fn translate(caller: Socket, runtime: impl Transport, stdio: Stdio, idle: Duration) {
    let (from_runtime, to_runtime) = tokio::io::split(runtime);
    let (mut from_runtime, mut to_runtime) = (BufReader::new(from_runtime), Writer::new(to_runtime));
    let opened = timeout(ANSWER_DEADLINE, open_streams(&mut from_runtime, &mut to_runtime, stdio)).await;
    if let Err(error) = opened.unwrap_or_else(|late| Err(late.into())) {
        let _ = timeout(ANSWER_DEADLINE, conclude(&caller, Err(error))).await;
        return;
    }
    let moved = Notify::new();
    let output = async {
        let status = pass_output(&mut from_runtime, &caller, stdio, &moved).await;
        let _ = conclude(&caller, status).await;
    };
    supervise(pass_input(&caller, to_runtime, stdio, &moved), output, &moved, idle).await;
}

/// The runtime starts the command once it has every stream that the command needs.
async fn open_streams(
    from_runtime: &mut (impl AsyncRead + Unpin),
    to_runtime: &mut Writer<impl AsyncWrite + Unpin>,
    stdio: Stdio,
) -> io::Result<()> {
    for (channel, name, is_wanted) in [
        (STDIN, "stdin", stdio.stdin),
        (STDOUT, "stdout", stdio.stdout),
        (STDERR, "stderr", stdio.stderr),
        (STATUS, "error", true),
        (RESIZE, "resize", stdio.tty),
    ] {
        if is_wanted {
            to_runtime.open(stream_id(channel), "streamtype", name).await?;
            if spdy::read(from_runtime).await? != Some(Frame::Reply) {
                return Err(io::Error::other(format!("the {name} stream was refused")));
            }
        }
    }
    Ok(())
}

/// Reads until the caller hangs up. A runtime that takes no more may still have output to give.
async fn pass_input(caller: &Socket, mut to_runtime: Writer<impl AsyncWrite + Unpin>, stdio: Stdio, moved: &Notify) {
    let is_input = |channel: u8| (channel == STDIN && stdio.stdin) || (channel == RESIZE && stdio.tty);
    while let Some(message) = caller.receive().await {
        moved.notify_one();
        let _ = match &message.as_payload()[..] {
            _ if message.is_ping() => to_runtime.ping().await,
            _ if message.is_pong() || message.is_close() => Ok(()),
            [CLOSE, channel] if is_input(*channel) => to_runtime.finish(stream_id(*channel)).await,
            [channel, bytes @ ..] if is_input(*channel) => to_runtime.data(stream_id(*channel), bytes).await,
            _ => Ok(()),
        };
    }
    let _ = to_runtime.shutdown().await;
}

/// Returns the command's `Status`, which clients expect in one message.
async fn pass_output(
    from_runtime: &mut (impl AsyncRead + Unpin),
    caller: &Socket,
    stdio: Stdio,
    moved: &Notify,
) -> io::Result<Vec<u8>> {
    // An empty message on the lowest channel that has output tells the caller that the session is up.
    let lowest = match stdio {
        Stdio { stdout: true, .. } => STDOUT,
        Stdio { stderr: true, .. } => STDERR,
        _ => STATUS,
    };
    caller.send(message(lowest, &[])).await?;
    let mut status = Vec::new();
    // How the connection ends says nothing: a runtime resets it if it has not read all of the input.
    while let Ok(Some(frame)) = spdy::read(from_runtime).await {
        let Frame::Data { stream, bytes } = frame else { continue };
        moved.notify_one();
        match [STDOUT, STDERR, STATUS].into_iter().find(|channel| stream_id(*channel) == stream) {
            Some(STATUS) => status.extend_from_slice(&bytes),
            Some(channel) => caller.send(message(channel, &bytes)).await?,
            None => {}
        }
    }
    if status.is_empty() { Err(io::Error::other("it ended without a status")) } else { Ok(status) }
}

/// Clients take a session that ends with no status for a success, so one is always sent.
async fn conclude(caller: &Socket, status: io::Result<Vec<u8>>) -> io::Result<()> {
    let status = status.unwrap_or_else(|error| {
        let message = format!("the session with the container runtime failed: {error}");
        json!({"status": "Failure", "reason": "InternalError", "code": 500, "message": message}).to_string().into()
    });
    caller.send(message(STATUS, &status)).await?;
    caller.close().await
}

fn message(channel: u8, bytes: &[u8]) -> Vec<u8> {
    [&[channel][..], bytes].concat()
}
