//! TLS for probes and hooks, which trust any certificate.

use keelet_net::tls;
use p521::{
    PublicKey,
    ecdh::EphemeralSecret,
    elliptic_curve::{Generate, sec1::ToSec1Point},
};
use rustls::{
    ClientConfig, Error, NamedGroup, PeerMisbehaved,
    client::Resumption,
    crypto::{ActiveKeyExchange, SharedSecret, SupportedKxGroup},
};

pub(crate) fn unverified() -> Result<ClientConfig, Error> {
    let mut provider = tls::provider();
    // Last, so that only a server that insists on it pays for it.
    provider.kx_groups.push(&Secp521r1);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(tls::any_server_unproven())
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Lends rustls the `p521` crate's key exchange, which Go has and `ring` lacks. In TLS 1.2, a server with a P-521
/// certificate also refuses a client that does not offer it.
#[derive(Debug)]
struct Secp521r1;

struct KeyExchange {
    secret: EphemeralSecret,
    public: Vec<u8>,
}

impl SupportedKxGroup for Secp521r1 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(KeyExchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer = PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        Ok(self.secret.diffie_hellman(&peer).raw_secret_bytes().as_slice().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
