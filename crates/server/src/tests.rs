//! A real server on loopback, with a stand-in for everything behind it.

mod access;
mod bounds;
mod endpoints;
mod world;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, SupportedProtocolVersion,
    pki_types::PrivatePkcs8KeyDer,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use self::world::World;
use crate::{listener::Transport, *};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(change: fn(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut params);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str, last_year: i32) -> Arc<CertifiedKey> {
        let (mut params, key) = (CertificateParams::new(["node".to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, "staff");
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let chain = vec![params.signed_by(&key, &self.0).unwrap().der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        Arc::new(CertifiedKey::from_der(chain, key, &keelet_net::tls::provider()).unwrap())
    }
}

struct Node {
    world: Arc<World>,
    authority: Authority,
    certificate: watch::Sender<Option<Arc<CertifiedKey>>>,
    secure: SocketAddr,
    read_only: SocketAddr,
    health: SocketAddr,
}

impl Node {
    fn start(adjust: impl FnOnce(&mut ServerSettings)) -> Self {
        Self::try_start(adjust).unwrap()
    }

    fn try_start(adjust: impl FnOnce(&mut ServerSettings)) -> Result<Self, StartError> {
        let (world, authority) = (World::new(), Authority::new());
        std::fs::write(world.path("ca.crt"), authority.0.pem()).unwrap();
        let mut settings = ServerSettings {
            node_name: "node".into(),
            client_ca_file: Some(world.path("ca.crt")),
            system_log_dir: world.path("log"),
            checkpoint_dir: Some(world.path("checkpoints")),
            ..ServerSettings::default()
        };
        adjust(&mut settings);
        let (certificate, served) = watch::channel(Some(authority.issue("node", 4000)));
        let server = Server::new(settings, served, world.backends())?;
        let [secure, read_only, health] = [Port::Secure, Port::ReadOnly, Port::Health].map(|port| {
            let listener = Listener::bind(port, ([127, 0, 0, 1], 0).into()).unwrap();
            let address = listener.address();
            tokio::spawn(server.serve(listener));
            address
        });
        Ok(Self { world, authority, certificate, secure, read_only, health })
    }

    async fn handshake(
        &self,
        identity: Option<Arc<CertifiedKey>>,
        versions: &[&'static SupportedProtocolVersion],
    ) -> io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(keelet_net::tls::provider().into());
        let builder = builder.with_protocol_versions(versions).unwrap().with_root_certificates(roots);
        let config = match identity {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        };
        let tcp = TcpStream::connect(self.secure).await?;
        tcp.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect("node".try_into().unwrap(), tcp).await
    }

    async fn connect(&self, identity: Option<Arc<CertifiedKey>>) -> TlsStream<TcpStream> {
        self.handshake(identity, rustls::ALL_VERSIONS).await.unwrap()
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Response<Incoming> {
        send(self.connect(None).await, request).await
    }

    async fn ask_as(&self, token: &str, line: &str) -> (u16, String) {
        read(self.send(request(token, line, &[])).await).await
    }

    async fn ask(&self, line: &str) -> (u16, String) {
        self.ask_as("admin", line).await
    }
}

fn with_zpages(settings: &mut ServerSettings) {
    settings.statusz = true;
    settings.flagz = Some([("max-pods".into(), "7".into())].into());
}

/// `line` is a method, a path and perhaps a body.
fn request(token: &str, line: &str, headers: &[(&str, &str)]) -> Request<Full<Bytes>> {
    let words: Vec<_> = line.splitn(3, ' ').collect();
    let mut request = Request::builder().method(words[0]).uri(words[1]);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    if !token.is_empty() {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    request.body(words.get(2).unwrap_or(&"").to_string().into()).unwrap()
}

async fn send(transport: impl Transport + 'static, request: Request<Full<Bytes>>) -> Response<Incoming> {
    let (mut sender, connection) = conn::http1::handshake(TokioIo::new(transport)).await.unwrap();
    tokio::spawn(connection.with_upgrades());
    timeout(TEST_TIMEOUT, sender.send_request(request)).await.unwrap().unwrap()
}

async fn send_http2(transport: impl Transport + 'static, request: Request<Full<Bytes>>) -> Response<Incoming> {
    let (mut sender, connection) = conn::http2::handshake(TokioExecutor::new(), TokioIo::new(transport)).await.unwrap();
    tokio::spawn(connection);
    timeout(TEST_TIMEOUT, sender.send_request(request)).await.unwrap().unwrap()
}

async fn read(response: Response<Incoming>) -> (u16, String) {
    let status = response.status().as_u16();
    let body = timeout(TEST_TIMEOUT, response.collect()).await.unwrap().unwrap().to_bytes();
    (status, String::from_utf8(body.into()).unwrap())
}

async fn ask_plain(address: SocketAddr, line: &str) -> (u16, String) {
    read(send(TcpStream::connect(address).await.unwrap(), request("", line, &[])).await).await
}

async fn until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(TEST_TIMEOUT, poll).await.unwrap();
}

fn reply(status: u16, text: &str) -> (u16, String) {
    (status, text.to_owned())
}
