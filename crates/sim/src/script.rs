//! What users, operators and bad luck can do to the node. Pods go by their names.

use std::time::Duration;

use keelet_core::{Core, Input};
use keelet_model::{Pod, PodUid, Source, hash::fnv1a, objects::Dependency, observation::InstanceState};

use crate::{Fate, MIB, Sim, Violation, calls::Party, millis, seconds, sim::Happening, spec};

/// How long logind lets an inhibitor delay a shutdown.
const LONGEST_INHIBITION: Duration = seconds(20);

impl Sim {
    /// Creates a pod in the API server, from text such as `web grace=5 | main readiness`.
    pub fn create(&mut self, text: &str) {
        self.note(format_args!("> create {text}"));
        self.api.create(spec::parse(text, Source::Api));
    }

    /// Writes or replaces a static pod's manifest. Its UID is a hash of the text.
    pub fn write_manifest(&mut self, text: &str) {
        let mut object = spec::parse(text, Source::File);
        let name = object.metadata.name.clone().unwrap_or_default();
        object.metadata.uid = Some(format!("{name}-{:x}", fnv1a(text.as_bytes())));
        let pod = Pod::new(object).expect("a valid pod");
        self.note(format_args!("> write manifest {}: {text}", pod.uid()));
        if !self.host.manifests.contains(&pod) {
            self.remove_manifest(&name);
            self.host.manifests.push(pod);
        }
    }

    fn remove_manifest(&mut self, name: &str) {
        for pod in self.host.manifests.extract_if(.., |pod| pod.name() == name) {
            let case = self.referee.case(pod.uid());
            case.may_be_stopped = true;
            case.reborn = true;
        }
        self.read_manifests();
    }

    /// Deletes the pod from its source.
    pub fn delete(&mut self, name: &str) {
        if self.host.manifests.iter().any(|pod| pod.name() == name) {
            self.note(format_args!("> remove manifest {name}"));
            self.remove_manifest(name);
        } else {
            self.delete_object(name, None);
        }
    }

    /// `kubectl delete`, which for a static pod deletes its mirror. A grace period of zero is by force.
    pub fn delete_object(&mut self, name: &str, grace: Option<i64>) {
        let Some(uid) = self.object_uid(name) else { return };
        self.note(format_args!("> delete object {uid} with grace {grace:?}"));
        self.referee.case(&uid).may_be_stopped = true;
        self.api.delete(&uid, grace, self.wall());
    }

    /// Removes the object's finalizers.
    pub fn release(&mut self, name: &str) {
        if let Some(pod) = self.api.named(name).map(|it| it.pod.clone()).filter(|pod| pod.meta().finalizers.is_some()) {
            self.api.update(pod.uid(), |object, _| object.metadata.finalizers = None);
        }
    }

    /// Changes a container's image or size, or adds an ephemeral one: `main cpu=2`, `debug runs=1`.
    pub fn edit(&mut self, name: &str, text: &str) {
        let Some(pod) = self.api.named(name).map(|object| object.pod.clone()) else { return };
        self.note(format_args!("> edit {}: {text}", pod.uid()));
        let case = self.referee.case(pod.uid());
        case.reimaged |= text.contains("image=");
        let edited = text.split(' ').next().and_then(|name| pod.container(name));
        if let Some((_, container)) = edited.filter(|(_, container)| container.resize_policy.is_some()) {
            case.grant_run(&container.name);
        }
        case.may_be_stopped |= case.reimaged || pod.containers().any(|(_, each)| each.resize_policy.is_some());
        self.api.update(pod.uid(), |object, _| {
            if let Some(pod) = &mut object.spec {
                spec::amend(pod, text);
            }
            object.metadata.generation = object.metadata.generation.map(|generation| generation + 1);
        });
    }

    /// A ConfigMap of the pod changes. Each volume has one of its own name, and any other gives variables.
    pub fn change_config_map(&mut self, name: &str, config_map: &str) {
        let Some(pod) = self.api.named(name).map(|object| object.pod.clone()) else { return };
        self.note(format_args!("> change {config_map} of {}", pod.uid()));
        let config = self.host.config(pod.uid());
        let is_volume = pod.volumes().iter().any(|volume| volume.name == config_map);
        *if is_volume { &mut config.files } else { &mut config.variables } += 1;
        self.referee.case(pod.uid()).extensions.changes += 1;
        self.tell(Input::DependencyChanged(pod.uid().clone(), Dependency::ConfigMap(config_map.into())));
    }

