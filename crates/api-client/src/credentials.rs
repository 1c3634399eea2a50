//! What proves who the node is, kept current as files change and plugins' answers expire.

mod plugin;

use std::{
    fmt::Display,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use http::HeaderValue;
use keelet_host::blocking;
use keelet_model::{Failure, Timestamp};
use keelet_retry::LogOnce;
use parking_lot::Mutex;

pub(crate) use self::plugin::Plugin;
use crate::certificates::Identity;

/// Files are read again when a call finds them this old.
const REREAD: Duration = Duration::from_secs(60);
/// Neither a 401 nor a failure makes files be read, or a plugin be run, more often.
const LEAST_AGE: Duration = Duration::from_secs(1);

/// A secret or certificate that is in a kubeconfig, or in a file.
#[derive(Clone)]
pub(crate) struct Material {
    origin: String,
    path: Option<PathBuf>,
    embedded: Vec<u8>,
}

/// A kubeconfig's user.
#[derive(Clone, Default)]
pub(crate) struct User {
    /// The certificate and its key.
    pub(crate) pair: Option<(Material, Material)>,
    pub(crate) token: Option<Material>,
    pub(crate) plugin: Option<Plugin>,
}

#[derive(Clone, Default)]
pub(crate) struct Proof {
    pub(crate) identity: Option<Arc<Identity>>,
    pub(crate) authorization: Option<HeaderValue>,
}

pub(crate) struct Credentials {
    /// `None` while the node waits for its first certificate.
    user: Option<Arc<User>>,
    state: Mutex<State>,
    refreshing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// A certificate from the certificate directory. While it is valid, it is used instead of the user's credentials.
    issued: Option<Arc<Identity>>,
    loaded: Option<Loaded>,
    log: LogOnce,
}

struct Loaded {
    proof: Result<Proof, Failure>,
    at: Instant,
    good_for: Duration,
}

impl Material {
    pub(crate) fn file(origin: String, path: PathBuf) -> Self {
        Self { origin: format!("{origin}: {}", path.display()), path: Some(path), embedded: Vec::new() }
    }

    pub(crate) fn embedded(origin: String, embedded: Vec<u8>) -> Self {
        Self { origin, path: None, embedded }
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>, String> {
        match &self.path {
            Some(path) => std::fs::read(path).map_err(|error| self.blame(error)),
            None => Ok(self.embedded.clone()),
        }
    }

    pub(crate) fn blame(&self, cause: impl Display) -> String {
        format!("{}: {cause}", self.origin)
    }
}

impl User {
    /// The credentials that need no plugin. It blocks.
    pub(crate) fn read(&self) -> Result<Proof, String> {
        let identity = self.pair.as_ref().map(|(certificate, key)| Identity::load(certificate, key)).transpose()?;
        let authorization = self.token.as_ref().map(bearer).transpose()?;
        Ok(Proof { identity, authorization })
    }

    /// The plugin, unless other credentials take precedence.
    pub(crate) fn active_plugin(&self) -> Option<&Plugin> {
        if self.pair.is_some() || self.token.is_some() { None } else { self.plugin.as_ref() }
    }
}

fn bearer(token: &Material) -> Result<HeaderValue, String> {
    let bytes = token.read()?;
    if bytes.trim_ascii().is_empty() {
        return Err(token.blame("is empty"));
    }
    let value = HeaderValue::from_bytes(&[b"Bearer ", bytes.trim_ascii()].concat());
    let mut value = value.map_err(|_| token.blame("has a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Credentials {
    pub(crate) fn new(user: Option<User>, issued: Option<Arc<Identity>>) -> Self {
        let state = Mutex::new(State { issued, ..State::default() });
        Self { user: user.map(Arc::new), state, refreshing: tokio::sync::Mutex::default() }
    }

    pub(crate) fn adopt(&self, issued: Arc<Identity>) {
        self.state.lock().issued = Some(issued);
    }

    pub(crate) fn identity(&self) -> Option<Arc<Identity>> {
        let state = self.state.lock();
        state.issued.clone().or_else(|| state.loaded.as_ref()?.proof.as_ref().ok()?.identity.clone())
    }

    /// The server answered 401.
    pub(crate) fn refused(&self) {
        if let Some(loaded) = &mut self.state.lock().loaded {
            loaded.good_for = LEAST_AGE;
        }
    }

    pub(crate) async fn current(&self) -> Result<Proof, Failure> {
        if let Some(known) = self.known() {
            return known;
        }
        let user = self.user.as_ref().ok_or_else(|| Failure::unavailable("waiting for a client certificate"))?;
        let _alone = self.refreshing.lock().await;
        match self.known() {
            Some(known) => known,
            None => Box::pin(self.refresh(user.clone())).await,
        }
    }

    fn known(&self) -> Option<Result<Proof, Failure>> {
        let state = self.state.lock();
        if state.issued.as_ref().is_some_and(|issued| !issued.is_expired()) {
            return Some(Ok(Proof { identity: state.issued.clone(), authorization: None }));
        }
        state.loaded.as_ref().filter(|loaded| loaded.at.elapsed() < loaded.good_for).map(|loaded| loaded.proof.clone())
    }

    async fn refresh(&self, user: Arc<User>) -> Result<Proof, Failure> {
        let fresh = match user.active_plugin() {
            Some(plugin) => plugin.run().await.map(|(proof, expiry)| (proof, expiry.map_or(Duration::MAX, time_until))),
            None => blocking(move || user.read().map_err(Failure::failed)).await.map(|proof| (proof, REREAD)),
        };
        let mut state = self.state.lock();
        let (proof, good_for) = match fresh {
            Ok((proof, good_for)) => {
                state.log.succeeded();
                (Ok(proof), good_for.max(LEAST_AGE))
            }
            // A file may be half written, or a plugin's service away, while the server still takes what we have.
            Err(failure) => {
                if state.log.failed(&failure) {
                    tracing::warn!("cannot refresh the credentials: {failure}");
                }
                let last_good = state.loaded.take().and_then(|loaded| loaded.proof.ok());
                (last_good.ok_or_else(|| Failure::unavailable(failure)), LEAST_AGE * 2)
            }
        };
        state.loaded = Some(Loaded { proof: proof.clone(), at: Instant::now(), good_for });
        proof
    }
}

/// Zero for a time that has passed.
pub(crate) fn time_until(moment: Timestamp) -> Duration {
    moment.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}
