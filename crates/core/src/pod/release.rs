//! Giving back what a pod held, and collecting what is left of its dead containers.

use keelet_model::{
    ContainerId, SandboxId,
    observation::{ContainerInstance, InstanceState},
};

use super::{
    Origin, PodRecord, PodSync,
    container_record::exit_of,
    lifecycle::{Cause, TerminationReason},
    record::Provisions,
    step::Step,
};
use crate::{Effect, PodAction, time::between};

/// What is known to be gone. After a restart nothing is, so each removal runs once more.
#[derive(Default)]
pub(crate) struct Released {
    pub(crate) volumes: bool,
    pub(crate) claims: bool,
    pub(super) user_ids: bool,
    objects: bool,
    pub(super) cgroup: Removal,
    pub(super) files: Removal,
    /// A sandbox was first seen as not ready, so it may have been in the making.
    pub(super) saw_unready_sandbox: bool,
    /// The dead containers that are to go early, because the disk is full.
    reclaimed: Vec<ContainerId>,
    /// Some of them may go only once the pod's end is in a checkpoint that outlasts a power cut.
    pub(super) awaits_checkpoint: bool,
}

/// The removal of something that a late sandbox can bring back.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Removal {
    #[default]
    Due,
    Begun,
    Done,
}

impl Removal {
    /// The removal has succeeded. If a sandbox appeared meanwhile it is due again, and stays so.
    pub(super) fn succeed(&mut self) {
        if *self == Self::Begun {
            *self = Self::Done;
        }
    }
}

impl Released {
    /// A sandbox has appeared, which makes its cgroup and log directory anew.
    pub(super) fn reopen(&mut self) {
        self.cgroup = Removal::Due;
        self.files = Removal::Due;
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.volumes && self.claims && self.user_ids && self.cgroup == Removal::Done
    }
}

impl PodRecord {
    /// The sandboxes that may hold a process or an address.
    pub(crate) fn open_sandboxes(&self) -> impl Iterator<Item = &SandboxId> {
        self.observation.sandboxes.iter().map(|sandbox| &sandbox.id).filter(|id| !self.stopped_sandboxes.contains(id))
    }

    /// Whether it is ending, and has yet to give back something that takes a CSI or DRA driver.
    pub(crate) fn needs_drivers(&self) -> bool {
        self.lifecycle().ending().is_some() && !(self.released.volumes && self.released.claims)
    }

    /// Whether it is ending and no source has it, so that nothing of it is to be kept.
    pub(crate) fn is_leaving(&self) -> bool {
        self.origin != Origin::Wanted && self.lifecycle().ending().is_some()
    }

    /// Whether nothing of the pod is left on the node.
    pub(crate) fn is_erased(&self) -> bool {
        self.is_leaving()
            && self.lifecycle().is_stopped()
            && self.freshness.current
            && self.observation.is_empty()
            && self.released.files == Removal::Done
    }

    /// Gives up the dead containers that the pod can do without, and says whether any of them is new.
    ///
    /// Those are the runs that a later one has replaced, and all of a finished pod's once its end is on record.
    pub(crate) fn reclaim_dead_containers(&mut self) -> bool {
        let is_finished = self.lifecycle().is_stopped();
        // A static pod's runs are not recovered from its mirror.
        let is_on_record = self.is_final_in_api() && !self.pod.is_static();
        self.released.awaits_checkpoint |= is_finished && !is_on_record;
        let is_replaced = |instance: &ContainerInstance| {
            let latest = self.container_record(&instance.name).and_then(|record| record.latest.as_ref());
            latest.is_some_and(|latest| latest.attempt > instance.attempt)
        };
        let dead = self.observation.instances.iter().filter(|instance| exit_of(instance).is_some());
        let spare: Vec<_> =
            dead.filter(|instance| is_finished || is_replaced(instance)).map(|instance| instance.id.clone()).collect();
        let has_more = spare.iter().any(|id| !self.released.reclaimed.contains(id));
        self.released.reclaimed = spare;
        has_more
    }

    /// Whether any that [`Self::reclaim_dead_containers`] gave up is still there.
    pub(crate) fn has_reclaimed_containers(&self) -> bool {
        self.observation.instances.iter().any(|instance| self.released.reclaimed.contains(&instance.id))
    }

    /// An evicted pod's writable layers and logs may be what the node is short of.
    fn sheds_content(&self) -> bool {
        let evicted = matches!(self.lifecycle().cause(), Some(Cause::Killed(termination)) if termination.reason == TerminationReason::Evicted);
        self.is_leaving() || (evicted && self.released.is_complete())
    }
}

