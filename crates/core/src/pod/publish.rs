//! Keeping the pod's object in the API server true: its status, its mirror, and its final deletion.

use std::{sync::Arc, time::Duration};

use keelet_model::{
    Pod, Role, api, items,
    node::{ApiPod, ObjectRef},
};

use super::{
    Origin, Pass, Record, Wait,
    life::{Cause, Life, Phase},
    recall::container_statuses,
    slot::Slot,
    status,
    step::Step,
};
use crate::{Moment, Outcome, PodAction};

/// How long a starting pod's status is held back, so that one write can say it all.
const HOLD: Duration = Duration::from_secs(3);
/// The same, once the API server has heard of the start and no container has got further since.
const HOLD_DETAILS: Duration = Duration::from_secs(30);

/// The pod's object in the API server, which for a static pod is its mirror.
pub(crate) struct Remote {
    pub(crate) object: ObjectRef,
    pub(crate) status: Arc<api::PodStatus>,
    /// Tells the watch's echo of an old write from news.
    version: Option<u64>,
    /// What was written to get `status`. The server may have spelt it differently.
    written: Option<Arc<api::PodStatus>>,
    unsynced_since: Option<Moment>,
    /// Someone has asked for its deletion.
    doomed: bool,
    /// It is the mirror of an earlier life. Its deletion may be under way, so it is never written to again.
    pub(crate) outlived: bool,
    finalizers: Vec<String>,
    deleted: bool,
}

impl Remote {
    pub(crate) fn new(object: &ApiPod) -> Self {
        let mut remote = Self {
            object: ObjectRef::of(&object.pod),
            status: Arc::default(),
            version: None,
            written: None,
            unsynced_since: None,
            doomed: false,
            outlived: false,
            finalizers: Vec::new(),
            deleted: false,
        };
        remote.update(&object.pod, &object.status);
        remote
    }

    pub(crate) fn update(&mut self, pod: &Pod, status: &api::PodStatus) {
        self.doomed |= pod.meta().deletion_timestamp.is_some();
        self.finalizers = items(&pod.meta().finalizers).to_vec();
        let version = pod.meta().resource_version.as_deref().and_then(|version| version.parse().ok());
        if self.advance_to(version) && *self.status != *status {
            (self.status, self.written) = (Arc::new(status.clone()), None);
        }
    }

    /// A listing is the truth even if its version is lower: etcd may have been restored.
    pub(crate) fn forget_version(&mut self) {
        self.version = None;
    }

    /// Says whether the version is not an old one. Versions that are not numbers cannot be told apart.
    fn advance_to(&mut self, version: Option<u64>) -> bool {
        let is_old = version.zip(self.version).is_some_and(|(new, known)| new < known);
        if !is_old {
            self.version = version;
        }
        !is_old
    }

    fn holds(&self, status: &Arc<api::PodStatus>) -> bool {
        self.status == *status || self.written.as_ref() == Some(status)
    }
}

impl Record {
    /// Whether the API server has been told all that there is to tell.
    pub(crate) fn is_reported(&self) -> bool {
        let (Some(remote), Some(status)) = (&self.remote, &self.status) else { return self.remote.is_none() };
        !self.status_is_stale && remote.holds(status)
    }

    pub(super) fn status_written(&mut self, object: &ObjectRef, sent: Arc<api::PodStatus>, outcome: Outcome) {
        let Some(remote) = self.remote.as_mut().filter(|remote| remote.object == *object) else { return };
        match outcome {
            Outcome::Written { status, resource_version } => {
                if remote.advance_to(resource_version.parse().ok()) {
                    remote.status = if *status == *sent { sent.clone() } else { Arc::new(*status) };
                    remote.written = Some(sent);
                }
                remote.unsynced_since = None;
            }
            // The watch will say what became of the pod.
            _ => self.remote = None,
        }
    }

    pub(super) fn object_deleted(&mut self, object: &ObjectRef) {
        self.remote.iter_mut().filter(|remote| remote.object == *object).for_each(|remote| remote.deleted = true);
    }

    /// Whether the pod's own object has a final phase, so that the scheduler no longer counts it.
    pub(super) fn is_final_in_api(&self) -> bool {
        (self.remote.as_ref()).is_some_and(|it| Phase::final_of(&it.status).is_some() && it.object.uid == *self.uid())
    }

    /// What the server takes for final cannot be undone, so a static pod that runs again needs a new mirror.
    fn has_outlived_mirror(&self) -> bool {
        let Some(mirror) = self.remote.as_ref().filter(|remote| remote.object.uid != *self.uid()) else { return false };
        let is_revived = |(role, spec, slot): (Role, &api::Container, &Slot)| {
            role == Role::App && slot.live().is_some() && self.sealed_status(role, &spec.name).is_some()
        };
        let is_judged = self.sight.seen && !matches!(self.life, Life::Unclaimed | Life::Arrived { .. });
        is_judged
            && (Phase::final_of(&mirror.status).is_some_and(|theirs| theirs != self.phase())
                || (self.life == Life::Active && self.containers().any(is_revived)))
    }

