//! The endpoints that act on a running pod: exec, attach, port-forward, run and checkpoint.

use std::{fs::DirBuilder, num::NonZeroU16, os::unix::fs::DirBuilderExt, time::Duration};

use jiff::Timestamp;
use keelet_model::{ContainerId, observation::InstanceState, text::quote, view::PodView};

use super::{Call, body_text};
use crate::{
    Stdio,
    api::Api,
    query::Query,
    relay::{self, relay, websocket},
    reply::{self, JSON, Refusal, Reply},
};

pub(super) async fn exec(api: &Api, call: Call) -> Result<Reply, Refusal> {
    let stdio = stdio(&call.query)?;
    let id = running_container(&pod(api, &call).await?, &call)?;
    relay::require_upgrade(&call.request)?;
    let command = call.query.all("command").map(str::to_owned).collect();
    let url = api.backends.containers.exec_url(&id, command, stdio).await.map_err(Refusal::internal)?;
    relay_command(api, call, &url, stdio).await
}

pub(super) async fn attach(api: &Api, call: Call) -> Result<Reply, Refusal> {
    let mut stdio = stdio(&call.query)?;
    let view = pod(api, &call).await?;
    let id = running_container(&view, &call)?;
    relay::require_upgrade(&call.request)?;
    // Whether there is a terminal was settled when the container was made.
    stdio.tty = view.pod.container(call.container_name()).is_some_and(|(_, spec)| spec.tty == Some(true));
    stdio.stderr &= !stdio.tty;
    let url = api.backends.containers.attach_url(&id, stdio).await.map_err(Refusal::internal)?;
    relay_command(api, call, &url, stdio).await
}

async fn relay_command(api: &Api, call: Call, url: &str, stdio: Stdio) -> Result<Reply, Refusal> {
    if websocket::CHANNELS.applies(api, &call.request) {
        websocket::command(api, call.request, url, stdio).await
    } else {
        relay(api, call.request, url).await
    }
}

pub(super) async fn port_forward(api: &Api, call: Call) -> Result<Reply, Refusal> {
    let is_tunnel = websocket::TUNNEL.applies(api, &call.request);
    // Over SPDY, each stream names its own port.
    let ports = if websocket::is_requested(&call.request) && !is_tunnel { ports(&call.query)? } else { Vec::new() };
    let view = pod(api, &call).await?;
    if !has_uid(&view, call.arguments.get(2)) {
        return Err(Refusal::not_found("pod not found"));
    }
    let sandbox = view.observation.latest_sandbox().filter(|sandbox| sandbox.ready);
    let full_name = format!("{}_{}", view.pod.name(), view.pod.namespace());
    let sandbox = sandbox.ok_or_else(|| Refusal::internal(format!("pod not found ({})", quote(&full_name))))?;
    relay::require_upgrade(&call.request)?;
    let url = api.backends.containers.port_forward_url(&sandbox.id, ports).await.map_err(Refusal::internal)?;
    if is_tunnel { websocket::tunnel(api, call.request, &url).await } else { relay(api, call.request, &url).await }
}

pub(super) async fn run(api: &Api, call: Call) -> Result<Reply, Refusal> {
    let id = running_container(&pod(api, &call).await?, &call)?;
    let form = Query::parse(&body_text(api, call.request.into_body()).await?);
    let line = form.get("cmd").or(call.query.get("cmd")).unwrap_or_default();
    let command = line.split(' ').map(str::to_owned).collect();
    match api.backends.containers.run(&id, command).await.map_err(Refusal::internal)? {
        (0, output) => Ok(reply::whole(JSON, output)),
        (code, output) => {
            Err(Refusal::internal(format!("command '{line}' exited with {code}: {}", String::from_utf8_lossy(&output))))
        }
    }
}

pub(super) async fn checkpoint(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    let directory = api.settings.checkpoint_dir.clone().ok_or_else(Refusal::no_such_page)?;
    let (view, name) = (pod(api, call).await?, call.container_name());
    if view.pod.container(name).is_none() {
        return Err(Refusal::not_found(format!("container {name} does not exist")));
    }
    let seconds = call.query.all("timeout").last().map(str::parse::<u32>).transpose();
    let seconds = seconds.map_err(|_| Refusal::not_found("cannot parse value of timeout parameter"))?;
    let timeout = seconds.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    let failed =
        |cause: String| Refusal::internal(format!("checkpointing of {} failed ({cause})", call.arguments.join("/")));
    let id = running_container(&view, call).map_err(|refusal| failed(refusal.message))?;
    // No argument holds a slash, so the archive stays in its directory.
    let (namespace, pod) = (call.argument(0), call.argument(1));
    let archive = directory.join(format!("checkpoint-{pod}_{namespace}-{name}-{:.0}.tar", Timestamp::now()));
    let make = move || DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let made =
        api.files.run("/checkpoint", "the checkpoint directory", make).await.unwrap_or_else(|late| Err(late.into()));
    made.map_err(|error| failed(format!("{}: {error}", archive.display())))?;
    api.backends.containers.checkpoint(&id, &archive, timeout).await.map_err(|failure| failed(failure.message))?;
    Ok(reply::whole(JSON, serde_json::json!({ "items": [archive.to_string_lossy()] }).to_string()))
}

async fn pod(api: &Api, call: &Call) -> Result<PodView, Refusal> {
    call.pod(api).await.ok_or_else(|| Refusal::not_found("pod does not exist"))
}

/// A static pod answers to its mirror's UID too.
fn has_uid(view: &PodView, wanted: Option<&String>) -> bool {
    wanted.is_none_or(|wanted| view.mirror_uid.iter().chain([view.pod.uid()]).any(|uid| uid.as_str() == wanted))
}

fn running_container(view: &PodView, call: &Call) -> Result<ContainerId, Refusal> {
    let name = call.container_name();
    let uid = match call.arguments.as_slice() {
        [_namespace, _pod, uid, _container] => Some(uid),
        _ => None,
    };
    match view.observation.latest_instance(name) {
        Some(instance) if instance.state == InstanceState::Running && has_uid(view, uid) => Ok(instance.id.clone()),
        _ => Err(Refusal::internal(format!("container not found ({})", quote(name)))),
    }
}

fn stdio(query: &Query) -> Result<Stdio, Refusal> {
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|name| query.get(name) == Some("1"));
    let stderr = stderr && !tty;
    if !(stdin || stdout || stderr) {
        return Err(Refusal::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    Ok(Stdio { stdin, stdout, stderr, tty })
}

fn ports(query: &Query) -> Result<Vec<u16>, Refusal> {
    query.get("port").ok_or_else(|| Refusal::bad_request(r#"query parameter "port" is required"#))?;
    let parse = |text: &str| {
        let invalid = |error| Refusal::bad_request(format!("unable to parse {} as a port: {error}", quote(text)));
        text.parse().map(NonZeroU16::get).map_err(invalid)
    };
    query.all("port").flat_map(|list| list.split(',')).map(parse).collect()
}
