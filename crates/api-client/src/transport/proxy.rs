//! Which proxy to use, and the tunnel through it.

use std::{io, net::IpAddr};

use hyper_util::{
    client::{legacy::connect::proxy::Tunnel, proxy::matcher::Matcher},
    rt::TokioIo,
};
use keelet_net::{Url, tcp::describe};
use tower::{ServiceExt, service_fn};

use super::{
    dial::Io,
    socket::Sockets,
    tls::{self, Trust, TrustError},
};
use crate::SetupError;

/// The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for the server.
pub(crate) fn from_environment(server: &Url) -> Result<Option<Url>, SetupError> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().find_map(|name| std::env::var(name).ok().filter(|set| !set.is_empty()))
    };
    if is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) {
        return Ok(None);
    }
    let name = if server.is_https() { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let proxy = variable(name).map(|proxy| Url::with_default_scheme(&proxy, "http"));
    proxy.transpose().map_err(|cause| SetupError(format!("${name}: {cause}")))
}

/// As in Go, loopback never goes through a proxy.
fn is_exempt(server: &Url, no_proxy: &str) -> bool {
    let host = server.host();
    if host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) {
        return true;
    }
    let entries: Vec<_> = no_proxy.split(',').filter_map(|entry| in_curl_syntax(entry.trim(), server)).collect();
    // The matcher says only whether it would use the proxy that it is given, so any will do.
    Matcher::builder().all("proxy").no(entries.join(",")).build().intercept(server.uri()).is_none()
}

/// An entry of Go's `NO_PROXY` as hyper-util, which follows curl, must be given it. `None` if it is not for `server`.
fn in_curl_syntax<'a>(entry: &'a str, server: &'a Url) -> Option<&'a str> {
    if entry == "*" {
        return Some(server.host());
    }
    let is_ip_or_network = entry.contains('/') || entry.parse::<IpAddr>().is_ok();
    let name = match entry.rsplit_once(':') {
        Some(_) if is_ip_or_network => entry,
        Some((name, port)) if port.parse() == Ok(server.address().port) => name.trim_matches(['[', ']']),
        Some(_) => return None,
        None => entry,
    };
    let name = name.trim_start_matches('*');
    // In Go, a leading dot leaves the domain itself out.
    let is_own_domain = name.strip_prefix('.').is_some_and(|domain| domain.eq_ignore_ascii_case(server.host()));
    if is_own_domain { None } else { Some(name) }
}

/// A proxy that is asked for a tunnel with `CONNECT`.
#[derive(Clone)]
pub(crate) struct Proxy {
    url: Url,
    /// `None` for plain HTTP.
    trust: Option<Trust>,
}

impl Proxy {
    /// It blocks, to read the machine's authorities for an `https` proxy.
    pub(crate) fn new(url: Url) -> Result<Self, TrustError> {
        let trust = if url.is_https() { Some(Trust::new(url.host(), tls::system_verifier()?)?) } else { None };
        Ok(Self { url, trust })
    }

    pub(super) async fn tunnel(&self, sockets: &Sockets, server: &Url) -> io::Result<Box<dyn Io>> {
        let (proxy, sockets) = (self.clone(), sockets.clone());
        let mut tunnel =
            Tunnel::new(self.url.uri().clone(), service_fn(move |_| proxy.clone().connect(sockets.clone())));
        if let Some(authorization) = self.url.basic_authorization() {
            tunnel = tunnel.with_auth(authorization.clone());
        }
        match tunnel.oneshot(server.uri().clone()).await {
            Ok(io) => Ok(io.into_inner()),
            Err(error) => Err(io::Error::other(format!("proxy {}: {}", self.url.authority(), describe(&error)))),
        }
    }

    async fn connect(self, sockets: Sockets) -> io::Result<TokioIo<Box<dyn Io>>> {
        let io: Box<dyn Io> = Box::new(sockets.connect(&self.url.address()).await?);
        let Some(trust) = &self.trust else { return Ok(TokioIo::new(io)) };
        let (io, _) = tls::secure(io, trust, None, &[]).await?;
        Ok(TokioIo::new(io))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_matches_domains_ports_and_networks() {
        for (server, list, exempt) in [
            ("api.corp.test:6443", "a, Corp.test", true),
            ("api.corp.test:6443", "*.corp.test:6443", true),
            ("api.corp.test:6443", "corp.test:443,orp.test,,", false),
            ("corp.test", ".corp.test", false),
            ("10.1.2.3", "10.0.0.0/8", true),
            ("10.1.2.3", "10.0.0.0/16,2.3,::/0,10.1.2.3/x", false),
            ("[fd00::1]:6443", "fd00::1", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("127.0.0.1", "", true),
            ("anything", "*", true),
            ("10.1.2.3", "*", true),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
        ] {
            assert_eq!(
                is_exempt(&Url::with_default_scheme(server, "https").unwrap(), list),
                exempt,
                "{server} in {list}"
            );
        }
    }
}
