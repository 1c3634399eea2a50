//! What `keelet-switch` needs of the node and the cluster: the check after a restart, and the Node's label.

use std::{ffi::OsString, time::Duration};

use keelet_api_client::{ApiClient, PatchKind, escape};
use keelet_model::{
    Failure, PodName, PodUid, Source, Timestamp, api, items,
    observation::{ContainerInstance, InstanceState, Observation},
};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use crate::{
    agent::Agent,
    doctor::{Found, RunningAgent, observe, with_timeout},
};

/// It is `true` on a Node whose switch is on.
const LABEL: &str = "keelet.io/active";
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// For how long the node must stay well. A new agent has acted on every pod well within this.
const SETTLE: Duration = Duration::from_secs(10);
/// A container that was restarted less than this many seconds ago is in a crash loop.
const CRASH_LOOP_SECONDS: i64 = 600;

/// Sets or removes the label, with the credentials of the agent that is running. A standalone node has none.
pub(crate) async fn label(is_on: bool) -> Result<(), Failure> {
    let Some(api_client) = RunningAgent::find().await?.api_client().await? else { return Ok(()) };
    let patch = json!({"metadata": {"labels": {LABEL: is_on.then_some("true")}}});
    let patched =
        with_timeout(api_client.patch::<IgnoredAny>(&node_path(&api_client), PatchKind::Strategic, &patch)).await;
    patched?.ok_or_else(|| Failure::failed("the Node does not exist"))?;
    Ok(())
}

/// Runs `restart`, and waits until keelet has kept the node Ready for a while. Returns how many containers ran before.
pub(crate) async fn verify(agent: &Agent, restart: &[OsString], timeout: Duration) -> Result<usize, Failure> {
    let running = RunningAgent::find().await?;
    let (runtime, api_client) = (running.runtime().await?, running.api_client().await?);
    let before = observe(&runtime).await?;
    let (began, deadline) = (Timestamp::now(), Instant::now() + timeout);
    tokio::time::timeout(timeout, run(restart)).await.map_err(|_| Failure::failed("the restart did not end"))??;
    let mut well_since = None;
    loop {
        let state = match observe(&runtime).await {
            Ok(now) => {
                check_containers(&before, &now, began, api_client.as_ref()).await?;
                check_ready(agent, api_client.as_ref()).await
            }
            Err(failure) => Err(failure),
        };
        match state {
            Ok(()) if well_since.get_or_insert_with(Instant::now).elapsed() >= SETTLE => {
                return Ok(before.values().flat_map(|seen| &seen.instances).filter(|it| is_running(it)).count());
            }
            Ok(()) => {}
            Err(why) if Instant::now() >= deadline => return Err(why.context(format_args!("after {timeout:?}"))),
            Err(_) => well_since = None,
        }
        sleep(POLL_PERIOD).await;
    }
}

async fn run(command: &[OsString]) -> Result<(), Failure> {
    let (program, args) = command.split_first().ok_or_else(|| Failure::failed("no command is given"))?;
    let failed = |cause: &dyn std::fmt::Display| Failure::failed(cause).context(program.display());
    let status = Command::new(program).args(args).kill_on_drop(true).status().await.map_err(|error| failed(&error))?;
    if status.success() { Ok(()) } else { Err(failed(&status)) }
}

async fn check_ready(agent: &Agent, api_client: Option<&ApiClient>) -> Result<(), Failure> {
    if let Some(why) = agent.top(None).await?.not_ready {
        return Err(Failure::failed(why).context("the node is not ready"));
    }
    let Some(api_client) = api_client else { return Ok(()) };
    let node = with_timeout(api_client.get::<api::Node>(&node_path(api_client))).await?;
    let status = node.and_then(|node| node.status).unwrap_or_default();
    let is_ours = status.node_info.is_some_and(|info| info.kubelet_version.contains("+keelet"));
    let is_ready = items(&status.conditions).iter().any(|each| each.type_ == "Ready" && each.status == "True");
    if is_ours && is_ready { Ok(()) } else { Err(Failure::failed("the API server has no Ready status from keelet")) }
}

/// Fails for a container that ran before and has stopped for no reason of its own.
async fn check_containers(
    before: &Found,
    now: &Found,
    began: Timestamp,
    api_client: Option<&ApiClient>,
) -> Result<(), Failure> {
    for (uid, seen) in before {
        let Some((pod, source)) = &seen.owner else { continue };
        let Some(lost) = seen.instances.iter().find(|instance| is_lost(instance, now.get(uid), began)) else {
            continue;
        };
        let was_meant_to_end = match (source, api_client) {
            (Source::Api, Some(api_client)) => is_ending(api_client, pod, uid).await?,
            _ => false,
        };
        if !was_meant_to_end {
            return Err(Failure::failed(format_args!("container {} of pod {pod} was stopped", lost.name)));
        }
    }
    Ok(())
}

fn is_lost(instance: &ContainerInstance, now: Option<&Observation>, began: Timestamp) -> bool {
    let is_recent = |started| began.duration_since(started).as_secs() < CRASH_LOOP_SECONDS;
    if !is_running(instance) || (instance.attempt > 0 && instance.started_at.is_some_and(is_recent)) {
        return false;
    }
    let Some(now) = now else { return true };
    match now.latest_instance(&instance.name) {
        Some(latest) if latest.id == instance.id => match &latest.state {
            // It has done its work, as an init container does, and its pod goes on.
            InstanceState::Exited(exit) => exit.code != 0 || !now.latest_sandbox().is_some_and(|sandbox| sandbox.ready),
            _ => false,
        },
        _ => true,
    }
}

/// Whether the pod has been deleted or has succeeded.
async fn is_ending(api_client: &ApiClient, name: &PodName, uid: &PodUid) -> Result<bool, Failure> {
    // A node may list its own pods, but is forbidden to get one that is gone.
    #[derive(serde::Deserialize)]
    struct List {
        items: Option<Vec<api::Pod>>,
    }
    let (namespace, node) = (escape(&name.namespace), escape(api_client.node_name()));
    let path = format!("/api/v1/namespaces/{namespace}/pods?fieldSelector=spec.nodeName%3D{node}");
    let pods = with_timeout(api_client.get::<List>(&path)).await?.and_then(|list| list.items).unwrap_or_default();
    let Some(pod) = pods.iter().find(|pod| pod.metadata.uid.as_deref() == Some(uid.as_str())) else { return Ok(true) };
    let status = pod.status.as_ref();
    let phase = status.and_then(|status| status.phase.as_deref());
    // A Job's sandbox stops a moment before its phase is written.
    let runs_once = pod.spec.as_ref().is_some_and(|spec| spec.restart_policy.as_deref() != Some("Always"));
    let was_ended_by_the_node = status.is_some_and(|status| status.reason.is_some());
    Ok(pod.metadata.deletion_timestamp.is_some() || phase == Some("Succeeded") || (runs_once && !was_ended_by_the_node))
}

fn is_running(instance: &ContainerInstance) -> bool {
    instance.state == InstanceState::Running
}

fn node_path(api_client: &ApiClient) -> String {
    format!("/api/v1/nodes/{}", escape(api_client.node_name()))
}
