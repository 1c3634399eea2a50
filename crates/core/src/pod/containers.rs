//! Starting and restarting the containers of an active pod, in order.

use std::time::Duration;

use keelet_model::{
    AfterExit, ContainerSpec, Role, WaitingReason,
    event::Severity,
    hash::container_hash,
    launch::{ContainerLaunch, EnvSources},
    observation::{ContainerInstance, Image, InstanceState, Sandbox},
    text::duration,
};

use super::{
    PodRecord, PodSync, Wait,
    container_record::{ContainerRecord, Created, Start},
    step::{ImageUse, Step},
};
use crate::{ContainerTarget, PodAction};

/// How long the runtime gets to make up its mind about an instance whose state is unknown, or whose start is in doubt.
const UNKNOWN_STATE_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a container is on its way up, so that the next one should wait its turn.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Starting,
    /// It runs, is done, or is held up by trouble of its own.
    AtRest,
}

/// Why a container gets a new instance, which decides its back-off.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// Its first run, or the next after one that ended.
    Usual,
    /// It runs again in a new sandbox through no fault of its own: after a reboot, or as an init container that has
    /// succeeded.
    NewSandbox,
    /// Another container's exit has restarted all of them.
    RestartOfAll,
}

impl PodRecord {
    /// How many containers, in starting order, the pod has got past in this sandbox. A container is made only after the
    /// init containers before it have succeeded, so its existence proves that even if their records were pruned.
    pub(super) fn passed_in(&self, sandbox: &Sandbox) -> usize {
        // If all containers can be restarted, one that has not started may have been made for an earlier round.
        let trusts_created = !self.pod.may_restart_all();
        let there = |container_record: &ContainerRecord| {
            if trusts_created {
                container_record.has_reached(&sandbox.id)
            } else {
                container_record.ran_in(&sandbox.id)
            }
        };
        let reached = self
            .containers()
            .enumerate()
            .filter(|(_, (role, _, container_record))| *role != Role::Ephemeral && there(container_record));
        reached.last().map_or(0, |(index, _)| index)
    }

    pub(super) fn target(&self, instance: &ContainerInstance, host_ips: &[std::net::IpAddr]) -> ContainerTarget {
        ContainerTarget {
            container: instance.name.clone(),
            id: instance.id.clone(),
            pod_ip: self.ips(host_ips).first().copied(),
        }
    }
}

pub(super) fn is_outdated(instance: &ContainerInstance, container: &ContainerSpec) -> bool {
    instance.hash.is_some_and(|hash| hash != container_hash(container))
}

