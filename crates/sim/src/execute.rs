//! What each operation does to the world: the model's counterpart of the agent's executors.

use std::time::Duration;

use keelet_core::{ContainerTarget, NodeAction, Outcome, PodAction, Work};
use keelet_model::{
    ContainerId, Failure, Peer, Pod,
    launch::{EnvSources, FoundLogins, Grants, IdRange, Volume},
    node::{ApiPod, StoredPod},
    observation::InstanceState,
    probe::ProbeResult,
    pull_access::{FoundImage, LoginSource},
    reload::ConfigDigest,
};

use crate::{
    Fate, Sim,
    calls::{Call, CallId, Stage},
    millis, seconds,
    sim::Happening,
    spec,
    spec::CRASH,
    world::{host::Config, runtime::Container},
};

/// How far one turn has brought a call.
enum Turn {
    Ended(Outcome),
    /// It is at this stage, and goes on after this long.
    Reached(Stage, Duration),
}

const DONE: Turn = Turn::Ended(Outcome::Done);

impl Sim {
    /// `None` if the call is not over yet.
    pub(crate) fn execute(&mut self, id: CallId, call: &mut Call) -> Option<Result<Outcome, Failure>> {
        let turn = match &call.op.work {
            Work::Node(action) => Ok(Turn::Ended(self.for_node(action))),
            Work::Pod(pod, action) => {
                self.judge_effect(pod, action, call);
                self.for_pod(pod, action, call)
            }
        };
        match turn {
            Err(failure) => Some(Err(failure)),
            Ok(Turn::Ended(outcome)) => Some(Ok(outcome)),
            Ok(Turn::Reached(stage, time)) => {
                call.stage = stage;
                self.schedule(time, Happening::Apply(id));
                None
            }
        }
    }

    fn for_node(&mut self, action: &NodeAction) -> Outcome {
        let (now, wall) = (self.now, self.wall());
        let Self { host, runtime, api, .. } = self;
        if !api.down {
            host.last_contact = wall;
        }
        match action {
            NodeAction::ReclaimCache { bytes, .. } => host.cache = host.cache.saturating_sub(*bytes),
            NodeAction::OpenStore => {
                let last_contact = host.last_contact;
                let stored =
                    |object: &ApiPod| StoredPod { object: object.clone(), last_contact, has_attached_disk: false };
                return Outcome::Stored(host.store.values().map(stored).collect());
            }
            NodeAction::FindOrphans => return Outcome::Orphans(host.orphans()),
            NodeAction::MeasureNode => return Outcome::NodeUsage(Box::new(host.node_usage(runtime, now))),
            NodeAction::MeasurePods { pods, .. } => {
                let measure = |view: &keelet_model::view::PodView| {
                    (view.pod.uid().clone(), host.pod_usage(runtime, &view.pod, now))
                };
                return Outcome::PodUsage(pods.iter().map(measure).collect());
            }
            NodeAction::ListImages => {
                return Outcome::Images {
                    images: runtime.images.values().cloned().collect(),
                    in_use: runtime.images_in_use(),
                };
            }
            NodeAction::PrunePullRecords => host.pull_records.retain(|id, _| runtime.images.contains_key(id)),
            NodeAction::RemoveImage(id) => {
                runtime.images.remove(id);
            }
            NodeAction::CheckpointResources { allocated, actuated } => {
                host.sizes = (allocated.clone(), actuated.clone())
            }
            NodeAction::CheckpointPlacement { cpus, devices, .. } => {
                host.cpu_checkpoint = Some(cpus.clone());
                host.device_ledger = devices.clone();
            }
            NodeAction::EnsureCgroups(_) | NodeAction::SetPodCidrs(_) | NodeAction::CloseStore => {}
        }
        Outcome::Done
    }

