//! The rest of the agent: one pod, a runtime, and an API server for which a token is its user's name.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst},
};

use async_trait::async_trait;
use keelet_model::{
    ContainerId, Failure, Pod, PodName, PodUid, SandboxId, Timestamp,
    observation::{ContainerInstance, InstanceState, Observation, Sandbox},
    view::{PodDirectory, PodView},
};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use super::*;

pub(super) struct World {
    directory: TempDir,
    pub calls: Mutex<Vec<String>>,
    pub streaming_url: Mutex<String>,
    pub api_server_down: AtomicBool,
    pub stuck: AtomicBool,
    pub exited: AtomicBool,
    pub in_flight: AtomicIsize,
}

impl World {
    pub(super) fn new() -> Arc<Self> {
        let world = Self {
            directory: TempDir::new().unwrap(),
            calls: Mutex::default(),
            streaming_url: Mutex::default(),
            api_server_down: false.into(),
            stuck: false.into(),
            exited: false.into(),
            in_flight: 0.into(),
        };
        fs::create_dir(world.path("log")).unwrap();
        for (id, text) in [("now", "one"), ("before", "farewell")] {
            fs::write(world.path(id), format!("2025-01-01T00:00:00Z stdout F {text}\n")).unwrap();
        }
        Arc::new(world)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(super) fn backends(self: &Arc<Self>) -> Backends {
        let world = self.clone();
        Backends {
            pods: self.clone(),
            containers: self.clone(),
            agent: self.clone(),
            reviews: Some(self.clone()),
            observer: Some(Arc::new(move |_, took| {
                world.in_flight.fetch_add(if took.is_none() { 1 } else { -1 }, SeqCst);
            })),
        }
    }

    pub(super) fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.calls.lock())
    }

    fn stream(&self, call: String) -> Result<String, Failure> {
        self.calls.lock().push(call);
        Ok(self.streaming_url.lock().clone())
    }

    fn review(&self, call: String) -> Result<(), Failure> {
        self.calls.lock().push(call);
        if self.api_server_down.load(SeqCst) { Err(Failure::unavailable("down")) } else { Ok(()) }
    }
}

fn view() -> PodView {
    let status = |name: &str, state, last| {
        json!({"name": name, "containerID": "cri://now", "state": state, "lastState": last,
               "image": "", "imageID": "", "ready": false, "restartCount": 0})
    };
    let ended = json!({"terminated": {"containerID": "cri://before", "exitCode": 1}});
    let containers = ["main", "pulling", "crashing", "new"].map(|name| json!({"name": name}));
    let object = json!({
        "metadata": {"namespace": "ns", "name": "app", "uid": "own"},
        "spec": {"containers": containers},
        "status": {"containerStatuses": [
            status("main", json!({"running": {}}), ended.clone()),
            status("pulling", json!({"waiting": {"reason": "ImagePullBackOff"}}), json!({})),
            status("crashing", json!({"waiting": {"reason": "CrashLoopBackOff"}}), ended),
        ]},
    });
    let object: keelet_model::api::Pod = serde_json::from_slice(object.to_string().as_bytes()).unwrap();
    let id = SandboxId::new("box");
    let instance = ContainerInstance {
        id: ContainerId::new("now"),
        sandbox: id.clone(),
        name: "main".into(),
        attempt: 1,
        state: InstanceState::Running,
        started_at: None,
        image: "busybox".into(),
        image_ref: String::new(),
        hash: None,
        crash_streak: 0,
        config: None,
        stop_spec: Default::default(),
        resources: None,
        user: None,
    };
    let sandbox = Sandbox {
        id,
        attempt: 0,
        ready: true,
        created_at: Timestamp::MIN,
        host_network: true,
        runtime_handler: String::new(),
        ips: vec![],
    };
    PodView {
        is_wanted: true,
        is_ending: false,
        status: object.status.clone().unwrap().into(),
        pod: Pod::new(object).unwrap(),
        mirror_uid: PodUid::new("mirror").ok(),
        observation: Observation { sandboxes: vec![sandbox], instances: vec![instance], ..Default::default() },
        volumes: Default::default(),
    }
}

#[async_trait]
impl PodDirectory for World {
    async fn pods(&self) -> Vec<PodView> {
        vec![PodView { observation: Observation::default(), ..view() }, view()]
    }

    async fn pod(&self, name: &PodName) -> Option<PodView> {
        Some(view()).filter(|view| view.pod.full_name() == name)
    }
}

#[async_trait]
impl Containers for World {
    async fn exec_url(&self, id: &ContainerId, command: Vec<String>, stdio: Stdio) -> Result<String, Failure> {
        self.stream(format!("exec {id} {command:?} stderr={} tty={}", stdio.stderr, stdio.tty))
    }

    async fn attach_url(&self, id: &ContainerId, stdio: Stdio) -> Result<String, Failure> {
        self.stream(format!("attach {id} tty={}", stdio.tty))
    }

    async fn port_forward_url(&self, id: &SandboxId, ports: Vec<u16>) -> Result<String, Failure> {
        self.stream(format!("forward {id} {ports:?}"))
    }

    async fn run(&self, _: &ContainerId, command: Vec<String>) -> Result<(i32, Vec<u8>), Failure> {
        Ok(((command[0] == "false").into(), command.join(",").into()))
    }

    async fn checkpoint(&self, _: &ContainerId, archive: &Path, timeout: Option<Duration>) -> Result<(), Failure> {
        fs::write(archive, format!("{timeout:?}")).map_err(Failure::failed)
    }

    async fn log(&self, id: &ContainerId) -> Result<Option<ContainerLog>, Failure> {
        Ok(Some(ContainerLog { path: self.path(id.as_str()), running: !self.exited.load(SeqCst) }))
    }
}

#[async_trait]
impl Agent for World {
    async fn report(&self, report: Report) -> Result<Bytes, Failure> {
        Ok(format!("{report:?}").into())
    }

    async fn explain(&self, pod: keelet_model::PodName) -> Result<Option<Bytes>, Failure> {
        Ok(Some(pod.to_string().into()))
    }

    async fn sync_loop_health(&self) -> Result<(), Failure> {
        if self.stuck.load(SeqCst) { Err(Failure::failed("stuck")) } else { Ok(()) }
    }

    fn set_verbosity(&self, level: u8) {
        self.calls.lock().push(format!("v={level}"));
    }
}

#[async_trait]
impl Reviews for World {
    async fn review_token(&self, token: &str) -> Result<Option<User>, Failure> {
        self.review(format!("token {token}"))?;
        Ok((token != "bad").then(|| User { name: token.into(), ..User::default() }))
    }

    /// A user is granted the subresource that it is named after, and `admin` all of them.
    async fn review_access(&self, user: &User, verb: &str, node: &str, subresource: &str) -> Result<bool, Failure> {
        self.review(format!("{} {:?} {verb} {node}/{subresource}", user.name, user.groups))?;
        Ok(user.name == "admin" || user.name == subresource)
    }
}
