//! The pods that keelet would be told to run.

use std::collections::{BTreeMap, BTreeSet};

use keelet_config::Config;
use keelet_model::{Failure, Pod, PodUid, Source};
use keelet_static_pods::{StaticPodSettings, load_dir, watch_url};
use tokio::sync::mpsc;

use super::{Check, Report, patiently};
use crate::units::count;

#[derive(Default)]
pub(super) struct Wanted {
    pub(super) pods: Vec<Pod>,
    /// These will not run again, but may keep their traces until they are deleted.
    pub(super) finished: BTreeSet<PodUid>,
    /// The sources of which every pod is known.
    pub(super) heard: BTreeSet<Source>,
}

impl Wanted {
    pub(super) fn has(&self, uid: &PodUid) -> bool {
        self.finished.contains(uid) || self.pods.iter().any(|pod| pod.uid() == uid)
    }

    pub(super) fn is_complete(&self) -> bool {
        [Source::Api, Source::File, Source::Http].iter().all(|source| self.heard.contains(source))
    }

    /// Goes after a finding that there is nothing wrong.
    pub(super) fn caveat(&self) -> &'static str {
        if self.is_complete() { "" } else { ", leaving out the pods whose source was not read" }
    }
}

pub(super) async fn static_pods(config: &Config, node: &str, wanted: &mut Wanted, report: &mut Report) {
    let own = &config.static_pods;
    let mut url_headers = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in &own.url_headers.0 {
        url_headers.entry(name.clone()).or_default().push(value.clone());
    }
    let settings = StaticPodSettings {
        node_name: node.into(),
        path: own.path.clone().unwrap_or_default(),
        // No copy of a manifest lies in a file, so each is judged as it is now.
        state_dir: "/dev/null".into(),
        url: own.url.clone().unwrap_or_default(),
        url_headers,
        http_check_frequency: own.http_check_frequency,
        allow_api_references: config.features.static_pod_api_references,
        ..StaticPodSettings::default()
    };
    wanted.heard.extend([Source::File, Source::Http]);
    if let Some(path) = &own.path {
        let loaded = load_dir(&settings);
        report.pass(Check::Manifests, format_args!("{} in {}", count(loaded.pods.len(), "static pod"), path.display()));
        // The kubelet may reject the same file. If it runs the pod, the check for restarts blocks the swap.
        loaded.problems.iter().for_each(|problem| report.warn(Check::Manifests, problem));
        wanted.pods.extend(loaded.pods.into_iter().map(|(_, pod)| pod));
    }
    if own.url.is_some() {
        match patiently(first_from_url(settings)).await {
            Ok(pods) => {
                report.pass(Check::Manifests, format_args!("{} at staticPodURL", count(pods.len(), "static pod")));
                wanted.pods.extend(pods);
            }
            Err(failure) => {
                report.warn(Check::Manifests, format_args!("staticPodURL gave no usable manifest: {failure}"));
                wanted.heard.remove(&Source::Http);
            }
        }
    }
}

async fn first_from_url(settings: StaticPodSettings) -> Result<Vec<Pod>, Failure> {
    let (sender, mut updates) = mpsc::channel(1);
    let first = tokio::select! {
        update = updates.recv() => update,
        () = watch_url(settings, sender) => None,
    };
    first.map(|(_, pods)| pods).ok_or_else(|| Failure::failed("it cannot be fetched"))
}