impl PodSync<'_> {
    pub(super) fn run_containers(&mut self, sandbox: &Sandbox, provided: bool) {
        let pod = self.record.pod.clone();
        let passed = self.record.passed_in(sandbox);
        let (mut initializing, mut app_starting) = (false, false);
        for (index, (role, container)) in pod.containers().enumerate() {
            let Some(container_record) = self.record.container_record(&container.name) else { continue };
            let (ran_here, succeeded) = (container_record.ran_in(&sandbox.id), container_record.succeeded());
            let (running, started) = (container_record.live().is_some(), container_record.is_started(container));
            match role {
                // Only the API server knows whether it has had its one run.
                Role::Ephemeral if self.record.runs_from_store() => continue,
                Role::Ephemeral => {}
                _ if initializing => continue,
                Role::Init if index < passed || (ran_here && succeeded) => continue,
                Role::App if app_starting && !ran_here => continue,
                Role::Init => {
                    initializing = true;
                    if running {
                        self.wait(Wait::InitContainer(container.name.clone()));
                    }
                }
                Role::Sidecar => initializing = index >= passed && !(ran_here && started),
                Role::App => {}
            }
            let progress = self.sync_container(role, container, sandbox, provided);
            app_starting |= role == Role::App && progress == Progress::Starting;
        }
        if !self.record.runs_from_store() {
            self.kill_surplus_instances();
        }
    }

    fn sync_container(&mut self, role: Role, container: &ContainerSpec, sandbox: &Sandbox, provided: bool) -> Progress {
        let name = &container.name;
        let launching = |step: &Step| matches!(step, Step::Create(each, _) | Step::Start(each, _) if each == name);
        if self.record.tasks.carry_on(launching) {
            return Progress::Starting;
        }
        let Some(container_record) = self.record.container_record(name) else { return Progress::AtRest };
        if let Some(instance) = container_record.live().cloned() {
            return self.sync_live_container(role, container, &instance);
        }
        let rules = self.record.pod.restart_rules(role, container);
        let occasion = if container_record.is_superseded() {
            let asked_for_it = container_record.after_exit(rules) == Some(AfterExit::RestartAll);
            if asked_for_it { Occasion::Usual } else { Occasion::RestartOfAll }
        } else if role == Role::Init && !container_record.ran_in(&sandbox.id) && container_record.succeeded() {
            Occasion::NewSandbox
        } else if container_record.is_done(rules) {
            return Progress::AtRest;
        } else if container_record.was_interrupted() {
            Occasion::NewSandbox
        } else {
            Occasion::Usual
        };
        match container_record.created.clone() {
            Some(created) if created.sandbox == sandbox.id => self.start(role, container, created, provided),
            Some(created) if created.start != Start::NotAsked && rules.runs_once() => self.write_off(name),
            _ if occasion == Occasion::Usual && self.backs_off(container) => Progress::AtRest,
            _ if !provided || !self.record.has_volumes_for(container) => Progress::Starting,
            _ => self.create(container, sandbox, occasion),
        }
    }

    fn sync_live_container(&mut self, role: Role, container: &ContainerSpec, instance: &ContainerInstance) -> Progress {
        let (name, grace) = (&container.name, self.record.pod.termination_grace());
        let post_start = container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.post_start.as_ref());
        if self.record.kills.contains_key(&instance.id) {
            return Progress::AtRest;
        } else if instance.state == InstanceState::Unknown {
            if self.wait_at_least(Wait::UnknownState(name.clone()), UNKNOWN_STATE_TIMEOUT) {
                self.kill(instance, grace, false, format!("Container {name} is in an unknown state, will be stopped"));
            }
        } else if role != Role::Ephemeral && is_outdated(instance, container) && !self.record.runs_from_store() {
            self.kill(instance, grace, true, format!("Container {name} definition changed, will be restarted"));
        } else if let Some(handler) = post_start
            && self.record.container_record(name).is_some_and(ContainerRecord::awaits_post_start)
        {
            let (target, handler) = (self.record.target(instance, self.node.host_ips), Box::new(handler.clone()));
            self.want(Step::PostStart(name.clone(), instance.id.clone()), || PodAction::Hook { target, handler });
            return Progress::Starting;
        } else {
            self.resize(container, instance);
            self.name_probe_wait(role, container);
            self.follow_config(container, instance);
        }
        Progress::AtRest
    }

    /// Kills instances that belong to no container of the spec, or that have a later instance beside them.
    fn kill_surplus_instances(&mut self) {
        let is_latest = |instance: &ContainerInstance| {
            let container_record =
                self.record.pod.container(&instance.name).and(self.record.container_record(&instance.name));
            container_record
                .and_then(|container_record| container_record.live())
                .is_some_and(|latest| latest.id == instance.id)
        };
        let surplus: Vec<ContainerInstance> =
            self.record.live_instances().filter(|instance| !is_latest(instance)).cloned().collect();
        for instance in surplus {
            self.kill(
                &instance,
                self.record.pod.termination_grace(),
                false,
                format!("Stopping container {}", instance.name),
            );
        }
    }

    fn backs_off(&mut self, container: &ContainerSpec) -> bool {
        if self.record.has_new_config(container) {
            return false;
        }
        let (pod, bounds) = (self.record.pod.clone(), self.record.opt_ins.back_off(self.node.settings));
        let name = &container.name;
        let Some(container_record) = self.record.container_record_mut(name) else { return false };
        // A container whose definition has changed starts at once: its old crashes say nothing about it.
        if container_record.latest.as_ref().is_none_or(|instance| is_outdated(instance, container)) {
            return false;
        }
        let until = container_record.restart_moment(self.outbox.now, bounds);
        if self.outbox.due_or_wake_at(until) {
            return false;
        }
        if !container_record.waits_with(WaitingReason::CrashLoopBackOff) {
            let described = format!("{}_{}({})", pod.name(), pod.namespace(), pod.uid());
            let delay = duration(container_record.back_off(bounds));
            container_record.wait_with(
                WaitingReason::CrashLoopBackOff,
                format!("back-off {delay} restarting failed container={name} pod={described}"),
            );
            let message = format!("Back-off restarting failed container {name} in pod {described}");
            self.container_event(name, Severity::Warning, "BackOff", message);
        }
        self.wait(Wait::CrashBackOff(name.clone()));
        true
    }

    fn create(&mut self, container: &ContainerSpec, sandbox: &Sandbox, occasion: Occasion) -> Progress {
        let name = &container.name;
        let Some(container_record) = self.record.container_record(name) else { return Progress::AtRest };
        // A retry takes the same number, so the runtime refuses it if the first call is still under way.
        let known = self.record.observation.latest_instance(name).into_iter().chain(container_record.latest.as_deref());
        let last = known.map(|instance| instance.attempt).chain(container_record.superseded).max();
        let attempt = last.map_or(0, |last| last.saturating_add(1));
        let is_unchanged = container_record.latest.as_ref().is_some_and(|instance| !is_outdated(instance, container))
            && !self.record.has_new_config(container);
        let crash_streak = match occasion {
            Occasion::Usual if is_unchanged => container_record.crash_streak().saturating_add(1),
            // It keeps its streak, or two containers that take turns to crash would never back off.
            Occasion::RestartOfAll => container_record.crash_streak(),
            Occasion::Usual | Occasion::NewSandbox => 0,
        };
        let troubled = container_record.waiting.is_some();

        let step = Step::Create(name.clone(), attempt);
        if self.record.tasks.wait_out_backoff(&step, self.outbox) {
            return Progress::AtRest;
        }
        self.end_pull_ahead(container);
        let image = self.ensure_image(ImageUse::by(container), name);
        if let Some(image) = image
            && self.provide_image_volumes(container)
            && !self.record.awaits_config(container)
            && let Some(env_sources) = self.take_env_sources(name, &step)
        {
            let config = self.record.config_for_launch(container);
            let launch = Box::new(ContainerLaunch {
                attempt,
                crash_streak,
                config,
                env_sources,
                ..self.launch(name, sandbox, image)
            });
            let holdings =
                self.placer.holdings(self.record.uid()).into_iter().filter(|holder| holder.container == *name);
            let devices = holdings.map(|holder| (holder.resource.clone(), self.placer.devices(&holder))).collect();
            if self.want(step, || PodAction::CreateContainer { launch, devices }) {
                self.record.actuating(name);
            }
        }
        let troubled = troubled
            || self.record.container_record(name).is_some_and(|container_record| container_record.waiting.is_some());
        if troubled { Progress::AtRest } else { Progress::Starting }
    }

    fn launch(&self, name: &str, sandbox: &Sandbox, image: Image) -> ContainerLaunch {
        let record = &*self.record;
        let mut grants = self.placer.grants(record.uid(), name);
        let claimed = record.provisions.claims.as_ref().and_then(|claims| claims.get(name));
        grants.cdi_devices.extend(claimed.into_iter().flatten().cloned());
        let target = record.pod.target_of(name).and_then(|target| record.container_record(target)?.latest.as_ref());
        ContainerLaunch {
            name: name.to_owned(),
            attempt: 0,
            crash_streak: 0,
            config: None,
            sandbox: sandbox.id.clone(),
            sandbox_attempt: sandbox.attempt,
            context: record.sandbox_context(),
            env_sources: EnvSources::default(),
            pod_ips: record.ips(self.node.host_ips),
            host_ips: self.node.host_ips.to_vec(),
            image,
            volumes: record.provisions.volumes.iter().cloned().collect(),
            target: target.map(|instance| instance.id.clone()),
            grants,
        }
    }

    fn start(&mut self, role: Role, container: &ContainerSpec, created: Created, provided: bool) -> Progress {
        let (name, once) = (&container.name, self.record.pod.restart_rules(role, container).runs_once());
        let Created { id, attempt, start, .. } = created;
        if once && start == Start::InDoubt {
            let give_up = self.wait_at_least(Wait::DoubtfulStart(name.clone()), UNKNOWN_STATE_TIMEOUT);
            return if give_up { self.write_off(name) } else { Progress::Starting };
        }
        let outdated = self
            .record
            .observation
            .instances
            .iter()
            .any(|instance| instance.id == id && is_outdated(instance, container));
        if outdated && !(once && start == Start::Asked) {
            self.want(Step::Remove(name.clone(), id.clone()), || PodAction::RemoveContainer(id));
            return Progress::Starting;
        }
        if !provided || !self.record.has_volumes_for(container) {
            return Progress::Starting;
        }
        let checkpointed =
            self.record.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.names_instance(name, attempt));
        if let Some(container_record) = self.record.container_record_mut(name) {
            if let Some(created) = &mut container_record.created {
                created.start = Start::Asked;
            }
            let has_hook = container.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.post_start.is_some());
            container_record.post_start = has_hook.then(|| id.clone());
        }
        let step = Step::Start(name.clone(), id.clone());
        if !once || checkpointed {
            self.want(step.clone(), || PodAction::StartContainer { name: name.clone(), id, attempt });
        }
        if self.record.tasks.failure(&step).is_some() { Progress::AtRest } else { Progress::Starting }
    }

    /// Fails a run-once container that may have run, rather than risk running it twice.
    fn write_off(&mut self, name: &str) -> Progress {
        let message = "It cannot be known whether the container started, so it counts as failed and is not run again";
        self.container_event(name, Severity::Warning, "Failed", message);
        if let Some(container_record) = self.record.container_record_mut(name) {
            container_record.write_off_created();
        }
        self.record.status_is_stale = true;
        self.decide_again();
        Progress::AtRest
    }
}
