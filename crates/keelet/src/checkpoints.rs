//! The files under the root directory that let one agent take over from another: the kubelet's
//! checkpoints, and keelet's own for each pod.
//!
//! A file that cannot be read is set aside with a warning. None of them is needed to start.

use std::{collections::BTreeMap, fs, io, path::Path, time::Duration};

use keelet_core::{PodCheckpoint, PodSize, Recovery, ResourcesByPod};
use keelet_host::{
    Bulkhead,
    fs::{set_aside, write_atomic, write_atomic_unsynced},
    layout::RootDir,
};
use keelet_model::{Failure, PodUid, api, device::DeviceLedger, hash::fnv1a};
use keelet_placement::{CPU_STATE_FILE, MEMORY_STATE_FILE, Placer};
use serde::{Deserialize, Serialize};

const POD_CHECKPOINT_VERSION: u32 = 1;
const PRIVATE: u32 = 0o600;
const DISK_TIMEOUT: Duration = Duration::from_secs(120);

/// Reads and writes the checkpoints on threads of its own. Writes to one file take turns, even after a timeout, so an
/// old one never lands on a newer.
pub(crate) struct CheckpointStore {
    files: Files,
    threads: Bulkhead,
}

/// Every method blocks.
#[derive(Clone)]
struct Files {
    root: RootDir,
}

#[derive(Serialize, Deserialize)]
struct PodCheckpointFile {
    version: u32,
    #[serde(rename = "memo")]
    checkpoint: PodCheckpoint,
}

/// The kubelet's envelope: JSON inside a string, and that string's checksum.
#[derive(Serialize, Deserialize)]
struct Envelope {
    data: String,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
struct Entries {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: BTreeMap<PodUid, Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(rename = "ContainerResources")]
    containers: Option<BTreeMap<String, api::ResourceRequirements>>,
    #[serde(rename = "PodLevelResources", default, skip_serializing_if = "Option::is_none")]
    pod_level: Option<api::ResourceRequirements>,
}

impl CheckpointStore {
    pub(crate) fn new(root: &Path) -> Self {
        Self { files: Files { root: RootDir::new(root) }, threads: Bulkhead::new(1, DISK_TIMEOUT) }
    }

    pub(crate) async fn recover(
        &self,
        pods: Vec<PodUid>,
        placer: Placer,
        devices: DeviceLedger,
    ) -> Result<Recovery, Failure> {
        self.run("the checkpoints", move |files| Ok(files.recover(&pods, placer, devices))).await
    }

    pub(crate) async fn write_checkpoint(&self, uid: PodUid, checkpoint: PodCheckpoint) -> Result<(), Failure> {
        self.run(&format!("the checkpoint of pod {uid}"), move |files| files.write_checkpoint(&uid, checkpoint)).await
    }

    pub(crate) async fn checkpoint_resources(
        &self,
        allocated: ResourcesByPod,
        actuated: ResourcesByPod,
    ) -> Result<(), Failure> {
        self.run("the checkpoints of resources", move |files| files.checkpoint_resources(allocated, actuated)).await
    }

    pub(crate) async fn checkpoint_placement(&self, cpus: String, memory: String) -> Result<(), Failure> {
        self.run("the checkpoints of CPUs and memory", move |files| files.checkpoint_placement(&cpus, &memory)).await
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
    fn recover(&self, pods: &[PodUid], mut placer: Placer, devices: DeviceLedger) -> Recovery {
        let text = |name| read(&self.root.path().join(name), |bytes| Ok(String::from_utf8_lossy(bytes).into_owned()));
        for warning in placer.restore(text(CPU_STATE_FILE).as_deref(), text(MEMORY_STATE_FILE).as_deref(), devices) {
            set_aside(&self.root.path().join(warning.file), &warning.cause);
        }
        let resources = |path: &Path| read(path, decode_resources).unwrap_or_default();
        let pod_checkpoints = pods
            .iter()
            .filter_map(|uid| Some((uid.clone(), read(&self.root.pod_checkpoint(uid), decode_pod_checkpoint)?)));
        Recovery {
            pod_checkpoints: pod_checkpoints.collect(),
            allocated: resources(&self.root.allocated_resources()),
            actuated: resources(&self.root.actuated_resources()),
            placer,
        }
    }

    /// An old checkpoint could claim that a container was never started, so one that cannot be replaced is removed.
    fn write_checkpoint(&self, uid: &PodUid, checkpoint: PodCheckpoint) -> io::Result<()> {
        let directory = self.root.pod(uid);
        let path = self.root.pod_checkpoint(uid);
        let write = if checkpoint.must_outlast_reboot() { write_atomic } else { write_atomic_unsynced };
        let bytes = serde_json::to_vec(&PodCheckpointFile { version: POD_CHECKPOINT_VERSION, checkpoint })?;
        let made =
            std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o750).create(&directory);
        let Err(error) = made.and_then(|()| write(&path, &bytes, PRIVATE)) else { return Ok(()) };
        tracing::warn!(%error, "cannot write a pod's checkpoint, and carrying on without");
        fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
    }

