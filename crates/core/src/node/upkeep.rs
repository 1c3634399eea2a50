//! What the node keeps in step with its pods: the QoS cgroups, the checkpoints, and the search for leftovers.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelet_model::{
    PodUid, Quantity,
    device::DeviceNews,
    resources::{self, CPU, CgroupLimits, MEMORY, QosClass},
};
use keelet_placement::Placer;

use super::{Chore, Node};
use crate::{
    Core, Moment, NodeAction, Sizes,
    pod::{Record, resize::size_of},
};

/// Leftovers come from a crash, and are found at start. Later searches are for calls that landed late.
const SEARCH_PERIOD: Duration = Duration::from_secs(300);
/// The checkpoints of pod resources hold every pod, so a burst of pods shares its writes: the more so, the larger
/// the files are.
const SAVE_PERIOD: Duration = Duration::from_millis(500);
const SAVE_PERIOD_PER_POD: Duration = Duration::from_millis(4);
/// How long the devices of a plugin that has gone stay in the node's capacity.
const PLUGIN_GRACE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Upkeep {
    pub(super) census_is_stale: bool,
    due_classes: Vec<(QosClass, CgroupLimits)>,
    classes: Vec<(QosClass, CgroupLimits)>,
    pod_cidrs: Vec<String>,
    search_at: Moment,
    sizes_are_stale: bool,
    save_at: Moment,
    saved_sizes: Option<(Sizes, Sizes)>,
    /// The placer's revision that was last written, and the last for which that was tried.
    saved_placement: Option<u64>,
    tried_placement: Option<u64>,
    lost_plugins: BTreeMap<String, Moment>,
    last_refresh: Moment,
}

impl Upkeep {
    /// Hands out moments that are `spacing` apart, from `earliest` on.
    pub(super) fn next_refresh(&mut self, earliest: Moment, spacing: Duration) -> Moment {
        self.last_refresh = earliest.max(self.last_refresh + spacing);
        self.last_refresh
    }
}

impl Node {
    /// A disk that is full does not keep pods from starting.
    pub(crate) fn has_saved(&self, placer: &Placer) -> bool {
        self.upkeep.tried_placement == Some(placer.revision())
    }
}

impl Core {
    pub(super) fn keep_up(&mut self) {
        if std::mem::take(&mut self.node.upkeep.census_is_stale) || self.node.upkeep.due_classes.is_empty() {
            self.node.upkeep.due_classes = self.class_limits();
            self.node.upkeep.sizes_are_stale = true;
        }
        self.save_placement();
        self.save_sizes();
        self.forget_lost_plugins();
        // The runtime says which cgroup driver to use.
        if self.health.runtime_problem().is_some() {
            return;
        }
        if self.node.upkeep.classes != self.node.upkeep.due_classes {
            let classes = self.node.upkeep.due_classes.clone();
            self.want(Chore::EnsureCgroups, || NodeAction::EnsureCgroups(classes));
        }
        let cidrs = self.object.as_ref().map_or(&self.settings.pod_cidrs, |object| &object.pod_cidrs);
        if !cidrs.is_empty() && *cidrs != self.node.upkeep.pod_cidrs {
            let cidrs = cidrs.clone();
            self.want(Chore::SetPodCidrs, || NodeAction::SetPodCidrs(cidrs));
        }
        if self.health.cgroups_ready && self.agenda.reached(self.node.upkeep.search_at) {
            self.want(Chore::FindLeftovers, || NodeAction::FindLeftovers);
        }
    }

    pub(super) fn kept_up(&mut self, action: NodeAction, succeeded: bool) {
        let upkeep = &mut self.node.upkeep;
        match action {
            NodeAction::EnsureCgroups(classes) if succeeded => {
                (upkeep.classes, self.health.cgroups_ready) = (classes, true);
                self.records.mark_contingent();
            }
            NodeAction::SetPodCidrs(cidrs) if succeeded => upkeep.pod_cidrs = cidrs,
            NodeAction::SaveSizes { allocated, actuated } if succeeded => {
                upkeep.saved_sizes = Some((allocated, actuated))
            }
            NodeAction::SaveSizes { .. } => (upkeep.saved_sizes, upkeep.sizes_are_stale) = (None, true),
            NodeAction::SavePlacement { revision, .. } => {
                (upkeep.tried_placement, upkeep.saved_placement) = (Some(revision), succeeded.then_some(revision));
                self.records.mark_contingent();
            }
            _ => {}
        }
    }

