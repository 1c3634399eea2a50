//! Pulls: shared among the pods that want the same thing, and limited in number and rate.
//!
//! A pull that has begun outlives the pods that asked for it, because a controller that gives up on a slow pod will
//! make another with the same image. It is cancelled when a pull that someone is waiting for needs its turn.

use std::{panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures::FutureExt;
use keelet_model::{
    Failure, FailureKind, Pod, WaitingReason,
    launch::{ImagePull, Queue, RegistryLogin},
    observation::Image,
    pull_access::LoginSource,
};
use keelet_net::{Limiter, TraceParent};
use parking_lot::Mutex;
use tokio::{sync::watch, task::AbortHandle};

use super::{Reference, by_id, spec};
use crate::{
    OnQueue, Runtime, RuntimeSettings,
    config::{self, Facts},
    cri, files,
    rpc::{self, CallError},
};

/// The image's size is unknown, so only a pull that has surely died is given up.
pub(super) const PULL_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
/// The most pulls that go on with no pod waiting, where the settings allow any number at once.
const MOST_ABANDONED: usize = 4;

pub(crate) struct Pulls {
    table: Mutex<Table>,
    at_once: usize,
    rate: Limiter,
}

#[derive(Default)]
struct Table {
    /// In the order in which they were asked for.
    pulls: Vec<Pull>,
    next_id: u64,
}

struct Pull {
    id: u64,
    key: PullKey,
    request: cri::PullImageRequest,
    waiters: usize,
    /// The span of the first pod that asked.
    trace: Option<TraceParent>,
    progress: watch::Sender<Progress>,
    /// `None` until its turn has come.
    task: Option<AbortHandle>,
}

/// Pods share a pull only if they agree in all of this, so that none gains from another's credentials.
#[derive(Clone, PartialEq)]
struct PullKey {
    image: String,
    runtime_handler: String,
    logins: Vec<RegistryLogin>,
}

#[derive(Clone, PartialEq)]
enum Progress {
    Queued(Queue),
    Pulling,
    Ended(Result<Image, Failure>),
}

/// One pod's interest in a pull.
struct Waiter<'a> {
    runtime: &'a Runtime,
    id: u64,
    progress: watch::Receiver<Progress>,
}

impl Runtime {
    /// Tries each login in turn, or none if there are none. This takes as long as the runtime does.
    pub async fn pull_image(
        &self,
        pod: &Pod,
        pull: &ImagePull,
        cgroup_parent: &str,
        on_queue: OnQueue<'_>,
    ) -> Result<Image, Failure> {
        let reference = Reference::parse(&pull.reference)?;
        let pulled = async {
            let support = self.check_support(pod, &pull.context).await?;
            let resolv_conf = self.on_disk(pod.uid(), files::read_resolv_conf).await?;
            let facts = Facts { context: &pull.context, support, resolv_conf };
            let request = cri::PullImageRequest {
                image: Some(spec(pod, &reference, &pull.reference)),
                auth: None,
                sandbox_config: Some(config::sandbox(&self.0.settings, pod, &facts, 0, cgroup_parent)?.0),
            };
            let key = PullKey {
                image: reference.tagged.clone(),
                runtime_handler: pull.context.runtime_handler.clone(),
                logins: pull.logins.clone(),
            };
            self.join_pull(key, request).wait(on_queue).await
        };
        pulled
            .await
            .map_err(|failure| Failure { reason: failure.reason.or(Some(WaitingReason::ErrImagePull)), ..failure })
    }

