use std::{os::unix::process::ExitStatusExt, path::Path, process::Command};

use futures::StreamExt;
use keelet_model::{FailureKind, resources::CpuQuota};
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;
use tokio::{net::UnixListener, sync::mpsc};
use zbus::{MessageStream, ObjectPath, Variant};

use super::*;
use crate::testing::{content, put, root};

const MI: u64 = 1 << 20;

fn v1() -> TempDir {
    let root = root(&[("proc/meminfo", "MemTotal: 1048576 kB\n")]);
    for name in ["cpu,cpuacct", "memory", "pids", "freezer", "cpuset", "blkio", "unified"] {
        put(&mount(&root).join(name), &[("cgroup.procs", "")]);
    }
    root
}

fn v2() -> TempDir {
    root(&[
        ("sys/fs/cgroup/cgroup.controllers", "memory rdma\n"),
        ("sys/fs/cgroup/cgroup.subtree_control", ""),
        ("proc/meminfo", "MemTotal: 1048576 kB\nMemFree: 24 kB\nSwapTotal: 8 kB\nSwapFree: 6 kB\n"),
    ])
}

fn mount(root: &TempDir) -> PathBuf {
    root.path().join("sys/fs/cgroup")
}

fn open(root: &TempDir, driver: CgroupDriver) -> Cgroups {
    let settings = CgroupSettings {
        host_root: root.path().to_owned(),
        cgroup_root: String::new(),
        per_qos: true,
        unavailable_bytes: 0,
    };
    Cgroups::new(&settings, driver).unwrap()
}

fn uid() -> PodUid {
    PodUid::new("a-1").unwrap()
}

fn limits() -> CgroupLimits {
    CgroupLimits {
        cpu_shares: 256,
        cpu_quota: Some(CpuQuota { quota_us: 12_500, period_us: 100_000 }),
        memory_bytes: Some(64 * MI),
        memory_protection: None,
        pids: None,
        hugepages: [(2 * MI, 4 * MI)].into(),
    }
}