    /// A final status that another agent wrote is left as it is.
    fn status_is_frozen(&self) -> bool {
        let runs = |status: &api::ContainerStatus| status.state.as_ref().is_some_and(|state| state.running.is_some());
        matches!(self.life.cause(), Some(Cause::Reported(_)))
            && self.remote.as_ref().is_some_and(|remote| {
                // A write that lands late can take the final phase away again.
                Phase::final_of(&remote.status).is_some() && !container_statuses(&remote.status).any(runs)
            })
    }
}

impl Pass<'_> {
    pub(super) fn publish(&mut self) {
        self.refresh_status();
        self.name_gate_waits();
        let outlived = self.record.has_outlived_mirror();
        self.record.remote.iter_mut().for_each(|remote| remote.outlived |= outlived);
        let Some(remote) = &self.record.remote else { return self.create_mirror() };
        let record = &*self.record;
        let is_done = record.life.is_stopped() && record.released.is_complete();
        let delete = if remote.object.uid == *record.uid() {
            // The final phase is written first: controllers count on seeing it.
            remote.doomed && is_done && record.is_reported()
        } else if remote.outlived {
            true
        } else if record.origin == Origin::Wanted {
            remote.doomed
        } else {
            record.life.is_stopped() && (record.is_reported() || record.origin != Origin::Withdrawn)
        };
        if !delete {
            self.write_status();
        } else if !remote.deleted {
            let object = remote.object.clone();
            self.want(Step::DeleteObject, || PodAction::DeleteObject(object));
        } else if !remote.finalizers.is_empty() {
            self.wait(Wait::Finalizers(remote.finalizers.join(", ")));
        }
    }

    fn refresh_status(&mut self) {
        let record = &*self.record;
        let has_news = record.sight.seen && !matches!(record.life, Life::Unclaimed);
        if !record.status_is_stale || !(has_news || record.status_is_frozen()) {
            return;
        }
        let theirs = record.remote.as_ref().map(|remote| &remote.status);
        let status = match theirs.filter(|_| record.status_is_frozen()) {
            Some(theirs) => theirs.clone(),
            None => {
                let ours = status::build(record, &self.node, self.agenda.now);
                // Most of the time all three are equal, and share one copy.
                let same = theirs.into_iter().chain(&record.status).find(|each| ***each == ours);
                same.cloned().unwrap_or_else(|| Arc::new(ours))
            }
        };
        (self.record.status, self.record.status_is_stale) = (Some(status), false);
        self.note_milestones();
    }

    fn name_gate_waits(&mut self) {
        self.waits.retain(|(wait, _)| !matches!(wait, Wait::ReadinessGate(_)));
        let (Life::Active, Some(status)) = (&self.record.life, self.record.status.clone()) else { return };
        let pod = self.record.pod.clone();
        for gate in items(&pod.spec().readiness_gates) {
            if !status::is_true(&status, &gate.condition_type) {
                self.wait(Wait::ReadinessGate(gate.condition_type.clone()));
            }
        }
    }

    fn write_status(&mut self) {
        let record = &mut *self.record;
        if record.tasks.carry_on(|step| *step == Step::WriteStatus) || record.status_is_stale {
            return;
        }
        let (Some(remote), Some(new)) = (&mut record.remote, record.status.clone()) else { return };
        // A start time tells the next agent that the pod was admitted.
        if remote.holds(&new) || matches!(record.life, Life::Arrived { .. }) {
            remote.unsynced_since = None;
            return;
        }
        let since = *remote.unsynced_since.get_or_insert(self.agenda.moment());
        let (object, old) = (remote.object.clone(), remote.status.clone());
        let advancing = |step: &Step| {
            use Step::*;
            matches!(
                step,
                EnsureCgroup | SetUpVolume(_) | RunSandbox | FindImage(_) | Create(..) | Start(..) | Inspect | Remember
            )
        };
        let is_pending = |status: &api::PodStatus| status.phase.as_deref().is_none_or(|phase| phase == "Pending");
        if record.life == Life::Active && is_pending(&old) && is_pending(&new) && record.tasks.any_running(advancing) {
            let states = |status| container_statuses(status).map(|each| &each.state);
            let hold = if states(&old).eq(states(&new)) { HOLD_DETAILS } else { HOLD };
            if !self.agenda.reached(since + hold) {
                return;
            }
        }
        self.want(Step::WriteStatus, || PodAction::WriteStatus { object, old, new });
    }

    fn create_mirror(&mut self) {
        let wanted = self.record.pod.is_static() && self.record.origin == Origin::Wanted;
        let Some(node) = self.node.object.filter(|_| wanted && self.node.api_listed) else { return };
        if !self.node.mirror_taken {
            self.want(Step::CreateMirror, || PodAction::CreateMirror { node_uid: node.uid.clone() });
        }
    }
}
