//! The files: `pods/UID.json` for each pod, and `node.json`. One that cannot be read counts as absent. All of it blocks.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use keelet_host::fs::{cannot, entries, make_dirs, write_atomic_unsynced};
use keelet_model::{
    PodUid, Timestamp,
    control::{ConditionChange, Explanation, SpanOutcome},
};
use serde::{Serialize, de::DeserializeOwned};

pub(crate) const MOST_PODS: usize = 2000;
pub(crate) const MOST_CHANGES: usize = 64;
const MOST_SPANS: usize = 64;
const MOST_INCIDENTS: usize = 16;
const LONGEST_KEPT: Duration = Duration::from_secs(7 * 86_400);
const LARGEST_FILE: u64 = 256 << 10;

pub(crate) struct Store {
    directory: PathBuf,
    /// An agent's explanation tells only of what has happened since it started.
    agent_started: Timestamp,
}

impl Store {
    pub(crate) fn new(directory: PathBuf, agent_started: Timestamp) -> Self {
        Self { directory, agent_started }
    }

    pub(crate) fn write_pod(&self, pod: Explanation) -> io::Result<()> {
        let mut pod = self.complete(pod);
        // Errors, and whatever follows an incident's first colon, can quote a container's output.
        pod.pod.waiting_for.clear();
        for incident in &mut pod.incidents {
            incident.what.truncate(incident.what.find(": ").unwrap_or(incident.what.len()));
        }
        pod.timeline.retain(|span| span.outcome != SpanOutcome::Running);
        write(&self.pod_file(&pod.pod.uid), &pod)
    }

    /// Puts what earlier agents stored before what this one knows.
    pub(crate) fn complete(&self, mut pod: Explanation) -> Explanation {
        let Some(mut stored) = read::<Explanation>(&self.pod_file(&pod.pod.uid)) else { return pod };
        stored.timeline.retain(|span| span.started_at < self.agent_started);
        // A new agent learns of each container's last exit again, from the runtime.
        stored.incidents.retain(|old| {
            let is_known = pod.incidents.iter().any(|new| (&new.container, new.at) == (&old.container, old.at));
            old.at < self.agent_started && !is_known
        });
        pod.timeline = latest(stored.timeline, pod.timeline, MOST_SPANS);
        pod.incidents = latest(stored.incidents, pod.incidents, MOST_INCIDENTS);
        pod.incidents.sort_by_key(|incident| incident.at);
        pod.verdict = pod.verdict.or(stored.verdict);
        pod
    }

    pub(crate) fn find(&self, word: &str) -> io::Result<Vec<Explanation>> {
        let pods = self.pod_files()?.into_iter().filter_map(|(_, path)| read::<Explanation>(&path));
        let mut found: Vec<_> = pods.filter(|each| each.pod.name == word || each.pod.uid.as_str() == word).collect();
        // It may have gone while no agent was looking.
        for each in &mut found {
            each.pod.state = "Deleted".into();
            each.pod.ready_containers = 0;
        }
        Ok(found)
    }

    /// A condition that is as it was last recorded, or that begins healthy, is no change.
    pub(crate) fn write_conditions(&self, noted: Vec<ConditionChange>) -> io::Result<()> {
        if noted.is_empty() {
            return Ok(());
        }
        let mut changes = self.condition_changes();
        for change in noted {
            let last = changes.iter().rfind(|old| old.condition.kind == change.condition.kind);
            if change.condition.status != last.is_some_and(|last| last.condition.status) {
                changes.push(change);
            }
        }
        write(&self.directory.join("node.json"), &latest(changes, Vec::new(), MOST_CHANGES))
    }

    pub(crate) fn condition_changes(&self) -> Vec<ConditionChange> {
        read(&self.directory.join("node.json")).unwrap_or_default()
    }

    pub(crate) fn prune(&self, now: Timestamp) -> io::Result<()> {
        for (rank, (written, path)) in self.pod_files()?.into_iter().enumerate() {
            let age = SystemTime::from(now).duration_since(written).unwrap_or_default();
            if rank >= MOST_PODS || age > LONGEST_KEPT {
                fs::remove_file(&path).map_err(cannot("remove", &path))?;
            }
        }
        Ok(())
    }

