//! Gives each pod with `hostUsers: false` its own range of the node's user and group ids.
//!
//! The only record is the kubelet's: a `userns` file in each such pod's directory. Everything here blocks.

use std::{fs, io::ErrorKind, ops::Range, path::Path};

use keelet_model::{Failure, PodUid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{RuntimeSettings, cri, files};

const RECORD: &str = "userns";
/// The ids below this are the node's own.
const HOST_IDS: u64 = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct IdRange {
    pub(crate) host_id: u32,
    pub(crate) container_id: u32,
    pub(crate) length: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdMappingsFile {
    uid_mappings: [IdRange; 1],
    gid_mappings: [IdRange; 1],
}

/// Held from reading the records to writing a new one.
#[derive(Default)]
pub(crate) struct Ranges(Mutex<()>);

impl Ranges {
    /// The pod's range: the one that it has, or else the first that is free.
    pub(crate) fn claim(&self, settings: &RuntimeSettings, uid: &PodUid) -> Result<IdRange, Failure> {
        let _claiming = self.0.lock();
        let directory = settings.pod_dir(uid);
        if let Some(range) = recorded(&directory)? {
            return Ok(range);
        }
        let pods = files::entries(&settings.pods_dir())?;
        let taken: Vec<_> = pods.iter().filter_map(|pod| recorded(pod).transpose()).collect::<Result<_, _>>()?;
        let [users, groups] = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
        let range = first_free(pool(settings, &users, &groups)?, settings.ids_per_pod, &taken)
            .ok_or_else(|| Failure::failed("could not find an empty slot to allocate a user namespace"))?;
        let record = IdMappingsFile { uid_mappings: [range], gid_mappings: [range] };
        let json = serde_json::to_vec(&record).map_err(Failure::failed)?;
        files::make_dir(&directory, 0o750)?;
        keelet_host::fs::write_atomic(&directory.join(RECORD), &json, 0o600).map_err(Failure::failed)?;
        Ok(range)
    }
}

impl IdRange {
    pub(crate) fn mappings(self) -> Vec<cri::IdMapping> {
        vec![cri::IdMapping { host_id: self.host_id, container_id: self.container_id, length: self.length }]
    }
}

pub(crate) fn release(settings: &RuntimeSettings, uid: &PodUid) -> Result<(), Failure> {
    files::remove(&settings.pod_dir(uid).join(RECORD))
}

fn recorded(pod_dir: &Path) -> Result<Option<IdRange>, Failure> {
    let path = pod_dir.join(RECORD);
    let record = match fs::read(&path) {
        Ok(json) => serde_json::from_slice(&json).map_err(Failure::failed),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        Err(error) => Err(Failure::failed(error)),
    };
    let IdMappingsFile { uid_mappings: [range], .. } = record.map_err(|failure| failure.context(path.display()))?;
    Ok(Some(range))
}

/// The subordinate ids of the user `kubelet`, or else enough for `maxPods` just above the node's own.
fn pool(settings: &RuntimeSettings, subuid: &str, subgid: &str) -> Result<Range<u64>, Failure> {
    let own = |file| -> Vec<_> { str::lines(file).filter_map(|line| line.trim().strip_prefix("kubelet:")).collect() };
    let (users, per_pod) = (own(subuid), u64::from(settings.ids_per_pod));
    let parse = |entry: &str| {
        let (first, count) = entry.split_once(':')?;
        let (first, count): (u64, u64) = (first.parse().ok()?, count.parse().ok()?);
        (first >= HOST_IDS).then_some(first..first.checked_add(count)?)
    };
    let pool = match users.as_slice() {
        _ if users != own(subgid) => None,
        [] => Some(per_pod..per_pod.saturating_mul(u64::from(settings.max_pods) + 1)),
        [entry] => parse(entry),
        _ => None,
    };
    pool.ok_or_else(|| {
        Failure::failed("/etc/subuid and /etc/subgid must give the user kubelet one and the same range, from 65536 up")
    })
}

fn first_free(pool: Range<u64>, length: u32, taken: &[IdRange]) -> Option<IdRange> {
    let size = u64::from(length);
    let overlaps = |first: u64, other: &IdRange| {
        first < u64::from(other.host_id) + u64::from(other.length) && u64::from(other.host_id) < first + size
    };
    let end = pool.end.min(u32::MAX.into());
    let slots = (0..end.checked_sub(pool.start)?.checked_div(size)?).map(|slot| pool.start + slot * size);
    let mut free = slots.filter(|first| *first >= HOST_IDS && !taken.iter().any(|other| overlaps(*first, other)));
    Some(IdRange { host_id: free.next()?.try_into().ok()?, container_id: 0, length })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_distinct_lasting_and_reused_after_release() {
        let root = tempfile::tempdir().unwrap();
        let settings = RuntimeSettings { root_dir: root.path().into(), ..RuntimeSettings::default() };
        let uid = |name| PodUid::new(name).unwrap();
        let claim = |name| Ranges::default().claim(&settings, &uid(name)).unwrap().host_id;
        let (a, b) = (claim("a"), claim("b"));
        assert_eq!((b - a, claim("a")), (65_536, a));
        let mapping = format!(r#"[{{"hostId":{a},"containerId":0,"length":65536}}]"#);
        let record = fs::read_to_string(root.path().join("pods/a/userns")).unwrap();
        assert_eq!(record, format!(r#"{{"uidMappings":{mapping},"gidMappings":{mapping}}}"#));
        release(&settings, &uid("a")).unwrap();
        assert_eq!(claim("c"), a);
    }

    #[test]
    fn the_pool_is_the_kubelet_users_and_can_run_out() {
        let (settings, own) = (RuntimeSettings::default(), "me:100000:65536\nkubelet:131072:65536\n");
        assert_eq!(pool(&settings, "", ""), Ok(65_536..111 * 65_536));
        assert!(pool(&settings, own, "").is_err() && pool(&settings, "kubelet:0:65536", "kubelet:0:65536").is_err());
        let pool = pool(&settings, own, own).unwrap();
        let only = first_free(pool.clone(), 65_536, &[]).unwrap();
        assert_eq!((only.host_id, first_free(pool, 65_536, &[only])), (131_072, None));
    }
}
