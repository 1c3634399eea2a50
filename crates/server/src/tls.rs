//! TLS versions and cipher suites, and the handshakes of both directions.

use std::{io, sync::Arc};

use keelet_net::tls;
use rustls::{
    CipherSuite, ClientConfig, ServerConfig, SupportedProtocolVersion,
    crypto::CryptoProvider,
    pki_types::ServerName,
    server::NoServerSessionStorage,
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio::{net::TcpStream, sync::watch};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::{ServerSettings, StartError, client_ca::Trust};

/// The certificate to serve. Handshakes fail while there is none.
pub type ServingCertificate = watch::Receiver<Option<Arc<CertifiedKey>>>;

static FROM_TLS12: &[&SupportedProtocolVersion] = &[&TLS13, &TLS12];
static FROM_TLS13: &[&SupportedProtocolVersion] = &[&TLS13];

const OFFERED: [(&str, CipherSuite); 8] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];
/// As in Go, these may be named, but all of them are always on.
const TLS13_SUITES: [&str; 3] = ["TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"];
/// Go has these and rustls does not.
const NOT_OFFERED: [&str; 16] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

pub(crate) struct Tls {
    provider: Arc<CryptoProvider>,
    versions: &'static [&'static SupportedProtocolVersion],
    certificate: ServingCertificate,
}

impl Tls {
    pub(crate) fn new(settings: &ServerSettings, certificate: ServingCertificate) -> Result<Self, StartError> {
        let versions = match settings.tls_min_version.as_str() {
            "" | "VersionTLS12" => FROM_TLS12,
            "VersionTLS13" => FROM_TLS13,
            old @ ("VersionTLS10" | "VersionTLS11") => {
                tracing::warn!("tlsMinVersion is {old}, but keelet speaks TLS 1.2 and later only");
                FROM_TLS12
            }
            other => return Err(StartError::setting("tlsMinVersion", format!("unknown TLS version {other:?}"))),
        };
        Ok(Self { provider: Arc::new(provider_with(&settings.tls_cipher_suites)?), versions, certificate })
    }

    /// Takes whatever certificate the client proves to hold. Authentication verifies it, for each request.
    pub(crate) async fn accept(
        &self,
        tcp: TcpStream,
        trust: Option<&Trust>,
    ) -> io::Result<server::TlsStream<TcpStream>> {
        let key = self.certificate.borrow().clone().ok_or(io::Error::other("there is no serving certificate yet"))?;
        let builder = ServerConfig::builder_with_provider(self.provider.clone());
        let builder = builder.with_protocol_versions(self.versions).map_err(io::Error::other)?;
        let builder = match trust {
            Some(trust) => builder.with_client_cert_verifier(tls::any_client(&trust.subjects())),
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(tcp).await
    }
}

/// A runtime's streaming server has a certificate that it made up itself, so like the kubelet we do not check it.
pub(crate) async fn connect_to_runtime(tcp: TcpStream) -> io::Result<client::TlsStream<TcpStream>> {
    let builder = ClientConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions();
    let config = builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(tls::any_server());
    let name = ServerName::from(tcp.peer_addr()?.ip());
    TlsConnector::from(Arc::new(config.with_no_client_auth())).connect(name, tcp).await
}

fn provider_with(names: &[String]) -> Result<CryptoProvider, StartError> {
    let mut provider = tls::provider();
    let (mut chosen, mut missing) = (Vec::new(), Vec::new());
    for name in names.iter().map(String::as_str) {
        match OFFERED.iter().find(|(known, _)| *known == name) {
            Some((_, suite)) => chosen.push(*suite),
            None if NOT_OFFERED.contains(&name) => missing.push(name),
            None if TLS13_SUITES.contains(&name) => {}
            None => return Err(StartError::setting("tlsCipherSuites", format!("unknown cipher suite {name:?}"))),
        }
    }
    if !missing.is_empty() {
        let rest = if chosen.is_empty() { "; only TLS 1.3 is left" } else { "" };
        tracing::warn!("tlsCipherSuites: keelet cannot offer {}{rest}", missing.join(", "));
    }
    if !names.is_empty() {
        provider.cipher_suites.retain(|suite| suite.tls13().is_some() || chosen.contains(&suite.suite()));
    }
    Ok(provider)
}
