//! The endpoints. A request that gets here has been authorized.

mod commands;
mod container_logs;
mod health;
mod log_query;
mod pods;
mod system_logs;
mod zpages;

use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use keelet_model::{PodName, text::quote, view::PodView};
use tokio::time::timeout;

pub(crate) use self::{health::HealthRecord, log_query::CONCURRENT_LOG_QUERIES};
use crate::{
    Port, Report,
    api::Api,
    query::Query,
    reply::{self, JSON, PROMETHEUS, Refusal, Reply, TEXT},
    routes::Endpoint,
};

const MAX_BODY_BYTES: usize = 4096;

pub(crate) struct Call {
    pub port: Port,
    /// As many as the route takes. For a pod's endpoints: namespace, pod, perhaps its UID, and perhaps a container.
    pub arguments: Vec<String>,
    pub query: Query,
    pub request: Request<Incoming>,
}

impl Call {
    fn argument(&self, index: usize) -> &str {
        self.arguments.get(index).map_or("", String::as_str)
    }

    fn container_name(&self) -> &str {
        self.arguments.last().map_or("", String::as_str)
    }

    fn pod_name(&self) -> PodName {
        PodName { namespace: self.argument(0).into(), name: self.argument(1).into() }
    }

    async fn pod(&self, api: &Api) -> Option<PodView> {
        api.backends.pods.pod(&self.pod_name()).await
    }
}

pub(crate) async fn handle(api: &Api, endpoint: Endpoint, call: Call) -> Result<Reply, Refusal> {
    match endpoint {
        Endpoint::Health => health::health(api, &call).await,
        Endpoint::HealthMetrics => Ok(reply::whole(PROMETHEUS, api.health.metrics())),
        Endpoint::Pods => Ok(pods::assigned(api.backends.pods.pods().await)),
        Endpoint::RunningPods => Ok(pods::running(api.backends.pods.pods().await)),
        Endpoint::Summary => {
            report(api, Report::Summary { only_cpu_and_memory: call.query.flag("only_cpu_and_memory") }).await
        }
        Endpoint::Report(which) => report(api, which).await,
        Endpoint::SystemLogs => system_logs::serve(api, &call).await,
        Endpoint::ContainerLogs => container_logs::serve(api, &call).await,
        Endpoint::Exec => commands::exec(api, call).await,
        Endpoint::Attach => commands::attach(api, call).await,
        Endpoint::PortForward => commands::port_forward(api, call).await,
        Endpoint::Run => commands::run(api, call).await,
        Endpoint::Checkpoint => commands::checkpoint(api, &call).await,
        Endpoint::Verbosity => set_verbosity(api, call).await,
        Endpoint::Statusz => zpages::statusz(api, &call),
        Endpoint::Flagz => zpages::flagz(api, &call),
        Endpoint::Profiling => Err(Refusal::disabled("profiling endpoint is")),
    }
}

async fn report(api: &Api, report: Report) -> Result<Reply, Refusal> {
    let body = timeout(api.settings.limits.idle, api.backends.agent.report(report)).await;
    let body =
        body.map_err(Refusal::internal)?.map_err(|failure| Refusal::internal(failure.context("Internal Error")))?;
    Ok(reply::whole(
        if matches!(report, Report::Config | Report::Summary { .. } | Report::Node) { JSON } else { PROMETHEUS },
        body,
    ))
}

async fn set_verbosity(api: &Api, call: Call) -> Result<Reply, Refusal> {
    if !api.settings.enable_debug_flags_handler {
        return Err(Refusal::disabled("flags endpoint is"));
    }
    let text = body_text(api, call.request.into_body()).await?;
    let invalid =
        |error| Refusal::bad_request(format!("failed set klog.logging.verbosity {}: {error}\n", quote(&text)));
    let level = text.trim().parse().map_err(invalid)?;
    api.backends.agent.set_verbosity(level);
    Ok(reply::whole(TEXT, format!("successfully set klog.logging.verbosity to {level}\n")))
}

async fn body_text(api: &Api, body: Incoming) -> Result<String, Refusal> {
    let collected = timeout(api.settings.limits.handshake, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let collected = collected.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive\n"))?;
    let bytes = collected.map_err(|error| Refusal::bad_request(format!("error reading request body: {error}\n")))?;
    Ok(String::from_utf8_lossy(&bytes.to_bytes()).into_owned())
}
