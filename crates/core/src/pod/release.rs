//! Giving back what a pod held, and collecting what is left of its dead containers.

use keelet_model::{
    SandboxId, items,
    observation::{Run, RunState},
};

use super::{Origin, Pass, Record, life::Cause, record::Provisions, slot::exit_of, step::Step};
use crate::{PodAction, time::between};

/// What is known to be gone. After a restart nothing is, so each removal runs once more.
#[derive(Default)]
pub(crate) struct Released {
    pub(crate) volumes: bool,
    pub(crate) claims: bool,
    pub(super) cgroup: Removal,
    pub(super) files: Removal,
    /// A sandbox was first seen as not ready, so it may have been in the making.
    pub(super) saw_unready_sandbox: bool,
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
    /// One that has fallen due again since it began has proved nothing.
    pub(super) fn succeed(&mut self) {
        if *self == Self::Begun {
            *self = Self::Done;
        }
    }
}

impl Released {
    /// A sandbox has appeared, which makes its cgroup and log folder anew.
    pub(super) fn reopen(&mut self) {
        (self.cgroup, self.files) = (Removal::Due, Removal::Due);
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.volumes && self.claims && self.cgroup == Removal::Done
    }
}

impl Record {
    /// The sandboxes that may hold a process or an address.
    pub(crate) fn open_sandboxes(&self) -> impl Iterator<Item = &SandboxId> {
        self.observation.sandboxes.iter().map(|sandbox| &sandbox.id).filter(|id| !self.stopped_sandboxes.contains(id))
    }

    /// Whether it is ending and no source has it, so that nothing of it is to be kept.
    pub(crate) fn is_leaving(&self) -> bool {
        self.origin != Origin::Wanted && self.life.ending().is_some()
    }

    /// Whether nothing of the pod is left on the node.
    pub(crate) fn is_erased(&self) -> bool {
        self.is_leaving() && self.sight.current && self.observation.is_empty() && self.released.files == Removal::Done
    }

    /// An evicted pod's writable layers and logs may be what the node is short of.
    fn sheds_content(&self) -> bool {
        let evicted = matches!(self.life.cause(), Some(Cause::Condemned(verdict)) if verdict.reason == "Evicted");
        self.is_leaving() || (evicted && self.released.is_complete())
    }
}

impl Pass<'_> {
    pub(super) fn release(&mut self) {
        let record = &*self.record;
        let providing = |step: &Step| matches!(step, Step::SetUpVolume(_) | Step::PrepareClaims | Step::EnsureCgroup);
        if !record.life.is_stopped() || record.live_runs().next().is_some() || record.tasks.any_running(providing) {
            return;
        }
        self.placer.release(record.uid());
        let sandboxes_stopped = record.open_sandboxes().next().is_none() && !record.tasks.is_running(&Step::RunSandbox);
        // A pod that was found on the node has no spec to say that it had no claims.
        let spec_known = matches!(record.origin, Origin::Wanted | Origin::Withdrawn);
        self.record.released.claims |= spec_known && items(&self.record.pod.spec().resource_claims).is_empty();
        self.record.provisions = Provisions::default();

        // A network that cannot be torn down must not keep a disk from its next user.
        if !self.record.released.volumes {
            self.want(Step::TearDownVolumes, || PodAction::TearDownVolumes);
        }
        if !self.record.released.claims {
            self.want(Step::UnprepareClaims, || PodAction::UnprepareClaims);
        }
        if !sandboxes_stopped {
            return;
        }
        if self.record.released.cgroup != Removal::Done && self.want(Step::RemoveCgroup, || PodAction::RemoveCgroup) {
            self.record.released.cgroup = Removal::Begun;
        }
        self.remove_dead_runs();
        let record = &*self.record;
        let unused = record.released.is_complete() && !record.tasks.is_running(&Step::Remember);
        let due = record.is_leaving() && record.observation.is_empty() && record.released.files != Removal::Done;
        if unused && due && self.want(Step::RemoveFiles, || PodAction::RemoveFiles) {
            self.record.released.files = Removal::Begun;
        }
    }

    /// Removes runs that are too old to be asked about, and then the sandboxes that they leave empty.
    pub(super) fn remove_dead_runs(&mut self) {
        let record = &*self.record;
        let (runs, everything) = (&record.observation.runs, record.sheds_content());
        let is_surplus = |run: &&Run| {
            let slot = record.pod.container(&run.name).and(record.slot(&run.name));
            let ended = runs.iter().filter(|each| each.name == run.name && exit_of(each).is_some());
            let later = ended.filter(|each| each.attempt > run.attempt).count();
            let awaited = slot.and_then(|slot| slot.created.as_ref()).is_some_and(|created| created.id == run.id);
            match run.state {
                _ if record.is_live(run) => false,
                _ if everything => true,
                RunState::Created => !awaited || record.stopped_sandboxes.contains(&run.sandbox),
                _ => {
                    let ended = exit_of(run).and_then(|exit| exit.finished_at).unwrap_or_default();
                    let aged = between(ended, self.agenda.now.wall) >= self.node.settings.dead_run_min_age;
                    aged && (slot.is_none() || later >= self.node.settings.dead_runs_kept.max(1))
                }
            }
        };
        let dead: Vec<_> = runs.iter().filter(is_surplus).map(|run| (run.name.clone(), run.id.clone())).collect();
        // The latest sandbox stays, since the next one takes its number from it. But if there will be no next one and
        // it may be in the making, only its removal ends it for certain.
        let is_over = record.life.is_stopped() && (record.is_final_in_api() || record.pod.is_static());
        let in_doubt = is_over && record.released.saw_unready_sandbox;
        let latest = record.observation.latest_sandbox().map(|sandbox| &sandbox.id);
        let latest = latest.filter(|_| !everything && !in_doubt);
        let is_empty = |id: &&SandboxId| Some(*id) != latest && !runs.iter().any(|run| run.sandbox == **id);
        let empty: Vec<_> = record.stopped_sandboxes.iter().filter(is_empty).cloned().collect();
        for (name, id) in dead {
            self.want(Step::Remove(name, id.clone()), || PodAction::RemoveContainer(id));
        }
        for id in empty {
            self.want(Step::RemoveSandbox(id.clone()), || PodAction::RemoveSandbox(id));
        }
    }
}
