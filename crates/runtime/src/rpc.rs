//! The CRI's methods, and what the end of a call means.

use std::time::{Duration, Instant};

use bytes::Bytes;
use keelet_model::{Failure, Peer};
use keelet_net::grpc::{self, Channel, Messages};
use prost::Message;
use tonic::{Code, Status};

use crate::{Observer, RuntimeSettings};

const LARGEST_MESSAGE: usize = 64 << 20;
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

pub(crate) struct Connection {
    channel: Channel,
    timeout: Duration,
    observer: Option<Observer>,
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
            channel: Channel::new(socket.into(), LARGEST_MESSAGE),
            timeout: settings.request_timeout,
            observer: settings.observer.clone(),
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
        self.call_encoded(timeout, method, request.encode_to_vec()).await
    }

    /// For a call that may wait long for its turn: the bytes take far less memory than the message.
    pub(crate) async fn call_encoded<R: Message + Default>(
        &self,
        timeout: Duration,
        method: Method,
        request: Vec<u8>,
    ) -> Result<R, CallError> {
        // Boxed, so that the future of every caller stays small.
        let reply = Box::pin(self.exchange(timeout.min(LONGEST_WAIT), method, request)).await?;
        R::decode(reply).map_err(|error| {
            CallError::Unanswered(Failure::unknown(format_args!("unreadable reply to {}: {error}", method.path)))
        })
    }

    /// Some runtimes send nothing, not even headers, before the first message.
    pub(crate) async fn stream(&self, method: Method) -> Result<Messages, grpc::Error> {
        self.channel.stream(method.path, &[], None).await
    }

    async fn exchange(&self, timeout: Duration, method: Method, message: Vec<u8>) -> Result<Bytes, CallError> {
        let began = Instant::now();
        let outcome = tokio::time::timeout(timeout, self.channel.unary(method.path, &message, timeout)).await;
        if let Some(observer) = &self.observer {
            observer(method.operation, began.elapsed(), matches!(outcome, Ok(Ok(_))));
        }
        match outcome {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(grpc::Error::Status(status))) => Err(CallError::Refused(status)),
            Ok(Err(grpc::Error::Transport(cause))) if began.elapsed() < timeout => {
                let socket = self.channel.socket().display();
                let message = format!("cannot reach the container runtime at {socket}: {cause}");
                Err(CallError::Unanswered(Failure::unavailable(message)))
            }
            _ => Err(CallError::Unanswered(Failure::unknown(format_args!(
                "context deadline exceeded: no answer to {} within {}",
                method.path,
                keelet_model::text::duration(timeout)
            )))),
        }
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
