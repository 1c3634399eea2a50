//! The operations on one pod.

use std::time::Duration;

use keelet_api_client::{ApiClient, Written};
use keelet_core::{ContainerTarget, Outcome, PodAction};
use keelet_model::{
    Failure, Pod, WaitingReason,
    launch::Volume,
    objects::unless_standalone,
    probe::{ProbeKind, ProbeResult},
    resources::QosClass,
};
use keelet_runtime::{OnQueue, digest_config, read_env_sources, read_runtime_handler, watch_objects};

use super::{Executor, Pending, done, yielding};

impl Executor {
    pub(super) fn for_pod<'a>(&'a self, pod: &'a Pod, action: &'a PodAction, on_queue: OnQueue<'a>) -> Pending<'a> {
        let Self { runtime, volumes, plugins, .. } = self;
        let objects = &*self.objects;
        let uid = pod.uid();
        let parent = || self.cgroup_manager.cgroups().pod_parent(uid, QosClass::of(pod));
        match action {
            PodAction::Inspect { known } => yielding(runtime.inspect(uid, known), Outcome::Observed),
            PodAction::EnsureCgroup(limits) => {
                done(async move { self.cgroup_manager.cgroups().ensure_pod(uid, QosClass::of(pod), limits).await })
            }
            PodAction::RemoveCgroup => {
                done(async move { self.cgroup_manager.cgroups().remove_pod(uid, QosClass::of(pod)).await })
            }
            PodAction::SetUpVolume { name } => yielding(self.set_up_volume(pod, name), Outcome::Volume),
            PodAction::TearDownVolumes => done(volumes.tear_down(uid)),
            PodAction::PrepareClaims { status, has_sandbox } => {
                yielding(plugins.dra.prepare(pod, status, *has_sandbox), Outcome::Claims)
            }
            PodAction::UnprepareClaims => done(plugins.dra.unprepare(uid)),
            PodAction::ChooseDevices(holder, choice) => {
                yielding(plugins.devices.preferred(&holder.resource, choice), Outcome::Preferred)
            }
            PodAction::AllocateDevices(holder, ids) => {
                yielding(plugins.devices.allocate(&holder.resource, ids), |grants| Outcome::Granted(Box::new(grants)))
            }
            PodAction::AllocateUserIds => yielding(runtime.allocate_user_ids(uid), Outcome::UserIds),
            PodAction::ReleaseUserIds => done(runtime.release_user_ids(uid)),
            PodAction::ReadRuntimeClass => yielding(read_runtime_handler(objects, pod), Outcome::RuntimeHandler),
            PodAction::ReadEnvSources { container } => {
                yielding(read_env_sources(objects, pod, container), |sources| Outcome::EnvSources(Box::new(sources)))
            }
            PodAction::FindLogins(reference) => yielding(runtime.find_logins(objects, pod, reference), Outcome::Logins),
            PodAction::WatchObjects => done(watch_objects(objects, pod)),
            PodAction::DigestConfig { containers } => {
                yielding(digest_config(objects, pod, containers), Outcome::ConfigDigests)
            }
            PodAction::SignalContainer { id, signal, .. } => {
                done(async move { self.cgroup_manager.cgroups().signal(uid, QosClass::of(pod), id, *signal).await })
            }
            PodAction::Store { status } => done(async move { self.offline()?.store(pod, status).await }),
            PodAction::Unstore => done(async move { self.offline()?.store.remove(uid).await }),
            PodAction::RunSandbox { attempt, context } => {
                announced(async move { runtime.run_sandbox(pod, *attempt, context, &parent(), on_queue).await })
            }
            PodAction::ResizeSandbox(id) => done(runtime.update_sandbox(pod, id)),
            PodAction::StopSandbox(id) => announced(runtime.stop_sandbox(id, on_queue)),
            PodAction::RemoveSandbox(id) => announced(runtime.remove_sandbox(id, on_queue)),
            PodAction::FindImage(reference) => yielding(runtime.find_image(pod, reference), Outcome::FoundImage),
            PodAction::PullImage(pull) => {
                yielding(async move { runtime.pull_image(pod, pull, &parent(), on_queue).await }, Outcome::Image)
            }
            PodAction::CreateContainer { launch, devices } => Box::pin(async move {
                for (resource, ids) in devices {
                    plugins
                        .devices
                        .pre_start(resource, ids)
                        .await
                        .map_err(|failure| failure.with_reason(WaitingReason::CreateContainerConfigError))?;
                }
                after_its_event(runtime.create_container(pod, launch, &parent())).await.map(Outcome::Created)
            }),
            PodAction::StartContainer { name, id, attempt } => {
                announced(runtime.start_container(pod, name, *attempt, id))
            }
            PodAction::MeasureMemory(id) => yielding(runtime.working_set(id), Outcome::WorkingSet),
            PodAction::ResizeContainer { name, id, placement } => {
                done(runtime.update_container(pod, name, id, placement))
            }
            PodAction::MoveContainer { id, placement } => done(runtime.set_cpus(id, placement)),
            PodAction::Hook { target, handler } => {
                done(async move { self.prober.hook(handler, probe_target(pod, target)?).await })
            }
            PodAction::Probe { target, kind } => yielding(self.probe(pod, target, *kind), Outcome::Probed),
            PodAction::StopContainer { id, grace } => announced(runtime.stop_container(uid, id, *grace, on_queue)),
            PodAction::RemoveContainer(id) => announced(runtime.remove_container(uid, id, on_queue)),
            PodAction::WriteCheckpoint(checkpoint) => {
                done(self.store.write_checkpoint(uid.clone(), checkpoint.clone()))
            }
            PodAction::RemoveFiles => done(async move {
                runtime.remove_logs(pod).await?;
                volumes.remove_pod_dir(uid).await
            }),
            PodAction::WriteStatus { object, old, new } => yielding(
                async move { self.api_client()?.patch_status(object, old, new).await },
                |written| match written {
                    Some(Written { status, resource_version }) => {
                        Outcome::Written { status: Box::new(status), resource_version }
                    }
                    None => Outcome::Gone,
                },
            ),
            PodAction::DeleteObject(object) => done(async move { self.api_client()?.delete_pod(object).await }),
            PodAction::CreateMirror { node_uid } => {
                done(async move { self.api_client()?.create_mirror(pod, node_uid).await })
            }
        }
    }

