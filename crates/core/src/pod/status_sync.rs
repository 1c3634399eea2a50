//! Keeping the pod's object in the API server true: its status, its mirror, and its final deletion.

use std::{sync::Arc, time::Duration};

use keelet_model::{
    ContainerSpec, Pod, Role, api, items,
    node::{ApiPod, ObjectRef},
};

use super::{
    Origin, PodRecord, PodSync, Wait,
    container_record::ContainerRecord,
    lifecycle::{Cause, Lifecycle, Phase},
    recover::container_statuses,
    status,
    step::Step,
};
use crate::{Moment, Outcome, PodAction};

/// How long a starting or stopping pod's status is held back, so that one write can say it all.
const HOLD: Duration = Duration::from_secs(3);
/// The same, once the API server has heard of the start and no container has got further since.
const HOLD_DETAILS: Duration = Duration::from_secs(30);

/// An object that the watch still has this long after its deletion is deleted again. An API server that has just started
/// answers a node with NotFound for a pod that its admission has not listed yet.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);

/// The pod's object in the API server, which for a static pod is its mirror.
pub(crate) struct ApiObject {
    pub(crate) object: ObjectRef,
    pub(crate) status: Arc<api::PodStatus>,
    /// Tells the watch's echo of an old write from news.
    version: Option<u64>,
    /// What was written to get `status`. The server may have spelt it differently.
    written: Option<Arc<api::PodStatus>>,
    unsynced_since: Option<Moment>,
    /// Someone has asked for its deletion.
    deletion_requested: bool,
    grace_is_over: bool,
    /// It is the mirror of an earlier life. Its deletion may be under way, so it is never written to again.
    pub(crate) outlived: bool,
    finalizers: Vec<String>,
    /// When the server last said that it had deleted it.
    deleted_at: Option<Moment>,
}

impl ApiObject {
    pub(crate) fn new(object: &ApiPod) -> Self {
        let mut api_object = Self {
            object: ObjectRef::of(&object.pod),
            status: Arc::default(),
            version: None,
            written: None,
            unsynced_since: None,
            deletion_requested: false,
            grace_is_over: false,
            outlived: false,
            finalizers: Vec::new(),
            deleted_at: None,
        };
        api_object.update(&object.pod, &object.status);
        api_object
    }

