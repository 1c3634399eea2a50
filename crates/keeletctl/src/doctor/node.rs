//! The machine, its runtime and its cgroups.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use keelet_api_client::Offline;
use keelet_config::Config;
use keelet_host::{
    cgroup::{self, CgroupDriver, Cgroups},
    machine::{self, Machine},
    process,
};
use keelet_model::{
    PodUid,
    observation::{Observation, RuntimeHealth, RuntimeInfo},
};
use keelet_runtime::{CredentialProviderPaths, Runtime};
use keelet_volumes::Volumes;

use super::{CHECK_TIMEOUT, Check, Report, patiently};

/// All that the runtime holds, by pod.
pub(super) type Found = BTreeMap<PodUid, Observation>;

pub(super) fn machine(root: &Path, config: &Config, machine: &Machine, name: &str, report: &mut Report) {
    let swap = machine::swap_areas(root);
    if config.process.fail_swap_on && !swap.is_empty() {
        report.block(Check::Machine, format_args!("failSwapOn is set, and swap is on: {}", swap.join(", ")));
    }
    if config.process.protect_kernel_defaults {
        // Told to protect the defaults, it only compares.
        report.require(Check::Machine, process::apply_kernel_tunables(root, true));
    }
    let Machine { os_image, kernel_version, architecture, .. } = machine;
    report.pass_if_silent(
        Check::Machine,
        format_args!("node {name}: {os_image}, Linux {kernel_version}, {architecture}"),
    );
}

/// `None` if it does not serve.
pub(super) async fn runtime(config: &Config, volumes: &Volumes, report: &mut Report) -> Option<(Runtime, RuntimeInfo)> {
    let own = &config.runtime;
    let [endpoint, images] = [&own.socket, &own.image_socket].map(|socket| format!("unix://{}", socket.display()));
    let providers = own.credential_providers.clone();
    let settings = keelet_runtime::RuntimeSettings {
        endpoint: endpoint.clone(),
        image_endpoint: Some(images.clone()),
        request_timeout: CHECK_TIMEOUT,
        root_dir: config.root_dir.clone(),
        pod_logs_dir: config.pod_logs_dir.clone(),
        credential_providers: providers.map(|it| CredentialProviderPaths { config: it.config, bin_dir: it.bin_dir }),
        ..keelet_runtime::RuntimeSettings::default()
    };
    let runtime = Runtime::new(settings, Arc::new(Offline), Arc::new(volumes.clone()), Arc::new(drop));
    let runtime = report.require(Check::Runtime, runtime)?;
    let info = match runtime.health().await {
        RuntimeHealth::Up(info) => info,
        RuntimeHealth::Down(why) => {
            report.block(Check::Runtime, why);
            return None;
        }
    };
    report.pass(Check::Runtime, format_args!("{} {} at {endpoint}", info.name, info.version));
    let stores = patiently(runtime.image_filesystems()).await;
    report
        .require(Check::Runtime, stores.map_err(|failure| failure.context(format_args!("image service at {images}"))));
    match &info.network_problem {
        Some(problem) => report.warn(Check::Cni, format_args!("{problem}. Only pods on the host's network can start")),
        None => report.pass(Check::Cni, "the runtime reports the pod network ready"),
    }
    Some((runtime, info))
}

pub(super) fn cgroups(
    root: &Path,
    config: &Config,
    info: Option<&RuntimeInfo>,
    report: &mut Report,
) -> Option<Cgroups> {
    let name = |systemd| if systemd { "systemd" } else { "cgroupfs" };
    let (own, of_runtime) = (&config.cgroups, info.and_then(|info| info.systemd_cgroups));
    let systemd = of_runtime.unwrap_or(own.systemd);
    let settings =
        cgroup::CgroupSettings { host_root: root.into(), cgroup_root: own.root.clone(), per_qos: own.per_qos };
    let driver = if systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs };
    let cgroups = report.require(Check::Cgroups, Cgroups::new(&settings, driver))?;
    if config.process.fail_cgroup_v1 && !cgroups.is_v2() {
        report.block(Check::Cgroups, "failCgroupV1 is set, and the machine has cgroup v1");
    }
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
        let seen = runtime.inspect(&uid, &Observation::default()).await;
        let seen = seen.map_err(|failure| failure.context(format_args!("cannot inspect pod {uid}")));
        found.insert(uid, report.require(Check::Runtime, seen)?);
    }
    found.retain(|_, seen| !seen.is_empty());
    Some(found)
}
