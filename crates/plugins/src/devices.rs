//! Device plugins: their registration, their lists of devices, and the calls made for a container.

mod checkpoint;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_model::{
    Failure, Peer,
    device::{Device, DeviceChoice, DeviceLedger, DeviceUpdate},
    launch::Grants,
    meter::{Measurement, Meter},
};
use parking_lot::Mutex;
use tokio::{sync::mpsc::UnboundedSender, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use crate::{
    Wiring,
    files::{self, Checkpoint, CheckpointStore},
    grpc::{self, Replies, Service, Socket},
    proto::device as wire,
    registration::{DiscoveredPlugin, PluginHandler, Session, is_plain_name},
    registry::{PluginRegistry, Registration},
    tasks::{self, Standing},
};

const VERSION: &str = "v1beta1";
pub(crate) const REGISTER: &str = "/v1beta1.Registration/Register";
pub(crate) const OPTIONS: &str = "/v1beta1.DevicePlugin/GetDevicePluginOptions";
pub(crate) const LIST_AND_WATCH: &str = "/v1beta1.DevicePlugin/ListAndWatch";
pub(crate) const PREFER: &str = "/v1beta1.DevicePlugin/GetPreferredAllocation";
pub(crate) const ALLOCATE: &str = "/v1beta1.DevicePlugin/Allocate";
pub(crate) const PRE_START: &str = "/v1beta1.DevicePlugin/PreStartContainer";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(120);

/// The node's device plugins. Which devices a container gets is the caller's choice.
pub struct DevicePlugins {
    directory: PathBuf,
    checkpoint: Checkpoint,
    registry: PluginRegistry<Plugin>,
    update: UnboundedSender<DeviceUpdate>,
    meter: Meter,
    /// The resources whose latest plugin asked for `PreStartContainer`, whether it is still there or not.
    need_pre_start: Mutex<BTreeSet<String>>,
}

struct Plugin {
    socket: Socket,
    options: wire::DevicePluginOptions,
    /// `None` until its first list.
    devices: Mutex<Option<BTreeMap<String, Device>>>,
}

impl DevicePlugins {
    pub(crate) fn new(directory: PathBuf, wiring: &Wiring) -> Arc<Self> {
        let checkpoint = Checkpoint::new(directory.join("kubelet_internal_checkpoint"));
        Arc::new(Self {
            directory,
            checkpoint,
            registry: PluginRegistry::new(),
            update: wiring.device_updates.clone(),
            meter: wiring.meter.clone(),
            need_pre_start: Mutex::default(),
        })
    }

    /// Deletes the plugins' sockets, which is their cue to register again, and serves `kubelet.sock`.
    pub(crate) fn listen(self: &Arc<Self>) -> io::Result<Standing> {
        for path in files::names(&self.directory)?.iter().map(|name| self.directory.join(name)) {
            if fs::symlink_metadata(&path).is_ok_and(|facts| facts.file_type().is_socket()) {
                files::remove_file(&path)?;
            }
        }
        files::make_dir(&self.directory)?;
        keelet_host::selinux::share_with_containers(&self.directory);
        let service = RegistrationService { plugins: self.clone(), sessions: Mutex::default() };
        grpc::listen(&self.directory.join("kubelet.sock"), Arc::new(service))
    }

    /// The devices that the plugin would pick. Empty if it states no preferences.
    pub async fn preferred(&self, resource: &str, choice: &DeviceChoice) -> Result<Vec<String>, Failure> {
        let plugin = self.plugin(resource)?;
        if !plugin.options.get_preferred_allocation_available {
            return Ok(Vec::new());
        }
        let container_requests = vec![wire::ContainerPreferredAllocationRequest {
            available: choice.available.clone(),
            must_include: choice.must_include.clone(),
            allocation_size: choice.count.try_into().unwrap_or(i32::MAX),
        }];
        let request = wire::PreferredAllocationRequest { container_requests };
        let answer: wire::PreferredAllocationResponse = grpc::call(&plugin.socket, PREFER, &request, CALL_TIMEOUT)
            .await
            .map_err(|status| failure(status).context("device plugin GetPreferredAllocation rpc failed with err"))?;
        Ok(answer.container_responses.into_iter().next().unwrap_or_default().ids)
    }

    /// Has the plugin hand over the devices, and returns what their container is to be given.
    pub async fn allocate(&self, resource: &str, ids: &[String]) -> Result<Grants, Failure> {
        let plugin = self.plugin(resource)?;
        let request = wire::AllocateRequest { container_requests: vec![wire::DeviceIds { ids: ids.to_vec() }] };
        let began = Instant::now();
        let answer = grpc::call(&plugin.socket, ALLOCATE, &request, ALLOCATE_TIMEOUT).await;
        self.meter.record(Measurement::DevicesAllocated { resource, took: began.elapsed() });
        let answer: wire::AllocateResponse = answer.map_err(failure)?;
        let empty = || Failure::failed(format_args!("no containers return in allocation response for {resource}"));
        answer.container_responses.into_iter().next().map(Grants::from).ok_or_else(empty)
    }

    /// To be called before each start of a container that holds the devices. Most plugins ask for nothing here, and
    /// their containers restart even while they are away.
    pub async fn pre_start(&self, resource: &str, ids: &[String]) -> Result<(), Failure> {
        if !self.need_pre_start.lock().contains(resource) {
            return Ok(());
        }
        let plugin = self.plugin(resource)?;
        grpc::call(&plugin.socket, PRE_START, &wire::DeviceIds { ids: ids.to_vec() }, CALL_TIMEOUT)
            .await
            .map_err(|status| failure(status).context("device plugin PreStartContainer rpc failed with err"))
    }

    /// Empty if there is no checkpoint, or a damaged one.
    pub async fn read_ledger(&self) -> DeviceLedger {
        self.checkpoint.load(checkpoint::decode).await
    }

    /// Holdings that have no grants yet are left out: the kubelet would start their containers without devices.
    pub async fn write_ledger(&self, ledger: &DeviceLedger) -> Result<(), Failure> {
        self.checkpoint.save(checkpoint::encode(ledger)?).await
    }

    fn plugin(&self, resource: &str) -> Result<Arc<Plugin>, Failure> {
        let absent =
            || Failure::away(Peer::DevicePlugin, format_args!("the device plugin for {resource} is not registered"));
        self.registry.get(resource).ok_or_else(absent)
    }

    fn announce(&self, resource: &str) {
        let devices = self.registry.get(resource).and_then(|plugin| plugin.devices.lock().clone());
        let resource = resource.to_owned();
        let update = match devices {
            Some(devices) => DeviceUpdate::Offered { resource, devices },
            None => DeviceUpdate::Lost { resource },
        };
        // This fails only if the agent is ending.
        let _ = self.update.send(update);
    }
}

#[async_trait]
impl PluginHandler for DevicePlugins {
    async fn register(self: Arc<Self>, discovered: DiscoveredPlugin) -> Result<Session, Failure> {
        let DiscoveredPlugin { name: resource, endpoint: socket, versions, created, .. } = discovered;
        if !versions.iter().any(|version| version == VERSION) {
            return Err(Failure::failed(format_args!(
                "requested API version {:?} is not supported by kubelet. Supported version is [{VERSION:?}]",
                versions.join(",")
            )));
        }
        if !is_extended_resource(&resource) {
            return Err(Failure::failed(format_args!("the ResourceName {resource:?} is invalid")));
        }
        let options = first_answer(&socket)
            .await
            .map_err(|status| failure(status).context("failed to get device plugin options"))?;
        self.meter.record(Measurement::DevicePluginRegistered { resource: &resource });
        if options.pre_start_required {
            self.need_pre_start.lock().insert(resource.clone());
        } else {
            self.need_pre_start.lock().remove(&resource);
        }
        let plugin = Arc::new(Plugin { socket, options, devices: Mutex::default() });
        let registration = Some(self.registry.join(&resource, created, plugin.clone()));
        let endpoint = Endpoint { plugins: self, resource, plugin, registration };
        Ok(Box::pin(async move {
            let status = endpoint
                .list_and_watch()
                .await
                .err()
                .unwrap_or_else(|| Status::unavailable("the plugin ended its list"));
            tracing::info!(resource = endpoint.resource, "device plugin gone: {}", status.message());
            failure(status)
        }))
    }
}

fn failure(status: Status) -> Failure {
    grpc::failure(status).with_peer(Peer::DevicePlugin)
}

/// Some plugins register a moment before they listen.
async fn first_answer(socket: &Socket) -> Result<wire::DevicePluginOptions, Status> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    loop {
        match grpc::call(socket, OPTIONS, &(), CONNECT_TIMEOUT).await {
            Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            answer => return answer,
        }
    }
}