    fn for_pod(&mut self, pod: &Pod, action: &PodAction, call: &Call) -> Result<Turn, Failure> {
        let (uid, wall) = (pod.uid(), self.wall());
        let Self { host, api, .. } = self;
        match action {
            PodAction::EnsureCgroup(_) => {
                host.cgroups.insert(uid.clone());
            }
            PodAction::RemoveCgroup => {
                host.cgroups.remove(uid);
                let inside: Vec<_> = self.runtime.processes_of(uid).map(|each| each.instance.id.clone()).collect();
                for id in &inside {
                    self.exit(id, 137);
                }
                let inside = self.runtime.sandboxes.iter().filter(|each| each.pod.uid() == uid);
                let inside: Vec<_> = inside.map(|each| each.shown.id.clone()).collect();
                for id in &inside {
                    self.runtime.kill_sandbox(id);
                }
            }
            PodAction::SetUpVolume { name } => {
                host.directories.insert(uid.clone());
                host.mounts.insert(uid.clone());
                let config = host.config(uid);
                config.mounted = config.files;
                let volume = Volume::Path { path: name.into(), read_only: false, relabel: false, group: None };
                return Ok(Turn::Ended(Outcome::Volume(volume)));
            }
            PodAction::TearDownVolumes => {
                host.mounts.remove(uid);
            }
            PodAction::PrepareClaims { .. } => {
                host.claims.insert(uid.clone());
                return Ok(Turn::Ended(Outcome::Claims(Default::default())));
            }
            PodAction::UnprepareClaims => {
                host.claims.remove(uid);
            }
            PodAction::ChooseDevices(..) | PodAction::AllocateDevices(..) if host.plugin_down => {
                return Err(Failure::away(Peer::DevicePlugin, "the device plugin is away"));
            }
            PodAction::ChooseDevices(_, choice) => {
                let preferred = choice.available.iter().rev().take(choice.count).cloned().collect();
                return Ok(Turn::Ended(Outcome::Preferred(preferred)));
            }
            PodAction::AllocateDevices(_, ids) => {
                let grants = Grants { cdi_devices: ids.clone(), ..Grants::default() };
                return Ok(Turn::Ended(Outcome::Granted(Box::new(grants))));
            }
            PodAction::AllocateUserIds => {
                host.directories.insert(uid.clone());
                host.user_ids.insert(uid.clone());
                return Ok(Turn::Ended(Outcome::UserIds(IdRange { host_id: 1 << 16, length: 1 << 16 })));
            }
            PodAction::ReleaseUserIds => {
                host.user_ids.remove(uid);
            }
            PodAction::ReadRuntimeClass => {
                let handler = pod.spec().runtime_class_name.clone().unwrap_or_default();
                return Ok(Turn::Ended(Outcome::RuntimeHandler(handler)));
            }
            PodAction::ReadEnvSources { .. } => {
                let config_maps = [(host.config(uid).variables.to_string(), Default::default())].into();
                return Ok(Turn::Ended(Outcome::EnvSources(Box::new(EnvSources {
                    config_maps,
                    ..Default::default()
                }))));
            }
            PodAction::DigestConfig { containers } => {
                let Config { variables, files, .. } = *host.config(uid);
                // The digest of nothing is never zero.
                let digest = ConfigDigest { fixed: variables + 1, files };
                return Ok(Turn::Ended(Outcome::ConfigDigests(
                    containers.iter().map(|it| (it.clone(), digest)).collect(),
                )));
            }
            PodAction::SignalContainer { id, .. } => {
                let process = self.runtime.container(id).filter(|it| it.alive);
                process.ok_or_else(|| Failure::failed("the container has no process"))?.files =
                    host.config(uid).mounted;
            }
            PodAction::Store { .. } if !host.directories.contains(uid) => return Err(Failure::failed("no directory")),
            PodAction::Store { status } => {
                host.store.insert(uid.clone(), ApiPod { pod: pod.clone(), status: Box::new((**status).clone()) });
            }
            PodAction::Unstore => {
                host.store.remove(uid);
            }
            PodAction::FindLogins(_) => {
                let logins = spec::pull_secret(pod).map(spec::login).into_iter().collect();
                return Ok(Turn::Ended(Outcome::Logins(FoundLogins { logins, ..Default::default() })));
            }
            PodAction::WatchObjects | PodAction::ResizeSandbox(_) => {}
            PodAction::WriteCheckpoint(checkpoint) => host.write_checkpoint(uid, checkpoint),
            PodAction::RemoveFiles if host.mounts.contains(uid) => return Err(Failure::failed("a volume is mounted")),
            PodAction::RemoveFiles => host.remove_files(uid),
            PodAction::WriteStatus { object, new, .. } => {
                return Ok(Turn::Ended(api.write_status(&object.uid, new)?.map_or(Outcome::Gone, |stored| {
                    let resource_version = stored.pod.meta().resource_version.clone().unwrap_or_default();
                    Outcome::Written { status: stored.status.clone(), resource_version }
                })));
            }
            PodAction::DeleteObject(object) => api.delete(&object.uid, Some(0), wall),
            PodAction::CreateMirror { .. } => api.create_mirror(pod),
            _ => return self.in_runtime(pod, action, call),
        }
        Ok(DONE)
    }

