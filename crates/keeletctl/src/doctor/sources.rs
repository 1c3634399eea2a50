//! The pods that keelet would be told to run.

use std::collections::BTreeSet;

use keelet_model::{Pod, PodUid, Source};
use keelet_settings::AgentSettings;
use keelet_static_pods::{Loaded, load_dir, load_url};

use super::{Check, Report};
use crate::units::count;

#[derive(Default)]
pub(super) struct Wanted {
    pub(super) pods: Vec<Pod>,
    /// These will not run again, but may keep their traces until they are deleted.
    pub(super) finished: BTreeSet<PodUid>,
    /// The sources of which every pod is known.
    pub(super) synced: BTreeSet<Source>,
}

impl Wanted {
    pub(super) fn has(&self, uid: &PodUid) -> bool {
        self.finished.contains(uid) || self.pods.iter().any(|pod| pod.uid() == uid)
    }

    pub(super) fn is_complete(&self) -> bool {
        [Source::Api, Source::File, Source::Http].iter().all(|source| self.synced.contains(source))
    }

    /// Goes after a finding that there is nothing wrong.
    pub(super) fn caveat(&self) -> &'static str {
        if self.is_complete() { "" } else { ", leaving out the pods whose source was not read" }
    }
}

pub(super) async fn static_pods(settings: &AgentSettings, wanted: &mut Wanted, report: &mut Report) {
    wanted.synced.extend([Source::File, Source::Http]);
    if let Some(source) = settings.static_pod_directory() {
        let loaded = load_dir(settings.static_pods(), &source).await;
        note(loaded, Source::File, &format!("in {}", source.path.display()), wanted, report);
    }
    if let Some(source) = settings.static_pod_url() {
        note(load_url(settings.static_pods(), source).await, Source::Http, "at staticPodURL", wanted, report);
    }
}

fn note(loaded: Loaded, source: Source, place: &str, wanted: &mut Wanted, report: &mut Report) {
    match loaded.pods {
        Some(pods) => {
            report.pass(Check::Manifests, format_args!("{} {place}", count(pods.len(), "static pod")));
            wanted.pods.extend(pods);
        }
        None => {
            wanted.synced.remove(&source);
        }
    }
    // The kubelet may reject the same file. If it runs the pod, the check for restarts blocks the swap.
    for problem in loaded.problems {
        report.warn(Check::Manifests, problem);
    }
}
