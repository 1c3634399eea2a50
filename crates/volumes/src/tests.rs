//! Whole volumes, from set-up to tear-down. Tests that mount do so in a namespace of their own, and need root.

mod generated;
mod life;
mod persistent;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use keelet_host::mount::{self, MountTable};
use keelet_model::{
    Failure, Pod, PodUid, Timestamp, api,
    launch::Volume,
    objects::{ObjectKey, Objects, Secret, ServiceLink, Token, Verb},
    storage::{CsiSource, CsiVolumes, Published},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Context, VolumeSettings, Volumes, files};

pub(crate) fn pod(spec: Value) -> Pod {
    pod_with_uid("uid", spec)
}

fn pod_with_uid(uid: &str, mut spec: Value) -> Pod {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([{"name": "c"}]));
    Pod::new(decode(&json!({"metadata": {"name": "p", "namespace": "ns", "uid": uid}, "spec": spec}))).unwrap()
}

pub(crate) fn decode<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_slice(&serde_json::to_vec(value).unwrap()).unwrap()
}

pub(crate) fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

pub(crate) fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn owner(path: impl AsRef<Path>) -> (u32, u32) {
    fs::metadata(path).map(|found| (found.uid(), found.gid())).unwrap()
}

pub(crate) fn names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        files::entries(directory).unwrap().iter().map(|each| each.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The API server and a CSI driver.
#[derive(Default)]
struct World {
    objects: Mutex<BTreeMap<String, Value>>,
    away: Mutex<bool>,
    unpublished: Mutex<Vec<PodUid>>,
    root: PathBuf,
}

impl World {
    fn put(&self, key: &str, object: Value) {
        self.objects.lock().insert(key.to_owned(), object);
    }

    fn get<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<Arc<T>>, Failure> {
        if *self.away.lock() {
            return Err(Failure::unavailable("connection refused"));
        }
        Ok(self.objects.lock().get(&format!("{kind}/{name}")).map(decode))
    }
}

#[async_trait]
impl Objects for World {
    async fn config_map(&self, _: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        self.get("configmap", name)
    }

    async fn secret(&self, _: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        Ok(self.get("secret", name)?.map(Secret))
    }

    async fn token(&self, _: &Pod, audiences: &[String], lifetime: Option<i64>) -> Result<Token, Failure> {
        let serial: Arc<String> = self.get("token", "serial")?.unwrap_or_default();
        Ok(Token { value: format!("{serial} {audiences:?} {lifetime:?}").into(), expires_at: Timestamp::MAX })
    }

    async fn services(&self, _: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        Ok(Vec::new())
    }

    async fn runtime_handler(&self, _: &Pod, _: &str) -> Result<Option<String>, Failure> {
        Ok(None)
    }

    async fn volume_claim(&self, _: &Pod, name: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        self.get("pvc", name)
    }

    async fn persistent_volume(&self, name: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        self.get("pv", name)
    }

    async fn service_account(&self, _: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        Ok(None)
    }

    async fn request(&self, _: ObjectKey<'_>, _: Verb<'_>) -> Result<Option<Value>, Failure> {
        Ok(None)
    }
}

#[async_trait]
impl CsiVolumes for World {
    async fn publish(&self, pod: &Pod, name: &str, _: CsiSource<'_>) -> Result<Published, Failure> {
        self.get::<Value>("csidriver", "d")?;
        let path = self.root.join(format!("pods/{}/volumes/kubernetes.io~csi/{name}/mount", pod.uid()));
        if !files::is_mounted(&path)? {
            files::make_dirs(&path)?;
            mount::tmpfs(&path, None).unwrap();
        }
        Ok(Published {
            volume: Volume::Path { path, read_only: false, relabel: false, group: None },
            needs_ownership: true,
        })
    }

    fn retry_later(&self, _: &PodUid) {}

    async fn unpublish(&self, pod: &PodUid) -> Result<(), Failure> {
        self.unpublished.lock().push(pod.clone());
        Ok(())
    }
}

struct Node {
    dir: TempDir,
    world: Arc<World>,
    volumes: Volumes,
    context: Context,
}

impl Node {
    /// Its root directory is reached through a link, and its programs are those that the test installs.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [root, real, tools] = ["root", "real", "tools"].map(|name| dir.path().join(name));
        fs::create_dir(&real).unwrap();
        fs::create_dir(&tools).unwrap();
        std::os::unix::fs::symlink(&real, &root).unwrap();
        let world = Arc::new(World { root: root.clone(), ..World::default() });
        let volumes = Volumes::new(
            VolumeSettings { root, tools: Some(tools), context_mounts: None },
            world.clone(),
            None,
            Some(world.clone()),
            Default::default(),
        );
        Self { dir, world, volumes, context: Context::default() }
    }

    fn mounting() -> Self {
        mount::isolate_thread().expect("this test mounts, and needs root");
        Self::new()
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    /// The program logs its arguments, then runs `script`. A child writes it: a file that this process had open for
    /// writing while another test forked could not be run.
    fn install(&self, program: &str, script: &str) {
        let text = format!("#!/bin/sh\necho {program} \"$@\" >>{}\n{script}\n", self.path("calls").display());
        let mut write = Command::new("sh");
        write.args(["-c", r#"printf %s "$0" >"$1" && chmod +x "$1""#, &text]).arg(self.path("tools").join(program));
        assert!(write.status().unwrap().success());
    }

    fn calls(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("calls")).unwrap_or_default();
        log.lines().map(|line| line.replace(self.dir.path().to_str().unwrap(), "")).collect()
    }

    async fn try_set_up(&self, pod: &Pod) -> Result<Volume, Failure> {
        self.volumes.set_up(pod, "v", &self.context).await
    }

    async fn set_up(&self, pod: &Pod) -> PathBuf {
        match self.try_set_up(pod).await.unwrap() {
            Volume::Path { path, .. } => path,
            other => panic!("{other:?}"),
        }
    }

    async fn refusal(&self, pod: &Pod) -> String {
        self.try_set_up(pod).await.unwrap_err().message
    }

    async fn remove(&self, pod: &Pod) {
        self.volumes.tear_down(pod.uid()).await.unwrap();
        self.volumes.remove_pod_dir(pod.uid()).await.unwrap();
        assert!(!self.volumes.pod_dir(pod.uid()).exists());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        for mount in MountTable::read().unwrap().beneath(self.dir.path()) {
            let _left_to_the_namespace = mount::unmount(&mount.point);
        }
    }
}

fn mount_at(path: &Path) -> mount::Mount {
    MountTable::read().unwrap().at(&path.canonicalize().unwrap()).unwrap().clone()
}
