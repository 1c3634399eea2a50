//! The way of one request: its rate limit, any pause that the server has asked for, credentials, and a connection.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use keelet_model::{Failure, FailureKind, Peer, text};
use keelet_net::Limiter;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    ApiClient, ApiClientSettings, Observed,
    answer::Answer,
    client::{Call, Lane},
    credentials::Proof,
    kubeconfig::Endpoint,
    throttle::Throttle,
    transport::{Reply, Transport},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A node that stayed away for as long as a server might ask would be taken for dead.
const LONGEST_HEARTBEAT_PAUSE: Duration = Duration::from_secs(10);

/// The throttle of one resource in one lane.
type ResourceThrottle = (Lane, Box<str>, Arc<Throttle>);

/// What each [`Lane`] has to itself, and what it shares.
pub(crate) struct Lanes {
    /// For every lane but the heartbeat's.
    common: Transport,
    heartbeat: Transport,
    ordinary_limit: Limiter,
    review_limit: Limiter,
    /// One for each lane and resource, so that a refusal of Services does not hold up the watch of pods.
    throttles: Mutex<Vec<ResourceThrottle>>,
    /// Each ordinary call holds a receiver while it is under way.
    busy: watch::Sender<()>,
}

impl Lanes {
    pub(crate) fn new(settings: &ApiClientSettings, endpoint: Endpoint) -> Self {
        Self {
            common: Transport::new(endpoint.clone(), settings.version),
            heartbeat: Transport::with_spare_descriptors(endpoint, settings.version),
            ordinary_limit: Limiter::new(settings.qps, settings.burst),
            review_limit: Limiter::new(settings.qps, settings.burst),
            throttles: Mutex::default(),
            busy: watch::Sender::new(()),
        }
    }

    fn transport(&self, lane: Lane) -> &Transport {
        if lane == Lane::Heartbeat { &self.heartbeat } else { &self.common }
    }

    pub(crate) fn throttle(&self, call: &Call<'_>) -> Arc<Throttle> {
        let (mut throttles, resource) = (self.throttles.lock(), resource(call.path));
        if let Some((.., throttle)) = throttles.iter().find(|(lane, name, _)| *lane == call.lane && **name == *resource)
        {
            return throttle.clone();
        }
        let longest_pause = if call.lane == Lane::Heartbeat { LONGEST_HEARTBEAT_PAUSE } else { LONGEST_PAUSE };
        let throttle = Arc::new(Throttle::new(longest_pause));
        throttles.push((call.lane, resource.into(), throttle.clone()));
        throttle
    }

    /// Waits until no ordinary call is under way.
    pub(crate) async fn idle(&self) {
        self.busy.closed().await;
    }

    /// A request has timed out, so its connection may have died in silence.
    fn replace_connections(&self, lane: Lane) {
        self.common.retire_unpinged();
        if lane == Lane::Heartbeat {
            self.heartbeat.retire_all();
        }
    }
}

/// The resource that a path is about, such as `pods`.
fn resource(path: &str) -> &str {
    let segments: Vec<_> = path.split('?').next().unwrap_or_default().split('/').collect();
    match segments.as_slice() {
        ["", "api", _, rest @ ..] | ["", "apis", _, _, rest @ ..] => match rest {
            ["namespaces", _, resource, ..] | [resource, ..] => resource,
            [] => "",
        },
        _ => "",
    }
}

impl ApiClient {
    /// Sends a request, and reads its whole answer.
    pub(crate) async fn call(&self, call: &Call<'_>) -> Result<Answer, Failure> {
        let throttle = self.0.lanes.throttle(call);
        // Boxed, so that the future of every caller stays small.
        let answer = match call.lane {
            Lane::Ordinary | Lane::Review => Box::pin(self.call_for_waiting_caller(call, &throttle)).await,
            Lane::Watch | Lane::Event | Lane::Heartbeat => Box::pin(self.call_for_standing_job(call, &throttle)).await,
        };
        answer.map_err(|failure| failure.with_peer(Peer::ApiServer))
    }

