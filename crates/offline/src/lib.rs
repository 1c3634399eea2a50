//! The offline store: all that each pod needs to start after a reboot with no API server.
//!
//! It owns one sealed file in each pod's directory, and the time of the last contact with the API server. While it is
//! open, it answers for the objects of the pods in it. It may not decide which pods are stored, or which may start.

#![forbid(unsafe_code)]

mod gather;
mod objects;
mod seal;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fs::File, io, sync::Arc, time::Duration};

use keelet_host::{
    Bulkhead,
    fs::{self, cannot, if_present},
    layout::RootDir,
};
use keelet_model::{
    Failure, Pod, PodUid, Timestamp, api,
    node::{NodeObject, StoredPod},
    objects::Objects,
};
use parking_lot::Mutex;

pub use self::seal::Key;
use self::snapshot::{Needs, Snapshot};

const PRIVATE: u32 = 0o600;
const DISK_TIMEOUT: Duration = Duration::from_secs(100);

/// As [`Objects`], it passes on to the API server whatever it does not answer.
pub struct OfflineStore {
    live: Arc<dyn Objects>,
    node_name: String,
    files: Arc<Files>,
    /// Writes and removals of one pod's file take turns, so a write that was given up never lands after a removal.
    threads: Bulkhead,
    /// Empty unless the store is open.
    open: Mutex<BTreeMap<PodUid, Arc<Needs>>>,
}

/// What the store holds.
pub struct Opened {
    /// In order of creation.
    pub pods: Vec<StoredPod>,
    /// `None` if there are no pods.
    pub node: Option<NodeObject>,
}

/// Every method blocks.
struct Files {
    root: RootDir,
    key: Key,
}

impl OfflineStore {
    /// Touches nothing.
    pub fn new(root: RootDir, key: Key, node_name: &str, live: Arc<dyn Objects>) -> Self {
        let (files, threads) = (Arc::new(Files { root, key }), Bulkhead::new(1, DISK_TIMEOUT));
        Self { live, node_name: node_name.into(), files, threads, open: Mutex::default() }
    }

    /// Reads the pod's objects, as a rule from the cache, and replaces its file.
    pub async fn store(
        &self,
        pod: &Pod,
        status: &api::PodStatus,
        node: &NodeObject,
        last_contact: Timestamp,
    ) -> Result<(), Failure> {
        let needs = gather::needs(&*self.live, &self.node_name, pod, status).await?;
        let snapshot = Snapshot { pod: pod.to_object(Some(status.clone())), last_contact, node: node.into(), needs };
        let (uid, content) = (pod.uid().clone(), serde_json::to_vec(&snapshot).map_err(Failure::failed)?);
        self.run(pod.uid().as_str(), move |files| files.write(&uid, content)).await
    }

    /// The pod is gone from the disk when this returns.
    pub async fn remove(&self, pod: &PodUid) -> Result<(), Failure> {
        let uid = pod.clone();
        self.run(pod.as_str(), move |files| files.remove(&uid)).await
    }

    /// Notes that every stored pod was still wanted at this time.
    pub async fn note_contact(&self, at: Timestamp) -> Result<(), Failure> {
        self.run("the time of the last contact", move |files| files.write_contact(at)).await
    }

    /// From now on the pods that it holds get their objects from it. A file that cannot be used costs its pod alone.
    pub async fn open(&self) -> Result<Opened, Failure> {
        let (mut snapshots, noted_contact) =
            self.run("the store", |files| Ok((files.read_all()?, files.contact()))).await?;
        snapshots.sort_by_key(|(_, snapshot)| snapshot.last_contact);
        let node = snapshot::merged_node(snapshots.iter().map(|(_, snapshot)| &snapshot.node));
        let (mut pods, mut open) = (Vec::new(), BTreeMap::new());
        for (object, Snapshot { last_contact, needs, .. }) in snapshots {
            let last_contact = noted_contact.map_or(last_contact, |noted| noted.max(last_contact));
            let has_attached_disk = needs.has_attached_disk;
            open.insert(object.pod.uid().clone(), Arc::new(needs));
            pods.push(StoredPod { object, last_contact, has_attached_disk });
        }
        pods.sort_by_key(|stored| stored.object.pod.meta().creation_timestamp.as_ref().map(|time| time.0));
        *self.open.lock() = open;
        Ok(Opened { pods, node })
    }

    /// From now on every object comes from the API server.
    pub fn close(&self) {
        self.open.lock().clear();
    }

    async fn run<T: Send + 'static>(
        &self,
        subject: &str,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let files = self.files.clone();
        self.threads.run(subject, subject, move || work(&files)).await?.map_err(Failure::failed)
    }
}

impl Files {
    /// The pod's directory is not made, so that a pod which has gone stays gone.
    fn write(&self, uid: &PodUid, content: Vec<u8>) -> io::Result<()> {
        fs::write_atomic(&self.root.stored_pod(uid), &self.key.seal(uid, content)?, PRIVATE)
    }

    fn remove(&self, uid: &PodUid) -> io::Result<()> {
        let (path, directory) = (self.root.stored_pod(uid), self.root.pod(uid));
        if_present(std::fs::remove_file(&path)).map_err(cannot("remove", &path))?;
        // Even if it was gone already: an earlier try may have failed here.
        if_present(File::open(&directory).and_then(|it| it.sync_all())).map(drop).map_err(cannot("flush", &directory))
    }

    fn write_contact(&self, at: Timestamp) -> io::Result<()> {
        let path = self.root.last_contact();
        fs::make_dirs(path.parent().unwrap_or(self.root.path()), 0o700)?;
        fs::write_atomic(&path, format!("{at:.0}\n").as_bytes(), PRIVATE)
    }

    /// Without it, each pod counts as last seen when it was stored.
    fn contact(&self) -> Option<Timestamp> {
        std::fs::read_to_string(self.root.last_contact()).ok()?.trim().parse().ok()
    }

    fn read_all(&self) -> io::Result<Vec<(keelet_model::node::ApiPod, Snapshot)>> {
        let mut found = Vec::new();
        for entry in fs::entries(&self.root.pods())? {
            let Some(uid) = entry.file_name().to_str().and_then(|name| PodUid::new(name).ok()) else { continue };
            let path = self.root.stored_pod(&uid);
            let read = std::fs::read(&path).and_then(|sealed| Snapshot::decode(&self.key.open(&uid, sealed)?));
            match if_present(read) {
                Ok(snapshot) => found.extend(snapshot),
                Err(cause) => {
                    tracing::warn!(file = %path.display(), %cause, "a pod cannot start from the offline store")
                }
            }
        }
        Ok(found)
    }
}
