mod adopting;
mod decoding;
mod watching;

use tempfile::TempDir;
use tokio::sync::mpsc;

use super::*;

const PLAIN: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: main
    image: app:1
";

/// For a node that has no pods.
fn settings() -> StaticPodSettings {
    StaticPodSettings {
        default_pod_limits: false,
        node_name: "node1".into(),
        release: Release::default(),
        allow_api_references: false,
        root_dir: RootDir::new("/nonexistent"),
        pod_logs_dir: "/nonexistent".into(),
    }
}

/// A node's directories. The periodic scan is too slow to pass any test.
struct Node {
    scratch: TempDir,
    settings: StaticPodSettings,
    path: PathBuf,
}

impl Node {
    fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        let (root_dir, pod_logs_dir) = (RootDir::new(scratch.path().join("state")), scratch.path().join("logs"));
        let path = scratch.path().join("etc/manifests");
        std::fs::create_dir_all(&path).unwrap();
        Self { scratch, settings: StaticPodSettings { root_dir, pod_logs_dir, ..settings() }, path }
    }

    fn source(&self) -> DirectorySource {
        DirectorySource { path: self.path.clone(), check_frequency: Duration::from_secs(3600) }
    }

    fn watch(&self) -> mpsc::Receiver<Update> {
        let (channel, updates) = mpsc::channel(8);
        tokio::spawn(watch_dir(self.settings.clone(), self.source(), channel));
        updates
    }

    fn write(&self, file: &str, name: &str) {
        std::fs::write(self.path.join(file), PLAIN.replace("web", name)).unwrap();
    }
}

async fn next(updates: &mut mpsc::Receiver<Update>) -> Vec<Pod> {
    tokio::time::timeout(Duration::from_secs(60), updates.recv()).await.unwrap().unwrap().1
}