impl PodSync<'_> {
    /// A final phase tells the scheduler and the DRA controllers that these are free, so it waits until they are.
    pub(super) fn holds_devices(&self) -> bool {
        let has_claims = !self.record.released.claims && self.record.pod.has_resource_claims();
        has_claims || !self.placer.holdings(self.record.uid()).is_empty()
    }

    /// Gives back what a pod held, once its containers have stopped for good.
    pub(super) fn release(&mut self) {
        let record = &*self.record;
        let providing = |step: &Step| {
            matches!(step, Step::SetUpVolume(_) | Step::PrepareClaims | Step::EnsureCgroup | Step::AllocateUserIds)
        };
        if record.live_instances().next().is_some() || record.tasks.any_running(providing) {
            return;
        }
        let sandboxes_stopped = record.open_sandboxes().next().is_none() && !record.tasks.is_running(&Step::RunSandbox);
        // A device may have been moved into the pod's network, and comes back only when that is torn down.
        if sandboxes_stopped || self.placer.holdings(record.uid()).is_empty() {
            self.placer.release(record.uid());
        }
        // A pod that was found on the node has no spec to say that it had no claims.
        let spec_known = matches!(record.origin, Origin::Wanted | Origin::Withdrawn);
        self.record.released.claims |= spec_known && !self.record.pod.has_resource_claims();
        // The ids of such a pod go with its directory.
        self.record.released.user_ids |= self.record.pod.spec().host_users != Some(false);
        self.record.provisions = Provisions::default();
        if !self.record.released.objects {
            self.record.released.objects = true;
            self.outbox.push(Effect::ReleaseObjects(self.record.uid().clone()));
        }

        // A network that cannot be torn down must not keep a disk from its next user.
        if !self.record.released.volumes {
            self.want(Step::TearDownVolumes, || PodAction::TearDownVolumes);
        }
        if !sandboxes_stopped {
            return;
        }
        if !self.record.released.claims {
            self.want(Step::UnprepareClaims, || PodAction::UnprepareClaims);
        }
        if self.record.released.cgroup != Removal::Done && self.want(Step::RemoveCgroup, || PodAction::RemoveCgroup) {
            self.record.released.cgroup = Removal::Begun;
        }
        // Only once the cgroup has gone is no process left that runs under them.
        if !self.record.released.user_ids && self.record.released.cgroup == Removal::Done {
            self.want(Step::ReleaseUserIds, || PodAction::ReleaseUserIds);
        }
        self.garbage_collect_containers();
        let record = &*self.record;
        let unused = record.released.is_complete() && !record.tasks.is_running(&Step::WriteCheckpoint);
        let due = record.is_leaving() && record.observation.is_empty() && record.released.files != Removal::Done;
        if unused && due && self.want(Step::RemoveFiles, || PodAction::RemoveFiles) {
            self.record.released.files = Removal::Begun;
        }
    }

    /// Removes instances that are too old to be asked about, and then the sandboxes that they leave empty.
    pub(super) fn garbage_collect_containers(&mut self) {
        let record = &*self.record;
        let (instances, everything) = (&record.observation.instances, record.sheds_content());
        let may_reclaim = !record.released.awaits_checkpoint || record.is_checkpointed();
        let is_surplus = |instance: &&ContainerInstance| {
            let container_record = record.pod.container(&instance.name).and(record.container_record(&instance.name));
            let ended = instances.iter().filter(|each| each.name == instance.name && exit_of(each).is_some());
            let later = ended.filter(|each| each.attempt > instance.attempt).count();
            let awaited = container_record
                .and_then(|container_record| container_record.created.as_ref())
                .is_some_and(|created| created.id == instance.id);
            match instance.state {
                _ if record.is_live(instance) => false,
                _ if container_record.is_none() && record.runs_from_store() && !everything => false,
                _ if everything || (may_reclaim && record.released.reclaimed.contains(&instance.id)) => true,
                InstanceState::Created => !awaited || record.stopped_sandboxes.contains(&instance.sandbox),
                _ => {
                    let ended = exit_of(instance).and_then(|exit| exit.finished_at).unwrap_or_default();
                    let aged = between(ended, self.outbox.now.wall) >= self.node.settings.dead_container_min_age;
                    aged && (container_record.is_none() || later >= self.node.settings.max_dead_containers.max(1))
                }
            }
        };
        let dead: Vec<_> =
            instances.iter().filter(is_surplus).map(|instance| (instance.name.clone(), instance.id.clone())).collect();
        // The latest sandbox stays, since the next one takes its number from it. But if there will be no next one and
        // it may be in the making, only its removal ends it for certain.
        let is_over = record.lifecycle().is_stopped() && (record.is_final_in_api() || record.pod.is_static());
        let in_doubt = is_over && record.released.saw_unready_sandbox;
        let latest =
            if everything || in_doubt { None } else { record.observation.latest_sandbox().map(|sandbox| &sandbox.id) };
        let is_empty =
            |id: &&SandboxId| Some(*id) != latest && !instances.iter().any(|instance| instance.sandbox == **id);
        let empty: Vec<_> = record.stopped_sandboxes.iter().filter(is_empty).cloned().collect();
        for (name, id) in dead {
            self.want(Step::Remove(name, id.clone()), || PodAction::RemoveContainer(id));
        }
        for id in empty {
            self.want(Step::RemoveSandbox(id.clone()), || PodAction::RemoveSandbox(id));
        }
    }
}
