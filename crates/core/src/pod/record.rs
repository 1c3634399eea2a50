//! The one record of a pod.

mod transitions;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use keelet_model::{
    ContainerId, ContainerSpec, Pod, PodUid, Role, SandboxId, api,
    device::{HealthByContainer, Holder},
    launch::{IdRange, Volume},
    observation::{ContainerInstance, InstanceState, Observation, Sandbox},
    resources::{self, CgroupLimits, QosClass, Resources},
};

use super::{
    checkpoint::PodCheckpoint,
    config_change::ConfigWatch,
    container_record::ContainerRecord,
    history::History,
    images::Presence,
    inspect::Freshness,
    lifecycle::Lifecycle,
    objects::FinishedRead,
    offline::Offline,
    opt_in::OptIns,
    release::Released,
    resize::Resizing,
    status_sync::ApiObject,
    step::{ImageUse, Step},
    stop::Kill,
    wait::Wait,
};
use crate::{
    Moment, Now,
    isolation::Quarantine,
    tasks::{Task, Tasks},
};

pub(crate) struct PodRecord {
    /// The spec that the node runs. It lags behind the source's while a resize is pending.
    pub(crate) pod: Pod,
    pub(crate) origin: Origin,
    /// The same UID, wanted again while this life is ending. It gets a new record once this one is gone.
    pub(crate) successor: Option<Pod>,
    lifecycle: Lifecycle,
    /// Orders records by arrival.
    pub(crate) serial: u64,
    pub(crate) arrived: Moment,
    pub(crate) requests: Arc<Resources>,
    pub(crate) qos: QosClass,
    /// It may start, as no other version of the same static pod can still be running. Other pods are cleared at once.
    pub(crate) cleared: bool,

    pub(crate) observation: Observation,
    pub(crate) freshness: Freshness,
    pub(crate) container_records: Vec<ContainerRecord>,
    pub(crate) kills: BTreeMap<ContainerId, Kill>,
    /// The sandboxes whose stop has succeeded. One that is merely not ready may still hold its network.
    pub(crate) stopped_sandboxes: BTreeSet<SandboxId>,
    /// The sandboxes whose stop has been asked for. Even a stop that timed out can take effect, so none is used again.
    pub(super) abandoned_sandboxes: BTreeSet<SandboxId>,

    /// The containers whose logs are being rotated.
    pub(super) rotated_logs: Vec<ContainerId>,

    pub(crate) provisions: Provisions,
    pub(crate) opt_ins: OptIns,
    pub(crate) config: ConfigWatch,
    pub(crate) offline: Offline,
    pub(crate) resizing: Resizing,
    pub(crate) released: Released,
    /// What is on disk, as far as is known.
    pub(crate) checkpoint: Option<PodCheckpoint>,

    /// `None` until there is something to say.
    pub(crate) status: Option<Arc<api::PodStatus>>,
    /// `status` is to be rebuilt at the next sync. [`Core::audit`](crate::Core::audit) finds a change that fails to set it.
    pub(crate) status_is_stale: bool,
    pub(crate) api_object: Option<ApiObject>,

    pub(crate) tasks: Tasks<Step>,
    pub(crate) waits: Vec<(Wait, Moment)>,
    pub(crate) history: History,
    /// Set while the pod is left alone after a panic.
    pub(crate) quarantine: Option<Box<Quarantine>>,
}

/// How the node came by the pod's spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Its source has it.
    Wanted,
    /// Its source had it.
    Withdrawn,
    /// Something of the pod was found on the node. Its spec is a placeholder, without even the right name.
    Nameless,
    /// The same, but the spec has been pieced together from the runtime or the mirror pod.
    Found,
}

