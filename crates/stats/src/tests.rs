//! Every report, on a made-up cgroup v2 node with one pod.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
};

use keelet_host::cgroup::{self, CgroupDriver};
use keelet_model::{
    Pod, PodName, SandboxId, Timestamp,
    access::Certificate,
    launch::Volume,
    observation::{ContainerInstance, InstanceState, Observation, Sandbox},
    probe::{ProbeKind, ProbeResult},
    request::RequestLabels,
    usage::DiskUsage,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const LAYER: DiskUsage = DiskUsage { bytes: 8 << 20, inodes: 3 };

struct World {
    root: TempDir,
    pods: Vec<PodView>,
    driver_calls: AtomicUsize,
    runtime_calls: AtomicUsize,
    /// The runtime is away, and the CSI driver hangs.
    broken: bool,
}

#[async_trait]
impl PodDirectory for World {
    async fn pods(&self) -> Vec<PodView> {
        self.pods.clone()
    }

    async fn pod(&self, name: &PodName) -> Option<PodView> {
        self.pods.iter().find(|view| view.pod.full_name() == name).cloned()
    }
}

#[async_trait]
impl Storage for World {
    async fn runtime_filesystems(&self) -> Result<RuntimeFilesystems, Failure> {
        self.container_stats().await?;
        let images = RuntimeFilesystem { mount_point: self.root.path().to_owned(), used: LAYER };
        Ok(RuntimeFilesystems { images: Some(images), containers: None })
    }

    async fn container_stats(&self) -> Result<BTreeMap<ContainerId, ContainerStats>, Failure> {
        self.runtime_calls.fetch_add(1, Ordering::Relaxed);
        if self.broken {
            return Err(Failure::failed("away"));
        }
        let stats = ContainerStats {
            writable_layer: Some(LAYER),
            measured_at: Timestamp::from_second(1_700_000_009).ok(),
            cpu_nanos: Some(2_000_000_000),
            nano_cores: Some(5),
            working_set_bytes: Some(4321),
            ..ContainerStats::default()
        };
        Ok([(ContainerId::new("c1"), stats)].into())
    }

    async fn csi_volume(&self, _: &PodUid, _: &str) -> Result<Option<VolumeUsage>, Failure> {
        self.driver_calls.fetch_add(1, Ordering::Relaxed);
        if self.broken {
            std::future::pending::<()>().await;
        }
        Ok(Some(VolumeUsage { used_bytes: Some(3000), ..VolumeUsage::default() }))
    }
}

fn put(directory: &Path, name: &str, content: &str) {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn view(root: &Path, uid: &str) -> PodView {
    let object = json!({
        "metadata": {"name": "web", "namespace": "shop", "uid": uid},
        "spec": {
            "containers": [{"name": "main", "image": "app"}],
            "volumes": [
                {"name": "scratch", "emptyDir": {}},
                {"name": "ram", "emptyDir": {"medium": "Memory"}},
                {"name": "data", "persistentVolumeClaim": {"claimName": "db"}},
                {"name": "late", "secret": {"secretName": "absent"}},
            ],
        },
    });
    let started = Timestamp::from_second(1_700_000_000).unwrap();
    let id = SandboxId::new("s1");
    let instance = ContainerInstance {
        id: ContainerId::new("c1"),
        sandbox: id.clone(),
        name: "main".into(),
        attempt: 0,
        state: InstanceState::Running,
        started_at: Some(started),
        image: "app:\"1\"".into(),
        image_ref: String::new(),
        hash: None,
        crash_streak: 0,
        config: None,
        stop_spec: Default::default(),
        resources: None,
        user: None,
    };
    let sandbox = Sandbox {
        id,
        attempt: 0,
        ready: true,
        created_at: started,
        host_network: false,
        runtime_handler: String::new(),
        ips: Vec::new(),
    };
    let volume = |path| Volume::Path { path: root.join(path), read_only: false, relabel: false, group: None };
    let paths = [("scratch", "scratch"), ("ram", "ram"), ("data", "kubernetes.io~csi/pv/mount")];
    PodView {
        is_wanted: true,
        is_ending: false,
        pod: Pod::new(serde_json::from_slice(&serde_json::to_vec(&object).unwrap()).unwrap()).unwrap(),
        mirror_uid: None,
        status: Default::default(),
        observation: Observation { owner: None, sandboxes: vec![sandbox], instances: vec![instance] },
        volumes: paths.map(|(name, path)| (name.to_owned(), volume(path))).into(),
    }
}

fn node(uids: &[&str], broken: bool) -> (Stats, Arc<World>) {
    let root = tempfile::tempdir().unwrap();
    let mut cgroups = vec![String::new(), "kubepods".to_owned()];
    cgroups.extend(uids.iter().flat_map(|uid| ["", "/c1"].map(|child| format!("kubepods/besteffort/pod{uid}{child}"))));
    for cgroup in cgroups {
        for (name, content) in [
            ("cgroup.controllers", "cpu memory"),
            ("cgroup.procs", "7\n"),
            ("cpu.stat", "usage_usec 1500000\nuser_usec 1\nsystem_usec 2\nnr_periods 9\nnr_throttled 4\n"),
            ("cpu.max", if cgroup.ends_with("c1") { "20000 100000" } else { "max 100000" }),
            ("cpu.pressure", "some avg10=1.50 avg60=0.00 avg300=0.00 total=250000\n"),
            ("memory.stat", "anon 600\ninactive_file 300\n"),
            ("memory.current", "1000"),
            ("memory.max", "2000"),
            ("io.stat", "8:0 rbytes=512 wbytes=0 rios=1 wios=0\n"),
        ] {
            put(&root.path().join("sys/fs/cgroup").join(&cgroup), name, content);
        }
    }
    for (name, content) in [
        ("proc/meminfo", "MemTotal: 4 kB\n"),
        ("proc/loadavg", "0 0 0 1/40 9"),
        ("proc/sys/kernel/pid_max", "100"),
        ("proc/7/net/dev", "eth0: 11 2 0 0 0 0 0 0 22 3 0 0 0 0 0 0\n"),
        ("sys/dev/block/8:0/uevent", "MAJOR=8\nDEVNAME=sda\n"),
        ("logs/shop_web_u1/main/0.log", "a line"),
        ("scratch/file", "some data"),
        ("ram/file", "some data"),
    ] {
        put(root.path(), name, content);
    }
    let host_root = root.path().to_owned();
    let pods = uids.iter().map(|uid| view(&host_root, uid)).collect();
    let world =
        Arc::new(World { root, pods, driver_calls: AtomicUsize::new(0), runtime_calls: AtomicUsize::new(0), broken });
    let cgroups = cgroup::CgroupSettings {
        host_root: host_root.clone(),
        cgroup_root: String::new(),
        per_qos: true,
        unavailable_bytes: 0,
    };
    let sources = Sources {
        machine: Machine { memory_bytes: 4096, cpus: 2, ..Machine::default() },
        cgroups: CgroupManager::new(
            cgroups.clone(),
            Cgroups::new(&cgroups, CgroupDriver::Cgroupfs).unwrap(),
            Default::default(),
        ),
        pods: world.clone(),
        storage: world.clone(),
        metrics: Metrics::default(),
    };
    let settings = StatsSettings {
        node_name: "node1".into(),
        version: KubeletVersion::DEFAULT,
        root_dir: host_root.clone(),
        pod_logs_dir: host_root.join("logs"),
        host_root,
        volume_stats_period: Duration::from_secs(60),
        runtime_cgroup: None,
        pressure_stalls: true,
        memory_stalls: false,
        feature_gates: Vec::new(),
    };
    (Stats::new(settings, sources), world)
}

async fn summary(stats: &Stats, only_cpu_and_memory: bool) -> Value {
    serde_json::from_slice(&stats.summary(only_cpu_and_memory).await.unwrap()).unwrap()
}

/// Checks that the text has these lines, with or without a timestamp, and repeats no series or family.
#[track_caller]
fn assert_has(text: &str, wanted: &[&str]) {
    let mut seen = BTreeSet::new();
    for line in text.lines() {
        let series = if line.starts_with('#') { line } else { line.split(' ').next().unwrap() };
        assert!(seen.insert(series), "repeated: {line}");
    }
    for wanted in wanted {
        let found = text.lines().any(|line| line == *wanted || line.starts_with(&format!("{wanted} ")));
        assert!(found, "no {wanted} in:\n{text}");
    }
}

#[tokio::test]
async fn the_summary_has_the_node_and_its_pod() {
    let (stats, _world) = node(&["u1"], false);
    let found = summary(&stats, false).await;
    for (pointer, expected) in [
        ("/node/nodeName", json!("node1")),
        ("/node/memory/availableBytes", json!(4096 - 700)),
        ("/node/cpu/usageNanoCores", json!(0)),
        ("/node/systemContainers/0/name", json!("pods")),
        ("/node/rlimit/curproc", json!(40)),
        ("/node/runtime/containerFs/usedBytes", json!(LAYER.bytes)),
        ("/pods/0/podRef", json!({"name": "web", "namespace": "shop", "uid": "u1"})),
        ("/pods/0/startTime", json!("2023-11-14T22:13:20Z")),
        ("/pods/0/cpu/usageCoreNanoSeconds", json!(1_500_000_000)),
        ("/pods/0/network/txBytes", json!(22)),
        ("/pods/0/network/interfaces/0/name", json!("eth0")),
        ("/pods/0/process_stats/process_count", json!(2)),
        ("/pods/0/ephemeral-storage/inodesUsed", json!(LAYER.inodes + 2 + 2)),
        ("/pods/0/volume/2/usedBytes", json!(3000)),
        ("/pods/0/volume/2/pvcRef", json!({"name": "db", "namespace": "shop"})),
        ("/pods/0/containers/0/memory/availableBytes", json!(1300)),
        ("/pods/0/containers/0/cpu/psi/some/avg10", json!(1.5)),
        ("/pods/0/containers/0/rootfs/usedBytes", json!(LAYER.bytes)),
        ("/pods/0/containers/0/logs/inodesUsed", json!(2)),
    ] {
        assert_eq!(found.pointer(pointer), Some(&expected), "{pointer} in {found}");
    }
    let brief = summary(&stats, true).await;
    let keys: BTreeSet<_> = brief["pods"][0].as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(keys, ["containers", "cpu", "memory", "podRef", "startTime"].into());
}

#[tokio::test]
async fn reports_keep_volume_figures_but_eviction_gets_fresh_ones() {
    let (stats, world) = node(&["u1"], false);
    summary(&stats, false).await;
    put(world.root.path(), "scratch/more", "data");
    assert_eq!(summary(&stats, false).await["pods"][0]["volume"][0]["inodesUsed"], 2);
    assert_eq!(world.driver_calls.load(Ordering::Relaxed), 1);

    let usage = stats.pod_disk_usage(&world.pods).await.into_values().next().unwrap();
    assert!(!usage.layers_unknown && !usage.files_unknown);
    assert_eq!((usage.local_volumes["scratch"].inodes, usage.memory_volumes["ram"].inodes), (3, 2));
    assert_eq!((usage.local_volumes.len(), usage.containers["main"].writable_layer), (1, Some(LAYER)));
    let usage = stats.pod_cgroup_usage(world.pods.clone()).await.unwrap().into_values().next().unwrap();
    assert_eq!((usage.working_set_bytes, usage.ephemeral_storage()), (Some(700), DiskUsage::default()));

    let whole = stats.node_usage().await.unwrap();
    assert_eq!([whole.memory, whole.pods_memory, whole.pids].map(|it| it.unwrap().available), [3396, 1300, 60]);
    assert_eq!(whole.container_fs.unwrap().device, whole.node_fs.unwrap().device);
}

#[tokio::test]
async fn an_absent_runtime_and_a_hung_driver_cost_only_their_own_figures() {
    let (stats, world) = node(&["u1"], true);
    for _ in 0..2 {
        let pod = &summary(&stats, false).await["pods"][0];
        assert_eq!(pod["volume"].as_array().unwrap().len(), 2);
        assert!(pod["containers"][0]["rootfs"].is_null() && pod["containers"][0]["logs"].is_object());
    }
    assert_eq!(world.driver_calls.load(Ordering::Relaxed), 1);
    let whole = stats.node_usage().await.unwrap();
    assert!(whole.image_fs.is_none() && whole.node_fs.is_some());
    let usage = stats.pod_disk_usage(&world.pods).await.into_values().next().unwrap();
    assert!(usage.layers_unknown && !usage.files_unknown, "a layer that was not measured is not an empty one");
}

#[tokio::test]
async fn a_pod_whose_walk_hangs_costs_only_its_own_figures() {
    let (stats, world) = node(&["u1", "u2"], false);
    let mut hung = Vec::new();
    for threads in [&stats.0.threads.volumes, &stats.0.threads.local_storage] {
        let (release, released) = std::sync::mpsc::channel::<()>();
        assert!(futures::FutureExt::now_or_never(threads.run("u1", "u1", move || released.recv())).is_none());
        hung.push(release);
    }
    let (found, usage) = tokio::join!(summary(&stats, false), stats.pod_disk_usage(&world.pods));
    assert_eq!([0, 1].map(|pod| found["pods"][pod]["volume"].as_array().unwrap().len()), [1, 3]);
    let usage: Vec<_> = usage.into_values().map(|usage| (usage.files_unknown, usage.local_volumes.len())).collect();
    assert_eq!(usage, [(true, 0), (false, 1)]);
}

#[tokio::test]
async fn logs_that_hang_cost_only_their_own_pods_figures() {
    let (stats, world) = node(&["u1", "u2"], false);
    put(world.root.path(), "logs/shop_web_u2/main/0.log", "a line");
    let mut hung = Vec::new();
    for (threads, subject) in [(&stats.0.threads.all_logs, logs::ALL_LOGS), (&stats.0.threads.logs, "u1")] {
        let (release, released) = std::sync::mpsc::channel::<()>();
        assert!(futures::FutureExt::now_or_never(threads.run(subject, subject, move || released.recv())).is_none());
        hung.push(release);
    }
    let usage = stats.measure_logs(&world.pods).await;
    assert_eq!([0, 1].map(|pod| usage.of(&world.pods[pod].pod, "main").map(|logs| logs.inodes)), [None, Some(2)]);
}

#[tokio::test]
async fn a_container_that_has_exited_is_no_part_of_the_pods_ephemeral_storage() {
    let (stats, world) = node(&["u1"], false);
    let mut view = world.pods[0].clone();
    view.observation.instances[0].state = InstanceState::Exited(keelet_model::observation::Exit {
        code: 0,
        reason: String::new(),
        message: String::new(),
        finished_at: None,
    });
    let usage = stats.pod_disk_usage(&[view]).await.into_values().next().unwrap();
    assert_eq!(usage.ephemeral_storage(), usage.local_volumes["scratch"]);
    assert_eq!(usage.containers["main"].writable_layer, Some(LAYER), "evicting the pod would still free it");
}

#[tokio::test]
async fn the_runtime_measures_only_the_containers_that_have_no_cgroup() {
    let (stats, world) = node(&["u1"], false);
    stats.resource_metrics().await.unwrap();
    assert_eq!(world.runtime_calls.load(Ordering::Relaxed), 0);

    fs::remove_dir_all(world.root.path().join("sys/fs/cgroup/kubepods/besteffort/podu1/c1")).unwrap();
    let labels = r#"{container="main",namespace="shop",pod="web"}"#;
    let cpu = format!("container_cpu_usage_seconds_total{labels} 2 1700000009000");
    let memory = format!("container_memory_working_set_bytes{labels} 4321");
    assert_has(&stats.resource_metrics().await.unwrap(), &[&cpu, &memory]);
    for only_cpu_and_memory in [true, false] {
        let container = &summary(&stats, only_cpu_and_memory).await["pods"][0]["containers"][0];
        assert_eq!(container["memory"]["workingSetBytes"], 4321);
        assert_eq!(container["cpu"]["usageNanoCores"], 5);
        assert_eq!(container["rootfs"].is_null(), only_cpu_and_memory);
    }
}

#[tokio::test]
async fn two_pods_with_one_name_repeat_no_series() {
    let (stats, world) = node(&["u1", "u2"], false);
    let text = stats.resource_metrics().await.unwrap();
    assert_has(
        &text,
        &[
            "node_cpu_usage_seconds_total 1.5",
            r#"pod_memory_working_set_bytes{namespace="shop",pod="web"} 700"#,
            r#"container_start_time_seconds{container="main",namespace="shop",pod="web"} 1700000000"#,
            "resource_scrape_error 0",
        ],
    );
    assert!(text.lines().filter(|line| line.starts_with("node_")).all(|line| line.split(' ').count() == 3));

    let metrics = &stats.0.sources.metrics;
    for view in &world.pods {
        metrics.probed(&view.pod, "main", ProbeKind::Liveness, Some(&ProbeResult::Passed), Duration::from_millis(10));
    }
    let labels = r#"container="main",namespace="shop",pod="web""#;
    let counted = format!(r#"prober_probe_total{{{labels},pod_uid="u1",probe_type="Liveness",result="successful"}} 1"#);
    let timed = format!(r#"prober_probe_duration_seconds_bucket{{{labels},probe_type="Liveness",le="0.01"}} 2"#);
    assert_has(&stats.probe_metrics().await.unwrap(), &[&counted, &timed]);
    for view in &world.pods {
        metrics.forget_pod(view.pod.uid());
    }
    assert_eq!(stats.probe_metrics().await.unwrap(), "");
}

#[tokio::test]
async fn a_containers_writable_layer_is_among_cadvisors_series_only_under_cri_o() {
    let (stats, world) = node(&["u1"], false);
    let disks = stats.disks(&stats.runtime_filesystems(Duration::ZERO).await).await;
    for (id, expected) in [("cri-o://c1", Some(LAYER.bytes)), ("containerd://c1", None)] {
        let mut pods = world.pods.clone();
        let status = keelet_model::api::ContainerStatus { container_id: Some(id.into()), ..Default::default() };
        Arc::make_mut(&mut pods[0].status).container_statuses = Some(vec![status]);
        let layer = stats.layers(&pods, &disks).await.of(&ContainerId::new("c1"));
        assert_eq!(layer.map(|layer| layer.used_bytes), expected);
    }
}

#[tokio::test]
async fn cadvisor_series_tell_containers_from_their_pod() {
    let (stats, _world) = node(&["u1", "u2"], false);
    let text = stats.cadvisor_metrics().await.unwrap();
    let labels = |container, id, image, name| {
        let id = format!("/kubepods/besteffort/podu1{id}");
        format!(r#"container="{container}",id="{id}",image="{image}",name="{name}",namespace="shop",pod="web""#)
    };
    let [main, pod, network] =
        [labels("main", "/c1", r#"app:\"1\""#, "c1"), labels("", "", "", ""), labels("", "/c1", "app", "s1")];
    assert_has(
        &text,
        &[
            &format!(r#"container_cpu_usage_seconds_total{{{main},cpu="total"}} 1.5"#),
            &format!("container_cpu_cfs_throttled_periods_total{{{main}}} 4"),
            &format!("container_spec_cpu_quota{{{main}}} 20000"),
            &format!("container_pressure_cpu_waiting_seconds_total{{{main}}} 0.25"),
            &format!(r#"container_fs_reads_bytes_total{{{main},device="/dev/sda"}} 512"#),
            &format!("container_memory_working_set_bytes{{{pod}}} 700"),
            &format!(r#"container_network_receive_bytes_total{{{network},interface="eth0"}} 11"#),
            r#"container_memory_rss{container="",id="/",image="",name="",namespace="",pod=""} 600"#,
        ],
    );
    assert!(!text.contains(&format!("container_cpu_cfs_periods_total{{{pod}}}")), "the pod has no quota");
    assert!(!text.contains("container_oom_events_total"), "the kernel gave no such figure");
}

#[tokio::test]
async fn agent_metrics_join_what_was_recorded_with_what_is_there() {
    let (stats, _world) = node(&["u1", "u2"], false);
    let metrics = &stats.0.sources.metrics;
    metrics.runtime_operation("pull_image", Duration::from_millis(20), true);
    metrics.runtime_operation("pull_image", Duration::from_secs(9000), false);
    metrics.api_request("api:6443", "GET", None, Duration::ZERO);
    metrics.relisted(Duration::ZERO);
    metrics.relisted(Duration::ZERO);
    metrics.rejected("OutOfexample.com/gpu");
    metrics.certificate_expires(Certificate::Client, Timestamp::now() + Duration::from_secs(3600));
    metrics.certificate_renewal_failed(Certificate::Client);
    let request = RequestLabels { method: "GET", path: "pods", server_type: "readwrite", long_running: false };
    for took in [None, None, Some(Duration::ZERO)] {
        metrics.http_request(request, took);
    }
    let text = stats.agent_metrics(CoreState::default()).await.unwrap();
    assert_has(
        &text,
        &[
            "kubelet_certificate_manager_client_expiration_renew_errors 1",
            "# TYPE kubelet_runtime_operations_duration_seconds histogram",
            r#"kubelet_runtime_operations_duration_seconds_bucket{operation_type="pull_image",le="0.0125"} 0"#,
            r#"kubelet_runtime_operations_duration_seconds_bucket{operation_type="pull_image",le="0.03125"} 1"#,
            r#"kubelet_runtime_operations_duration_seconds_bucket{operation_type="pull_image",le="+Inf"} 2"#,
            r#"kubelet_runtime_operations_errors_total{operation_type="pull_image"} 1"#,
            r#"rest_client_requests_total{code="<error>",host="api:6443",method="GET"} 1"#,
            r#"kubelet_http_inflight_requests{long_running="false",method="GET",path="pods",server_type="readwrite"} 1"#,
            r#"kubelet_admission_rejections_total{reason="OutOfExtendedResources"} 1"#,
            "kubelet_pleg_relist_interval_seconds_count 1",
            "kubelet_certificate_manager_client_ttl_seconds",
            "kubelet_running_pods 2",
            r#"kubelet_running_containers{container_state="running"} 2"#,
            r#"kubelet_volume_stats_used_bytes{namespace="shop",persistentvolumeclaim="db"} 3000"#,
            r#"volume_manager_total_volumes{plugin_name="kubernetes.io/csi",state="actual_state_of_world"} 2"#,
            r#"volume_manager_total_volumes{plugin_name="kubernetes.io/secret",state="actual_state_of_world"} 0"#,
            r#"volume_manager_total_volumes{plugin_name="kubernetes.io/secret",state="desired_state_of_world"} 2"#,
        ],
    );
    assert!(text.contains(r#"major="1",minor="34""#) && !text.contains("kubelet_volume_stats_inodes"));
}

#[tokio::test]
async fn waiting_pods_count_once_for_each_kind_and_start_up_shows_the_steps_taken() {
    let (stats, _world) = node(&[], false);
    let since = Timestamp::now() - Duration::from_secs(3600);
    let summary = |uid: &str, kinds: &[&str]| {
        let waits =
            Vec::from_iter(kinds.iter().map(|kind| json!({"kind": kind, "what": "", "since": since, "failures": 0})));
        let summary = json!({
            "namespace": "shop", "name": "web", "uid": uid, "source": keelet_model::Source::Api, "state": "Starting",
            "readyContainers": 0, "containers": 1, "restarts": 0, "since": since, "waitingFor": waits,
        });
        serde_json::from_slice(summary.to_string().as_bytes()).unwrap()
    };
    let registered = since + Duration::from_secs(3);
    stats.0.sources.metrics.node_joining(NodeJoin { first_attempt: since, registered, ready: None });
    let summaries = vec![summary("u1", &["Volume", "Volume", "Image"]), summary("u2", &["Volume"])];
    let text = stats.agent_metrics(CoreState { pods: summaries, ..CoreState::default() }).await.unwrap();
    assert_has(
        &text,
        &[
            r#"keelet_waiting_pods{kind="Volume"} 2"#,
            r#"keelet_waiting_pods{kind="Image"} 1"#,
            "kubelet_node_startup_registration_duration_seconds 3",
        ],
    );
    assert!(text.contains(r#"keelet_longest_wait_seconds{kind="Image"} 36"#));
    assert!(!text.contains("post_registration"), "the node is not Ready yet");
}
