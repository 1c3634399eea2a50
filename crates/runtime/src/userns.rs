//! Gives each pod with `hostUsers: false` its own range of the node's user and group ids.
//!
//! The only record is the kubelet's: a `userns` file in each such pod's directory.

use std::{
    fs,
    io::{self, ErrorKind},
    ops::Range,
    path::Path,
    process::{Output, Stdio},
    time::Duration,
};

use keelet_model::{Failure, PodUid, launch::IdRange};
use serde::{Deserialize, Serialize};
use tokio::{process::Command, time::timeout};

use crate::{Runtime, RuntimeSettings, cri, files};

/// The ids below this are the node's own.
const HOST_IDS: u64 = 65_536;
/// The user whose subordinate ids are for pods, if it exists.
const USER: &str = "kubelet";
/// Users and their subordinate ids can come from a directory service.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mapping {
    host_id: u32,
    container_id: u32,
    length: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdMappingsFile {
    uid_mappings: [Mapping; 1],
    gid_mappings: [Mapping; 1],
}

/// The entries of [`USER`], each as its first id and its count in text.
#[derive(Default)]
struct SubordinateIds {
    users: Vec<(String, String)>,
    groups: Vec<(String, String)>,
}

impl Runtime {
    /// The pod's range: the one that it has, or else the first that is free.
    pub async fn allocate_user_ids(&self, uid: &PodUid) -> Result<IdRange, Failure> {
        let record = self.0.settings.root_dir.pod_id_mappings(uid);
        if let Some(range) = self.on_disk(uid, move |_| recorded(&record)).await? {
            return Ok(range);
        }
        let listed = timeout(LOOKUP_TIMEOUT, ask_getsubids("getsubids", USER)).await;
        let listed = listed.map_err(|_| Failure::failed("getsubids did not answer"))??;
        let uid = uid.clone();
        // Calls with one subject take turns, so no two pods find the same range free.
        self.on_disk_for_node("the ranges of user ids", move |settings| {
            allocate(settings, &uid, pool(settings, &listed.unwrap_or_else(read_subid_files))?)
        })
        .await
    }

    /// Frees the pod's range, if it has one. No process of the pod may be left.
    pub async fn release_user_ids(&self, uid: &PodUid) -> Result<(), Failure> {
        let record = self.0.settings.root_dir.pod_id_mappings(uid);
        self.on_disk_for_node("the ranges of user ids", move |_| files::remove(&record)).await
    }
}

/// The range as the runtime takes it.
pub(crate) fn mappings(range: IdRange) -> Vec<cri::IdMapping> {
    vec![cri::IdMapping { host_id: range.host_id, container_id: 0, length: range.length }]
}

/// Blocks.
fn allocate(settings: &RuntimeSettings, uid: &PodUid, pool: Range<u64>) -> Result<IdRange, Failure> {
    let root = &settings.root_dir;
    if let Some(range) = recorded(&root.pod_id_mappings(uid))? {
        return Ok(range);
    }
    let mut taken = Vec::new();
    for directory in files::entries(&root.pods())? {
        if let Ok(other) = PodUid::new(files::file_name(&directory)) {
            taken.extend(recorded(&root.pod_id_mappings(&other))?);
        }
    }
    let range = first_free(pool, settings.ids_per_pod, &taken)
        .ok_or_else(|| Failure::failed("could not find an empty slot to allocate a user namespace"))?;
    let mapping = [Mapping { host_id: range.host_id, container_id: 0, length: range.length }];
    let json = serde_json::to_vec(&IdMappingsFile { uid_mappings: mapping, gid_mappings: mapping });
    files::make_dir(&root.pod(uid), 0o750)?;
    keelet_host::fs::write_atomic(&root.pod_id_mappings(uid), &json.map_err(Failure::failed)?, 0o600)
        .map_err(Failure::failed)?;
    Ok(range)
}

/// Blocks.
fn recorded(path: &Path) -> Result<Option<IdRange>, Failure> {
    let record = match fs::read(path) {
        Ok(json) => serde_json::from_slice(&json).map_err(Failure::failed),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        Err(error) => Err(Failure::failed(error)),
    };
    let IdMappingsFile { uid_mappings: [mapping], .. } = record.map_err(|failure| failure.context(path.display()))?;
    Ok(Some(IdRange { host_id: mapping.host_id, length: mapping.length }))
}

/// `None` if the program is not installed. It also knows the ids that are not in `/etc/subuid`, as with SSSD.
async fn ask_getsubids(program: &str, user: &str) -> Result<Option<SubordinateIds>, Failure> {
    let cannot_run = |error| Failure::failed(error).context("cannot look up subordinate ids");
    let users = match run(program, &[user]).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        output => output.map_err(cannot_run)?,
    };
    let groups = run(program, &["-g", user]).await.map_err(cannot_run)?;
    if users.status.success() && groups.status.success() {
        return Ok(Some(SubordinateIds { users: getsubids_entries(&users), groups: getsubids_entries(&groups) }));
    }
    // It fails alike for a user who has no ids and for a directory service that is away. To fall back on the default
    // range in the second case could hand out another user's ids.
    if run("id", &[user]).await.map_err(cannot_run)?.status.success() {
        return Err(Failure::failed(format_args!(
            "getsubids finds no subordinate user and group ids of the user {user}"
        )));
    }
    Ok(Some(SubordinateIds::default()))
}

