//! What proves who the node is, kept current as files change and plugins' answers expire.

mod plugin;

use std::{
    fmt::Display,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use http::HeaderValue;
use keelet_host::{Bulkhead, standing};
use keelet_model::{Failure, Timestamp};
use keelet_net::tls::without_bom;
use keelet_retry::{Backoff, LogOnce};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::plugin::Plugin;
use crate::certificates::Identity;

/// Files are read again when a call finds them this old.
const REREAD: Duration = Duration::from_secs(60);
/// Neither a 401 nor a failure makes files be read, or a plugin be run, more often.
const LEAST_AGE: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// `username:password` in base64.
    pub(crate) login: Option<Material>,
    pub(crate) plugin: Option<Plugin>,
}

/// What one request presents.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Proof {
    pub(crate) identity: Option<Arc<Identity>>,
    pub(crate) authorization: Option<HeaderValue>,
}

/// The current credentials.
///
/// They are refreshed ahead of time and on a task of their own. So a call neither waits for a slow file or plugin while
/// the old credentials are good, nor ends the refresh by timing out.
pub(crate) struct Credentials(Arc<Shared>);

struct Shared {
    /// `None` for a node that is bootstrapping, and so has nothing but the certificate that it is issued.
    user: Option<Arc<User>>,
    files: Bulkhead,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// A certificate from the certificate directory. While it is valid, it is used instead of the user's credentials.
    issued: Option<Arc<Identity>>,
    /// The user's last good credentials, or why there have been none.
    loaded: Result<Proof, Failure>,
    expires_at: Option<Timestamp>,
    refreshed_at: Instant,
    /// The age at which the next refresh is due.
    good_for: Duration,
    is_refreshing: bool,
    backoff: Backoff,
    log: LogOnce,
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
            Some(path) => std::fs::read(path).map(|text| without_bom(&text).into()).map_err(|error| self.blame(error)),
            None => Ok(without_bom(&self.embedded).into()),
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
        let authorization = match (&self.token, &self.login) {
            (Some(token), _) => Some(authorization("Bearer", token)?),
            (None, Some(login)) => Some(authorization("Basic", login)?),
            (None, None) => None,
        };
        Ok(Proof { identity, authorization })
    }

    /// The plugin, unless other credentials take precedence.
    pub(crate) fn active_plugin(&self) -> Option<&Plugin> {
        if self.pair.is_some() || self.token.is_some() || self.login.is_some() { None } else { self.plugin.as_ref() }
    }
}

