//! Service account tokens, and one timer for all their renewals.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keelet_model::{
    Failure, Pod, PodUid, Timestamp,
    objects::{Dependency, Token},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::{Changes, service_account_path};
use crate::{
    ApiClient,
    client::{Call, decode},
    credentials::time_until,
    retry::{Task, jitter},
};

/// A pod is told this often that a token is due, until it is renewed. The shortest token has two minutes left by then.
const CHECK: Duration = Duration::from_secs(20);
const OLDEST: Duration = Duration::from_secs(24 * 3600);

type Held = Arc<Mutex<HashMap<PodUid, Vec<CachedToken>>>>;

pub(super) struct Tokens {
    held: Held,
    changed: Changes,
    _reminder: Task,
}

/// What a pod has asked for.
#[derive(Clone, PartialEq)]
struct TokenSpec {
    audiences: Vec<String>,
    lifetime_seconds: Option<i64>,
}

struct CachedToken {
    spec: TokenSpec,
    token: Token,
    due: Timestamp,
    is_being_renewed: bool,
}

impl Tokens {
    pub(super) fn new(changed: Changes) -> Self {
        let held = Held::default();
        Self { _reminder: Task::spawn("the token reminder", remind(held.clone(), changed.clone())), held, changed }
    }

    pub(super) fn release(&self, pod: &PodUid) {
        self.held.lock().remove(pod);
    }

    /// A token that is due but still valid is returned at once. The pod is told when its successor has come.
    pub(super) async fn get(
        &self,
        api_client: &ApiClient,
        pod: &Pod,
        audiences: &[String],
        lifetime_seconds: Option<i64>,
    ) -> Result<Token, Failure> {
        let (spec, now) = (TokenSpec { audiences: audiences.into(), lifetime_seconds }, Timestamp::now());
        if let Some(cached) =
            self.held.lock().entry(pod.uid().clone()).or_default().iter_mut().find(|each| each.spec == spec)
            && now < cached.token.expires_at
        {
            if cached.due <= now && !cached.is_being_renewed {
                cached.is_being_renewed = true;
                let (held, changed, api_client, pod) =
                    (self.held.clone(), self.changed.clone(), api_client.clone(), pod.clone());
                tokio::spawn(async move {
                    match renew(&held, &api_client, &pod, spec).await {
                        Ok(_) => {
                            let _ = changed.send((pod.uid().clone(), Dependency::Token));
                        }
                        Err(failure) => tracing::debug!(pod = %pod.full_name(), "cannot renew a token: {failure}"),
                    }
                });
            }
            return Ok(cached.token.clone());
        }
        renew(&self.held, api_client, pod, spec).await
    }
}

/// Asks for a token, and caches it unless the pod has been released meanwhile.
async fn renew(held: &Held, api_client: &ApiClient, pod: &Pod, spec: TokenSpec) -> Result<Token, Failure> {
    let issued = request(api_client, pod, &spec.audiences, spec.lifetime_seconds).await;
    let mut held = held.lock();
    let Some(cached_tokens) = held.get_mut(pod.uid()) else { return issued };
    if let Some(old) = cached_tokens.iter_mut().find(|cached| cached.spec == spec) {
        old.is_being_renewed = false;
    }
    let token = issued?;
    let age = jitter(time_until(token.expires_at), 0.78, 0.8).min(OLDEST);
    let due = Timestamp::now().checked_add(age).unwrap_or(token.expires_at);
    cached_tokens.retain(|cached| cached.spec != spec);
    cached_tokens.reserve_exact(1);
    cached_tokens.push(CachedToken { spec, token: token.clone(), due, is_being_renewed: false });
    Ok(token)
}

async fn request(
    api_client: &ApiClient,
    pod: &Pod,
    audiences: &[String],
    seconds: Option<i64>,
) -> Result<Token, Failure> {
    #[derive(Deserialize)]
    struct Issued {
        status: Status,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Status {
        token: Arc<str>,
        expiration_timestamp: Timestamp,
    }
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
    let request = json!({"spec": {"audiences": audiences, "expirationSeconds": seconds, "boundObjectRef": owner}});
    let path = service_account_path(pod) + "/token";
    let Issued { status } = decode(&api_client.call_once_authorized(&Call::post(&path, &request)?).await?.success()?)?;
    Ok(Token { value: status.token, expires_at: status.expiration_timestamp })
}

async fn remind(held: Held, changed: Changes) {
    loop {
        sleep(CHECK).await;
        let now = Timestamp::now();
        for (pod, _) in
            held.lock().iter().filter(|(_, cached_tokens)| cached_tokens.iter().any(|cached| cached.due <= now))
        {
            let _ = changed.send((pod.clone(), Dependency::Token));
        }
    }
}
