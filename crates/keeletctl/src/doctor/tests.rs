use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::PathBuf};

use insta::assert_snapshot;
use keelet_api_client::{CredentialKind, Description};
use keelet_host::mount::MountTable;
use keelet_model::{
    ContainerId, Pod, PodName, PodUid, SandboxId, Source,
    hash::container_hash,
    observation::{ContainerInstance, InstanceState, Observation, Sandbox, StopSpec},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::{node::Found, *};
use crate::{text::render, view};

fn uid(text: &str) -> PodUid {
    PodUid::new(text).unwrap()
}

fn object(name: &str, source: &str, mut spec: Value) -> Value {
    spec["containers"][0]["name"] = "main".into();
    let annotations = json!({"kubernetes.io/config.source": source});
    json!({"metadata": {"name": name, "namespace": "n", "uid": name, "annotations": annotations}, "spec": spec})
}

fn pod(name: &str, source: &str, mut spec: Value) -> Pod {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([{}]));
    Pod::new(serde_json::from_slice(object(name, source, spec).to_string().as_bytes()).unwrap()).unwrap()
}

fn running(name: &str, source: Source, hash: u32) -> Observation {
    let id = SandboxId::new(name);
    let instance = ContainerInstance {
        id: ContainerId::new(&format!("{hash:064x}")),
        sandbox: id.clone(),
        name: "main".into(),
        attempt: 0,
        state: InstanceState::Running,
        started_at: None,
        image: String::new(),
        image_ref: String::new(),
        hash: Some(hash),
        crash_streak: 0,
        config: None,
        stop_spec: StopSpec::default(),
        resources: None,
        user: None,
    };
    let created_at = Timestamp::UNIX_EPOCH;
    Observation {
        owner: Some((PodName { namespace: "n".into(), name: name.into() }, source)),
        sandboxes: vec![Sandbox {
            id,
            attempt: 0,
            ready: true,
            created_at,
            host_network: false,
            runtime_handler: String::new(),
            ips: vec![],
        }],
        instances: vec![instance],
    }
}

fn write(root: &Path, path: &str, content: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let with_children = |path: PathBuf| {
        let mut all = if path.is_dir() { files(&path) } else { BTreeMap::new() };
        all.insert(path.clone(), fs::read(path).unwrap_or_default());
        all
    };
    paths.flat_map(with_children).collect()
}

fn shown(report: &Report) -> String {
    render(&view::report::page(report, "this node", None), false)
}

fn examined(wanted: &Wanted, traces: &Traces, found: &Found) -> Report {
    let mut report = Report::default();
    leaks::check(traces, wanted, found, &mut report);
    leaks::misplaced_cgroups(traces, found, &mut report);
    pods::restarts(wanted, found, &mut report);
    pods::features(wanted, &mut report);
    report
}

fn all_of(pods: Vec<Pod>) -> Wanted {
    Wanted { pods, synced: [Source::Api, Source::File, Source::Http].into(), ..Wanted::default() }
}

#[test]
fn each_kind_of_trouble_with_pods_is_named() {
    let wanted = all_of(vec![
        pod("rehashed", "api", json!({"volumes": [{"name": "box", "emptyDir": {"mode": 0o700}}]})),
        pod("signal", "api", json!({"containers": [{"lifecycle": {"stopSignal": "SIGHUP"}}]})),
        pod("san", "api", json!({"volumes": [{"name": "data", "rbd": {}}, {"name": "model", "image": {}}]})),
        pod("etcd", "file", json!({})),
    ]);
    let found = Found::from([
        (uid("rehashed"), running("rehashed", Source::Api, 1)),
        (uid("old-etcd"), running("etcd", Source::File, 2)),
        (uid("unparsed"), running("unparsed", Source::File, 3)),
        (uid("deleted"), running("deleted", Source::Api, 4)),
    ]);
    let table = MountTable::parse(
        b"1 0 0:1 / /k/pods/orphan/volumes/v rw - tmpfs tmpfs rw\n2 0 0:2 / /k/pods rw - tmpfs tmpfs rw\n",
    );
    let traces = Traces {
        cgroups: Some([uid("rehashed"), uid("orphan")].into()),
        scopes: [1, 9]
            .map(|id| format!("cri-containerd-{id:064x}.scope"))
            .into_iter()
            .chain(["cpu.max".into()])
            .collect(),
        directories: [(uid("orphan"), "/k/pods/orphan".into())].into(),
        mounts: leaks::mounts_by_pod(&table, Path::new("/k/pods")),
    };
    assert_snapshot!(
        "doctor",
        render(&view::report::page(&examined(&wanted, &traces, &found), "this node", Some(100)), false)
    );
}

