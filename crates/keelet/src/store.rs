//! The files under the root folder that let one agent take over from another: the kubelet's checkpoints, and memos.
//!
//! A file that cannot be read is set aside with a warning. None of them is needed to start.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use keelet_core::{Memo, Recovery, Sizes};
use keelet_host::fs::{set_aside, write_atomic, write_atomic_unsynced};
use keelet_model::{PodUid, api, device::DeviceLedger, hash::fnv1a};
use keelet_placement::{CPU_STATE_FILE, MEMORY_STATE_FILE, Placer};
use serde::{Deserialize, Serialize};

const ALLOCATED: &str = "allocated_pods_state";
const ACTUATED: &str = "actuated_pods_state";
const MEMO: &str = "keelet.json";
const MEMO_VERSION: u32 = 1;
const PRIVATE: u32 = 0o600;

/// Every method blocks.
#[derive(Clone)]
pub(crate) struct Store {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct MemoFile {
    version: u32,
    memo: Memo,
}

/// The kubelet's envelope: JSON inside a string, and that string's checksum.
#[derive(Serialize, Deserialize)]
struct Checkpoint {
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
}

impl Store {
    pub(crate) fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub(crate) fn recover(&self, pods: &[PodUid], mut placer: Placer, devices: DeviceLedger) -> Recovery {
        let text = |name| read(&self.root.join(name), |bytes| Ok(String::from_utf8_lossy(bytes).into_owned()));
        for warning in placer.restore(text(CPU_STATE_FILE).as_deref(), text(MEMORY_STATE_FILE).as_deref(), devices) {
            set_aside(&self.root.join(warning.file), &warning.cause);
        }
        let sizes = |name| read(&self.root.join(name), decode_sizes).unwrap_or_default();
        let memos =
            pods.iter().filter_map(|uid| Some((uid.clone(), read(&self.pod_folder(uid).join(MEMO), decode_memo)?)));
        Recovery { memos: memos.collect(), allocated: sizes(ALLOCATED), actuated: sizes(ACTUATED), placer }
    }

    /// An old memo could claim that a container was never started, so one that cannot be replaced is removed.
    pub(crate) fn remember(&self, uid: &PodUid, memo: Memo) -> io::Result<()> {
        let folder = self.pod_folder(uid);
        let path = folder.join(MEMO);
        let write = if memo.must_outlast_reboot() { write_atomic } else { write_atomic_unsynced };
        let bytes = serde_json::to_vec(&MemoFile { version: MEMO_VERSION, memo })?;
        let made = std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o750).create(&folder);
        let Err(error) = made.and_then(|()| write(&path, &bytes, PRIVATE)) else { return Ok(()) };
        tracing::warn!(%error, "cannot write a pod's memo, and carrying on without");
        fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
    }

    pub(crate) fn save_sizes(&self, allocated: Sizes, actuated: Sizes) -> io::Result<()> {
        self.save(ALLOCATED, &encode_sizes(allocated)?)?;
        self.save(ACTUATED, &encode_sizes(actuated)?)
    }

    pub(crate) fn save_placement(&self, cpus: &str, memory: &str) -> io::Result<()> {
        self.save(CPU_STATE_FILE, cpus.as_bytes())?;
        self.save(MEMORY_STATE_FILE, memory.as_bytes())
    }

    /// The kubelet refuses to start on a torn checkpoint, so these are synced.
    fn save(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let path = self.root.join(name);
        if fs::read(&path).is_ok_and(|old| old == bytes) { Ok(()) } else { write_atomic(&path, bytes, PRIVATE) }
    }

    fn pod_folder(&self, uid: &PodUid) -> PathBuf {
        self.root.join("pods").join(uid.as_str())
    }
}

fn read<T>(path: &Path, decode: impl FnOnce(&[u8]) -> io::Result<T>) -> Option<T> {
    match fs::read(path).and_then(|bytes| decode(&bytes)) {
        Ok(value) => return Some(value),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => set_aside(path, &error),
    }
    None
}

fn decode_memo(bytes: &[u8]) -> io::Result<Memo> {
    match serde_json::from_slice(bytes)? {
        MemoFile { version: MEMO_VERSION, memo } => Ok(memo),
        MemoFile { version, .. } => Err(io::Error::other(format!("version {version} is from a later keelet"))),
    }
}

/// The kubelet hashes Go's dump of the string, which begins with its type.
fn checksum(data: &str) -> u32 {
    fnv1a(format!("(string){data}").as_bytes())
}

fn encode_sizes(sizes: Sizes) -> io::Result<Vec<u8>> {
    let entries = sizes.into_iter().map(|(uid, size)| (uid, Entry { containers: Some(size) })).collect();
    let data = String::from_utf8(serde_json::to_vec(&Entries { entries })?).map_err(io::Error::other)?;
    Ok(serde_json::to_vec(&Checkpoint { checksum: checksum(&data), data })?)
}

fn decode_sizes(bytes: &[u8]) -> io::Result<Sizes> {
    let checkpoint: Checkpoint = serde_json::from_slice(bytes)?;
    if checkpoint.checksum != checksum(&checkpoint.data) {
        return Err(io::Error::other("its checksum is wrong"));
    }
    let Entries { entries } = serde_json::from_slice(checkpoint.data.as_bytes())?;
    Ok(entries.into_iter().filter_map(|(uid, entry)| Some((uid, entry.containers?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recover(store: &Store, uid: &PodUid) -> Recovery {
        store.recover(std::slice::from_ref(uid), Placer::default(), DeviceLedger::default())
    }

    #[test]
    fn what_is_saved_is_recovered_and_what_is_damaged_is_set_aside() {
        let (folder, uid) = (tempfile::tempdir().unwrap(), PodUid::new("u1").unwrap());
        let store = Store::new(folder.path());
        let size = serde_json::from_slice(br#"{"main":{"limits":{"cpu":"250m"}}}"#).unwrap();
        let sizes = Sizes::from([(uid.clone(), size)]);
        store.save_sizes(sizes.clone(), sizes.clone()).unwrap();
        store.remember(&uid, Memo::default()).unwrap();
        let recovered = recover(&store, &uid);
        assert_eq!((&recovered.allocated, &recovered.actuated, recovered.memos.len()), (&sizes, &sizes, 1));

        let path = folder.path().join(ALLOCATED);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("250m", "999m")).unwrap();
        fs::write(store.pod_folder(&uid).join(MEMO), r#"{"version":2,"memo":{}}"#).unwrap();
        let recovered = recover(&store, &uid);
        assert_eq!((recovered.allocated.len(), &recovered.actuated, recovered.memos.len()), (0, &sizes, 0));
        assert!(!path.exists() && path.with_extension("damaged").exists());
    }
}
