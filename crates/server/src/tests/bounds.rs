//! What a slow, greedy or vanished client can hold.

use std::sync::atomic::Ordering::SeqCst;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const FOLLOW: &str = "GET https://node/containerLogs/ns/app/main?follow=true";

/// All that the server says before it hangs up.
async fn last_words(mut transport: impl Transport) -> String {
    let mut words = Vec::new();
    let _ = timeout(TEST_TIMEOUT, transport.read_to_end(&mut words)).await.unwrap();
    String::from_utf8_lossy(&words).into_owned()
}

#[tokio::test]
async fn unfinished_handshakes_requests_and_bodies_are_dropped() {
    let brief = Duration::from_millis(500);
    let node = Node::start(|s| s.limits = Limits { handshake: brief, first_request: brief, idle: brief, ..s.limits });
    let after = async |text: &str| {
        let mut tls = node.connect(None).await;
        tls.write_all(text.as_bytes()).await.unwrap();
        last_words(tls).await
    };
    let (silent, headers, body) = tokio::join!(
        last_words(TcpStream::connect(node.secure).await.unwrap()),
        after("GET /pods HTTP/1.1\r\nHost: "),
        after("PUT /debug/flags/v HTTP/1.1\r\nAuthorization: Bearer admin\r\nContent-Length: 1\r\n\r\n"),
    );
    assert_eq!([silent, headers], ["", ""]);
    assert!(body.starts_with("HTTP/1.1 408"), "{body}");
}

#[tokio::test]
async fn oversized_requests_are_refused() {
    let node = Node::start(|_| {});
    assert_eq!(node.ask(&format!("PUT /debug/flags/v {}1", "0".repeat(5000))).await.0, 400);
    let mut tcp = TcpStream::connect(node.read_only).await.unwrap();
    let _ = tcp.write_all(format!("GET /pods HTTP/1.1\r\nX: {}", "x".repeat(300 << 10)).as_bytes()).await;
    assert!(!last_words(tcp).await.contains("200 OK"));
}

#[tokio::test]
async fn spare_connections_make_room_and_busy_ones_stay() {
    let node = Node::start(|s| s.limits = Limits { spare_connections: 3, handshake: 10 * TEST_TIMEOUT, ..s.limits });
    let follower = node.send(request("admin", FOLLOW, &[])).await;
    let mut silent = Vec::new();
    for _ in 0..10 {
        silent.push(TcpStream::connect(node.secure).await.unwrap());
    }
    assert_eq!(node.ask("GET /healthz").await, reply(200, "ok"));
    for tcp in silent.drain(..8) {
        assert_eq!(last_words(tcp).await, "");
    }
    node.world.exited.store(true, SeqCst);
    assert_eq!(read(follower).await, reply(200, "one\n"));
}

#[tokio::test]
async fn streams_are_counted_apart_and_by_pod_and_released_when_abandoned() {
    let node = Node::start(|settings| settings.limits.streams = 4);
    let followers = [
        node.send(request("admin", FOLLOW, &[])).await,
        send_http2(node.connect(None).await, request("admin", FOLLOW, &[])).await,
    ];
    assert_eq!([node.ask(FOLLOW).await.0, node.ask("GET /pods").await.0], [429, 200]);
    assert_eq!(node.ask("GET /containerLogs/ns/other/main").await.0, 404, "another pod is let in");
    drop(followers);
    until(async || node.world.in_flight.load(SeqCst) == 0).await;
    assert_eq!(node.ask("GET /containerLogs/ns/app/main").await.0, 200);
}

#[tokio::test]
async fn stalled_reader_is_given_up_and_sees_an_error() {
    let node = Node::start(|settings| settings.stream_idle_timeout = Duration::from_millis(100));
    let line = format!("2025-01-01T00:00:00Z stdout F {}\n", "x".repeat(10_000));
    std::fs::write(node.world.path("now"), line.repeat(500)).unwrap();
    let response = send_http2(node.connect(None).await, request("admin", FOLLOW, &[])).await;
    until(async || node.world.in_flight.load(SeqCst) == 0).await;
    assert!(response.collect().await.is_err());
}
