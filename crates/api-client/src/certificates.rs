//! Certificates with their keys, and the directory in which they are kept.

pub(crate) mod client;
mod request;
pub(crate) mod serving;

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
};

use keelet_host::fs::write_atomic;
use keelet_model::Timestamp;
use rustls::{
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::{parse_x509_certificate, time::ASN1Time};

use crate::{
    credentials::{Material, sleep_until},
    retry::jitter,
};

/// A certificate and the key that belongs to it.
pub(crate) struct Identity {
    pub(crate) key: Arc<CertifiedKey>,
    not_before: Timestamp,
    pub(crate) not_after: Timestamp,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }
}

impl Eq for Identity {}

/// When a certificate expires, for metrics.
pub fn certificate_expiry(key: &CertifiedKey) -> Option<Timestamp> {
    let (_, leaf) = parse_x509_certificate(key.cert.first()?).ok()?;
    Some(timestamp(leaf.validity().not_after))
}

/// P-256, as the kubelet's are: every signer and TLS client takes it.
fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn timestamp(time: ASN1Time) -> Timestamp {
    Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
}

impl Identity {
    pub(crate) fn load(certificate: &Material, key: &Material) -> Result<Arc<Self>, String> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&certificate.read()?).collect();
        let chain = chain.map_err(|_| certificate.blame("is not valid PEM"))?;
        let leaf = chain.first().ok_or_else(|| certificate.blame("holds no PEM certificate"))?;
        let (_, leaf) = parse_x509_certificate(leaf).map_err(|_| certificate.blame("is not an X.509 certificate"))?;
        let secret = PrivateKeyDer::from_pem_slice(&key.read()?).map_err(|_| key.blame("holds no PEM private key"))?;
        let signer = any_supported_type(&secret)
            .map_err(|_| key.blame("must be RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"))?;
        if signer.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
            return Err(key.blame("does not belong to the certificate"));
        }
        let (not_before, not_after) = (timestamp(leaf.validity().not_before), timestamp(leaf.validity().not_after));
        Ok(Arc::new(Self { key: Arc::new(CertifiedKey::new(chain, signer)), not_before, not_after }))
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.not_after < Timestamp::now()
    }

    /// Returns between 70% and 90% of the way through the lifetime.
    async fn renewal_due(&self) {
        let lifetime = self.not_after.duration_since(self.not_before).unsigned_abs();
        sleep_until(self.not_before.checked_add(jitter(lifetime, 0.7, 0.9)).unwrap_or(self.not_after)).await;
    }
}

/// `<name>-current.pem`: a link to a dated file that holds a certificate and its key. Every call blocks.
#[derive(Clone)]
pub(crate) struct CertificateStore {
    directory: PathBuf,
    name: &'static str,
}

impl CertificateStore {
    pub(crate) fn client(directory: &Path) -> Self {
        Self { directory: directory.into(), name: "kubelet-client" }
    }

    fn server(directory: &Path) -> Self {
        Self { directory: directory.into(), name: "kubelet-server" }
    }

    pub(crate) fn current(&self) -> PathBuf {
        self.directory.join(format!("{}-current.pem", self.name))
    }

    /// The current certificate, unless it is absent, damaged or expired. It is never overwritten, only superseded.
    pub(crate) fn load(&self) -> Option<Arc<Identity>> {
        let pem = Material::file("certificate".into(), Some(self.current()).filter(|path| path.exists())?);
        let identity = Identity::load(&pem, &pem).inspect_err(|cause| tracing::warn!("ignoring {cause}")).ok()?;
        (!identity.is_expired()).then_some(identity)
    }

    fn save(&self, pem: &[u8]) -> Result<(), String> {
        let dated = format!("{}-{}.pem", self.name, Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
        write(&self.directory.join(&dated), pem, 0o600)?;
        let (link, current) = (self.directory.join(format!("{}-updated.pem", self.name)), self.current());
        // One may be left from a crash. If it cannot be removed, the next step says why.
        let _ = fs::remove_file(&link);
        symlink(&dated, &link)
            .and_then(|()| fs::rename(&link, &current))
            .and_then(|()| fs::File::open(&self.directory)?.sync_all())
            .map_err(|error| format!("cannot link {}: {error}", current.display()))
    }
}

/// Also makes the directory.
fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<(), String> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).map_err(|error| format!("cannot create {}: {error}", directory.display()))?;
    write_atomic(path, bytes, mode).map_err(|error| error.to_string())
}
