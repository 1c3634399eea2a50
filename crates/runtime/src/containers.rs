//! Makes, starts, resizes, stops and removes containers.

use std::{
    collections::btree_map::Entry,
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_model::{
    ContainerId, ContainerSpec, Failure, FailureKind, Pod, PodUid, WaitingReason, items,
    launch::{ContainerLaunch, Placement, SubPath, Volume},
    observation::Stage,
};

use crate::{
    OnQueue, Runtime,
    config::{self, EnvFiles, Environment, Facts, Prepared, path_text},
    cri,
    files::{self, ContainerFiles},
    inspect::stage,
    rpc::{self, found},
};

impl Runtime {
    /// Makes the container's own files (its log directory, `/etc/hosts` and termination message), binds its subPaths,
    /// and then creates it.
    pub async fn create_container(
        &self,
        pod: &Pod,
        launch: &ContainerLaunch,
        cgroup_parent: &str,
    ) -> Result<ContainerId, Failure> {
        let request = self.prepare_container(pod, launch, cgroup_parent).await;
        let request = request.map_err(|failure| failure.with_reason(WaitingReason::CreateContainerConfigError))?;
        match self.0.runtime.call::<cri::Text>(rpc::CREATE_CONTAINER, &request).await {
            Ok(id) => Ok(ContainerId::new(&id.value)),
            Err(error) => Err(error.into_bare_failure().with_reason(WaitingReason::CreateContainerError)),
        }
    }

    /// Also links the log of this attempt where log collectors look for it.
    pub async fn start_container(&self, pod: &Pod, name: &str, attempt: u32, id: &ContainerId) -> Result<(), Failure> {
        // First, so that a crash cannot leave a running container whose log nobody collects.
        let log = self.log_file(pod, name, attempt);
        let link = files::log_link(&self.0.settings, pod.name(), pod.namespace(), name, id);
        if let Err(failure) = self.on_disk(pod.uid(), move |_| files::make_link(&log, &link)).await {
            tracing::warn!(?pod, error = failure.message, "cannot link a container's log");
        }
        let started = self.0.runtime.call(rpc::START_CONTAINER, &cri::Text::of(id)).await;
        started.map_err(|error| error.into_bare_failure().with_reason(WaitingReason::RunContainerError))
    }

    /// Returns once the container has ended. The runtime kills it after `grace`.
    pub async fn stop_container(
        &self,
        pod: &PodUid,
        id: &ContainerId,
        grace: Duration,
        on_queue: OnQueue<'_>,
    ) -> Result<(), Failure> {
        let request = cri::StopContainerRequest { container_id: id.to_string(), timeout: rpc::seconds(grace) };
        let time_limit = grace.saturating_add(self.0.settings.request_timeout);
        let stop = self.0.runtime.call_within(time_limit, rpc::STOP_CONTAINER, &request);
        found::<()>(self.0.stops.of(pod).run(on_queue, stop).await)?;
        Ok(())
    }

    /// Its logs, their link and its termination message go too.
    pub async fn remove_container(&self, pod: &PodUid, id: &ContainerId, on_queue: OnQueue<'_>) -> Result<(), Failure> {
        let status = match self.container_status(id.as_str()).await {
            // A record too damaged to show can still be removed. Its files go with the pod.
            Err(failure) if failure.kind == FailureKind::Failed => None,
            status => status?,
        };
        self.tear_down(rpc::REMOVE_CONTAINER, id.as_str(), on_queue).await?;
        let Some(status) = status else { return Ok(()) };
        let (uid, id) = (pod.clone(), id.clone());
        self.on_disk(pod, move |settings| files::remove_container_files(settings, &uid, &id, &status)).await
    }

    /// Gives a running container the resources that it has in `pod`.
    pub async fn update_container(
        &self,
        pod: &Pod,
        name: &str,
        id: &ContainerId,
        placement: &Placement,
    ) -> Result<(), Failure> {
        self.update(id, config::container_resources(&self.0.settings, pod, spec(pod, name)?, placement)).await
    }

    /// Moves a container to other CPUs and memory nodes. Its limits stay.
    pub async fn set_cpus(&self, id: &ContainerId, placement: &Placement) -> Result<(), Failure> {
        let resources = cri::LinuxContainerResources {
            cpuset_cpus: placement.cpus.clone(),
            cpuset_mems: placement.memory_nodes.clone(),
            ..Default::default()
        };
        self.update(id, resources).await
    }

    /// Where the container's log is, and whether it still runs. `None` if the runtime does not know the container.
    pub async fn log_state(&self, id: &ContainerId) -> Result<Option<(PathBuf, bool)>, Failure> {
        let status = self.container_status(id.as_str()).await?;
        Ok(status.map(|status| (status.log_path.into(), stage(status.state) == Stage::Running)))
    }

    /// Where that attempt's log is written.
    pub fn log_file(&self, pod: &Pod, name: &str, attempt: u32) -> PathBuf {
        self.0.settings.log_dir(pod).join(config::log_name(name, attempt))
    }

    /// Has the runtime make a new log file, after the old one has been renamed.
    pub async fn reopen_log(&self, id: &ContainerId) -> Result<(), Failure> {
        Ok(self.0.runtime.call(rpc::REOPEN_LOG, &cri::Text::of(id)).await?)
    }

    /// Has the runtime write the container's state to the archive at `location`.
    pub async fn checkpoint(
        &self,
        id: &ContainerId,
        location: &Path,
        timeout: Option<Duration>,
    ) -> Result<(), Failure> {
        let timeout = timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(self.0.settings.request_timeout);
        let request = cri::CheckpointContainerRequest {
            container_id: id.to_string(),
            location: path_text(location),
            timeout: rpc::seconds(timeout),
        };
        Ok(self.0.runtime.call_within(timeout, rpc::CHECKPOINT, &request).await?)
    }

    async fn update(&self, id: &ContainerId, resources: cri::LinuxContainerResources) -> Result<(), Failure> {
        let request = cri::UpdateContainerResourcesRequest { container_id: id.to_string(), linux: Some(resources) };
        Ok(self.0.runtime.call(rpc::UPDATE_CONTAINER, &request).await?)
    }

    async fn prepare_container(
        &self,
        pod: &Pod,
        launch: &ContainerLaunch,
        cgroup_parent: &str,
    ) -> Result<cri::CreateContainerRequest, Failure> {
        let (settings, container) = (&self.0.settings, spec(pod, &launch.name)?);
        let support = self.check_support(pod, &launch.context).await?;
        let env_files = self.read_env_files(pod, container, launch).await?;
        let environment = Environment::new(pod, container, launch, &env_files, &self.0.settings.allocatable)?;
        let sub_paths = self.sub_paths(pod, container, launch, &environment).await?;
        let own_files = ContainerFiles::plan(settings, pod, container, launch);
        let own_mounts = own_files.mounts(settings, container);
        let resolv_conf = self.on_disk(pod.uid(), move |settings| {
            own_files.make()?;
            files::read_resolv_conf(settings)
        });
        let facts = Facts { context: &launch.context, support, resolv_conf: resolv_conf.await? };
        let prepared = Prepared { environment, sub_paths, own_mounts };
        Ok(cri::CreateContainerRequest {
            pod_sandbox_id: launch.sandbox.to_string(),
            config: Some(config::container(settings, pod, container, launch, &facts, prepared)?),
            sandbox_config: Some(config::sandbox(settings, pod, &facts, launch.sandbox_attempt, cgroup_parent)?.0),
        })
    }

    async fn read_env_files(
        &self,
        pod: &Pod,
        container: &ContainerSpec,
        launch: &ContainerLaunch,
    ) -> Result<EnvFiles, Failure> {
        let mut env_files = EnvFiles::new();
        for variable in items(&container.env) {
            let Some(selector) = variable.value_from.as_ref().and_then(|source| source.file_key_ref.as_ref()) else {
                continue;
            };
            let name = &selector.volume_name;
            let Some(Volume::Path { path: volume, .. }) = launch.volumes.get(name) else {
                return Err(Failure::failed(format_args!("cannot find the volume {name:?} referenced by FileKeyRef")));
            };
            let Entry::Vacant(entry) = env_files.entry((name.clone(), selector.path.clone())) else { continue };
            let (volume, path) = (volume.clone(), selector.path.clone());
            // The pod controls what is in its volume, so a read that hangs must not take the thread that cleans up.
            let subject = format!("the env files of pod {}", pod.uid());
            if let Some(content) =
                self.on_disk_for_node(&subject, move |_| files::read_env_file(&volume, &path)).await?
            {
                entry.insert(content);
            }
        }
        Ok(env_files)
    }

    /// See [`Prepared::sub_paths`].
    async fn sub_paths(
        &self,
        pod: &Pod,
        container: &ContainerSpec,
        launch: &ContainerLaunch,
        environment: &Environment,
    ) -> Result<Vec<Option<String>>, Failure> {
        let mut resolved = Vec::new();
        for (index, mount) in items(&container.volume_mounts).iter().enumerate() {
            resolved.push(match (config::sub_path(mount, environment)?, launch.volumes.get(&mount.name)) {
                (Some(sub_path), Some(Volume::Path { path, .. })) => {
                    let (container, volume) = (container.name.as_str(), mount.name.as_str());
                    let wanted =
                        SubPath { pod: pod.uid(), container, index, volume, volume_path: path, sub_path: &sub_path };
                    let bound = self.0.sub_paths.bind(wanted).await.map_err(|failure| {
                        Failure::failed(format_args!(
                            "failed to prepare subPath for volumeMount {volume:?} of container {container:?}: {failure}"
                        ))
                    })?;
                    Some(path_text(&bound))
                }
                (sub_path, _) => sub_path,
            });
        }
        Ok(resolved)
    }
}

fn spec<'a>(pod: &'a Pod, name: &str) -> Result<&'a ContainerSpec, Failure> {
    let container = pod.container(name).map(|(_, container)| container);
    container.ok_or_else(|| Failure::failed(format_args!("pod {} has no container {name:?}", pod.full_name())))
}
