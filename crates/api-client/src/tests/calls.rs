use keelet_model::{
    FailureKind, annotation,
    node::{Condition, NodeReport, PodUpdate},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::watch,
};

use super::*;
use crate::Registration;

#[tokio::test]
async fn passing_refusal_is_retried_and_a_lost_call_is_unavailable() {
    for protocol in ["h2", "http/1.1"] {
        let mut server = Server::start(protocol).await;
        let api_client = server.connect();
        let (found, ()) = tokio::join!(api_client.get::<Value>("/a"), async {
            server.expect("GET /a").await.answer(403, json!({}));
            server.expect("GET /a").await.answer(200, json!({"n": 7}));
        });
        assert_eq!(found.unwrap().unwrap()["n"], 7);
        let (lost, ()) = tokio::join!(api_client.get::<Value>("/a"), async { drop(server.expect("GET /a").await) });
        assert_eq!(lost.unwrap_err().kind, FailureKind::Unavailable);
        assert_eq!(
            api_client.get::<Value>("/a/..").await.unwrap_err().message,
            r#""/a/.." does not name an API object"#
        );
    }
}

#[tokio::test]
async fn server_with_another_name_is_refused() {
    let mut server = Server::start("h2").await;
    server.cluster["tls-server-name"] = "other.test".into();
    assert!(server.connect().get::<Value>("/a").await.unwrap_err().message.contains("invalid peer certificate"));
}

#[tokio::test]
async fn self_signed_server_is_its_own_authority_until_it_expires() {
    for (last_year, name, is_trusted) in [(4000, "api.test", true), (2000, "api.test", false), (4000, "other", false)] {
        let (mut params, key) =
            (rcgen::CertificateParams::new([name.into()]).unwrap(), rcgen::KeyPair::generate().unwrap());
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let mut server =
            Server::with_certificate("h2", params.self_signed(&key).unwrap().pem(), &key.serialize_pem()).await;
        let api_client = server.connect();
        tokio::select! {
            _ = server.expect("GET /a") => assert!(is_trusted),
            refused = api_client.get::<Value>("/a") => {
                assert!(!is_trusted && refused.unwrap_err().message.contains("invalid peer certificate"));
            }
        }
    }
}

#[tokio::test]
async fn more_watches_than_one_connection_allows_all_run() {
    let mut server = Server::start("h2").await;
    let (api_client, mut open) = (server.connect(), Vec::new());
    for n in 0..110 {
        let watch = api_client.watch_one::<Value>(&format!("/things/{n}"));
        server.expect("limit=").await.answer(200, list("1", &[]));
        open.push((watch, server.expect("watch=true").await));
    }
    assert!(open.iter().all(|(watch, _)| *watch.borrow() == crate::ObjectEvent::Absent));
}

#[tokio::test]
async fn calls_go_through_the_proxy() {
    let mut server = Server::start("h2").await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    server.cluster["proxy-url"] = format!("http://me:p%40ss@{}", proxy.local_addr().unwrap()).into();
    let relay = tokio::spawn(async move {
        let (mut near, mut head) = (BufReader::new(proxy.accept().await.unwrap().0), String::new());
        while near.read_line(&mut head).await.unwrap() > 2 {}
        let mut far = tokio::net::TcpStream::connect(head.split(' ').nth(1).unwrap()).await.unwrap();
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        head
    });
    let api_client = server.connect();
    let (found, ()) =
        tokio::join!(api_client.get::<Value>("/a"), async { drop(server.expect("/a").await.answer(404, json!({}))) });
    assert_eq!(found, Ok(None));
    assert!(relay.await.unwrap().contains(&BASE64_STANDARD.encode("me:p@ss")));
}

