//! Who gets in.

use std::sync::atomic::Ordering::SeqCst;

use rustls::version::{TLS12, TLS13};

use super::*;
use crate::routes::ROUTES;

/// For each route, in the table's order: a request, the grants that open it, and whether the read-only port has it.
const EXPECTED: [(&str, &str, bool); 22] = [
    ("GET /healthz", "healthz proxy", true),
    ("GET /pods", "pods proxy", true),
    ("GET /stats/summary", "stats", true),
    ("GET /metrics", "metrics", true),
    ("GET /metrics/resource", "metrics", true),
    ("GET /metrics/cadvisor", "metrics", true),
    ("GET /metrics/probes", "metrics", true),
    ("GET /metrics/slis", "metrics", true),
    ("GET /runningpods/", "pods proxy", false),
    ("GET /logs/", "log", false),
    ("GET /containerLogs/ns/app/main", "proxy", false),
    ("POST /exec/ns/app/main", "proxy", false),
    ("GET /attach/ns/app/main", "proxy", false),
    ("POST /portForward/ns/app", "proxy", false),
    ("POST /run/ns/app/main", "proxy", false),
    ("GET /debug/pprof/", "proxy", false),
    ("PUT /debug/flags/v", "proxy", false),
    ("GET /configz", "configz proxy", false),
    ("POST /checkpoint/ns/app/main", "checkpoint", false),
    ("GET /statusz", "statusz", false),
    ("GET /flagz", "configz", false),
    ("GET /statusz/keelet", "statusz proxy", false),
];

#[tokio::test]
async fn every_route_needs_an_identity_and_its_own_grant() {
    let node = Node::start(with_zpages);
    let undebuggable = Node::start(|settings| {
        with_zpages(settings);
        settings.enable_debugging_handlers = false;
    });
    assert_eq!(ROUTES.len(), EXPECTED.len());
    for (route, (line, grants, public)) in ROUTES.iter().zip(EXPECTED) {
        assert!(line.contains(route.path), "{line}");
        assert_eq!([node.ask_as("", line).await.0, node.ask_as("bad", line).await.0], [401, 401], "{line}");
        for user in "nobody proxy healthz pods stats metrics log configz checkpoint statusz".split(' ') {
            let status = node.ask_as(user, line).await.0;
            assert_eq!(
                ![401, 403, 404].contains(&status),
                grants.split(' ').any(|grant| grant == user),
                "{user}: {line}: {status}"
            );
        }
        for status in [ask_plain(node.read_only, line).await.0, undebuggable.ask(line).await.0] {
            assert!(if public { status == 200 } else { status == 404 || status == 405 }, "{line}: {status}");
        }
        assert_eq!(ask_plain(node.health, line).await.0, if route.path == "healthz" { 200 } else { 404 }, "{line}");
    }
}

#[tokio::test]
async fn odd_paths_lead_nowhere_and_are_guarded_too() {
    let node = Node::start(|_| {});
    for line in ["GET /metrics/../pods", "GET /metrics%2f..%2fpods", "GET /metrics//probes", "GET /metrics/x"] {
        assert_eq!([node.ask_as("", line).await.0, node.ask_as("metrics", line).await.0], [401, 404], "{line}");
    }
    let forbidden = "Forbidden (user=metrics, verb=get, resource=nodes, subresource(s)=[proxy])\n";
    assert_eq!(node.ask_as("metrics", "GET /metricsx").await, reply(403, forbidden));
    let coarse = Node::start(|settings| settings.fine_grained_authorization = false);
    assert_eq!(coarse.ask_as("pods", "GET /pods").await.0, 403);
}

async fn status_with(node: &Node, identity: Option<Arc<CertifiedKey>>, token: &str) -> u16 {
    send(node.connect(identity).await, request(token, "GET /pods", &[])).await.status().as_u16()
}

