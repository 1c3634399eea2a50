//! Decides which CPUs, memory and devices each container gets: the work of the kubelet's CPU, memory, device and
//! topology managers. It is pure and deterministic, and owns no task, channel or file: it may not do I/O or read a clock.
//!
//! Only who holds what is stored. What is free, and the checkpoints, are worked out from that, so they cannot disagree.

#![forbid(unsafe_code)]

mod align;
mod checkpoint;
mod claim;
pub mod cpu_list;
mod cpus;
mod devices;
mod memory;
mod packing;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{
    Pod, PodUid,
    device::{DeviceChoice, DeviceLedger, DeviceUpdate, Holder},
    launch::{Grants, Placement},
    observation::AppliedResources,
    resources::Resources,
    share::{ListedDevice, Manager, MemoryBlock, Pinning},
    topology::Topology,
};
pub use report::{CheckpointError, Error, Rejection, Snapshot, Warning};
pub use settings::{Alignment, CpuOptions, PlacementSettings, ReservedCpus, Scope, StaticCpus, TopologyPolicy};

use crate::{align::Aligner, claim::Claim, cpus::Cpus, devices::Devices, memory::Memory};

/// The name of the CPU manager's checkpoint, under the root directory.
pub const CPU_STATE_FILE: &str = "cpu_manager_state";
/// The name of the memory manager's checkpoint, under the root directory.
pub const MEMORY_STATE_FILE: &str = "memory_manager_state";

/// By pod, then by container.
type Held<T> = BTreeMap<PodUid, BTreeMap<String, T>>;

/// The default has every policy at `none`, and still hands out devices.
#[derive(Clone, Debug, Default)]
pub struct Placer {
    aligner: Aligner,
    /// Each is there only under its static policy.
    cpus: Option<Cpus>,
    memory: Option<Memory>,
    devices: Devices,
    revision: u64,
}

impl Placer {
    /// Fails if the settings do not suit the machine.
    pub fn new(settings: PlacementSettings, topology: Topology) -> Result<Self, Error> {
        Ok(Self {
            aligner: Aligner::new(settings.alignment, &topology)?,
            memory: settings.static_memory.map(|reserved| Memory::new(&reserved, &topology)).transpose()?,
            cpus: settings.static_cpus.map(|policy| Cpus::new(policy, topology.cpus)).transpose()?,
            ..Self::default()
        })
    }

    /// Takes up the checkpoints, at start. What cannot be used is reported and left out: see [`Self::adopt`].
    pub fn restore(
        &mut self,
        cpu_state: Option<&str>,
        memory_state: Option<&str>,
        ledger: DeviceLedger,
    ) -> Vec<Warning> {
        self.revision += 1;
        self.devices.restore(ledger);
        let cpus = cpu_state.and_then(|text| checkpoint::restore_cpus(text, self.cpus.as_mut()).err());
        let memory = memory_state.and_then(|text| checkpoint::restore_memory(text, self.memory.as_mut()).err());
        let causes = [(CPU_STATE_FILE, cpus), (MEMORY_STATE_FILE, memory)];
        causes.into_iter().filter_map(|(file, cause)| Some(Warning { file, cause: cause? })).collect()
    }

    /// The content of [`CPU_STATE_FILE`].
    pub fn cpu_checkpoint(&self) -> String {
        checkpoint::of_cpus(self.cpus.as_ref())
    }

    /// The content of [`MEMORY_STATE_FILE`].
    pub fn memory_checkpoint(&self) -> String {
        checkpoint::of_memory(self.memory.as_ref())
    }

    /// What the device manager's checkpoint holds, including devices that their plugin has yet to allocate.
    pub fn device_ledger(&self) -> DeviceLedger {
        self.devices.ledger()
    }

    /// Changes whenever a checkpoint, the ledger, a grant, the device capacity or the snapshot does.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Takes in what a device plugin now offers, or that it has gone.
    pub fn on_device_update(&mut self, update: DeviceUpdate) {
        self.revision += u64::from(self.devices.on_device_update(update));
    }