    fn in_runtime(&mut self, pod: &Pod, action: &PodAction, call: &Call) -> Result<Turn, Failure> {
        let (uid, wall) = (pod.uid(), self.wall());
        let usual = self.between(10..=60);
        let work = if let Fate::Slow(time) = call.fate { time } else { usual };
        let Self { host, runtime, .. } = self;
        match (action, &call.stage) {
            (PodAction::Inspect { .. }, _) => return Ok(Turn::Ended(Outcome::Observed(runtime.inspect(uid)))),
            (PodAction::RunSandbox { .. }, Stage::MakingSandbox(id)) => {
                runtime.finish_sandbox(id)?;
                host.cgroups.insert(uid.clone());
                host.directories.insert(uid.clone());
            }
            (PodAction::RunSandbox { attempt, .. }, _) => {
                return Ok(Turn::Reached(Stage::MakingSandbox(runtime.reserve_sandbox(pod, *attempt, wall)?), work));
            }
            (PodAction::StopSandbox(id), _) => runtime.stop_sandbox(id, wall),
            (PodAction::RemoveSandbox(id), _) => runtime.remove_sandbox(id),
            (PodAction::FindImage(name), _) => {
                let access = host.pull_records.get(name).cloned();
                let found = runtime.images.get(name).cloned().map(|image| FoundImage { image, access });
                return Ok(Turn::Ended(Outcome::FoundImage(found)));
            }
            (PodAction::PullImage(_), Stage::Sent) => return Ok(Turn::Reached(Stage::Begun, work * 4)),
            (PodAction::PullImage(pull), _) => {
                let source = match pull.logins.first() {
                    _ if pull.reference != spec::PRIVATE_IMAGE => LoginSource::Node,
                    Some(login) => login.source.clone(),
                    None => return Err(Failure::failed("the registry wants a login")),
                };
                host.pull_records.entry(pull.reference.clone()).or_default().grant(source);
                if pull.reference == spec::PRIVATE_IMAGE {
                    self.referee.accepted_secrets.extend(spec::pull_secret(pod).map(str::to_owned));
                }
                return Ok(Turn::Ended(Outcome::Image(runtime.pull(&pull.reference))));
            }
            (PodAction::CreateContainer { .. }, Stage::MakingContainer(id)) => {
                runtime.finish_container(id)?;
                return Ok(Turn::Ended(Outcome::Created(id.clone())));
            }
            (PodAction::CreateContainer { launch, .. }, _) => {
                return Ok(Turn::Reached(Stage::MakingContainer(runtime.reserve_container(pod, launch)?), work));
            }
            (PodAction::StartContainer { id, .. }, Stage::Sent) => {
                runtime.begin_start(id)?;
                return Ok(Turn::Reached(Stage::Begun, work));
            }
            (PodAction::StartContainer { id, .. }, _) => self.spawn(id, !matches!(call.fate, Fate::Fails(_)))?,
            (PodAction::MeasureMemory(id), _) => {
                let container = runtime.container(id).ok_or_else(|| Failure::failed("no such container"))?;
                return Ok(Turn::Ended(Outcome::WorkingSet(container.program.memory)));
            }
            (PodAction::ResizeContainer { name, id, placement }, _) => {
                let container = runtime.container(id).ok_or_else(|| Failure::failed("no such container"))?;
                container.size = pod.container(name).map(|(_, spec)| crate::spec::size(pod, spec));
                container.place(placement);
            }
            (PodAction::MoveContainer { id, placement }, _) => {
                runtime.container(id).ok_or_else(|| Failure::failed("no such container"))?.place(placement);
            }
            (PodAction::Hook { target, .. }, Stage::Sent) => {
                return Ok(Turn::Reached(Stage::Begun, self.exec(target)?.program.hook));
            }
            (PodAction::Hook { target, .. }, _) => {
                return if self.exec(target)?.sick { Err(Failure::failed("exit 1")) } else { Ok(DONE) };
            }
            (PodAction::Probe { target, .. }, _) => {
                let result =
                    if self.exec(target)?.sick { ProbeResult::Failed("exit 1".into()) } else { ProbeResult::Passed };
                return Ok(Turn::Ended(Outcome::Probed(result)));
            }
            (PodAction::StopContainer { id, grace }, Stage::Sent) => {
                let Some(container) = runtime.container(id).filter(|container| container.alive) else {
                    runtime.kill(id, wall);
                    return Ok(DONE);
                };
                let lingers = container.program.lingers;
                self.schedule(lingers + millis(5), Happening::Exit(id.clone(), 0));
                return Ok(Turn::Reached(Stage::Begun, *grace));
            }
            // The runtime sends no SIGKILL for a caller that has gone.
            (PodAction::StopContainer { id, .. }, _) if call.awaited => runtime.kill(id, wall),
            (PodAction::StopContainer { .. }, _) => {}
            (PodAction::RemoveContainer(id), _) => runtime.remove_container(id)?,
            _ => panic!("the model cannot carry out {action:?}"),
        }
        Ok(DONE)
    }