    /// From now on, every such call about the pod has this fate. A call of the node has the pod `""`.
    pub fn decree(&mut self, call: &'static str, pod: &str, fate: Fate) {
        self.note(format_args!("> from now on, {call} of {pod}: {fate:?}"));
        self.calls.rules.insert(0, (call, pod.to_owned(), fate));
    }

    /// kill -9, and a new agent after `downtime`. A machine that was waiting for the agent goes down.
    pub fn crash(&mut self, downtime: Duration) {
        self.end_agent();
        self.power_off();
        self.schedule(downtime, Happening::Run(Self::start_agent));
    }

    fn end_agent(&mut self) {
        self.note(format_args!("> the agent dies"));
        self.agent = None;
        self.orphan_calls();
        self.judge_crash();
    }

    /// A power cut. The runtime and the device plugin come up so long after the agent.
    pub fn reboot(&mut self, runtime_lag: Duration, plugin_lag: Duration) {
        self.end_agent();
        self.note(format_args!("> the machine reboots"));
        self.shutting_down = false;
        self.break_calls(|party| party != Party::Api);
        // The process of a container that was being started may have run, with nothing recorded.
        for id in self.starting_containers() {
            if self.rng.bool() && self.spawn(&id, true).is_ok() {
                let _ = self.runtime.change(&id, |it| {
                    it.alive = false;
                    it.instance.state = InstanceState::Created;
                });
            }
        }
        self.runtime.lose_power(self.wall());
        for uid in self.host.lose_power(|| self.rng.bool()) {
            self.referee.case(&uid).checkpoint_lost = true;
        }
        self.schedule(seconds(1), Happening::Run(Self::start_agent));
        self.stop_runtime(seconds(1) + runtime_lag);
        self.stop_plugin(seconds(1) + plugin_lag);
    }

    fn starting_containers(&self) -> Vec<keelet_model::ContainerId> {
        self.runtime.containers.iter().filter(|each| each.starting).map(|each| each.instance.id.clone()).collect()
    }

    /// logind announces a shutdown. The machine reboots once the agent allows it, or its time is up.
    pub fn shut_down(&mut self) {
        if self.agent.is_none() || std::mem::replace(&mut self.shutting_down, true) {
            return;
        }
        self.note(format_args!("> shutdown"));
        let known = self.agent.iter().flat_map(|agent| agent.core.views()).map(|view| view.pod);
        for pod in known.chain(self.wanted()) {
            let case = self.referee.case(pod.uid());
            case.may_be_stopped = true;
            case.reborn = pod.is_static();
        }
        self.referee.shutdowns.push(self.now);
        self.tell(Input::Shutdown(true));
        self.schedule(LONGEST_INHIBITION, Happening::Run(Self::power_off));
    }

    pub fn cancel_shutdown(&mut self) {
        if std::mem::take(&mut self.shutting_down) {
            self.tell(Input::Shutdown(false));
        }
    }

    pub(crate) fn power_off(&mut self) {
        if self.shutting_down {
            self.reboot(Duration::ZERO, Duration::ZERO);
        }
    }

    pub fn stop_runtime(&mut self, downtime: Duration) {
        self.note(format_args!("> the runtime stops for {downtime:?}"));
        for id in self.starting_containers() {
            if self.rng.bool() {
                let _ = self.spawn(&id, true);
            }
        }
        self.runtime.die();
        self.break_calls(|party| party == Party::Runtime);
        let noticed = self.between(1..=250);
        self.schedule(noticed, Happening::CheckRuntime);
        self.schedule(downtime, Happening::Run(Self::start_runtime));
    }

    fn start_runtime(&mut self) {
        self.runtime.down = false;
        let noticed = self.between(1..=250);
        self.schedule(noticed, Happening::CheckRuntime);
    }

    pub fn stop_api(&mut self, downtime: Duration) {
        self.note(format_args!("> the API server is away for {downtime:?}"));
        self.api.down = true;
        self.schedule(downtime, Happening::Run(Self::start_api));
    }

    fn start_api(&mut self) {
        if std::mem::take(&mut self.api.down) {
            self.connect_api();
        }
    }

    pub fn stop_plugin(&mut self, downtime: Duration) {
        self.host.plugin_down = true;
        self.connect_plugin();
        self.schedule(downtime, Happening::Run(Self::start_plugin));
    }

    fn start_plugin(&mut self) {
        if std::mem::take(&mut self.host.plugin_down) {
            self.connect_plugin();
        }
    }

