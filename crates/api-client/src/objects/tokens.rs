//! Service account tokens, and one timer for all their renewals.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keelet_model::{Failure, Pod, PodUid, Timestamp, objects::Token};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::mpsc, time::sleep};

use super::service_account_path;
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
    _reminder: Task,
}

struct CachedToken {
    audiences: Vec<String>,
    lifetime_seconds: Option<i64>,
    token: Token,
    due: Timestamp,
}

impl Tokens {
    pub(super) fn new(changed: mpsc::UnboundedSender<PodUid>) -> Self {
        let held = Held::default();
        Self { _reminder: Task::spawn(remind(held.clone(), changed)), held }
    }

    pub(super) fn release(&self, pod: &PodUid) {
        self.held.lock().remove(pod);
    }

    pub(super) async fn get(
        &self,
        api_client: &ApiClient,
        pod: &Pod,
        audiences: &[String],
        lifetime_seconds: Option<i64>,
    ) -> Result<Token, Failure> {
        let wanted =
            |cached: &CachedToken| cached.audiences == audiences && cached.lifetime_seconds == lifetime_seconds;
        let old = {
            let mut held = self.held.lock();
            match held.entry(pod.uid().clone()).or_default().iter().find(|cached| wanted(cached)) {
                Some(cached) if Timestamp::now() < cached.due => return Ok(cached.token.clone()),
                cached => cached.map(|cached| cached.token.clone()),
            }
        };
        let token = match request(api_client, pod, audiences, lifetime_seconds).await {
            Ok(token) => token,
            Err(failure) => return old.filter(|old| Timestamp::now() < old.expires_at).ok_or(failure),
        };
        // Unless the pod was released meanwhile.
        if let Some(cached_tokens) = self.held.lock().get_mut(pod.uid()) {
            let age = jitter(time_until(token.expires_at), 0.78, 0.8).min(OLDEST);
            let due = Timestamp::now().checked_add(age).unwrap_or(token.expires_at);
            cached_tokens.retain(|cached| !wanted(cached));
            cached_tokens.reserve_exact(1);
            cached_tokens.push(CachedToken {
                audiences: audiences.into(),
                lifetime_seconds,
                token: token.clone(),
                due,
            });
        }
        Ok(token)
    }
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

async fn remind(held: Held, changed: mpsc::UnboundedSender<PodUid>) {
    loop {
        sleep(CHECK).await;
        let now = Timestamp::now();
        for (pod, _) in
            held.lock().iter().filter(|(_, cached_tokens)| cached_tokens.iter().any(|cached| cached.due <= now))
        {
            let _ = changed.send(pod.clone());
        }
    }
}
