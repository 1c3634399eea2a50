//! The promises about when a container runs again.

use keelet_model::{ContainerId, ContainerSpec, Pod, RestartPolicy, Role, SandboxId, observation::InstanceState};

use super::{Case, Past, Promise};
use crate::{
    Sim,
    spec::{self, RESTART_ALL},
    world::runtime::Container,
};

impl Case {
    /// A resize that asks for a restart gets one whatever the container's policy, as with the kubelet.
    pub(crate) fn grant_run(&mut self, container: &str) {
        self.pasts.entry(container.to_owned()).or_default().granted += 1;
    }
    /// Notes a new run of the container. Returns whether it is allowed, and how many came before it.
    pub(super) fn count_run(
        &mut self,
        pod: &Pod,
        role: Role,
        container: &ContainerSpec,
        (sandbox, id): (&SandboxId, &ContainerId),
    ) -> (bool, u64) {
        let past = self.pasts.entry(container.name.clone()).or_default();
        let is_moved = past.sandbox.as_ref().is_some_and(|earlier| earlier != sandbox);
        let outlasts_sandbox = pod.restart_policy() != RestartPolicy::Never
            || pod.containers().any(|(role, each)| role != Role::Sidecar && each.restart_policy.is_some())
            || pod.containers().any(|(_, each)| each.restart_policy_rules.is_some());
        past.granted += u64::from(role == Role::Init && is_moved && past.succeeded && outlasts_sandbox);
        // With the runtime's record gone, the checkpoint lost and the API server not told, nothing says that it ran.
        let traceless = (self.pruned || self.written_off) && self.checkpoint_lost && past.unreported;
        let may_run = match (role, spec::policy(pod, role, container)) {
            _ if self.reborn || traceless => true,
            (Role::App, _) if self.reimaged => true,
            (Role::Ephemeral, _) => past.runs == 0,
            (_, RestartPolicy::Never) => past.runs <= past.granted + self.restarts_of_all,
            // An exit is no success if it was pruned unseen, or came just as the node set out to replace the run.
            (Role::App, RestartPolicy::OnFailure) => !past.succeeded || self.pruned || self.may_be_stopped,
            _ => true,
        };
        // A run that left no trace does not count against what a rule allows later.
        past.granted += u64::from(traceless);
        let earlier_runs = past.runs;
        self.starts += 1;
        *past = Past {
            runs: earlier_runs + 1,
            granted: past.granted,
            started_as: self.starts,
            sandbox: Some(sandbox.clone()),
            id: Some(id.clone()),
            ..Past::default()
        };
        (may_run, earlier_runs)
    }
}

impl Sim {
    pub(crate) fn judge_exit(&mut self, id: &ContainerId, code: i32) {
        let Some(Container { pod, instance, .. }) = self.runtime.container(id) else { return };
        let case = self.referee.case(pod.uid());
        let past = case.pasts.entry(instance.name.clone()).or_default();
        past.succeeded = code == 0;
        match pod.container(&instance.name).and_then(|(_, container)| spec::action(container, code)) {
            Some(RESTART_ALL) => {
                // A runtime that has lost track of the container never learns the code.
                past.restarted_all_at = (instance.state == InstanceState::Running).then_some(case.starts);
                case.restarts_of_all += 1;
                case.may_be_stopped = true;
            }
            Some(_) => past.granted += 1,
            None => {}
        }
    }

    /// A container is about to run again. If its last exit restarted all, nothing from before that may be running, and
    /// the init containers before it must have run since.
    pub(super) fn judge_restart_of_all(&mut self, pod: &Pod, name: &str) {
        let Some(case) = self.referee.cases.get(pod.uid()).filter(|case| !case.pruned && !case.reborn) else { return };
        let Some(at) = case.pasts.get(name).and_then(|past| past.restarted_all_at) else { return };
        let is_old = |name: &str| case.pasts.get(name).is_some_and(|past| past.started_as <= at);
        let runs = |name: &str| self.runtime.processes_of(pod.uid()).any(|each| each.instance.name == name);
        let mut before = pod.containers().take_while(|(_, each)| each.name != name);
        let mut others = pod.containers().filter(|(role, each)| *role != Role::Ephemeral && each.name != name);
        let skipped = before.any(|(role, each)| role == Role::Init && is_old(&each.name));
        let spared = others.any(|(_, each)| runs(&each.name) && is_old(&each.name));
        self.require(!skipped && !spared, Promise::AllRestartTogether, pod, format_args!("{name} restarts by itself"));
    }
}
