//! The certificate of the node API.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use keelet_host::{blocking, standing};
use keelet_model::{Failure, Timestamp, access::Certificate, node::NodeObject};
use keelet_retry::LogOnce;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose,
};
use rustls::{pki_types::DnsName, sign::CertifiedKey};
use tokio::{sync::watch, time::sleep};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{
    CertificateStore, Identity, new_key,
    request::{Purpose, obtain},
    write,
};
use crate::{ApiClient, SetupError, credentials::Material, retry::Retry};

type Publisher = watch::Sender<Option<Arc<CertifiedKey>>>;

/// Where the node API's certificate comes from.
pub enum ServingSource {
    /// `tlsCertFile` and `tlsPrivateKeyFile`, read again when they change.
    Files { certificate: PathBuf, key: PathBuf },
    /// `kubelet.crt` and `kubelet.key` in the certificate directory, made if they are absent.
    SelfSigned { cert_dir: PathBuf, host_name: String },
    /// `serverTLSBootstrap`: signed by the cluster for the Node's addresses, and renewed.
    Requested { api_client: ApiClient, node: watch::Receiver<Option<NodeObject>> },
}

/// The certificate to serve, which is `None` only until a requested one is issued. It blocks on files, and must be
/// called within the runtime.
pub fn serving_certificate(source: ServingSource) -> Result<watch::Receiver<Option<Arc<CertifiedKey>>>, SetupError> {
    let (publisher, receiver) = watch::channel(None);
    let (files, first) = match source {
        ServingSource::Requested { api_client, node } => {
            let store = CertificateStore::server(&api_client.0.settings.cert_dir);
            let stored = store.load();
            publisher.send_replace(stored.as_ref().map(|identity| identity.key.clone()));
            standing::spawn_finite(
                "the rotation of the serving certificate",
                rotate(api_client, store, stored, node, publisher),
            );
            return Ok(receiver);
        }
        ServingSource::Files { certificate, key } => {
            let files = Files { certificate, key };
            let first = files.load();
            (files, first)
        }
        ServingSource::SelfSigned { cert_dir, host_name } => {
            let files = Files { certificate: cert_dir.join("kubelet.crt"), key: cert_dir.join("kubelet.key") };
            let first = files.load().or_else(|cause| files.self_sign(&host_name, &cause));
            (files, first)
        }
    };
    publisher.send_replace(Some(first.map_err(SetupError)?.key.clone()));
    standing::spawn_finite("the reload of the serving certificate", files.follow(publisher));
    Ok(receiver)
}

#[derive(Clone)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

impl Files {
    fn load(&self) -> Result<Arc<Identity>, String> {
        let certificate = Material::file("tlsCertFile".into(), self.certificate.clone());
        Identity::load(&certificate, &Material::file("tlsPrivateKeyFile".into(), self.key.clone()))
    }

    fn self_sign(&self, host: &str, why: &str) -> Result<Arc<Identity>, String> {
        for path in [&self.certificate, &self.key].into_iter().filter(|path| path.exists()) {
            let aside = path.with_added_extension("damaged");
            std::fs::rename(path, &aside).map_err(|error| format!("cannot move {}: {error}", path.display()))?;
            tracing::warn!("moved {} to {}, because of {why}", path.display(), aside.display());
        }
        let (chain, key) =
            self_signed(host).map_err(|error| format!("cannot make a certificate for {host:?}: {error}"))?;
        write(&self.key, key.as_bytes(), 0o600)?;
        write(&self.certificate, chain.as_bytes(), 0o644)?;
        self.load()
    }

    async fn follow(self, publisher: Publisher) {
        // Directories are watched, since the files are usually replaced. The timer covers what that cannot see.
        let changes = Inotify::init().and_then(|inotify| {
            for directory in [&self.certificate, &self.key].map(|path| path.parent().unwrap_or(Path::new("."))) {
                inotify.watches().add(directory, WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO | WatchMask::CREATE)?;
            }
            inotify.into_event_stream([0; 512])
        });
        let period = Duration::from_secs(if changes.is_ok() { 300 } else { 10 });
        let events = futures::stream::iter(changes.ok()).flatten().chain(futures::stream::pending());
        let mut events = std::pin::pin!(events.ready_chunks(64));
        let mut log = LogOnce::default();
        while !publisher.is_closed() {
            // The two files change one after the other.
            sleep(Duration::from_millis(200)).await;
            let files = self.clone();
            let loaded = blocking(move || files.load().map_err(Failure::failed)).await;
            match loaded {
                Ok(identity) => {
                    log.succeeded();
                    if publisher.borrow().as_ref().is_none_or(|old| old.cert != identity.key.cert) {
                        publish(&publisher, &identity);
                    }
                }
                Err(failure) => {
                    if log.failed(&failure) {
                        tracing::warn!("keeping the old serving certificate: {failure}");
                    }
                }
            }
            let _ = tokio::time::timeout(period, events.next()).await;
        }
    }
}

