//! Chooses the UID of a static pod that does not set one.
//!
//! Each release computes another UID for the same manifest, and a new UID restarts the pod. So a pod that is on the
//! node keeps its UID until its manifest changes. Whether it is on the node is read from its directory, which does not
//! wait for the runtime and outlasts a reboot.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use keelet_host::layout::pod_of_log_dir;
use keelet_model::{PodName, PodUid, release::Release};

use crate::{
    StaticPodSettings,
    store::{Store, UidRecord},
};

/// A computed UID is this many hex digits. The API server's UIDs have hyphens.
const HASH_DIGITS: usize = 32;

pub(crate) struct Adoption<'a> {
    pub settings: &'a StaticPodSettings,
    /// As the pod is called on the node.
    pub name: PodName,
    /// A hash of the manifest's meaning and origin that does not depend on the release.
    pub meaning: &'a str,
    /// The manifest's file, if it was there when the agent started. Only then can another agent have started its pod.
    pub inherited_file: Option<&'a Path>,
}

impl Adoption<'_> {
    /// `computed` gives the UID that a release's kubelet computes for the manifest. This blocks.
    pub(crate) fn choose(&self, computed: impl Fn(Release) -> String) -> String {
        let own = computed(self.settings.release);
        let records = Store::new(self.settings).uid_records();
        let (ours, others): (Vec<&UidRecord>, Vec<_>) =
            records.iter().partition(|record| record.meaning == self.meaning);
        let is_adoptable = |uid: &String| others.iter().all(|record| record.uid != *uid) && self.is_on_node(uid);

        let recorded = ours.iter().map(|record| record.uid.clone());
        let of_any_release = Release::supported().rev().map(computed);
        let mut certain = recorded.chain([own.clone()]).chain(of_any_release);
        certain.find(is_adoptable).or_else(|| self.started_from_file().into_iter().find(is_adoptable)).unwrap_or(own)
    }

    fn is_on_node(&self, uid: &str) -> bool {
        PodUid::new(uid).is_ok_and(|uid| self.settings.root_dir.pod(&uid).is_dir())
    }

    /// The UIDs of the pods of this name that were started after the file last changed, newest first. This finds a pod
    /// whose UID cannot be computed here.
    fn started_from_file(&self) -> Vec<String> {
        let Some(changed) = self.inherited_file.and_then(last_change) else { return Vec::new() };
        let prefix = format!("{}_{}_", self.name.namespace, self.name.name);
        let mut found = Vec::new();
        for log_dir in fs::read_dir(&self.settings.pod_logs_dir).into_iter().flatten().flatten() {
            if log_dir.file_name().to_string_lossy().starts_with(&prefix)
                && let Some(uid) = pod_of_log_dir(&log_dir.path())
                && uid.as_str().len() == HASH_DIGITS
                && let Ok(created) = fs::metadata(self.settings.root_dir.pod(&uid)).and_then(|it| it.created())
                && created > changed
            {
                found.push((created, uid.to_string()));
            }
        }
        found.sort();
        found.into_iter().rev().map(|(_, uid)| uid).collect()
    }
}

/// The later change time of the file and of a link to it. Unlike the modification time, `cp -p` and `mv` cannot keep it.
pub(crate) fn last_change(file: &Path) -> Option<SystemTime> {
    let change_time = |metadata: fs::Metadata| {
        let since_epoch = Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec().try_into().ok()?);
        SystemTime::UNIX_EPOCH.checked_add(since_epoch)
    };
    Some(change_time(fs::metadata(file).ok()?)?.max(change_time(fs::symlink_metadata(file).ok()?)?))
}
