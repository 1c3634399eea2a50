//! Who a caller is, and whether they may. Without a decision, they may not.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION};
use keelet_model::{Failure, text::printable};
use rustls::pki_types::CertificateDer;
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    Authorization, Reviews, ServerSettings, StartError, User,
    cache::{DecisionCache, Key},
    client_ca::{ClientCa, Trust},
    reply::Refusal,
};

const REVIEW_DEADLINE: Duration = Duration::from_secs(10);
const CONCURRENT_REVIEWS: usize = 16;
const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
const UNAUTHENTICATED: &str = "system:unauthenticated";

/// The other end of a connection.
#[derive(Default)]
pub(crate) struct Peer {
    pub certificates: Vec<CertificateDer<'static>>,
    /// A connection waits for one review at a time, so its many streams cannot crowd out other connections.
    pub turn: tokio::sync::Mutex<()>,
}

pub(crate) struct Auth {
    node_name: String,
    anonymous: bool,
    client_ca: Option<ClientCa>,
    tokens: Option<Webhook<Arc<User>>>,
    access: Option<Webhook<()>>,
}

impl Auth {
    pub(crate) fn new(settings: &ServerSettings, reviews: Option<&Arc<dyn Reviews>>) -> Result<Self, StartError> {
        let tokens = settings.token_cache_ttl.map(|ttl| Webhook::new("authentication.webhook", reviews, ttl, ttl));
        let access = match settings.authorization {
            Authorization::AlwaysAllow => None,
            Authorization::Webhook { authorized_ttl, unauthorized_ttl } => {
                Some(Webhook::new("authorization.mode", reviews, authorized_ttl, unauthorized_ttl)?)
            }
        };
        Ok(Self {
            node_name: settings.node_name.clone(),
            anonymous: settings.anonymous,
            client_ca: settings.client_ca_file.clone().map(ClientCa::load).transpose()?,
            tokens: tokens.transpose()?,
            access,
        })
    }

    pub(crate) async fn trust(&self) -> Option<Trust> {
        Some(self.client_ca.as_ref()?.current().await)
    }

    /// A certificate comes first, then a token. Whoever shows a bad one is not anonymous.
    pub(crate) async fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<Arc<User>, Refusal> {
        let mut may_be_anonymous = self.anonymous;
        if !peer.certificates.is_empty()
            && let Some(trust) = self.trust().await
        {
            match trust.identify(&peer.certificates) {
                Ok(Some(user)) => return Ok(authenticated(user)),
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!(%error, "refused a client certificate");
                    may_be_anonymous = false;
                }
            }
        }
        let user = match self.tokens.as_ref().zip(bearer_token(headers)) {
            Some((tokens, token)) => {
                let review = async { Ok(tokens.reviews.review_token(token).await?.map(authenticated)) };
                tokens.ask(peer, token.as_bytes(), review).await.ok().flatten()
            }
            None => may_be_anonymous.then(|| {
                Arc::new(User { name: ANONYMOUS.into(), groups: vec![UNAUTHENTICATED.into()], ..User::default() })
            }),
        };
        user.ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
    }

    /// Any one of `subresources` is enough.
    pub(crate) async fn authorize(
        &self,
        peer: &Peer,
        user: &User,
        method: &Method,
        subresources: &[&str],
    ) -> Result<(), Refusal> {
        let Some(access) = &self.access else { return Ok(()) };
        let verb = match *method {
            Method::GET => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "",
        };
        let asked = || format!("user={}, verb={verb}, resource=nodes", printable(&user.name));
        for subresource in subresources {
            let question = serde_json::to_vec(&(user, verb, subresource)).map_err(Refusal::internal)?;
            let review = async {
                Ok(access.reviews.review_access(user, verb, &self.node_name, subresource).await?.then_some(()))
            };
            let decision = access.ask(peer, &question, review).await;
            let failed = |_| Refusal::internal(format!("Authorization error ({}, subresource={subresource})", asked()));
            if decision.map_err(failed)?.is_some() {
                return Ok(());
            }
        }
        let message = format!("Forbidden ({}, subresource(s)=[{}])", asked(), subresources.join(" "));
        tracing::debug!("{message}");
        Err(Refusal::new(StatusCode::FORBIDDEN, message + "\n"))
    }
}

fn authenticated(mut user: User) -> Arc<User> {
    if user.name != ANONYMOUS && !user.groups.iter().any(|group| group == AUTHENTICATED || group == UNAUTHENTICATED) {
        user.groups.push(AUTHENTICATED.into());
    }
    Arc::new(user)
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let mut words = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?.trim().split(' ');
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer"))?;
    words.next().filter(|token| !token.is_empty())
}

struct Webhook<T> {
    setting: &'static str,
    reviews: Arc<dyn Reviews>,
    decisions: DecisionCache<T>,
    slots: Semaphore,
    failures_in_a_row: AtomicU64,
}

impl<T: Clone> Webhook<T> {
    fn new(
        setting: &'static str,
        reviews: Option<&Arc<dyn Reviews>>,
        granted_ttl: Duration,
        refused_ttl: Duration,
    ) -> Result<Self, StartError> {
        let needs_server = || StartError::setting(setting, "a webhook needs an API server, and no kubeconfig is given");
        Ok(Self {
            setting,
            reviews: reviews.cloned().ok_or_else(needs_server)?,
            decisions: DecisionCache::new(granted_ttl, refused_ttl),
            slots: Semaphore::new(CONCURRENT_REVIEWS),
            failures_in_a_row: AtomicU64::new(0),
        })
    }

    /// Runs `review` unless its decision is remembered. A failure is never remembered.
    async fn ask(
        &self,
        peer: &Peer,
        question: &[u8],
        review: impl Future<Output = Result<Option<T>, Failure>>,
    ) -> Result<Option<T>, Failure> {
        let key = Key::of(question);
        if let Some(decision) = self.decisions.get(key) {
            return Ok(decision);
        }
        let queued = async {
            let _place = (peer.turn.lock().await, self.slots.acquire().await);
            if let Some(decision) = self.decisions.get(key) {
                return Ok(decision);
            }
            review.await.inspect(|decision| self.decisions.insert(key, decision.clone()))
        };
        let decision = timeout(REVIEW_DEADLINE, queued).await.unwrap_or_else(|_| Err(Failure::unknown("no answer")));
        match &decision {
            Ok(_) => self.failures_in_a_row.store(0, Relaxed),
            Err(error) => {
                let failures = self.failures_in_a_row.fetch_add(1, Relaxed) + 1;
                if failures.is_power_of_two() {
                    tracing::warn!(webhook = self.setting, %error, failures, "refusing callers: no review to be had");
                }
            }
        }
        decision
    }
}