    fn exec(&mut self, target: &ContainerTarget) -> Result<&Container, Failure> {
        let container =
            self.runtime.container(&target.id).filter(|it| it.alive && it.instance.state == InstanceState::Running);
        container.map(|container| &*container).ok_or_else(|| Failure::failed("the container is not running"))
    }

    /// Ends a start, and plans the life of the process.
    pub(crate) fn spawn(&mut self, id: &ContainerId, works: bool) -> Result<(), Failure> {
        self.runtime.finish_start(id, works, self.wall())?;
        let earlier_runs = self.judge_process(id);
        let container = self.runtime.container(id).expect("it has just started");
        let program = container.program;
        container.files = self.host.config(container.pod.uid()).mounted;
        container.sick = earlier_runs < program.sick;
        container.oom_killed = earlier_runs < program.oom_kills;
        let end = if earlier_runs < program.crashes {
            Some((seconds(1), CRASH))
        } else {
            program.runs.zip(Some(program.exit))
        };
        if let Some((after, code)) = end {
            self.schedule(after + millis(1), Happening::Exit(id.clone(), code));
        }
        Ok(())
    }

    pub(crate) fn exit(&mut self, id: &ContainerId, code: i32) {
        if self.runtime.container(id).is_some_and(|container| container.alive) {
            self.note(format_args!("{id} exits with {code}"));
            self.judge_exit(id, code);
            self.runtime.exit(id, code, self.wall());
            self.wake_calls(id);
        }
    }
}
