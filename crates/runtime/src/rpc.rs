//! gRPC calls over the runtime's socket. Messages pass through tonic as bytes, so that its client is compiled once.

use std::{
    error::Error,
    path::PathBuf,
    sync::OnceLock,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use keelet_model::{Failure, Peer};
use keelet_net::{
    Batched, TraceParent,
    grpc::{self, Verbatim},
};
use prost::Message;
use tokio::net::UnixStream;
use tonic::{
    Code, Request, Status, Streaming,
    client::Grpc,
    transport::{Channel, Endpoint},
};

use crate::{Observer, RuntimeSettings};

const LARGEST_REPLY: usize = 64 << 20;
/// Deadlines come from users' grace periods, and one that is too far off overflows the clock and the header.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Copy)]
pub(crate) struct Method {
    path: &'static str,
    /// Its `operation_type` in the kubelet's metrics.
    operation: &'static str,
}

macro_rules! methods {
    ($($service:literal { $($name:ident $method:literal $operation:literal,)* })*) => {$($(
        pub(crate) const $name: Method =
            Method { path: concat!("/runtime.v1.", $service, "/", $method), operation: $operation };
    )*)*};
}

methods! {
    "RuntimeService" {
        VERSION "Version" "version",
        STATUS "Status" "status",
        RUNTIME_CONFIG "RuntimeConfig" "runtime_config",
        UPDATE_RUNTIME_CONFIG "UpdateRuntimeConfig" "update_runtime_config",
        EVENTS "GetContainerEvents" "get_container_events",
        RUN_SANDBOX "RunPodSandbox" "run_podsandbox",
        UPDATE_SANDBOX "UpdatePodSandboxResources" "update_podsandbox_resources",
        STOP_SANDBOX "StopPodSandbox" "stop_podsandbox",
        REMOVE_SANDBOX "RemovePodSandbox" "remove_podsandbox",
        SANDBOX_STATUS "PodSandboxStatus" "podsandbox_status",
        LIST_SANDBOXES "ListPodSandbox" "list_podsandbox",
        CREATE_CONTAINER "CreateContainer" "create_container",
        START_CONTAINER "StartContainer" "start_container",
        STOP_CONTAINER "StopContainer" "stop_container",
        REMOVE_CONTAINER "RemoveContainer" "remove_container",
        CONTAINER_STATUS "ContainerStatus" "container_status",
        LIST_CONTAINERS "ListContainers" "list_containers",
        UPDATE_CONTAINER "UpdateContainerResources" "update_container",
        REOPEN_LOG "ReopenContainerLog" "reopen_container_log",
        CHECKPOINT "CheckpointContainer" "checkpoint_container",
        LIST_STATS "ListContainerStats" "list_container_stats",
        EXEC_SYNC "ExecSync" "exec_sync",
        EXEC "Exec" "exec",
        ATTACH "Attach" "attach",
        PORT_FORWARD "PortForward" "port_forward",
    }
    "ImageService" {
        LIST_IMAGES "ListImages" "list_images",
        IMAGE_STATUS "ImageStatus" "image_status",
        PULL_IMAGE "PullImage" "pull_image",
        REMOVE_IMAGE "RemoveImage" "remove_image",
        IMAGE_FS_INFO "ImageFsInfo" "image_fs_info",
    }
}

#[derive(Debug)]
pub(crate) enum CallError {
    /// The runtime's own answer.
    Refused(Status),
    /// No answer came.
    Unanswered(Failure),
}

/// Connects on first use, and again on the first call after the connection is lost.
pub(crate) struct Connection {
    socket: PathBuf,
    timeout: Duration,
    observer: Option<Observer>,
    channel: OnceLock<Channel>,
}

impl Connection {
    pub(crate) fn new(endpoint: &str, settings: &RuntimeSettings) -> Result<Self, Failure> {
        let socket = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
        if socket.is_empty() || socket.contains("://") {
            return Err(Failure::failed(format_args!(
                "the runtime endpoint {endpoint:?} is not a socket such as unix:///run/containerd/containerd.sock"
            )));
        }
        Ok(Self {
            socket: socket.into(),
            timeout: settings.request_timeout,
            observer: settings.observer.clone(),
            channel: OnceLock::new(),
        })
    }

    pub(crate) async fn call<R: Message + Default>(
        &self,
        method: Method,
        request: &impl Message,
    ) -> Result<R, CallError> {
        self.call_within(self.timeout, method, request).await
    }

    pub(crate) async fn call_within<R: Message + Default>(
        &self,
        timeout: Duration,
        method: Method,
        request: &impl Message,
    ) -> Result<R, CallError> {
        // Boxed, because tonic's future takes kilobytes that each caller's future would otherwise hold.
        let reply = Box::pin(self.exchange(timeout.min(LONGEST_WAIT), method, request.encode_to_vec())).await?;
        R::decode(reply).map_err(|error| {
            CallError::Unanswered(Failure::unknown(format_args!("unreadable reply to {}: {error}", method.path)))
        })
    }

    /// Some runtimes send nothing, not even headers, before the first message.
    pub(crate) async fn stream(&self, method: Method) -> Result<Streaming<Bytes>, Status> {
        let path = PathAndQuery::from_static(method.path);
        Ok(self.client().await?.server_streaming(Request::new(Vec::new()), path, Verbatim).await?.into_inner())
    }

    async fn exchange(&self, timeout: Duration, method: Method, message: Vec<u8>) -> Result<Bytes, CallError> {
        let began = Instant::now();
        let mut request = Request::new(message);
        request.set_timeout(timeout);
        if let Some(parent) = TraceParent::current().and_then(|parent| parent.to_string().parse().ok()) {
            request.metadata_mut().insert("traceparent", parent);
        }
        let path = PathAndQuery::from_static(method.path);
        let call = async { self.client().await?.unary(request, path, Verbatim).await };
        let outcome = tokio::time::timeout(timeout, call).await;
        if let Some(observer) = &self.observer {
            observer(method.operation, began.elapsed(), matches!(outcome, Ok(Ok(_))));
        }
        match outcome {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            // Only a status that was made on this side has a source.
            Ok(Err(status)) if status.source().is_none() => Err(CallError::Refused(status)),
            Ok(Err(status)) if began.elapsed() < timeout => Err(CallError::Unanswered(self.away(&status))),
            _ => Err(CallError::Unanswered(Failure::unknown(format_args!(
                "context deadline exceeded: no answer to {} within {}",
                method.path,
                keelet_model::text::duration(timeout)
            )))),
        }
    }

    fn away(&self, status: &Status) -> Failure {
        let mut cause: &dyn Error = status;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        Failure::unavailable(format_args!("cannot reach the container runtime at {}: {cause}", self.socket.display()))
    }

    async fn client(&self) -> Result<Grpc<Channel>, Status> {
        let channel = self.channel.get_or_init(|| {
            let socket = self.socket.clone();
            let connector = tower::service_fn(move |_| {
                let socket = socket.clone();
                async move { UnixStream::connect(socket).await.map(Batched::new).map(TokioIo::new) }
            });
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)
        });
        let mut client = Grpc::new(channel.clone()).max_decoding_message_size(LARGEST_REPLY);
        client.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(client)
    }
}

