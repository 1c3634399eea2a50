//! A gRPC client for a Unix socket, straight on HTTP/2. tonic's takes each call through three tasks, and a pod's start
//! makes over a dozen calls.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use h2::{RecvStream, client::SendRequest};
use keelet_host::Socket;
use tokio::{sync::Mutex, task::JoinHandle};
use tonic::{Code, Status};

use super::{PREFIX, framed, request_head};
use crate::{Batched, TraceParent};

/// A full node's listing fits, and so arrives without a pause.
const WINDOW: u32 = 4 << 20;

/// Connects on first use, and again on the first call after the connection is lost.
pub struct Channel {
    socket: PathBuf,
    largest_message: usize,
    sender: Mutex<Option<SendRequest<Bytes>>>,
}

/// The answer to a call.
pub struct Messages {
    /// From the headers of an answer that has no messages, or else from the trailers.
    status: Option<Status>,
    body: RecvStream,
    unread: BytesMut,
    largest_message: usize,
}

/// Why a call has not succeeded.
#[derive(Debug)]
pub enum Error {
    /// The server's own answer.
    Status(Status),
    /// No whole answer came.
    Transport(String),
}

impl From<h2::Error> for Error {
    fn from(error: h2::Error) -> Self {
        Self::Transport(error.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Transport(error.to_string())
    }
}

impl Channel {
    /// An answer with a message of over `largest_message` bytes fails its call.
    pub fn new(socket: PathBuf, largest_message: usize) -> Self {
        Self { socket, largest_message, sender: Mutex::default() }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// The server is told of `timeout`. It is the caller's to enforce.
    pub async fn unary(&self, method: &str, message: &[u8], timeout: Duration) -> Result<Bytes, Error> {
        let mut messages = self.stream(method, message, Some(timeout)).await?;
        let reply = messages.next().await?;
        match (reply, messages.next().await?) {
            (Some(reply), None) => Ok(reply),
            _ => Err(Error::Transport("the answer does not have exactly one message".into())),
        }
    }

    /// Dropping the future, or the messages, cancels the call.
    pub async fn stream(&self, method: &str, message: &[u8], timeout: Option<Duration>) -> Result<Messages, Error> {
        let mut head = request_head("localhost", method);
        if let Some(timeout) = timeout {
            head = head.header("grpc-timeout", timeout_header(timeout));
        }
        if let Some(parent) = TraceParent::current() {
            head = head.header("traceparent", parent.to_string());
        }
        let (head, message) = (head.body(()).map_err(io::Error::other)?, framed(message)?);
        let (response, mut body) = self.sender().await?.send_request(head, false)?;
        body.send_data(message, true)?;
        let (head, body) = response.await?.into_parts();
        Ok(Messages {
            status: Status::from_header_map(&head.headers),
            body,
            unread: BytesMut::new(),
            largest_message: self.largest_message,
        })
    }

    async fn sender(&self) -> Result<SendRequest<Bytes>, Error> {
        let mut current = self.sender.lock().await;
        // A clone has no call of its own to wait for, so this only asks whether the connection takes new ones.
        if let Some(sender) = current.clone()
            && let Ok(sender) = sender.ready().await
        {
            return Ok(sender);
        }
        let (sender, _connection) = Box::pin(connect(&self.socket)).await?;
        Ok(current.insert(sender).clone())
    }
}

/// Opens a connection that makes no calls. The future that this returns keeps it open, and ends when the server closes it.
pub async fn watch_server(socket: &Path) -> Result<impl Future<Output = ()> + use<>, Error> {
    let (sender, connection) = connect(socket).await?;
    Ok(async move {
        let _however_it_ends = connection.await;
        drop(sender);
    })
}

async fn connect(socket: &Path) -> Result<(SendRequest<Bytes>, JoinHandle<Result<(), h2::Error>>), Error> {
    let stream = Batched::new(Socket::connect(socket).await?);
    let mut builder = h2::client::Builder::new();
    builder.enable_push(false).initial_window_size(WINDOW).initial_connection_window_size(2 * WINDOW);
    let (sender, connection) = builder.handshake(stream).await?;
    // Its error reaches each call on it.
    Ok((sender, tokio::spawn(connection)))
}

/// The header has at most eight digits. It is rounded up, so that the server never gives up first.
fn timeout_header(timeout: Duration) -> String {
    match timeout.as_micros().div_ceil(1000) {
        millis @ ..100_000_000 => format!("{millis}m"),
        millis => format!("{}H", millis.div_ceil(3_600_000).min(99_999_999)),
    }
}

impl Messages {
    /// `None` once the call has succeeded. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            if let Some(message) = take_message(&mut self.unread, self.largest_message)? {
                return Ok(Some(message));
            }
            // Nothing is read past the status: a server that refuses before it has the whole request then resets the stream.
            match &self.status {
                Some(status) if status.code() != Code::Ok => return Err(Error::Status(status.clone())),
                Some(_) if self.unread.is_empty() => return Ok(None),
                Some(_) => return Err(Error::Transport("the answer ends in the middle of a message".into())),
                None => self.read_frame().await?,
            }
        }
    }

    async fn read_frame(&mut self) -> Result<(), Error> {
        if let Some(data) = self.body.data().await.transpose()? {
            self.unread.extend_from_slice(&data);
            return Ok(self.body.flow_control().release_capacity(data.len())?);
        }
        let status = self.body.trailers().await?.as_ref().and_then(Status::from_header_map);
        self.status = Some(status.ok_or_else(|| Error::Transport("the answer has no gRPC status".into()))?);
        Ok(())
    }
}

