//! Connections that leave nothing behind, and the TCP probe.

use std::{fmt, io, time::Duration};

use keelet_model::probe::ProbeResult;
use socket2::SockRef;
use tokio::{io::AsyncWriteExt, net::TcpStream};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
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

/// Dropping the stream resets the connection, so that no port or conntrack entry sits in `TIME_WAIT`.
pub(crate) async fn connect(address: &Address) -> Result<TcpStream, String> {
    let failed = |error: io::Error| format!("dial tcp {address}: connect: {}", describe(&error));
    let stream = TcpStream::connect((address.host.as_str(), address.port)).await.map_err(failed)?;
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(stream)
}

/// The root cause in the words that people search for: `connection refused`.
pub(crate) fn describe(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    text.split_once(" (os error").map(|(words, _)| words.to_lowercase()).unwrap_or(text)
}

pub(crate) async fn probe(address: &Address, timeout: Duration) -> ProbeResult {
    match tokio::time::timeout(timeout, connect(address)).await {
        Ok(Ok(mut stream)) => {
            // With a FIN ahead of the reset, the application reads a plain end of file and logs no error.
            let _ = stream.shutdown().await;
            ProbeResult::Passed
        }
        Ok(Err(message)) => ProbeResult::Failed(message),
        Err(_) => ProbeResult::Failed(format!("dial tcp {address}: i/o timeout")),
    }
}
