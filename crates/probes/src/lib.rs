//! Runs one probe or one lifecycle hook, and says how it went. Schedules and thresholds are the core's.
//!
//! It owns no channel, file or lasting task. It may not count results, or act on them.

#![forbid(unsafe_code)]

mod exec;
mod grpc;
mod socket;
mod tls;
mod web;

use std::{net::IpAddr, sync::Arc, time::Duration};

pub use exec::{Exec, ExecOutcome};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use keelet_model::{
    ContainerId, ContainerSpec, Failure, Peer, PodUid, api, items, probe::ProbeResult, release::Release,
};
use keelet_net::{
    Resolver, Shares,
    tcp::{self, Address, DialError, Dialer},
};
use keelet_retry::LogOnce;
use parking_lot::Mutex;

/// How much of an application's answer is kept.
const OUTPUT_LIMIT: usize = 10 << 10;
const SOCKETS_PER_POD: usize = 256;

/// The running container that a probe or hook is about.
#[derive(Clone, Copy)]
pub struct ProbeTarget<'a> {
    pub pod: &'a PodUid,
    pub container: &'a ContainerSpec,
    pub id: &'a ContainerId,
    pub pod_ip: Option<IpAddr>,
}

/// Runs probes and hooks. Clones share everything.
#[derive(Clone)]
pub struct Prober {
    exec: Arc<dyn Exec>,
    release: Release,
    resolver: Resolver,
    /// The wait for one is no part of a probe's timeout.
    sockets: Arc<Shares>,
    shortage: Arc<Mutex<LogOnce>>,
}

impl Prober {
    /// `exec` runs the commands of exec probes and hooks. Applications see `release` in the `User-Agent`.
    pub fn new(exec: Arc<dyn Exec>, release: Release) -> Self {
        let sockets = Arc::new(Shares::new(tcp::descriptor_share(SOCKETS_PER_POD, 16)));
        Self { exec, release, resolver: Resolver::default(), sockets, shortage: Arc::default() }
    }

    /// An error means that the probe could not be run, which says nothing about the application.
    ///
    /// Once the pod has a socket to spare, this takes at most the probe's timeout. An exec probe relies on [`Exec`] to
    /// enforce it.
    pub async fn probe(&self, probe: &api::Probe, target: ProbeTarget<'_>) -> Result<ProbeResult, Failure> {
        let timeout = Duration::from_secs(probe.timeout_seconds.unwrap_or(1).max(1).unsigned_abs().into());
        if let Some(action) = &probe.exec {
            return exec::probe(&*self.exec, action, target, timeout).await;
        }
        let result =
            self.sockets.run(target.pod.as_str(), Box::pin(self.probe_over_network(probe, target, timeout))).await;
        // No event tells of a probe that does not count, so the log must.
        match &result {
            Err(failure) if failure.is_away(Peer::Agent) => {
                if self.shortage.lock().failed("shortage") {
                    tracing::warn!("cannot run probes, so containers keep their last results: {failure}");
                }
            }
            _ => {
                self.shortage.lock().succeeded();
            }
        }
        result
    }

    async fn probe_over_network(
        &self,
        probe: &api::Probe,
        target: ProbeTarget<'_>,
        timeout: Duration,
    ) -> Result<ProbeResult, Failure> {
        let dialer = self.dialer(target);
        let user_agent = format!("kube-probe/{}", self.release);
        if let Some(action) = &probe.http_get {
            web::probe(dialer, &user_agent, action, target, timeout).await
        } else if let Some(action) = &probe.tcp_socket {
            socket::probe(dialer, &target.address(action.host.as_deref(), &action.port)?, timeout).await
        } else if let Some(action) = &probe.grpc {
            let address = target.address(None, &IntOrString::Int(action.port))?;
            grpc::probe(dialer, &user_agent, &address, action.service.as_deref().unwrap_or_default(), timeout).await
        } else {
            Err(Failure::failed(format_args!("missing probe handler for container {:?}", target.container.name)))
        }
    }

    /// Has no deadline of its own. The message can hold the hook's output, so it does not belong in an event.
    pub async fn hook(&self, handler: &api::LifecycleHandler, target: ProbeTarget<'_>) -> Result<(), Failure> {
        if let Some(action) = &handler.exec {
            exec::hook(&*self.exec, action, target).await
        } else if let Some(action) = &handler.http_get {
            let user_agent = format!("kube-lifecycle/{}", self.release);
            let request = Box::pin(web::hook(self.dialer(target), &user_agent, action, target));
            self.sockets.run(target.pod.as_str(), request).await.map_err(|failure| {
                let (path, name) = (action.path.as_deref().unwrap_or_default(), &target.container.name);
                failure.context(format_args!("HTTP lifecycle hook ({path}) for Container {name:?} failed - error"))
            })
        } else if let Some(action) = &handler.sleep {
            tokio::time::sleep(Duration::from_secs(action.seconds.max(0).unsigned_abs())).await;
            Ok(())
        } else {
            Err(Failure::failed("Cannot run handler: invalid handler: a hook takes exec, httpGet or sleep"))
        }
    }

    fn dialer<'a>(&'a self, target: ProbeTarget<'a>) -> Dialer<'a> {
        Dialer { resolver: &self.resolver, owner: target.pod.as_str() }
    }
}

/// Passes on an error that the application is to blame for. The agent's own lack of descriptors, ports or memory is a
/// failure to run the probe or hook at all.
fn unless_exhausted(error: DialError) -> Result<DialError, Failure> {
    if error.is_exhaustion() { Err(Failure::away(Peer::Agent, error)) } else { Ok(error) }
}

impl ProbeTarget<'_> {
    fn address(&self, host: Option<&str>, port: &IntOrString) -> Result<Address, Failure> {
        let host = match (host.filter(|host| !host.is_empty()), self.pod_ip) {
            (Some(host), _) => host.to_owned(),
            (None, Some(ip)) => ip.to_string(),
            (None, None) => return Err(Failure::failed("the pod has no IP address")),
        };
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => items(&self.container.ports)
                .iter()
                .find(|port| port.name.as_ref() == Some(name))
                .map(|port| port.container_port)
                .or_else(|| name.parse().ok())
                .ok_or_else(|| Failure::failed(format_args!("the container has no port named {name:?}")))?,
        };
        match u16::try_from(number) {
            Ok(port @ 1..) => Ok(Address { host, port }),
            _ => Err(Failure::failed(format_args!("invalid port number: {number}"))),
        }
    }
}

/// The part of an application's answer that is kept, as text.
fn excerpt(output: &[u8]) -> String {
    String::from_utf8_lossy(output.get(..OUTPUT_LIMIT).unwrap_or(output)).into_owned()
}

#[cfg(test)]
mod tests;