    fn join_pull(&self, key: PullKey, request: cri::PullImageRequest) -> Waiter<'_> {
        let mut table = self.0.pulls.table.lock();
        let (id, progress) = if let Some(same) = table.pulls.iter_mut().find(|pull| pull.key == key) {
            same.waiters += 1;
            (same.id, same.progress.subscribe())
        } else {
            let (id, (sender, progress)) = (table.next_id, watch::channel(Progress::Pulling));
            table.next_id += 1;
            table.pulls.push(Pull {
                id,
                key,
                request,
                waiters: 1,
                trace: TraceParent::current(),
                progress: sender,
                task: None,
            });
            (id, progress)
        };
        self.schedule_pulls(&mut table.pulls);
        Waiter { runtime: self, id, progress }
    }

    /// Starts the pulls whose turn has come, and tells the others whom they are behind.
    fn schedule_pulls(&self, pulls: &mut Vec<Pull>) {
        pulls.retain(|pull| pull.task.is_some() || pull.waiters > 0);
        let at_once = self.0.pulls.at_once;
        while (pulls.len() > at_once || pulls.iter().filter(|pull| pull.waiters == 0).count() > MOST_ABANDONED)
            && let Some(oldest) = pulls.iter().position(|pull| pull.waiters == 0)
        {
            if let Some(task) = pulls.remove(oldest).task {
                task.abort();
            }
        }
        let mut under_way = Vec::new();
        for pull in pulls {
            if under_way.len() == at_once {
                pull.report(Progress::Queued(Queue::Pulls { behind: under_way.clone() }));
                continue;
            }
            under_way.push(pull.key.image.clone());
            if pull.task.is_none() {
                pull.report(Progress::Pulling);
                let (key, request) = (pull.key.clone(), std::mem::take(&mut pull.request));
                let run = self.clone().run_pull(pull.id, key, request, pull.progress.clone());
                pull.task = Some(tokio::spawn(TraceParent::scope(pull.trace, run)).abort_handle());
            }
        }
    }

    async fn run_pull(self, id: u64, key: PullKey, request: cri::PullImageRequest, progress: watch::Sender<Progress>) {
        let mut admitted = pin!(self.0.pulls.rate.admit());
        if admitted.as_mut().now_or_never().is_none() {
            progress.send_replace(Progress::Queued(Queue::PullRate));
            admitted.await;
            progress.send_replace(Progress::Pulling);
        }
        // Even after a panic, the next pull must get its turn.
        let result = AssertUnwindSafe(self.pull_and_record(&key, request)).catch_unwind().await;
        progress.send_replace(Progress::Ended(
            result.unwrap_or_else(|_| Err(Failure::unknown("a bug: the pull panicked"))),
        ));
        let mut table = self.0.pulls.table.lock();
        table.pulls.retain(|pull| pull.id != id);
        self.schedule_pulls(&mut table.pulls);
    }

    /// If it cannot be known whether the image has landed, the pull's intent stays.
    async fn pull_and_record(&self, key: &PullKey, request: cri::PullImageRequest) -> Result<Image, Failure> {
        let written = request.image.as_ref().map(|spec| spec.user_specified_image.clone()).unwrap_or_default();
        let reference = written.clone();
        self.with_pull_records(move |records| records.begin_pull(&reference)).await?;
        let (id, source) = match self.try_each_login(key, request).await {
            Ok(pulled) => pulled,
            Err(failure) if failure.kind == FailureKind::Failed => {
                self.with_pull_records(move |records| records.end_pull(&written, None)).await?;
                return Err(failure);
            }
            Err(failure) => return Err(failure),
        };
        let Some(image) = self.image_status(by_id(&id)).await? else {
            return Err(Failure::failed(format_args!("image {:?} was gone right after its pull", key.image)));
        };
        let pulled = Some((image.id.clone(), source));
        self.with_pull_records(move |records| records.end_pull(&written, pulled)).await?;
        Ok(image)
    }

    /// Returns what the runtime calls the image, and the source of the login that the registry took.
    async fn try_each_login(
        &self,
        key: &PullKey,
        mut request: cri::PullImageRequest,
    ) -> Result<(String, LoginSource), Failure> {
        let auth = |login: &RegistryLogin| cri::AuthConfig {
            username: login.username.clone(),
            password: login.password.clone(),
        };
        let mut logins = key.logins.iter();
        let mut refusals = Vec::new();
        let mut login = logins.next();
        loop {
            request.auth = login.map(auth);
            let mut failure = match self.0.images.call_within(PULL_TIMEOUT, rpc::PULL_IMAGE, &request).await {
                Ok(cri::Text { value }) => return Ok((value, login.map(|it| it.source.clone()).unwrap_or_default())),
                Err(error) => pull_failure(error),
            };
            refusals.push(failure.message);
            login = logins.next();
            if login.is_none() || failure.kind != FailureKind::Failed {
                refusals.dedup();
                failure.message = refusals.join("; ");
                return Err(failure);
            }
        }
    }
}

impl Pulls {
    pub(crate) fn new(settings: &RuntimeSettings) -> Self {
        Self {
            table: Mutex::default(),
            at_once: settings.max_parallel_pulls.unwrap_or(usize::MAX).max(1),
            rate: Limiter::new(settings.registry_pull_qps, settings.registry_burst),
        }
    }

    #[cfg(test)]
    pub(crate) fn waiters(&self) -> usize {
        self.table.lock().pulls.iter().map(|pull| pull.waiters).sum()
    }
}

impl Pull {
    fn report(&self, progress: Progress) {
        if *self.progress.borrow() != progress {
            self.progress.send_replace(progress);
        }
    }
}

impl Waiter<'_> {
    async fn wait(mut self, on_queue: OnQueue<'_>) -> Result<Image, Failure> {
        let mut reported = None;
        loop {
            let queue = match self.progress.borrow_and_update().clone() {
                Progress::Ended(result) => return result,
                Progress::Queued(queue) => Some(queue),
                Progress::Pulling => None,
            };
            if queue != reported {
                on_queue(queue.clone());
                reported = queue;
            }
            self.progress.changed().await.map_err(|_| Failure::unknown("the pull was dropped"))?;
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut table = self.runtime.0.pulls.table.lock();
        if let Some(pull) = table.pulls.iter_mut().find(|pull| pull.id == self.id) {
            pull.waiters -= 1;
            self.runtime.schedule_pulls(&mut table.pulls);
        }
    }
}

/// CRI has the runtime put two well-known causes at the start of its message.
fn pull_failure(error: CallError) -> Failure {
    let CallError::Refused(status) = &error else { return error.into() };
    let known = [WaitingReason::RegistryUnavailable, WaitingReason::SignatureValidationFailed];
    let reason = known.into_iter().find(|reason| status.message().starts_with(&reason.to_string()));
    // A registry that times out or is unreachable gives codes that would otherwise blame the runtime.
    let about_the_registry = reason.is_some() || status.message().contains("failed to pull");
    let failure = if error.is(tonic::Code::Unknown) { error.into_bare_failure() } else { error.into() };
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
