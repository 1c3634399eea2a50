//! Name lookups. `getaddrinfo` blocks and cannot be cancelled, so each runs behind a [`Bulkhead`].

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    os::unix::net::UnixDatagram,
    sync::Arc,
    time::{Duration, Instant},
};

use keelet_host::{Bulkhead, Unfinished};
use parking_lot::Mutex;

use crate::tcp::{Address, is_exhaustion};

const THREADS_PER_OWNER: usize = 4;
/// Enough for the C library to give up on two name servers, and hear from a third.
const TIMEOUT: Duration = Duration::from_secs(12);
/// Answers for other names are forgotten at this age.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// Looks names up on threads of its own: one at a time for each name, and a few at a time for each owner.
///
/// It is no cache. An answer is shared only with those who were already asking when it came.
#[derive(Clone)]
pub struct Resolver {
    bulkhead: Bulkhead,
    answers: Arc<Mutex<HashMap<String, Answer>>>,
    getaddrinfo: fn(&str) -> io::Result<Vec<SocketAddr>>,
}

#[derive(Clone)]
struct Answer {
    addresses: Vec<SocketAddr>,
    at: Instant,
}

impl Default for Resolver {
    fn default() -> Self {
        Self { bulkhead: Bulkhead::new(THREADS_PER_OWNER, TIMEOUT), answers: Arc::default(), getaddrinfo }
    }
}

impl Resolver {
    /// Where to connect. `owner` is whose share of threads the lookup takes; an IP address takes none.
    pub async fn lookup(&self, owner: &str, address: &Address) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = address.host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(ip, address.port)]);
        }
        let (resolver, host, asked_at) = (self.clone(), address.host.clone(), Instant::now());
        let lookup = self.bulkhead.run(owner, &address.host, move || resolver.resolve(host, asked_at));
        match Box::pin(lookup).await {
            Ok(addresses) => Ok(with_port(addresses?, address.port)),
            Err(Unfinished::NoThread(_, error)) => Err(error),
            Err(unfinished) => Err(unfinished.into()),
        }
    }

    /// What the latest successful lookup found, for a caller that prefers an old address to none.
    pub fn last_answer(&self, address: &Address) -> Option<Vec<SocketAddr>> {
        let answer = self.answers.lock().get(&address.host)?.clone();
        Some(with_port(answer.addresses, address.port))
    }

    fn resolve(&self, host: String, asked_at: Instant) -> io::Result<Vec<SocketAddr>> {
        if let Some(answer) = self.answers.lock().get(&host)
            && answer.at >= asked_at
        {
            return Ok(answer.addresses.clone());
        }
        let addresses = (self.getaddrinfo)(&host)?;
        let mut answers = self.answers.lock();
        answers.retain(|_, answer| answer.at.elapsed() < KEPT_FOR);
        answers.insert(host, Answer { addresses: addresses.clone(), at: Instant::now() });
        Ok(addresses)
    }
}

fn getaddrinfo(host: &str) -> io::Result<Vec<SocketAddr>> {
    match (host, 0).to_socket_addrs() {
        Ok(addresses) => Ok(addresses.collect()),
        // Without descriptors, the C library can report that the name does not exist.
        Err(error) => Err(UnixDatagram::unbound().err().filter(is_exhaustion).unwrap_or(error)),
    }
}

fn with_port(mut addresses: Vec<SocketAddr>, port: u16) -> Vec<SocketAddr> {
    for address in &mut addresses {
        address.set_port(port);
    }
    addresses
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures::FutureExt;

    use super::*;

    static STUCK: AtomicUsize = AtomicUsize::new(0);

    fn deaf_to_some(host: &str) -> io::Result<Vec<SocketAddr>> {
        if host.starts_with("deaf") {
            STUCK.fetch_add(1, SeqCst);
            loop {
                std::thread::park();
            }
        }
        Ok(vec![([127, 0, 0, 1], 0).into()])
    }

    #[tokio::test]
    async fn names_that_never_resolve_take_one_owners_threads_and_delay_no_other() {
        let resolver = Resolver { getaddrinfo: deaf_to_some, ..Resolver::default() };
        let address = |host: String| Address { host, port: 80 };
        for number in 0..100 {
            assert!(resolver.lookup("stuck", &address(format!("deaf{}", number % 10))).now_or_never().is_none());
        }
        let (good, expected) = (address("good".into()), vec![([127, 0, 0, 1], 80).into()]);
        assert_eq!(resolver.lookup("bystander", &good).await.unwrap(), expected);
        assert_eq!(resolver.last_answer(&good), Some(expected));
        assert!(STUCK.load(SeqCst) <= THREADS_PER_OWNER);
    }
}