/// Makes the files, as the kernel would, and returns a reader of them all.
fn files<const N: usize>(directory: &Path, names: [&'static str; N]) -> impl Fn() -> [String; N] + use<N> {
    put(directory, &names.map(|name| (name, "")));
    let directory = directory.to_owned();
    move || names.map(|name| content(&directory, name))
}

#[tokio::test]
async fn limits_reach_the_v1_files_and_can_be_lifted() {
    let root = v1();
    let read = files(
        &mount(&root),
        [
            "cpu,cpuacct/kubepods/poda-1/cpu.shares",
            "cpu,cpuacct/kubepods/poda-1/cpu.cfs_quota_us",
            "cpu,cpuacct/kubepods/poda-1/cpu.cfs_period_us",
            "memory/kubepods/poda-1/memory.limit_in_bytes",
            "cpuset/kubepods/cpuset.cpus",
        ],
    );
    put(&mount(&root), &[("cpuset/cpuset.cpus", "0-3\n"), ("cpuset/kubepods/poda-1/cpuset.cpus", "\n")]);
    let cgroups = open(&root, CgroupDriver::Cgroupfs);
    cgroups.ensure_pod(&uid(), QosClass::Guaranteed, &limits()).await.unwrap();
    assert_eq!(read(), ["256", "12500", "100000", "67108864", "0-3"]);
    assert_eq!(content(&mount(&root), "cpuset/kubepods/poda-1/cpuset.cpus"), "0-3");
    assert!(mount(&root).join("freezer/kubepods/poda-1").exists());
    cgroups.ensure_pod(&uid(), QosClass::Guaranteed, &CgroupLimits::default()).await.unwrap();
    assert_eq!(read(), ["256", "-1", "100000", "-1", "0-3"]);

    let capped = CgroupLimits { pids: Some(5), ..CgroupLimits::default() };
    let failure = cgroups.ensure_pod(&uid(), QosClass::Guaranteed, &capped).await.unwrap_err();
    assert!(failure.message.contains("poda-1/pids.max"), "{failure}");
}

#[tokio::test]
async fn a_v2_memory_limit_is_not_lowered_under_the_pods_feet() {
    let root = v2();
    let pod = mount(&root).join("kubepods/burstable/poda-1");
    let read = files(&pod, ["cpu.weight", "cpu.max", "memory.max", "pids.max", "hugetlb.2MB.max"]);
    put(&pod, &[("memory.current", "50000000"), ("memory.stat", "inactive_file 10000000\n")]);
    let cgroups = open(&root, CgroupDriver::Cgroupfs);
    cgroups.ensure_pod(&uid(), QosClass::Burstable, &limits()).await.unwrap();
    assert_eq!(content(&mount(&root), "cgroup.subtree_control"), "+memory");

    let smaller = CgroupLimits { memory_bytes: Some(32 * MI), cpu_shares: 2, ..limits() };
    let failure = cgroups.ensure_pod(&uid(), QosClass::Burstable, &smaller).await.unwrap_err();
    assert!(failure.message.contains("below current usage (40000000)"), "{failure}");
    assert_eq!(read(), ["10", "12500 100000", "67108864", "max", "4194304"]);
}

#[tokio::test]
async fn protecting_all_pods_leaves_their_limit_alone() {
    let root = v2();
    let read = files(&mount(&root).join("kubepods"), ["memory.min", "memory.low", "memory.max"]);
    let memory_protection = Some(keelet_model::resources::MemoryProtection { min: 3, low: 1 });
    let limits = CgroupLimits { memory_protection, ..CgroupLimits::default() };
    open(&root, CgroupDriver::Cgroupfs).set_qos(QosClass::Guaranteed, &limits).await.unwrap();
    assert_eq!(read(), ["3", "1", ""]);
}

#[tokio::test]
async fn a_reserved_cgroup_must_exist_and_keeps_its_other_limits() {
    let root = v2();
    let read = files(&mount(&root).join("system"), ["cpu.weight", "memory.max", "pids.max"]);
    let cgroups = open(&root, CgroupDriver::Cgroupfs);
    let reserved = CgroupLimits { memory_bytes: Some(7), ..CgroupLimits::default() };
    cgroups.limit_reserved("/system", &reserved).await.unwrap();
    assert_eq!(read(), ["", "7", ""]);
    assert!(cgroups.limit_reserved("/absent", &reserved).await.unwrap_err().message.contains("/absent"));
}

#[tokio::test]
async fn a_pod_is_found_and_removed_in_any_class_and_hierarchy() {
    let root = v1();
    let directories = ["pids/kubepods/besteffort/poda-1/x/y/", "unified/kubepods/poda-1/", "memory/kubepods/podb/"];
    put(&mount(&root), &directories.map(|name| (name, "")));
    let cgroups = open(&root, CgroupDriver::Cgroupfs);
    let other = PodUid::new("b").unwrap();
    assert_eq!(cgroups.pod_uids().await.unwrap(), [uid(), other.clone()].into());
    cgroups.remove_pod(&uid(), QosClass::Burstable).await.unwrap();
    cgroups.remove_pod(&uid(), QosClass::Burstable).await.unwrap();
    assert_eq!(cgroups.pod_uids().await.unwrap(), [other].into());
}

#[test]
fn a_straggler_is_kept_from_forking_killed_and_thawed() {
    let root = v1();
    let mut straggler = Command::new("sleep").arg("600").spawn().unwrap();
    put(&mount(&root), &[("blkio/pod/deep/cgroup.procs", &format!("0\n{}\n", straggler.id()))]);
    let read = files(&mount(&root), ["pids/pod/pids.max", "unified/pod/cgroup.kill", "freezer/pod/a/freezer.state"]);
    assert!(kill::kill_all(&Tree::find(root.path()).unwrap(), "/pod").contains(&straggler.id()));
    assert_eq!(straggler.wait().unwrap().signal(), Some(9));
    assert_eq!(read(), ["0", "1", "THAWED"]);
}

#[tokio::test]
async fn without_qos_cgroups_the_runtime_chooses() {
    let root = v2();
    put(&mount(&root), &[("system.slice/docker-c1.scope/", "")]);
    let settings = CgroupSettings {
        host_root: root.path().to_owned(),
        cgroup_root: "/".into(),
        per_qos: false,
        unavailable_bytes: 0,
    };
    let cgroups = Cgroups::new(&settings, CgroupDriver::Systemd).unwrap();
    cgroups.ensure_node(&limits()).await.unwrap();
    cgroups.ensure_pod(&uid(), QosClass::Burstable, &limits()).await.unwrap();
    cgroups.remove_pod(&uid(), QosClass::Burstable).await.unwrap();
    assert_eq!(cgroups.pod_parent(&uid(), QosClass::Burstable), "");
    assert_eq!(kernel::directories(&mount(&root)).unwrap(), ["system.slice"]);
    assert_eq!(cgroups.container(None, &ContainerId::new("c1")).unwrap().path(), "/system.slice/docker-c1.scope");
}

/// Answers one connection as a systemd that has a slice, and reports each change asked of it.
async fn serve_as_systemd(listener: UnixListener, has_failed_scope: bool, calls: mpsc::UnboundedSender<String>) {
    let stream = listener.accept().await.unwrap().0.into_std().unwrap();
    let builder = zbus::connection::Builder::unix_stream(stream).server(zbus::Guid::generate()).p2p();
    let mut messages: MessageStream = builder.build_message_stream().await.unwrap();
    let peer = zbus::Connection::from(&messages);
    let job = ObjectPath::try_from("/job").unwrap();
    let mut loaded = vec![("kubepods-poda_1.slice", "", "", "", "", "", &job, 0_u32, "", &job)];
    while let Some(Ok(message)) = messages.next().await {
        let (header, body) = (message.header(), message.body());
        let refuse = async |name: &str| peer.reply_error(&header, format!("org.freedesktop.{name}"), &"no").await;
        let method = header.member().unwrap().as_str();
        let note = |what: &str| calls.send(format!("{method} {what}")).unwrap();
        let answered = match method {
            "StartTransientUnit" => refuse("systemd1.UnitExists").await,
            "SetUnitProperties" => {
                let (_, _, properties): (&str, bool, Vec<(&str, Variant<'_>)>) = body.deserialize().unwrap();
                let show = |(name, value): &(&str, Variant<'_>)| format!("{name}={}", u64::try_from(value).unwrap());
                note(&properties.iter().map(show).collect::<Vec<_>>().join(" "));
                peer.reply(&header, &()).await
            }
            "ListUnitsByPatterns" => peer.reply(&header, &loaded).await,
            "Get" if header.path() == Some(&job) => refuse("DBus.Error.UnknownObject").await,
            "Get" => peer.reply(&header, &Variant::from(vec!["failed.scope"])).await,
            "StopUnit" => {
                note(body.deserialize::<(&str, &str)>().unwrap().0);
                loaded.retain(|_| has_failed_scope);
                peer.reply(&header, &job).await
            }
            _ => {
                note(body.deserialize().unwrap());
                refuse("systemd1.NoSuchUnit").await
            }
        };
        answered.unwrap();
    }
}

#[tokio::test]
async fn systemd_may_come_late_and_is_told_of_limits_and_removal() {
    let root = v2();
    let pod = mount(&root).join("kubepods.slice/kubepods-poda_1.slice");
    let read = files(&pod, ["cpu.weight", "cpu.max", "memory.max"]);
    let cgroups = open(&root, CgroupDriver::Systemd);
    assert_eq!(cgroups.pod_parent(&uid(), QosClass::Guaranteed), "/kubepods.slice/kubepods-poda_1.slice");
    assert_eq!(cgroups.pod_uids().await.unwrap_err().kind, FailureKind::Unavailable);

    put(root.path(), &[("run/systemd/system.control/kubepods-poda_1.slice.d/50-CPUWeight.conf", "")]);
    let (sender, mut calls) = mpsc::unbounded_channel();
    tokio::spawn(serve_as_systemd(UnixListener::bind(root.path().join("run/systemd/private")).unwrap(), true, sender));
    cgroups.ensure_pod(&uid(), QosClass::Guaranteed, &limits()).await.unwrap();
    let told = format!("CPUWeight=10 MemoryMax=67108864 CPUQuotaPerSecUSec=130000 TasksMax={}", u64::MAX);
    assert_eq!(calls.try_recv().unwrap(), format!("SetUnitProperties {told}"));
    assert_eq!(read(), ["10", "12500 100000", "67108864"]);

    std::fs::remove_dir_all(&pod).unwrap();
    assert_eq!(cgroups.pod_uids().await.unwrap(), [uid()].into());
    cgroups.remove_pod(&uid(), QosClass::Burstable).await.unwrap();
    assert_eq!(
        std::iter::from_fn(|| calls.try_recv().ok()).collect::<Vec<_>>(),
        ["StopUnit kubepods-poda_1.slice", "ResetFailedUnit failed.scope", "ResetFailedUnit kubepods-poda_1.slice"]
    );
    assert!(kernel::directories(&root.path().join("run/systemd/system.control")).unwrap().is_empty());
}

#[tokio::test]
async fn a_slice_that_systemd_forgets_is_only_stopped() {
    let root = v2();
    put(root.path(), &[("run/systemd/", ""), ("sys/fs/cgroup/kubepods.slice/kubepods-poda_1.slice/", "")]);
    let (sender, mut calls) = mpsc::unbounded_channel();
    tokio::spawn(serve_as_systemd(UnixListener::bind(root.path().join("run/systemd/private")).unwrap(), false, sender));
    let cgroups = open(&root, CgroupDriver::Systemd);
    cgroups.remove_pod(&uid(), QosClass::Guaranteed).await.unwrap();
    assert_eq!(std::iter::from_fn(|| calls.try_recv().ok()).collect::<Vec<_>>(), ["StopUnit kubepods-poda_1.slice"]);
    assert_eq!(cgroups.pod_uids().await.unwrap(), BTreeSet::new());
}

#[test]
fn both_versions_give_the_same_figures() {
    let (old, new) = (v1(), v2());
    put(
        &mount(&old),
        &[
            ("cpu,cpuacct/pod/crio-c1/cpuacct.usage", "30000000\n"),
            ("cpu,cpuacct/pod/crio-c1/cpuacct.stat", "user 1\nsystem 2\n"),
            ("cpu,cpuacct/pod/crio-c1/cpu.cfs_quota_us", "50000\n"),
            ("cpu,cpuacct/pod/crio-c1/cpu.stat", "nr_periods 9\nnr_throttled 4\nthrottled_time 7000\n"),
            ("memory/pod/crio-c1/memory.stat", "rss 1\ntotal_rss 60\ntotal_inactive_file 30\ntotal_swap 5\n"),
            ("memory/pod/crio-c1/memory.usage_in_bytes", "100\n"),
            ("memory/pod/crio-c1/memory.limit_in_bytes", "9223372036854771712\n"),
            ("blkio/pod/crio-c1/blkio.throttle.io_service_bytes", "8:0 Read 512\n8:0 Write 0\n7:0 Read 0\nTotal 512\n"),
            ("blkio/pod/crio-c1/blkio.throttle.io_serviced", "8:0 Read 1\n8:0 Total 1\n"),
        ],
    );
    let cpu = "usage_usec 30000\nuser_usec 10000\nsystem_usec 20000\nnr_periods 9\nnr_throttled 4\nthrottled_usec 7\n";
    put(
        &mount(&new).join("pod/c1"),
        &[
            ("cpu.stat", cpu),
            ("memory.stat", "anon 60\ninactive_file 30\n"),
            ("memory.current", "100\n"),
            ("memory.max", "max\n"),
            ("memory.swap.current", "5\n"),
            ("io.stat", "8:0 rbytes=512 wbytes=0 rios=1 wios=0 dbytes=0 dios=0\n"),
            ("cpu.pressure", "some avg10=1.50 avg60=0.00 avg300=0.25 total=77\n"),
        ],
    );
    for root in [&old, &new] {
        let cgroups = open(root, CgroupDriver::Cgroupfs);
        let cgroup = cgroups.container(Some(&cgroups.at("/pod")), &ContainerId::new("c1")).unwrap();
        let throttling = Throttling { periods: 9, throttled_periods: 4, throttled_nanos: 7000 };
        assert_eq!(cgroup.cpu_nanos(), Some(30_000_000));
        assert_eq!(
            cgroup.cpu(&cgroup.cpu_settings()),
            Some(Cpu { user_nanos: 10_000_000, system_nanos: 20_000_000, throttling })
        );
        let memory = cgroup.memory().unwrap();
        assert_eq!((memory.working_set_bytes, memory.rss_bytes, cgroup.memory_limit()), (70, 60, None));
        assert_eq!(cgroup.swap(&memory).unwrap().usage_bytes, 5);
        assert_eq!(cgroup.io(), [((8, 0), DeviceIo { read_bytes: 512, reads: 1, ..DeviceIo::default() })].into());
        let stall = cgroups.is_v2().then_some(Stall { total_us: 77, averages: [1.5, 0.0, 0.25] });
        assert_eq!(cgroup.pressure(Resource::Cpu).map(|pressure| pressure.some), stall);
    }
}

#[test]
fn a_cgroup_that_is_held_open_reads_the_same() {
    for (driver, name) in [(CgroupDriver::Cgroupfs, "crio-c1"), (CgroupDriver::Systemd, "crio-c1.scope")] {
        for class in CLASSES {
            let root = v1();
            let cgroups = open(&root, driver);
            let path = format!("{}/{name}", cgroups.pod_parent(&uid(), class));
            let directory = |hierarchy: &str| mount(&root).join(format!("{hierarchy}{path}"));
            put(&directory("memory"), &[("cgroup.procs", "7\n")]);
            put(&directory("cpu,cpuacct"), &[("cpuacct.usage", "5\n")]);
            let pod = cgroups.held_classes().pod(&uid(), class);
            assert!(cgroups.container(pod.as_ref(), &ContainerId::new("c2")).is_none());
            let held = cgroups.container(pod.as_ref(), &ContainerId::new("c1")).unwrap();
            assert_eq!((held.path(), held.cpu_nanos(), held.processes()), (path.as_str(), Some(5), vec![7]));
            put(&directory("memory"), &[("nested/cgroup.procs", "8\n")]);
            assert_eq!(held.processes(), [8, 7]);
        }
    }
}

#[test]
fn the_v2_root_is_measured_without_files_of_its_own() {
    let root = v2();
    let cgroups = open(&root, CgroupDriver::Cgroupfs);
    assert_eq!(cgroups.available_memory(MemoryScope::Node).unwrap().available, 24 << 10);
    put(root.path(), &[("sys/fs/cgroup/memory.stat", "anon 60\nfile 50\ninactive_file 30\n")]);
    put(root.path(), &[("proc/stat", "cpu  1 2 3 900 900 4 5 900\n")]);
    assert_eq!(cgroups.available_memory(MemoryScope::Node).unwrap().available, 1024 * MI - 80);
    assert_eq!(cgroups.at("/").cpu_nanos(), Some(150_000_000));
    assert_eq!(cgroups.at("/").swap(&Memory::default()), Some(Swap { usage_bytes: 2048, limit_bytes: Some(8192) }));
}

#[tokio::test]
async fn the_alarm_rings_once_when_memory_falls_short() {
    let root = v2();
    let kubepods = mount(&root).join("kubepods");
    put(&kubepods, &[("memory.stat", ""), ("memory.max", "1000"), ("memory.current", "800")]);
    let mut alarm = open(&root, CgroupDriver::Cgroupfs).memory_alarm(MemoryScope::Pods, 100);
    let quiet = std::time::Duration::from_millis(300);
    assert!(tokio::time::timeout(quiet, alarm.fallen()).await.is_err());
    put(&kubepods, &[("memory.current", "950")]);
    alarm.fallen().await;
    assert!(tokio::time::timeout(quiet, alarm.fallen()).await.is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn no_content_upsets_a_reading(text in "((anon|inactive_file|usage_usec|some|8:0)[ =](max|-1|é|[0-9]{1,20})\n?){0,6}") {
        let root = v2();
        let names = ["memory.stat", "cpu.stat", "cpu.max", "io.stat", "io.pressure"];
        put(&mount(&root), &names.map(|name| (name, text.as_str())));
        let cgroup = open(&root, CgroupDriver::Cgroupfs).at("/");
        let _ = (cgroup.cpu_nanos(), cgroup.cpu(&cgroup.cpu_settings()), cgroup.io(), cgroup.pressure(Resource::Io));
        prop_assert!(cgroup.memory().is_none_or(|memory| memory.working_set_bytes <= memory.usage_bytes));
    }
}

#[tokio::test]
async fn the_manager_sets_the_node_up_once_and_follows_the_runtimes_driver() {
    use keelet_model::observation::{RuntimeHealth, RuntimeInfo, RuntimeUpdate};

    let root = v1();
    let settings = CgroupSettings {
        host_root: root.path().to_owned(),
        cgroup_root: String::new(),
        per_qos: false,
        unavailable_bytes: 0,
    };
    let cgroups = Cgroups::new(&settings, CgroupDriver::Cgroupfs).unwrap();
    let reserved = vec![("/system".to_owned(), CgroupLimits { memory_bytes: Some(MI), ..CgroupLimits::default() })];
    let manager = CgroupManager::new(settings, cgroups, NodeLimits { reserved, ..NodeLimits::default() });
    assert!(manager.ensure(&[]).await.unwrap_err().message.contains("does not exist"));

    let system = mount(&root).join("memory/system");
    put(&system, &[("memory.limit_in_bytes", "")]);
    manager.ensure(&[]).await.unwrap();
    assert_eq!(content(&system, "memory.limit_in_bytes"), MI.to_string());
    std::fs::remove_dir_all(&system).unwrap();
    manager.ensure(&[]).await.unwrap();

    let info = RuntimeInfo { systemd_cgroups: Some(true), ..RuntimeInfo::default() };
    manager.follow_runtime(RuntimeUpdate::Health(RuntimeHealth::Up(info)));
    assert_eq!(manager.cgroups().0.driver, CgroupDriver::Systemd);
    assert!(manager.ensure(&[]).await.is_err(), "the node is set up anew under another driver");
}