/// What is in place for the pod's containers.
#[derive(Default)]
pub(crate) struct Provisions {
    pub(crate) cgroup: Option<CgroupLimits>,
    /// The limits that follow from the spec alone, once they have been worked out.
    pub(super) cgroup_for_spec: Option<CgroupLimits>,
    /// Each with its name. A map would take 1 KiB for the first.
    pub(crate) volumes: Vec<(String, Volume)>,
    /// The volumes whose content has not been asked for since it last may have changed.
    pub(crate) stale_volumes: BTreeSet<String>,
    /// Until then, a pod that was found running leaves its volumes as they are, to let new pods go first.
    pub(crate) refresh_from: Moment,
    /// CDI device ids, by container name.
    pub(crate) claims: Option<BTreeMap<String, Vec<String>>>,
    /// What the DRA drivers last said of those devices.
    pub(crate) claim_health: HealthByContainer,
    /// The pod holds its CPUs, memory and devices.
    pub(crate) placed: bool,
    /// What the device plugins granted is known to date from this boot, so containers can restart without them.
    pub(crate) devices_are_current: bool,
    /// The holdings about which the device plugin has been asked for its preference.
    pub(crate) chosen: BTreeSet<Holder>,
    pub(crate) images: Vec<(ImageUse, Presence)>,
    /// Empty for the runtime's default.
    pub(crate) runtime_handler: Option<String>,
    /// The ids of its user namespace, if it has one.
    pub(crate) id_range: Option<IdRange>,
    pub(crate) reads: Vec<FinishedRead>,
    /// What a restart would read is being kept at hand, or there is nothing of the kind.
    pub(crate) objects_watched: bool,
    /// The pod's cgroup has been resized, and the runtime has not been told.
    pub(crate) resize_unannounced: bool,
}

impl Provisions {
    pub(super) fn has_volume(&self, name: &str) -> bool {
        self.volumes.iter().any(|(each, _)| each == name)
    }

    pub(super) fn set_volume(&mut self, name: String, volume: Volume) {
        self.volumes.retain(|(each, _)| *each != name);
        self.volumes.reserve_exact(1);
        self.volumes.push((name, volume));
    }
}

impl PodRecord {
    /// A record begins as that of a pod that no source has claimed.
    pub(crate) fn new(pod: Pod, serial: u64, now: Now) -> Self {
        let mut record = Self {
            lifecycle: Lifecycle::Unclaimed,
            pod: pod.clone(),
            origin: Origin::Nameless,
            successor: None,
            serial,
            arrived: now.moment,
            requests: Arc::default(),
            qos: QosClass::BestEffort,
            cleared: false,
            observation: Observation::default(),
            freshness: Freshness::new(serial),
            container_records: Vec::new(),
            kills: BTreeMap::new(),
            stopped_sandboxes: BTreeSet::new(),
            abandoned_sandboxes: BTreeSet::new(),
            rotated_logs: Vec::new(),
            provisions: Provisions::default(),
            opt_ins: OptIns::default(),
            config: ConfigWatch::default(),
            offline: Offline::default(),
            resizing: Resizing::default(),
            released: Released::default(),
            checkpoint: None,
            status: None,
            status_is_stale: true,
            api_object: None,
            tasks: Tasks::default(),
            waits: Vec::new(),
            history: History::default(),
            quarantine: None,
        };
        record.set_pod(pod);
        record
    }

    pub(crate) fn uid(&self) -> &PodUid {
        self.pod.uid()
    }

    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    /// Whether its requests and ports count against the node. A finished pod holds nothing, and neither does one that
    /// the scheduler no longer sees.
    pub(crate) fn holds_resources(&self) -> bool {
        self.lifecycle.is_under_way() && self.origin == Origin::Wanted && !self.is_final_in_api()
    }

    pub(crate) fn set_pod(&mut self, pod: Pod) {
        self.requests = Arc::new(resources::pod_requests(&pod));
        self.provisions.cgroup_for_spec = None;
        self.qos = QosClass::of(&pod);
        for (_, container) in pod.containers() {
            if self.container_record(&container.name).is_none() {
                self.container_records.reserve_exact(1);
                self.container_records.push(ContainerRecord::new(&container.name));
            }
        }
        self.pod = pod;
        self.read_opt_ins();
        self.offline.invalidate();
    }

    pub(crate) fn container_record(&self, name: &str) -> Option<&ContainerRecord> {
        self.container_records.iter().find(|container_record| container_record.name == name)
    }