#[tokio::test]
async fn pod_watch_skips_a_bad_pod_resumes_and_lists_again() {
    let mut server = Server::start("h2").await;
    let (api_client, (tx, mut update)) = (server.connect(), mpsc::unbounded_channel());
    let _watch = Task::spawn("the job under test", async move { api_client.watch_pods(tx).await });
    let page = json!({"metadata": {"resourceVersion": "5", "continue": "x="}, "items": [{"spec": 1}]});
    server.expect("/api/v1/pods?fieldSelector=spec.nodeName%3Dn&limit").await.answer(200, page);
    server.expect("continue=x%3D").await.answer(200, list("5", &[pod("a")]));
    let Some(PodUpdate::Listed(first)) = soon(update.recv()).await else { panic!("no list") };
    assert_eq!((first.len(), first[0].pod.annotation(annotation::SOURCE)), (1, Some("api")));

    let stream = server.expect("resourceVersion=5").await.answer(200, json!({"type": "BOOKMARK", "object": {}}));
    let event = format!("{}\n", json!({"type": "DELETED", "object": pod("b")}));
    for piece in event.as_bytes().chunks(9) {
        stream.send(Bytes::copy_from_slice(piece)).unwrap();
    }
    drop(stream);
    assert!(matches!(soon(update.recv()).await, Some(PodUpdate::Deleted(gone)) if gone.pod.name() == "b"));

    server.expect("resourceVersion=7").await.answer(200, json!({"type": "ERROR", "object": {"code": 410}}));
    server.expect("limit=").await.answer(200, list("9", &[pod("a")]));
    assert_eq!(soon(update.recv()).await, Some(PodUpdate::Listed(first)));
}

#[tokio::test]
async fn node_registers_takes_a_lease_and_is_repaired() {
    let mut server = Server::start("h2").await;
    let ready = Condition { kind: "Ready", status: true, reason: "KubeletReady", message: String::new() };
    let (_report, reports) = watch::channel(NodeReport { conditions: vec![ready], ..NodeReport::default() });
    let (api_client, (object, objects)) = (server.connect(), watch::channel(None));
    let hour = Duration::from_secs(3600);
    let registration =
        Registration { register: true, report_frequency: hour, lease_duration: hour, ..Default::default() };
    let _node = Task::spawn("the job under test", async move {
        api_client.run_node(registration, reports, object, api_client.events(0, 0)).await
    });

    server.expect("GET /version").await.answer_raw(http::Response::builder(), r#"{"gitVersion": "v1.33.7-eks-1"}"#);
    let creation = server.expect("POST /api/v1/nodes").await;
    let version = creation.body["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap();
    assert!(version.starts_with("v1.33.7+keelet"), "{version} is newer than the server");
    let mut node = json!({"metadata": {"uid": "u", "resourceVersion": "1"}, "status": {}});
    node["status"]["conditions"] = creation.body["status"]["conditions"].clone();
    creation.answer(201, node.clone());
    let renewal = server.expect("PATCH /apis/coordination").await;
    let heartbeat_connection = renewal.connection;
    renewal.answer(404, json!({}));
    assert_eq!(server.expect("POST /apis/coordination").await.body["metadata"]["ownerReferences"][0]["uid"], "u");
    assert_eq!(objects.borrow().as_ref().unwrap().uid, "u");
    for reason in ["Starting", "NodeReady"] {
        let event = server.expect("POST /api/v1/namespaces/default/events").await;
        assert_eq!((&event.body["reason"], &event.body["source"]["component"]), (&json!(reason), &json!("kubelet")));
        assert_ne!(event.connection, heartbeat_connection);
        event.answer(201, json!({}));
    }

    node["status"]["conditions"][0]["status"] = "Unknown".into();
    server.expect("GET /api/v1/nodes?").await.answer(200, list("2", &[node]));
    assert_eq!(server.expect("PATCH /api/v1/nodes/n/status").await.body["status"]["conditions"][0]["status"], "True");
}

#[tokio::test]
async fn node_registers_with_its_own_version_if_the_server_does_not_tell_its() {
    let mut server = Server::start("h2").await;
    let ready = Condition { kind: "Ready", status: true, reason: "KubeletReady", message: String::new() };
    let (_report, reports) = watch::channel(NodeReport { conditions: vec![ready], ..NodeReport::default() });
    let settings = ApiClientSettings { version: "1.36.1".parse().unwrap(), ..server.settings(json!({"token": "t"})) };
    let api_client = ApiClient::connect(settings).unwrap();
    let _node = Task::spawn("the job under test", async move {
        let registration = Registration { register: true, ..Default::default() };
        api_client.run_node(registration, reports, watch::Sender::new(None), Arc::new(drop)).await
    });

    server.expect("GET /version").await.answer_raw(http::Response::builder().status(404), "no such route");
    let creation = server.expect("POST /api/v1/nodes").await;
    assert!(creation.body["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap().starts_with("v1.36.1+keelet"));
    assert!(creation.headers["user-agent"].to_str().unwrap().starts_with("kubelet/v1.36.1+keelet"));
}