    /// Waits out the server's pauses and asks again, for as long as the call's timeout allows.
    async fn call_for_waiting_caller(&self, call: &Call<'_>, throttle: &Throttle) -> Result<Answer, Failure> {
        let lanes = &self.0.lanes;
        let _busy = (call.lane == Lane::Ordinary).then(|| lanes.busy.subscribe());
        let limit = if call.lane == Lane::Review { &lanes.review_limit } else { &lanes.ordinary_limit };
        limit.admit().await;
        let deadline = Instant::now() + call.timeout;
        let too_busy = || Failure::unavailable("the API server is busy, and has asked for a pause");
        loop {
            if throttle.paused_until().is_some_and(|until| until >= deadline) {
                return Err(too_busy());
            }
            let turn = timeout_at(deadline, throttle.wait()).await.map_err(|_| too_busy())?;
            let attempt = async {
                let proof = timeout_at(deadline, self.0.credentials.current()).await;
                let proof = proof.map_err(|_| Failure::unavailable("waiting for credentials"))??;
                self.exchange(call, &proof, throttle).await
            };
            let answer = turn.take(attempt).await?;
            if answer.retry_after().is_none() {
                return Ok(answer);
            }
        }
    }

    /// Waits for as long as it takes to be able to send, and leaves another attempt to the job.
    async fn call_for_standing_job(&self, call: &Call<'_>, throttle: &Throttle) -> Result<Answer, Failure> {
        let attempt = async { self.exchange(call, &self.wait_until_ready(call).await?, throttle).await };
        throttle.wait().await.take(attempt).await
    }

    /// Begins a watch. It has no timeout, since a proxy may hold the answer's head back until the first event.
    pub(crate) async fn open_stream(&self, call: &Call<'_>) -> Result<Result<Reply, Answer>, Failure> {
        let throttle = self.0.lanes.throttle(call);
        let attempt = async {
            let reply = self.send(call, &self.wait_until_ready(call).await?).await?;
            if reply.code.is_success() {
                throttle.resume();
                return Ok(Ok(reply));
            }
            let refusal = Answer::read(reply).await?;
            heed(&refusal, call, &throttle);
            Ok(Err(refusal))
        };
        throttle.wait().await.take(attempt).await
    }

    async fn wait_until_ready(&self, call: &Call<'_>) -> Result<Proof, Failure> {
        self.0.credentials.wait_for_bootstrap().await;
        self.0.lanes.transport(call.lane).wait_for_redial().await;
        self.0.credentials.current().await
    }

    async fn exchange(&self, call: &Call<'_>, proof: &Proof, throttle: &Throttle) -> Result<Answer, Failure> {
        let exchange = Box::pin(async { Answer::read(self.send(call, proof).await?).await });
        let Ok(answer) = timeout(call.timeout, exchange).await else {
            self.0.lanes.replace_connections(call.lane);
            let waited = text::duration(call.timeout);
            return Err(Failure::unknown(format!("the API server did not answer within {waited}")));
        };
        let answer = answer?;
        heed(&answer, call, throttle);
        Ok(answer)
    }

    /// Returns once the answer's head has come.
    async fn send(&self, call: &Call<'_>, proof: &Proof) -> Result<Reply, Failure> {
        let (lanes, began) = (&self.0.lanes, Instant::now());
        // On a quiet node, the heartbeat is the first to see a new certificate. The watches must move to it too.
        lanes.common.use_identity(proof);
        let transport = lanes.transport(call.lane);
        let reply = transport.send(call, proof).await;
        let code = reply.as_ref().ok().map(|reply| reply.code);
        if code == Some(StatusCode::UNAUTHORIZED) {
            self.0.credentials.refused(proof);
        }
        if let Some(observer) = &self.0.settings.observer {
            let (verb, code) = (call.method.as_str(), code.map(|code| code.as_u16()));
            observer(Observed { verb, code, host: transport.authority(), duration: began.elapsed() });
        }
        reply
    }
}

/// Pauses or resumes the requests that are like this one.
fn heed(answer: &Answer, call: &Call<'_>, throttle: &Throttle) {
    if answer.is_success() {
        return throttle.resume();
    }
    let failure = answer.failure();
    let is_away = failure.kind == FailureKind::Unavailable;
    if is_away && throttle.is_new(&failure) {
        tracing::warn!(resource = resource(call.path), "requests are being turned away: {failure}");
    }
    match answer.retry_after() {
        Some(retry_after) => throttle.pause(retry_after),
        // Watches are many, and nobody waits for them, so they back off together even if they are not asked to.
        None if call.lane == Lane::Watch && (is_away || answer.is(StatusCode::INTERNAL_SERVER_ERROR)) => {
            throttle.pause(Duration::ZERO);
        }
        None if is_away => {}
        None => throttle.resume(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resource_is_found_in_any_path() {
        for (path, expected) in [
            ("/api/v1/pods?fieldSelector=a/b", "pods"),
            ("/api/v1/namespaces/pods/secrets/s", "secrets"),
            ("/api/v1/nodes/n/status", "nodes"),
            ("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n", "leases"),
            ("/healthz", ""),
        ] {
            assert_eq!(resource(path), expected);
        }
    }
}
