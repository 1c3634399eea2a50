//! Chooses the credentials to start with, then bootstraps and rotates the client certificate.

use std::{path::PathBuf, sync::Arc, time::Duration};

use keelet_host::{blocking, standing};
use keelet_model::{Failure, Timestamp, access::Certificate};
use tokio::time::{sleep, timeout};

use super::{
    CertificateStore, Identity,
    request::{Purpose, obtain},
    write,
};
use crate::{
    ApiClient, ApiClientSettings, SetupError,
    credentials::{Credentials, Proof, time_until},
    kubeconfig::Kubeconfig,
    retry::Retry,
};

/// What the files on disk allow. Making it reads them and changes nothing.
struct Plan {
    config: Kubeconfig,
    /// The kubeconfig's own credentials, unless they are missing, expired or only good for bootstrapping.
    own: Option<Proof>,
    stored: Option<Arc<Identity>>,
    /// `config` is the bootstrap kubeconfig, and the real one is still to be written.
    bootstrapping: bool,
}

/// The credentials with which the agent would start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub server: String,
    pub kind: CredentialKind,
    pub certificate_expiry: Option<Timestamp>,
}

/// How the node proves who it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CredentialKind {
    /// The current one in the certificate directory.
    RotatedCertificate,
    Certificate,
    Token,
    ExecPlugin(PathBuf),
    /// A certificate is still to be requested with the bootstrap kubeconfig.
    Bootstrap,
    Anonymous,
}

/// Loads what [`ApiClient::connect`] would. It blocks, but writes nothing, runs no plugin and calls no server.
pub fn describe_credentials(settings: &ApiClientSettings) -> Result<Description, SetupError> {
    let Plan { config, own, stored, bootstrapping } = Plan::new(settings)?;
    let own = match own {
        Some(own) => own,
        None if bootstrapping => Proof::default(),
        None => config.user.read().unwrap_or_default(),
    };
    let kind = match config.user.active_plugin() {
        _ if stored.is_some() => CredentialKind::RotatedCertificate,
        _ if bootstrapping => CredentialKind::Bootstrap,
        Some(plugin) => CredentialKind::ExecPlugin(plugin.command.clone()),
        None if own.identity.is_some() => CredentialKind::Certificate,
        None if own.authorization.is_some() => CredentialKind::Token,
        None => CredentialKind::Anonymous,
    };
    let endpoint = &config.endpoint;
    let server = format!("{}://{}{}", endpoint.server.scheme(), endpoint.server.authority(), endpoint.prefix());
    Ok(Description { server, kind, certificate_expiry: stored.or(own.identity).map(|identity| identity.not_after) })
}

impl Plan {
    fn new(settings: &ApiClientSettings) -> Result<Self, SetupError> {
        let store = CertificateStore::client(&settings.cert_dir);
        let stored = settings.rotate_certificates.then(|| store.load()).flatten();
        let main = Kubeconfig::load(&settings.kubeconfig).and_then(|config| {
            let own = match config.user.read() {
                Ok(proof) => Some(proof).filter(|proof| !proof.identity.as_ref().is_some_and(|own| own.is_expired())),
                Err(_) if stored.is_some() => None,
                Err(cause) => return Err(SetupError(cause)),
            };
            Ok(Self { config, own, stored, bootstrapping: false })
        });
        let usable = main.as_ref().is_ok_and(|plan| plan.own.is_some() || plan.stored.is_some());
        if usable {
            return main;
        }
        let Some(path) = &settings.bootstrap_kubeconfig else { return main };
        match (load_bootstrap(path), main) {
            (Ok(config), _) => Ok(Self { config, own: None, stored: store.load(), bootstrapping: true }),
            // An expired certificate is no reason to leave static pods down.
            (Err(_), Ok(expired)) => Ok(expired),
            (Err(bootstrap), Err(main)) => Err(SetupError(format!("{main}; and bootstrap {bootstrap}"))),
        }
    }
}

fn load_bootstrap(path: &std::path::Path) -> Result<Kubeconfig, SetupError> {
    let config = Kubeconfig::load(path)?;
    config.user.read().map_err(SetupError)?;
    Ok(config)
}

