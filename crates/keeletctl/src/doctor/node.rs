//! The machine, its runtime and its cgroups.

use std::{collections::BTreeMap, sync::Arc};

use keelet_host::{
    cgroup::{CgroupDriver, Cgroups},
    machine::Machine,
};
use keelet_model::{
    PodUid,
    observation::{Observation, RuntimeHealth, RuntimeInfo},
};
use keelet_runtime::{Runtime, RuntimeSettings};
use keelet_settings::AgentSettings;
use keelet_volumes::Volumes;

use super::{CHECK_TIMEOUT, Check, Report, read, with_timeout};

/// All that the runtime holds, by pod.
pub(crate) type Found = BTreeMap<PodUid, Observation>;

pub(super) async fn machine(settings: &Arc<AgentSettings>, report: &mut Report) {
    report.require(Check::Machine, settings.check_swap());
    report.require(Check::Machine, settings.check_kernel_defaults());
    report.require(Check::Machine, settings.placer());
    let shared = settings.clone();
    report.require(Check::Machine, read("the root directory's filesystem", move || shared.capacity()).await);
    let (name, Machine { os_image, kernel_version, architecture, .. }) = (&settings.node_name, &settings.machine);
    report.pass_if_silent(
        Check::Machine,
        format_args!("node {name}: {os_image}, Linux {kernel_version}, {architecture}"),
    );
}

/// `None` if it does not serve.
pub(super) async fn runtime(
    settings: &AgentSettings,
    volumes: &Volumes,
    report: &mut Report,
) -> Option<(Runtime, RuntimeInfo)> {
    let own = &settings.config.runtime;
    let [endpoint, images] = [&own.socket, &own.image_socket].map(|socket| format!("unix://{}", socket.display()));
    let settings = RuntimeSettings { request_timeout: CHECK_TIMEOUT, ..settings.runtime_connection() };
    let sub_paths = Arc::new(volumes.clone());
    let new = move || Runtime::new(settings, sub_paths, Arc::new(drop));
    let runtime = report.require(Check::Runtime, read("the credential providers' configuration", new).await)?;
    let info = match runtime.health().await {
        RuntimeHealth::Up(info) => info,
        RuntimeHealth::Down(why) | RuntimeHealth::Frozen(why) => {
            report.block(Check::Runtime, why);
            return None;
        }
    };
    report.pass(Check::Runtime, format_args!("{} {} at {endpoint}", info.name, info.version));
    let stores = with_timeout(runtime.image_filesystems()).await;
    report
        .require(Check::Runtime, stores.map_err(|failure| failure.context(format_args!("image service at {images}"))));
    match &info.network_problem {
        Some(problem) => report.warn(Check::Cni, format_args!("{problem}. Only pods on the host's network can start")),
        None => report.pass(Check::Cni, "the runtime reports the pod network ready"),
    }
    Some((runtime, info))
}

pub(super) fn cgroups(settings: &AgentSettings, info: Option<&RuntimeInfo>, report: &mut Report) -> Option<Cgroups> {
    let name = |systemd| if systemd { "systemd" } else { "cgroupfs" };
    let (own, of_runtime) = (&settings.config.cgroups, info.and_then(|info| info.systemd_cgroups));
    let systemd = of_runtime.unwrap_or(own.systemd);
    let cgroups = Cgroups::new(&settings.cgroups(), CgroupDriver::from_systemd(systemd));
    let cgroups = report.require(Check::Cgroups, cgroups)?;
    report.require(Check::Cgroups, settings.check_cgroup_version(&cgroups));
    report.require(Check::Machine, settings.check_extensions(&cgroups));
    let version = if cgroups.is_v2() { 2 } else { 1 };
    let chooser = if of_runtime.is_some() { "the runtime" } else { "cgroupDriver" };
    report.pass_if_silent(
        Check::Cgroups,
        format_args!("cgroup v{version} with the {} driver, as {chooser} says", name(systemd)),
    );
    if systemd != own.systemd {
        report.warn(
            Check::Cgroups,
            format_args!("cgroupDriver is {}, but the runtime's choice counts", name(own.systemd)),
        );
    }
    Some(cgroups)
}

pub(super) async fn observe(runtime: &Runtime, report: &mut Report) -> Option<Found> {
    let listed = runtime.list().await.map_err(|failure| failure.context("cannot list the pods"));
    let mut found = Found::new();
    for uid in report.require(Check::Runtime, listed)?.into_keys() {
        let seen = with_timeout(runtime.inspect(&uid, &Observation::default())).await;
        let seen = seen.map_err(|failure| failure.context(format_args!("cannot inspect pod {uid}")));
        found.insert(uid, report.require(Check::Runtime, seen)?);
    }
    found.retain(|_, seen| !seen.is_empty());
    Some(found)
}