impl CallError {
    pub(crate) fn is(&self, code: Code) -> bool {
        matches!(self, Self::Refused(status) if status.code() == code)
    }

    /// Without gRPC's `rpc error: code = …`, where the kubelet shows users only the runtime's own words.
    pub(crate) fn into_bare_failure(self) -> Failure {
        let Self::Refused(status) = &self else { return self.into() };
        let message = status.message().to_owned();
        Failure { message, ..self.into() }
    }

    /// cri-dockerd passes on Docker's words without a code.
    fn is_not_found(&self) -> bool {
        let by_docker = |text: &str| text.contains("No such container") || text.contains("No such image");
        self.is(Code::NotFound) || matches!(self, Self::Refused(status) if by_docker(status.message()))
    }
}

/// `None` where the runtime does not know the id.
pub(crate) fn found<T>(outcome: Result<T, CallError>) -> Result<Option<T>, Failure> {
    match outcome {
        Ok(reply) => Ok(Some(reply)),
        Err(error) if error.is_not_found() => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        let failure = match error {
            CallError::Refused(status) => grpc::failure(status),
            CallError::Unanswered(failure) => failure,
        };
        failure.with_peer(Peer::Runtime)
    }
}

/// CRI counts in whole seconds. This rounds up, as zero means "at once" or "never".
pub(crate) fn seconds(duration: Duration) -> i64 {
    i64::try_from(duration.min(LONGEST_WAIT).as_millis().div_ceil(1000)).unwrap_or(i64::MAX)
}