    pub(super) fn leftovers_found(&mut self, uids: &BTreeSet<PodUid>) {
        self.node.upkeep.search_at = self.agenda.moment() + SEARCH_PERIOD;
        uids.iter().for_each(|uid| self.found(uid));
    }

    pub(crate) fn hear_devices(&mut self, news: DeviceNews) {
        match &news {
            DeviceNews::Offered { resource, .. } => self.node.upkeep.lost_plugins.remove(resource),
            DeviceNews::Lost { resource } => {
                self.node.upkeep.lost_plugins.insert(resource.clone(), self.agenda.moment())
            }
        };
        self.placer.hear(news);
        self.records.touch_where(|record| !record.waits.is_empty());
        self.node.touch();
    }

    /// Exclusive CPUs come out of the pool that every other container runs on.
    pub(crate) fn placement_changed(&mut self) {
        self.records.touch_where(|record| record.life.is_under_way() || record.is_contingent());
        self.node.touch();
    }

    fn forget_lost_plugins(&mut self) {
        let expired =
            self.node.upkeep.lost_plugins.extract_if(.., |_, since| self.agenda.reached(*since + PLUGIN_GRACE));
        for (resource, _) in expired {
            self.placer.forget_resource(&resource);
        }
    }

    /// The Burstable class weighs what its pods request. With `qosReserved`, each class is also kept out of memory that
    /// the classes above it have requested.
    fn class_limits(&mut self) -> Vec<(QosClass, CgroupLimits)> {
        let tally = self.records.tally();
        let burstable_cpu = Quantity::from_millis(tally.held(CPU, |class| class == QosClass::Burstable));
        let memory = |above: &[QosClass]| {
            let share = self.settings.qos_reserved_memory?;
            let reserved = tally.held(MEMORY, |class| above.contains(&class));
            Some(self.settings.allocatable.get(MEMORY)?.bytes().saturating_sub((reserved as f64 * share) as u64))
        };
        let limits = |cpu, above| CgroupLimits {
            cpu_shares: resources::cpu_shares(cpu),
            memory_bytes: memory(above),
            ..Default::default()
        };
        vec![
            (QosClass::Burstable, limits(burstable_cpu, &[QosClass::Guaranteed])),
            (QosClass::BestEffort, limits(Quantity::default(), &[QosClass::Guaranteed, QosClass::Burstable])),
        ]
    }

    fn save_placement(&mut self) {
        let revision = self.placer.revision();
        if self.node.upkeep.saved_placement == Some(revision) || self.node.tasks.is_running(&Chore::SavePlacement) {
            return;
        }
        if self.node.upkeep.tried_placement != Some(revision) {
            self.node.tasks.hurry(|chore, _| *chore == Chore::SavePlacement);
        }
        let (cpus, memory, devices) =
            (self.placer.cpu_checkpoint(), self.placer.memory_checkpoint(), self.placer.device_ledger());
        self.want(Chore::SavePlacement, || NodeAction::SavePlacement { revision, cpus, memory, devices });
    }

    /// The kubelet restarts containers whose sizes it does not find, so these are kept for the day it comes back.
    fn save_sizes(&mut self) {
        let busy = self.node.tasks.is_running(&Chore::SaveSizes)
            || self.node.tasks.backing_off(&Chore::SaveSizes, &mut self.agenda);
        if !self.node.upkeep.sizes_are_stale || busy || !self.agenda.reached(self.node.upkeep.save_at) {
            return;
        }
        let sizes = |unclaimed: &Sizes, of: fn(&Record) -> _| {
            let own = self
                .records
                .iter()
                .filter(|record| record.holds_resources())
                .map(|record| (record.uid().clone(), of(record)));
            let mut sizes: Sizes = own.chain(unclaimed.clone()).collect();
            sizes.values_mut().for_each(|size| size.retain(|_, resources| *resources != Default::default()));
            sizes.retain(|_, size| !size.is_empty());
            sizes
        };
        let allocated = sizes(&self.recovery.allocated, |record| size_of(&record.pod));
        let actuated = sizes(&self.recovery.actuated, Record::actuated_size);
        let period = SAVE_PERIOD.max(SAVE_PERIOD_PER_POD * u32::try_from(self.records.len()).unwrap_or(u32::MAX));
        (self.node.upkeep.sizes_are_stale, self.node.upkeep.save_at) = (false, self.agenda.moment() + period);
        if self.node.upkeep.saved_sizes.as_ref().is_none_or(|saved| (&saved.0, &saved.1) != (&allocated, &actuated)) {
            self.want(Chore::SaveSizes, || NodeAction::SaveSizes { allocated, actuated });
        }
    }
}
