//! What is known of one container of the spec, across its instances.
//!
//! The runtime forgets instances when someone prunes it. A container record does not, so an instance that is gone
//! still counts as having run.

use std::time::Duration;

use keelet_model::{
    AfterExit, ContainerId, RestartRules, SandboxId, WaitingReason, api,
    launch::Placement,
    observation::{ContainerInstance, Exit, InstanceState, StopSpec},
};

use super::{probes::Probes, pull_ahead::PullAhead};
use crate::{
    Moment, Now,
    time::{between, doubled},
};

pub(super) const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
/// An instance that lasts this long is forgiven the crashes before it.
const HEALTHY_RUN: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct ContainerRecord {
    pub(crate) name: String,
    /// The latest instance that started, or is taken to have.
    pub(crate) latest: Option<Box<ContainerInstance>>,
    /// The one before it. It has ended.
    pub(crate) previous: Option<Box<ContainerInstance>>,
    /// The next instance, if it exists and has not been seen to start.
    pub(crate) created: Option<Created>,
    /// The node stopped `latest` in order to start it again, so its exit code decides nothing.
    pub(crate) replacing: bool,
    /// The attempt up to which its instances date from before a restart of all containers, and so no longer count.
    pub(crate) superseded: Option<u32>,
    /// The attempt whose exit was last put among the pod's incidents.
    pub(crate) noted_exit: Option<u32>,
    /// The attempt that ended with its sandbox while no agent ran, as in a reboot. That is no crash.
    pub(crate) interrupted: Option<u32>,
    /// The end of the back-off that follows `latest`, once it has been worked out.
    pub(crate) restart_at: Option<Moment>,
    /// The instance whose `postStart` hook has yet to succeed.
    pub(crate) post_start: Option<ContainerId>,
    /// Why the next instance has not started.
    pub(crate) waiting: Option<Waiting>,
    pub(crate) pull_ahead: PullAhead,
    pub(crate) probes: Probes,
    /// The resources and CPUs that the runtime was last given for it.
    pub(crate) actuated: Option<api::ResourceRequirements>,
    pub(crate) placement: Option<Placement>,
    /// The pod's own resources at that time, from which it has the limits that it does not set.
    pub(crate) actuated_pod_level: Option<Box<api::ResourceRequirements>>,
    /// `actuated` is known to be what the container has: no create or resize has gone unanswered since.
    pub(crate) resources_confirmed: bool,
}

/// The bounds of the wait after a crash, which doubles from one to the other.
#[derive(Clone, Copy)]
pub(crate) struct BackOff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

/// What the status says of a container that is not running yet.
pub(crate) struct Waiting {
    pub(crate) reason: WaitingReason,
    pub(crate) message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Created {
    pub(crate) id: ContainerId,
    pub(crate) sandbox: SandboxId,
    pub(crate) attempt: u32,
    pub(crate) start: Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    NotAsked,
    /// The start has been asked for, or is about to be. The runtime has been up since, so its word on it is reliable.
    Asked,
    /// The process may have run though the runtime says "created": one that dies during a start can forget it.
    InDoubt,
}

/// How an instance is reported when the runtime cannot say how it ended.
pub(crate) fn unknown_exit() -> Exit {
    Exit {
        code: 137,
        reason: "ContainerStatusUnknown".into(),
        message: "The container could not be located when the pod was terminated".into(),
        finished_at: None,
    }
}

/// An instance that is known from somewhere other than the runtime.
pub(crate) fn recovered_instance(
    name: &str,
    id: ContainerId,
    sandbox: SandboxId,
    attempt: u32,
    state: InstanceState,
) -> ContainerInstance {
    ContainerInstance {
        id,
        sandbox,
        name: name.to_owned(),
        attempt,
        state,
        started_at: None,
        image: String::new(),
        image_ref: String::new(),
        hash: None,
        crash_streak: 0,
        config: None,
        stop_spec: StopSpec::default(),
        resources: None,
        user: None,
    }
}

pub(crate) fn exit_of(instance: &ContainerInstance) -> Option<&Exit> {
    match &instance.state {
        InstanceState::Exited(exit) => Some(exit),
        _ => None,
    }
}

impl ContainerRecord {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub(crate) fn exit(&self) -> Option<&Exit> {
        exit_of(self.latest.as_ref()?)
    }

    pub(crate) fn live(&self) -> Option<&ContainerInstance> {
        self.latest.as_deref().filter(|instance| instance.state.may_be_running())
    }

