//! A CRI runtime. `contract.txt` lists what it has in common with containerd.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use keelet_model::{
    ContainerId, Failure, Pod, PodUid, SandboxId, Timestamp, api,
    hash::container_hash,
    launch::{ContainerLaunch, Placement},
    observation::{
        AppliedResources, ContainerInstance, Exit, Image, InstanceState, Observation, PodListing, Sandbox, StopSpec,
    },
    resources::{self, CPU, MEMORY},
};

use crate::{MIB, spec::Program};

const IMAGE_SIZE: u64 = 500 * MIB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flavour {
    /// It has an event stream, and lists a sandbox once it is made.
    #[default]
    Containerd,
    /// It has no events, and lists a sandbox that is being made as not ready.
    Docker,
}

#[derive(Default)]
pub(crate) struct Runtime {
    pub(crate) flavour: Flavour,
    pub(crate) down: bool,
    pub(crate) sandboxes: Vec<PodSandbox>,
    pub(crate) containers: Vec<Container>,
    pub(crate) images: BTreeMap<String, Image>,
    /// The pods that have changed since their events were last sent.
    pub(crate) changed: Vec<PodUid>,
    ids: u32,
}

pub(crate) struct PodSandbox {
    pub(crate) pod: Pod,
    pub(crate) shown: Sandbox,
    /// Its name is reserved, and the call that makes it has not ended.
    making: bool,
    /// It holds an address until it is stopped, even if its process has died.
    pub(crate) networked: bool,
    /// The init containers that have succeeded in it.
    pub(crate) initialized: Vec<String>,
    /// The devices of the containers that have run in it, which may have been moved into its network. `None` until one
    /// has run.
    pub(crate) devices: Option<Vec<String>>,
}

pub(crate) struct Container {
    pub(crate) pod: Pod,
    pub(crate) instance: ContainerInstance,
    making: bool,
    pub(crate) starting: bool,
    /// Whether its process exists, whatever `instance` says.
    pub(crate) alive: bool,
    pub(crate) program: Program,
    /// The versions of the pod's [`Config`](super::host::Config) that it has taken in.
    pub(crate) variables: u64,
    pub(crate) files: u64,
    /// It fails its probes and hooks.
    pub(crate) sick: bool,
    /// The kernel has killed a child of its process.
    pub(crate) oom_killed: bool,
    pub(crate) size: Option<api::ResourceRequirements>,
    pub(crate) placement: Placement,
    pub(crate) devices: Vec<String>,
}

impl PodSandbox {
    pub(crate) fn is_dead(&self) -> bool {
        !self.making && !self.shown.ready
    }
}

impl Container {
    pub(crate) fn place(&mut self, placement: &Placement) {
        self.instance.resources = Some(AppliedResources {
            cpu_shares: resources::cpu_shares(resources::request(self.size.as_ref(), CPU)),
            memory_limit_bytes: resources::limit(self.size.as_ref(), MEMORY).bytes(),
            cpus: placement.cpus.clone(),
            ..Default::default()
        });
        self.placement = placement.clone();
    }
}

fn exited(code: i32, reason: &str, at: Timestamp) -> InstanceState {
    InstanceState::Exited(Exit { code, reason: reason.into(), message: String::new(), finished_at: Some(at) })
}

fn not_found(id: impl std::fmt::Display) -> Failure {
    Failure::failed(format_args!("{id}: not found"))
}

impl Runtime {
    pub(crate) fn sandbox(&mut self, id: &SandboxId) -> Option<&mut PodSandbox> {
        self.sandboxes.iter_mut().find(|each| each.shown.id == *id)
    }

