//! One HTTP GET with its redirects, each on a connection of its own. For probes, hooks and `staticPodURL`.

use std::{error::Error as _, io, pin::pin, sync::Arc};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{Either, select},
};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Frame, Incoming},
    client::conn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_model::Failure;
use rustls::{AlertDescription, ClientConfig, InvalidMessage, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::Instant,
};
use tokio_rustls::TlsConnector;

use crate::{
    Url, UrlError,
    status_line::LenientStatusLine,
    tcp::{DialError, Dialer, describe},
    url::split_origin,
};

const MOST_REQUESTS: usize = 10;
const HEADER_LIMIT: u32 = 256 << 10;
const MOST_HEADERS: usize = 1000;

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// A request, and how far to follow it.
pub struct Get<'a> {
    pub dialer: Dialer<'a>,
    pub url: Url,
    pub headers: HeaderMap,
    /// Called only for an `https` URL.
    pub tls: &'a (dyn Fn() -> Result<ClientConfig, rustls::Error> + Sync),
    /// If not, a redirect to another host is the reply. If so, it is followed without `headers`.
    pub leave_host: bool,
    /// Reading stops once the body is longer than this.
    pub body_limit: usize,
    pub deadline: Option<Instant>,
}

/// The answer that was not followed further.
pub struct Reply {
    pub status: StatusCode,
    /// With the trailers, if there are any.
    pub headers: HeaderMap,
    /// An error if it broke off or came too late.
    pub body: Result<Vec<u8>, Error>,
}

/// Why there is no answer, in the words of Go's HTTP client.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("http: server gave HTTP response to HTTPS client")]
    NotTls,
    #[error(
        "remote error: tls: handshake failure: the server may offer only CBC ciphers, RSA key exchange or \
         TLS before 1.2, which keelet does not speak, or may require a client certificate"
    )]
    NothingInCommon,
    #[error("context deadline exceeded (Client.Timeout exceeded while awaiting headers)")]
    Timeout,
    #[error("{0}")]
    Dial(#[from] DialError),
    #[error("{0}")]
    Redirect(#[from] UrlError),
    #[error("stopped after {MOST_REQUESTS} redirects")]
    TooManyRedirects,
    #[error("context deadline exceeded (Client.Timeout or context cancellation while reading body)")]
    BodyTimeout,
    /// The server does not speak TLS or HTTP as it should.
    #[error("{0}")]
    Protocol(String),
}

impl From<hyper::Error> for Error {
    fn from(error: hyper::Error) -> Self {
        Self::Protocol(if error.is_incomplete_message() { "EOF".into() } else { describe(&error) })
    }
}

/// Makes a header map. Errors name the header and never show its value.
pub fn headers<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<HeaderMap, Failure> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let invalid = |part| Failure::failed(format_args!("invalid header field {part} for {name:?}"));
        let key = HeaderName::try_from(name).map_err(|_| invalid("name"))?;
        let value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| invalid("value"))?;
        headers.try_append(key, value).map_err(|_| invalid("count"))?;
    }
    Ok(headers)
}