    fn pod_file(&self, uid: &PodUid) -> PathBuf {
        self.directory.join(format!("pods/{uid}.json"))
    }

    /// With the time at which each was written, the latest first.
    fn pod_files(&self) -> io::Result<Vec<(SystemTime, PathBuf)>> {
        let all = entries(&self.directory.join("pods"))?.into_iter();
        let mut files: Vec<_> = all.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
        files.sort_by_key(|(written, _)| Reverse(*written));
        Ok(files)
    }
}

fn latest<T>(mut earlier: Vec<T>, later: Vec<T>, most: usize) -> Vec<T> {
    earlier.extend(later);
    earlier.split_off(earlier.len().saturating_sub(most))
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?.take(LARGEST_FILE))).ok()
}

fn write(path: &Path, content: &impl Serialize) -> io::Result<()> {
    make_dirs(path.parent().unwrap_or(path), 0o700)?;
    write_atomic_unsynced(path, &serde_json::to_vec(content)?, 0o600)
}

#[cfg(test)]
mod tests {
    use keelet_model::control::ConditionState;
    use serde_json::json;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// This is also the stored format.
    fn pod(uid: &str, second: i64, incident: &str) -> Explanation {
        let json = json!({
            "namespace": "shop", "name": "web", "uid": uid, "source": "api", "state": "Running", "readyContainers": 1,
            "containers": 1, "restarts": 0, "since": at(0), "waitingFor": [], "verdict": null,
            "timeline": [{"step": "start", "startedAt": at(second), "millis": 5, "outcome": "done", "tries": 1}],
            "incidents": [{"at": at(second), "container": "main", "what": incident, "count": 1}],
        });
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn each_agent_adds_to_a_pods_history_once_and_stores_no_output() {
        let directory = tempfile::tempdir().unwrap();
        Store::new(directory.path().into(), at(0)).write_pod(pod("a", 5, "exited with code 1: hunter2")).unwrap();
        let second = Store::new(directory.path().into(), at(10));
        for _ in 0..3 {
            second.write_pod(pod("a", 15, "Liveness probe failed: hunter2")).unwrap();
        }
        let [found] = &second.find("web").unwrap()[..] else { panic!("there is one pod") };
        let incidents: Vec<_> = found.incidents.iter().map(|incident| incident.what.as_str()).collect();
        assert_eq!(incidents, ["exited with code 1", "Liveness probe failed"]);
        assert_eq!((found.timeline.len(), found.pod.state.as_str()), (2, "Deleted"));
    }

    #[test]
    fn a_damaged_file_costs_only_its_own_pod_and_old_ones_go() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().into(), at(0));
        for uid in ["a", "b"] {
            store.write_pod(pod(uid, 5, "exited")).unwrap();
        }
        fs::write(directory.path().join("pods/a.json"), "{\"namesp").unwrap();
        store.prune(Timestamp::now()).unwrap();
        assert_eq!(store.find("web").unwrap().len(), 1);
        store.prune(Timestamp::now() + 2 * LONGEST_KEPT).unwrap();
        assert_eq!(store.pod_files().unwrap(), []);
    }

    #[test]
    fn only_the_latest_pods_are_kept() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().into(), at(0));
        for number in 0..MOST_PODS + 5 {
            store.write_pod(pod(&number.to_string(), 5, "exited")).unwrap();
        }
        store.prune(Timestamp::now()).unwrap();
        assert_eq!(store.pod_files().unwrap().len(), MOST_PODS);
    }

    #[test]
    fn a_restart_changes_no_condition() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().into(), at(0));
        let change = |kind: &str, status| ConditionChange {
            at: at(0),
            condition: ConditionState { kind: kind.into(), status, message: String::new() },
        };
        for _ in 0..2 {
            store.write_conditions(vec![change("Ready", true), change("DiskPressure", false)]).unwrap();
        }
        store.write_conditions(vec![change("Ready", false)]).unwrap();
        assert_eq!(store.condition_changes(), [change("Ready", true), change("Ready", false)]);
    }
}