async fn run(program: &str, arguments: &[&str]) -> io::Result<Output> {
    Command::new(program).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await
}

/// From lines such as `0: kubelet 65536 7208960`.
fn getsubids_entries(output: &Output) -> Vec<(String, String)> {
    let entry = |line: &str| {
        let mut words = line.split_whitespace().skip(2).map(str::to_owned);
        (words.next().unwrap_or_default(), words.next().unwrap_or_default())
    };
    String::from_utf8_lossy(&output.stdout).trim().lines().map(entry).collect()
}

/// Blocks.
fn read_subid_files() -> SubordinateIds {
    let read = |path| subid_file_entries(&fs::read_to_string(path).unwrap_or_default());
    SubordinateIds { users: read("/etc/subuid"), groups: read("/etc/subgid") }
}

/// From lines such as `kubelet:65536:7208960`.
fn subid_file_entries(file: &str) -> Vec<(String, String)> {
    let own = file.lines().filter_map(|line| line.trim().strip_prefix(USER)?.strip_prefix(':'));
    let fields = own.map(|rest| rest.split_once(':').unwrap_or((rest, "")));
    fields.map(|(first, count)| (first.to_owned(), count.to_owned())).collect()
}

/// The subordinate ids of [`USER`], or else enough for `maxPods` just above the node's own.
fn pool(settings: &RuntimeSettings, ids: &SubordinateIds) -> Result<Range<u64>, Failure> {
    let per_pod = u64::from(settings.ids_per_pod);
    let parse = |(first, count): &(String, String)| {
        let (first, count): (u64, u64) = (first.parse().ok()?, count.parse().ok()?);
        (first >= HOST_IDS).then_some(first..first.checked_add(count)?)
    };
    let pool = match ids.users.as_slice() {
        _ if ids.users != ids.groups => None,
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
    Some(IdRange { host_id: free.next()?.try_into().ok()?, length })
}

#[cfg(test)]
mod tests {
    use keelet_host::layout::RootDir;

    use super::*;

    #[test]
    fn ranges_are_distinct_lasting_and_reused_after_release() {
        let root = tempfile::tempdir().unwrap();
        let settings = RuntimeSettings { root_dir: RootDir::new(root.path()), ..RuntimeSettings::default() };
        let claim = |name| allocate(&settings, &PodUid::new(name).unwrap(), 65_536..1 << 20).unwrap().host_id;
        let (a, b) = (claim("a"), claim("b"));
        assert_eq!((b - a, claim("a")), (65_536, a));
        let mapping = format!(r#"[{{"hostId":{a},"containerId":0,"length":65536}}]"#);
        let record = root.path().join("pods/a/userns");
        let expected = format!(r#"{{"uidMappings":{mapping},"gidMappings":{mapping}}}"#);
        assert_eq!(fs::read_to_string(&record).unwrap(), expected);
        fs::remove_file(record).unwrap();
        assert_eq!(claim("c"), a);
    }

    #[test]
    fn the_pool_is_the_kubelet_users_and_can_run_out() {
        let (settings, own) = (RuntimeSettings::default(), "kubelet2:100000:65536\nkubelet:131072:65536\n");
        let pool = |users, groups| {
            pool(&settings, &SubordinateIds { users: subid_file_entries(users), groups: subid_file_entries(groups) })
        };
        assert_eq!(pool("", ""), Ok(65_536..111 * 65_536));
        assert!(pool(own, "").is_err() && pool("kubelet:0:65536", "kubelet:0:65536").is_err());
        let pool = pool(own, own).unwrap();
        let only = first_free(pool.clone(), 65_536, &[]).unwrap();
        assert_eq!((only.host_id, first_free(pool, 65_536, &[only])), (131_072, None));
    }

    #[tokio::test]
    async fn getsubids_is_believed_and_its_failure_matters_only_if_the_user_exists() {
        // `echo` stands in for it, and prints the line that is given as the user's name.
        let ids = ask_getsubids("echo", "0: kubelet 131072 65536").await.unwrap().unwrap();
        assert_eq!(ids.users, [("131072".to_owned(), "65536".to_owned())]);
        assert!(ask_getsubids("/absent/getsubids", USER).await.unwrap().is_none());
        assert!(ask_getsubids("false", "no-such-user").await.unwrap().unwrap().users.is_empty());
        assert!(ask_getsubids("false", "root").await.is_err());
    }
}
