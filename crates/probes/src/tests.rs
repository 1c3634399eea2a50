use std::{convert::Infallible, net::SocketAddr};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_model::Compact;
use keelet_net::fetch;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::{Value, from_value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::mpsc,
};

use super::*;

/// Prints its command, and exits with the code that is the first word.
struct Echo;

#[async_trait::async_trait]
impl Exec for Echo {
    async fn exec(&self, _: &ContainerId, command: Vec<String>, _: Option<Duration>) -> Result<ExecOutcome, Failure> {
        match command[0].as_str() {
            "hang" => Ok(ExecOutcome::TimedOut),
            "away" => Err(Failure::unavailable("no runtime")),
            code => Ok(ExecOutcome::Exited { code: code.parse().unwrap(), output: command.join(" ").into() }),
        }
    }
}

async fn run(spec: Value, address: SocketAddr, is_hook: bool) -> Result<ProbeResult, Failure> {
    let container = from_value(json!({
        "name": "app",
        "ports": [{"name": "web", "containerPort": address.port()}],
        "env": [{"name": "A", "value": "old"}, {"name": "A", "value": "$(B)"}, {"name": "B", "valueFrom": {}}],
    }))
    .unwrap();
    let container = ContainerSpec::pack(container);
    let target = ProbeTarget {
        pod: &PodUid::new("p").unwrap(),
        container: &container,
        id: &ContainerId::new("c"),
        pod_ip: Some(address.ip()),
    };
    let prober = Prober::new(Arc::new(Echo), Release::new(36));
    if is_hook {
        return prober.hook(&from_value(spec).unwrap(), target).await.map(|()| ProbeResult::Passed);
    }
    prober.probe(&from_value(spec).unwrap(), target).await
}

/// Spawning shows that the future is `Send`.
async fn probe(spec: Value, address: SocketAddr) -> ProbeResult {
    tokio::spawn(run(spec, address, false)).await.unwrap().unwrap()
}

fn get(path: &str) -> Value {
    json!({"httpGet": {"path": path, "port": "web"}})
}

fn failed(message: impl ToString) -> ProbeResult {
    ProbeResult::Failed(message.to_string())
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Answers by path, and passes on each request.
fn serve(listener: TcpListener) -> mpsc::UnboundedReceiver<String> {
    let port = listener.local_addr().unwrap().port();
    let (requests, received) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            let (mut stream, _) = listener.accept().await.unwrap();
            let mut buffer = [0; 4096];
            let length = stream.read(&mut buffer).await.unwrap_or(0);
            let request = String::from_utf8_lossy(&buffer[..length]).into_owned();
            let (status, rest) = match request.split(' ').nth(1).unwrap_or_default() {
                "/hang" => ("100", "\r\n".into()),
                "/broken" => ("500", "Content-Length: 0\r\n\r\n".into()),
                "/near" => ("302", "Location: broken\r\nContent-Length: 0\r\n\r\n".into()),
                "/loop" => ("307", "Location: /loop\r\nContent-Length: 0\r\n\r\n".into()),
                "/far" => ("302", format!("Location: http://localhost:{port}/\r\nContent-Length: 3\r\n\r\nbye")),
                "/endless" => ("200", format!("\r\n{}", "x".repeat(2 * OUTPUT_LIMIT))),
                _ => ("204", "\r\n".into()),
            };
            let _ = requests.send(request);
            let _ = stream.write_all(format!("HTTP/1.1 {status} X\r\n{rest}").as_bytes()).await;
            let _ = stream.read(&mut buffer).await;
        }
    });
    received
}

