//! The cryptography that keelet links, the machine's trusted authorities, and verifiers that ask for none.

use std::{path::Path, sync::Arc};

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use crate::version1::Version1;

/// Where distributions keep their trusted certificates.
const BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// What a server may sign with when nobody checks.
const COMMON_SCHEMES: [SignatureScheme; 10] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
    SignatureScheme::ED25519,
    SignatureScheme::RSA_PSS_SHA256,
    SignatureScheme::RSA_PSS_SHA384,
    SignatureScheme::RSA_PSS_SHA512,
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::RSA_PKCS1_SHA384,
    SignatureScheme::RSA_PKCS1_SHA512,
];

/// The cryptography behind all of keelet's TLS.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it keeps the binary small")]
pub fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

/// Leaves out the byte order mark that some editors write, which would hide a PEM file's first block.
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// `None` if the file cannot be read or holds no certificate. It blocks.
pub fn roots_in(bundle: impl AsRef<Path>) -> Option<RootCertStore> {
    let (pem, mut roots) = (std::fs::read(bundle).ok()?, RootCertStore::empty());
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(without_bom(&pem)).flatten());
    if roots.is_empty() { None } else { Some(roots) }
}

/// The authorities that this machine's distribution trusts. It blocks.
pub fn distribution_roots() -> Option<RootCertStore> {
    BUNDLES.into_iter().find_map(roots_in)
}

/// The authorities in `$SSL_CERT_FILE` or, as for the kubelet, the distribution's if it gives none. It blocks.
pub fn system_roots() -> Option<RootCertStore> {
    std::env::var_os("SSL_CERT_FILE").and_then(roots_in).or_else(distribution_roots)
}

/// Takes no certificate, or any whose key the client proves to hold. The caller must check who issued it.
pub fn any_client(hints: &[DistinguishedName]) -> Arc<dyn ClientCertVerifier> {
    Arc::new(AnyIssuer { proof: Some(provider().signature_verification_algorithms), hints: hints.to_vec() })
}

/// Takes any certificate whose key the server proves to hold.
pub fn any_server() -> Arc<dyn ServerCertVerifier> {
    Arc::new(AnyIssuer { proof: Some(provider().signature_verification_algorithms), hints: Vec::new() })
}

/// Checks nothing, for probes. A signature by an unknown key proves nothing, and checking it would only turn away the
/// short RSA keys and P-521 keys that applications do serve.
pub fn any_server_unproven() -> Arc<dyn ServerCertVerifier> {
    Arc::new(AnyIssuer { proof: None, hints: Vec::new() })
}

#[derive(Debug)]
struct AnyIssuer {
    /// How the peer's signature is checked, if it is.
    proof: Option<WebPkiSupportedAlgorithms>,
    hints: Vec<DistinguishedName>,
}

impl AnyIssuer {
    fn check(
        &self,
        verify: impl FnOnce(&WebPkiSupportedAlgorithms) -> Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.proof.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), verify)
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check(|algorithms| match Version1::parse(certificate) {
                Some(certificate) => certificate.verify_tls12_signature(message, signature, algorithms),
                None => crypto::verify_tls12_signature(message, certificate, signature, algorithms),
            })
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check(|algorithms| match Version1::parse(certificate) {
                Some(certificate) => certificate.verify_tls13_signature(message, signature, algorithms),
                None => crypto::verify_tls13_signature(message, certificate, signature, algorithms),
            })
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.proof.map_or_else(|| COMMON_SCHEMES.into(), |algorithms| algorithms.supported_schemes())
        }
    };
}

impl ClientCertVerifier for AnyIssuer {
    signature_checks!();

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}

impl ServerCertVerifier for AnyIssuer {
    signature_checks!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}
