use keelet_model::{
    api,
    certificates::{Certificates, Projection},
    node::NodeObject,
    objects::Dependency,
};
use tokio::sync::watch;

use super::*;
use crate::CertificateManager;

/// Plays the API server for one request, which the signer has answered by the time that it is listed.
async fn sign(server: &mut Server, status: Value) -> Value {
    let versions = json!({"versions": [{"version": "v1"}, {"version": "v1beta1"}]});
    server.expect("GET /apis/certificates.k8s.io").await.answer(200, versions);
    server.expect("k8s.io/v1").await.answer(200, json!({"resources": [{"name": "certificatesigningrequests"}]}));
    server.expect("k8s.io/v1beta1").await.answer(200, json!({"resources": [{"name": "podcertificaterequests"}]}));
    server.expect("serviceaccounts/default").await.answer(200, json!({"metadata": {"name": "default", "uid": "sa"}}));
    let asked = server.expect("POST /apis/certificates.k8s.io/v1beta1/namespaces/ns/podcertificaterequests").await;
    let spec = asked.body["spec"].clone();
    asked.answer(201, json!({"metadata": {"name": "req-1"}}));
    server.expect("spec.nodeName%3Dn&limit").await.answer(200, list("1", &[json!({"status": status})]));
    spec
}

fn issued(content: &str) -> Value {
    json!({
        "conditions": [{"type": "Issued"}],
        "certificateChain": format!("-----BEGIN CERTIFICATE-----\n{content}\n-----END CERTIFICATE-----\n"),
        "beginRefreshAt": "2000-01-01T00:00:00Z",
        "notAfter": "2999-01-01T00:00:00Z",
    })
}

async fn pass_a_minute() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(61)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_certificate_is_renewed_with_a_new_key_and_outlasts_a_refusal() {
    let mut server = Server::start("http/1.1").await;
    let ((tx, mut changed), (event_sender, mut events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let node = watch::Sender::new(Some(NodeObject { uid: "node".into(), ..NodeObject::default() }));
    let sink = Arc::new(move |event| event_sender.send(event).unwrap());
    let manager = CertificateManager::new(server.connect(), node.subscribe(), tx, sink);
    let pod = super::objects::user("a");
    let source = api::PodCertificateProjection { key_type: "ED25519".into(), ..Default::default() };
    let current =
        async || manager.pod_certificate(&pod, Projection { volume: "v".into(), index: 0 }, &source).await.unwrap();

    let (first, spec) = tokio::join!(current(), sign(&mut server, issued("AAAA")));
    assert_eq!([&spec["podUID"], &spec["serviceAccountUID"], &spec["nodeUID"]], ["a", "sa", "node"]);
    assert_eq!(soon(changed.recv()).await, Some((pod.uid().clone(), Dependency::PodCertificate)));

    pass_a_minute().await;
    sign(&mut server, issued("BBBB")).await;
    soon(changed.recv()).await;
    let second = current().await;
    assert!(second.chain.contains("BBBB") && second.key != first.key);

    pass_a_minute().await;
    sign(&mut server, json!({"conditions": [{"type": "Denied", "reason": "No"}]})).await;
    assert_eq!(soon(events.recv()).await.unwrap().reason, "Denied");
    assert_eq!(current().await.chain, second.chain);
}
