use super::*;
use crate::{command::Tools, kinds::filesystem::prepare_filesystem};

fn provide(node: &Node, claim_meta: Value, mut spec: Value) {
    spec["claimRef"] = json!({"uid": claim_meta["uid"]});
    let claim = json!({"metadata": claim_meta, "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}});
    node.world.put("pvc/p-v", claim);
    node.world.put("pv/pv", json!({"metadata": {"name": "pv"}, "spec": spec}));
}

fn claiming(uid: &str, security: Value) -> Pod {
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "p-v"}}]);
    pod_with_uid(uid, json!({"securityContext": security, "volumes": volumes}))
}

fn with_export(server: &str) -> Pod {
    pod(json!({"volumes": [{"name": "v", "nfs": {"server": server, "path": "/export", "readOnly": true}}]}))
}

#[tokio::test]
async fn a_local_volume_is_handed_to_the_group_and_keeps_its_data() {
    let node = Node::mounting();
    let (disk, outside) = (node.path("disk"), node.path("outside"));
    fs::create_dir_all(disk.join("deep")).unwrap();
    for file in [&disk.join("deep/data"), &outside] {
        fs::write(file, "kept").unwrap();
        files::set_mode(file, 0o600).unwrap();
    }
    std::os::unix::fs::symlink(&outside, disk.join("link")).unwrap();
    provide(&node, json!({}), json!({"local": {"path": disk}}));
    let (first, second) = (claiming("a", json!({"fsGroup": 9})), claiming("b", json!({"fsGroup": 10})));
    let path = node.set_up(&first).await;
    assert_eq!(path, node.path("root/pods/a/volumes/kubernetes.io~local-volume/pv"));
    node.set_up(&second).await;
    let state = |path: &Path| (owner(path).1, mode(path));
    assert_eq!([state(&disk.join("deep/data")), state(&outside)], [(9, 0o660), (0, 0o600)]);
    assert_eq!(mode(disk.join("deep")) & 0o2770, 0o2770);

    provide(&node, json!({"deletionTimestamp": "2025-01-01T00:00:00Z"}), json!({"local": {"path": disk}}));
    assert_eq!(node.set_up(&first).await, path);
    *node.world.away.lock() = true;
    assert_eq!(node.set_up(&first).await, path);
    *node.world.away.lock() = false;
    node.remove(&first).await;
    node.remove(&second).await;
    assert_eq!(read(disk.join("deep/data")), "kept");

    provide(&node, json!({}), json!({"local": {"path": disk}}));
    for (policy, expected) in [("OnRootMismatch", 0o600), ("Always", 0o660)] {
        files::set_mode(&disk.join("deep/data"), 0o600).unwrap();
        let pod = claiming("c", json!({"fsGroup": 9, "fsGroupChangePolicy": policy}));
        assert_eq!(mode(node.set_up(&pod).await.join("deep/data")), expected);
        node.remove(&pod).await;
    }
}

