use keelet_model::{
    Quantity,
    launch::{SubPath, SubPaths},
};

use super::*;
use crate::unsupported_kind;

#[tokio::test]
async fn an_empty_dir_is_prepared_once_and_ends_with_the_pod() {
    let node = Node::new();
    let pod = pod(json!({"volumes": [{"name": "v", "emptyDir": {}}]}));
    let path = node.set_up(&pod).await;
    assert_eq!(mode(&path), 0o777);
    files::set_mode(&path, 0o700).unwrap();
    fs::write(path.join("data"), "").unwrap();
    assert_eq!(mode(node.set_up(&pod).await), 0o700);
    assert_eq!(node.volumes.pod_uids().await.unwrap(), [pod.uid().clone()]);
    node.volumes.tear_down(pod.uid()).await.unwrap();
    assert!(!path.exists());
    assert_eq!(*node.world.unpublished.lock(), [pod.uid().clone()]);
    node.remove(&pod).await;
    node.remove(&pod).await;
}

#[tokio::test]
async fn memory_follows_the_least_of_the_limits() {
    let mut node = Node::mounting();
    node.context.allocatable.insert("memory".into(), Quantity::from_bytes(64 << 20));
    for (limit, own, mebibytes) in [("0", "0", 64), ("16Mi", "32Mi", 16), ("48Mi", "32Mi", 32), ("1Gi", "1Gi", 64)] {
        let pod = pod(json!({"containers": [{"name": "c", "resources": {"limits": {"memory": limit}}}],
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": own}}]}));
        assert_eq!(keelet_host::fs::filesystem(&node.set_up(&pod).await).unwrap().bytes.capacity, mebibytes << 20);
    }
}

#[tokio::test]
async fn huge_pages_are_mounted_with_their_size() {
    assert!(Path::new("/sys/kernel/mm/hugepages/hugepages-2048kB").exists(), "this test needs 2 MiB huge pages");
    let node = Node::mounting();
    let pod = pod(json!({"containers": [{"name": "c", "resources": {"requests": {"hugepages-2Mi": "2Mi"}}}],
        "volumes": [{"name": "v", "emptyDir": {"medium": "HugePages"}}]}));
    let mount = mount_at(&node.set_up(&pod).await);
    assert!(mount.filesystem == "hugetlbfs" && mount.options.contains("pagesize=2M"), "{mount:?}");
    node.remove(&pod).await;
}

#[tokio::test]
async fn a_sub_path_keeps_its_file_until_it_is_bound_again() {
    let node = Node::mounting();
    node.volumes.prepare_root().await.unwrap();
    assert!(mount_at(&node.path("root")).shared);
    let pod = pod(json!({"volumes": [{"name": "v", "configMap": {"name": "c"}}]}));
    node.world.put("configmap/c", json!({"data": {"key": "old"}}));
    let volume_path = &node.set_up(&pod).await;
    let request = SubPath { pod: pod.uid(), container: "c", index: 2, volume: "v", volume_path, sub_path: "key" };
    let bound = node.volumes.bind(request).await.unwrap();
    assert_eq!(bound, node.path("root/pods/uid/volume-subpaths/v/c/2"));
    node.world.put("configmap/c", json!({"data": {"key": "new"}}));
    node.set_up(&pod).await;
    assert_eq!((read(&bound), fs::metadata(&bound).unwrap().nlink()), ("old".into(), 1));
    assert_eq!(read(node.volumes.bind(request).await.unwrap()), "new");
    assert_eq!(names(&node.set_up(&pod).await)[1..], ["..data", "key"]);
    let refusal = node.volumes.bind(SubPath { sub_path: "../v", ..request }).await.unwrap_err();
    assert_eq!(refusal.reason, Some(keelet_model::WaitingReason::CreateContainerConfigError));
    node.remove(&pod).await;
}

#[tokio::test]
async fn nothing_is_deleted_through_a_mount() {
    let node = Node::mounting();
    let (pod, precious) = (pod(json!({})), node.path("precious"));
    fs::create_dir(&precious).unwrap();
    fs::write(precious.join("canary"), "alive").unwrap();
    for place in ["volumes/kubernetes.io~empty-dir/a/inner", "volumes/kubernetes.io~iscsi/b", "volume-subpaths/v/c/0"] {
        let point = node.path("root/pods/uid").join(place);
        fs::create_dir_all(&point).unwrap();
        mount::bind(&precious, &point).unwrap();
        assert!(node.volumes.remove_pod_dir(pod.uid()).await.unwrap_err().message.ends_with("is still mounted"));
        node.remove(&pod).await;
        assert_eq!(read(precious.join("canary")), "alive");
    }
}

#[tokio::test]
async fn files_in_a_persistent_volumes_place_are_kept() {
    let (node, pod) = (Node::new(), pod(json!({})));
    for place in ["kubernetes.io~nfs/v", "kubernetes.io~local-volume/v", "kubernetes.io~csi/v/mount"] {
        let file = node.path("root/pods/uid/volumes").join(place).join("data");
        files::make_parent(&file).unwrap();
        fs::write(&file, "").unwrap();
        node.volumes.tear_down(pod.uid()).await.unwrap();
        node.volumes.remove_pod_dir(pod.uid()).await.unwrap_err();
        fs::remove_file(&file).unwrap();
        node.remove(&pod).await;
    }
}

#[tokio::test]
async fn an_unsupported_kind_is_named() {
    let pod = pod(json!({"volumes": [
        {"name": "v", "gitRepo": {"repository": "r"}},
        {"name": "w", "rbd": {}},
        {"name": "x", "projected": {"sources": [{"clusterTrustBundle": {"path": "p"}}]}},
        {"name": "y", "image": {}},
    ]}));
    let kinds: Vec<_> = pod.volumes().iter().map(unsupported_kind).collect();
    assert_eq!(kinds, [Some("gitRepo"), Some("rbd"), None, None]);
    assert_eq!(Node::new().refusal(&pod).await, "keelet does not support gitRepo volumes");
}

#[tokio::test]
async fn a_whole_life_can_run_as_a_task() {
    let (node, pod) = (Node::new(), pod(json!({"volumes": [{"name": "v", "emptyDir": {}}]})));
    let life = tokio::spawn(async move {
        node.set_up(&pod).await;
        node.remove(&pod).await;
        node.volumes.pod_uids().await
    });
    assert_eq!(life.await.unwrap(), Ok(Vec::new()));
}
