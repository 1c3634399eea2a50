//! TCP connections to the API server or its proxy, in spite of a deaf name server or a shortage of descriptors.

use std::{io, net::SocketAddr, os::unix::net::UnixDatagram, sync::Arc, time::Duration};

use keelet_net::{
    Resolver,
    tcp::{Address, is_exhaustion},
};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::{net::TcpStream, time::timeout};

/// For each address. It is short because the kernel's own retries soon come seconds apart.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3500);
/// How long a lookup may take before the addresses that the one before it found are used.
const LOOKUP_GRACE: Duration = Duration::from_secs(2);
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

/// The resolver and the spare descriptors of one pool of connections. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Sockets {
    resolver: Resolver,
    spares_wanted: usize,
    /// Kept open only to be closed when the process has no other descriptor left.
    spares: Arc<Mutex<Vec<UnixDatagram>>>,
}

impl Sockets {
    pub(super) fn with_spare_descriptors() -> Self {
        let sockets = Self { spares_wanted: 4, ..Self::default() };
        sockets.refill_spares();
        sockets
    }

    pub(super) async fn connect(&self, address: &Address) -> io::Result<TcpStream> {
        let mut last = io::Error::other("the name has no address");
        for candidate in self.lookup(address).await? {
            match timeout(CONNECT_TIMEOUT, self.connect_to(candidate)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => last = error,
                Err(elapsed) => last = elapsed.into(),
            }
        }
        Err(last)
    }

    async fn lookup(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        let lookup = self.resolver.lookup("the API client", address);
        let Some(earlier) = self.resolver.last_answer(address) else { return lookup.await };
        match timeout(LOOKUP_GRACE, lookup).await {
            Ok(Ok(addresses)) => Ok(addresses),
            _ => Ok(earlier),
        }
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.refill_spares();
        let stream = match TcpStream::connect(address).await {
            Err(error) if is_exhaustion(&error) => {
                self.spares.lock().pop().ok_or(error)?;
                TcpStream::connect(address).await
            }
            outcome => outcome,
        };
        // A failed attempt gives its descriptor back.
        self.refill_spares();
        let stream = stream?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(stream)
    }

    fn refill_spares(&self) {
        let mut spares = self.spares.lock();
        while spares.len() < self.spares_wanted
            && let Ok(spare) = UnixDatagram::unbound()
        {
            spares.push(spare);
        }
    }
}