fn authorization(scheme: &str, token: &Material) -> Result<HeaderValue, String> {
    let bytes = token.read()?;
    if bytes.trim_ascii().is_empty() {
        return Err(token.blame("is empty"));
    }
    let value = HeaderValue::from_bytes(&[scheme.as_bytes(), b" ", bytes.trim_ascii()].concat());
    let mut value = value.map_err(|_| token.blame("has a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Credentials {
    pub(crate) fn new(user: Option<User>, issued: Option<Arc<Identity>>) -> Self {
        let state = Mutex::new(State {
            issued,
            loaded: Err(Failure::unavailable("waiting for a client certificate")),
            expires_at: None,
            refreshed_at: Instant::now(),
            good_for: Duration::ZERO,
            is_refreshing: false,
            backoff: Backoff::new(2 * LEAST_AGE, Duration::from_secs(8)),
            log: LogOnce::default(),
        });
        let files = Bulkhead::new(1, READ_TIMEOUT);
        Self(Arc::new(Shared { user: user.map(Arc::new), files, state, changed: Notify::new() }))
    }

    pub(crate) fn adopt(&self, issued: Arc<Identity>) {
        self.0.state.lock().issued = Some(issued);
        self.0.changed.notify_waiters();
    }

    pub(crate) fn identity(&self) -> Option<Arc<Identity>> {
        let state = self.0.state.lock();
        state.issued.clone().or_else(|| state.loaded.as_ref().ok()?.identity.clone())
    }

    /// The answer to `proof` was 401. It stays in use until there is a new one, since a load balancer may have answered.
    pub(crate) fn refused(&self, proof: &Proof) {
        let mut state = self.0.state.lock();
        if state.loaded.as_ref() == Ok(proof) && !state.log.is_failing() {
            state.good_for = LEAST_AGE;
            self.refresh_if_due(&mut state);
        }
    }

    /// Waits until a bootstrapping node has its certificate.
    pub(crate) async fn wait_for_bootstrap(&self) {
        loop {
            let changed = self.0.changed.notified();
            if self.0.user.is_some() || self.0.state.lock().valid_issued().is_some() {
                return;
            }
            changed.await;
        }
    }

    /// Waits for a refresh only if there is nothing to use meanwhile.
    pub(crate) async fn current(&self) -> Result<Proof, Failure> {
        loop {
            let changed = self.0.changed.notified();
            {
                let mut state = self.0.state.lock();
                if let Some(issued) = state.valid_issued() {
                    return Ok(Proof { identity: Some(issued), authorization: None });
                }
                self.refresh_if_due(&mut state);
                let is_usable = state.loaded.is_ok() && state.expires_at.is_none_or(|at| Timestamp::now() < at);
                if is_usable || !state.is_refreshing {
                    return state.loaded.clone();
                }
            }
            changed.await;
        }
    }

    fn refresh_if_due(&self, state: &mut State) {
        if let Some(user) = &self.0.user
            && !state.is_refreshing
            && state.refreshed_at.elapsed() >= state.good_for
        {
            state.is_refreshing = true;
            standing::spawn_finite("the refresh of the credentials", self.0.clone().refresh(user.clone()));
        }
    }
}

impl State {
    fn valid_issued(&self) -> Option<Arc<Identity>> {
        self.issued.clone().filter(|issued| !issued.is_expired())
    }
}

impl Shared {
    async fn refresh(self: Arc<Self>, user: Arc<User>) {
        let fresh = self.load(user).await;
        let mut state = self.state.lock();
        match fresh {
            Ok(Fresh { proof, expires_at, good_for }) => {
                state.loaded = Ok(proof);
                state.expires_at = expires_at;
                state.good_for = good_for.max(LEAST_AGE);
                state.backoff.reset();
                state.log.succeeded();
            }
            Err(failure) => {
                if state.log.failed(&failure) {
                    tracing::warn!("cannot refresh the credentials: {failure}");
                }
                // A file may be half written, or a plugin's service away, while the server still takes what we have.
                if state.loaded.is_err() {
                    state.loaded = Err(Failure::unavailable(failure));
                }
                state.good_for = state.backoff.next_delay();
            }
        }
        state.refreshed_at = Instant::now();
        state.is_refreshing = false;
        self.changed.notify_waiters();
    }

    async fn load(&self, user: Arc<User>) -> Result<Fresh, Failure> {
        if let Some(plugin) = user.active_plugin() {
            let (proof, expires_at) = plugin.run().await?;
            // The last fifth of their life is the plugin's time to get the next.
            let good_for = expires_at.map_or(Duration::MAX, |at| time_until(at) / 5 * 4);
            return Ok(Fresh { proof, expires_at, good_for });
        }
        let read = self.files.run("the API client", "the kubeconfig's credentials", move || user.read());
        Ok(Fresh { proof: read.await?.map_err(Failure::failed)?, expires_at: None, good_for: REREAD })
    }
}

/// What a refresh has brought.
struct Fresh {
    proof: Proof,
    expires_at: Option<Timestamp>,
    good_for: Duration,
}

/// Zero for a time that has passed.
pub(crate) fn time_until(moment: Timestamp) -> Duration {
    moment.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

/// Sleeps in steps, because the wall clock may be set or the machine suspended.
pub(crate) async fn sleep_until(moment: Timestamp) {
    while Timestamp::now() < moment {
        tokio::time::sleep(time_until(moment).min(Duration::from_secs(300))).await;
    }
}