/// `None` until a whole message has come.
fn take_message(unread: &mut BytesMut, largest: usize) -> Result<Option<Bytes>, Error> {
    let Some(&[compressed, ref length @ ..]) = unread.first_chunk::<PREFIX>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if compressed != 0 || length > largest {
        return Err(Error::Transport(format!("a message is compressed, or over {} MiB", largest >> 20)));
    }
    if let missing @ 1.. = (PREFIX + length).saturating_sub(unread.len()) {
        unread.reserve(missing);
        return Ok(None);
    }
    unread.advance(PREFIX);
    Ok(Some(unread.split_to(length).freeze()))
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, Response};
    use proptest::{prelude::*, test_runner::RngSeed};
    use tokio::net::UnixListener;

    use super::*;

    fn status(code: &'static str) -> HeaderMap {
        HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())])
    }

    /// What a call makes of an answer with these headers, body and trailers. The server reads none of its large request.
    async fn answered(headers: HeaderMap, body: &'static [u8], trailers: Option<HeaderMap>) -> Result<Bytes, Error> {
        let directory = tempfile::tempdir().unwrap();
        let channel = Channel::new(directory.path().join("socket"), 64 << 20);
        let listener = UnixListener::bind(channel.socket()).unwrap();
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            let (_, mut respond) = connection.accept().await.unwrap().unwrap();
            let mut response = Response::new(());
            *response.headers_mut() = headers;
            let mut stream = respond.send_response(response, false).unwrap();
            stream.send_data(Bytes::from_static(body), trailers.is_none()).unwrap();
            if let Some(trailers) = trailers {
                stream.send_trailers(trailers).unwrap();
            }
            drop((stream, respond));
            connection.accept().await;
        });
        channel.unary("/a/B", &vec![0; 1 << 20], Duration::from_secs(60)).await
    }

    #[tokio::test]
    async fn only_one_whole_message_with_a_good_status_is_a_reply() {
        assert_eq!(answered(HeaderMap::new(), b"\0\0\0\0\x02hi", Some(status("0"))).await.unwrap(), "hi");
        for (headers, trailers) in [(status("5"), None), (HeaderMap::new(), Some(status("5")))] {
            let refused = answered(headers, b"", trailers).await;
            assert!(matches!(refused, Err(Error::Status(status)) if status.code() == Code::NotFound));
        }
        for (body, code) in [
            (&b"\0\0\0\0\x02hi"[..], None),
            (b"", Some("0")),
            (b"\0\0\0\0\x03hi", Some("0")),
            (b"\0\0\0\0\0\0\0\0\0\0", Some("0")),
            (b"\x01\0\0\0\x02hi", Some("0")),
            (b"\0\x04\0\0\x01", Some("0")),
            (b"<html>", None),
        ] {
            let broken = answered(HeaderMap::new(), body, code.map(status)).await;
            assert!(matches!(broken, Err(Error::Transport(_))), "{body:?}: {broken:?}");
        }
    }

    #[test]
    fn a_timeout_is_rounded_up_to_what_the_header_can_hold() {
        let timeouts = [Duration::from_micros(1500), Duration::from_secs(100_000), Duration::MAX];
        assert_eq!(timeouts.map(timeout_header), ["2m", "28H", "99999999H"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_are_found_however_they_are_cut_up(sent: Vec<Vec<u8>>, piece in 1..40_usize) {
            let stream: Vec<u8> = sent.iter().flat_map(|message| framed(message).unwrap()).collect();
            let (mut unread, mut received) = (BytesMut::new(), Vec::new());
            for data in stream.chunks(piece) {
                unread.extend_from_slice(data);
                received.extend(std::iter::from_fn(|| take_message(&mut unread, 64 << 20).unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }
}
