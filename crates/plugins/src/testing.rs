//! Stand-ins for the API server, the core and plugins, and a way to fail at each step of a story.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_model::{
    Failure, Pod, PodUid, api,
    device::{ClaimHealth, DeviceUpdate},
    event::Event,
    node::NodeObject,
    objects::{ObjectKey, Objects, Secret, ServiceLink, Token, Verb},
    share::Share,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tonic::Status;

use crate::{
    AssignedPod, Assignments, PluginSettings, Wiring,
    grpc::{Replies, Service, Transport},
};

pub(crate) struct Fake<F>(pub(crate) F);

#[async_trait]
impl<F: Fn(&str, Bytes) -> Result<Replies, Status> + Send + Sync> Service for Fake<F> {
    async fn answer(&self, method: &str, request: Bytes) -> Result<Replies, Status> {
        self.0(method, request)
    }
}

#[derive(Default)]
pub(crate) struct FakeApi {
    pub(crate) objects: Mutex<BTreeMap<String, Value>>,
    pub(crate) deleted: Mutex<Vec<String>>,
    /// A write that holds this text is refused.
    pub(crate) invalid: Mutex<Option<&'static str>>,
    pub(crate) pods: Mutex<Vec<AssignedPod>>,
}

impl FakeApi {
    pub(crate) fn put(&self, key: ObjectKey<'_>, object: Value) {
        self.objects.lock().insert(format!("{key:?}"), object);
    }

    pub(crate) fn peek(&self, key: ObjectKey<'_>) -> Value {
        self.objects.lock().get(&format!("{key:?}")).cloned().unwrap_or_default()
    }
}

fn merge(object: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return object.clone_from(patch) };
    for (key, value) in fields {
        merge(&mut object[key], value);
    }
}

#[async_trait]
impl Assignments for FakeApi {
    async fn pods(&self) -> Result<Vec<AssignedPod>, Failure> {
        Ok(self.pods.lock().clone())
    }

    async fn allocatable(&self) -> Result<Share, Failure> {
        Ok(Share { cpus: [1, 2].into(), ..Share::default() })
    }
}

/// Its tokens spell out what was asked for.
#[async_trait]
impl Objects for FakeApi {
    async fn token(&self, pod: &Pod, audiences: &[String], lifetime: Option<i64>) -> Result<Token, Failure> {
        let value = format!("{} {audiences:?} {lifetime:?}", pod.name()).into();
        Ok(Token { value, expires_at: "2030-01-02T03:04:05.6Z".parse().unwrap() })
    }

    async fn config_map(&self, _: &Pod, _: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        Ok(None)
    }

    async fn secret(&self, _: &Pod, _: &str) -> Result<Option<Secret>, Failure> {
        Ok(None)
    }

    async fn services(&self, _: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        Ok(Vec::new())
    }

    async fn runtime_handler(&self, _: &Pod, _: &str) -> Result<Option<String>, Failure> {
        Ok(None)
    }

    async fn volume_claim(&self, _: &Pod, _: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        Ok(None)
    }

    async fn persistent_volume(&self, _: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        Ok(None)
    }

    async fn service_account(&self, _: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        Ok(None)
    }