impl ApiClient {
    /// Reads the kubeconfig and returns without calling the server. While a first certificate is awaited, calls fail
    /// as unavailable. It blocks on files, and must be called within the runtime.
    pub fn connect(settings: ApiClientSettings) -> Result<Self, SetupError> {
        let Plan { config, own, stored, bootstrapping } = Plan::new(&settings)?;
        let store = CertificateStore::client(&settings.cert_dir);
        let rotating = settings.rotate_certificates;
        if own.is_none() && stored.is_none() && !bootstrapping {
            let path = settings.kubeconfig.display();
            tracing::error!(
                "the client certificate of kubeconfig {path} has expired: the node cannot join the cluster"
            );
        }
        // kubeadm expects to find the kubeconfig's certificate in the directory as soon as the agent is up.
        if rotating
            && stored.is_none()
            && own.is_some()
            && let Some((certificate, key)) = &config.user.pair
        {
            let saved = certificate.read().and_then(|pem| store.save(&[pem, key.read()?].join(&b'\n')));
            if let Err(cause) = saved {
                tracing::warn!("cannot keep the client certificate: {cause}");
            }
        }
        let unwritten = bootstrapping.then(|| config.with_identity(&store.current()));
        let own_until = own.map(|own| own.identity.map_or(Timestamp::MAX, |identity| identity.not_after));
        let credentials = Credentials::new((!bootstrapping).then_some(config.user), stored.clone());
        let api_client = Self::assemble(settings, config.endpoint, credentials);
        if rotating || bootstrapping {
            let rotation = Rotation { api_client: api_client.clone(), store, own_until };
            standing::spawn_finite("the rotation of the client certificate", rotation.run(stored, unwritten));
        }
        Ok(api_client)
    }
}

struct Rotation {
    api_client: ApiClient,
    store: CertificateStore,
    /// Until when the kubeconfig's own credentials can ask for a certificate.
    own_until: Option<Timestamp>,
}

impl Rotation {
    async fn run(self, stored: Option<Arc<Identity>>, unwritten: Option<String>) {
        let settings = &self.api_client.0.settings;
        let mut current = match stored {
            Some(stored) => stored,
            None => self.renew(None).await,
        };
        let mut retry = Retry::new("write the kubeconfig");
        while let Some(text) = unwritten.clone() {
            let path = settings.kubeconfig.clone();
            match blocking(move || write(&path, text.as_bytes(), 0o600).map_err(Failure::failed)).await {
                Ok(()) => break,
                Err(failure) => retry.failed(failure).await,
            }
        }
        if !settings.rotate_certificates {
            return;
        }
        loop {
            // The pause holds back a signer whose certificates are due as soon as they are issued.
            tokio::join!(current.renewal_due(), sleep(Duration::from_secs(1)));
            current = self.renew(Some(current.not_after)).await;
        }
    }

    async fn renew(&self, valid_until: Option<Timestamp>) -> Arc<Identity> {
        let mut retry = Retry::new("get a client certificate");
        loop {
            let left = valid_until.max(self.own_until).map(time_until).unwrap_or_default();
            let attempt = if left.is_zero() {
                self.bootstrap().await
            } else {
                let attempt = timeout(left, obtain(&self.api_client, &Purpose::Client, &self.store)).await;
                attempt.unwrap_or_else(|_| Err(Failure::failed("the old one expired before a new one was signed")))
            };
            match attempt {
                Ok(identity) => {
                    tracing::info!("using a new client certificate, which expires at {}", identity.not_after);
                    self.api_client.0.credentials.adopt(identity.clone());
                    return identity;
                }
                Err(failure) => {
                    self.api_client.0.settings.note_failed_renewal(Certificate::Client);
                    retry.failed(failure).await;
                }
            }
        }
    }

    /// Files are read anew each time, so that an operator can supply a token or certificate without a restart.
    async fn bootstrap(&self) -> Result<Arc<Identity>, Failure> {
        let (store, settings) = (self.store.clone(), self.api_client.0.settings.clone());
        if let Some(supplied) = blocking(move || Ok(store.load())).await? {
            return Ok(supplied);
        }
        let path = settings.bootstrap_kubeconfig.clone();
        let path =
            path.ok_or_else(|| Failure::failed("the old one has expired, and --bootstrap-kubeconfig is not set"))?;
        let config = blocking(move || load_bootstrap(&path).map_err(Failure::failed)).await?;
        let applicant = ApiClient::assemble(settings, config.endpoint, Credentials::new(Some(config.user), None));
        let mut retry = Retry::new("request a client certificate");
        loop {
            match obtain(&applicant, &Purpose::Client, &self.store).await {
                Err(failure) if failure.kind == keelet_model::FailureKind::Unavailable => retry.failed(failure).await,
                outcome => return outcome,
            }
        }
    }
}