    /// Stops counting and waiting for a resource whose plugin has stayed away. Pods keep the devices that they hold.
    pub fn forget_resource(&mut self, name: &str) {
        self.revision += u64::from(self.devices.forget(name));
    }

    /// The capacity, and what is allocatable. A resource that only the ledger knows is zero in both.
    pub fn device_capacity(&self) -> (Resources, Resources) {
        self.devices.capacity()
    }

    /// Whether a device plugin offers this resource, or did.
    pub fn is_device_resource(&self, name: &str) -> bool {
        self.devices.knows(name)
    }

    /// A known resource that the pod asks for, whose plugin has not spoken since start or is lost.
    pub fn missing_plugin(&self, pod: &Pod) -> Option<String> {
        let wanted = |claim| self.devices.wanted(claim).into_keys();
        Claim::each(pod).flat_map(wanted).find(|resource| self.devices.awaits(resource)).map(Into::into)
    }

    /// Gives each container what it lacks, or changes nothing. Devices are provisional until [`Self::allocated`].
    pub fn admit(&mut self, pod: &Pod) -> Result<(), Rejection> {
        if !Claim::each(pod).any(|claim| self.lacks(claim)) {
            return Ok(());
        }
        let mut trial = self.clone();
        let for_pod = (self.aligner.scope() == Scope::Pod).then(|| self.align(Claim::whole(pod))).transpose()?;
        for claim in Claim::each(pod).filter(|claim| self.lacks(*claim)) {
            let affinity = for_pod.map_or_else(|| trial.align(claim), Ok)?;
            trial.devices.take(claim, affinity.nodes)?;
            if let Some(cpus) = &mut trial.cpus {
                cpus.take(claim, affinity.nodes).map_err(Rejection::by(Manager::Cpu))?;
            }
            if let Some(memory) = &mut trial.memory {
                memory.take(claim, affinity).map_err(Rejection::by(Manager::Memory))?;
            }
        }
        *self = trial;
        self.revision += 1;
        Ok(())
    }

    /// What [`Self::admit`] would ask of the CPU and memory managers.
    pub fn pinning(&self, pod: &Pod) -> Pinning {
        let mut pinning = Pinning::default();
        for claim in Claim::each(pod) {
            pinning.cpus += u32::from(self.cpus.as_ref().is_some_and(|cpus| cpus.lacks(claim)));
            pinning.memory += u32::from(self.memory.as_ref().is_some_and(|memory| memory.lacks(claim)));
        }
        pinning
    }

    /// Records where a running container is, if no checkpoint knows and it could have been placed there.
    pub fn adopt(&mut self, pod: &Pod, container: &str, applied: &AppliedResources) {
        let Some(claim) = Claim::each(pod).find(|claim| claim.name() == container) else { return };
        let parse = |text| cpu_list::parse(text).unwrap_or_default();
        let cpus = self.cpus.as_mut().is_some_and(|cpus| cpus.adopt(claim, parse(&applied.cpus)));
        let memory = self.memory.as_mut().is_some_and(|memory| memory.adopt(claim, &parse(&applied.memory_nodes)));
        self.revision += u64::from(cpus || memory);
    }

    /// The pod's next holding that its plugin has not been asked for, in the containers' order.
    pub fn unallocated(&self, pod: &PodUid) -> Option<(Holder, DeviceChoice)> {
        self.devices.unallocated(pod)
    }

    /// Exchanges provisional devices for those of `preferred` that are still free and aligned.
    pub fn prefer(&mut self, holder: &Holder, preferred: &[String]) {
        self.revision += u64::from(self.devices.prefer(holder, preferred));
    }

    /// The ids of the devices that a container holds of one resource.
    pub fn devices(&self, holder: &Holder) -> Vec<String> {
        self.devices.held.get(holder).map(|holding| holding.devices.keys().cloned().collect()).unwrap_or_default()
    }

    /// What the device's plugin says of it. `None` while the plugin is away or does not list it.
    pub fn is_healthy(&self, resource: &str, id: &str) -> Option<bool> {
        self.devices.is_healthy(resource, id)
    }

    /// Records the plugin's answer. It is dropped if the pod has been released meanwhile.
    pub fn allocated(&mut self, holder: &Holder, grants: Grants) {
        self.revision += u64::from(self.devices.allocated(holder, grants));
    }

