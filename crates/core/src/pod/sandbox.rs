//! Keeping exactly one sandbox under an active pod.

use keelet_model::{
    ContainerSpec, Role, SandboxId,
    event::Severity,
    observation::{ContainerInstance, Sandbox},
};

use super::{
    PodRecord, PodSync, Wait,
    container_record::{ContainerRecord, Start},
    step::Step,
};
use crate::PodAction;

impl PodRecord {
    /// Whether its containers have done all that they will do.
    pub(super) fn has_finished(&self) -> bool {
        let is_done = |role, container: &ContainerSpec, container_record: &ContainerRecord| {
            container_record.is_done(self.pod.restart_rules(role, container))
        };
        let apps_are_done = self
            .containers()
            .all(|(role, container, container_record)| role != Role::App || is_done(role, container, container_record));
        // An init container that the pod has got past has done its work, whatever the runtime has said of it since.
        let passed = self.sandbox().map_or(0, |sandbox| self.passed_in(sandbox));
        let init_has_failed = self.containers().skip(passed).any(|(role, container, container_record)| {
            role == Role::Init && is_done(role, container, container_record) && !container_record.succeeded()
        });
        apps_are_done || init_has_failed || self.is_stranded()
    }

    /// Whether a run-once pod has lost its sandbox. A new one would start the pod from its first container again.
    fn is_stranded(&self) -> bool {
        let began = |container_record: &ContainerRecord| {
            container_record.latest.is_some()
                || container_record.created.as_ref().is_some_and(|created| created.start != Start::NotAsked)
        };
        self.pod.ends_with_sandbox()
            && self.sandbox().is_none()
            && self.containers().any(|(role, _, each)| matches!(role, Role::Init | Role::App) && began(each))
    }

    /// Compares the sandboxes of a new observation with the last one's. One that lands after the pod's release calls
    /// for another release.
    pub(super) fn follow_sandboxes(&mut self, seen: &[Sandbox]) {
        let known = &self.observation.sandboxes;
        for sandbox in seen {
            let was_ready = known.iter().find(|each| each.id == sandbox.id).map(|each| each.ready);
            self.released.saw_unready_sandbox |= was_ready.is_none() && !sandbox.ready;
            // One that was not ready may have been in the making, and then a stop of it did nothing.
            if was_ready.is_none_or(|was_ready| sandbox.ready && !was_ready) {
                self.released.reopen();
                self.stopped_sandboxes.remove(&sandbox.id);
            }
        }
        let remains = |id: &SandboxId| seen.iter().any(|each| each.id == *id);
        // It can also have landed, and been removed, between two observations.
        if self.released.saw_unready_sandbox && !known.iter().all(|each| remains(&each.id)) {
            self.released.reopen();
        }
        self.stopped_sandboxes.retain(remains);
        self.abandoned_sandboxes.retain(remains);
    }
}

impl PodSync<'_> {
    /// Returns the sandbox that containers can be started in.
    pub(super) fn keep_sandbox(&mut self, provided: bool) -> Option<Sandbox> {
        // A sandbox that is being made is listed as not ready, which must not be taken for dead.
        if self.record.tasks.carry_on(|step| *step == Step::RunSandbox) {
            return None;
        }
        let current = self.record.sandbox().cloned();
        let others_stopped = self.stop_other_sandboxes(current.as_ref());
        if current.is_none() && others_stopped {
            self.create_sandbox(provided);
        }
        if let Some(sandbox) = &current {
            self.announce_resize(&sandbox.id);
        }
        current
    }

    /// The call is only a notice, so it is tried once for each change and holds nothing up.
    fn announce_resize(&mut self, id: &SandboxId) {
        self.record.tasks.carry_on(|step| *step == Step::ResizeSandbox);
        if self.record.provisions.resize_unannounced
            && self.want(Step::ResizeSandbox, || PodAction::ResizeSandbox(id.clone()))
        {
            self.record.provisions.resize_unannounced = false;
        }
    }

    /// Says whether they all have stopped, and given their addresses back.
    fn stop_other_sandboxes(&mut self, current: Option<&Sandbox>) -> bool {
        let is_current = |id| current.is_some_and(|sandbox| sandbox.id == id);
        let stranded: Vec<ContainerInstance> =
            self.record.live_instances().filter(|instance| !is_current(instance.sandbox.clone())).cloned().collect();
        let pod = self.record.pod.clone();
        for instance in &stranded {
            let spec = pod.container(&instance.name);
            let restarts = spec.is_some_and(|(role, container)| !pod.restart_rules(role, container).runs_once());
            self.kill(instance, pod.termination_grace(), restarts, format!("Stopping container {}", instance.name));
        }
        let mut others: Vec<_> = self.record.observation.sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect();
        others.retain(|id| !is_current(id.clone()) && !self.record.stopped_sandboxes.contains(id));
        for id in others.iter().filter(|id| !stranded.iter().any(|instance| instance.sandbox == **id)) {
            self.record.abandoned_sandboxes.insert(id.clone());
            self.want(Step::StopSandbox(id.clone()), || PodAction::StopSandbox(id.clone()));
        }
        others.is_empty() && stranded.is_empty()
    }

    fn create_sandbox(&mut self, provided: bool) {
        if let Some(problem) = self.node.health.network_problem()
            && !self.record.pod.host_network()
        {
            let wait = Wait::Network(problem.to_owned());
            if !self.record.waits.iter().any(|(each, _)| *each == wait) {
                self.event(Severity::Warning, "NetworkNotReady", format!("network is not ready: {problem}"));
            }
            self.wait(wait);
            return;
        }
        if !provided || !self.record.has_volumes_for_sandbox() {
            return;
        }
        // A retry takes the same number, so the runtime refuses it if the first call is still under way.
        let has_run = self.record.container_records.iter().any(|container_record| container_record.latest.is_some());
        let last = self.record.observation.latest_sandbox();
        let attempt = last.map_or(u32::from(has_run), |sandbox| sandbox.attempt.saturating_add(1));
        let context = self.record.sandbox_context();
        if self.want(Step::RunSandbox, || PodAction::RunSandbox { attempt, context }) && has_run {
            self.event(Severity::Normal, "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
        }
    }
}
