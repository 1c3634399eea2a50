//! Whether keelet can take this node over. It asks the agent's own crates, and only through calls that change nothing.
//!
//! The node's traces are read first, then the runtime, then the pods' sources. So a pod that arrives meanwhile is never
//! taken for a leak. Every question has a deadline, so a dead mount or a silent server costs one check and not the report.

mod cluster;
mod kubelet;
mod leaks;
mod node;
mod pods;
mod releases;
mod running;
mod sources;
mod survey;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsString,
    fmt::Display,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use keelet_api_client::ObjectManager;
use keelet_config::{Config, Invocation};
use keelet_host::Bulkhead;
use keelet_model::meter::Meter;
use keelet_model::{Failure, Timestamp, release::KubeletVersion};
use keelet_settings::AgentSettings;
use keelet_volumes::Volumes;
use serde::Serialize;

use self::{leaks::Traces, sources::Wanted};
pub(crate) use self::{
    node::Found,
    running::{RunningAgent, observe, running_flags},
    survey::survey,
};

/// How long the runtime, systemd or a server may take over one question.
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    pub(crate) blocked: bool,
    pub(crate) findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) check: Check,
    pub(crate) level: Level,
    pub(crate) message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Ok,
    Warning,
    /// keelet would not start, would not join the cluster, or could not go on running a pod.
    Blocker,
}

/// In the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Check {
    Settings,
    Releases,
    Machine,
    Runtime,
    Cgroups,
    Cni,
    Credentials,
    Api,
    Manifests,
    Features,
    Volumes,
    Classes,
    Restarts,
    Leaks,
}

impl Check {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Settings => "settings",
            Self::Releases => "releases",
            Self::Machine => "machine",
            Self::Runtime => "runtime",
            Self::Cgroups => "cgroups",
            Self::Cni => "cni",
            Self::Credentials => "credentials",
            Self::Api => "api",
            Self::Manifests => "manifests",
            Self::Features => "features",
            Self::Volumes => "volumes",
            Self::Classes => "classes",
            Self::Restarts => "restarts",
            Self::Leaks => "leaks",
        }
    }
}

impl From<Check> for &str {
    fn from(check: Check) -> Self {
        check.name()
    }
}

impl Report {
    fn note(&mut self, check: Check, level: Level, message: impl Display) {
        self.blocked |= level == Level::Blocker;
        let place = self.findings.partition_point(|finding| finding.check <= check);
        self.findings.insert(place, Finding { check, level, message: message.to_string() });
    }

    fn pass(&mut self, check: Check, message: impl Display) {
        self.note(check, Level::Ok, message);
    }

    fn warn(&mut self, check: Check, message: impl Display) {
        self.note(check, Level::Warning, message);
    }

    fn block(&mut self, check: Check, message: impl Display) {
        self.note(check, Level::Blocker, message);
    }

    /// An error is a blocker.
    fn require<T>(&mut self, check: Check, outcome: Result<T, impl Display>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(error) => {
                self.block(check, error);
                None
            }
        }
    }

    fn pass_if_silent(&mut self, check: Check, message: impl Display) {
        if !self.findings.iter().any(|finding| finding.check == check) {
            self.pass(check, message);
        }
    }
}

pub(crate) async fn examine(mut flags: Vec<OsString>, run_plugin: bool) -> Result<Report, Failure> {
    if !rustix::process::geteuid().is_root() {
        return Err(Failure::failed("only root can read the node's credentials and ask its runtime: try sudo"));
    }
    let (root, mut report) = (Path::new("/"), Report::default());
    let mut program = None;
    if flags.is_empty() {
        let process = read("the running kubelet", || kubelet::enter(Path::new("/proc"))).await?;
        // The flags themselves are not shown: a header or a URL among them can hold a secret.
        report.pass(Check::Settings, format_args!("using the flags of {} (pid {})", process.name, process.pid));
        flags = process.flags;
        program = Some(process.program);
    } else if let Ok(process) = read("the running kubelet", || kubelet::find(Path::new("/proc"))).await {
        program = Some(process.program);
    }
    if let Some(version) = releases::choose(program.as_deref(), &mut report).await
        && let Some(config) = settings(version, flags, &mut report).await
    {
        examine_node(root, config, run_plugin, &mut report).await;
    }
    Ok(report)
}

async fn settings(version: KubeletVersion, flags: Vec<OsString>, report: &mut Report) -> Option<Config> {
    let invocation =
        read("the configuration files", move || keelet_config::from_args_as(version, flags).map_err(Failure::failed))
            .await;
    let Invocation::Run(loaded) = report.require(Check::Settings, invocation)? else {
        report.block(Check::Settings, "with --help or --version, keelet would print and exit");
        return None;
    };
    for warning in &loaded.warnings {
        report.warn(Check::Settings, warning);
    }
    if loaded.warnings.is_empty() {
        report.pass(Check::Settings, "keelet honours every setting that is given");
    }
    Some(loaded.config)
}

async fn examine_node(root: &Path, config: Config, run_plugin: bool, report: &mut Report) {
    let host_root = root.to_owned();
    let settings = read("the machine", move || AgentSettings::read(config, &host_root)).await;
    let Some(settings) = report.require(Check::Machine, settings).map(Arc::new) else { return };
    node::machine(&settings, report).await;

    let volumes = Volumes::new(settings.volumes(), Arc::new(None::<ObjectManager>), None, None, Meter::default());
    let runtime = node::runtime(&settings, &volumes, report).await;
    let cgroups = node::cgroups(&settings, runtime.as_ref().map(|(_, info)| info), report);
    let traces = Traces::read(root, &settings.config, &volumes, cgroups.as_ref(), report).await;
    let found = match &runtime {
        Some((runtime, _)) => node::observe(runtime, report).await,
        None => None,
    };

    let mut wanted = Wanted::default();
    let api = cluster::connect(&settings, run_plugin, Timestamp::now(), report).await;
    if let Some(api) = &api {
        releases::api_server(&api.client, settings.config.version.release, report).await;
    }
    cluster::list_pods(api.as_ref(), settings.config.cluster.is_none(), &mut wanted, report).await;
    sources::static_pods(&settings, &mut wanted, report).await;
    pods::features(&wanted, report);

    let Some(found) = found else {
        report.warn(Check::Restarts, "not checked, without the runtime's pods");
        return report.warn(Check::Leaks, "not checked, without the runtime's pods");
    };
    pods::restarts(&wanted, &found, report);
    leaks::misplaced_cgroups(&traces, &found, report);
    leaks::check(&traces, &wanted, &found, report);
}

pub(crate) async fn with_timeout<T>(question: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let answer = tokio::time::timeout(CHECK_TIMEOUT, question).await;
    answer.unwrap_or_else(|_| Err(Failure::unknown(format_args!("no answer within {CHECK_TIMEOUT:?}"))))
}

/// Reads files on a thread of its own, which is left behind if they are on a mount that hangs.
async fn read<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    static BULKHEAD: LazyLock<Bulkhead> = LazyLock::new(|| Bulkhead::new(1, CHECK_TIMEOUT));
    BULKHEAD.run(what, what, work).await?
}
