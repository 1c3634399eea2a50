use std::{cell::Cell, collections::BTreeMap, fs, path::Path, time::SystemTime};

use bytes::Bytes;
use keelet_model::{api, launch::Volume, objects::ObjectKey};
use prost::Message;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use super::{disk::Change, *};
use crate::{
    grpc::{Transport, decode},
    proto::csi::{self as wire, volume_capability::AccessType},
    registry::Registration,
    testing::{Bench, Fuse, Line, Model, Remote, at_every_step, insist, parse, pod, until},
};

const DRIVER: ObjectKey<'_> = ObjectKey::CsiDriver("d.example");
const CLAIM: ObjectKey<'_> = ObjectKey::VolumeClaimStatus { namespace: "ns", name: "claim" };
const UNIQUE: &str = "kubernetes.io/csi/d.example^disk";

/// A file in the target stands for a mount: either keeps the directory from being removed.
#[derive(Default)]
struct Storage {
    more_capabilities: Vec<i32>,
    staged: BTreeSet<String>,
    published: BTreeMap<String, wire::NodePublishVolumeRequest>,
    calls: Vec<String>,
    /// The methods that fail, and how.
    errors: BTreeMap<&'static str, Code>,
    violations: Vec<&'static str>,
}

impl Model for Storage {
    fn apply(&mut self, method: &str, request: Bytes) -> Result<Vec<u8>, Status> {
        self.calls.push(method.into());
        if let Some(code) = self.errors.get(method) {
            return Err(Status::new(*code, "no"));
        }
        match method {
            "NodeGetCapabilities" => {
                let capability = |r#type: &i32| wire::NodeServiceCapability {
                    rpc: Some(wire::node_service_capability::Rpc { r#type: *r#type }),
                };
                let capabilities = self.more_capabilities.iter().chain(&[1]).map(capability).collect();
                return Ok(wire::NodeGetCapabilitiesResponse { capabilities }.encode_to_vec());
            }
            "NodeGetVolumeStats" => {
                let usage = vec![wire::VolumeUsage { available: 7, total: 10, used: 3, unit: 1 }];
                return Ok(wire::NodeGetVolumeStatsResponse { usage }.encode_to_vec());
            }
            "NodeGetInfo" => {
                return Ok(wire::NodeGetInfoResponse { max_volumes_per_node: 3, ..Default::default() }.encode_to_vec());
            }
            "NodeStageVolume" => {
                self.staged.insert(decode::<wire::NodeStageVolumeRequest>(request)?.staging_target_path);
            }
            "NodePublishVolume" => {
                let call: wire::NodePublishVolumeRequest = decode(request)?;
                let staged = call.staging_target_path.is_empty() || self.staged.contains(&call.staging_target_path);
                self.violations.extend((!staged).then_some("published before it was staged"));
                if let Some(AccessType::Mount(_)) = call.volume_capability.as_ref().unwrap().access_type {
                    fs::create_dir_all(&call.target_path).unwrap();
                    fs::write(Path::new(&call.target_path).join("data"), "").unwrap();
                }
                self.published.insert(call.target_path.clone(), call);
            }
            "NodeUnpublishVolume" => {
                let target = decode::<wire::NodeUnpublishVolumeRequest>(request)?.target_path;
                drop(fs::remove_file(Path::new(&target).join("data")));
                self.published.remove(&target);
            }
            "NodeUnstageVolume" => {
                self.violations.extend((!self.published.is_empty()).then_some("unstaged while published"));
                self.staged.remove(&decode::<wire::NodeUnstageVolumeRequest>(request)?.staging_target_path);
            }
            _ => {}
        }
        Ok(Vec::new())
    }
}

/// The real files, without the mounts.
struct FusedDisk(Arc<Fuse>);

#[async_trait]
impl Disk for FusedDisk {
    async fn apply(&self, layout: &Layout, change: Change) -> Result<(), Failure> {
        match change {
            Change::Map(_) | Change::Unmap(_) => Ok(()),
            change => self.0.around(HostDisk::default().apply(layout, change)).await,
        }
    }
}

/// Holds each call of one method until it gets a permit.
struct Slow(Line<Storage>, &'static str, Arc<Semaphore>);

#[async_trait]
impl Transport for Slow {
    async fn exchange(&self, method: &str, request: Vec<u8>, timeout: Duration) -> Result<Bytes, Status> {
        if method.ends_with(self.1) {
            self.2.acquire().await.unwrap().forget();
        }
        self.0.exchange(method, request, timeout).await
    }
}

struct World {
    bench: Bench,
    remote: Arc<Mutex<Remote<Storage>>>,
    volume: api::PersistentVolume,
    claim: api::PersistentVolumeClaim,
}

fn named(uid: &str) -> Pod {
    pod(uid, json!({"containers": [], "securityContext": {"fsGroup": 20}}))
}

impl World {
    fn new(driver: Value, mut volume: Value) -> Self {
        let bench = Bench::new();
        bench.api.put(DRIVER, json!({"spec": driver}));
        volume["csi"] = json!({"driver": "d.example", "volumeHandle": "disk", "fsType": "ext4"});
        let volume = parse(&json!({"metadata": {"name": "pv"}, "spec": volume}));
        Self { bench, remote: Arc::default(), volume, claim: Default::default() }
    }

    fn unattached(volume: Value) -> Self {
        Self::new(json!({"attachRequired": false}), volume)
    }

    async fn recover(&self, fuse: &Arc<Fuse>) -> Csi {
        Csi::recover(&self.bench.settings(), &self.bench.wiring, Arc::new(FusedDisk(fuse.clone()))).await
    }

    async fn start(&self, fuse: &Arc<Fuse>) -> (Csi, Registration<DriverClient>) {
        let csi = self.recover(fuse).await;
        let driver = register(&csi, Line(self.remote.clone(), fuse.clone()));
        (csi, driver)
    }

    async fn publish(&self, csi: &Csi, uid: &str) -> Result<Published, Failure> {
        let source =
            CsiSource::Persistent { volume: &self.volume, claim: Some(&self.claim), read_only: false, migrated: false };
        csi.publish(&named(uid), "data", source).await
    }

    fn last_published(&self) -> wire::NodePublishVolumeRequest {
        self.remote.lock().model.published.values().last().unwrap().clone()
    }

    fn calls(&self, method: &str) -> usize {
        self.remote.lock().model.calls.iter().filter(|each| *each == method).count()
    }

    fn assert_released(&self) {
        let mut remote = self.remote.lock();
        remote.land_late_call();
        assert_eq!(remote.model.violations, [""; 0]);
        assert!(remote.model.staged.is_empty() && remote.model.published.is_empty());
        let left = reconstruct::node(&Layout(RootDir::new(self.bench.root()))).unwrap();
        assert!(left.pod_volumes.is_empty() && left.stagings.is_empty());
    }
}

fn register(csi: &Csi, transport: impl Transport + 'static) -> Registration<DriverClient> {
    let driver = DriverClient {
        service: driver::NodeService {
            driver: "d.example".into(),
            transport: Arc::new(transport),
            meter: Meter::default(),
        },
        node_id: "id".into(),
        max_volumes: 0.into(),
        topology: BTreeMap::new(),
    };
    csi.0.drivers.join("d.example", SystemTime::now(), Arc::new(driver))
}

#[tokio::test]
async fn pods_share_a_volume_only_under_one_selinux_label() {
    let world = World::new(json!({"attachRequired": false, "seLinuxMount": true}), json!({}));
    let publish = async |csi: &Csi, uid: &str, level: &str| {
        let container = json!({"name": "c", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let spec = json!({"securityContext": {"seLinuxOptions": {"level": level}}, "containers": [container]});
        let source = CsiSource::Persistent { volume: &world.volume, claim: None, read_only: false, migrated: false };
        csi.publish(&crate::testing::pod(uid, spec), "data", source).await
    };
    let (csi, _driver) = world.start(&Arc::default()).await;
    publish(&csi, "a", "s0:c1,c2").await.unwrap();
    let Some(wire::volume_capability::AccessType::Mount(mount)) =
        world.last_published().volume_capability.unwrap().access_type
    else {
        panic!("not a mount")
    };
    assert_eq!(mount.mount_flags, [r#"context="u:r:t:s0:c1,c2""#]);

    let (csi, _driver) = world.start(&Arc::default()).await;
    assert!(publish(&csi, "b", "s0:c3").await.unwrap_err().message.contains("conflicting SELinux labels of volume pv"));
    publish(&csi, "c", "s0:c1,c2").await.unwrap();
    for uid in ["a", "c"] {
        csi.unpublish(named(uid).uid()).await.unwrap();
    }
    publish(&csi, "b", "s0:c3").await.unwrap();
}

#[test]
fn a_fault_at_any_step_unstages_nothing_early_and_leaves_nothing_behind() {
    const STORY: [(&str, bool); 6] = [("a", true), ("b", true), ("a", false), ("b", false), ("c", true), ("c", false)];
    for mode in ["Filesystem", "Block"] {
        at_every_step(|fuse, deleted| {
            let (world, done) = (World::unattached(json!({"volumeMode": mode})), Cell::new(0));
            for (fuse, deleted) in [(fuse, false), (Arc::default(), deleted)] {
                fuse.live(async {
                    let (csi, _driver) = world.start(&fuse).await;
                    for (uid, arrives) in &STORY[done.get()..] {
                        if !arrives {
                            insist(async || csi.unpublish(named(uid).uid()).await).await;
                        } else if !deleted {
                            insist(async || world.publish(&csi, uid).await).await;
                            assert!(
                                world
                                    .remote
                                    .lock()
                                    .model
                                    .published
                                    .keys()
                                    .any(|path| Path::new(path).iter().any(|part| part == *uid))
                            );
                        }
                        done.set(done.get() + 1);
                    }
                    until("unstaged", || csi.0.state.lock().stagings.is_empty()).await;
                });
            }
            world.assert_released();
        });
    }
}

#[tokio::test]
async fn a_volume_is_staged_once_attached_and_reported_and_stays_reported_across_a_restart() {
    let mut world = World::new(json!({}), json!({"accessModes": ["ReadWriteOnce"]}));
    let (csi, _driver) = world.start(&Arc::default()).await;
    let failure = world.publish(&csi, "a").await.unwrap_err();
    assert!(failure.message.starts_with("Volume not attached according to node status"), "{failure}");
    assert_eq!(
        (csi.volumes_in_use().borrow().clone(), world.calls("NodeStageVolume")),
        (Some([UNIQUE.into()].into()), 0)
    );

    let name = VolumeId { driver: "d.example".into(), handle: "disk".into() }.attachment("n1");
    let attachment = json!({"metadata": {}, "status": {"attached": true, "attachmentMetadata": {"lun": "3"}}});
    world.bench.api.put(ObjectKey::VolumeAttachment(&name), attachment);
    let listed = BTreeSet::from([UNIQUE.to_owned()]);
    let node = NodeObject { volumes_attached: listed.clone(), volumes_in_use: listed.clone(), ..NodeObject::default() };
    world.bench.node.send_replace(Some(node));
    assert_eq!(world.bench.woken.recv().await.unwrap().as_str(), "a");
    assert!(world.publish(&csi, "a").await.unwrap().needs_ownership);
    assert_eq!(world.last_published().publish_context["lun"], "3");

    let (csi, _driver) = world.start(&Arc::default()).await;
    assert_eq!(*csi.volumes_in_use().wait_for(Option::is_some).await.unwrap(), Some(listed));
    csi.unpublish(named("a").uid()).await.unwrap();
    assert_eq!(*csi.volumes_in_use().borrow(), Some(BTreeSet::new()));
    world.assert_released();
}

#[tokio::test]
async fn a_full_node_corrects_its_attach_limit_at_once_and_gives_the_pod_up_in_time() {
    let world = World::new(json!({"nodeAllocatableUpdatePeriodSeconds": 600}), json!({}));
    let name = VolumeId { driver: "d.example".into(), handle: "disk".into() }.attachment("n1");
    let attachment = json!({"metadata": {}, "status": {"attachError": {"errorCode": 8, "message": "no slot"}}});
    world.bench.api.put(ObjectKey::VolumeAttachment(&name), attachment);
    let (csi, _driver) = world.start(&Arc::default()).await;
    let failure = world.publish(&csi, "a").await.unwrap_err();
    assert!(failure.reason.is_none() && failure.message.ends_with("no slot"), "{failure}");
    assert_eq!(csi.0.drivers.get("d.example").unwrap().max_volumes.load(std::sync::atomic::Ordering::Relaxed), 3);
    for since in csi.0.state.lock().wanted.values_mut() {
        *since -= attachment::ATTACH_LIMIT_TIMEOUT;
    }
    let reason = world.publish(&csi, "a").await.unwrap_err().reason;
    assert_eq!(reason, Some(keelet_model::WaitingReason::VolumeAttachmentLimitExceeded));
}

#[tokio::test]
async fn unpublishing_waits_for_a_publish_whose_caller_has_gone() {
    let (world, gate) = (World::unattached(json!({})), Arc::new(Semaphore::new(0)));
    let csi = world.recover(&Arc::default()).await;
    let _driver = register(&csi, Slow(Line(world.remote.clone(), Arc::default()), "NodePublishVolume", gate.clone()));
    tokio::select! {
        _ = world.publish(&csi, "a") => unreachable!(),
        () = until("being published", || !csi.0.state.lock().publications.is_empty()) => {}
    }
    csi.unpublish(named("unrelated").uid()).await.unwrap();
    let pod = named("a");
    let (unpublished, ()) = tokio::join!(biased; csi.unpublish(pod.uid()), async { gate.add_permits(1) });
    assert_eq!((unpublished, world.calls("NodePublishVolume")), (Ok(()), 1));
    world.assert_released();
}

#[tokio::test]
async fn a_pod_ends_while_its_volume_is_still_being_staged() {
    let (world, gate) = (World::unattached(json!({})), Arc::new(Semaphore::new(0)));
    let csi = world.recover(&Arc::default()).await;
    let _driver = register(&csi, Slow(Line(world.remote.clone(), Arc::default()), "NodeStageVolume", gate.clone()));
    tokio::select! {
        _ = world.publish(&csi, "a") => unreachable!(),
        () = until("being staged", || !csi.0.state.lock().stagings.is_empty()) => {}
    }
    csi.unpublish(named("a").uid()).await.unwrap();
    gate.add_permits(1);
    until("unstaged", || csi.0.state.lock().stagings.is_empty()).await;
    assert_eq!([world.calls("NodePublishVolume"), world.calls("NodeUnstageVolume")], [0, 1]);
    world.assert_released();
}

#[tokio::test]
async fn a_call_is_undone_unless_the_driver_refused_it_outright() {
    for (method, undo) in [("NodeStageVolume", "NodeUnstageVolume"), ("NodePublishVolume", "NodeUnpublishVolume")] {
        for (code, undone) in [(Code::Internal, 0), (Code::DeadlineExceeded, 1)] {
            let world = World::unattached(json!({}));
            world.remote.lock().model.errors = [(method, code), (undo, Code::NotFound)].into();
            let (csi, _driver) = world.start(&Arc::default()).await;
            world.publish(&csi, "a").await.unwrap_err();
            csi.unpublish(named("a").uid()).await.unwrap();
            assert_eq!(world.calls(undo), undone, "{method} {code:?}");
            world.assert_released();
        }
    }
}

#[tokio::test]
async fn tokens_go_in_the_secrets_if_the_driver_asks_for_that() {
    let driver = json!({"attachRequired": false, "tokenRequests": [{"audience": "vault"}], "serviceAccountTokenInSecrets": true});
    let world = World::new(driver, json!({}));
    let (csi, _driver) = world.start(&Arc::default()).await;
    world.publish(&csi, "a").await.unwrap();
    let call = world.last_published();
    assert!(call.secrets["csi.storage.k8s.io/serviceAccount.tokens"].contains("vault"));
    assert_eq!(call.volume_context, BTreeMap::new());
}

#[tokio::test]
async fn read_write_once_pod_admits_one_pod_and_a_capable_driver_is_given_the_group() {
    let world = World::unattached(json!({"accessModes": ["ReadWriteOncePod"], "mountOptions": ["noatime"]}));
    world.remote.lock().model.more_capabilities = vec![5, 6];
    let (csi, _driver) = world.start(&Arc::default()).await;
    assert!(!world.publish(&csi, "a").await.unwrap().needs_ownership);
    let capability = world.last_published().volume_capability.unwrap();
    let Some(AccessType::Mount(mount)) = capability.access_type else { panic!("not a mount") };
    assert_eq!(
        (capability.access_mode.unwrap().mode, &*mount.volume_mount_group, &*mount.mount_flags[0]),
        (6, "20", "noatime")
    );
    assert!(world.publish(&csi, "b").await.unwrap_err().message.contains("already in use by another pod"));
    csi.unpublish(named("a").uid()).await.unwrap();
    world.publish(&csi, "b").await.unwrap();
}

#[tokio::test]
async fn an_inline_volume_waits_for_its_driver_and_is_republished_with_fresh_secrets() {
    let driver_spec = json!({"volumeLifecycleModes": ["Ephemeral"], "podInfoOnMount": true, "requiresRepublish": true});
    let mut world = World::new(driver_spec, json!({}));
    let source = parse(&json!({"driver": "d.example", "nodePublishSecretRef": {"name": "s"}}));
    let (csi, pod) = (world.recover(&Arc::default()).await, named("a"));
    assert!(
        csi.publish(&pod, "v", CsiSource::Inline(&source)).await.unwrap_err().message.contains("not found in the list")
    );
    let _driver = register(&csi, Line(world.remote.clone(), Arc::default()));
    for (encoded, plain) in [("b25l", "one"), ("dHdv", "two")] {
        world.bench.api.put(ObjectKey::Secret { namespace: "ns", name: "s" }, json!({"data": {"key": encoded}}));
        assert_eq!(world.bench.woken.recv().await.as_ref(), Some(pod.uid()));
        let published = csi.publish(&pod, "v", CsiSource::Inline(&source)).await.unwrap();
        let path = world.bench.root().join("pods/a/volumes/kubernetes.io~csi/v/mount");
        assert_eq!(published.volume, Volume::Path { path, read_only: false, relabel: false, group: None });
        assert_eq!(world.last_published().secrets["key"], plain);
    }
    assert_eq!(world.last_published().volume_context["csi.storage.k8s.io/ephemeral"], "true");
    assert_eq!(world.calls("NodeStageVolume"), 0);
    assert!(
        world.publish(&csi, "b").await.unwrap_err().message.starts_with(r#"volume mode "Persistent" not supported"#)
    );
}

#[tokio::test]
async fn a_driver_is_given_a_token_for_each_audience() {
    let requests = json!([{"audience": "vault", "expirationSeconds": 600}, {"audience": ""}]);
    let world = World::new(json!({"attachRequired": false, "tokenRequests": requests}), json!({}));
    let (csi, _driver) = world.start(&Arc::default()).await;
    world.publish(&csi, "a").await.unwrap();
    let token = |token: &str| json!({"token": token, "expirationTimestamp": "2030-01-02T03:04:05Z"});
    let tokens = json!({"": token("a [] None"), "vault": token(r#"a ["vault"] Some(600)"#)});
    assert_eq!(world.last_published().volume_context["csi.storage.k8s.io/serviceAccount.tokens"], tokens.to_string());
}

#[tokio::test]
async fn a_volume_is_measured_and_grows_once_its_controller_has_finished() {
    let mut world = World::unattached(json!({"capacity": {"storage": "2Gi"}}));
    world.remote.lock().model.more_capabilities = vec![2, 3];
    let (csi, _driver) = world.start(&Arc::default()).await;
    for (phase, expansions) in [("ControllerResizeInProgress", 0), ("NodeResizePending", 1)] {
        let claim = json!({"metadata": {"name": "claim"}, "status": {
            "capacity": {"storage": "1Gi"}, "allocatedResourceStatuses": {"storage": phase},
            "conditions": [{"type": "FileSystemResizePending", "status": "True"}]}});
        world.claim = parse(&claim);
        world.bench.api.put(CLAIM, claim);
        for _ in 0..2 {
            world.publish(&csi, "a").await.unwrap();
            assert_eq!(world.calls("NodeExpandVolume"), expansions);
        }
    }
    let expected =
        json!({"capacity": {"storage": "2Gi"}, "allocatedResourceStatuses": {"storage": null}, "conditions": []});
    assert_eq!(world.bench.api.peek(CLAIM)["status"], expected);
    assert_eq!(world.bench.events.lock()[0].reason, "FileSystemResizeSuccessful");
    let stats = csi.volume_stats(named("a").uid(), "data").await.unwrap().unwrap();
    assert_eq!(stats, VolumeStats { bytes: Some(Usage { available: 7, capacity: 10, used: 3 }), inodes: None });
}

#[tokio::test]
async fn without_a_driver_data_is_kept_and_a_bare_record_is_forgotten() {
    let world = World::unattached(json!({}));
    let (csi, driver) = world.start(&Arc::default()).await;
    world.publish(&csi, "a").await.unwrap();
    drop(driver);
    let (pod, target) = (named("a"), world.last_published().target_path);
    assert!(csi.unpublish(pod.uid()).await.unwrap_err().message.contains("not found in the list"));
    assert!(Path::new(&target).join("data").exists());
    fs::remove_dir_all(&target).unwrap();
    csi.unpublish(pod.uid()).await.unwrap();
    assert!(!Path::new(&target).parent().unwrap().exists());
}

#[tokio::test]
async fn a_damaged_record_is_made_up_for_by_the_other() {
    for damage_the_pods in [true, false] {
        let world = World::unattached(json!({}));
        let (csi, _driver) = world.start(&Arc::default()).await;
        world.publish(&csi, "a").await.unwrap();
        let call = world.last_published();
        let beside = if damage_the_pods { call.target_path } else { call.staging_target_path };
        fs::write(Path::new(&beside).with_file_name("vol_data.json"), "{").unwrap();
        let (csi, _driver) = world.start(&Arc::default()).await;
        csi.unpublish(named("a").uid()).await.unwrap();
        world.assert_released();
    }
}

#[test]
fn a_block_device_is_mapped_and_unmapped_where_the_kubelet_does_it() {
    let test = std::thread::spawn(|| {
        keelet_host::mount::isolate_thread().expect("this test mounts, and needs root");
        Fuse::default().live(async {
            let bench = Bench::new();
            let layout = Layout(RootDir::new(bench.root()));
            let pod_volume = layout::PodVolume { pod: named("a").uid().clone(), name: "pv".into(), block: true };
            HostDisk::default()
                .apply(&layout, Change::RecordPodVolume(pod_volume.clone(), Default::default()))
                .await
                .unwrap();
            fs::write(bench.root().join("pods/a/volumeDevices/kubernetes.io~csi/pv"), "device").unwrap();
            let mapped = bench.root().join("plugins/kubernetes.io/csi/volumeDevices/pv/dev/a");
            for _ in 0..2 {
                HostDisk::default().apply(&layout, Change::Map(pod_volume.clone())).await.unwrap();
                assert_eq!(fs::read(&mapped).unwrap(), b"device");
            }
            HostDisk::default().apply(&layout, Change::Unmap(pod_volume)).await.unwrap();
            assert!(!mapped.exists());
        });
    });
    test.join().unwrap();
}