    async fn request(&self, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure> {
        let (key, mut objects) = (format!("{key:?}"), self.objects.lock());
        match verb {
            Verb::Get => {}
            Verb::Patch(patch) if self.invalid.lock().is_some_and(|text| patch.to_string().contains(text)) => {
                return Err(Failure::failed("invalid"));
            }
            Verb::Create(content) | Verb::Patch(content) => merge(objects.entry(key.clone()).or_default(), content),
            Verb::Delete => self.deleted.lock().push(key.clone()),
        }
        Ok(objects.get(&key).cloned())
    }
}

/// The other ends of a [`Wiring`].
pub(crate) struct Bench {
    pub(crate) directory: tempfile::TempDir,
    pub(crate) wiring: Wiring,
    pub(crate) api: Arc<FakeApi>,
    pub(crate) node: watch::Sender<Option<NodeObject>>,
    pub(crate) woken: mpsc::UnboundedReceiver<PodUid>,
    pub(crate) update: mpsc::UnboundedReceiver<DeviceUpdate>,
    pub(crate) health: mpsc::UnboundedReceiver<ClaimHealth>,
    pub(crate) events: Arc<Mutex<Vec<Event>>>,
}

impl Bench {
    pub(crate) fn new() -> Self {
        let (api, events) = (Arc::new(FakeApi::default()), Arc::new(Mutex::new(Vec::new())));
        let node = watch::Sender::new(Some(NodeObject { uid: "node-uid".into(), ..NodeObject::default() }));
        let ((wake, woken), (device_updates, update)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (claim_health, health) = mpsc::unbounded_channel();
        let sink = events.clone();
        let wiring = Wiring {
            objects: api.clone(),
            node: node.subscribe(),
            wake,
            device_updates,
            claim_health,
            meter: Default::default(),
            events: Arc::new(move |event| sink.lock().push(event)),
            assignments: api.clone(),
            local_pods: None,
        };
        // Memory spares the stories their many syncs.
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { directory, wiring, api, node, woken, update, health, events }
    }

    pub(crate) fn root(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn settings(&self) -> PluginSettings {
        PluginSettings {
            node_name: "n1".into(),
            root_dir: self.root().into(),
            device_plugin_dir: self.root().join("device-plugins"),
            sync_frequency: Duration::from_secs(1),
            device_health: true,
            resource_slices: true,
            context_mounts: Some(keelet_model::selinux::ContextMounts {
                file_label: "u:r:t:s0".into(),
                for_read_write_once_pod: true,
                for_every_access_mode: true,
            }),
        }
    }
}

pub(crate) fn pod(uid: &str, spec: Value) -> Pod {
    let object = json!({"metadata": {"name": uid, "namespace": "ns", "uid": uid}, "spec": spec});
    Pod::new(parse(&object)).unwrap()
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_slice(value.to_string().as_bytes()).unwrap()
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "never: {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Repeats a call as the core would.
pub(crate) async fn insist<T>(call: impl AsyncFn() -> Result<T, Failure>) -> T {
    for _ in 0..3 {
        if let Ok(answer) = call().await {
            return answer;
        }
    }
    call().await.unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Crash,
    Timeout,
}

/// Lets a number of steps pass, and fails the next.
#[derive(Default)]
pub(crate) struct Fuse {
    plan: Mutex<Option<(usize, Fault)>>,
    crashed: Notify,
}

impl Fuse {
    pub(crate) fn new(steps: usize, fault: Fault) -> Arc<Self> {
        Arc::new(Self { plan: Mutex::new(Some((steps, fault))), crashed: Notify::new() })
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.plan.lock().is_some()
    }

    /// `on_blow` runs if this is the step that fails.
    pub(crate) async fn step(&self, on_blow: impl FnOnce() + Send) -> Result<(), Status> {
        let blown = self.plan.lock().take_if(|(left, _)| left.checked_sub(1).map(|fewer| *left = fewer).is_none());
        let Some((_, fault)) = blown else { return Ok(()) };
        on_blow();
        if fault == Fault::Crash {
            self.crashed.notify_one();
            std::future::pending::<()>().await;
        }
        Err(Status::deadline_exceeded("injected"))
    }

    /// Runs local work between two steps.
    pub(crate) async fn around(&self, work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
        self.step(|| ()).await.map_err(Failure::failed)?;
        work.await?;
        self.step(|| ()).await.map_err(Failure::failed)
    }

    /// One life of the process: all of its tasks end with it.
    pub(crate) fn live(&self, life: impl Future<Output = ()>) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            tokio::select! {
                () = life => {}
                () = self.crashed.notified() => {}
            }
        });
    }
}

/// Tells the story with each fault at each step, until there are no more steps. The flag asks that the pods be deleted
/// while the process is down.
pub(crate) fn at_every_step(story: impl Fn(Arc<Fuse>, bool)) {
    for (fault, deleted) in [(Fault::Crash, false), (Fault::Crash, true), (Fault::Timeout, false)] {
        let steps = (0..).find(|steps| {
            println!("{fault:?} after {steps} steps, pods deleted: {deleted}");
            let fuse = Fuse::new(*steps, fault);
            story(fuse.clone(), deleted);
            fuse.is_whole()
        });
        assert!(steps > Some(10));
    }
}

pub(crate) trait Model: Send + 'static {
    fn apply(&mut self, method: &str, request: Bytes) -> Result<Vec<u8>, Status>;
}

/// A driver that outlives the process, with the call that it may still be working on.
#[derive(Default)]
pub(crate) struct Remote<M> {
    pub(crate) model: M,
    late: Option<(String, Bytes)>,
}

impl<M: Model> Remote<M> {
    pub(crate) fn land_late_call(&mut self) -> bool {
        self.late.take().map(|(method, request)| self.model.apply(&method, request)).is_some()
    }
}

/// A call can be lost, land late, or land and lose its answer.
pub(crate) struct Line<M>(pub(crate) Arc<Mutex<Remote<M>>>, pub(crate) Arc<Fuse>);

#[async_trait]
impl<M: Model> Transport for Line<M> {
    async fn exchange(&self, path: &str, request: Vec<u8>, _: Duration) -> Result<Bytes, Status> {
        let (Self(remote, fuse), request) = (self, Bytes::from(request));
        let method = path.rsplit('/').next().unwrap();
        if method.starts_with("NodeGet") {
            return remote.lock().model.apply(method, request).map(Bytes::from);
        }
        fuse.step(|| ()).await?;
        // As CSI asks of drivers, a call that meets another on the same volume is refused.
        if remote.lock().land_late_call() {
            return Err(Status::aborted("an operation is pending"));
        }
        fuse.step(|| remote.lock().late = Some((method.into(), request.clone()))).await?;
        let answer = remote.lock().model.apply(method, request);
        fuse.step(|| ()).await?;
        answer.map(Bytes::from)
    }
}