#[test]
fn a_sound_node_passes_and_an_unread_source_accuses_no_pod() {
    let pod = pod("p", "api", json!({}));
    let found = Found::from([(uid("p"), running("p", Source::Api, container_hash(&pod.spec().containers[0])))]);
    let mut traces = Traces { cgroups: Some([uid("p")].into()), ..Traces::default() };
    let wanted = all_of(vec![pod]);
    let report = examined(&wanted, &traces, &found);
    assert!(shown(&report).contains("keep 1 running container and") && shown(&report).ends_with("0 warnings.\n"));

    traces.directories.insert(uid("pending"), PathBuf::new());
    let report = examined(&Wanted::default(), &traces, &found);
    assert!(
        report.findings.iter().all(|finding| finding.level == Level::Ok && finding.message.contains("leaving out"))
    );

    traces.cgroups = Some([].into());
    assert!(examined(&wanted, &traces, &found).blocked);
}

#[test]
fn a_kubelet_or_an_api_server_out_of_range_blocks() {
    let examine = |kubelet: &str, api_server: &str| {
        let mut report = Report::default();
        let own = releases::stand_in(kubelet.parse().ok(), KubeletVersion::DEFAULT, false, &mut report);
        releases::skew(own.release, api_server.parse().unwrap(), &mut report);
        report
    };
    let sound = shown(&examine("v1.33.4", "v1.36.2"));
    assert!(sound.contains("the kubelet is 1.33.4, and keelet would report 1.33.4"), "{sound}");
    assert!(sound.contains("the API server is 1.36.2") && sound.ends_with("0 warnings.\n"), "{sound}");
    for (kubelet, api_server) in [("1.32", "1.34"), ("1.38", "1.37"), ("1.36", "1.35"), ("1.33", "1.37")] {
        assert!(examine(kubelet, api_server).blocked, "{kubelet} under {api_server}");
    }
}

#[test]
fn only_an_expired_certificate_blocks() {
    let level = |days: i64, rotates| {
        let certificate_expiry = Timestamp::from_second(days * 86_400).ok();
        let credentials = Description { server: String::new(), kind: CredentialKind::Certificate, certificate_expiry };
        cluster::check_credentials(&credentials, rotates, Timestamp::UNIX_EPOCH).0
    };
    assert_eq!(
        [level(-1, true), level(5, false), level(5, true), level(90, false)],
        [Level::Blocker, Level::Warning, Level::Ok, Level::Ok]
    );
}

#[test]
fn only_roots_kubelet_in_this_namespace_gives_the_flags() {
    let proc = tempfile::tempdir().unwrap();
    let add = |pid: &str, command: &str, user: u32, namespace: &str| {
        write(proc.path(), &format!("{pid}/cmdline"), command);
        write(proc.path(), &format!("{pid}/status"), &format!("Name:\tx\nUid:\t{user}\t{user}\t{user}\t{user}\n"));
        fs::create_dir(proc.path().join(pid).join("ns")).unwrap();
        symlink(namespace, proc.path().join(pid).join("ns/pid")).unwrap();
    };
    let error = || kubelet::find(proc.path()).err().unwrap().message;
    add("self", "keeletctl\0", 0, "host");
    add("2", "kubelet\0--config=planted\0", 1000, "host");
    add("3", "kubelet\0--config=nested\0", 0, "pod");
    add("4", "journalctl\0-u\0kubelet\0", 0, "host");
    assert!(error().starts_with("no kubelet is running"));
    add("5", "/usr/bin/kubelet\0--config\0a b.yaml\0--node-ip\0\0", 0, "host");
    let found = kubelet::find(proc.path()).unwrap();
    assert!(found.flags == ["--config", "a b.yaml", "--node-ip", ""] && found.cwd == proc.path().join("5/cwd"));
    add("6", "keelet\0", 0, "host");
    assert!(error().contains("pids 5, 6"));
}

#[test]
fn scopes_outside_pods_are_not_ours() {
    let root = tempfile::tempdir().unwrap();
    write(root.path(), "run/systemd/transient/crio-1.scope", "[Scope]\nSlice=kubepods-pod1.slice\n");
    write(root.path(), "run/systemd/transient/docker-2.scope", "[Scope]\nSlice=system.slice\n");
    assert_eq!(leaks::transient_scopes(root.path()), ["crio-1.scope"]);
}

