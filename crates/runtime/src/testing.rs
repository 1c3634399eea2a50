//! Fixtures, and stand-ins for the cluster and the runtime.

use std::{convert::Infallible, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_model::{
    Failure, Pod, SandboxId, Timestamp, api,
    launch::{ContainerLaunch, EnvSources, Grants, SandboxContext, SubPath, SubPaths},
    objects::{ObjectKey, Objects, Secret, ServiceLink, ServicePort, Token, Verb},
    observation::Image,
};
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    net::UnixListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tonic::Code;

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Config::default() }
}

fn object<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_slice(&serde_json::to_vec(value).unwrap()).unwrap()
}

/// `ns/p`, with one container called `main` unless the spec has its own.
pub(crate) fn pod(mut spec: Value) -> Pod {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([{"name": "main"}]));
    Pod::new(object(&json!({"metadata": {"name": "p", "namespace": "ns", "uid": "u"}, "spec": spec}))).unwrap()
}

pub(crate) fn launch() -> ContainerLaunch {
    ContainerLaunch {
        name: "main".into(),
        attempt: 2,
        crash_streak: 1,
        config: None,
        sandbox: SandboxId::new("s"),
        sandbox_attempt: 0,
        context: SandboxContext::default(),
        env_sources: EnvSources::default(),
        pod_ips: vec!["10.0.0.5".parse().unwrap(), "fd00::5".parse().unwrap()],
        host_ips: Vec::new(),
        image: Image { id: "sha256:1".into(), ..Image::default() },
        volumes: [].into(),
        target: None,
        grants: Grants::default(),
    }
}

/// Has the ConfigMap `map`, the Secrets `secret` and `binary`, pull secrets named `login-<user>`, and the Service `my-db`.
pub(crate) struct FakeObjects;

#[async_trait]
impl Objects for FakeObjects {
    async fn config_map(&self, _: &Pod, name: &str) -> Result<Option<Arc<api::ConfigMap>>, Failure> {
        let data = Some([("COLOUR".into(), "red".into())].into());
        Ok((name == "map").then(|| Arc::new(api::ConfigMap { data, ..Default::default() })))
    }

    async fn secret(&self, _: &Pod, name: &str) -> Result<Option<Secret>, Failure> {
        use base64::{Engine, engine::general_purpose::STANDARD};
        let (key, value) = match name.strip_prefix("login-") {
            Some(user) => (".dockercfg", json!({"r.lab": {"username": user}}).to_string().into_bytes()),
            None if name == "secret" => ("PIN", "1234".into()),
            None if name == "binary" => ("KEY", b"ab\xfe\x9ccd".to_vec()),
            None => return Ok(None),
        };
        let (metadata, data) = (json!({"name": name, "namespace": "ns"}), json!({key: STANDARD.encode(value)}));
        let secret = json!({"metadata": metadata, "type": "kubernetes.io/dockercfg", "data": data});
        Ok(Some(Secret(Arc::new(object(&secret)))))
    }

    async fn token(&self, _: &Pod, audiences: &[String], _: Option<i64>) -> Result<Token, Failure> {
        Ok(Token { value: format!("token-for-{}", audiences[0]).into(), expires_at: Timestamp::MAX })
    }

    async fn services(&self, _: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        let ports = [ServicePort { name: "sql".into(), port: 5432, protocol: "tcp" }].into();
        Ok(vec![Arc::new(ServiceLink { name: "my-db".into(), ip: "fd00::db".parse().unwrap(), ports })])
    }

    async fn runtime_handler(&self, _: &Pod, _: &str) -> Result<Option<String>, Failure> {
        Ok(None)
    }

    async fn volume_claim(&self, _: &Pod, _: &str) -> Result<Option<Arc<api::PersistentVolumeClaim>>, Failure> {
        Ok(None)
    }

    async fn persistent_volume(&self, _: &str) -> Result<Option<Arc<api::PersistentVolume>>, Failure> {
        Ok(None)
    }

    async fn service_account(&self, _: &Pod) -> Result<Option<Arc<api::ServiceAccount>>, Failure> {
        Ok(Some(Arc::default()))
    }

    async fn request(&self, _: ObjectKey<'_>, _: Verb<'_>) -> Result<Option<Value>, Failure> {
        Ok(None)
    }
}

#[async_trait]
impl SubPaths for FakeObjects {
    async fn bind(&self, wanted: SubPath<'_>) -> Result<PathBuf, Failure> {
        Ok(wanted.volume_path.join(wanted.sub_path))
    }
}

/// A runtime whose every answer the test gives. Dropping it cuts its connections.
pub(crate) struct FakeRuntime {
    calls: mpsc::UnboundedReceiver<Call>,
    held: Vec<Call>,
    _server: JoinSet<()>,
}

pub(crate) struct Call {
    method: String,
    request: Bytes,
    pub(crate) reply: oneshot::Sender<Result<Vec<u8>, Code>>,
}

impl FakeRuntime {
    pub(crate) fn serve(socket: &str) -> Self {
        let _ = std::fs::remove_file(socket);
        let (listener, (sender, calls)) = (UnixListener::bind(socket).unwrap(), mpsc::unbounded_channel());
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let sender = sender.clone();
                let service = hyper::service::service_fn(move |request| respond(request, sender.clone()));
                let http2 = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                connections.spawn(http2.serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { calls, held: Vec::new(), _server: server }
    }

    /// The next call of that method. Others stay unanswered until they are asked for.
    pub(crate) async fn next(&mut self, method: &str) -> Call {
        loop {
            if let Some(index) = self.held.iter().position(|call| call.method == method) {
                return self.held.remove(index);
            }
            let call = tokio::time::timeout(std::time::Duration::from_secs(30), self.calls.recv()).await;
            self.held.push(call.expect(method).unwrap());
        }
    }
}

impl Call {
    pub(crate) fn request<T: prost::Message + Default>(&self) -> T {
        T::decode(self.request.clone()).unwrap()
    }

    pub(crate) fn answer(self, reply: impl prost::Message) {
        self.reply.send(Ok(reply.encode_to_vec())).unwrap();
    }

    pub(crate) fn refuse(self, code: Code) {
        self.reply.send(Err(code)).unwrap();
    }
}

type Body = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

async fn respond(
    request: Request<Incoming>,
    calls: mpsc::UnboundedSender<Call>,
) -> Result<Response<Body>, oneshot::error::RecvError> {
    let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
    let request = request.into_body().collect().await.unwrap().to_bytes().slice(5..);
    let (reply, answer) = oneshot::channel();
    let _ = calls.send(Call { method, request, reply });
    let answer = answer.await?;
    let code = i32::from(*answer.as_ref().err().unwrap_or(&Code::Ok));
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
    let framed = |message: Vec<u8>| [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into();
    let frames = answer.ok().map(framed).map(Frame::data).into_iter().chain([Frame::trailers(trailers)]);
    Ok(Response::new(StreamBody::new(stream::iter(frames.map(Ok)).boxed())))
}
