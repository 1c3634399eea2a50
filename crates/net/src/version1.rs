//! X.509 version 1 certificates of clients. `openssl x509 -req` makes them when it is given no extensions, Go takes
//! them, and `webpki` does not. They have no extensions, so only the dates and the signatures are left to check.

use std::time::Duration;

use rustls::{
    CertificateError, DigitallySignedStruct, Error,
    client::danger::HandshakeSignatureValid,
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime},
};
use webpki::RawPublicKeyEntity;
use x509_parser::{certificate::X509Certificate, parse_x509_certificate, x509::X509Version};

pub(crate) struct Version1<'a>(X509Certificate<'a>);

impl<'a> Version1<'a> {
    /// `None` for any other certificate.
    pub(crate) fn parse(der: &'a CertificateDer<'_>) -> Option<Self> {
        let (rest, certificate) = parse_x509_certificate(der).ok()?;
        let is_plain = rest.is_empty() && certificate.extensions().is_empty();
        (is_plain && certificate.version() == X509Version::V1).then_some(Self(certificate))
    }

    /// Checks that `issuer` itself has signed it, and that it is valid at the time `now`.
    pub(crate) fn verify_issued_by(
        &self,
        issuer: &CertificateDer<'_>,
        algorithms: &WebPkiSupportedAlgorithms,
        now: UnixTime,
    ) -> Result<(), webpki::Error> {
        let (_, issuer) = parse_x509_certificate(issuer).map_err(|_| webpki::Error::BadDer)?;
        let (signed, signature) = (self.0.tbs_certificate.as_ref(), &*self.0.signature_value.data);
        if issuer.subject().as_raw() != self.0.issuer().as_raw()
            || !has_signed(&issuer, algorithms.all, signed, signature)
        {
            return Err(webpki::Error::UnknownIssuer);
        }
        let time = |seconds: i64| UnixTime::since_unix_epoch(Duration::from_secs(seconds.max(0).unsigned_abs()));
        let validity = self.0.validity();
        let (not_before, not_after) = (time(validity.not_before.timestamp()), time(validity.not_after.timestamp()));
        if now < not_before {
            return Err(webpki::Error::CertNotValidYet { time: now, not_before });
        }
        if now > not_after {
            return Err(webpki::Error::CertExpired { time: now, not_after });
        }
        Ok(())
    }

    /// Checks the signature by which the peer proves that it holds the key.
    pub(crate) fn verify_tls12_signature(
        &self,
        message: &[u8],
        signature: &DigitallySignedStruct,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<HandshakeSignatureValid, Error> {
        match algorithms.mapping.iter().find(|(scheme, _)| *scheme == signature.scheme) {
            Some((_, candidates)) if has_signed(&self.0, candidates, message, signature.signature()) => {
                Ok(HandshakeSignatureValid::assertion())
            }
            _ => Err(CertificateError::BadSignature.into()),
        }
    }

    /// The same, in TLS 1.3.
    pub(crate) fn verify_tls13_signature(
        &self,
        message: &[u8],
        signature: &DigitallySignedStruct,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature_with_raw_key(message, &self.0.public_key().raw.into(), signature, algorithms)
    }
}

fn has_signed(
    signer: &X509Certificate<'_>,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    let Ok(key) = RawPublicKeyEntity::try_from(&key) else { return false };
    algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
}
