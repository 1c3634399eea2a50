//! The doctor's ways into a node, for the commands that need one thing of it and no report.

use std::{ffi::OsString, path::Path, sync::Arc};

use keelet_api_client::{ApiClient, ObjectManager};
use keelet_config::{Invocation, from_args};
use keelet_model::meter::Meter;
use keelet_model::{Failure, Timestamp};
use keelet_runtime::Runtime;
use keelet_settings::AgentSettings;
use keelet_volumes::Volumes;

use super::{Found, Level, Report, cluster, kubelet, node, read};

/// The kubelet or keelet that runs on this node, as its flags describe it.
pub(crate) struct RunningAgent(AgentSettings);

/// The command line of the kubelet or keelet that runs on this node, without the program.
pub(crate) async fn running_flags() -> Result<Vec<OsString>, Failure> {
    read("the running kubelet", || Ok(kubelet::find(Path::new("/proc"))?.flags)).await
}

impl RunningAgent {
    pub(crate) async fn find() -> Result<Self, Failure> {
        let find = || match from_args(kubelet::enter(Path::new("/proc"))?.flags).map_err(Failure::failed)? {
            Invocation::Run(loaded) => AgentSettings::read(loaded.config, Path::new("/")).map(Self),
            Invocation::Help(_) | Invocation::Version(_) => Err(Failure::failed("no kubelet is running")),
        };
        read("the running kubelet", find).await
    }

    /// Its configuration, as its files give it now.
    pub(crate) fn configz(&self) -> &str {
        &self.0.config.configz
    }

    /// `None` on a standalone node. It runs the kubeconfig's exec plugin if there is one.
    pub(crate) async fn api_client(&self) -> Result<Option<ApiClient>, Failure> {
        if self.0.config.cluster.is_none() {
            return Ok(None);
        }
        let mut report = Report::default();
        let api = cluster::connect(&self.0, true, Timestamp::now(), &mut report).await;
        Ok(Some(api.ok_or_else(|| failure(report))?.client))
    }

    pub(crate) async fn runtime(&self) -> Result<Runtime, Failure> {
        let (volumes, mut report) = (
            Volumes::new(self.0.volumes(), Arc::new(None::<ObjectManager>), None, None, Meter::default()),
            Report::default(),
        );
        let (runtime, _) = node::runtime(&self.0, &volumes, &mut report).await.ok_or_else(|| failure(report))?;
        Ok(runtime)
    }
}

/// All that the runtime holds.
pub(crate) async fn observe(runtime: &Runtime) -> Result<Found, Failure> {
    let mut report = Report::default();
    node::observe(runtime, &mut report).await.ok_or_else(|| failure(report))
}

fn failure(report: Report) -> Failure {
    let troubles = report.findings.into_iter().filter(|finding| finding.level != Level::Ok);
    Failure::failed(Vec::from_iter(troubles.map(|finding| finding.message)).join("; "))
}
