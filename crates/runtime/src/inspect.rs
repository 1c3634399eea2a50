//! Reads all that the runtime has of one pod.

use std::{collections::BTreeMap, time::Duration};

use futures::future::{try_join, try_join_all};
use keelet_model::{
    ContainerId, Failure, PodName, PodUid, SandboxId, Source, Timestamp, annotation, api,
    observation::{AppliedResources, ContainerInstance, Exit, InstanceState, Observation, Sandbox, Stage, StopSpec},
};

use crate::{
    Runtime, cri, files, keys,
    rpc::{self, found},
};

impl Runtime {
    /// The pod's sandboxes and containers. What `known` holds of one that is still in the same state is not asked for
    /// again, so leave a container out of `known` to see its resources afresh.
    pub async fn inspect(&self, uid: &PodUid, known: &Observation) -> Result<Observation, Failure> {
        let selector = || BTreeMap::from([(keys::POD_UID.to_owned(), uid.to_string())]);
        let sandboxes =
            cri::ListPodSandboxRequest { filter: Some(cri::PodSandboxFilter { label_selector: selector() }) };
        let containers =
            cri::ListContainersRequest { filter: Some(cri::ContainerFilter { label_selector: selector() }) };
        let (sandboxes, containers): (cri::ListPodSandboxResponse, cri::BriefContainers) = try_join(
            self.0.runtime.call(rpc::LIST_SANDBOXES, &sandboxes),
            self.0.runtime.call(rpc::LIST_CONTAINERS, &containers),
        )
        .await?;
        let (found_sandboxes, instances) = try_join(
            try_join_all(sandboxes.items.iter().map(|listed| self.sandbox(listed, known))),
            try_join_all(containers.containers.iter().map(|listed| self.instance(uid, listed, known))),
        )
        .await?;
        let mut observation =
            Observation { owner: None, sandboxes: present(found_sandboxes), instances: present(instances) };
        if !observation.is_empty() {
            observation.owner = (sandboxes.items.first().and_then(sandbox_owner))
                .or_else(|| known.owner.clone())
                .or_else(|| containers.containers.first().map(container_owner));
        }
        Ok(observation)
    }

    pub(crate) async fn container_status(&self, id: &str) -> Result<Option<cri::ContainerStatus>, Failure> {
        let reply = found(self.0.runtime.call(rpc::CONTAINER_STATUS, &cri::Text::of(id)).await)?;
        Ok(reply.and_then(|reply: cri::ContainerStatusResponse| reply.status))
    }

    async fn sandbox(&self, listed: &cri::PodSandbox, known: &Observation) -> Result<Option<Sandbox>, Failure> {
        let ready = listed.state() == cri::PodSandboxState::SandboxReady;
        let same = known.sandboxes.iter().find(|each| each.id.as_str() == listed.id && each.ready == ready);
        // Some runtimes show a sandbox as ready before its network is set up.
        if let Some(same) = same.filter(|same| !ready || same.host_network || !same.ips.is_empty()) {
            return Ok(Some(same.clone()));
        }
        self.sandbox_status(&listed.id).await
    }

    pub(crate) async fn sandbox_status(&self, id: &str) -> Result<Option<Sandbox>, Failure> {
        let reply = found(self.0.runtime.call(rpc::SANDBOX_STATUS, &cri::Text::of(id)).await)?;
        Ok(reply.and_then(|reply: cri::PodSandboxStatusResponse| reply.status).map(|status| sandbox(id, status)))
    }

    async fn instance(
        &self,
        uid: &PodUid,
        listed: &cri::BriefContainer,
        known: &Observation,
    ) -> Result<Option<ContainerInstance>, Failure> {
        let now = stage(listed.state);
        let same = known.instances.iter().find(|each| each.id.as_str() == listed.id);
        // Under Docker only its status tells that a created container has failed to start.
        if let Some(same) = same
            && matches!(same.state.stage(), Stage::Running | Stage::Exited)
            && same.state.stage().is_listed_as(now)
        {
            return Ok(Some(same.clone()));
        }
        let Some(status) = self.container_status(&listed.id).await? else { return Ok(None) };
        let mut instance = instance(listed, &status);
        self.note_mounted_images(&instance.id, &status);
        if let InstanceState::Exited(exit) = &mut instance.state {
            // A disk that hangs must not keep the exit from being seen.
            let own = self.on_disk(uid, move |_| Ok(files::termination_message(&status))).await;
            let own = own.unwrap_or_else(|failure| format!("Error on reading termination log: {failure}"));
            let separator = if exit.message.is_empty() || own.is_empty() { "" } else { ": " };
            exit.message.extend([separator, &own]);
        }
        Ok(Some(instance))
    }
}

/// The caller keeps these for as long as the pod lives, so they get no spare room.
fn present<T>(items: Vec<Option<T>>) -> Vec<T> {
    let mut present: Vec<_> = items.into_iter().flatten().collect();
    present.shrink_to_fit();
    present
}

pub(crate) fn stage(state: i32) -> Stage {
    match cri::ContainerState::try_from(state) {
        Ok(cri::ContainerState::ContainerCreated) => Stage::Created,
        Ok(cri::ContainerState::ContainerRunning) => Stage::Running,
        Ok(cri::ContainerState::ContainerExited) => Stage::Exited,
        _ => Stage::Unknown,
    }
}

