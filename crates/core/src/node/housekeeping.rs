//! What the node keeps in step with its pods: the QoS cgroups, the checkpoints, and the search for orphans.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelet_model::{
    PodUid, Quantity,
    device::DeviceUpdate,
    resources::{self, CPU, CgroupLimits, MEMORY, MemoryProtection, QosClass},
};
use keelet_placement::Placer;

use super::{Node, NodeTask};
use crate::{Core, Moment, NodeAction, PodSize, ResourcesByPod, pod::PodRecord};

/// Orphans come from a crash, and are found at start. Later searches are for calls that landed late.
const SEARCH_PERIOD: Duration = Duration::from_secs(300);
/// The checkpoints of pod resources hold every pod, so a burst of pods shares its writes: the more so, the larger
/// the files are.
const SAVE_PERIOD: Duration = Duration::from_millis(500);
const SAVE_PERIOD_PER_POD: Duration = Duration::from_millis(4);
/// How long the devices of a plugin that has gone stay in the node's capacity.
const PLUGIN_GRACE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Housekeeping {
    pub(super) active_pods_changed: bool,
    desired_classes: Vec<(QosClass, CgroupLimits)>,
    classes: Vec<(QosClass, CgroupLimits)>,
    pod_cidrs: Vec<String>,
    search_at: Moment,
    resources_are_stale: bool,
    save_at: Moment,
    saved_resources: Option<(ResourcesByPod, ResourcesByPod)>,
    /// The placer's revision that was last written, and the last for which that was tried.
    saved_placement: Option<u64>,
    tried_placement: Option<u64>,
    lost_plugins: BTreeMap<String, Moment>,
    last_refresh: Moment,
}

impl Housekeeping {
    /// A new agent would undo a resize that the checkpoint does not have, so that does not wait for a shared write.
    pub(super) fn save_resources_now(&mut self) {
        self.save_at = Moment::default();
    }

    /// Hands out moments that are `spacing` apart, from `earliest` on.
    pub(super) fn next_refresh(&mut self, earliest: Moment, spacing: Duration) -> Moment {
        self.last_refresh = earliest.max(self.last_refresh + spacing);
        self.last_refresh
    }
}

impl Node {
    /// Whether the placer's state has been written. A write that failed counts, so that a full disk does not keep pods
    /// from starting.
    pub(crate) fn has_saved(&self, placer: &Placer) -> bool {
        self.housekeeping.tried_placement == Some(placer.revision())
    }
}

impl Core {
    pub(super) fn do_housekeeping(&mut self) {
        if std::mem::take(&mut self.node.housekeeping.active_pods_changed)
            || self.node.housekeeping.desired_classes.is_empty()
        {
            self.node.housekeeping.desired_classes = self.class_limits();
            self.node.housekeeping.resources_are_stale = true;
        }
        self.checkpoint_placement();
        self.checkpoint_resources();
        self.forget_lost_plugins();
        // The runtime says which cgroup driver to use.
        if self.health.runtime_problem().is_some() {
            return;
        }
        if self.node.housekeeping.classes != self.node.housekeeping.desired_classes {
            let classes = self.node.housekeeping.desired_classes.clone();
            self.want(NodeTask::EnsureCgroups, || NodeAction::EnsureCgroups(classes));
        }
        let cidrs = self.object.as_ref().map_or(&self.settings.pod_cidrs, |object| &object.pod_cidrs);
        if !cidrs.is_empty() && *cidrs != self.node.housekeeping.pod_cidrs {
            let cidrs = cidrs.clone();
            self.want(NodeTask::SetPodCidrs, || NodeAction::SetPodCidrs(cidrs));
        }
        if self.health.cgroups_ready && self.outbox.due_or_wake_at(self.node.housekeeping.search_at) {
            self.want(NodeTask::FindOrphans, || NodeAction::FindOrphans);
        }
    }

    pub(super) fn on_housekeeping_done(&mut self, action: NodeAction, succeeded: bool) {
        let housekeeping = &mut self.node.housekeeping;
        match action {
            NodeAction::EnsureCgroups(classes) if succeeded => {
                housekeeping.classes = classes;
                self.health.cgroups_ready = true;
                self.records.mark_contingent();
            }
            NodeAction::SetPodCidrs(cidrs) if succeeded => housekeeping.pod_cidrs = cidrs,
            NodeAction::CheckpointResources { allocated, actuated } if succeeded => {
                housekeeping.saved_resources = Some((allocated, actuated))
            }
            NodeAction::CheckpointResources { .. } => {
                housekeeping.saved_resources = None;
                housekeeping.resources_are_stale = true;
            }
            NodeAction::CheckpointPlacement { revision, .. } => {
                housekeeping.tried_placement = Some(revision);
                housekeeping.saved_placement = succeeded.then_some(revision);
                self.records.mark_contingent();
            }
            _ => {}
        }
    }

    pub(super) fn on_orphans_found(&mut self, uids: &BTreeSet<PodUid>) {
        self.node.housekeeping.search_at = self.outbox.moment() + SEARCH_PERIOD;
        for uid in uids {
            self.discover(uid);
        }
    }