    fn api_client(&self) -> Result<&ApiClient, Failure> {
        unless_standalone(&self.api_client, "the pod's object")
    }

    async fn set_up_volume(&self, pod: &Pod, name: &str) -> Result<Volume, Failure> {
        let node_labels = self.object.borrow().as_ref().map(|object| object.labels.clone()).unwrap_or_default();
        let attachments = self.controller_attaches.then(|| self.object.clone());
        let context =
            keelet_volumes::Context { allocatable: self.capacity.allocatable.clone(), node_labels, attachments };
        self.volumes.set_up(pod, name, &context).await
    }

    async fn probe(&self, pod: &Pod, target: &ContainerTarget, kind: ProbeKind) -> Result<ProbeResult, Failure> {
        let target = probe_target(pod, target)?;
        let probe = kind.of(target.container).ok_or_else(|| Failure::failed("the container has no such probe"))?;
        self.prober.probe(probe, target).await
    }

    pub(super) fn measure(&self, pod: &Pod, action: &PodAction, result: &Result<Outcome, Failure>, took: Duration) {
        let (metrics, failure) = (&self.metrics, result.as_ref().err());
        let started = |name: &str, reason| {
            let reason = failure.map(|failure| failure.reason.unwrap_or(reason).to_string());
            if let Some((role, _)) = pod.container(name) {
                metrics.container_started(role, reason.as_deref());
            }
        };
        match (action, result) {
            (PodAction::Probe { target, kind }, result) => {
                let answer = if let Ok(Outcome::Probed(answer)) = result { Some(answer) } else { None };
                return metrics.probed(pod, &target.container, *kind, answer, took);
            }
            (PodAction::RunSandbox { .. }, _) => {
                metrics.sandbox_started(
                    pod.spec().runtime_class_name.as_deref().unwrap_or_default(),
                    took,
                    failure.is_some(),
                );
            }
            (PodAction::CreateContainer { launch, .. }, Err(_)) => {
                started(&launch.name, WaitingReason::CreateContainerError)
            }
            (PodAction::ReadEnvSources { container }, Err(_)) => {
                started(container, WaitingReason::CreateContainerConfigError)
            }
            (PodAction::StartContainer { name, .. }, _) => started(name, WaitingReason::RunContainerError),
            (PodAction::PullImage(_), Ok(Outcome::Image(image))) => metrics.image_pulled(image.size_bytes, took),
            (PodAction::EnsureCgroup(_), _) => metrics.cgroup_operation("create", took),
            (PodAction::RemoveCgroup, _) => metrics.cgroup_operation("destroy", took),
            (PodAction::WriteStatus { .. }, Ok(_)) => metrics.status_synced(took),

            _ => {}
        }
        let operation = match action {
            PodAction::RunSandbox { .. } | PodAction::CreateContainer { .. } | PodAction::StartContainer { .. } => {
                "create"
            }
            PodAction::StopContainer { .. } | PodAction::StopSandbox(_) => "kill",
            _ => "sync",
        };
        metrics.pod_work(operation, took);
    }
}

/// For a call whose effect the runtime also announces on its event stream.
fn announced<'a, T: Send + 'a>(call: impl Future<Output = Result<T, Failure>> + Send + 'a) -> Pending<'a> {
    done(after_its_event(call))
}

/// An event that came with the reply goes to the core first, so that one inspection covers both.
async fn after_its_event<T>(call: impl Future<Output = T>) -> T {
    let reply = call.await;
    tokio::task::yield_now().await;
    reply
}

fn probe_target<'a>(pod: &'a Pod, target: &'a ContainerTarget) -> Result<keelet_probes::ProbeTarget<'a>, Failure> {
    let (_, container) =
        pod.container(&target.container).ok_or_else(|| Failure::failed("the spec has no such container"))?;
    Ok(keelet_probes::ProbeTarget { pod: pod.uid(), container, id: &target.id, pod_ip: target.pod_ip })
}