#[tokio::test]
async fn a_claim_that_cannot_serve_the_pod_says_why() {
    let (mut node, user) = (Node::new(), claiming("uid", json!({})));
    assert!(node.refusal(&user).await.ends_with(r#"persistentvolumeclaims "p-v" not found"#));
    node.world.put("pvc/p-v", json!({}));
    assert_eq!(node.refusal(&user).await, "error processing PVC ns/p-v: PVC is not bound");
    provide(&node, json!({"deletionTimestamp": "2025-01-01T00:00:00Z"}), json!({}));
    assert!(node.refusal(&user).await.ends_with("PVC is being deleted"));
    provide(&node, json!({}), json!({"rbd": {}}));
    assert_eq!(node.refusal(&user).await, "keelet does not support rbd volumes");

    let mut spec = json!({"containers": [{"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}]});
    spec["volumes"] = json!([{"name": "v", "ephemeral": {}}]);
    let ephemeral = pod(spec);
    assert!(node.refusal(&ephemeral).await.ends_with("(pod is not owner)"));
    let owned = json!({"ownerReferences": [{"uid": "uid", "controller": true}]});
    provide(&node, owned.clone(), json!({"volumeMode": "Block"}));
    assert_eq!(node.refusal(&ephemeral).await, "volume v has volumeMode Block, but is specified in volumeMounts");

    let terms = json!([{}, {"matchExpressions": [{"key": "rack", "operator": "Gt", "values": ["3"]}]}]);
    provide(
        &node,
        owned,
        json!({"hostPath": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}),
    );
    assert!(node.refusal(&ephemeral).await.ends_with("no matching NodeSelectorTerms"));
    node.context.node_labels.insert("rack".into(), "10".into());
    assert_eq!(node.set_up(&ephemeral).await, Path::new("/data"));
}

#[tokio::test]
async fn a_csi_volume_is_handed_to_the_group_once_for_each_mount() {
    let node = Node::mounting();
    let pod = pod(json!({"securityContext": {"fsGroup": 9}, "volumes": [{"name": "v", "csi": {"driver": "d"}}]}));
    let path = node.set_up(&pod).await;
    files::set_mode(&path, 0o700).unwrap();
    assert_eq!((owner(node.set_up(&pod).await).1, mode(&path)), (9, 0o700));
    *node.world.away.lock() = true;
    assert_eq!(node.set_up(&pod).await, path);
    *node.world.away.lock() = false;

    // As the kubelet leaves a pod that has started.
    fs::remove_dir_all(node.path("root/pods/uid/plugins/keelet~volumes")).unwrap();
    fs::create_dir_all(node.path("root/pods/uid/containers/c")).unwrap();
    assert_eq!(mode(node.set_up(&pod).await), 0o700);

    mount::unmount(&path).unwrap();
    assert_eq!((owner(node.set_up(&pod).await).1, mode(&path)), (9, 0o3777));
}

#[tokio::test]
async fn a_claim_that_is_named_twice_is_mounted_writable_if_either_name_writes() {
    let node = Node::mounting();
    fs::create_dir(node.path("disk")).unwrap();
    provide(&node, json!({}), json!({"local": {"path": node.path("disk")}}));
    let named =
        |name, read_only| json!({"name": name, "persistentVolumeClaim": {"claimName": "p-v", "readOnly": read_only}});
    for other_reads_only in [false, true] {
        let pod = pod(json!({"volumes": [named("v", true), named("w", other_reads_only)]}));
        let Ok(Volume::Path { path, read_only, relabel, .. }) = node.try_set_up(&pod).await else { panic!("no path") };
        assert_eq!((read_only, mount_at(&path).read_only, relabel), (true, other_reads_only, !other_reads_only));
        node.remove(&pod).await;
    }
}

#[tokio::test]
async fn a_checkpoint_of_the_first_release_serves_while_the_api_server_is_away() {
    let (node, pod) = (Node::new(), claiming("uid", json!({})));
    let file = node.path("root/pods/uid/plugins/keelet~volumes/v");
    files::make_parent(&file).unwrap();
    fs::write(file, r#"{"kind":"pathV1","path":"/data","readOnly":false,"relabel":false}"#).unwrap();
    *node.world.away.lock() = true;
    assert_eq!(node.set_up(&pod).await, Path::new("/data"));
}

#[tokio::test]
async fn nfs_goes_through_the_mount_program() {
    let node = Node::new();
    node.install("mount", "");
    node.set_up(&with_export("::1")).await;
    let spec = json!({"nfs": {"server": "localhost", "path": "/a b"}, "mountOptions": ["hard", "vers=4.1"]});
    provide(&node, json!({}), spec);
    node.set_up(&claiming("uid", json!({}))).await;
    assert!(node.refusal(&with_export("-oexec")).await.contains("is not a host"));
    let expected = [
        "mount -t nfs -o ro -- [::1]:/export /root/pods/uid/volumes/kubernetes.io~nfs/v",
        "mount -t nfs -o hard,vers=4.1 -- localhost:/a b /root/pods/uid/volumes/kubernetes.io~nfs/pv",
    ];
    assert_eq!(node.calls(), expected);
    node.install("mount", "echo access denied >&2; exit 32");
    assert_eq!(node.refusal(&with_export("localhost")).await, "mount failed: exit status: 32: access denied");
}

#[tokio::test]
async fn a_mounted_export_is_adopted_and_released() {
    let node = Node::mounting();
    let (pod, point) = (with_export("localhost"), node.path("root/pods/uid/volumes/kubernetes.io~nfs/v"));
    fs::create_dir_all(&point).unwrap();
    mount::tmpfs(&point, None).unwrap();
    node.install("umount", "");
    node.set_up(&pod).await;
    node.remove(&pod).await;
    assert_eq!(node.calls(), ["umount /root/pods/uid/volumes/kubernetes.io~nfs/v"]);
}

#[tokio::test]
async fn a_mount_that_hangs_is_killed_with_its_helper_when_given_up() {
    let (node, pod) = (Node::new(), with_export("localhost"));
    let pipe = node.path("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    node.install("mount", &format!("sleep 600 >{} & wait", pipe.display()));
    let mut helper = tokio::select! {
        outcome = node.try_set_up(&pod) => panic!("{outcome:?}"),
        opened = tokio::task::spawn_blocking(|| fs::File::open(pipe)) => opened.unwrap().unwrap(),
    };
    assert_eq!(std::io::copy(&mut helper, &mut std::io::sink()).unwrap(), 0);
    node.remove(&pod).await;
}

#[test]
fn only_a_device_that_is_certainly_blank_is_formatted() {
    for (bytes, blkid, read_only, succeeds, last_call) in [
        (512, "exit 2", false, true, Some("mkfs.ext4 -F -m0 /device")),
        (512, "echo TYPE=xfs", false, true, Some("fsck -a /device")),
        (512, "exit 2", true, false, None),
        (512, "echo I/O error >&2; exit 2", false, false, None),
        (512, "exit 8", false, false, None),
        (0, "exit 2", false, false, None),
    ] {
        let node = Node::new();
        fs::write(node.path("device"), vec![0; bytes]).unwrap();
        for (name, script) in [("blkid", blkid), ("fsck", "exit 1"), ("mkfs.ext4", "")] {
            node.install(name, script);
        }
        let outcome =
            prepare_filesystem(&Tools::new(Some(node.path("tools"))), &node.path("device"), "ext4", read_only);
        assert_eq!((outcome.is_ok(), node.calls().get(1).map(String::as_str)), (succeeds, last_call), "{blkid}");
    }
}

#[tokio::test]
async fn a_device_is_linked_raw_or_mounted_until_its_last_pod_goes() {
    use rustix::fs::{CWD, FileType, Mode};

    let node = Node::mounting();
    // Number 0:0 is no device, so nothing can be read or written through it.
    let device = node.path("device");
    rustix::fs::mknodat(CWD, &device, FileType::BlockDevice, Mode::RUSR, 0).unwrap();
    let (first, second) = (claiming("a", json!({})), claiming("b", json!({})));
    provide(&node, json!({}), json!({"volumeMode": "Block", "local": {"path": device}}));
    let link = node.path("root/pods/a/volumeDevices/kubernetes.io~local-volume/pv");
    assert_eq!(
        node.try_set_up(&first).await,
        Ok(Volume::Block { device: link.clone(), read_only: false, group: None })
    );
    assert_eq!(fs::read_link(link).unwrap(), device);
    node.remove(&first).await;

    let global = node.path("root/plugins/kubernetes.io/local-volume/mounts/pv");
    fs::create_dir_all(&global).unwrap();
    mount::tmpfs(&global, None).unwrap();
    provide(&node, json!({}), json!({"local": {"path": device}}));
    fs::write(node.set_up(&first).await.join("data"), "shared").unwrap();
    node.set_up(&second).await;
    node.remove(&first).await;
    assert_eq!(read(global.join("data")), "shared");
    node.remove(&second).await;
    assert!(!global.exists() && device.exists());
}

#[tokio::test]
async fn a_volumes_group_is_known_without_the_api_server() {
    let (node, pod) = (Node::new(), claiming("uid", json!({})));
    provide(&node, json!({}), json!({"hostPath": {"path": "/data"}}));
    let annotations = json!({"pv.beta.kubernetes.io/gid": "77"});
    node.world.objects.lock().get_mut("pv/pv").unwrap()["metadata"]["annotations"] = annotations;
    assert_eq!(node.try_set_up(&pod).await.unwrap().group(), Some(77));
    *node.world.away.lock() = true;
    assert_eq!(node.try_set_up(&pod).await.unwrap().group(), Some(77));
}