#[tokio::test]
async fn exec_expands_literal_variables_and_tells_the_runtime_from_the_application() {
    let (_, address) = listen().await;
    let exec = |command: &[&str]| json!({"exec": {"command": command}});
    assert_eq!(probe(exec(&["0"]), address).await, ProbeResult::Passed);
    assert_eq!(probe(exec(&["1", "$(A)|$(B)|$(C)|$$(A)|$(A|$"]), address).await, failed("1 $(B)||$(C)|$(A)|$(A|$"));
    assert_eq!(probe(exec(&["hang"]), address).await, failed(r#"command timed out: "hang" timed out after 1s"#));
    assert_eq!(run(exec(&["away"]), address, false).await, Err(Failure::unavailable("no runtime")));
    let message = run(exec(&["3", "$(A)"]), address, true).await.unwrap_err().message;
    assert!(message.ends_with(r#"failed - error: command '3 $(A)' exited with 3, message: "3 $(A)""#), "{message}");
}

#[tokio::test]
async fn http_sends_the_kubelets_headers_unless_overridden() {
    let (listener, address) = listen().await;
    let mut requests = serve(listener);
    assert_eq!(probe(get("a b?c=1"), address).await, ProbeResult::Passed);
    let expected = format!("User-Agent: kube-probe/1.36\r\nAccept: */*\r\nHost: {address}\r\nConnection: close");
    assert_eq!(requests.recv().await.unwrap(), format!("GET /a%20b?c=1 HTTP/1.1\r\n{expected}\r\n\r\n"));

    let mut custom = get("/near");
    custom["httpGet"]["httpHeaders"] = json!([{"name": "host", "value": "app.test"}, {"name": "Accept", "value": ""}]);
    assert_eq!(probe(custom, address).await, failed("HTTP probe failed with statuscode: 500"));
    for _ in 0..2 {
        let request = requests.recv().await.unwrap();
        assert!(request.contains("Host: app.test\r\n") && !request.contains("Accept"), "{request}");
    }
}

#[tokio::test]
async fn http_bounds_redirects_bodies_and_time() {
    let (listener, address) = listen().await;
    serve(listener);
    let warning = ProbeResult::Warning("Probe terminated redirects, Response body: bye".into());
    assert_eq!(probe(get("/far"), address).await, warning);
    assert_eq!(probe(get("/endless"), address).await, ProbeResult::Passed);
    for (path, cause) in [("/loop", "stopped after 10 redirects".into()), ("/hang", fetch::Error::Timeout.to_string())]
    {
        assert_eq!(probe(get(path), address).await, failed(format!("Get \"http://{address}{path}\": {cause}")));
    }
    assert!(run(json!({"httpGet": {"port": "absent"}}), address, false).await.is_err());
}

#[tokio::test]
async fn http_works_over_ipv6() {
    let listener = TcpListener::bind("[::1]:0").await.expect("this test needs IPv6 on the loopback interface");
    let address = listener.local_addr().unwrap();
    let mut requests = serve(listener);
    assert_eq!(probe(get("/"), address).await, ProbeResult::Passed);
    assert!(requests.recv().await.unwrap().contains(&format!("Host: {address}\r\n")));
}

#[tokio::test]
async fn http_hook_takes_any_status_and_falls_back_from_https() {
    let (listener, address) = listen().await;
    let mut requests = serve(listener);
    let secret = json!([{"name": "Authorization", "value": "x"}]);
    let hook = json!({"httpGet": {"path": "/broken", "port": "web", "scheme": "HTTPS", "httpHeaders": secret}});
    assert_eq!(run(hook, address, true).await, Ok(ProbeResult::Passed));
    requests.recv().await.unwrap();
    let plain = requests.recv().await.unwrap();
    assert!(plain.contains("kube-lifecycle/1.36") && !plain.contains("Authorization"), "{plain}");
}

#[tokio::test]
async fn https_takes_an_unparsable_certificate_and_an_abrupt_close() {
    let (listener, address) = listen().await;
    let provider = Arc::new(keelet_net::tls::provider());
    let key = rcgen::KeyPair::generate().unwrap().serialize_der().try_into().unwrap();
    let key = CertifiedKey::new(vec![vec![1, 2, 3].into()], provider.key_provider.load_private_key(key).unwrap());
    let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = config.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    tokio::spawn(async move {
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let mut stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
        assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nfine").await.unwrap();
    });
    assert_eq!(probe(json!({"httpGet": {"port": "web", "scheme": "HTTPS"}}), address).await, ProbeResult::Passed);
}

#[tokio::test]
async fn hand_made_answers_pass_and_the_connection_is_closed_not_reset() {
    let many_headers = format!("HTTP/1.1 204 X\r\n{}\r\n", "A: b\r\n".repeat(200));
    for answer in ["HTTP/1.1  204\n\n", "HTTP/2.0 204 OK\r\nContent Type: x\r\n\r\n", &many_headers] {
        let (listener, address) = listen().await;
        let server = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(answer.as_bytes()).await.unwrap();
            stream.read_to_end(&mut Vec::new()).await.unwrap();
            stream.take_error().unwrap()
        };
        let (result, reset) = tokio::join!(probe(get("/"), address), server);
        assert_eq!(result, ProbeResult::Passed, "{answer}");
        assert!(reset.is_none());
    }
}

#[tokio::test]
async fn closed_port_fails() {
    let bound = tokio::net::TcpSocket::new_v4().unwrap();
    bound.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = bound.local_addr().unwrap();
    let refused = failed(format!("dial tcp {address}: connect: connection refused"));
    assert_eq!(probe(json!({"tcpSocket": {"port": "web"}}), address).await, refused);
}

#[tokio::test]
async fn grpc_reports_the_services_status() {
    async fn check(request: http::Request<hyper::body::Incoming>) -> Result<http::Response<Full<Bytes>>, Infallible> {
        let (code, status) = match &request.collect().await.unwrap().to_bytes()[7..] {
            b"up" => ("0", 1),
            b"down" => ("0", 2),
            _ => ("5", 0),
        };
        let response = http::Response::builder().header("grpc-status", code).header("grpc-message", "no%20such");
        Ok(response.body(vec![0, 0, 0, 0, 2, 8, status].into()).unwrap())
    }
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        loop {
            let stream = TokioIo::new(listener.accept().await.unwrap().0);
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            // The next probe is served only if this one closes its connection.
            let _ = server.serve_connection(stream, hyper::service::service_fn(check)).await;
        }
    });
    for (service, expected) in [
        ("up", ProbeResult::Passed),
        ("down", failed(r#"service unhealthy (responded with "NOT_SERVING")"#)),
        ("other", failed("error: health rpc probe failed: rpc error: code = NotFound desc = no such")),
    ] {
        assert_eq!(probe(json!({"grpc": {"port": address.port(), "service": service}}), address).await, expected);
    }
}
