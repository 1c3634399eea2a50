//! TCP connections that are used for one exchange.

use std::{fmt, io, time::Duration};

use socket2::SockRef;
use tokio::net::TcpStream;

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Why there is no connection, in Go's words.
#[derive(Debug, thiserror::Error)]
#[error("dial tcp {address}: connect: {}", describe(.cause))]
pub struct DialError {
    address: Address,
    cause: io::Error,
}

/// Dropping the stream resets the connection, so that no port or conntrack entry sits in `TIME_WAIT`.
pub async fn connect(address: &Address) -> Result<TcpStream, DialError> {
    let failed = |cause| DialError { address: address.clone(), cause };
    let stream = TcpStream::connect((address.host.as_str(), address.port)).await.map_err(failed)?;
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(stream)
}

/// The root cause in the words that people search for: `connection refused`.
pub fn describe(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    text.split_once(" (os error").map(|(words, _)| words.to_lowercase()).unwrap_or(text)
}
