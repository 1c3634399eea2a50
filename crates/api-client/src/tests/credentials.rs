use std::os::unix::fs::PermissionsExt;

use keelet_model::FailureKind;
use rcgen::{CertificateParams, Issuer, KeyPair, PublicKeyData, SignatureAlgorithm};
use x509_parser::{certification_request::X509CertificationRequest, pem::parse_x509_pem, prelude::FromDer};

use super::*;
use crate::{CredentialKind, ServingSource, describe_credentials, serving_certificate};

/// The credentials that the next call presents.
async fn authorization(server: &mut Server, api_client: &ApiClient, code: u16) -> Option<http::HeaderValue> {
    let look = async {
        let asked = server.expect("GET /a").await;
        let header = asked.headers.get("authorization").cloned();
        asked.answer(code, json!({}));
        header
    };
    tokio::join!(api_client.get::<Value>("/a"), look).1
}

#[tokio::test]
async fn bad_kubeconfig_is_refused_by_file_and_field() {
    let mut server = Server::start("h2").await;
    let refusal = |server: &Server, user| {
        let error = describe_credentials(&server.settings(user)).unwrap_err().to_string();
        error.replace(server.directory.path().to_str().unwrap(), "")
    };
    let encoded = |pem: String| BASE64_STANDARD.encode(pem);
    let strangers = json!({
        "client-certificate-data": encoded(self_signed("a").unwrap().0), "client-key-data": encoded(self_signed("b").unwrap().1),
    });
    for (user, expected) in [
        (json!({"token": 123}), "token: must be a string"),
        (json!({"tokenFile": "t"}), "tokenFile: /t: No such file or directory (os error 2)"),
        (json!({"client-certificate-data": "!"}), "client-certificate-data: is not base64"),
        (json!({"exec": {}}), "exec.apiVersion: is required"),
        (strangers, "client-key-data: does not belong to the certificate"),
    ] {
        assert_eq!(refusal(&server, user), format!("kubeconfig /config: users[0].user.{expected}"));
    }
    server.cluster["server"] = "https://a:99999".into();
    assert!(refusal(&server, json!({})).starts_with("kubeconfig /config: clusters[0].cluster.server: "));
}

#[tokio::test]
async fn token_file_is_read_again_after_a_refusal() {
    let mut server = Server::start("h2").await;
    let file = server.directory.path().join("token");
    fs::write(&file, "old\n").unwrap();
    let api_client = ApiClient::connect(server.settings(json!({"tokenFile": "token"}))).unwrap();
    assert_eq!(authorization(&mut server, &api_client, 401).await.unwrap(), "Bearer old");
    fs::write(&file, "new\n").unwrap();
    soon(async { while authorization(&mut server, &api_client, 401).await.unwrap() != "Bearer new" {} }).await;
}

#[tokio::test]
async fn exec_plugin_supplies_the_token() {
    let mut server = Server::start("h2").await;
    let script = r#"echo "{apiVersion: client.authentication.k8s.io/v1, status: {token: $WORD}}""#;
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script],
        "env": [{"name": "WORD", "value": "open"}],
    });
    let api_client = ApiClient::connect(server.settings(json!({"exec": exec}))).unwrap();
    assert_eq!(authorization(&mut server, &api_client, 200).await.unwrap(), "Bearer open");
}

#[tokio::test]
async fn slow_exec_plugin_outlives_its_caller_and_delays_no_call_that_has_credentials() {
    let mut server = Server::start("h2").await;
    let directory = server.directory.path().to_owned();
    let script = r#"cd "$0"; echo >>runs; until mv next taken 2>/dev/null; do sleep 0.05; done
        echo "{apiVersion: client.authentication.k8s.io/v1, status: {token: $(cat taken)}}""#;
    let exec =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script, directory]});
    let api_client = ApiClient::connect(server.settings(json!({"exec": exec}))).unwrap();
    let runs = || fs::read(directory.join("runs")).unwrap_or_default().len();
    let release = |token| keelet_host::fs::write_atomic(&directory.join("next"), token, 0o600).unwrap();
    while runs() == 0 {
        assert!(tokio::time::timeout(Duration::from_millis(20), api_client.get::<Value>("/a")).await.is_err());
    }
    release(b"old");
    assert_eq!(authorization(&mut server, &api_client, 200).await.unwrap(), "Bearer old");
    assert_eq!(runs(), 1);

    soon(async {
        while runs() == 1 {
            authorization(&mut server, &api_client, 401).await;
        }
    })
    .await;
    assert_eq!(authorization(&mut server, &api_client, 200).await.unwrap(), "Bearer old");
    release(b"new");
    soon(async { while authorization(&mut server, &api_client, 200).await.unwrap() != "Bearer new" {} }).await;
}