    pub(crate) fn update(&mut self, pod: &Pod, status: &api::PodStatus) {
        self.deletion_requested |= pod.meta().deletion_timestamp.is_some();
        self.grace_is_over |= pod.meta().deletion_grace_period_seconds == Some(0);
        self.finalizers = items(&pod.meta().finalizers).to_vec();
        let version = pod.meta().resource_version.as_deref().and_then(|version| version.parse().ok());
        if self.advance_to(version) && *self.status != *status {
            self.status = Arc::new(status.clone());
            self.written = None;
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

    /// Whether a deletion has taken effect, and only finalizers keep the object.
    fn is_held_by_finalizers(&self) -> bool {
        self.deleted_at.is_some() && self.grace_is_over && !self.finalizers.is_empty()
    }

    fn holds(&self, status: &Arc<api::PodStatus>) -> bool {
        Arc::ptr_eq(&self.status, status) || self.status == *status || self.written.as_ref() == Some(status)
    }
}

impl PodRecord {
    /// Whether the API server has been told all that there is to tell.
    pub(crate) fn is_reported(&self) -> bool {
        let (Some(api_object), Some(status)) = (&self.api_object, &self.status) else {
            return self.api_object.is_none();
        };
        !self.status_is_stale && api_object.holds(status)
    }

    pub(super) fn status_written(&mut self, object: &ObjectRef, sent: Arc<api::PodStatus>, outcome: Outcome) {
        let Some(api_object) = self.api_object.as_mut().filter(|api_object| api_object.object == *object) else {
            return;
        };
        match outcome {
            Outcome::Written { status, resource_version } => {
                if api_object.advance_to(resource_version.parse().ok()) {
                    api_object.status = if *status == *sent { sent.clone() } else { Arc::new(*status) };
                    api_object.written = Some(sent);
                }
                api_object.unsynced_since = None;
            }
            // The watch will say what became of the pod.
            _ => self.api_object = None,
        }
    }

    pub(super) fn object_deleted(&mut self, object: &ObjectRef, now: Moment) {
        if let Some(api_object) = &mut self.api_object
            && api_object.object == *object
        {
            api_object.deleted_at = Some(now);
        }
    }

    /// Whether the pod's own object has a final phase, so that the scheduler no longer counts it.
    pub(crate) fn is_final_in_api(&self) -> bool {
        (self.api_object.as_ref())
            .is_some_and(|it| Phase::final_of(&it.status).is_some() && it.object.uid == *self.uid())
    }

    /// What the server takes for final cannot be undone, so a static pod that runs again needs a new mirror.
    fn has_outlived_mirror(&self) -> bool {
        let Some(mirror) = self.api_object.as_ref().filter(|api_object| api_object.object.uid != *self.uid()) else {
            return false;
        };
        let is_revived = |(role, spec, container_record): (Role, &ContainerSpec, &ContainerRecord)| {
            role == Role::App && container_record.live().is_some() && self.sealed_status(role, spec).is_some()
        };
        let is_past_admission =
            self.freshness.seen && !matches!(self.lifecycle(), Lifecycle::Unclaimed | Lifecycle::Arrived { .. });
        is_past_admission
            && (Phase::final_of(&mirror.status).is_some_and(|theirs| theirs != self.phase())
                || (self.lifecycle().is_active() && self.containers().any(is_revived)))
    }

    /// A final status that another agent wrote is left as it is.
    fn status_is_frozen(&self) -> bool {
        let runs = |status: &api::ContainerStatus| status.state.as_ref().is_some_and(|state| state.running.is_some());
        matches!(self.lifecycle().cause(), Some(Cause::Reported(_)))
            && self.api_object.as_ref().is_some_and(|api_object| {
                // A write that lands late can take the final phase away again.
                Phase::final_of(&api_object.status).is_some() && !container_statuses(&api_object.status).any(runs)
            })
    }
}

/// How long `new` may wait for the pod to get further.
fn hold_while_starting(old: &api::PodStatus, new: &api::PodStatus) -> Duration {
    let progress = |status| container_statuses(status).map(|each| (&each.state, each.ready));
    let is_unchanged = progress(old).eq(progress(new));
    let is_down = |status| !status::is_true(status, "Ready") && !status::is_true(status, "PodReadyToStartContainers");
    if Phase::is_pending_in(old) && Phase::is_pending_in(new) {
        if is_unchanged { HOLD_DETAILS } else { HOLD }
    } else if is_unchanged && is_down(old) && old.phase == new.phase {
        // It has a new sandbox, as every pod does after a reboot.
        HOLD
    } else {
        Duration::ZERO
    }
}

fn without_generations(status: &api::PodStatus) -> api::PodStatus {
    let mut status = api::PodStatus { observed_generation: None, ..status.clone() };
    for condition in status.conditions.iter_mut().flatten() {
        condition.observed_generation = None;
    }
    status
}

impl PodSync<'_> {
    pub(super) fn sync_status(&mut self) {
        self.refresh_status();
        self.name_gate_waits();
        if self.record.has_outlived_mirror()
            && let Some(mirror) = &mut self.record.api_object
        {
            mirror.outlived = true;
        }
        let Some(api_object) = &self.record.api_object else { return self.create_mirror() };
        let record = &*self.record;
        let is_done = record.lifecycle().is_stopped() && record.released.is_complete();
        let delete = if api_object.object.uid == *record.uid() {
            // The final phase is written first: controllers count on seeing it.
            api_object.deletion_requested && is_done && record.is_reported()
        } else if api_object.outlived {
            true
        } else if record.origin == Origin::Wanted {
            api_object.deletion_requested
        } else {
            record.lifecycle().is_stopped() && (record.is_reported() || record.origin != Origin::Withdrawn)
        };
        if !delete {
            self.write_status();
        } else if api_object.is_held_by_finalizers() {
            self.wait(Wait::Finalizers(api_object.finalizers.join(", ")));
        } else if api_object.deleted_at.is_none_or(|at| self.outbox.due_or_wake_at(at + CONFIRMATION_TIMEOUT)) {
            let object = api_object.object.clone();
            self.want(Step::DeleteObject, || PodAction::DeleteObject(object));
        }
    }

    fn refresh_status(&mut self) {
        if self.record.status_is_stale
            && let Some(status) = self.rebuild_status()
        {
            self.record.status = Some(status);
            self.record.status_is_stale = false;
            self.note_milestones();
        }
    }

    /// `None` while too little is known of the pod to say anything.
    fn rebuild_status(&self) -> Option<Arc<api::PodStatus>> {
        let record = &*self.record;
        let theirs = record.api_object.as_ref().map(|api_object| &api_object.status);
        if record.status_is_frozen() {
            return theirs.cloned();
        }
        if !record.freshness.seen || record.lifecycle().is_unclaimed() {
            return None;
        }
        let ours = status::build(record, &self.node, self.placer, self.outbox.now);
        // Most of the time all three are equal, and share one copy.
        let same = theirs.into_iter().chain(&record.status).find(|each| ***each == ours);
        Some(same.cloned().unwrap_or_else(|| Arc::new(ours)))
    }

    /// The cached status and its rebuild, if they differ.
    pub(crate) fn audit_status(&self) -> Option<[api::PodStatus; 2]> {
        let cached = self.record.status.as_ref()?;
        let rebuilt = self.rebuild_status()?;
        (*cached != rebuilt).then(|| [(**cached).clone(), (*rebuilt).clone()])
    }

    fn name_gate_waits(&mut self) {
        self.waits.retain(|(wait, _)| !matches!(wait, Wait::ReadinessGate(_)));
        let (Lifecycle::Active, Some(status)) = (self.record.lifecycle(), self.record.status.clone()) else { return };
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
        // A status cannot tell of every mark, so the next agent must find them in the checkpoint.
        if record.lifecycle().is_active() && !record.marks_are_checkpointed() {
            return;
        }
        let is_unadmitted = match record.lifecycle() {
            Lifecycle::Arrived { .. } => true,
            lifecycle => matches!(lifecycle.cause(), Some(Cause::Rejected(_))),
        };
        let (Some(api_object), Some(new)) = (&mut record.api_object, record.status.clone()) else { return };
        // The next agent takes a start time in an open phase as proof that the pod was admitted.
        if api_object.holds(&new) || (is_unadmitted && Phase::final_of(&new).is_none()) {
            api_object.unsynced_since = None;
            return;
        }
        let since = *api_object.unsynced_since.get_or_insert(self.outbox.moment());
        let (object, old) = (api_object.object.clone(), api_object.status.clone());
        let advancing = |step: &Step| {
            use Step::*;
            matches!(
                step,
                EnsureCgroup
                    | SetUpVolume(_)
                    | AllocateUserIds
                    | ReadRuntimeClass
                    | RunSandbox
                    | ReadEnvSources(_)
                    | FindImage(_)
                    | Create(..)
                    | Start(..)
                    | Inspect
                    | WriteCheckpoint
            )
        };

        let hold = match record.lifecycle() {
            Lifecycle::Active if record.tasks.any_running(advancing) => hold_while_starting(&old, &new),
            // A deletion begins a new generation, and most containers end a moment later.
            Lifecycle::Stopping(_) if without_generations(&old) == without_generations(&new) => HOLD,
            _ => Duration::ZERO,
        };
        if !self.outbox.due_or_wake_at(since + hold) {
            return;
        }
        self.want(Step::WriteStatus, || PodAction::WriteStatus { object, old, new });
    }

    fn create_mirror(&mut self) {
        let wanted = self.record.pod.is_static() && self.record.origin == Origin::Wanted;
        let Some(node) = self.node.object else { return };
        if wanted && self.node.api_listed && !self.node.mirror_taken {
            self.want(Step::CreateMirror, || PodAction::CreateMirror { node_uid: node.uid.clone() });
        }
    }
}