#[tokio::test]
async fn bad_credentials_are_not_anonymous() {
    let node = Node::start(|settings| settings.anonymous = true);
    assert_eq!(status_with(&node, None, "").await, 403);
    assert_eq!(node.world.take_calls()[0], r#"system:anonymous ["system:unauthenticated"] get node/pods"#);
    assert_eq!(status_with(&node, Some(node.authority.issue("admin", 4000)), "bad").await, 200);
    assert_eq!(node.world.take_calls(), [r#"admin ["staff", "system:authenticated"] get node/pods"#]);
    assert_eq!(status_with(&node, None, "bad").await, 401);
    for bad in [Authority::new().issue("admin", 4000), node.authority.issue("admin", 2000)] {
        assert_eq!(status_with(&node, Some(bad.clone()), "").await, 401);
        assert_eq!(status_with(&node, Some(bad), "admin").await, 200);
    }
}

#[tokio::test]
async fn only_a_valid_ca_vouches_for_callers() {
    type Change = fn(&mut CertificateParams);
    let cases: [(&str, Change, u16); 7] = [
        ("valid", |_| {}, 200),
        ("expired", |ca| ca.not_after = rcgen::date_time_ymd(2001, 1, 1), 401),
        ("not valid yet", |ca| ca.not_before = rcgen::date_time_ymd(3000, 1, 1), 401),
        ("CA:FALSE", |ca| ca.is_ca = IsCa::ExplicitNoCa, 401),
        ("no basic constraints", |ca| ca.is_ca = IsCa::NoCa, 401),
        ("may not sign certificates", |ca| ca.key_usages = vec![rcgen::KeyUsagePurpose::DigitalSignature], 401),
        ("for servers only", |ca| ca.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth], 401),
    ];
    let authorities = cases.map(|(_, change, _)| Authority::with(change));
    let bundle: String = authorities.iter().map(|authority| authority.0.pem()).collect();
    let node = Node::start(|settings| std::fs::write(settings.client_ca_file.as_ref().unwrap(), bundle).unwrap());
    for ((case, _, expected), authority) in cases.into_iter().zip(authorities) {
        assert_eq!(status_with(&node, Some(authority.issue("admin", 4000)), "").await, expected, "{case}");
    }
}

#[tokio::test]
async fn certificate_without_its_key_gets_no_answer() {
    let node = Node::start(|_| {});
    let chain = node.authority.issue("admin", 4000).cert.clone();
    let mismatched = CertifiedKey::new(chain, node.authority.issue("other", 4000).key.clone());
    assert!(node.handshake(Some(mismatched.into()), &[&TLS12]).await.is_err());
}

#[tokio::test]
async fn decisions_are_remembered_and_failures_are_not() {
    let node = Node::start(|_| {});
    let statuses = async |token| [node.ask_as(token, "GET /pods").await.0, node.ask_as(token, "GET /metrics").await.0];
    assert_eq!(node.ask("GET /pods").await.0, 200);
    node.world.api_server_down.store(true, SeqCst);
    assert_eq!([statuses("admin").await, statuses("pods").await], [[200, 500], [401, 401]]);
    node.world.api_server_down.store(false, SeqCst);
    assert_eq!([statuses("admin").await, statuses("pods").await], [[200, 200], [200, 403]]);
}

#[tokio::test]
async fn certificates_change_without_a_restart() {
    let (node, next) = (Node::start(|_| {}), Authority::new());
    std::fs::write(node.world.path("ca.crt"), next.0.pem()).unwrap();
    until(async || status_with(&node, Some(next.issue("admin", 4000)), "").await == 200).await;
    assert_eq!(status_with(&node, Some(node.authority.issue("admin", 4000)), "").await, 401);

    node.certificate.send_replace(None);
    assert!(node.handshake(None, &[&TLS13]).await.is_err());
    let renewed = node.authority.issue("node", 4000);
    node.certificate.send_replace(Some(renewed.clone()));
    assert_eq!(node.connect(None).await.get_ref().1.peer_certificates().unwrap(), renewed.cert);
}

#[tokio::test]
async fn tls_versions_and_suites_are_as_configured() {
    let node = Node::start(|settings| settings.tls_min_version = "VersionTLS13".into());
    assert!(node.handshake(None, &[&TLS12]).await.is_err());
    let suites = ["TLS_RSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305"];
    let node = Node::start(|settings| settings.tls_cipher_suites = suites.map(String::from).into());
    let suite = node.handshake(None, &[&TLS12]).await.unwrap().get_ref().1.negotiated_cipher_suite().unwrap();
    assert_eq!(suite.suite(), rustls::CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256);
    let node = Node::start(|settings| settings.tls_cipher_suites = vec![suites[0].into()]);
    assert!(node.handshake(None, &[&TLS12]).await.is_err() && node.handshake(None, &[&TLS13]).await.is_ok());
}

#[tokio::test]
async fn start_errors_name_the_setting() {
    let error = |adjust: fn(&mut ServerSettings)| Node::try_start(adjust).err().unwrap().to_string();
    assert_eq!(
        error(|s| s.tls_cipher_suites = vec!["ROT13".into()]),
        r#"tlsCipherSuites: unknown cipher suite "ROT13""#
    );
    assert!(error(|s| s.client_ca_file = Some("/absent".into())).contains("clientCAFile: /absent: "));
    let taken = Node::start(|_| {}).health;
    let error = Listener::bind(Port::Health, taken).unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot listen on {taken} (healthzBindAddress and healthzPort): ")));
}