    pub(crate) fn container(&mut self, id: &ContainerId) -> Option<&mut Container> {
        self.containers.iter_mut().find(|each| each.instance.id == *id)
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|each| each.alive)
    }

    pub(crate) fn processes_of<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = &'a Container> {
        self.processes().filter(move |each| each.pod.uid() == uid)
    }

    fn listed_sandboxes(&self) -> impl Iterator<Item = &PodSandbox> {
        self.sandboxes.iter().filter(|each| !each.making || self.flavour == Flavour::Docker)
    }

    fn listed_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|each| !each.making)
    }

    pub(crate) fn list(&self) -> BTreeMap<PodUid, PodListing> {
        let mut pods = BTreeMap::<_, PodListing>::new();
        for PodSandbox { pod, shown, .. } in self.listed_sandboxes() {
            pods.entry(pod.uid().clone()).or_default().sandboxes.insert(shown.id.clone(), shown.ready);
        }
        for Container { pod, instance, .. } in self.listed_containers() {
            pods.entry(pod.uid().clone()).or_default().instances.insert(instance.id.clone(), instance.state.stage());
        }
        pods
    }

    pub(crate) fn inspect(&self, uid: &PodUid) -> Observation {
        let sandboxes = || self.listed_sandboxes().filter(|each| each.pod.uid() == uid);
        let containers = self.listed_containers().filter(|each| each.pod.uid() == uid);
        Observation {
            owner: sandboxes().next().map(|each| (each.pod.full_name().clone(), each.pod.source())),
            sandboxes: sandboxes().map(|each| each.shown.clone()).collect(),
            instances: containers.map(|each| each.instance.clone()).collect(),
        }
    }

    pub(crate) fn reserve_sandbox(&mut self, pod: &Pod, attempt: u32, now: Timestamp) -> Result<SandboxId, Failure> {
        if self.sandboxes.iter().any(|each| each.pod.uid() == pod.uid() && each.shown.attempt == attempt) {
            return Err(Failure::failed("failed to reserve sandbox name"));
        }
        self.ids += 1;
        let (id, host_network) = (SandboxId::new(&format!("s{}", self.ids)), pod.host_network());
        let runtime_handler = pod.spec().runtime_class_name.clone().unwrap_or_default();
        let shown = Sandbox {
            id: id.clone(),
            attempt,
            ready: false,
            created_at: now,
            host_network,
            runtime_handler,
            ips: Vec::new(),
        };
        let pod = pod.clone();
        self.sandboxes.push(PodSandbox {
            pod,
            shown,
            making: true,
            networked: false,
            initialized: Vec::new(),
            devices: None,
        });
        Ok(id)
    }

    pub(crate) fn finish_sandbox(&mut self, id: &SandboxId) -> Result<(), Failure> {
        self.ids += 1;
        let address = Ipv4Addr::from(0x0a00_0000 + self.ids);
        let sandbox = self.sandbox(id).ok_or_else(|| not_found(id))?;
        sandbox.making = false;
        sandbox.networked = true;
        sandbox.shown.ready = true;
        sandbox.shown.ips.extend((!sandbox.shown.host_network).then_some(std::net::IpAddr::V4(address)));
        let uid = sandbox.pod.uid().clone();
        self.changed.push(uid);
        Ok(())
    }

    /// Its own process ends. Its containers run on.
    pub(crate) fn kill_sandbox(&mut self, id: &SandboxId) {
        if let Some(sandbox) = self.sandbox(id).filter(|sandbox| sandbox.shown.ready) {
            sandbox.shown.ready = false;
            let uid = sandbox.pod.uid().clone();
            self.changed.push(uid);
        }
    }

    pub(crate) fn stop_sandbox(&mut self, id: &SandboxId, now: Timestamp) {
        let inside: Vec<_> =
            self.containers.iter().filter(|c| c.instance.sandbox == *id).map(|c| c.instance.id.clone()).collect();
        for id in &inside {
            self.kill(id, now);
        }
        self.kill_sandbox(id);
        if let Some(sandbox) = self.sandbox(id) {
            sandbox.networked = false;
            sandbox.shown.ips = Vec::new();
        }
    }

    pub(crate) fn remove_sandbox(&mut self, id: &SandboxId) {
        self.containers.retain(|each| each.instance.sandbox != *id);
        let removed = self.sandboxes.extract_if(.., |each| each.shown.id == *id);
        self.changed.extend(removed.map(|each| each.pod.uid().clone()));
    }

    pub(crate) fn reserve_container(&mut self, pod: &Pod, launch: &ContainerLaunch) -> Result<ContainerId, Failure> {
        let (_, spec) = pod.container(&launch.name).ok_or_else(|| not_found(&launch.name))?;
        self.sandbox(&launch.sandbox).ok_or_else(|| not_found(&launch.sandbox))?;
        let is_namesake =
            |instance: &ContainerInstance| instance.name == launch.name && instance.attempt == launch.attempt;
        if self.containers.iter().any(|each| each.pod.uid() == pod.uid() && is_namesake(&each.instance)) {
            return Err(Failure::failed("failed to reserve container name"));
        }
        self.images.get(&launch.image.id).ok_or_else(|| not_found(&launch.image.id))?;
        self.ids += 1;
        let id = ContainerId::new(&format!("c{}", self.ids));
        let pre_stop = spec.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.clone()).map(Box::new);
        let instance = ContainerInstance {
            id: id.clone(),
            sandbox: launch.sandbox.clone(),
            name: launch.name.clone(),
            attempt: launch.attempt,
            state: InstanceState::Created,
            started_at: None,
            image: launch.image.id.clone(),
            image_ref: launch.image.id.clone(),
            hash: Some(container_hash(spec)),
            crash_streak: launch.crash_streak,
            config: launch.config,
            stop_spec: StopSpec { grace: Some(pod.termination_grace()), pre_stop, ports: Vec::new() },
            resources: None,
            user: None,
        };
        let mut container = Container {
            pod: pod.clone(),
            instance,
            making: true,
            starting: false,
            alive: false,
            program: Program::of(spec),
            variables: launch
                .env_sources
                .config_maps
                .keys()
                .find_map(|version| version.parse().ok())
                .unwrap_or_default(),
            files: 0,
            sick: false,
            oom_killed: false,
            size: Some(crate::spec::size(pod, spec)),
            placement: Placement::default(),
            devices: launch.grants.cdi_devices.clone(),
        };
        container.place(&launch.grants.placement);
        self.containers.push(container);
        Ok(id)
    }

    pub(crate) fn finish_container(&mut self, id: &ContainerId) -> Result<(), Failure> {
        self.change(id, |container| container.making = false)
    }

    pub(crate) fn begin_start(&mut self, id: &ContainerId) -> Result<(), Failure> {
        let container = self.container(id).ok_or_else(|| not_found(id))?;
        if container.starting || container.instance.state != InstanceState::Created {
            return Err(Failure::failed("failed to set starting state for container"));
        }
        container.starting = true;
        Ok(())
    }

    /// A start that fails leaves the container exited.
    pub(crate) fn finish_start(&mut self, id: &ContainerId, works: bool, now: Timestamp) -> Result<(), Failure> {
        let sandbox = self.container(id).ok_or_else(|| not_found(id))?.instance.sandbox.clone();
        let works = works && self.sandbox(&sandbox).is_some_and(|sandbox| sandbox.shown.ready);
        self.change(id, |container| {
            container.starting = false;
            container.alive = works;
            container.instance.started_at = works.then_some(now);
            container.instance.state = if works { InstanceState::Running } else { exited(128, "StartError", now) };
        })?;
        if works { Ok(()) } else { Err(Failure::failed("failed to create the container's task")) }
    }

    /// The process ends. A runtime that has lost track of it does not notice.
    pub(crate) fn exit(&mut self, id: &ContainerId, code: i32, now: Timestamp) {
        let Some(container) = self.container(id).filter(|container| container.alive) else { return };
        container.alive = false;
        if container.instance.state == InstanceState::Running {
            let succeeded = code == 0 && !container.oom_killed;
            let failure = if container.oom_killed { "OOMKilled" } else { "Error" };
            container.instance.state = exited(code, if succeeded { "Completed" } else { failure }, now);
            let Container { pod, instance, .. } = &*container;
            let (uid, sandbox, name) = (pod.uid().clone(), instance.sandbox.clone(), instance.name.clone());
            if succeeded && let Some(sandbox) = self.sandbox(&sandbox) {
                sandbox.initialized.push(name);
            }
            self.changed.push(uid);
        }
    }

    /// One that was never started stays as it is.
    pub(crate) fn kill(&mut self, id: &ContainerId, now: Timestamp) {
        if let Some(container) = self.container(id).filter(|container| container.instance.state.may_be_running()) {
            container.alive = true;
            container.instance.state = InstanceState::Running;
            self.exit(id, 137, now);
        }
    }

    pub(crate) fn remove_container(&mut self, id: &ContainerId) -> Result<(), Failure> {
        if self.container(id).is_some_and(|container| container.starting) {
            return Err(Failure::failed("container is in starting state, can't be removed"));
        }
        let removed = self.containers.extract_if(.., |each| each.instance.id == *id);
        self.changed.extend(removed.map(|each| each.pod.uid().clone()));
        Ok(())
    }

    pub(crate) fn change(&mut self, id: &ContainerId, change: impl FnOnce(&mut Container)) -> Result<(), Failure> {
        let container = self.container(id).ok_or_else(|| not_found(id))?;
        change(container);
        let uid = container.pod.uid().clone();
        self.changed.push(uid);
        Ok(())
    }

    /// An image's id is its name. The sandbox image, `pause`, is pinned.
    pub(crate) fn pull(&mut self, name: &str) -> Image {
        let (id, names, pinned) = (name.to_owned(), vec![name.to_owned()], name == "pause");
        let image = Image { id, names, size_bytes: IMAGE_SIZE, pinned, ..Default::default() };
        self.images.entry(name.into()).or_insert(image).clone()
    }

    pub(crate) fn images_in_use(&self) -> BTreeSet<String> {
        self.listed_containers().map(|each| each.instance.image_ref.clone()).collect()
    }

    /// The daemon dies with its calls. Processes run on, and a half-made sandbox is found dead at its next start.
    pub(crate) fn die(&mut self) {
        self.down = true;
        self.containers.retain(|each| !each.making);
        for each in &mut self.containers {
            each.starting = false;
        }
        for sandbox in self.sandboxes.iter_mut().filter(|each| each.making) {
            sandbox.making = false;
            sandbox.networked = true;
        }
    }

    pub(crate) fn lose_power(&mut self, now: Timestamp) {
        self.die();
        for each in &mut self.sandboxes {
            each.shown.ready = false;
        }
        for container in self.containers.iter_mut().filter(|each| each.instance.state.may_be_running()) {
            container.alive = false;
            container.instance.state = exited(255, "Unknown", now);
        }
    }
}