fn sandbox_owner(sandbox: &cri::PodSandbox) -> Option<(PodName, Source)> {
    let metadata = sandbox.metadata.clone()?;
    let source = Source::from_annotation(sandbox.annotations.get(annotation::SOURCE).map(String::as_str));
    Some((PodName { namespace: metadata.namespace, name: metadata.name }, source))
}

/// A container does not record its pod's source.
fn container_owner(container: &cri::BriefContainer) -> (PodName, Source) {
    let label = |key: &str| {
        let label = container.labels.iter().find(|label| label.key == key);
        label.map(|label| String::from_utf8_lossy(&label.value).into_owned()).unwrap_or_default()
    };
    (PodName { namespace: label(keys::POD_NAMESPACE), name: label(keys::POD_NAME) }, Source::Api)
}

fn sandbox(id: &str, status: cri::PodSandboxStatus) -> Sandbox {
    let ready = status.state() == cri::PodSandboxState::SandboxReady;
    let namespaces = status.linux.and_then(|linux| linux.namespaces?.options);
    let host_network = namespaces.is_some_and(|options| options.network() == cri::NamespaceMode::Node);
    let network = if host_network { Default::default() } else { status.network.unwrap_or_default() };
    let ips = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|ip| ip.value));
    Sandbox {
        id: SandboxId::new(id),
        attempt: status.metadata.map_or(0, |metadata| metadata.attempt),
        ready,
        created_at: time(status.created_at).unwrap_or_default(),
        host_network,
        runtime_handler: status.runtime_handler,
        ips: ips.filter_map(|ip| ip.parse().ok()).collect(),
    }
}

fn instance(listed: &cri::BriefContainer, status: &cri::ContainerStatus) -> ContainerInstance {
    let metadata = status.metadata.clone().unwrap_or_default();
    let annotation = |key: &str| status.annotations.get(key).map(String::as_str);
    let grace = annotation(keys::DELETION_GRACE).or(annotation(keys::TERMINATION_GRACE));
    let pre_stop: Option<api::LifecycleHandler> =
        annotation(keys::PRE_STOP).and_then(|json| serde_json::from_slice(json.as_bytes()).ok());
    ContainerInstance {
        id: ContainerId::new(&listed.id),
        sandbox: SandboxId::new(&listed.pod_sandbox_id),
        name: status.labels.get(keys::CONTAINER_NAME).cloned().unwrap_or(metadata.name),
        attempt: metadata.attempt,
        state: match stage(status.state) {
            Stage::Created => InstanceState::Created,
            Stage::Running => InstanceState::Running,
            Stage::Unknown => InstanceState::Unknown,
            Stage::Exited => InstanceState::Exited(Exit {
                code: status.exit_code,
                reason: status.reason.clone(),
                message: status.message.clone(),
                finished_at: time(status.finished_at),
            }),
        },
        started_at: time(status.started_at),
        image: status.image.as_ref().map(|spec| spec.image.clone()).unwrap_or_default(),
        image_ref: status.image_ref.clone(),
        hash: annotation(keys::HASH).and_then(|hex| u32::from_str_radix(hex, 16).ok()),
        crash_streak: annotation(keys::CRASH_STREAK).and_then(|count| count.parse().ok()).unwrap_or_default(),
        config: annotation(keys::CONFIG_DIGEST).and_then(|hex| hex.parse().ok()),
        stop_spec: StopSpec {
            grace: grace.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs),
            pre_stop: pre_stop.map(Box::new),
            ports: annotation(keys::PORTS)
                .and_then(|json| serde_json::from_slice(json.as_bytes()).ok())
                .unwrap_or_default(),
        },
        resources: status.resources.as_ref().and_then(|resources| resources.linux.as_ref()).map(applied),
        user: status.user.as_ref().and_then(|user| user.linux.as_ref()).map(user),
    }
}

fn applied(resources: &cri::LinuxContainerResources) -> AppliedResources {
    let amount = |value: i64| u64::try_from(value).unwrap_or_default();
    let millis = amount(resources.cpu_quota).saturating_mul(1000).checked_div(amount(resources.cpu_period));
    AppliedResources {
        cpu_shares: amount(resources.cpu_shares),
        cpu_limit_millis: millis.unwrap_or_default(),
        memory_limit_bytes: amount(resources.memory_limit_in_bytes),
        cpus: resources.cpuset_cpus.clone(),
        memory_nodes: resources.cpuset_mems.clone(),
    }
}

fn user(user: &cri::LinuxContainerUser) -> api::ContainerUser {
    let supplemental_groups = Some(user.supplemental_groups.clone()).filter(|groups| !groups.is_empty());
    api::ContainerUser { linux: Some(api::LinuxContainerUser { uid: user.uid, gid: user.gid, supplemental_groups }) }
}

/// "Never" is zero, or for Docker the year 1.
fn time(nanoseconds: i64) -> Option<Timestamp> {
    if nanoseconds > 0 { Timestamp::from_nanosecond(nanoseconds.into()).ok() } else { None }
}