/// One plugin's devices, which are withdrawn when this is dropped.
struct Endpoint {
    plugins: Arc<DevicePlugins>,
    resource: String,
    plugin: Arc<Plugin>,
    registration: Option<Registration<Plugin>>,
}

impl Endpoint {
    async fn list_and_watch(&self) -> Result<(), Status> {
        let socket = &self.plugin.socket;
        let mut lists = socket.subscribe(LIST_AND_WATCH).await?;
        while let Some(list) = lists.next().await.map_err(|error| socket.status(error))? {
            let list: wire::ListAndWatchResponse = grpc::decode(list)?;
            let devices = Some(list.devices.into_iter().map(device).collect());
            if *self.plugin.devices.lock() != devices {
                *self.plugin.devices.lock() = devices;
                if self.is_current() {
                    self.plugins.announce(&self.resource);
                }
            }
        }
        Ok(())
    }

    fn is_current(&self) -> bool {
        self.plugins.registry.get(&self.resource).is_some_and(|current| Arc::ptr_eq(&current, &self.plugin))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let was_current = self.is_current();
        self.registration = None;
        if was_current {
            self.plugins.announce(&self.resource);
        }
    }
}

fn device(listed: wire::Device) -> (String, Device) {
    let nodes = listed.topology.unwrap_or_default().nodes;
    let numa_nodes = nodes.iter().filter_map(|node| node.id.try_into().ok()).collect();
    (listed.id, Device { healthy: listed.health == "Healthy", numa_nodes })
}

