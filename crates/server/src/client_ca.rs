//! The authorities whose client certificates are believed. Their file is read again when needed, never on a timer.

use std::{
    error::Error,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use keelet_host::Bulkhead;
use keelet_net::authorities::Authorities;
use keelet_retry::LogOnce;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use rustls::{
    DistinguishedName,
    pki_types::{CertificateDer, UnixTime},
};
use x509_parser::x509::AttributeTypeAndValue;

use crate::{StartError, User};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// The subject attribute that holds a Kubernetes user's UID.
const UID_ATTRIBUTE: &str = "1.3.6.1.4.1.57683.2";

type Problem = Box<dyn Error + Send + Sync>;

pub(crate) struct ClientCa {
    path: PathBuf,
    state: Arc<Mutex<State>>,
    reader: Bulkhead,
}

struct State {
    trust: Trust,
    read_at: Instant,
    log: LogOnce,
}

#[derive(Clone)]
pub(crate) struct Trust(Arc<Authorities>);

impl ClientCa {
    /// Blocks.
    pub(crate) fn load(path: PathBuf) -> Result<Self, StartError> {
        let trust = Trust::read(&path).map_err(|problem| {
            StartError::setting("authentication.x509.clientCAFile", format!("{}: {problem}", path.display()))
        })?;
        let state = Arc::new(Mutex::new(State { trust, read_at: Instant::now(), log: LogOnce::default() }));
        Ok(Self { path, state, reader: Bulkhead::new(1, FRESH_FOR) })
    }

    /// A file that has become unreadable, or hangs, leaves the last good authorities in force.
    pub(crate) async fn current(&self) -> Trust {
        {
            let mut state = self.state.lock();
            if state.read_at.elapsed() < FRESH_FOR {
                return state.trust.clone();
            }
            state.read_at = Instant::now();
        }
        let (path, state) = (self.path.clone(), self.state.clone());
        let reload = self.reader.run("clientCAFile", "clientCAFile", move || {
            let read = Trust::read(&path);
            let mut state = state.lock();
            match read {
                Ok(trust) => {
                    state.trust = trust;
                    state.log.succeeded();
                }
                Err(error) => {
                    if state.log.failed(&error) {
                        tracing::warn!(path = %path.display(), %error, "keeping the previous client CA");
                    }
                }
            }
        });
        let _ = reload.await;
        self.state.lock().trust.clone()
    }
}

impl Trust {
    fn read(path: &std::path::Path) -> Result<Self, Problem> {
        Ok(Self(Arc::new(Authorities::from_pem(&std::fs::read(path)?)?)))
    }

    pub(crate) fn subjects(&self) -> Vec<DistinguishedName> {
        self.0.subjects()
    }

    /// Whom a chain names, if it is valid now. `None` if it names nobody.
    pub(crate) fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<Option<User>, Problem> {
        let Some((leaf, intermediates)) = chain.split_first() else { return Ok(None) };
        self.0.verify_client(leaf, intermediates, UnixTime::now())?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf)?;
        let subject = certificate.subject();
        let text = |attribute: &AttributeTypeAndValue| attribute.as_str().map(str::to_owned);
        let name = subject.iter_common_name().last().map(text).transpose()?;
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let mut uids = subject.iter_attributes().filter(|each| each.attr_type().to_id_string() == UID_ATTRIBUTE);
        let uid = uids.next().map(text).transpose()?.unwrap_or_default();
        if uids.next().is_some() {
            return Err("the certificate holds several UIDs".into());
        }
        let credential = format!("X509SHA256={}", hex::encode(digest(&SHA256, leaf)));
        Ok(Some(User {
            name,
            uid,
            groups: subject.iter_organization().map(text).collect::<Result<_, _>>()?,
            extra: [("authentication.kubernetes.io/credential-id".to_owned(), vec![credential])].into(),
        }))
    }
}
