//! The releases of the kubelet, of keelet in its place, and of the API server.

use std::{env, path::Path, process::Stdio};

use keelet_api_client::ApiClient;
use keelet_config::{RELEASE_VARIABLE, chosen_version};
use keelet_model::{
    Failure,
    release::{KubeletVersion, Release, Skew},
};
use tokio::process::Command;

use super::{Check, Report, read, with_timeout};

/// The version that keelet would report. `running` is the program of the agent that runs now.
pub(super) async fn choose(running: Option<&Path>, report: &mut Report) -> Option<KubeletVersion> {
    let chosen = read("the recorded release", || chosen_version().map_err(Failure::failed)).await;
    let chosen = report.require(Check::Releases, chosen)?;
    let kubelet = match running {
        Some(program) => with_timeout(kubelet_version(program)).await.unwrap_or_else(|failure| {
            report.warn(Check::Releases, failure.context("the running kubelet's release is unknown"));
            None
        }),
        None => None,
    };
    Some(stand_in(kubelet, chosen, env::var_os(RELEASE_VARIABLE).is_some(), report))
}

/// `keelet-switch on` records the kubelet's version, and only the variable wins over that.
pub(super) fn stand_in(
    kubelet: Option<KubeletVersion>,
    chosen: KubeletVersion,
    is_forced: bool,
    report: &mut Report,
) -> KubeletVersion {
    let Some(kubelet) = kubelet else {
        report.pass(Check::Releases, format_args!("keelet stands in for kubelet {}", short(chosen)));
        return chosen;
    };
    let subject = format!("the kubelet is {}", short(kubelet));
    if !kubelet.release.is_supported() {
        let (oldest, newest) = (Release::OLDEST, Release::NEWEST);
        report.block(Check::Releases, format_args!("{subject}, and keelet stands in for {oldest} to {newest} only"));
        return chosen;
    }
    let version = if is_forced { chosen } else { kubelet };
    report.pass(Check::Releases, format_args!("{subject}, and keelet would report {}", short(version)));
    version
}

/// `None` if the program is keelet.
async fn kubelet_version(program: &Path) -> Result<Option<KubeletVersion>, Failure> {
    let mut command = Command::new(program);
    command.arg0("kubelet").arg("--version").stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(Failure::failed)?;
    let text = String::from_utf8_lossy(&output.stdout);
    if text.contains("+keelet") {
        return Ok(None);
    }
    text.trim().trim_start_matches("Kubernetes ").parse().map(Some).map_err(Failure::failed)
}

pub(super) async fn api_server(api_client: &ApiClient, own: Release, report: &mut Report) {
    match with_timeout(server_version(api_client)).await {
        Ok(version) => skew(own, version, report),
        Err(failure) => report.warn(Check::Releases, failure.context("the API server's release is unknown")),
    }
}

pub(super) async fn server_version(api_client: &ApiClient) -> Result<KubeletVersion, Failure> {
    let info = api_client.get::<serde_json::Value>("/version").await?.unwrap_or_default();
    info["gitVersion"].as_str().unwrap_or_default().parse().map_err(Failure::failed)
}

pub(super) fn skew(own: Release, api_server: KubeletVersion, report: &mut Report) {
    let subject = format!("the API server is {}", short(api_server));
    match own.skew(api_server.release) {
        Skew::Supported => report.pass(Check::Releases, subject),
        Skew::TooNew => report.block(Check::Releases, format_args!("{subject}, and a node of {own} may not be newer")),
        Skew::TooOld => {
            let rule = "may be at most three releases older";
            report.block(Check::Releases, format_args!("{subject}, and a node of {own} {rule}"));
        }
    }
}

pub(super) fn short(version: KubeletVersion) -> String {
    format!("{}.{}", version.release, version.patch)
}