fn is_extended_resource(resource: &str) -> bool {
    resource.split_once('/').is_some_and(|(domain, name)| {
        is_plain_name(domain, 244)
            && !domain.contains(|c: char| c == '_' || c.is_ascii_uppercase())
            && !domain.ends_with("kubernetes.io")
            && !domain.starts_with("requests.")
            && is_plain_name(name, 63)
    })
}

/// The service on `kubelet.sock`.
struct RegistrationService {
    plugins: Arc<DevicePlugins>,
    /// By resource. A plugin that registers again on the same socket replaces itself.
    sessions: Mutex<Vec<(String, Socket, AbortOnDropHandle<()>)>>,
}

#[async_trait]
impl Service for RegistrationService {
    async fn answer(&self, method: &str, request: Bytes) -> Result<Replies, Status> {
        if method != REGISTER {
            return Err(Status::unimplemented(format!("unknown method {method}")));
        }
        let wire::RegisterRequest { version, endpoint, resource_name } = grpc::decode(request)?;
        let relative = Path::new(endpoint.trim_start_matches('/'));
        if relative.file_name().is_none() || relative.components().any(|part| part == Component::ParentDir) {
            return Err(Status::invalid_argument(format!(
                "the endpoint {endpoint:?} is not in the device plugins' directory"
            )));
        }
        let socket = Socket(self.plugins.directory.join(relative));
        let discovered = DiscoveredPlugin {
            name: resource_name.clone(),
            endpoint: socket.clone(),
            versions: vec![version],
            created: SystemTime::now(),
            report: Box::new(|_| {}),
        };
        let session = self.plugins.clone().register(discovered).await.map_err(|failure| {
            tracing::warn!(resource = resource_name, "device plugin refused: {failure}");
            Status::unknown(failure.message)
        })?;
        tracing::info!(resource = resource_name, "device plugin registered");
        let mut sessions = self.sessions.lock();
        sessions
            .retain(|(resource, other, task)| !task.is_finished() && (resource, other) != (&resource_name, &socket));
        sessions.push((resource_name, socket, tasks::spawn(async { drop(session.await) })));
        Ok(grpc::reply(&()))
    }
}
