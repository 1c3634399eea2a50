//! The `kubeletVersion` that the Node shows, which is never of a newer release than the API server.

use std::time::Duration;

use keelet_model::{
    Failure, FailureKind,
    node::NodeReport,
    release::{KubeletVersion, Skew},
};
use keelet_retry::{Backoff, LogOnce};
use serde::Deserialize;
use tokio::{sync::watch, time::sleep};

use super::{beat, publish};
use crate::{
    ApiClient,
    answer::Answer,
    client::{Call, decode},
    retry::{Retry, jitter},
};

/// How often the server is asked again, since it may be upgraded under a running node.
const PERIOD: Duration = Duration::from_secs(600);
/// The same, while the node reports an older version than its own.
const PERIOD_WHILE_CAPPED: Duration = Duration::from_secs(60);

/// Passes reports on with the version that the server allows, from when it can be reached until the reports end.
pub(super) async fn cap(
    api_client: &ApiClient,
    mut reports: watch::Receiver<NodeReport>,
    capped: watch::Sender<NodeReport>,
) {
    let (sender, mut allowed) = watch::channel(None::<KubeletVersion>);
    let forward = async {
        loop {
            let mut report = reports.borrow_and_update().clone();
            let version = *allowed.borrow_and_update();
            if let Some(version) = version {
                report.info.kubelet_version = version.to_string();
                publish(&capped, report);
            }
            tokio::select! {
                changed = reports.changed() => if changed.is_err() { return },
                Ok(()) = allowed.changed() => {}
            }
        }
    };
    tokio::select! {
        () = forward => {}
        () = follow_server(api_client, sender) => {}
    }
}

/// Never returns.
async fn follow_server(api_client: &ApiClient, allowed: watch::Sender<Option<KubeletVersion>>) {
    let own = api_client.0.settings.version;
    let mut unreachable = Retry::new("reach the API server");
    let mut unanswered =
        Retry::with_backoff("read the API server's version", Backoff::new(Duration::from_secs(2), PERIOD));
    let mut log = LogOnce::default();
    loop {
        let answer = match api_client.call(&beat(Call::get("/version"))).await {
            // No status could be written now either, so nothing is lost by waiting.
            Err(failure) if failure.kind == FailureKind::Unavailable => {
                unreachable.failed(failure).await;
                continue;
            }
            answer => answer,
        };
        unreachable.succeeded();
        match answer.and_then(server_version) {
            Ok(server) => {
                unanswered.succeeded();
                if let Some(problem) = skew_problem(own, server)
                    && log.failed(&problem)
                {
                    tracing::warn!("{problem}");
                }
                let version = own.at_most(server);
                publish(&allowed, Some(version));
                sleep(jitter(if version == own { PERIOD } else { PERIOD_WHILE_CAPPED }, 0.8, 1.2)).await;
            }
            // A server that keeps its version to itself must not keep the node out.
            Err(failure) => {
                let version = allowed.borrow().unwrap_or(own);
                publish(&allowed, Some(version));
                unanswered.failed(failure).await;
            }
        }
    }
}

fn server_version(answer: Answer) -> Result<KubeletVersion, Failure> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Info {
        git_version: String,
    }
    decode::<Info>(&answer.success()?)?.git_version.parse().map_err(Failure::failed)
}

fn skew_problem(own: KubeletVersion, server: KubeletVersion) -> Option<String> {
    let consequence = match own.release.skew(server.release) {
        Skew::Supported => return None,
        Skew::TooNew => "A kubelet may not be newer, so the Node shows the server's version",
        Skew::TooOld => "A kubelet may be at most three releases older: move keelet to a later release",
    };
    Some(format!("keelet is set to {} and the API server is {}. {consequence}", own.release, server.release))
}