    /// The process of the pod's sandbox dies.
    pub fn kill_sandbox(&mut self, name: &str) {
        self.note(format_args!("> the sandbox of {name} dies"));
        let own = self.runtime.sandboxes.iter().filter(|each| each.pod.name() == name);
        for (uid, id) in own.map(|each| (each.pod.uid().clone(), each.shown.id.clone())).collect::<Vec<_>>() {
            self.referee.case(&uid).may_be_stopped = true;
            self.runtime.kill_sandbox(&id);
        }
    }

    /// The kernel kills one of the pod's processes.
    pub fn kill_process(&mut self, name: &str) {
        let victim = self.runtime.processes().filter(|each| each.pod.name() == name).last();
        if let Some(id) = victim.map(|each| each.instance.id.clone()) {
            self.exit(&id, 137);
        }
    }

    /// The runtime no longer knows whether one of the pod's containers runs.
    pub fn lose_track(&mut self, name: &str) {
        let victim = self.runtime.processes().find(|each| each.pod.name() == name);
        let Some((uid, id)) = victim.map(|each| (each.pod.uid().clone(), each.instance.id.clone())) else { return };
        self.note(format_args!("> the runtime loses track of {id}"));
        self.referee.case(&uid).may_be_stopped = true;
        let _ = self.runtime.change(&id, |container| container.instance.state = InstanceState::Unknown);
    }

    /// Someone removes every exited container from the runtime, and every dead sandbox that this leaves empty.
    pub fn prune(&mut self) {
        self.note(format_args!("> prune"));
        let runtime = &mut self.runtime;
        let dead = runtime.containers.extract_if(.., |each| matches!(each.instance.state, InstanceState::Exited(_)));
        let mut pruned: Vec<_> = dead.map(|each| each.pod.uid().clone()).collect();
        let dead = runtime.sandboxes.extract_if(.., |each| {
            each.is_dead() && runtime.containers.iter().all(|container| container.instance.sandbox != each.shown.id)
        });
        pruned.extend(dead.map(|each| each.pod.uid().clone()));
        for uid in &pruned {
            self.referee.case(uid).pruned = true;
        }
        runtime.changed.extend(pruned);
    }

    pub fn step_clock(&mut self, by_seconds: i64) {
        self.note(format_args!("> the clock steps by {by_seconds} s"));
        self.wall_origin = seconds(self.wall_origin.as_secs().saturating_add_signed(by_seconds));
    }

    /// Something other than the pods uses so many MiB of the machine's 4,096.
    pub fn use_memory(&mut self, mebibytes: u64) {
        self.note(format_args!("> others use {mebibytes} MiB of memory"));
        self.host.other_memory = mebibytes * MIB;
        self.tell_in(millis(1), Input::MemoryAlarm);
    }

    /// The same for page cache, as far as there is room for it.
    pub fn use_cache(&mut self, mebibytes: u64) {
        self.note(format_args!("> {mebibytes} MiB of files are read again and again"));
        self.host.cache = mebibytes * MIB;
        self.tell_in(millis(1), Input::MemoryAlarm);
    }

    /// All pods are stalled on memory for so long.
    pub fn thrash(&mut self, time: Duration) {
        self.note(format_args!("> the node thrashes for {time:?}"));
        self.host.stalls.push(self.now..self.now + time);
    }

    /// The same for the disk's 10,000 MiB. An image takes 500.
    pub fn use_disk(&mut self, mebibytes: u64) {
        self.note(format_args!("> others use {mebibytes} MiB of disk"));
        self.host.other_disk = mebibytes * MIB;
    }

    /// Ends every fault and outage.
    pub fn heal(&mut self) {
        self.note(format_args!("> all trouble ends"));
        self.fault_rate = 0;
        self.host.other_memory = 0;
        self.host.other_disk = 0;
        self.host.cache = 0;
        for stall in &mut self.host.stalls {
            stall.end = stall.end.min(self.now);
        }
        self.calls.rules.clear();
        self.start_runtime();
        self.start_api();
        self.start_plugin();
    }

    fn object_uid(&self, name: &str) -> Option<PodUid> {
        self.api.named(name).map(|object| object.pod.uid().clone())
    }

    pub(crate) fn core(&self) -> &Core {
        &self.agent.as_ref().expect("an agent runs").core
    }

    pub fn violation(&self) -> Option<&Violation> {
        self.referee.violation.as_ref()
    }

    /// The real time that the core has taken since this was last called.
    pub fn lap(&mut self) -> Duration {
        self.stopwatch.replace(Duration::ZERO).unwrap_or_default()
    }

    /// Drops the world.
    pub fn into_core(self) -> Option<Core> {
        self.agent.map(|agent| agent.core)
    }
}