#[tokio::test]
async fn kubeconfig_may_have_no_names_empty_fields_a_password_and_impersonation() {
    let mut server = Server::start("h2").await;
    let settings = server.settings(json!({}));
    let empty = json!({"token": "t", "as": "", "as-groups": [], "as-user-extra": {}, "auth-provider": null});
    let full =
        json!({"username": "a", "password": "b", "as": "x", "as-groups": ["g"], "as-user-extra": {"k/y": ["v"]}});
    let impersonating = [("impersonate-user", "x"), ("impersonate-group", "g"), ("impersonate-extra-k%2fy", "v")];
    for (user, authorization, expected) in [(empty, "Bearer t", &[][..]), (full, "Basic YTpi", &impersonating)] {
        let config = json!({"contexts": [{}], "clusters": [{"cluster": server.cluster}], "users": [{"user": user}]});
        fs::write(&settings.kubeconfig, config.to_string()).unwrap();
        let api_client = ApiClient::connect(settings.clone()).unwrap();
        let (_, headers) = tokio::join!(api_client.get::<Value>("/a"), async { server.expect("GET /a").await.headers });
        assert_eq!(headers["authorization"], authorization);
        let sent = headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        assert_eq!(sent.filter(|(name, _)| name.starts_with("impersonate")).collect::<Vec<_>>(), expected);
    }
}

struct Applicant(Vec<u8>);

impl PublicKeyData for Applicant {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// Signs the next request with a certificate that is nearly over, and returns the requester's token.
async fn sign(server: &mut Server) -> Option<http::HeaderValue> {
    let asked = server.expect("POST /apis/certificates").await;
    let token = asked.headers.get("authorization").cloned();
    let (_, pem) =
        parse_x509_pem(&BASE64_STANDARD.decode(asked.body["spec"]["request"].as_str().unwrap()).unwrap()).unwrap();
    let request = X509CertificationRequest::from_der(&pem.contents).unwrap().1.certification_request_info;
    assert_eq!(request.subject.to_string(), "O=system:nodes, CN=system:node:n");
    let mut parameters = CertificateParams::default();
    parameters.not_after = (std::time::SystemTime::now() + Duration::from_secs(3600)).into();
    let issuer = Issuer::new(CertificateParams::default(), KeyPair::generate().unwrap());
    let issued =
        parameters.signed_by(&Applicant(request.subject_pki.subject_public_key.data.to_vec()), &issuer).unwrap();
    asked.answer(201, json!({"metadata": {"name": "csr"}}));
    let status = json!({"conditions": [{"type": "Approved"}], "certificate": BASE64_STANDARD.encode(issued.pem())});
    server.expect("metadata.name%3Dcsr&limit").await.answer(200, list("1", &[json!({"status": status})]));
    token
}

#[tokio::test]
async fn bootstrap_token_is_traded_for_a_certificate_that_renews_itself() {
    let mut server = Server::start("h2").await;
    let mut settings = ApiClientSettings { rotate_certificates: true, ..server.settings(json!({"token": "join"})) };
    settings.bootstrap_kubeconfig =
        Some(std::mem::replace(&mut settings.kubeconfig, server.directory.path().join("new")));
    assert_eq!(describe_credentials(&settings).unwrap().kind, CredentialKind::Bootstrap);
    let api_client = ApiClient::connect(settings.clone()).unwrap();
    assert_eq!(api_client.get::<Value>("/a").await.unwrap_err().kind, FailureKind::Unavailable);
    assert_eq!(sign(&mut server).await.unwrap(), "Bearer join");
    assert_eq!(sign(&mut server).await, None);

    let current = settings.cert_dir.join("kubelet-client-current.pem");
    assert_eq!((current.is_symlink(), current.metadata().unwrap().permissions().mode() & 0o777), (true, 0o600));
    let written = ApiClientSettings { rotate_certificates: false, bootstrap_kubeconfig: None, ..settings };
    assert_eq!(describe_credentials(&written).unwrap().kind, CredentialKind::Certificate);
}

#[tokio::test]
async fn self_signed_pair_is_kept_reloaded_and_replaced_when_damaged() {
    let directory = TempDir::new().unwrap();
    let start =
        || serving_certificate(ServingSource::SelfSigned { cert_dir: directory.path().into(), host_name: "n".into() });
    let chain = |served: &tokio::sync::watch::Receiver<Option<Arc<rustls::sign::CertifiedKey>>>| {
        served.borrow().as_ref().unwrap().cert.clone()
    };
    let mut served = start().unwrap();
    let first = chain(&served);
    assert_eq!(chain(&start().unwrap()), first);

    served.mark_unchanged();
    fs::write(directory.path().join("kubelet.key"), "damaged").unwrap();
    let second = chain(&start().unwrap());
    assert_eq!(fs::read(directory.path().join("kubelet.key.damaged")).unwrap(), b"damaged");
    soon(served.changed()).await.unwrap();
    assert!(chain(&served) == second && second != first);
}