impl Get<'_> {
    /// Leaves `url` at the last one that was tried.
    pub async fn send(&mut self) -> Result<Reply, Error> {
        for _ in 0..MOST_REQUESTS {
            let reply = self.send_once().await?;
            let location = match (reply.status.as_u16(), reply.headers.get(header::LOCATION)) {
                (301..=303 | 307 | 308, Some(location)) if !location.is_empty() => location,
                _ => return Ok(reply),
            };
            let location = String::from_utf8_lossy(location.as_bytes());
            let next = match self.url.join(&location) {
                Ok(next) if next.host() == self.url.host() => next,
                _ if !self.leave_host => return Ok(reply),
                elsewhere => {
                    self.headers.clear();
                    elsewhere?
                }
            };
            if split_origin(&location).is_some() {
                self.headers.remove(header::HOST);
            }
            self.url = next;
        }
        Err(Error::TooManyRedirects)
    }

    async fn send_once(&self) -> Result<Reply, Error> {
        let (stream, http2) = before(self.deadline, self.connect()).await.ok_or(Error::Timeout)??;
        let request = self.request(http2).map_err(|error| Error::Protocol(error.to_string()))?;
        if http2 {
            return Box::pin(exchange_http2(stream, request, self.body_limit, self.deadline)).await;
        }
        let mut builder = conn::http1::Builder::new();
        builder.title_case_headers(true).max_buf_size(HEADER_LIMIT as usize);
        builder.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        builder.ignore_invalid_headers_in_responses(true).max_headers(MOST_HEADERS);
        let (mut sender, connection) = builder.handshake(TokioIo::new(LenientStatusLine::new(stream))).await?;
        let reply = pin!(receive(sender.send_request(request), self.body_limit, self.deadline));
        drop(sender);
        // A connection's error shows in the reply.
        match select(reply, pin!(connection)).await {
            Either::Left((reply, connection)) => {
                // One more poll sends TLS's notice of closure, without which servers log an error.
                connection.now_or_never();
                reply
            }
            Either::Right((_, reply)) => reply.await,
        }
    }

    /// Also tells whether the server chose HTTP/2.
    async fn connect(&self) -> Result<(Box<dyn Stream>, bool), Error> {
        let stream = self.dialer.connect_to_send(&self.url.address()).await?;
        if !self.url.is_https() {
            return Ok((Box::new(stream), false));
        }
        let other = |error: &dyn std::error::Error| Error::Protocol(format!("tls: {}", describe(error)));
        let name = ServerName::try_from(self.url.host().to_owned()).map_err(|error| other(&error))?;
        let connector = TlsConnector::from(Arc::new((self.tls)().map_err(|error| other(&error))?));
        let stream = Box::pin(connector.connect(name, stream)).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => Error::NotTls,
                Some(rustls::Error::AlertReceived(
                    AlertDescription::HandshakeFailure
                    | AlertDescription::InsufficientSecurity
                    | AlertDescription::ProtocolVersion,
                )) => Error::NothingInCommon,
                _ => other(&error),
            }
        })?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), http2))
    }

    fn request(&self, http2: bool) -> Result<Request<Full<Bytes>>, http::Error> {
        let mut headers = self.headers.clone();
        let host = match headers.remove(header::HOST).filter(|host| !host.is_empty()) {
            Some(host) => host,
            None => self.url.authority().try_into()?,
        };
        let mut uri = http::Uri::builder().path_and_query(self.url.resource());
        if http2 {
            uri = uri.scheme(self.url.scheme()).authority(host.as_bytes());
        } else {
            headers.try_insert(header::HOST, host)?;
            headers.try_insert(header::CONNECTION, HeaderValue::from_static("close"))?;
        }
        let mut request = Request::get(uri.build()?).body(Full::default())?;
        *request.headers_mut() = headers;
        Ok(request)
    }
}

/// Sends one request on a new connection that speaks HTTP/2.
pub async fn exchange_http2(
    stream: Box<dyn Stream>,
    request: Request<Full<Bytes>>,
    body_limit: usize,
    deadline: Option<Instant>,
) -> Result<Reply, Error> {
    let response = async {
        let mut builder = conn::http2::Builder::new(TokioExecutor::new());
        let (mut sender, connection) =
            builder.max_header_list_size(HEADER_LIMIT).handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    };
    receive(response, body_limit, deadline).await
}

async fn receive(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
    body_limit: usize,
    deadline: Option<Instant>,
) -> Result<Reply, Error> {
    let (mut head, mut incoming) = before(deadline, response).await.ok_or(Error::Timeout)??.into_parts();
    let ends_at_close =
        ![header::CONTENT_LENGTH, header::TRANSFER_ENCODING].iter().any(|name| head.headers.contains_key(name));
    let read = async {
        let mut body = Vec::new();
        while body.len() <= body_limit
            && let Some(frame) = incoming.frame().await
        {
            match frame.map(Frame::into_data) {
                Ok(Ok(data)) => body.extend_from_slice(&data),
                Ok(Err(frame)) => head.headers.extend(frame.into_trailers().unwrap_or_default()),
                Err(error) if ends_at_close && lacks_close_notify(&error) => break,
                Err(error) => return Err(Error::Protocol(describe(&error))),
            }
        }
        Ok(body)
    };
    let body = before(deadline, read).await.unwrap_or(Err(Error::BodyTimeout));
    Ok(Reply { status: head.status, headers: head.headers, body })
}

/// Many servers close a TLS connection without notice.
fn lacks_close_notify(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
}

async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}
