//! TLS for probes and hooks, which trust any certificate.

use keelet_net::tls;
use rustls::{ClientConfig, Error, client::Resumption};

pub(crate) fn unverified() -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_provider(tls::provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(tls::any_server_unproven())
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}
