//! Whom to trust, and the client's side of TLS.

use std::{io, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        Resumption, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    sign::SingleCertAndKey,
};
use tokio_rustls::TlsConnector;

use super::dial::Io;
use crate::certificates::Identity;

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Clone)]
pub(crate) struct Trust {
    name: ServerName<'static>,
    verifier: Arc<dyn ServerCertVerifier>,
}

impl Trust {
    /// With no roots, any certificate passes.
    pub(crate) fn new(name: &str, roots: Option<RootCertStore>) -> Result<Self, String> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| format!("{name:?} is not a host name"))?;
        let provider = provider();
        let verifier: Arc<dyn ServerCertVerifier> = match roots {
            Some(roots) => WebPkiServerVerifier::builder_with_provider(roots.into(), provider.into())
                .build()
                .map_err(|error| error.to_string())?,
            None => Arc::new(AnyCertificate(provider.signature_verification_algorithms)),
        };
        Ok(Self { name, verifier })
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it keeps the binary small")]
pub(crate) fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

pub(crate) fn roots(pem: &[u8]) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    if roots.is_empty() { Err("holds no PEM certificate".into()) } else { Ok(roots) }
}

pub(crate) fn system_roots() -> Result<RootCertStore, String> {
    let chosen = std::env::var("SSL_CERT_FILE").ok();
    let mut bundles = chosen.as_deref().into_iter().chain(SYSTEM_BUNDLES);
    let found = bundles.find_map(|path| roots(&std::fs::read(path).ok()?).ok());
    found.ok_or_else(|| "this machine has no bundle of trusted certificates".into())
}

/// Also tells whether the server chose HTTP/2.
pub(super) async fn secure(
    io: Box<dyn Io>,
    trust: &Trust,
    identity: Option<&Identity>,
    protocols: &[&[u8]],
) -> io::Result<(Box<dyn Io>, bool)> {
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(trust.verifier.clone());
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key.clone()))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    config.resumption = Resumption::disabled();
    let stream = TlsConnector::from(Arc::new(config)).connect(trust.name.clone(), io).await?;
    let multiplexed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), multiplexed))
}

/// For `insecure-skip-tls-verify`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