    /// All that the container is started with.
    pub fn grants(&self, pod: &PodUid, container: &str) -> Grants {
        Grants { placement: self.placement(pod, container), ..self.devices.grants(pod, container) }
    }

    /// Where the container belongs now. For one on the shared CPUs, this changes as other pods come and go.
    pub fn placement(&self, pod: &PodUid, container: &str) -> Placement {
        let own = self.cpus.as_ref().and_then(|cpus| cpus.held.get(pod)?.get(container));
        let blocks = self.memory.as_ref().and_then(|memory| memory.held.get(pod)?.get(container));
        let nodes = blocks.into_iter().flatten().flat_map(|block| block.numa_nodes.iter().copied());
        Placement {
            cpus: own.map_or_else(|| self.shared_cpus(), cpu_list::format),
            memory_nodes: cpu_list::format(&nodes.collect()),
            exclusive: own.is_some(),
        }
    }

    /// The CPUs of the containers that have none of their own. Empty under the policy `none`.
    pub fn shared_cpus(&self) -> String {
        self.cpus.as_ref().map(|cpus| cpu_list::format(&cpus.for_sharing())).unwrap_or_default()
    }

    /// The pod's claims on devices, provisional ones too.
    pub fn holdings(&self, pod: &PodUid) -> Vec<Holder> {
        self.devices.of_pod(pod).map(|(holder, _)| holder.clone()).collect()
    }

    /// Whether the pod holds anything.
    pub fn holds(&self, pod: &PodUid) -> bool {
        self.has_exclusive(pod) || self.has_pinned_memory(pod) || self.devices.of_pod(pod).next().is_some()
    }

    /// Frees all that the pod holds.
    pub fn release(&mut self, pod: &PodUid) {
        let cpus = self.cpus.as_mut().and_then(|cpus| cpus.held.remove(pod)).is_some();
        let memory = self.memory.as_mut().and_then(|memory| memory.held.remove(pod)).is_some();
        self.revision += u64::from(self.devices.release(pod) || cpus || memory);
    }

    /// The pods that hold anything.
    pub fn pods(&self) -> BTreeSet<PodUid> {
        let cpus = self.cpus.iter().flat_map(|cpus| cpus.held.keys());
        let memory = self.memory.iter().flat_map(|memory| memory.held.keys());
        cpus.chain(memory).chain(self.devices.held.keys().map(|holder| &holder.pod)).cloned().collect()
    }

    /// Whether a container has CPUs to itself, so that the pod's cgroup gets no CPU quota.
    pub fn has_exclusive(&self, pod: &PodUid) -> bool {
        self.cpus.as_ref().is_some_and(|cpus| cpus.held.contains_key(pod))
    }

    /// Whether a container's memory is tied to NUMA nodes.
    pub fn has_pinned_memory(&self, pod: &PodUid) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.held.contains_key(pod))
    }

    /// Who holds what, for the pod-resources API.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        if let Some(cpus) = &self.cpus {
            snapshot.allocatable.cpus = cpus.allocatable();
            snapshot.fill(&cpus.held, |share| &mut share.cpus);
        }
        if let Some(memory) = &self.memory {
            snapshot.allocatable.memory = memory.allocatable();
            snapshot.fill(&memory.held, |share| &mut share.memory);
        }
        self.devices.describe(&mut snapshot);
        snapshot
    }

    fn lacks(&self, claim: Claim<'_>) -> bool {
        self.devices.lacks(claim)
            || self.cpus.as_ref().is_some_and(|cpus| cpus.lacks(claim))
            || self.memory.as_ref().is_some_and(|memory| memory.lacks(claim))
    }

    fn align(&self, claim: Claim<'_>) -> Result<align::Affinity, Rejection> {
        self.aligner.choose(|machine| {
            let mut hints = self.devices.hints(claim, machine);
            hints.extend(self.cpus.as_ref().and_then(|cpus| cpus.hints(claim)));
            hints.extend(self.memory.as_ref().and_then(|memory| memory.hints(claim)));
            hints
        })
    }
}
