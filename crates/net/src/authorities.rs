//! Certificate authorities, held to what their own certificates say.
//!
//! `webpki` takes a trust anchor on faith: it reads the name and the key, and nothing else. Go also checks that the
//! anchor is a CA, is valid now and may sign for the purpose, and clusters rely on that to retire an authority.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::{certificate::X509Certificate, x509::X509Version};

use crate::version1::Version1;

/// The certificates of a CA bundle.
#[derive(Debug)]
pub struct Authorities {
    authorities: Vec<Authority>,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Authority {
    certificate: CertificateDer<'static>,
    anchor: TrustAnchor<'static>,
    /// In seconds since 1970.
    validity: std::ops::RangeInclusive<i64>,
    is_ca: bool,
    for_clients: bool,
    for_servers: bool,
    max_intermediates: Option<u32>,
}

#[derive(Clone, Copy)]
enum Purpose {
    Client,
    Server,
}

/// Why a CA bundle cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error("it holds no PEM certificate")]
    Empty,
    #[error("certificate {position} is malformed: {cause}")]
    Malformed { position: usize, cause: Box<dyn std::error::Error + Send + Sync> },
}

/// Why a certificate chain is not believed.
#[derive(Debug, thiserror::Error)]
pub enum ChainError {
    #[error("the certificate of its authority has expired, or is not valid yet")]
    AuthorityExpired,
    #[error("it is signed by a certificate that is not a CA for this purpose")]
    NotAnAuthority,
    #[error("{0}")]
    Invalid(#[from] webpki::Error),
}

impl Authorities {
    /// Reads a bundle. Text outside its `CERTIFICATE` blocks is ignored.
    pub fn from_pem(pem: &[u8]) -> Result<Self, BundleError> {
        Self::new(parse_bundle(pem).collect::<Result<_, _>>()?)
    }

    /// As [`Self::from_pem`], but malformed certificates are left out, as a Go client leaves them out.
    pub fn from_pem_lossy(pem: &[u8]) -> Result<Self, BundleError> {
        Self::new(parse_bundle(pem).flatten().collect())
    }

    fn new(authorities: Vec<Authority>) -> Result<Self, BundleError> {
        if authorities.is_empty() {
            return Err(BundleError::Empty);
        }
        Ok(Self { authorities, algorithms: crate::tls::provider().signature_verification_algorithms })
    }

    /// The names that a server tells its clients, so that they can choose a certificate.
    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.authorities.iter().map(|authority| DistinguishedName::in_sequence(&authority.anchor.subject)).collect()
    }

    /// Checks that a client's chain leads to an authority that may vouch for it at the time `now`.
    pub fn verify_client(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), ChainError> {
        match Version1::parse(leaf) {
            Some(leaf) => self.find_voucher(Purpose::Client, now, |authority| {
                // Nothing here would hold the client to an authority's name constraints.
                if authority.anchor.name_constraints.is_some() {
                    return Err(webpki::Error::UnknownIssuer);
                }
                leaf.verify_issued_by(&authority.certificate, &self.algorithms, now)
            }),
            None => self.verify_chain(leaf, intermediates, now, Purpose::Client),
        }
    }

    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        purpose: Purpose,
    ) -> Result<(), ChainError> {
        // A peer's own certificate can be in the bundle, as a self-signed one must be.
        if let Some(itself) = self.authorities.iter().find(|authority| authority.certificate == *leaf) {
            return itself.check(purpose, now);
        }
        let usage = match purpose {
            Purpose::Client => KeyUsage::client_auth(),
            Purpose::Server => KeyUsage::server_auth(),
        };
        let leaf = EndEntityCert::try_from(leaf)?;
        self.find_voucher(purpose, now, |authority| {
            let within_length = |path: &VerifiedPath<'_>| match authority.max_intermediates {
                Some(most) if path.intermediate_certificates().count() > most as usize => {
                    Err(webpki::Error::PathLenConstraintViolated)
                }
                _ => Ok(()),
            };
            let anchors = std::slice::from_ref(&authority.anchor);
            let algorithms = self.algorithms.all;
            leaf.verify_for_usage(algorithms, anchors, intermediates, now, usage, None, Some(&within_length)).map(drop)
        })
    }

    /// Looks for an authority that `leads_to` accepts, and that is fit to vouch. Each is tried alone, since a renewed
    /// CA has the name and key of the expired one beside it.
    fn find_voucher(
        &self,
        purpose: Purpose,
        now: UnixTime,
        leads_to: impl Fn(&Authority) -> Result<(), webpki::Error>,
    ) -> Result<(), ChainError> {
        let mut error = ChainError::Invalid(webpki::Error::UnknownIssuer);
        for authority in &self.authorities {
            error = match leads_to(authority) {
                Err(webpki::Error::UnknownIssuer) => continue,
                Err(invalid) => ChainError::Invalid(invalid),
                Ok(()) if !authority.is_ca => ChainError::NotAnAuthority,
                Ok(()) => match authority.check(purpose, now) {
                    Ok(()) => return Ok(()),
                    Err(unfit) => unfit,
                },
            };
        }
        Err(error)
    }
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = self.verify_chain(leaf, intermediates, now, Purpose::Server);
        verified.map_err(|error| CertificateError::Other(rustls::OtherError(Arc::new(error))))?;
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse_bundle(pem: &[u8]) -> impl Iterator<Item = Result<Authority, BundleError>> {
    CertificateDer::pem_slice_iter(crate::tls::without_bom(pem)).enumerate().map(|(index, certificate)| {
        let authority = certificate.map_err(Into::into).and_then(|certificate| Authority::parse(&certificate));
        authority.map_err(|cause| BundleError::Malformed { position: index + 1, cause })
    })
}

impl Authority {
    fn check(&self, purpose: Purpose, now: UnixTime) -> Result<(), ChainError> {
        let fits = match purpose {
            Purpose::Client => self.for_clients,
            Purpose::Server => self.for_servers,
        };
        if !fits {
            return Err(ChainError::NotAnAuthority);
        }
        if !self.validity.contains(&now.as_secs().cast_signed()) {
            return Err(ChainError::AuthorityExpired);
        }
        Ok(())
    }

    fn parse(der: &CertificateDer<'_>) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (_, certificate): (_, X509Certificate<'_>) = x509_parser::parse_x509_certificate(der)?;
        let constraints = certificate.basic_constraints()?.map(|extension| extension.value);
        // Version 1 has no extensions with which to say that it is a CA.
        let says_ca = constraints.map_or(certificate.version() != X509Version::V3, |constraints| constraints.ca);
        let may_sign = certificate.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign());
        let purposes = certificate.extended_key_usage()?.map(|extension| extension.value);
        let validity = certificate.validity();
        Ok(Self {
            certificate: der.clone().into_owned(),
            anchor: webpki::anchor_from_trusted_cert(der)?.to_owned(),
            validity: validity.not_before.timestamp()..=validity.not_after.timestamp(),
            is_ca: says_ca && may_sign,
            for_servers: purposes.is_none_or(|purposes| purposes.any || purposes.server_auth),
            for_clients: purposes.is_none_or(|purposes| purposes.any || purposes.client_auth),
            max_intermediates: constraints.and_then(|constraints| constraints.path_len_constraint),
        })
    }
}
