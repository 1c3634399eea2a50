use super::*;

fn with_token(security: Value) -> Pod {
    pod(json!({"securityContext": security, "volumes": [{"name": "v", "projected": {"defaultMode": 0o644, "sources": [
        {"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}},
        {"secret": {"name": "s", "optional": true, "items": [{"key": "pin", "path": "keys/pin", "mode": 0o400}]}},
        {"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
    ]}}]}))
}

fn with_config_map() -> Pod {
    pod(json!({"volumes": [{"name": "v", "configMap": {"name": "c"}}]}))
}

#[tokio::test]
async fn a_token_is_refreshed_and_outlasts_the_api_server_but_not_a_reboot() {
    let node = Node::mounting();
    let pod = with_token(json!({}));
    node.world.put("token/serial", json!("first"));
    let path = node.set_up(&pod).await;
    assert_eq!(path, node.path("root/pods/uid/volumes/kubernetes.io~projected/v"));
    assert!(node.path("root/pods/uid/plugins/kubernetes.io~empty-dir/wrapped_v/ready").exists());
    assert_eq!(mount_at(&path).filesystem, "tmpfs");
    assert_eq!((read(path.join("token")), mode(path.join("token"))), (r#"first ["vault"] Some(600)"#.into(), 0o644));

    node.world.put("token/serial", json!("second"));
    node.world.put("secret/s", json!({"data": {"pin": "MTIzNA=="}}));
    node.set_up(&pod).await;
    *node.world.away.lock() = true;
    node.set_up(&pod).await;
    assert!(read(path.join("token")).starts_with("second"));
    assert_eq!([read(path.join("keys/pin")), read(path.join("name"))], ["1234", "p"]);

    mount::unmount(&path).unwrap();
    assert_eq!(node.refusal(&pod).await, "[failed to fetch token: connection refused, connection refused]");
    *node.world.away.lock() = false;
    assert_eq!(mount_at(&node.set_up(&pod).await).filesystem, "tmpfs");
    node.remove(&pod).await;
}

#[tokio::test]
async fn a_token_belongs_to_those_who_will_read_it() {
    let node = Node::mounting();
    for (security, expected) in [
        (json!({"runAsUser": 7}), ((7, 0), 0o600)),
        (json!({"fsGroup": 9}), ((0, 9), 0o640)),
        (json!({"runAsUser": 7, "fsGroup": 9}), ((7, 9), 0o640)),
    ] {
        let pod = with_token(security);
        let path = node.set_up(&pod).await;
        assert_eq!((owner(path.join("token")), mode(path.join("token"))), expected);
        assert_eq!(owner(path.join("..data")), (0, expected.0.1));
        node.remove(&pod).await;
    }
}

#[tokio::test]
async fn what_is_missing_is_named_and_the_old_content_stays() {
    let (node, whole) = (Node::new(), with_config_map());
    assert_eq!(node.refusal(&whole).await, r#"configmap "c" not found"#);
    node.world.put("configmap/c", json!({"data": {"a": "text"}, "binaryData": {"b": "AP8="}}));
    let path = node.set_up(&whole).await;
    let chosen =
        pod(json!({"volumes": [{"name": "v", "configMap": {"name": "c", "items": [{"key": "x", "path": "x"}]}}]}));
    assert_eq!(node.refusal(&chosen).await, r#"configmap references non-existent config key: x (in "c")"#);
    node.world.objects.lock().clear();
    node.refusal(&whole).await;
    assert_eq!((read(path.join("a")), fs::read(path.join("b")).unwrap()), ("text".into(), vec![0, 255]));
}

#[tokio::test]
async fn a_full_disk_keeps_the_old_content() {
    let node = Node::mounting();
    mount::tmpfs(&node.path("real"), Some(1 << 16)).unwrap();
    node.world.put("configmap/c", json!({"data": {"a": "old"}}));
    let path = node.set_up(&with_config_map()).await;
    fs::write(node.path("real/filler"), vec![0; 1 << 16]).unwrap_err();
    node.set_up(&with_config_map()).await;
    node.world.put("configmap/c", json!({"data": {"a": "new"}}));
    assert!(node.refusal(&with_config_map()).await.contains("No space left"));
    assert_eq!((read(path.join("a")), names(&path).len()), ("old".into(), 3));
}

#[tokio::test]
async fn nested_volumes_get_mount_points() {
    let node = Node::new();
    let mounts = [
        ("v", "/etc/app/"),
        ("w", "/etc/app/x/y"),
        ("w", "/etc/app/x/y/z"),
        ("w", "/etc/app/../up"),
        ("w", "/etc/apple"),
    ]
    .map(|(name, path)| json!({"name": name, "mountPath": path}));
    let pod = pod(json!({"containers": [{"name": "c", "volumeMounts": mounts}],
        "volumes": [{"name": "v", "configMap": {"name": "c", "optional": true}}]}));
    let path = node.set_up(&pod).await;
    assert_eq!(names(&path)[1..], ["..data", "x"]);
    assert!(path.join("x/y").is_dir() && !path.join("x/y/z").exists() && !path.join("../up").exists());
}
