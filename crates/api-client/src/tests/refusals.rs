//! Answers from a load balancer, and from a server that is busy.

use keelet_model::{
    Peer, PodName, PodUid,
    node::{ObjectRef, PodUpdate},
};

use super::*;

#[tokio::test]
async fn answer_that_is_no_api_object_is_never_believed() {
    let mut server = Server::start("h2").await;
    let api_client = server.connect();
    for code in [200, 204, 302, 403, 404, 409, 410, 500] {
        for body in ["", "<html>", "{}", r#"{"message": "no route"}"#] {
            let answer = async { drop(server.expect("/a").await.answer_raw(Response::builder().status(code), body)) };
            let (deleted, ()) = tokio::join!(api_client.delete("/a"), answer);
            assert!(deleted.unwrap_err().is_away(Peer::ApiServer), "{code} {body}");
        }
    }
}

#[tokio::test]
async fn call_is_repeated_after_a_short_pause_and_not_sent_during_a_long_one() {
    let mut server = Server::start("h2").await;
    let api_client = server.connect();
    let busy = |seconds| Response::builder().status(429).header("retry-after", seconds);
    let (found, ()) = tokio::join!(api_client.get::<Value>("/api/v1/pods/a"), async {
        server.expect("pods/a").await.answer_raw(busy("1"), "");
        server.expect("pods/a").await.answer(200, json!({}));
    });
    assert!(found.unwrap().is_some());

    let answer = async { drop(server.expect("pods/b").await.answer_raw(busy("200"), "")) };
    assert!(tokio::join!(api_client.get::<Value>("/api/v1/pods/b"), answer).0.unwrap_err().is_away(Peer::ApiServer));
    assert!(api_client.get::<Value>("/api/v1/pods/c").await.unwrap_err().is_away(Peer::ApiServer));
    let answer = async { drop(server.expect("secrets/d").await.answer(200, json!({}))) };
    assert!(tokio::join!(api_client.get::<Value>("/api/v1/secrets/d"), answer).0.is_ok());
    assert!(server.unclaimed.is_empty());
}

#[tokio::test]
async fn refused_page_is_asked_for_again_and_an_expired_one_restarts_the_list() {
    let mut server = Server::start("h2").await;
    let (api_client, (tx, mut updates)) = (server.connect(), mpsc::unbounded_channel());
    let _watch = Task::spawn("the pod watch", async move { api_client.watch_pods(tx).await });
    let page = |name| json!({"metadata": {"resourceVersion": "5", "continue": name}, "items": [pod(name)]});
    server.expect("limit=").await.answer(200, page("lost"));
    server.expect("continue=lost").await.answer(410, json!({}));
    server.expect("limit=").await.answer(200, page("a"));
    server.expect("continue=a").await.answer_raw(Response::builder().status(410), "");
    server.expect("continue=a").await.answer(429, json!({}));
    server.expect("continue=a").await.answer(200, list("5", &[pod("b")]));
    let Some(PodUpdate::Listed(pods)) = soon(updates.recv()).await else { panic!("no list") };
    assert_eq!(pods.iter().map(|each| each.pod.name()).collect::<Vec<_>>(), ["a", "b"]);

    server.expect("resourceVersion=5").await.answer(200, json!({"type": "ERROR", "object": {"code": 429}}));
    server.expect("resourceVersion=5").await;
}

#[tokio::test]
async fn pod_is_gone_only_if_the_404_names_it() {
    let mut server = Server::start("h2").await;
    let api_client = server.connect();
    let name = PodName { namespace: "ns".into(), name: "a".into() };
    let pod = ObjectRef { name, uid: PodUid::new("a").unwrap() };
    for (details, is_gone) in [(json!({}), false), (json!({"name": "a", "kind": "pods"}), true)] {
        let answer = async { drop(server.expect("pods/a").await.answer(404, json!({"details": details}))) };
        assert_eq!(tokio::join!(api_client.delete_pod(&pod), answer).0.is_ok(), is_gone);
    }
}
