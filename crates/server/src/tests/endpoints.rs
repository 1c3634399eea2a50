//! What an authorized caller gets.

use std::{fs, io::Write, os::unix::fs::symlink, sync::atomic::Ordering::SeqCst};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::*;

#[tokio::test]
async fn health_names_the_failing_check() {
    let node = Node::start(|_| {});
    let verbose = "[+]ping ok\n[+]log ok\n[+]syncloop ok\nhealthz check passed\n";
    assert_eq!(node.ask("GET /healthz?verbose").await, reply(200, verbose));
    node.world.stuck.store(true, SeqCst);
    let failed = "[+]ping ok\n[+]log ok\n[-]syncloop failed: reason withheld\nhealthz check failed\n";
    assert_eq!(node.ask("GET /healthz").await, reply(500, failed));
    assert_eq!(node.ask("GET /healthz/syncloop").await, reply(500, "internal server error: stuck\n"));
    assert_eq!(node.ask("GET /healthz?exclude=syncloop").await, reply(200, "ok"));
    assert!(node.ask("GET /metrics/slis").await.1.contains(r#"{name="syncloop",status="error",type="healthz"} 2"#));
}

#[tokio::test]
async fn pods_are_listed_over_both_protocols() {
    let node = Node::start(|_| {});
    let all = read(send_http2(node.connect(None).await, request("admin", "GET https://node/pods", &[])).await).await;
    let all: Value = serde_json::from_str(&all.1).unwrap();
    assert_eq!(all["kind"], "PodList");
    assert_eq!(all["items"][1]["status"]["containerStatuses"][0]["name"], "main");
    let running: Value = serde_json::from_str(&node.ask("GET /runningpods/").await.1).unwrap();
    assert_eq!(running["items"].as_array().unwrap().len(), 1);
    assert_eq!(running["items"][0]["spec"]["containers"], serde_json::json!([{"name": "main", "image": "busybox"}]));
}

#[tokio::test]
async fn container_logs_pick_the_run_or_say_why_not() {
    let node = Node::start(|_| {});
    let pulling = r#"container "pulling" in pod "app" is waiting to start: trying and failing to pull image"#;
    for (target, status, text) in [
        ("app/main", 200, "one\n"),
        ("app/main?limitBytes=23&timestamps=true&tailLines=1", 200, "2025-01-01T00:00:00.000"),
        ("app/main?sinceSeconds=1", 200, ""),
        ("app/main?sinceTime=2025-01-01T00%3A00%3A01Z", 200, ""),
        ("app/main?previous=true", 200, "farewell\n"),
        ("app/crashing", 200, "farewell\n"),
        ("app/pulling", 400, pulling),
        ("app/pulling?previous=true", 400, r#"previous terminated container "pulling" in pod "app" not found"#),
        ("app/new", 400, r#"container "new" in pod "app" is not available"#),
        ("app/other", 404, r#"container "other" not found in pod "app""#),
        ("gone/main", 404, r#"pod "gone" does not exist"#),
        ("app/main?tailLines=x", 400, r#"{"message": "Unable to decode query."}"#),
        ("app/main?limitBytes=0", 422, r#"{"message": "Invalid request."}"#),
    ] {
        assert_eq!(node.ask(&format!("GET /containerLogs/ns/{target}")).await, reply(status, text), "{target}");
    }
}

#[tokio::test]
async fn followed_log_arrives_live_and_ends_with_the_container() {
    let node = Node::start(|_| {});
    let mut response = node.send(request("admin", "GET /containerLogs/ns/app/main?follow=true&tailLines=0", &[])).await;
    let mut log = fs::File::options().append(true).open(node.world.path("now")).unwrap();
    log.write_all(b"2025-01-01T00:00:00Z stdout F live\n").unwrap();
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "live\n");
    log.write_all(b"2025-01-01T00:00:00Z stdout F last\n").unwrap();
    node.world.exited.store(true, SeqCst);
    assert_eq!(read(response).await, reply(200, "last\n"));
}

#[tokio::test]
async fn system_logs_stay_inside_their_dir() {
    let node = Node::start(|_| {});
    let path = |name| node.world.path(name);
    fs::create_dir(path("log/<a>")).unwrap();
    fs::write(path("log/today.log"), "one two").unwrap();
    symlink(path("log/today.log"), path("log/inside")).unwrap();
    symlink(path("ca.crt"), path("log/outside")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, path("log/pipe"), rustix::fs::Mode::RWXU).unwrap();
    assert!(node.ask("GET /logs/").await.1.contains(r#"<a href="%3Ca%3E/">&lt;a&gt;/</a>"#));
    assert_eq!(node.ask("GET /logs/inside").await, reply(200, "one two"));
    for (range, expected) in [("bytes=-3", reply(206, "two")), ("bytes=1-2", reply(206, "ne"))] {
        assert_eq!(read(node.send(request("admin", "GET /logs/today.log", &[("range", range)])).await).await, expected);
    }
    let absolute = path("ca.crt").display().to_string();
    for (name, status) in [
        ("%3Ca%3E", 301),
        ("outside", 403),
        ("pipe", 403),
        ("../ca.crt", 404),
        ("%2e%2e%2fca.crt", 404),
        (&absolute, 404),
    ] {
        assert_eq!(node.ask(&format!("GET /logs/{name}")).await.0, status, "{name}");
    }
    let closed = Node::start(|settings| settings.enable_system_log_handler = false);
    assert_eq!(closed.ask("GET /logs/").await, reply(405, "logs endpoint is disabled.\n"));
}

#[tokio::test]
async fn commands_run_or_say_why_not() {
    let node = Node::start(|_| {});
    for (line, status, text) in [
        ("POST /run/ns/app/main?cmd=echo+a", 200, "echo,a"),
        ("POST /run/ns/app/mirror/main cmd=false", 500, "command 'false' exited with 1: false"),
        ("POST /run/ns/app/stale/main?cmd=true", 500, r#"container not found ("main")"#),
        ("POST /exec/ns/gone/main?output=1", 404, "pod does not exist"),
        ("POST /exec/ns/app/main", 400, "you must specify at least 1 of stdin, stdout, stderr"),
        ("POST /exec/ns/app/main?output=1", 400, "Upgrade request required"),
        ("POST /portForward/ns/app/stale", 404, "pod not found"),
        ("PUT /debug/flags/v 4", 200, "successfully set klog.logging.verbosity to 4\n"),
        ("GET /stats/summary?only_cpu_and_memory=true", 200, "Summary { only_cpu_and_memory: true }"),
    ] {
        assert_eq!(node.ask(line).await, reply(status, text), "{line}");
    }
    assert!(node.world.take_calls().contains(&"v=4".into()));
    let archives: Value = serde_json::from_str(&node.ask("POST /checkpoint/ns/app/main?timeout=7").await.1).unwrap();
    let archive = archives["items"][0].as_str().unwrap();
    assert!(archive.contains("/checkpoints/checkpoint-app_ns-main-"));
    assert_eq!(fs::read_to_string(archive).unwrap(), "Some(7s)");
}

/// Opens a session through a streaming server that greets with the request's head and then echoes.
async fn session(node: &Node, url: &str, line: &str, protocol: &str) -> impl Transport + use<> {
    let runtime = TcpListener::bind("127.0.0.1:0").await.unwrap();
    *node.world.streaming_url.lock() = url.replace("ADDRESS", &runtime.local_addr().unwrap().to_string());
    let key = tokio::sync::watch::channel(Some(Authority::new().issue("runtime", 4000))).1;
    let tls = url.starts_with("https").then(|| tls::Tls::new(&ServerSettings::default(), key).unwrap());
    tokio::spawn(async move {
        let tcp = runtime.accept().await.unwrap().0;
        let transport: Box<dyn Transport> = match tls {
            Some(tls) => Box::new(tls.accept(tcp, None).await.unwrap()),
            None => Box::new(tcp),
        };
        let (from, mut to) = tokio::io::split(transport);
        let (mut from, mut head) = (BufReader::new(from), String::new());
        while from.read_line(&mut head).await.unwrap() > 2 {}
        let answer =
            format!("HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: x\r\nX-Chosen: v5\r\n\r\n{head}");
        to.write_all(answer.as_bytes()).await.unwrap();
        tokio::io::copy(&mut from, &mut to).await.and(to.shutdown().await)
    });
    let response = node.send(request("admin", line, &[("connection", "Upgrade"), ("upgrade", protocol)])).await;
    assert_eq!(response.headers()["x-chosen"], "v5");
    TokioIo::new(hyper::upgrade::on(response).await.unwrap())
}

#[tokio::test]
async fn sessions_are_relayed_whole_and_without_the_callers_token() {
    let node = Node::start(|_| {});
    let exec = "POST /exec/ns/app/own/main?command=sh&command=a+b&output=1&error=1&tty=1";
    for (url, line, protocol, call) in [
        ("http://ADDRESS/t", exec, "SPDY/3.1", r#"exec now ["sh", "a b"] stderr=false tty=true"#),
        ("//ADDRESS/t", "GET /attach/ns/app/main?output=1&tty=1", "websocket", "attach now tty=false"),
        ("https://ADDRESS/t", "GET /portForward/ns/app?port=80,81&port=9", "websocket", "forward box [80, 81, 9]"),
    ] {
        let (mut from, mut to) = tokio::io::split(session(&node, url, line, protocol).await);
        let (sent, mut received) = ("x".repeat(1 << 20), String::new());
        let talk = async { to.write_all(sent.as_bytes()).await.and(to.shutdown().await) };
        tokio::try_join!(talk, from.read_to_string(&mut received)).unwrap();
        let (head, echo) = received.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(" /t HTTP/1.1") && head.contains(protocol) && !head.contains("admin"), "{head}");
        assert!(echo == sent);
        assert_eq!(node.world.take_calls().last().unwrap(), call);
    }
}

#[tokio::test]
async fn idle_session_is_closed() {
    let node = Node::start(|settings| settings.stream_idle_timeout = Duration::from_millis(50));
    let mut session = session(&node, "http://ADDRESS/t", "POST /portForward/ns/app", "SPDY/3.1").await;
    assert!(timeout(TEST_TIMEOUT, session.read_to_end(&mut Vec::new())).await.is_ok());
}

#[tokio::test]
async fn zpages_exist_only_under_their_gates() {
    let (plain, node) = (Node::start(|_| {}), Node::start(with_zpages));
    assert_eq!([plain.ask("GET /statusz").await.0, plain.ask("GET /flagz").await.0], [404, 404]);
    assert!(node.ask("GET /flagz").await.1.ends_with("\n\nmax-pods=7\n"));
    let accept = [("accept", "application/json;g=config.k8s.io;v=v1beta1;as=Statusz")];
    let (_, object) = read(node.send(request("admin", "GET /statusz", &accept)).await).await;
    let object: Value = serde_json::from_str(&object).unwrap();
    assert_eq!([&object["apiVersion"], &object["binaryVersion"]], ["config.k8s.io/v1beta1", "1.34.3"]);
    assert!(object["paths"].as_array().unwrap().contains(&"/flagz".into()));
}

#[tokio::test]
async fn log_query_reads_the_journal_or_else_a_file() {
    let programs = tempfile::tempdir().unwrap();
    let journalctl = programs.path().join("journalctl");
    let script = "#!/bin/sh\ncase $2 in --field=*) echo kubelet.service;; *) shift 3; printf '%s\\n' \"$@\";; esac\n";
    // Written by another process, since a file that a fork of this one holds open for writing cannot be run.
    let install = format!("printf %s \"$0\" >{0}; chmod +x {0}", journalctl.display());
    assert!(std::process::Command::new("sh").args(["-c", &install, script]).status().unwrap().success());
    let node = Node::start(|settings| {
        settings.enable_system_log_query = true;
        settings.journalctl = journalctl;
    });
    fs::write(node.world.path("log/app.log"), "from a file\n").unwrap();
    for (query, text) in [
        ("query=kubelet&tailLines=5&pattern=a+--b%3B", "--lines=5\n--grep=a --b;\n--unit=kubelet\n"),
        ("query=kubelet&untilTime=1970-01-01T01:00:09%2B01:00", "--until=@9\n--unit=kubelet\n"),
        ("query=app&query=kubelet", "--unit=kubelet\nfrom a file\n"),
        ("query=/app.log", "from a file\n"),
        ("query=kube", "\nlog not found for kube\n"),
    ] {
        assert_eq!(node.ask(&format!("GET /logs/?{query}")).await, reply(200, text), "{query}");
    }
    assert!(Node::start(|_| {}).ask("GET /logs/?query=kubelet").await.1.contains("<pre>"));
}
