//! Whom to trust, and the client's side of TLS.

use std::{io, sync::Arc};

use keelet_net::tls::{self, provider};
use rustls::{
    ClientConfig, RootCertStore,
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

impl Trust {
    /// With no roots, any certificate passes.
    pub(crate) fn new(name: &str, roots: Option<RootCertStore>) -> Result<Self, String> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| format!("{name:?} is not a host name"))?;
        let verifier: Arc<dyn ServerCertVerifier> = match roots {
            Some(roots) => WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into())
                .build()
                .map_err(|error| error.to_string())?,
            None => tls::any_server(),
        };
        Ok(Self { name, verifier })
    }
}

pub(crate) fn system_roots() -> Result<RootCertStore, String> {
    tls::system_roots().ok_or_else(|| "this machine has no bundle of trusted certificates".into())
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
