//! Certificate authorities, held to what their own certificates say.
//!
//! `webpki` takes a trust anchor on faith: it reads the name and the key, and nothing else. Go also checks that the
//! anchor is a CA, is valid now and may sign for the purpose, and clusters rely on that to retire an authority.

use rustls::{
    DistinguishedName,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, TrustAnchor, UnixTime, pem::PemObject},
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::{certificate::X509Certificate, x509::X509Version};

/// The certificates of a CA bundle.
#[derive(Debug)]
pub struct Authorities {
    authorities: Vec<Authority>,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Authority {
    anchor: TrustAnchor<'static>,
    /// In seconds since 1970.
    validity: std::ops::RangeInclusive<i64>,
    is_ca: bool,
    signs_clients: bool,
    max_intermediates: Option<u32>,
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
        let mut authorities = Vec::new();
        for (index, certificate) in CertificateDer::pem_slice_iter(pem).enumerate() {
            let authority = certificate.map_err(Into::into).and_then(|certificate| Authority::parse(&certificate));
            authorities.push(authority.map_err(|cause| BundleError::Malformed { position: index + 1, cause })?);
        }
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
        let leaf = EndEntityCert::try_from(leaf)?;
        let mut error = ChainError::Invalid(webpki::Error::UnknownIssuer);
        // Each is tried alone, since a renewed CA has the name and key of the expired one beside it.
        for authority in &self.authorities {
            let within_length = |path: &VerifiedPath<'_>| match authority.max_intermediates {
                Some(most) if path.intermediate_certificates().count() > most as usize => {
                    Err(webpki::Error::PathLenConstraintViolated)
                }
                _ => Ok(()),
            };
            let anchors = std::slice::from_ref(&authority.anchor);
            let (algorithms, usage) = (self.algorithms.all, KeyUsage::client_auth());
            error =
                match leaf.verify_for_usage(algorithms, anchors, intermediates, now, usage, None, Some(&within_length))
                {
                    Err(webpki::Error::UnknownIssuer) => continue,
                    Err(invalid) => ChainError::Invalid(invalid),
                    Ok(_) if !authority.is_ca || !authority.signs_clients => ChainError::NotAnAuthority,
                    Ok(_) if !authority.validity.contains(&now.as_secs().cast_signed()) => ChainError::AuthorityExpired,
                    Ok(_) => return Ok(()),
                };
        }
        Err(error)
    }
}

impl Authority {
    fn parse(der: &CertificateDer<'_>) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (_, certificate): (_, X509Certificate<'_>) = x509_parser::parse_x509_certificate(der)?;
        let constraints = certificate.basic_constraints()?.map(|extension| extension.value);
        // Version 1 has no extensions with which to say that it is a CA.
        let says_ca = constraints.map_or(certificate.version() != X509Version::V3, |constraints| constraints.ca);
        let may_sign = certificate.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign());
        let purposes = certificate.extended_key_usage()?.map(|extension| extension.value);
        let validity = certificate.validity();
        Ok(Self {
            anchor: webpki::anchor_from_trusted_cert(der)?.to_owned(),
            validity: validity.not_before.timestamp()..=validity.not_after.timestamp(),
            is_ca: says_ca && may_sign,
            signs_clients: purposes.is_none_or(|purposes| purposes.any || purposes.client_auth),
            max_intermediates: constraints.and_then(|constraints| constraints.path_len_constraint),
        })
    }
}
