use futures::FutureExt;
use keelet_model::{
    Pod,
    objects::{Dependency, Objects},
};

use super::*;
use crate::{ObjectManager, client::decode};

pub(super) fn user(name: &str) -> Pod {
    let mut object = pod(name);
    object["metadata"] =
        json!({"name": name, "namespace": "ns", "uid": name, "annotations": {"kubernetes.io/config.source": "file"}});
    Pod::new(decode(object.to_string().as_bytes()).unwrap()).unwrap()
}

fn map(version: &str, immutable: bool) -> Value {
    json!({"metadata": {"name": "m", "resourceVersion": version}, "immutable": immutable})
}

async fn version(objects: &ObjectManager, pod: &Pod) -> Option<String> {
    soon(objects.config_map(pod, "m")).await.ok()??.metadata.resource_version.clone()
}

#[tokio::test]
async fn pods_share_a_watch_that_ends_with_the_last_of_them() {
    let mut server = Server::start("h2").await;
    let ((tx, mut changed), a, b) = (mpsc::unbounded_channel(), user("a"), user("b"));
    let objects = ObjectManager::new(server.connect(), tx);
    assert_eq!(objects.services(&a).await, Ok(Vec::new()));
    let answer = async { server.expect("configmaps/m").await.answer(200, map("1", false)).is_closed() };
    let (first, second, _) = tokio::join!(version(&objects, &a), version(&objects, &b), answer);
    assert_eq!((first.as_deref(), second.as_deref()), (Some("1"), Some("1")));

    objects.release(a.uid());
    server.expect("configmaps?").await.answer(200, list("1", &[map("1", false)]));
    let stream = server.expect("watch=true").await.answer(200, json!({"type": "MODIFIED", "object": map("2", false)}));
    assert_eq!(soon(changed.recv()).await, Some((b.uid().clone(), Dependency::ConfigMap("m".into()))));
    assert_eq!(version(&objects, &b).await.as_deref(), Some("2"));
    assert!(changed.is_empty());
    objects.release(b.uid());
    soon(stream.closed()).await;
}

#[tokio::test]
async fn immutable_object_is_read_again_for_a_new_pod_if_the_server_answers() {
    let mut server = Server::start("h2").await;
    let objects = ObjectManager::new(server.connect(), mpsc::unbounded_channel().0);
    for (name, code, sent, expected) in [("a", 200, "1", "1"), ("b", 200, "2", "2"), ("c", 503, "3", "2")] {
        let (pod, answer) =
            (user(name), async { drop(server.expect("configmaps/m").await.answer(code, map(sent, true))) });
        assert_eq!(tokio::join!(version(&objects, &pod), answer).0.as_deref(), Some(expected));
    }
    assert!(server.unclaimed.iter().all(|asked| !asked.line.contains("configmaps")));
}

#[tokio::test]
async fn pod_hears_when_an_unreadable_object_can_be_read() {
    let mut server = Server::start("h2").await;
    let ((tx, mut changed), pod) = (mpsc::unbounded_channel(), user("a"));
    let objects = ObjectManager::new(server.connect(), tx);
    let answer = async { drop(server.expect("configmaps/m").await.answer(503, json!({}))) };
    assert!(tokio::join!(objects.config_map(&pod, "m"), answer).0.is_err());
    server.expect("configmaps?").await.answer(200, list("1", &[]));
    assert_eq!(soon(changed.recv()).await, Some((pod.uid().clone(), Dependency::ConfigMap("m".into()))));
    assert_eq!(objects.config_map(&pod, "m").await, Ok(None));
}

#[tokio::test]
async fn bound_claim_is_read_again_at_the_period_asked_for() {
    let mut server = Server::start("h2").await;
    let ((tx, mut changed), pod) = (mpsc::unbounded_channel(), user("a"));
    let objects = ObjectManager::new(server.connect(), tx).polling_every(Duration::ZERO);
    let claim = |version| json!({"metadata": {"name": "c", "resourceVersion": version}, "status": {"phase": "Bound"}});
    let answer = async { drop(server.expect("persistentvolumeclaims/c").await.answer(200, claim("1"))) };
    assert!(tokio::join!(objects.volume_claim(&pod, "c"), answer).0.unwrap().is_some());
    drop(server.expect("persistentvolumeclaims/c").await.answer(200, claim("2")));
    assert_eq!(soon(changed.recv()).await, Some((pod.uid().clone(), Dependency::VolumeClaim("c".into()))));
}

#[tokio::test]
async fn token_is_renewed_when_due_and_then_cached() {
    let mut server = Server::start("h2").await;
    let (objects, pod) = (ObjectManager::new(server.connect(), mpsc::unbounded_channel().0), user("a"));
    for (token, year) in [("old", 2000), ("new", 2999)] {
        let status = json!({"status": {"token": token, "expirationTimestamp": format!("{year}-01-01T00:00:00Z")}});
        let answer = async { drop(server.expect("serviceaccounts/default/token").await.answer(201, status)) };
        assert_eq!(&*tokio::join!(objects.token(&pod, &[], None), answer).0.unwrap().value, token);
    }
    assert_eq!(&*soon(objects.token(&pod, &[], None)).await.unwrap().value, "new");
}

#[tokio::test]
async fn cached_objects_are_served_while_the_server_is_stalled() {
    let mut server = Server::start("h2").await;
    let ((tx, mut changed), a) = (mpsc::unbounded_channel(), user("a"));
    let objects = ObjectManager::new(server.connect(), tx);
    let claim = |version| json!({"metadata": {"name": "c", "resourceVersion": version}, "status": {"phase": "Bound"}});
    let answer = async { drop(server.expect("persistentvolumeclaims/c").await.answer(200, claim("1"))) };
    assert!(tokio::join!(objects.volume_claim(&a, "c"), answer).0.unwrap().is_some());

    let at_once = |pod: &Pod| objects.volume_claim(pod, "c").now_or_never().unwrap().unwrap().is_some();
    assert!(at_once(&a));
    let stalled = server.expect("persistentvolumeclaims/c").await;
    // The first new pod finds out that the server is stalled, and spares the next one the wait.
    assert!(soon(objects.volume_claim(&user("b"), "c")).await.unwrap().is_some());
    assert!(at_once(&a) && at_once(&user("c")));

    drop(stalled.answer(200, claim("2")));
    assert_eq!(soon(changed.recv()).await, Some((a.uid().clone(), Dependency::VolumeClaim("c".into()))));
}
