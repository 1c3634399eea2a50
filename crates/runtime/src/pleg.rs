//! The pod lifecycle event generator (PLEG). It watches the runtime's health and its events, and relists for whatever
//! the events miss.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures::future::{Fuse, FusedFuture, FutureExt};
use keelet_model::{
    ContainerId, Failure, PodUid, SandboxId,
    observation::{PodListing, RuntimeHealth, RuntimeUpdate},
};
use keelet_net::grpc;
use prost::Message;
use tokio::{
    sync::{Notify, mpsc::UnboundedSender, watch},
    time::{Instant, sleep_until, timeout},
};
use tonic::Code;

use crate::{Runtime, cri, inspect::stage, keys, rpc};

/// The operation under which the observer hears of a whole listing, beside the calls that make it up.
pub const FULL_LISTING: &str = "relist";

const UNHEALTHY_CHECK: Duration = Duration::from_millis(250);
const HEALTHY_CHECK: Duration = Duration::from_secs(5);
/// A runtime can be upgraded between two checks, so its version is asked for again this often.
const IDENTITY_CHECK: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);
const BACKSTOP: Duration = Duration::from_secs(15);

/// What the PLEG's loops share.
struct Pleg<'a> {
    runtime: &'a Runtime,
    update: UnboundedSender<RuntimeUpdate>,
    /// Counts the times that the runtime came up, and is `None` while it is down.
    session: watch::Sender<Option<u64>>,
    /// A call failed in a way that calls for a health check now.
    check_health_now: Notify,
    /// An event did not name its pod.
    relist_soon: Notify,
}

impl Runtime {
    /// Reports until the receiver is dropped.
    pub async fn run_pleg(&self, update: UnboundedSender<RuntimeUpdate>) {
        let session = watch::Sender::new(None);
        let pleg = Pleg { runtime: self, update, session, check_health_now: Notify::new(), relist_soon: Notify::new() };
        tokio::select! {
            () = pleg.watch_health() => {}
            () = pleg.watch_pods() => {}
            () = pleg.update.closed() => {}
        }
    }

    /// Every sandbox and container that belongs to a pod.
    pub async fn list(&self) -> Result<BTreeMap<PodUid, PodListing>, Failure> {
        // One after the other, so that only one large reply is in memory.
        let began = Instant::now();
        let sandboxes = self.0.runtime.call(rpc::LIST_SANDBOXES, &()).await?;
        let listing = by_pod(sandboxes, self.0.runtime.call(rpc::LIST_CONTAINERS, &()).await?);
        if let Some(observer) = &self.0.settings.observer {
            observer(FULL_LISTING, began.elapsed(), true);
        }
        Ok(listing)
    }
}

