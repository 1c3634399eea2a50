//! Reading the API objects that a pod's operations need, as steps of their own.
//!
//! The core carries what a read yields to the operation that needs it, and never looks inside.

use std::time::Duration;

use keelet_model::{
    Pod,
    launch::{EnvSources, RegistryLogin, SandboxContext},
    references,
};

use super::{
    PodRecord, PodSync,
    step::{ImageUse, Step},
};
use crate::{Moment, Outcome, PodAction};

/// What a read yields is as a rule used at once. After this long it is read again.
const READ_LIFETIME: Duration = Duration::from_secs(10);

/// What a read has yielded, until its operation starts.
pub(crate) struct FinishedRead {
    step: Step,
    outcome: Outcome,
    at: Moment,
}

/// Whether a restart of one of its containers would read a ConfigMap or a Secret.
fn restart_reads_objects(pod: &Pod) -> bool {
    let has_variables_from_objects =
        pod.containers().any(|(_, container)| !references::of_variables(container).is_empty());
    has_variables_from_objects || references::pull_secrets(pod).next().is_some()
}

impl PodRecord {
    pub(super) fn finish_read(&mut self, step: Step, outcome: Outcome, at: Moment) {
        self.provisions.reads.push(FinishedRead { step, outcome, at });
    }

    /// It is complete once the pod has been provided for and has its volumes.
    pub(super) fn sandbox_context(&self) -> SandboxContext {
        let provisions = &self.provisions;
        let mut volume_groups: Vec<_> = provisions.volumes.iter().filter_map(|(_, volume)| volume.group()).collect();
        volume_groups.sort_unstable();
        volume_groups.dedup();
        SandboxContext {
            runtime_handler: provisions.runtime_handler.clone().unwrap_or_default(),
            id_range: provisions.id_range,
            volume_groups,
        }
    }
}

impl PodSync<'_> {
    /// Says whether the pod's runtime handler is known. A sandbox shows its own, so a running pod needs no RuntimeClass.
    pub(super) fn resolve_runtime_handler(&mut self) -> bool {
        if self.record.provisions.runtime_handler.is_none() {
            let has_class = self.record.pod.spec().runtime_class_name.as_ref().is_some_and(|class| !class.is_empty());
            let shown = self.record.sandbox().map(|sandbox| sandbox.runtime_handler.clone()).unwrap_or_default();
            if has_class && shown.is_empty() {
                self.want(Step::ReadRuntimeClass, || PodAction::ReadRuntimeClass);
            } else {
                self.record.provisions.runtime_handler = Some(if has_class { shown } else { String::new() });
            }
        }
        self.record.provisions.runtime_handler.is_some()
    }

    /// What the container's variables come from, once `create` can start with it.
    pub(super) fn take_env_sources(&mut self, container: &str, create: &Step) -> Option<EnvSources> {
        let action = PodAction::ReadEnvSources { container: container.to_owned() };
        match self.take_read(Step::ReadEnvSources(container.to_owned()), action, create)? {
            Outcome::EnvSources(sources) => Some(*sources),
            _ => None,
        }
    }

    /// The logins to try, once the pull can start with them.
    pub(super) fn take_logins(&mut self, image_use: &ImageUse) -> Option<Vec<RegistryLogin>> {
        let action = PodAction::FindLogins(image_use.reference.clone());
        match self.take_read(Step::FindLogins(image_use.clone()), action, &Step::PullImage(image_use.clone()))? {
            Outcome::Logins(found) => {
                self.record.history.unusable_secrets = found.unusable_secrets;
                Some(found.logins)
            }
            _ => None,
        }
    }

    /// Every try of `consumer` gets a read of its own, which is made only when that try is due.
    pub(super) fn take_read(&mut self, read: Step, action: PodAction, consumer: &Step) -> Option<Outcome> {
        if self.record.tasks.keep_until_due(consumer, self.outbox) {
            return None;
        }
        let (reads, now) = (&mut self.record.provisions.reads, self.outbox.moment());
        reads.retain(|finished| now.since(finished.at) < READ_LIFETIME);
        let Some(index) = reads.iter().position(|finished| finished.step == read) else {
            self.want(read, || action);
            return None;
        };
        let outcome = reads.remove(index).outcome;
        reads.shrink_to_fit();
        Some(outcome)
    }

    /// Drops what the read has yielded, or is about to.
    pub(super) fn forget_read(&mut self, read: &Step) {
        self.record.provisions.reads.retain(|finished| finished.step != *read);
        if self.record.tasks.is_running(read) {
            self.record.tasks.abort(read, self.outbox);
        }
    }

    /// Has the objects that a restart would read kept at hand, in case the API server is away by then. It matters for
    /// a pod that an earlier agent started, whose objects this one has had no reason to read.
    pub(super) fn watch_objects(&mut self) {
        let record = &*self.record;
        if record.provisions.objects_watched
            || !record.lifecycle().is_active()
            || record.live_instances().next().is_none()
        {
            return;
        }
        if record.pod.is_static() || !restart_reads_objects(&record.pod) {
            self.record.provisions.objects_watched = true;
        } else if self.outbox.due_or_wake_at(record.provisions.refresh_from) {
            self.want(Step::WatchObjects, || PodAction::WatchObjects);
        }
    }
}
