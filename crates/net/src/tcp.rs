//! TCP connections that are used for one exchange.

use std::{fmt, io, net::SocketAddr};

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};
use tokio::net::{TcpSocket, TcpStream};

use crate::Resolver;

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
pub enum DialError {
    #[error("dial tcp: lookup {}: {}", .0.host, describe(.1))]
    Lookup(Address, io::Error),
    #[error("dial tcp {}: connect: {}", .0, describe(.1))]
    Connect(Address, io::Error),
}

impl DialError {
    /// Whether the fault is this process's, and says nothing about the other end.
    pub fn is_exhaustion(&self) -> bool {
        let (Self::Lookup(_, cause) | Self::Connect(_, cause)) = self;
        is_exhaustion(cause)
    }
}

/// Makes connections on someone's behalf.
#[derive(Clone, Copy)]
pub struct Dialer<'a> {
    pub resolver: &'a Resolver,
    /// Whose share of the resolver's threads a lookup takes.
    pub owner: &'a str,
}

impl Dialer<'_> {
    /// Tries each of the addresses that a name has, in turn. The caller sets the deadline.
    pub async fn connect(self, address: &Address) -> Result<TcpStream, DialError> {
        self.connect_with(address, |_| Ok(())).await
    }

    /// For a caller that writes at once. The last packet of the handshake waits for its first bytes, so the server
    /// wakes once, and a probe has a packet less.
    pub(crate) async fn connect_to_send(self, address: &Address) -> Result<TcpStream, DialError> {
        self.connect_with(address, |socket| Ok(rustix::net::sockopt::set_tcp_quickack(socket, false)?)).await
    }

    async fn connect_with(self, address: &Address, configure: Configure) -> Result<TcpStream, DialError> {
        let candidates = self.resolver.lookup(self.owner, address).await;
        let mut errors = Vec::new();
        for candidate in candidates.map_err(|cause| DialError::Lookup(address.clone(), cause))? {
            match open(candidate, configure).await {
                Ok(stream) => return Ok(stream),
                Err(error) => errors.push(error),
            }
        }
        Err(DialError::Connect(address.clone(), most_telling(errors)))
    }
}

type Configure = fn(&TcpSocket) -> io::Result<()>;

async fn open(address: SocketAddr, configure: Configure) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    configure(&socket)?;
    socket.connect(address).await
}

/// Of the errors for a name's addresses, the one that says most about why none was reached.
fn most_telling(errors: Vec<io::Error>) -> io::Error {
    let rank = |error: &io::Error| match error.kind() {
        // It means that ports have run out, but also that the address is of a family that the node does not have.
        io::ErrorKind::AddrNotAvailable => 2,
        _ if is_exhaustion(error) => 0,
        _ => 1,
    };
    errors.into_iter().min_by_key(rank).unwrap_or_else(|| io::Error::other("the name has no address"))
}

/// Whether the process or the node has run out of descriptors, ports, threads or memory.
pub fn is_exhaustion(error: &io::Error) -> bool {
    use Errno as E;
    let shortages = [E::MFILE, E::NFILE, E::NOMEM, E::NOBUFS, E::NOSPC, E::AGAIN, E::ADDRNOTAVAIL, E::ADDRINUSE];
    Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
}

/// How many sockets one party may hold: `wanted`, or `1 / parts` of the process's descriptors if that is fewer.
pub fn descriptor_share(wanted: usize, parts: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok());
    wanted.min(limit.unwrap_or(usize::MAX) / parts).max(1)
}

/// The root cause in the words that people search for: `connection refused`.
pub fn describe(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    text.split_once(" (os error").map(|(words, _)| words.to_lowercase()).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_shortage_is_told_from_the_other_ends_refusal() {
        for (errors, is_ours) in [
            (vec![Errno::CONNREFUSED], false),
            (vec![Errno::ADDRNOTAVAIL], true),
            (vec![Errno::ADDRNOTAVAIL, Errno::CONNREFUSED], false),
            (vec![Errno::CONNREFUSED, Errno::MFILE], true),
            (vec![], false),
        ] {
            let cause = most_telling(errors.iter().map(|errno| (*errno).into()).collect());
            assert_eq!(is_exhaustion(&cause), is_ours, "{errors:?}");
        }
    }
}