/// Answers reads only: any other request fails the test.
async fn serve_api(listener: TcpListener) {
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
    let pods =
        json!({"kind": "PodList", "items": [object("db", "api", json!({"containers": [{}], "volumes": volumes}))]});
    loop {
        let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
        let body = match head.split(" HTTP/").next().unwrap() {
            "GET /version" => json!({"gitVersion": "v1.38.1-gke.1"}).to_string(),
            "GET /api/v1/pods?fieldSelector=spec.nodeName%3Dnode1" => pods.to_string(),
            "GET /api/v1/namespaces/n/persistentvolumeclaims/data" => {
                json!({"kind": "PersistentVolumeClaim", "spec": {"volumeName": "pv"}}).to_string()
            }
            "GET /api/v1/persistentvolumes/pv" => {
                json!({"kind": "PersistentVolume", "spec": {"flexVolume": {}}}).to_string()
            }
            other => panic!("unexpected request: {other}"),
        };
        let reply = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(reply.as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn an_examination_reads_every_source_and_writes_nothing() {
    let (directory, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let root = directory.path();
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "users": [{"name": "u", "user": {"token": "hunter2"}}],
    });
    write(root, "kubeconfig", &kubeconfig.to_string());
    write(
        root,
        "manifests/a.yaml",
        "apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec: {containers: [{name: c, image: i}]}",
    );
    write(root, "manifests/b.yaml", "{");
    write(root, "proc/meminfo", "MemTotal: 1024 kB\n");
    write(root, "sys/devices/system/cpu/online", "0\n");
    write(root, "sys/fs/cgroup/cgroup.controllers", "cpu memory\n");
    let flags = "--kubeconfig=@/kubeconfig --root-dir=@/lib --cert-dir=@/pki --pod-manifest-path=@/manifests \
        --container-runtime-endpoint=unix://@/absent.sock --hostname-override=node1 --rotate-certificates \
        --hairpin-mode=none";
    let flags = flags.replace('@', root.to_str().unwrap());

    let (before, mut report) = (files(root), Report::default());
    let config = settings(KubeletVersion::DEFAULT, flags.split_whitespace().map(Into::into).collect(), &mut report)
        .await
        .unwrap();
    tokio::select! {
        () = examine_node(root, config, false, &mut report) => {}
        () = serve_api(listener) => {}
    }
    assert_eq!(files(root), before);
    let has = |level, text: &str| report.findings.iter().any(|it| it.level == level && it.message.contains(text));
    assert!(has(Level::Blocker, "/absent.sock") && has(Level::Blocker, "flexVolume"), "{}", shown(&report));
    assert!(has(Level::Warning, "hairpin") && has(Level::Warning, "b.yaml"), "{}", shown(&report));
    assert!(has(Level::Ok, "1 static pod") && has(Level::Ok, "cgroup v2"), "{}", shown(&report));
    assert!(has(Level::Blocker, "is more than the machine has"), "{}", shown(&report));
    assert!(has(Level::Blocker, "the API server is 1.38.1"), "{}", shown(&report));
    assert!(!shown(&report).contains("hunter2"));
}

#[tokio::test]
async fn a_setting_that_keelet_refuses_blocks() {
    let mut report = Report::default();
    assert!(settings(KubeletVersion::DEFAULT, vec!["--runonce".into()], &mut report).await.is_none() && report.blocked);
    assert!(shown(&report).contains("runonce"));
}

#[test]
fn a_survey_blocks_releases_out_of_range_or_skew_and_knows_in_tree_classes() {
    let level = |reported, server: &str| survey::release(reported, server.parse().unwrap()).0;
    assert_eq!([level("v1.33.4-eks-1", "1.36"), level("v1.36.0+keelet.0.1.0", "1.36")], [Level::Ok; 2]);
    assert_eq!([level("v1.32.9", "1.33"), level("v1.35.0", "1.34"), level("v1.33.4", "1.37")], [Level::Blocker; 3]);
    assert_eq!(level("", "1.34"), Level::Warning);
    assert_eq!(["kubernetes.io/rbd", "rbd.csi.ceph.com"].map(survey::unsupported_product), [Some("rbd"), None]);
}