impl Pleg<'_> {
    fn tell(&self, update: RuntimeUpdate) {
        // The PLEG ends by itself once nobody listens.
        let _ = self.update.send(update);
    }

    async fn watch_health(&self) {
        let (mut last, mut sessions, mut identity_due) = (None, 0, Instant::now());
        loop {
            let earlier = match &last {
                Some(RuntimeHealth::Up(info)) if Instant::now() < identity_due => Some(info),
                _ => {
                    identity_due = Instant::now() + IDENTITY_CHECK;
                    None
                }
            };
            let health = self.runtime.check_health(earlier).await;
            let well = matches!(&health, RuntimeHealth::Up(info) if info.network_problem.is_none());
            let up = matches!(health, RuntimeHealth::Up(_));
            if last.as_ref() != Some(&health) {
                self.tell(RuntimeUpdate::Health(health.clone()));
                last = Some(health);
            }
            if up != self.session.borrow().is_some() {
                sessions += 1;
                self.session.send_replace(up.then_some(sessions));
            }
            if timeout(if well { HEALTHY_CHECK } else { UNHEALTHY_CHECK }, self.check_health_now.notified())
                .await
                .is_ok()
            {
                identity_due = Instant::now();
            }
        }
    }

    async fn watch_pods(&self) {
        let mut session = self.session.subscribe();
        while session.wait_for(Option::is_some).await.is_ok() {
            tokio::select! {
                () = self.follow() => {}
                _ = session.changed() => {}
            }
        }
    }

    /// Follows one run of the runtime. A listing that hangs does not hold up events.
    async fn follow(&self) {
        let mut events = pin!(self.relay_events().fuse());
        let mut listing = pin!(Fuse::terminated());
        let (mut list_at, mut subscribe_at) = (Instant::now(), Instant::now());
        // Something may happen between a listing and the moment that a new stream takes effect.
        let mut stream_is_new = true;
        let mut failures = 0_u64;
        loop {
            // The two futures live across turns of the loop, so no arm's cancellation loses anything.
            tokio::select! {
                end = &mut events, if !events.is_terminated() => {
                    let offered = match end {
                        Err(grpc::Error::Status(status)) => status.code() != Code::Unimplemented,
                        end => end.is_err(),
                    };
                    subscribe_at = Instant::now() + if offered { POLL } else { BACKSTOP };
                    list_at = list_at.min(Instant::now() + POLL);
                    self.check_health_now.notify_one();
                }
                () = sleep_until(subscribe_at), if events.is_terminated() => {
                    events.set(self.relay_events().fuse());
                    stream_is_new = true;
                }
                () = self.relist_soon.notified(), if listing.is_terminated() => {
                    list_at = list_at.min(Instant::now() + POLL);
                }
                () = sleep_until(list_at), if listing.is_terminated() => listing.set(self.runtime.list().fuse()),
                listed = &mut listing, if !listing.is_terminated() => {
                    let relaxed = listed.is_ok() && !events.is_terminated() && !stream_is_new;
                    list_at = Instant::now() + if relaxed { BACKSTOP } else { POLL };
                    stream_is_new = false;
                    self.report(listed, &mut failures);
                }
            }
        }
    }

    fn report(&self, listed: Result<BTreeMap<PodUid, PodListing>, Failure>, failures: &mut u64) {
        match listed {
            Ok(pods) => {
                if *failures > 0 {
                    tracing::info!(failures = *failures, "the runtime lists its pods again");
                }
                *failures = 0;
                self.tell(RuntimeUpdate::Listed(pods));
            }
            Err(failure) => {
                if *failures == 0 {
                    tracing::warn!(error = failure.message, "cannot list the runtime's pods");
                }
                *failures += 1;
                self.check_health_now.notify_one();
            }
        }
    }

    async fn relay_events(&self) -> Result<(), grpc::Error> {
        let mut stream = Box::pin(self.runtime.0.runtime.stream(rpc::EVENTS)).await?;
        while let Some(message) = stream.next().await? {
            let sandbox = cri::BriefEvent::decode(message).ok().and_then(|event| event.pod_sandbox_status);
            match sandbox.as_ref().and_then(owner) {
                Some(uid) => self.tell(RuntimeUpdate::Hint(uid)),
                None => self.relist_soon.notify_one(),
            }
        }
        Ok(())
    }
}

fn owner(sandbox: &cri::BriefSandboxStatus) -> Option<PodUid> {
    PodUid::new(&sandbox.metadata.as_ref()?.uid).ok()
}

/// A pod is inspected by its label, so what lacks the label is left out: it could never be accounted for.
fn labelled_owner(labels: &[cri::BriefLabel]) -> Option<PodUid> {
    let label = labels.iter().find(|label| label.key == keys::POD_UID)?;
    PodUid::new(str::from_utf8(&label.value).ok()?).ok()
}

fn by_pod(sandboxes: cri::BriefSandboxes, containers: cri::BriefContainers) -> BTreeMap<PodUid, PodListing> {
    let mut pods = BTreeMap::<PodUid, PodListing>::new();
    for sandbox in sandboxes.items {
        if let Some(uid) = labelled_owner(&sandbox.labels) {
            let ready = sandbox.state() == cri::PodSandboxState::SandboxReady;
            pods.entry(uid).or_default().sandboxes.insert(SandboxId::new(&sandbox.id), ready);
        }
    }
    for container in containers.containers {
        if let Some(uid) = labelled_owner(&container.labels) {
            pods.entry(uid).or_default().instances.insert(ContainerId::new(&container.id), stage(container.state));
        }
    }
    pods
}