    pub(crate) fn container_record_mut(&mut self, name: &str) -> Option<&mut ContainerRecord> {
        self.container_records.iter_mut().find(|container_record| container_record.name == name)
    }

    /// Every container of the spec, in starting order.
    pub(crate) fn containers(&self) -> impl Iterator<Item = (Role, &ContainerSpec, &ContainerRecord)> {
        self.pod.containers().enumerate().filter_map(|(index, (role, container))| {
            // The records are nearly always in the spec's order, which saves a search for each.
            let in_place = self.container_records.get(index).filter(|each| each.name == container.name);
            Some((role, container, in_place.or_else(|| self.container_record(&container.name))?))
        })
    }

    /// An instance that the runtime has lost track of counts until a stop of it has succeeded.
    pub(crate) fn is_live(&self, instance: &ContainerInstance) -> bool {
        match instance.state {
            InstanceState::Running => true,
            InstanceState::Unknown => !self.kills.get(&instance.id).is_some_and(|kill| kill.confirmed),
            InstanceState::Created | InstanceState::Exited(_) => false,
        }
    }

    pub(crate) fn live_instances(&self) -> impl Iterator<Item = &ContainerInstance> {
        self.observation.instances.iter().filter(|instance| self.is_live(instance))
    }

    /// Whether a container of the pod runs or could yet, or its sandbox is just now giving its ports back.
    pub(crate) fn may_run(&self) -> bool {
        let unfinished = self
            .observation
            .instances
            .iter()
            .any(|instance| self.is_live(instance) || instance.state == InstanceState::Created);
        let is_closing = |(step, task): (&Step, &Task)| matches!(step, Step::StopSandbox(_)) && task.tries == 0;
        match self.lifecycle {
            _ if !self.freshness.seen => self.freshness.listed_live == Some(true),
            Lifecycle::Stopped(..) => self.live_instances().next().is_some() || self.tasks.iter().any(is_closing),
            _ => unfinished || self.cleared,
        }
    }

    /// Whether a container that is to run has no process.
    pub(super) fn has_idle_container(&self) -> bool {
        self.containers().any(|(role, container, container_record)| {
            container_record.live().is_none() && !container_record.is_done(self.pod.restart_rules(role, container))
        })
    }

    /// The sandbox that containers belong in. If several are ready, the one that has had containers wins.
    pub(crate) fn sandbox(&self) -> Option<&Sandbox> {
        let occupied = |sandbox: &Sandbox| self.live_instances().any(|instance| instance.sandbox == sandbox.id);
        let used = |sandbox: &Sandbox| {
            self.container_records.iter().any(|container_record| container_record.has_reached(&sandbox.id))
        };
        let usable = |sandbox: &Sandbox| {
            (sandbox.host_network || !sandbox.ips.is_empty()) && !self.abandoned_sandboxes.contains(&sandbox.id)
        };
        let ready = |sandbox: &&Sandbox| sandbox.ready && !self.stopped_sandboxes.contains(&sandbox.id);
        (self.observation.sandboxes.iter().filter(ready))
            .filter(|sandbox| usable(sandbox) || occupied(sandbox))
            .max_by_key(|sandbox| (occupied(sandbox), used(sandbox), sandbox.attempt))
    }

    /// The pod's addresses, the node's primary family first. A pod without a sandbox keeps its last.
    pub(crate) fn ips(&self, host_ips: &[IpAddr]) -> Vec<IpAddr> {
        if self.pod.host_network() {
            return host_ips.to_vec();
        }
        let Some(sandbox) = self.sandbox() else {
            let reported = self.status.iter().flat_map(|status| keelet_model::items(&status.pod_ips));
            return reported.filter_map(|entry| entry.ip.parse().ok()).collect();
        };
        let mut ips = sandbox.ips.clone();
        ips.sort_by_key(|ip| host_ips.first().is_some_and(|host| host.is_ipv4() != ip.is_ipv4()));
        ips.dedup_by_key(|ip| ip.is_ipv4());
        ips
    }
}
