//! `/containerLogs`: what `kubectl logs` reads.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use keelet_logs::{Options, Output};
use keelet_model::{ContainerId, api, control::EXPLAIN_SINCE_TIME, items, request::reads_rotated_logs, text::quote};

use super::Call;
use crate::{
    Containers,
    api::Api,
    query::Query,
    reply::{self, JSON, Refusal, Reply, TEXT},
};

const RUNNING_CHECK: Duration = Duration::from_secs(1);

pub(super) async fn serve(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    let mut options = options(&call.query, api.settings.split_log_streams)?;
    let (pod, name) = (call.argument(1), call.container_name());
    let no_such_pod = || Refusal::not_found(format!("pod {} does not exist", quote(pod)));
    if call.query.get("sinceTime") == Some(EXPLAIN_SINCE_TIME) {
        let explanation = api.backends.agent.explain(call.pod_name()).await.map_err(Refusal::internal)?;
        return Ok(reply::whole(JSON, explanation.ok_or_else(no_such_pod)?));
    }
    let view = call.pod(api).await.ok_or_else(no_such_pod)?;
    if view.pod.container(name).is_none() {
        return Err(Refusal::not_found(format!("container {} not found in pod {}", quote(name), quote(pod))));
    }
    options.rotated_files = reads_rotated_logs(&view.pod) == Some(true);
    let full_id =
        choose_instance(&view.status, pod, name, call.query.flag("previous")).map_err(Refusal::bad_request)?;
    let id = ContainerId::new(full_id.split_once("://").map_or(full_id, |(_, id)| id));
    let unavailable = format!("unable to retrieve container logs for {full_id}");
    let log = api.backends.containers.log(&id).await;
    let log = log.map_err(|failure| Refusal::bad_request(failure.context(&unavailable)))?;
    let log = log.ok_or_else(|| Refusal::bad_request(unavailable))?;
    let chunks = if log.running && call.query.flag("follow") {
        api.followers.follow(log.path.clone(), options, stopped(api.backends.containers.clone(), id)).await
    } else {
        keelet_logs::read(log.path.clone(), options).await
    };
    let unreadable = |error| Refusal::bad_request(format!("failed to open log file {:?}: {error}", log.path));
    Ok(reply::streamed(TEXT, chunks.map_err(unreadable)?))
}

/// A runtime that is away says nothing about its containers, so following outlasts its restart.
async fn stopped(containers: Arc<dyn Containers>, id: ContainerId) {
    loop {
        tokio::time::sleep(RUNNING_CHECK).await;
        if containers.log(&id).await.is_ok_and(|log| !log.is_some_and(|log| log.running)) {
            return;
        }
    }
}

fn options(query: &Query, split_streams: bool) -> Result<Options, Refusal> {
    let undecodable = || Refusal::bad_request(r#"{"message": "Unable to decode query."}"#);
    let invalid = || Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, r#"{"message": "Invalid request."}"#);
    let at_least = |least: i64, name| match query.parsed::<i64>(name).map_err(|_| undecodable())? {
        Some(number) if number < least => Err(invalid()),
        number => Ok(number),
    };
    let tail_lines = match query.get("tail") {
        None | Some("") => at_least(0, "tailLines")?,
        Some("all") => None,
        Some(_) => at_least(0, "tail")?,
    };
    let since = match (at_least(1, "sinceSeconds")?, query.parsed("sinceTime").map_err(|_| undecodable())?) {
        (Some(_), Some(_)) => return Err(invalid()),
        (Some(seconds), None) => Timestamp::now().checked_sub(SignedDuration::from_secs(seconds)).ok(),
        (None, time) => time,
    };
    let only = match query.get("stream") {
        None | Some("" | "All") => None,
        Some(stream) if !split_streams => {
            let advice = "Please enable PodLogsQuerySplitStreams feature gate in kubelet";
            let message = format!("unable to return the given log stream: {}. {advice}", quote(stream));
            return Err(Refusal::bad_request(message));
        }
        Some("Stdout") if tail_lines.is_none() => Some(Output::Stdout),
        Some("Stderr") if tail_lines.is_none() => Some(Output::Stderr),
        Some(_) => return Err(invalid()),
    };
    Ok(Options {
        tail_lines: tail_lines.map(i64::unsigned_abs),
        limit_bytes: at_least(1, "limitBytes")?.map(i64::unsigned_abs),
        since,
        timestamps: query.flag("timestamps"),
        only,
        rotated_files: false,
    })
}

/// The id of the container instance whose log is meant, or why there is none.
fn choose_instance<'a>(status: &'a api::PodStatus, pod: &str, name: &str, previous: bool) -> Result<&'a str, String> {
    let subject = format!("container {} in pod {}", quote(name), quote(pod));
    let lists = [&status.container_statuses, &status.init_container_statuses, &status.ephemeral_container_statuses];
    let found = lists.into_iter().flat_map(items).find(|status| status.name == name);
    let status = found.ok_or_else(|| format!("{subject} is not available"))?;
    let id = |id: &'a Option<String>| id.as_deref().filter(|id| !id.is_empty());
    let ended = |state: &'a Option<api::ContainerState>| state.as_ref()?.terminated.as_ref();
    let ended_id = |state| id(&ended(state)?.container_id);
    if previous {
        return ended_id(&status.last_state).ok_or_else(|| format!("previous terminated {subject} not found"));
    }
    if status.state.as_ref().is_some_and(|state| state.running.is_some()) {
        return id(&status.container_id).ok_or_else(|| format!("{subject} is not available"));
    }
    if ended(&status.state).or(ended(&status.last_state)).is_some() {
        return ended_id(&status.state)
            .or(ended_id(&status.last_state))
            .ok_or_else(|| format!("{subject} is terminated"));
    }
    let waiting = status.state.as_ref().and_then(|state| state.waiting.as_ref());
    Err(match waiting.map(|waiting| waiting.reason.as_deref().unwrap_or_default()) {
        Some("ErrImagePull") => format!("{subject} is waiting to start: image can't be pulled"),
        Some("ImagePullBackOff") => format!("{subject} is waiting to start: trying and failing to pull image"),
        Some(reason) => format!("{subject} is waiting to start: {reason}"),
        None => format!("{subject} is waiting to start - no logs yet"),
    })
}
