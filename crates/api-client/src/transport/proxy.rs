//! Which proxy to use, and the tunnel through it.

use std::{io, net::IpAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelet_host::blocking;
use keelet_model::{Failure, text::printable};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    dial::{self, Io},
    tls::{self, Trust},
};
use crate::kubeconfig::Url;

const LONGEST_HEAD: usize = 16 << 10;

/// The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for the server.
pub(crate) fn from_environment(server: &Url) -> Result<Option<Url>, String> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().find_map(|name| std::env::var(name).ok().filter(|set| !set.is_empty()))
    };
    let name = if server.secure { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let proxy = variable(name).filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()));
    proxy.map(|proxy| Url::parse(&proxy, false).map_err(|cause| format!("${name}: {cause}"))).transpose()
}

fn is_exempt(server: &Url, no_proxy: &str) -> bool {
    let (host, ip) = (server.host.to_lowercase(), server.host.parse::<IpAddr>().ok());
    let matches = |entry: &str| {
        if let Some((network, bits)) = entry.split_once('/') {
            return ip.is_some_and(|ip| is_within(ip, network, bits).unwrap_or(false));
        }
        let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
            Some((name, port)) if port.parse() == Ok(server.port) => name.trim_matches(['[', ']']),
            Some(_) => return false,
            None => entry,
        };
        match (ip, name.trim_start_matches('*')) {
            (Some(ip), _) => name.parse() == Ok(ip),
            (None, "") => false,
            (None, domain) if domain.starts_with('.') => host.ends_with(domain),
            (None, domain) => host == domain || host.ends_with(&format!(".{domain}")),
        }
    };
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| entry == "*" || matches(entry))
}

fn is_within(ip: IpAddr, network: &str, bits: &str) -> Option<bool> {
    let common = match (ip, network.parse().ok()?) {
        (IpAddr::V4(ip), IpAddr::V4(network)) => (ip.to_bits() ^ network.to_bits()).leading_zeros(),
        (IpAddr::V6(ip), IpAddr::V6(network)) => (ip.to_bits() ^ network.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(common >= bits.parse().ok()?)
}

pub(super) async fn tunnel(proxy: &Url, server: &Url) -> io::Result<Box<dyn Io>> {
    let mut io = dial::tcp(proxy).await?;
    if proxy.secure {
        let host = proxy.host.clone();
        let trust = blocking(move || {
            tls::system_roots().and_then(|roots| Trust::new(&host, Some(roots))).map_err(Failure::failed)
        })
        .await
        .map_err(io::Error::other)?;
        (io, _) = tls::secure(io, &trust, None, &[]).await?;
    }
    let Url { host, port, .. } = server;
    let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let login = proxy.login.as_deref().map(|login| {
        let login = BASE64_STANDARD.encode(percent_decode_str(login).collect::<Vec<_>>());
        format!("Proxy-Authorization: Basic {login}\r\n")
    });
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", login.unwrap_or_default());
    io.write_all(request.as_bytes()).await?;
    io.flush().await?;
    // Byte by byte, since whatever follows the head belongs to the server.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if head.len() == LONGEST_HEAD {
            return Err(io::Error::other("its answer is too long"));
        }
        head.push(io.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    let status = head.lines().next().unwrap_or_default();
    if status.split(' ').nth(1).is_some_and(|code| code.starts_with('2')) {
        Ok(io)
    } else {
        Err(io::Error::other(format!("it answered {}", printable(status))))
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
        ] {
            assert_eq!(is_exempt(&Url::parse(server, true).unwrap(), list), exempt, "{server} in {list}");
        }
    }
}
