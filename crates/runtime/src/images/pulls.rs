//! Pulls: shared among the pods that want the same thing, and limited in number and rate.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::{BoxFuture, FutureExt, Shared, WeakShared};
use keelet_model::{Failure, FailureKind, Pod, WaitingReason, observation::Image};
use keelet_net::Limiter;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Reference, by_id, spec};
use crate::{
    Runtime, RuntimeSettings, config, cri,
    rpc::{self, CallError},
};

type Pull = BoxFuture<'static, Result<Image, Failure>>;

pub(crate) struct Pulls {
    /// Only those who wait hold a pull, so it is cancelled when the last of them leaves.
    running: Mutex<Vec<(Weak<PullKey>, WeakShared<Pull>)>>,
    concurrency_limit: Semaphore,
    rate: Limiter,
}

/// Pods share a pull only if they agree in all of this, so that none gains from another's credentials.
#[derive(PartialEq)]
struct PullKey {
    image: String,
    handler: String,
    credentials: Vec<cri::AuthConfig>,
}

impl Runtime {
    /// `image` is the name as the pod's spec has it. This takes as long as the runtime does.
    pub async fn pull_image(&self, pod: &Pod, image: &str, cgroup_parent: &str) -> Result<Image, Failure> {
        let reference = Reference::parse(image)?;
        let pulled = async {
            let credentials = self.credentials(pod, &reference.repository).await?;
            let facts = self.facts(pod, None).await?;
            let request = cri::PullImageRequest {
                image: Some(spec(pod, &reference, image)),
                auth: None,
                sandbox_config: Some(config::sandbox(&self.0.settings, pod, &facts, 0, cgroup_parent)?.0),
            };
            self.join_pull(PullKey { image: reference.tagged.clone(), handler: facts.handler, credentials }, request)
                .await
        };
        pulled
            .await
            .map_err(|failure| Failure { reason: failure.reason.or(Some(WaitingReason::ErrImagePull)), ..failure })
    }

    fn join_pull(&self, pull_key: PullKey, request: cri::PullImageRequest) -> Shared<Pull> {
        let mut running = self.0.pulls.running.lock();
        running.retain(|(pull_key, _)| pull_key.strong_count() > 0);
        let same = running.iter().find(|(other, _)| other.upgrade().is_some_and(|other| *other == pull_key));
        if let Some(pull) = same.and_then(|(_, pull)| pull.upgrade()) {
            return pull;
        }
        let (runtime, pull_key) = (self.clone(), Arc::new(pull_key));
        let key = Arc::downgrade(&pull_key);
        let pull = async move { runtime.pull(&pull_key, request).await }.boxed().shared();
        running.extend(pull.downgrade().map(|pull| (key, pull)));
        pull
    }

    async fn pull(&self, pull_key: &PullKey, mut request: cri::PullImageRequest) -> Result<Image, Failure> {
        let _turn = self.0.pulls.concurrency_limit.acquire().await;
        self.0.pulls.rate.admit().await;
        let mut credentials = pull_key.credentials.iter().cloned();
        let mut refusals = Vec::new();
        request.auth = credentials.next();
        let id = loop {
            let mut failure = match self.0.images.call_within(Duration::MAX, rpc::PULL_IMAGE, &request).await {
                Ok(cri::Text { value }) => break value,
                Err(error) => pull_failure(error),
            };
            refusals.push(failure.message);
            request.auth = credentials.next();
            if request.auth.is_none() || failure.kind != FailureKind::Failed {
                refusals.dedup();
                failure.message = refusals.join("; ");
                return Err(failure);
            }
        };
        let image = self.image_status(by_id(&id)).await?;
        image.ok_or_else(|| Failure::failed(format_args!("image {:?} was gone right after its pull", pull_key.image)))
    }
}

impl Pulls {
    pub(crate) fn new(settings: &RuntimeSettings) -> Self {
        Self {
            running: Mutex::default(),
            concurrency_limit: Semaphore::new(
                settings.max_parallel_pulls.unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS),
            ),
            rate: Limiter::new(settings.registry_pull_qps, settings.registry_burst),
        }
    }

    #[cfg(test)]
    pub(crate) fn waiters(&self) -> usize {
        self.running.lock().iter().filter_map(|(_, pull)| pull.upgrade()?.strong_count()).map(|count| count - 1).sum()
    }
}

/// CRI has the runtime put two well-known causes at the start of its message.
fn pull_failure(error: CallError) -> Failure {
    let CallError::Refused(status) = &error else { return error.into() };
    let known = [WaitingReason::RegistryUnavailable, WaitingReason::SignatureValidationFailed];
    let reason = known.into_iter().find(|reason| status.message().starts_with(&reason.to_string()));
    // A registry that times out or is unreachable gives codes that would otherwise blame the runtime.
    let about_the_registry = reason.is_some() || status.message().contains("failed to pull");
    let failure = Failure::from(error);
    Failure { reason, kind: if about_the_registry { FailureKind::Failed } else { failure.kind }, ..failure }
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;

    #[test]
    fn a_registry_that_is_away_is_not_the_runtime_being_away() {
        let failure = pull_failure(CallError::Refused(Status::unavailable("RegistryUnavailable: no route")));
        assert_eq!((failure.kind, failure.reason), (FailureKind::Failed, Some(WaitingReason::RegistryUnavailable)));
    }
}