    fn checkpoint_resources(&self, allocated: ResourcesByPod, actuated: ResourcesByPod) -> io::Result<()> {
        save(&self.root.allocated_resources(), &encode_resources(allocated)?)?;
        save(&self.root.actuated_resources(), &encode_resources(actuated)?)
    }

    fn checkpoint_placement(&self, cpus: &str, memory: &str) -> io::Result<()> {
        save(&self.root.path().join(CPU_STATE_FILE), cpus.as_bytes())?;
        save(&self.root.path().join(MEMORY_STATE_FILE), memory.as_bytes())
    }
}

/// The kubelet refuses to start on a torn checkpoint, so these are synced.
fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) { Ok(()) } else { write_atomic(path, bytes, PRIVATE) }
}

fn read<T>(path: &Path, decode: impl FnOnce(&[u8]) -> io::Result<T>) -> Option<T> {
    match fs::read(path).and_then(|bytes| decode(&bytes)) {
        Ok(value) => return Some(value),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => set_aside(path, &error),
    }
    None
}

fn decode_pod_checkpoint(bytes: &[u8]) -> io::Result<PodCheckpoint> {
    match serde_json::from_slice(bytes)? {
        PodCheckpointFile { version: POD_CHECKPOINT_VERSION, checkpoint } => Ok(checkpoint),
        PodCheckpointFile { version, .. } => Err(io::Error::other(format!("version {version} is from a later keelet"))),
    }
}

/// The kubelet hashes Go's dump of the string, which begins with its type.
fn checksum(data: &str) -> u32 {
    fnv1a(format!("(string){data}").as_bytes())
}

fn encode_resources(sizes: ResourcesByPod) -> io::Result<Vec<u8>> {
    let entry = |PodSize { containers, pod_level }| Entry { containers: Some(containers), pod_level };
    let entries = sizes.into_iter().map(|(uid, size)| (uid, entry(size))).collect();
    let data = String::from_utf8(serde_json::to_vec(&Entries { entries })?).map_err(io::Error::other)?;
    Ok(serde_json::to_vec(&Envelope { checksum: checksum(&data), data })?)
}

fn decode_resources(bytes: &[u8]) -> io::Result<ResourcesByPod> {
    let envelope: Envelope = serde_json::from_slice(bytes)?;
    if envelope.checksum != checksum(&envelope.data) {
        return Err(io::Error::other("its checksum is wrong"));
    }
    let Entries { entries } = serde_json::from_slice(envelope.data.as_bytes())?;
    let size = |Entry { containers, pod_level }| PodSize { containers: containers.unwrap_or_default(), pod_level };
    Ok(entries.into_iter().map(|(uid, entry)| (uid, size(entry))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recover(store: &Files, uid: &PodUid) -> Recovery {
        store.recover(std::slice::from_ref(uid), Placer::default(), DeviceLedger::default())
    }

    #[test]
    fn a_checkpoint_from_before_pod_level_resizes_is_read() {
        let data = r#"{"entries":{"u1":{"ContainerResources":{"main":{"limits":{"cpu":"250m"}}}}}}"#.to_owned();
        let file = serde_json::to_vec(&Envelope { checksum: checksum(&data), data }).unwrap();
        let sizes = decode_resources(&file).unwrap();
        assert!(sizes.values().all(|size| size.containers.contains_key("main") && size.pod_level.is_none()));
        assert_eq!(encode_resources(sizes).unwrap(), file);
    }

    #[test]
    fn what_is_saved_is_recovered_and_what_is_damaged_is_set_aside() {
        let (directory, uid) = (tempfile::tempdir().unwrap(), PodUid::new("u1").unwrap());
        let store = CheckpointStore::new(directory.path()).files;
        let size = PodSize {
            containers: serde_json::from_slice(br#"{"main":{"limits":{"cpu":"250m"}}}"#).unwrap(),
            pod_level: serde_json::from_slice(br#"{"limits":{"memory":"1Gi"}}"#).unwrap(),
        };
        let sizes = ResourcesByPod::from([(uid.clone(), size)]);
        store.checkpoint_resources(sizes.clone(), sizes.clone()).unwrap();
        store.write_checkpoint(&uid, PodCheckpoint::default()).unwrap();
        let recovered = recover(&store, &uid);
        assert_eq!((&recovered.allocated, &recovered.actuated, recovered.pod_checkpoints.len()), (&sizes, &sizes, 1));

        let path = directory.path().join("allocated_pods_state");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("250m", "999m")).unwrap();
        fs::write(directory.path().join("pods/u1/keelet.json"), r#"{"version":2,"memo":{}}"#).unwrap();
        let recovered = recover(&store, &uid);
        assert_eq!((recovered.allocated.len(), &recovered.actuated, recovered.pod_checkpoints.len()), (0, &sizes, 0));
        assert!(!path.exists() && path.with_extension("damaged").exists());
    }
}
