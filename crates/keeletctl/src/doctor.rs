//! Whether keelet can take this node over. It asks the agent's own crates, and only through calls that change nothing.
//!
//! The node's traces are read first, then the runtime, then the pods' sources. So a pod that arrives meanwhile is never
//! taken for a leak.

mod cluster;
mod kubelet;
mod leaks;
mod node;
mod pods;
mod sources;
#[cfg(test)]
mod tests;

use std::{ffi::OsString, fmt::Display, path::Path, sync::Arc, time::Duration};

use keelet_api_client::Offline;
use keelet_config::{Config, Invocation};
use keelet_host::machine::Machine;
use keelet_model::{Failure, Timestamp};
use keelet_volumes::Volumes;
use serde::Serialize;

use self::{leaks::Traces, sources::Wanted};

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
    Machine,
    Runtime,
    Cgroups,
    Cni,
    Credentials,
    Api,
    Manifests,
    Features,
    Restarts,
    Leaks,
}

impl Check {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Settings => "settings",
            Self::Machine => "machine",
            Self::Runtime => "runtime",
            Self::Cgroups => "cgroups",
            Self::Cni => "cni",
            Self::Credentials => "credentials",
            Self::Api => "api",
            Self::Manifests => "manifests",
            Self::Features => "features",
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

    fn require<T>(&mut self, check: Check, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|error| self.block(check, error)).ok()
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
    if flags.is_empty() {
        let process = kubelet::find(&root.join("proc"))?;
        std::env::set_current_dir(&process.cwd)
            .map_err(|error| Failure::failed(error).context(format_args!("cannot enter {}", process.cwd.display())))?;
        // The flags themselves are not shown: a header or a URL among them can hold a secret.
        report.pass(Check::Settings, format_args!("using the flags of {} (pid {})", process.name, process.pid));
        flags = process.flags;
    }
    if let Some(config) = settings(flags, &mut report) {
        examine_node(root, &config, run_plugin, &mut report).await;
    }
    Ok(report)
}

fn settings(flags: Vec<OsString>, report: &mut Report) -> Option<Config> {
    let Invocation::Run(loaded) = report.require(Check::Settings, keelet_config::from_args(flags))? else {
        report.block(Check::Settings, "with --help or --version, keelet would print and exit");
        return None;
    };
    loaded.warnings.iter().for_each(|warning| report.warn(Check::Settings, warning));
    if loaded.warnings.is_empty() {
        report.pass(Check::Settings, "keelet honours every setting that is given");
    }
    Some(loaded.config)
}

async fn examine_node(root: &Path, config: &Config, run_plugin: bool, report: &mut Report) {
    let Some(machine) = report.require(Check::Machine, Machine::read(root)) else { return };
    let name = config.node.name_override.as_deref().unwrap_or(&machine.hostname);
    node::machine(root, config, &machine, name, report);

    let settings = keelet_volumes::VolumeSettings { root: config.root_dir.clone(), tools: None };
    let volumes = Volumes::new(settings, Arc::new(Offline), None);
    let runtime = node::runtime(config, &volumes, report).await;
    let cgroups = node::cgroups(root, config, runtime.as_ref().map(|(_, info)| info), report);
    let traces = Traces::read(root, config, &volumes, cgroups.as_ref(), report).await;
    let found = match &runtime {
        Some((runtime, _)) => node::observe(runtime, report).await,
        None => None,
    };

    let mut wanted = Wanted::default();
    let api = cluster::connect(config, name, run_plugin, Timestamp::now(), report);
    cluster::list_pods(api.as_ref(), config.cluster.is_none(), &mut wanted, report).await;
    sources::static_pods(config, name, &mut wanted, report).await;
    pods::features(&wanted, config.features.image_volumes, report);

    let Some(found) = found else {
        report.warn(Check::Restarts, "not checked, without the runtime's pods");
        return report.warn(Check::Leaks, "not checked, without the runtime's pods");
    };
    pods::restarts(&wanted, &found, report);
    leaks::misplaced_cgroups(&traces, &found, report);
    leaks::check(&traces, &wanted, &found, report);
}

async fn patiently<T>(question: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let answer = tokio::time::timeout(CHECK_TIMEOUT, question).await;
    answer.unwrap_or_else(|_| Err(Failure::unknown(format_args!("no answer within {CHECK_TIMEOUT:?}"))))
}