fn publish(publisher: &Publisher, identity: &Identity) {
    tracing::info!("using a new serving certificate, which expires at {}", identity.not_after);
    publisher.send_replace(Some(identity.key.clone()));
}

/// The PEM of a certificate followed by that of the authority made for it, and the PEM of its key.
pub(crate) fn self_signed(host: &str) -> Result<(String, String), rcgen::Error> {
    let now = Timestamp::now().as_second();
    let parameters = |name: String, hosts: Vec<String>| {
        let mut parameters = CertificateParams::new(hosts)?;
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::CommonName, format!("{name}@{now}"));
        parameters.not_before = (std::time::SystemTime::now() - Duration::from_secs(3600)).into();
        parameters.not_after = parameters.not_before + Duration::from_secs(365 * 86400);
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        Ok::<_, rcgen::Error>(parameters)
    };
    let (authority_key, key) = (new_key()?, new_key()?);
    let mut authority = parameters(format!("{host}-ca"), Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages.push(KeyUsagePurpose::KeyCertSign);
    let mut leaf = parameters(host.into(), vec![host.into()])?;
    leaf.is_ca = IsCa::ExplicitNoCa;
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let leaf = leaf.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?;
    Ok((leaf.pem() + &authority.self_signed(&authority_key)?.pem(), key.serialize_pem()))
}

async fn rotate(
    api_client: ApiClient,
    store: CertificateStore,
    stored: Option<Arc<Identity>>,
    mut node: watch::Receiver<Option<NodeObject>>,
    publisher: Publisher,
) {
    let mut retry = Retry::new("get a serving certificate");
    // With the names that were asked for: a signer that leaves some out would leave them out again.
    let mut current = stored.map(|identity| (names_in(&identity).unwrap_or_default(), identity));
    loop {
        let names = names_of(node.borrow_and_update().as_ref());
        let attempt = async {
            if names.is_empty() {
                std::future::pending::<()>().await;
            }
            if let Some((_, identity)) = current.as_ref().filter(|(covered, _)| covered.is_superset(&names)) {
                tokio::join!(identity.renewal_due(), sleep(Duration::from_secs(1)));
            }
            obtain(&api_client, &Purpose::Serving(names.clone()), &store).await
        };
        // A request for addresses that the node no longer has is abandoned.
        let outcome = tokio::select! {
            outcome = attempt => outcome,
            changed = node.wait_for(|node| names_of(node.as_ref()) != names) => match changed {
                Ok(_) => continue,
                Err(_) => return,
            },
        };
        match outcome {
            Ok(identity) => {
                retry.succeeded();
                publish(&publisher, &identity);
                current = Some((names, identity));
            }
            Err(failure) => {
                api_client.0.settings.note_failed_renewal(Certificate::Server);
                retry.failed(failure).await;
            }
        }
    }
}

fn names_of(node: Option<&NodeObject>) -> BTreeSet<String> {
    let name = |address: &str| match address.parse::<IpAddr>() {
        Ok(ip) => Some(ip.to_string()),
        Err(_) => DnsName::try_from(address).is_ok().then(|| address.to_owned()),
    };
    node.iter().flat_map(|node| &node.addresses).filter_map(|each| name(&each.address)).collect()
}

fn names_in(identity: &Identity) -> Option<BTreeSet<String>> {
    let (_, leaf) = parse_x509_certificate(identity.key.cert.first()?).ok()?;
    let names = leaf.subject_alternative_name().ok()??.value.general_names.iter().filter_map(|name| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let ip =
                <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            ip.ok().map(|ip| ip.to_string())
        }
        _ => None,
    });
    Some(names.collect())
}
