//! Whom to trust, and the client's side of TLS.

use std::{io, sync::Arc};

use keelet_net::tls::{self, provider};
use rustls::{
    ClientConfig,
    client::{Resumption, WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::ServerName,
    sign::SingleCertAndKey,
};
use tokio_rustls::TlsConnector;

use super::dial::Io;
use crate::certificates::Identity;

#[derive(Clone)]
pub(crate) struct Trust {
    name: ServerName<'static>,
    verifier: Arc<dyn ServerCertVerifier>,
}

/// Why there is no way to tell the server from an impostor.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TrustError {
    #[error("{0:?} is not a host name")]
    Name(String),
    #[error("this machine has no bundle of trusted certificates")]
    NoBundle,
}

impl Trust {
    pub(crate) fn new(name: &str, verifier: Arc<dyn ServerCertVerifier>) -> Result<Self, TrustError> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| TrustError::Name(name.into()))?;
        Ok(Self { name, verifier })
    }
}

/// Trusts the machine's own authorities. It blocks.
pub(crate) fn system_verifier() -> Result<Arc<dyn ServerCertVerifier>, TrustError> {
    let roots = tls::system_roots().ok_or(TrustError::NoBundle)?;
    let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into());
    Ok(builder.build().map_err(|_| TrustError::NoBundle)?)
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
    let stream = TlsConnector::from(Arc::new(config)).connect(trust.name.clone(), io).await.map_err(explain)?;
    let multiplexed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), multiplexed))
}

/// rustls shows a verifier's own error in its debug form.
fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::Other(cause))) => {
            io::Error::other(format!("invalid peer certificate: {cause}"))
        }
        _ => error,
    }
}
