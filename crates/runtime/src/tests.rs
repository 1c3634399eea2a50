//! The client against a runtime that the test plays.

use std::{fs, path::Path, sync::Arc, time::Duration};

use keelet_host::layout::RootDir;
use keelet_model::{
    ContainerId, Failure, FailureKind, PodUid, SandboxId,
    launch::{ImagePull, Queue, SandboxContext, Volume},
    observation::Image,
    observation::{InstanceState, Observation, RuntimeHealth, RuntimeUpdate},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{join, sync::mpsc};
use tonic::Code;

use crate::{
    Runtime, RuntimeSettings, cri, keys,
    testing::{FakeObjects, FakeRuntime, launch, pod},
};

fn client(request_timeout: Duration) -> (Runtime, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let settings = RuntimeSettings {
        endpoint: directory.path().join("cri.sock").display().to_string(),
        request_timeout,
        root_dir: RootDir::new(directory.path().join("root")),
        pod_logs_dir: directory.path().join("pods"),
        container_logs_dir: directory.path().join("links"),
        resolv_conf: None,
        max_parallel_pulls: Some(2),
        ..RuntimeSettings::default()
    };
    (Runtime::new(settings, Arc::new(FakeObjects), Arc::new(drop)).unwrap(), directory)
}

async fn connected() -> (Runtime, FakeRuntime, TempDir) {
    let (runtime, directory) = client(Duration::from_secs(60));
    let mut fake = FakeRuntime::serve(&runtime.0.settings.endpoint);
    let (health, ()) = join!(runtime.health(), introduce(&mut fake));
    assert!(matches!(health, RuntimeHealth::Up(info) if info.name == "fake" && info.systemd_cgroups.is_none()));
    (runtime, fake, directory)
}

async fn introduce(fake: &mut FakeRuntime) {
    fake.next("Version").await.answer(cri::VersionResponse { runtime_name: "fake".into(), ..Default::default() });
    fake.next("RuntimeConfig").await.refuse(Code::Unimplemented);
    let ready = |kind: &str| cri::RuntimeCondition { r#type: kind.into(), status: true, ..Default::default() };
    let status = Some(cri::RuntimeStatus { conditions: vec![ready("RuntimeReady"), ready("NetworkReady")] });
    fake.next("Status").await.answer(cri::StatusResponse { status, ..Default::default() });
}

async fn list(fake: &mut FakeRuntime, ids: &[&str]) {
    let container = |id: &&str| cri::BriefContainer {
        id: (*id).into(),
        state: cri::ContainerState::ContainerExited.into(),
        labels: vec![cri::BriefLabel { key: keys::POD_UID.into(), value: "u".into() }],
        ..Default::default()
    };
    fake.next("ListPodSandbox").await.answer(());
    fake.next("ListContainers").await.answer(cri::BriefContainers { containers: ids.iter().map(container).collect() });
}

#[tokio::test]
async fn failures_are_told_apart_and_a_returning_runtime_is_reached() {
    let (runtime, mut fake, _directory) = connected().await;
    let id = SandboxId::new("s");
    let stop = async || runtime.stop_sandbox(&id, &drop).await.map_err(|failure| failure.kind);
    for (code, expected) in [
        (Code::NotFound, Ok(())),
        (Code::Unknown, Err(FailureKind::Failed)),
        (Code::DeadlineExceeded, Err(FailureKind::Unknown)),
    ] {
        assert_eq!(join!(stop(), async { fake.next("StopPodSandbox").await.refuse(code) }).0, expected);
    }
    let die = async move {
        let call = fake.next("StopPodSandbox").await;
        drop(fake);
        call
    };
    assert_eq!(join!(stop(), die).0, Err(FailureKind::Unavailable));
    assert_eq!(stop().await, Err(FailureKind::Unavailable));
    let mut fake = FakeRuntime::serve(&runtime.0.settings.endpoint);
    assert_eq!(join!(stop(), async { fake.next("StopPodSandbox").await.answer(()) }).0, Ok(()));
}

#[tokio::test]
async fn a_sandbox_that_docker_is_still_making_is_stopped_only_once_it_is_made() {
    let (runtime, mut fake, _directory) = connected().await;
    let docker = keelet_model::observation::RuntimeInfo { name: "docker".into(), ..Default::default() };
    *runtime.0.info.lock() = Some(Arc::new(docker));
    let (id, created_at) = (SandboxId::new("s"), keelet_model::Timestamp::now().as_nanosecond() as i64);
    let play = async {
        use cri::PodSandboxState::*;
        for (state, ip) in [(SandboxNotready, ""), (SandboxReady, ""), (SandboxReady, "10.0.0.2")] {
            let network = Some(cri::PodSandboxNetworkStatus { ip: ip.into(), ..Default::default() });
            let status = Some(cri::PodSandboxStatus { state: state.into(), created_at, network, ..Default::default() });
            fake.next("PodSandboxStatus").await.answer(cri::PodSandboxStatusResponse { status });
        }
        fake.next("StopPodSandbox").await.answer(());
    };
    assert_eq!(join!(runtime.stop_sandbox(&id, &drop), play).0, Ok(()));
}

#[tokio::test]
async fn a_container_that_is_still_listed_as_created_is_seen_to_have_failed_to_start() {
    let (runtime, mut fake, _directory) = connected().await;
    let (uid, mut known) = (PodUid::new("u").unwrap(), Observation::default());
    for status in [Some(cri::ContainerState::ContainerCreated), Some(cri::ContainerState::ContainerExited), None] {
        let play = async {
            let containers = vec![cri::BriefContainer { id: "c".into(), ..Default::default() }];
            fake.next("ListPodSandbox").await.answer(());
            fake.next("ListContainers").await.answer(cri::BriefContainers { containers });
            if let Some(state) = status {
                let status = Some(cri::ContainerStatus { state: state.into(), ..Default::default() });
                fake.next("ContainerStatus").await.answer(cri::ContainerStatusResponse { status });
            }
        };
        known = join!(runtime.inspect(&uid, &known), play).0.unwrap();
    }
    assert!(matches!(known.instances[0].state, InstanceState::Exited(_)));
}

#[tokio::test]
async fn a_container_is_asked_only_once_for_the_images_that_it_mounts() {
    let (runtime, mut fake, _directory) = connected().await;
    for (is_listed, is_asked) in [(true, true), (true, false), (false, false), (true, true)] {
        let play = async {
            let containers = is_listed.then(|| cri::BriefImageUser { id: "c".into(), ..Default::default() });
            fake.next("ListContainers").await.answer(cri::BriefImageUsers { containers: Vec::from_iter(containers) });
            if is_asked {
                let image = Some(cri::ImageSpec { image: "mounted".into(), ..Default::default() });
                let mounts = vec![cri::Mount { image, ..Default::default() }];
                let status = Some(cri::ContainerStatus { mounts, ..Default::default() });
                fake.next("ContainerStatus").await.answer(cri::ContainerStatusResponse { status });
            }
            let images = ["mounted", "unused"].map(|id| cri::Image { id: id.into(), ..Default::default() }).into();
            fake.next("ListImages").await.answer(cri::ListImagesResponse { images });
        };
        let used = join!(runtime.images_in_use(), play).0.unwrap();
        assert_eq!(Vec::from_iter(used), Vec::from_iter(is_listed.then_some("mounted")));
    }
}

#[tokio::test]
async fn silence_is_an_unknown_outcome() {
    let (runtime, _directory) = client(Duration::from_millis(20));
    let _fake = FakeRuntime::serve(&runtime.0.settings.endpoint);
    assert_eq!(runtime.remove_sandbox(&SandboxId::new("s"), &drop).await.unwrap_err().kind, FailureKind::Unknown);
}

#[tokio::test]
async fn the_pleg_waits_for_a_late_runtime_and_polls_once_events_end() {
    let (runtime, _directory) = client(Duration::from_secs(60));
    let (socket, uid) = (runtime.0.settings.endpoint.clone(), PodUid::new("u").unwrap());
    let (sender, mut update) = mpsc::unbounded_channel();
    tokio::spawn(async move { runtime.run_pleg(sender).await });
    assert!(
        matches!(update.recv().await, Some(RuntimeUpdate::Health(RuntimeHealth::Down(why))) if why.contains(&socket))
    );
    let mut fake = FakeRuntime::serve(&socket);
    introduce(&mut fake).await;
    assert!(matches!(update.recv().await, Some(RuntimeUpdate::Health(RuntimeHealth::Up(_)))));
    let sandbox = cri::BriefSandboxStatus { metadata: Some(cri::BriefSandboxMetadata { uid: "u".into() }) };
    fake.next("GetContainerEvents").await.answer(cri::BriefEvent { pod_sandbox_status: Some(sandbox) });
    assert_eq!(update.recv().await, Some(RuntimeUpdate::Hint(uid.clone())));
    for _ in 0..2 {
        list(&mut fake, &["c"]).await;
        assert!(matches!(update.recv().await, Some(RuntimeUpdate::Listed(pods)) if pods[&uid].instances.len() == 1));
    }
}

#[tokio::test]
async fn a_container_is_created_read_back_and_removed_with_its_files() {
    let (runtime, mut fake, directory) = connected().await;
    let pod = pod(json!({"terminationGracePeriodSeconds": 7, "containers": [{
        "name": "main", "image": "registry.lab/busybox:1", "terminationMessagePath": "/dev/termination-log",
        "env": [{"name": "PART", "value": "a"}], "lifecycle": {"preStop": {"sleep": {"seconds": 1}}},
        "volumeMounts": [{"name": "v", "mountPath": "/v", "subPathExpr": "$(PART)/b"}]}]}));
    let mut launch = launch();
    launch
        .volumes
        .insert("v".into(), Volume::Path { path: "/volume".into(), read_only: false, relabel: false, group: None });
    let (id, request) = join!(runtime.create_container(&pod, &launch, "/kubepods"), async {
        let call = fake.next("CreateContainer").await;
        let request: cri::CreateContainerRequest = call.request();
        call.answer(cri::Text::of("c"));
        request
    });
    let (id, config) = (id.unwrap(), request.config.unwrap());
    let [volume, hosts, message] = [0, 1, 2].map(|index| config.mounts[index].host_path.clone());
    assert_eq!(volume, "/volume/a/b");
    assert!(fs::read_to_string(hosts).unwrap().ends_with("10.0.0.5\tp\nfd00::5\tp\n"));
    let start = runtime.start_container(&pod, "main", 2, &id);
    join!(start, async { fake.next("StartContainer").await.answer(()) }).0.unwrap();
    let link = directory.path().join("links/p_ns_main-c.log");
    let log = fs::read_link(&link).unwrap();
    for path in [&log, &log.with_extension("log.20260101-000000.gz"), &log.with_file_name("1.log")] {
        fs::write(path, "").unwrap();
    }
    fs::write(&message, "last words").unwrap();

    let status = cri::ContainerStatusResponse {
        status: Some(cri::ContainerStatus {
            metadata: config.metadata,
            state: cri::ContainerState::ContainerExited.into(),
            labels: config.labels,
            annotations: config.annotations,
            mounts: config.mounts,
            log_path: log.display().to_string(),
            ..Default::default()
        }),
    };
    let nothing = Observation::default();
    let (seen, ()) = join!(runtime.inspect(pod.uid(), &nothing), async {
        list(&mut fake, &["c", "vanished"]).await;
        for _ in 0..2 {
            let call = fake.next("ContainerStatus").await;
            if call.request::<cri::Text>().value == "c" {
                call.answer(status.clone())
            } else {
                call.refuse(Code::NotFound)
            }
        }
    });
    let seen = seen.unwrap();
    let [instance] = seen.instances.as_slice() else { panic!("{seen:?}") };
    assert!(matches!(&instance.state, InstanceState::Exited(exit) if exit.message == "last words"));
    assert_eq!((instance.attempt, instance.crash_streak, instance.hash), (2, 1, Some(0xbaa4_7110)));
    assert_eq!((instance.stop_spec.grace, instance.stop_spec.pre_stop.is_some()), (Some(Duration::from_secs(7)), true));
    assert_eq!(join!(runtime.inspect(pod.uid(), &seen), list(&mut fake, &["c"])).0.as_ref(), Ok(&seen));

    let id = ContainerId::new("c");
    let (removed, ()) = join!(runtime.remove_container(pod.uid(), &id, &drop), async {
        fake.next("ContainerStatus").await.answer(status);
        fake.next("RemoveContainer").await.answer(());
    });
    assert_eq!(
        (removed, crate::files::entries(log.parent().unwrap())),
        (Ok(()), Ok(vec![log.with_file_name("1.log")]))
    );
    assert!(!link.is_symlink() && !Path::new(&message).exists());
    assert_eq!(runtime.log_dir_uids().await, Ok([pod.uid().clone()].into()));
    runtime.remove_logs(&pod).await.unwrap();
    assert_eq!(runtime.log_dir_uids().await, Ok([].into()));
}

#[tokio::test]
async fn a_link_that_outlives_its_container_goes_with_the_pod_or_is_swept() {
    let (runtime, _fake, _directory) = connected().await;
    let (pod, settings) = (pod(json!({})), &runtime.0.settings);
    let (log, link) = (runtime.log_file(&pod, "main", 0), settings.container_logs_dir.join("main.log"));
    for has_log in [true, false] {
        std::fs::create_dir_all(log.parent().unwrap()).unwrap();
        crate::files::make_link(&log, &link).unwrap();
        runtime.sweep_log_links().await.unwrap();
        assert!(link.is_symlink());
        if has_log {
            std::fs::write(&log, "").unwrap();
        }
        runtime.remove_logs(&pod).await.unwrap();
        assert_eq!((settings.log_dir(&pod).exists(), link.is_symlink()), (false, !has_log));
        runtime.sweep_log_links().await.unwrap();
        assert!(!link.is_symlink());
    }
}

/// A pod's pull, and the queues that it reports.
struct Pulling {
    task: tokio::task::JoinHandle<Result<Image, Failure>>,
    queues: mpsc::UnboundedReceiver<Option<Queue>>,
}

fn pull(runtime: &Runtime, image: &'static str, secrets: serde_json::Value) -> Pulling {
    let (runtime, pod) = (runtime.clone(), pod(json!({"imagePullSecrets": secrets})));
    let (report, queues) = mpsc::unbounded_channel();
    let task = tokio::spawn(async move {
        let logins = runtime.find_logins(&FakeObjects, &pod, image).await?.logins;
        let pull = ImagePull { reference: image.into(), logins, context: SandboxContext::default() };
        runtime.pull_image(&pod, &pull, "", &|queue| report.send(queue).unwrap()).await
    });
    Pulling { task, queues }
}

async fn await_waiters(runtime: &Runtime, count: usize) {
    while runtime.0.pulls.waiters() != count {
        tokio::task::yield_now().await;
    }
}

async fn finish_pull(fake: &mut FakeRuntime, call: crate::testing::Call) {
    call.answer(cri::Text::of("sha256:1"));
    let image = Some(cri::Image { id: "sha256:1".into(), ..Default::default() });
    fake.next("ImageStatus").await.answer(cri::ImageStatusResponse { image });
}

#[tokio::test]
async fn a_pull_outlives_its_pod_until_another_needs_its_turn() {
    let (runtime, mut fake, _directory) = connected().await;
    let given_up = pull(&runtime, "r.lab/a", json!([]));
    let a = fake.next("PullImage").await;
    given_up.task.abort();
    await_waiters(&runtime, 0).await;
    let successor = pull(&runtime, "r.lab/a", json!([]));
    await_waiters(&runtime, 1).await;

    let in_the_way = pull(&runtime, "r.lab/b", json!([]));
    let mut b = fake.next("PullImage").await;
    let mut queued = pull(&runtime, "r.lab/c", json!([]));
    let behind = vec!["r.lab/a:latest".into(), "r.lab/b:latest".into()];
    assert_eq!(queued.queues.recv().await, Some(Some(Queue::Pulls { behind })));
    in_the_way.task.abort();
    b.reply.closed().await;
    assert_eq!(queued.queues.recv().await, Some(None));
    let c = fake.next("PullImage").await;
    assert_eq!(c.request::<cri::PullImageRequest>().image.unwrap().image, "r.lab/c:latest");

    finish_pull(&mut fake, a).await;
    assert_eq!(successor.task.await.unwrap().unwrap().id, "sha256:1");
}

#[tokio::test]
async fn a_pull_is_shared_only_with_the_same_logins_and_tries_each() {
    let (runtime, mut fake, _directory) = connected().await;
    let pull = |secrets| pull(&runtime, "r.lab/a", secrets).task;
    let secrets = json!([{"name": "login-wrong"}, {"name": "absent"}, {"name": "login-right"}]);
    let (first, second) = (pull(secrets.clone()), pull(secrets));
    let user = |call: &crate::testing::Call| call.request::<cri::PullImageRequest>().auth.map(|auth| auth.username);
    let wrong = fake.next("PullImage").await;
    let anonymous = pull(json!([]));
    let without_login = fake.next("PullImage").await;
    assert_eq!((user(&wrong).as_deref(), user(&without_login)), (Some("wrong"), None));
    anonymous.abort();
    assert!(anonymous.await.unwrap_err().is_cancelled());
    await_waiters(&runtime, 2).await;
    first.abort();
    wrong.refuse(Code::Unknown);
    let right = fake.next("PullImage").await;
    assert_eq!(user(&right).as_deref(), Some("right"));
    finish_pull(&mut fake, right).await;
    assert_eq!(second.await.unwrap().unwrap().id, "sha256:1");
}

#[tokio::test]
async fn hung_sandbox_creations_do_not_hold_up_the_next() {
    let (runtime, mut fake, _directory) = connected().await;
    let (mut hung, (report, mut queues)) = (Vec::new(), mpsc::unbounded_channel());
    // The last has to wait out the turns of all the others.
    let calls = 4 * std::thread::available_parallelism().unwrap().get() + 1;
    for attempt in (0..).take(calls) {
        let (runtime, report) = (runtime.clone(), report.clone());
        tokio::spawn(async move {
            let on_queue = |queue| report.send(queue).unwrap();
            runtime.run_sandbox(&pod(json!({})), attempt, &SandboxContext::default(), "", &on_queue).await
        });
    }
    for _ in 0..calls {
        hung.push(fake.next("RunPodSandbox").await);
    }
    assert!(hung.iter().all(|call| !call.reply.is_closed()));
    assert_eq!(queues.try_recv(), Ok(Some(Queue::SandboxCreations)));
}

#[tokio::test]
async fn a_resized_sandbox_is_announced_to_a_runtime_that_may_not_care() {
    let (runtime, mut fake, _directory) = connected().await;
    let pod = pod(json!({"containers": [{"name": "main", "resources": {"limits": {"memory": "1Mi"}}}]}));
    let id = SandboxId::new("s");
    let (updated, request) = join!(runtime.update_sandbox(&pod, &id), async {
        let call = fake.next("UpdatePodSandboxResources").await;
        let request: cri::UpdatePodSandboxResourcesRequest = call.request();
        call.refuse(Code::Unimplemented);
        request
    });
    assert_eq!((updated, request.resources.unwrap().memory_limit_in_bytes), (Ok(()), 1 << 20));
}

#[tokio::test]
async fn work_on_other_tasks_fails_as_unavailable_without_a_runtime() {
    let (runtime, _directory) = client(Duration::from_secs(60));
    let failures = tokio::spawn(async move {
        let (pod, id) = (pod(json!({})), ContainerId::new("c"));
        [
            runtime.create_container(&pod, &launch(), "").await.err(),
            runtime.start_container(&pod, "main", 0, &id).await.err(),
            runtime.remove_container(pod.uid(), &id, &drop).await.err(),
            runtime.inspect(pod.uid(), &Observation::default()).await.err(),
            runtime.exec_sync(&id, &[], None).await.err(),
            runtime.find_image(&pod, "a").await.err(),
            runtime.images_in_use().await.err(),
        ]
    });
    assert_eq!(failures.await.unwrap().map(|failure| failure.unwrap().kind), [FailureKind::Unavailable; 7]);
}
