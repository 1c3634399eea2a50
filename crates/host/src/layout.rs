//! Where things lie under the root directory and the log directory. Nothing here touches the disk.
//!
//! The names are the kubelet's, unless they have `keelet` in them, which lets either agent take over from the other.
//! What lies inside a volume plugin's own directories is that plugin's business.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use keelet_model::{Pod, PodUid, text::truncate};

/// The longest name of a file or directory, in bytes, on the filesystems that nodes use.
pub const NAME_MAX: usize = 255;

/// `--root-dir`. It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootDir(Arc<Path>);

impl RootDir {
    /// `path` is absolute.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }

    /// The root directory itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Holds a directory for each pod.
    pub fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    /// Holds the pod's volumes and the files below.
    pub fn pod(&self, uid: &PodUid) -> PathBuf {
        self.pods().join(uid.as_str())
    }

    /// What the pod's next agent cannot learn from the runtime or the API server.
    pub fn pod_checkpoint(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("keelet.json")
    }

    /// The pod's copy in the offline store.
    pub fn stored_pod(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("keelet.store")
    }

    /// When the pods in the offline store were last known to be wanted.
    pub fn last_contact(&self) -> PathBuf {
        self.0.join("keelet/last_contact")
    }

    /// The pod's `/etc/hosts`.
    pub fn pod_hosts_file(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("etc-hosts")
    }

    /// Holds the termination messages, in a directory for each container.
    pub fn pod_containers(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("containers")
    }

    /// The id mappings of a pod that has a user namespace.
    pub fn pod_id_mappings(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("userns")
    }

    /// Holds what volume plugins and drivers keep for the whole node.
    pub fn plugins(&self) -> PathBuf {
        self.0.join("plugins")
    }

    /// Where plugins put the sockets by which they register.
    pub fn plugins_registry(&self) -> PathBuf {
        self.0.join("plugins_registry")
    }

    /// Holds the socket of the pod-resources API.
    pub fn pod_resources(&self) -> PathBuf {
        self.0.join("pod-resources")
    }

    /// Where the pod-resources API is served.
    pub fn pod_resources_socket(&self) -> PathBuf {
        self.pod_resources().join("kubelet.sock")
    }

    /// Where the Pods API is served.
    pub fn pods_api_socket(&self) -> PathBuf {
        self.0.join("pods-api/pods-api.sock")
    }

    /// The resources that each pod was admitted with.
    pub fn allocated_resources(&self) -> PathBuf {
        self.0.join("allocated_pods_state")
    }

    /// The resources that each container was last given.
    pub fn actuated_resources(&self) -> PathBuf {
        self.0.join("actuated_pods_state")
    }

    /// The resource claims that have been prepared.
    pub fn dra_state(&self) -> PathBuf {
        self.0.join("dra_manager_state")
    }

    /// Holds the records of who has pulled each image.
    pub fn image_manager(&self) -> PathBuf {
        self.0.join("image_manager")
    }

    /// When the last graceful shutdown began and ended.
    pub fn shutdown_times(&self) -> PathBuf {
        self.0.join("graceful_node_shutdown_state")
    }

    /// Holds the flight recorder's files.
    pub fn history(&self) -> PathBuf {
        self.0.join("keelet/history")
    }

    /// Holds the last good copy of each static pod's manifest.
    pub fn manifest_copies(&self) -> PathBuf {
        self.0.join("keelet/manifests")
    }

    /// Holds the archives that the node API's `/checkpoint` makes.
    pub fn container_checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    /// Holds the seccomp profiles of the type `Localhost`.
    pub fn seccomp_profiles(&self) -> PathBuf {
        self.0.join("seccomp")
    }
}

/// A volume's name as one element of a path. That of a migrated volume can hold slashes.
pub fn escape_name(name: &str) -> String {
    name.replace('/', "~")
}

/// The directory of the pod's logs, `<namespace>_<name>_<uid>` in `podLogsDir`. The name is cut if the whole is too long.
pub fn pod_log_dir(pod_logs_dir: &Path, pod: &Pod) -> PathBuf {
    let (namespace, uid) = (pod.namespace(), pod.uid().as_str());
    let room = NAME_MAX.saturating_sub(namespace.len() + uid.len() + "__".len());
    pod_logs_dir.join(format!("{namespace}_{}_{uid}", truncate(pod.name(), room)))
}

/// The pod that a directory in `podLogsDir` belongs to. Only the UID can have underscores of its own.
pub fn pod_of_log_dir(directory: &Path) -> Option<PodUid> {
    PodUid::new(directory.file_name()?.to_str()?.splitn(3, '_').nth(2)?).ok()
}

#[cfg(test)]
mod tests {
    use keelet_model::{api, meta::ObjectMeta};

    use super::*;

    fn log_dir(name: &str) -> PathBuf {
        let metadata = ObjectMeta {
            name: Some(name.into()),
            namespace: Some("ns".into()),
            uid: Some("u_1".into()),
            ..ObjectMeta::default()
        };
        let pod = Pod::new(api::Pod { metadata, spec: Some(api::PodSpec::default()), status: None }).unwrap();
        pod_log_dir("/logs".as_ref(), &pod)
    }

    #[test]
    fn a_log_directory_fits_the_filesystem_and_still_names_its_pod() {
        assert_eq!(log_dir("web"), Path::new("/logs/ns_web_u_1"));
        let longest = log_dir(&"x".repeat(253));
        assert_eq!(longest.file_name().unwrap().len(), NAME_MAX);
        assert_eq!(pod_of_log_dir(&longest).unwrap().as_str(), "u_1");
    }
}
