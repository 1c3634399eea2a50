//! The core, as the node API, the statistics, the pod-resources API and the Pods API read it.

use std::{collections::BTreeSet, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_api_client::{ApiClient, certificate_expiry};
use keelet_core::{Core, Now};
use keelet_model::{
    Failure, PodName,
    access::Certificate,
    control::Explanation,
    items,
    share::Share,
    view::{PodDirectory, PodView},
};
use keelet_placement::cpu_list;
use keelet_plugins::{AssignedPod, Assignments, LocalPod, LocalPods};
use keelet_server::{Agent, Report};
use keelet_stats::{CoreState, Metrics, Stats};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{control::Control, logging, sync_loop::CoreHandle};

/// After this long the local APIs answer with the pods that there are, since the API server may be away.
const SOURCES_TIMEOUT: Duration = Duration::from_secs(5);
const SOURCES_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Reports {
    pub(crate) control: Control,
    pub(crate) stats: Stats,
    pub(crate) metrics: Metrics,
}

pub(crate) struct WatchedCore {
    pub(crate) core: CoreHandle,
    pub(crate) changed: watch::Sender<()>,
}

impl CoreHandle {
    /// A new agent does not know its pods yet, and an empty answer would say that there are none.
    async fn sources_synced(&self) -> Result<(), Failure> {
        let deadline = Instant::now() + SOURCES_TIMEOUT;
        while Instant::now() < deadline && !self.ask(|core, _| core.unsynced_sources().is_empty()).await? {
            sleep(SOURCES_POLL).await;
        }
        Ok(())
    }
}

#[async_trait]
impl LocalPods for WatchedCore {
    async fn ready(&self) -> Result<(), Failure> {
        self.core.sources_synced().await
    }

    async fn pods(&self) -> Result<Vec<LocalPod>, Failure> {
        self.core.ask(|core, _| core.wanted_pods().map(|(pod, status)| LocalPod { pod, status }).collect()).await
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}

#[async_trait]
impl PodDirectory for CoreHandle {
    async fn pods(&self) -> Vec<PodView> {
        self.ask(|core, _| core.views().collect()).await.unwrap_or_default()
    }

    async fn pod(&self, name: &PodName) -> Option<PodView> {
        let name = name.clone();
        self.ask(move |core, _| core.view_named(&name)).await.ok()?
    }
}

#[async_trait]
impl Assignments for CoreHandle {
    async fn pods(&self) -> Result<Vec<AssignedPod>, Failure> {
        self.sources_synced().await?;
        self.ask(|core, _| {
            let mut shares = core.placer().snapshot().pods;
            let assign = |view: PodView| AssignedPod {
                containers: shares.remove(view.pod.uid()).unwrap_or_default(),
                claim_statuses: items(&view.status.resource_claim_statuses).to_vec(),
                pod: view.pod,
            };
            core.views_under_way().map(assign).collect()
        })
        .await
    }

    async fn allocatable(&self) -> Result<Share, Failure> {
        self.ask(|core, _| core.placer().snapshot().allocatable).await
    }
}

#[async_trait]
impl Agent for Reports {
    async fn report(&self, report: Report) -> Result<Bytes, Failure> {
        let stats = &self.stats;
        Ok(match report {
            Report::Config => self.control.settings.config.configz.clone().into(),
            Report::Summary { only_cpu_and_memory } => stats.summary(only_cpu_and_memory).await?.into(),
            Report::Node => serde_json::to_vec(&self.control.node().await?).map_err(Failure::failed)?.into(),
            Report::AgentMetrics => {
                self.note_expiries();
                stats.agent_metrics(self.control.core.ask(|core, now| core_state(core, now)).await?).await?.into()
            }
            Report::ResourceMetrics => stats.resource_metrics().await?.into(),
            Report::CadvisorMetrics => stats.cadvisor_metrics().await?.into(),
            Report::ProbeMetrics => stats.probe_metrics().await?.into(),
        })
    }

    async fn explain(&self, pod: PodName) -> Result<Option<Bytes>, Failure> {
        let Some(known) = self.control.core.ask(move |core, now| core.explain_to_owner(&pod, now)).await? else {
            return Ok(None);
        };
        // The recorded verdict is the operator's, which can name other pods.
        let explanation = Explanation { verdict: known.verdict.clone(), ..self.control.recorder.complete(known).await };
        Ok(Some(serde_json::to_vec(&explanation).map_err(Failure::failed)?.into()))
    }

    async fn sync_loop_health(&self) -> Result<(), Failure> {
        self.control.core.ask(|_, _| ()).await
    }

    fn set_verbosity(&self, level: u8) {
        logging::set_verbosity(level.into());
    }
}

impl Reports {
    /// Only certificates that keelet renews have these series.
    fn note_expiries(&self) {
        let config = &self.control.settings.config;
        if config.cluster.as_ref().is_some_and(|cluster| cluster.rotate_certificates)
            && let Some(expiry) = self.control.api_client.as_ref().and_then(ApiClient::client_certificate_expiry)
        {
            self.metrics.certificate_expires(Certificate::Client, expiry);
        }
        if config.server.tls.bootstrap
            && let Some(expiry) = self.control.certificate.borrow().as_deref().and_then(certificate_expiry)
        {
            self.metrics.certificate_expires(Certificate::Server, expiry);
        }
    }
}

fn core_state(core: &Core, now: Now) -> CoreState {
    let shares = core.placer().snapshot().pods;
    // A container can take over the CPUs of an init container, so some are listed twice.
    let exclusive: BTreeSet<_> = shares.values().flat_map(|pod| pod.values()).flat_map(|share| &share.cpus).collect();
    let shared = cpu_list::parse(&core.placer().shared_cpus()).unwrap_or_default();
    CoreState { pods: core.summaries(now), shared_cpus: shared.len(), exclusive_cpus: exclusive.len() }
}