    pub(crate) fn on_device_update(&mut self, update: DeviceUpdate) {
        match &update {
            DeviceUpdate::Offered { resource, .. } => self.node.housekeeping.lost_plugins.remove(resource),
            DeviceUpdate::Lost { resource } => {
                self.node.housekeeping.lost_plugins.insert(resource.clone(), self.outbox.moment())
            }
        };
        self.placer.on_device_update(update);
        // A device's health can be in the status of the pod that holds it.
        let holders = self.placer.pods();
        self.records.touch_where(|record| !record.waits.is_empty() || holders.contains(record.uid()));
        self.node.touch();
    }

    /// Exclusive CPUs come out of the pool that every other container runs on.
    pub(crate) fn placement_changed(&mut self) {
        self.records.touch_where(|record| record.lifecycle().is_under_way() || record.is_contingent());
        self.node.touch();
    }

    fn forget_lost_plugins(&mut self) {
        let expired = self
            .node
            .housekeeping
            .lost_plugins
            .extract_if(.., |_, since| self.outbox.due_or_wake_at(*since + PLUGIN_GRACE));
        for (resource, _) in expired {
            self.placer.forget_resource(&resource);
        }
    }

    /// The Burstable class weighs what its pods request. With `qosReserved`, each class is also kept out of memory that
    /// the classes above it have requested. The Guaranteed class stands for the cgroup of all pods.
    fn class_limits(&mut self) -> Vec<(QosClass, CgroupLimits)> {
        let totals = self.records.totals();
        let burstable_cpu = Quantity::from_millis(totals.held(CPU, |class| class == QosClass::Burstable));
        let memory = |above: &[QosClass]| {
            let share = self.settings.qos_reserved_memory?;
            let reserved = totals.held(MEMORY, |class| above.contains(&class));
            Some(self.settings.allocatable.get(MEMORY)?.bytes().saturating_sub((reserved as f64 * share) as u64))
        };
        let limits = |cpu, above| CgroupLimits {
            cpu_shares: resources::cpu_shares(cpu),
            memory_bytes: memory(above),
            ..Default::default()
        };
        let mut burstable = limits(burstable_cpu, &[QosClass::Guaranteed]);
        let best_effort = limits(Quantity::default(), &[QosClass::Guaranteed, QosClass::Burstable]);
        // A cgroup has no more protection than its parent, so zeros here also end what an earlier policy gave to pods.
        let all_pods = self.settings.memory_qos.map(|qos| {
            let held = |class| if qos.is_tiered { totals.held(MEMORY, |each| each == class).unsigned_abs() } else { 0 };
            let low = held(QosClass::Burstable);
            burstable.memory_protection = Some(MemoryProtection { min: 0, low });
            let protection = MemoryProtection { min: held(QosClass::Guaranteed).saturating_add(low), low };
            (QosClass::Guaranteed, CgroupLimits { memory_protection: Some(protection), ..Default::default() })
        });
        all_pods.into_iter().chain([(QosClass::Burstable, burstable), (QosClass::BestEffort, best_effort)]).collect()
    }

    fn checkpoint_placement(&mut self) {
        let revision = self.placer.revision();
        if self.node.housekeeping.saved_placement == Some(revision)
            || self.node.tasks.is_running(&NodeTask::CheckpointPlacement)
        {
            return;
        }
        if self.node.housekeeping.tried_placement != Some(revision) {
            self.node.tasks.reset_backoff(|task, _| *task == NodeTask::CheckpointPlacement);
        }
        let (cpus, memory, devices) =
            (self.placer.cpu_checkpoint(), self.placer.memory_checkpoint(), self.placer.device_ledger());
        self.want(NodeTask::CheckpointPlacement, || NodeAction::CheckpointPlacement {
            revision,
            cpus,
            memory,
            devices,
        });
    }

    /// The kubelet restarts containers whose sizes it does not find, so these are kept for a swap back to it.
    fn checkpoint_resources(&mut self) {
        let busy = self.node.tasks.is_running(&NodeTask::CheckpointResources)
            || self.node.tasks.wait_out_backoff(&NodeTask::CheckpointResources, &mut self.outbox);
        if !self.node.housekeeping.resources_are_stale
            || busy
            || !self.outbox.due_or_wake_at(self.node.housekeeping.save_at)
        {
            return;
        }
        let sizes = |unclaimed: &ResourcesByPod, of: fn(&PodRecord) -> PodSize| -> ResourcesByPod {
            let holders = self.records.iter().filter(|record| record.holds_resources());
            let all = holders.map(|record| (record.uid().clone(), of(record))).chain(unclaimed.clone());
            all.filter_map(|(uid, size)| Some((uid, size.compact()?))).collect()
        };
        let allocated = sizes(&self.recovery.allocated, |record| PodSize::of(&record.pod));
        let actuated = sizes(&self.recovery.actuated, PodRecord::actuated_size);
        let period = SAVE_PERIOD.max(SAVE_PERIOD_PER_POD * u32::try_from(self.records.len()).unwrap_or(u32::MAX));
        self.node.housekeeping.resources_are_stale = false;
        self.node.housekeeping.save_at = self.outbox.moment() + period;
        if self
            .node
            .housekeeping
            .saved_resources
            .as_ref()
            .is_none_or(|saved| (&saved.0, &saved.1) != (&allocated, &actuated))
        {
            self.want(NodeTask::CheckpointResources, || NodeAction::CheckpointResources { allocated, actuated });
        }
    }
}