    /// Whether an init container has done its work.
    pub(crate) fn succeeded(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code == 0 && !exit.is_oom_kill())
            && !self.replacing
            && !self.is_superseded()
    }

    pub(crate) fn supersedes(&self, attempt: u32) -> bool {
        self.superseded.is_some_and(|last| attempt <= last)
    }

    /// Whether its latest instance dates from before a restart of all containers.
    pub(crate) fn is_superseded(&self) -> bool {
        self.latest.as_ref().is_some_and(|instance| self.supersedes(instance.attempt))
    }

    pub(crate) fn was_interrupted(&self) -> bool {
        self.latest.as_ref().is_some_and(|instance| Some(instance.attempt) == self.interrupted)
    }

    pub(crate) fn ran_in(&self, sandbox: &SandboxId) -> bool {
        self.latest.as_ref().is_some_and(|instance| instance.sandbox == *sandbox) && !self.is_superseded()
    }

    /// Whether its latest instance, or the next, is in the sandbox.
    pub(crate) fn has_reached(&self, sandbox: &SandboxId) -> bool {
        self.ran_in(sandbox) || self.created.as_ref().is_some_and(|created| created.sandbox == *sandbox)
    }

    pub(crate) fn awaits_post_start(&self) -> bool {
        self.live().is_some_and(|instance| self.post_start.as_ref() == Some(&instance.id))
    }

    /// Whether it has ended and is not to run again in this sandbox.
    pub(crate) fn is_done(&self, rules: RestartRules<'_>) -> bool {
        self.after_exit(rules) == Some(AfterExit::Nothing) && !self.replacing && !self.is_superseded()
    }

    /// What the latest instance's exit leads to, if it has exited.
    pub(crate) fn after_exit(&self, rules: RestartRules<'_>) -> Option<AfterExit> {
        self.exit().map(|exit| rules.after(exit))
    }

    /// Takes in an instance that has started. One older than `latest` changes nothing, unless it is still running.
    pub(crate) fn note(&mut self, mut instance: ContainerInstance) {
        // Only an orphan needs the stop spec, and reads it from the observation. Dropping this copy saves memory.
        instance.stop_spec = StopSpec::default();
        self.created.take_if(|created| created.attempt <= instance.attempt);
        match &mut self.latest {
            Some(latest) if latest.id == instance.id => **latest = instance,
            Some(latest) if latest.attempt > instance.attempt && !instance.state.may_be_running() => {
                let is_closer = self.previous.as_ref().is_none_or(|previous| previous.attempt <= instance.attempt);
                if is_closer {
                    self.previous = Some(Box::new(instance));
                }
            }
            latest => {
                if let Some(mut earlier) = latest.replace(Box::new(instance)) {
                    if exit_of(&earlier).is_none() {
                        earlier.state = InstanceState::Exited(unknown_exit());
                    }
                    self.previous = Some(earlier);
                }
                self.replacing = false;
                self.restart_at = None;
                self.waiting = None;
            }
        }
    }

    /// Counts the created instance as one that started and was lost, because that cannot be ruled out.
    pub(crate) fn write_off_created(&mut self) {
        if let Some(Created { id, sandbox, attempt, .. }) = self.created.take() {
            self.note(recovered_instance(&self.name, id, sandbox, attempt, InstanceState::Exited(unknown_exit())));
        }
    }

    /// How many instances in a row had ended early before the latest.
    pub(crate) fn crash_streak(&self) -> u32 {
        let Some(instance) = &self.latest else { return 0 };
        let ended = exit_of(instance).and_then(|exit| exit.finished_at);
        let lasted = instance.started_at.zip(ended).map(|(started, ended)| between(started, ended));
        if lasted.is_some_and(|lasted| lasted > HEALTHY_RUN) { 0 } else { instance.crash_streak }
    }

    /// How long to wait before the next restart. The first comes at once.
    pub(crate) fn back_off(&self, BackOff { first, longest }: BackOff) -> Duration {
        self.crash_streak().checked_sub(1).map_or(Duration::ZERO, |doublings| doubled(first, doublings, longest))
    }

    pub(crate) fn restart_moment(&mut self, now: Now, bounds: BackOff) -> Moment {
        let moment = now.after(self.exit().and_then(|exit| exit.finished_at), self.back_off(bounds));
        *self.restart_at.get_or_insert(moment)
    }

    pub(crate) fn wait_with(&mut self, reason: WaitingReason, message: impl Into<String>) {
        self.waiting = Some(Waiting { reason, message: message.into() });
    }

    pub(crate) fn waits_with(&self, reason: WaitingReason) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| waiting.reason == reason)
    }
}
