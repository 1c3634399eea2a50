//! Tests through the public API, against a server on loopback whose every answer the test writes.

mod calls;
mod credentials;
mod objects;
mod projections;
mod refusals;

use std::{convert::Infallible, fs, path::Path, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use keelet_net::tls::provider;
use rustls::{ServerConfig, sign::SingleCertAndKey};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use crate::{
    ApiClient, ApiClientSettings,
    certificates::{Identity, serving::self_signed},
    credentials::Material,
    retry::Task,
};

struct Server {
    directory: TempDir,
    cluster: Value,
    arriving: mpsc::UnboundedReceiver<Asked>,
    unclaimed: Vec<Asked>,
    _task: Task,
}

struct Asked {
    /// The method and the path.
    line: String,
    /// The client's port.
    connection: u16,
    headers: http::HeaderMap,
    body: Value,
    reply: oneshot::Sender<(http::response::Builder, mpsc::UnboundedReceiver<Bytes>)>,
}

impl Asked {
    /// Answers as the API server does, with a `kind`. The body goes on for as long as the returned sender lives.
    fn answer(self, code: u16, mut body: Value) -> mpsc::UnboundedSender<Bytes> {
        let kind = match &self.line {
            _ if code >= 300 => "Status",
            line if line.contains("/configmaps/") => "ConfigMap",
            line if line.contains("/persistentvolumeclaims/") => "PersistentVolumeClaim",
            _ => "Thing",
        };
        body["kind"] = kind.into();
        self.answer_raw(Response::builder().status(code), &format!("{body}\n"))
    }

    fn answer_raw(self, head: http::response::Builder, body: &str) -> mpsc::UnboundedSender<Bytes> {
        let (more, chunks) = mpsc::unbounded_channel();
        more.send(Bytes::copy_from_slice(body.as_bytes())).unwrap();
        let _ = self.reply.send((head, chunks));
        more
    }
}

impl Server {
    async fn start(protocol: &str) -> Self {
        let (chain, key) = self_signed("api.test").unwrap();
        Self::with_certificate(protocol, chain, &key).await
    }

    /// The kubeconfig trusts all of `chain`.
    async fn with_certificate(protocol: &str, chain: String, key: &str) -> Self {
        let pem = Material::embedded(String::new(), format!("{chain}{key}").into());
        let resolver = SingleCertAndKey::from(Identity::load(&pem, &pem).unwrap().key.clone());
        let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        let mut config = builder.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(resolver));
        config.alpn_protocols = vec![protocol.into()];
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let cluster = json!({
            "server": format!("https://{}", listener.local_addr().unwrap()),
            "tls-server-name": "api.test",
            "certificate-authority-data": BASE64_STANDARD.encode(chain),
        });
        let (requests, arriving) = mpsc::unbounded_channel();
        let task = Task::spawn("the test server", async move {
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                tokio::spawn(serve(stream, requests.clone()));
            }
        });
        Self { directory: TempDir::new().unwrap(), cluster, arriving, unclaimed: Vec::new(), _task: task }
    }

    fn write_kubeconfig(&self, path: &Path, user: Value) {
        let config = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": self.cluster}],
            "users": [{"name": "u", "user": user}],
        });
        fs::write(path, config.to_string()).unwrap();
    }

    fn settings(&self, user: Value) -> ApiClientSettings {
        let (kubeconfig, cert_dir) = (self.directory.path().join("config"), self.directory.path().join("pki"));
        self.write_kubeconfig(&kubeconfig, user);
        ApiClientSettings { node_name: "n".into(), kubeconfig, cert_dir, ..ApiClientSettings::default() }
    }

    fn connect(&self) -> ApiClient {
        ApiClient::connect(self.settings(json!({"token": "t"}))).unwrap()
    }

    /// The first request whose line has these words.
    async fn expect(&mut self, words: &str) -> Asked {
        soon(async {
            loop {
                if let Some(index) = self.unclaimed.iter().position(|asked| asked.line.contains(words)) {
                    return self.unclaimed.remove(index);
                }
                self.unclaimed.push(self.arriving.recv().await.unwrap());
            }
        })
        .await
    }
}

async fn serve(stream: tokio_rustls::server::TlsStream<tokio::net::TcpStream>, requests: mpsc::UnboundedSender<Asked>) {
    let connection = stream.get_ref().0.peer_addr().unwrap().port();
    let service = service_fn(move |request: Request<Incoming>| {
        let requests = requests.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
            let (reply, replied) = oneshot::channel();
            let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
            let _ = requests.send(Asked { line, connection, headers: head.headers, body, reply });
            let (response, mut chunks) = replied.await?;
            let frames = futures::stream::poll_fn(move |context| {
                chunks.poll_recv(context).map(|chunk| chunk.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))))
            });
            Ok::<_, oneshot::error::RecvError>(response.body(StreamBody::new(frames)).unwrap())
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(100);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work).await.expect("timed out")
}

fn list(version: &str, items: &[Value]) -> Value {
    json!({"metadata": {"resourceVersion": version}, "items": items})
}

fn pod(name: &str) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "ns", "uid": name, "resourceVersion": "7", "managedFields": [{"time": 1}]},
        "spec": {"containers": [{"name": "c"}]},
    })
}
