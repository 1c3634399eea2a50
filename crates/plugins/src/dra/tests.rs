use std::{
    cell::Cell,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use keelet_model::objects::ObjectKey;
use prost::Message;
use serde_json::{Value, json};
use tonic::Status;

use super::*;
use crate::{
    grpc,
    proto::{dra as rpc, dra_health},
    registry::Registration,
    tasks,
    testing::{Bench, Fuse, Line, Model, Remote, at_every_step, insist, parse, pod, until},
};

const CLAIM: ObjectKey<'_> = ObjectKey::ResourceClaim { namespace: "ns", name: "shared" };

#[derive(Default)]
struct Gpus {
    prepared: bool,
}

impl Model for Gpus {
    fn apply(&mut self, method: &str, request: Bytes) -> Result<Vec<u8>, Status> {
        let uid = grpc::decode::<rpc::Claims>(request)?.claims.remove(0).uid;
        self.prepared = method == "NodePrepareResources";
        let device = |name: &str| rpc::Device {
            device_name: name.into(),
            request_names: vec![name.into()],
            cdi_device_ids: vec![format!("x/gpu={name}")],
            ..Default::default()
        };
        let devices = if self.prepared { vec![device("big"), device("small")] } else { Vec::new() };
        let claims = [(uid, rpc::NodePrepareResourceResponse { devices, error: String::new() })].into();
        Ok(rpc::NodePrepareResourcesResponse { claims }.encode_to_vec())
    }
}

struct FusedStore(Arc<Mutex<Vec<u8>>>, Arc<Fuse>);

#[async_trait]
impl CheckpointStore for FusedStore {
    async fn save(&self, content: Vec<u8>) -> Result<(), Failure> {
        let write = async {
            *self.0.lock() = content;
            Ok(())
        };
        self.1.around(write).await
    }
}

struct World {
    bench: Bench,
    remote: Arc<Mutex<Remote<Gpus>>>,
    saved: Arc<Mutex<Vec<u8>>>,
}

impl World {
    fn new() -> Self {
        let bench = Bench::new();
        bench.api.put(
            CLAIM,
            json!({
            "metadata": {"uid": "c1", "ownerReferences": [{"uid": "a", "controller": true}]},
            "status": {
                "reservedFor": [{"uid": "a"}, {"uid": "b"}],
                "allocation": {"devices": {"results": [{"driver": "gpu.example"}]}}}}),
        );
        Self { bench, remote: Arc::default(), saved: Arc::default() }
    }

    fn start(&self, fuse: &Arc<Fuse>) -> (Dra, Registration<DraDriver>) {
        let claims = decode(&self.saved.lock()).unwrap_or_default();
        let dra = Dra::new(
            claims,
            Arc::new(FusedStore(self.saved.clone(), fuse.clone())),
            &self.bench.settings(),
            &self.bench.wiring,
        );
        let driver = DraDriver {
            name: "gpu.example".into(),
            transport: Arc::new(Line(self.remote.clone(), fuse.clone())),
            service: "v1.DRAPlugin",
            meter: Meter::default(),
            health: Mutex::default(),
        };
        let registration = dra.0.drivers.join("gpu.example", SystemTime::now(), Arc::new(driver));
        (dra, registration)
    }
}

fn claiming(uid: &str, mut claim: Value) -> Pod {
    claim["name"] = "gpu".into();
    let containers = json!([
        {"name": "all", "resources": {"claims": [{"name": "gpu"}]}},
        {"name": "one", "resources": {"claims": [{"name": "gpu", "request": "small"}]}},
        {"name": "plain"},
    ]);
    pod(uid, json!({"containers": containers, "resourceClaims": [claim]}))
}

#[test]
fn a_fault_at_any_step_unprepares_nothing_early_and_leaves_nothing_prepared() {
    const STORY: [(&str, bool); 4] = [("a", true), ("b", true), ("a", false), ("b", false)];
    at_every_step(|fuse, deleted| {
        let (world, done, mut running) = (World::new(), Cell::new(0), BTreeSet::new());
        for (fuse, deleted) in [(fuse, false), (Arc::default(), deleted)] {
            fuse.live(async {
                let (dra, _driver) = world.start(&fuse);
                for (uid, arrives) in &STORY[done.get()..] {
                    let pod = claiming(uid, json!({"resourceClaimName": "shared"}));
                    if !arrives {
                        running.remove(uid);
                        insist(async || dra.unprepare(pod.uid()).await).await;
                    } else if !deleted {
                        let devices = insist(async || dra.prepare(&pod, &Default::default(), false).await).await;
                        assert_eq!(
                            json!(devices),
                            json!({"all": ["x/gpu=big", "x/gpu=small"], "one": ["x/gpu=small"]})
                        );
                        running.insert(uid);
                    }
                    assert!(running.is_empty() || world.remote.lock().model.prepared);
                    done.set(done.get() + 1);
                }
                for uid in dra.pod_uids() {
                    insist(async || dra.unprepare(&uid).await).await;
                }
            });
        }
        world.remote.lock().land_late_call();
        assert!(!world.remote.lock().model.prepared);
        assert!(decode(&world.saved.lock()).unwrap_or_default().is_empty());
    });
}

#[tokio::test]
async fn a_pod_gets_only_a_claim_that_is_reserved_for_it_and_from_a_template_only_its_own() {
    let world = World::new();
    let (dra, _driver) = world.start(&Arc::default());
    let refusal = async |pod: Pod, status: &api::PodStatus| dra.prepare(&pod, status, false).await.unwrap_err().message;
    let templated = |uid| claiming(uid, json!({"resourceClaimTemplateName": "t"}));
    let status = parse(&json!({"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "shared"}]}));
    assert_eq!(
        refusal(claiming("c", json!({"resourceClaimName": "shared"})), &status).await,
        "pod c (c) is not allowed to use ResourceClaim shared (c1)"
    );
    assert!(refusal(templated("a"), &Default::default()).await.ends_with("ResourceClaim not created yet"));
    assert!(refusal(templated("b"), &status).await.ends_with("(pod is not owner)"));
    assert!(dra.pod_uids().is_empty());

    let pod = templated("a");
    assert_eq!(dra.prepare(&pod, &status, false).await.unwrap().len(), 2);
    let described = dra.describe(&pod, items(&status.resource_claim_statuses), &pod.spec().containers[0]);
    assert_eq!((&*described[0].claim_name, &*described[0].claim_resources[0].driver_name), ("shared", "gpu.example"));
}

#[tokio::test]
async fn after_a_restart_only_a_pod_without_a_sandbox_needs_the_driver_and_the_api_server() {
    let (world, pod) = (World::new(), claiming("a", json!({"resourceClaimName": "shared"})));
    let (dra, _driver) = world.start(&Arc::default());
    let devices = dra.prepare(&pod, &Default::default(), false).await;
    let (dra, driver) = world.start(&Arc::default());
    drop(driver);
    assert!(dra.prepare(&pod, &Default::default(), false).await.unwrap_err().is_away(Peer::DraDriver));
    world.bench.api.objects.lock().clear();
    assert_eq!(dra.prepare(&pod, &Default::default(), true).await, devices);
}

#[tokio::test]
async fn each_container_gets_the_devices_that_back_its_extended_resources() {
    let world = World::new();
    let (dra, _driver) = world.start(&Arc::default());
    let mappings = json!([{"containerName": "user", "resourceName": "x/gpu", "requestName": "small"}]);
    let claim = parse(&json!({"resourceClaimName": "shared", "requestMappings": mappings}));
    let pod = pod("a", json!({"containers": [{"name": "user"}, {"name": "plain"}]}));
    let pod = pod.with_extended_resource_claim(Some(&claim));
    let devices = dra.prepare(&pod, &Default::default(), false).await.unwrap();
    assert_eq!(json!(devices), json!({"user": ["x/gpu=small"]}));
    assert_eq!(dra.describe(&pod, &[], &pod.spec().containers[0])[0].claim_name, "shared");
    dra.unprepare(pod.uid()).await.unwrap();
    assert!(!world.remote.lock().model.prepared);
}

#[tokio::test]
async fn a_devices_health_is_unknown_until_it_is_reported_and_once_the_report_is_old() {
    let mut world = World::new();
    let (dra, _driver) = world.start(&Arc::default());
    dra.prepare(&claiming("a", json!({"resourceClaimName": "shared"})), &Default::default(), false).await.unwrap();
    let mut heard = || world.bench.health.try_recv().ok().map(|health| json!(health.containers["one"]));
    let status = |device: Value| Some(json!([{"name": "claim:gpu/small", "resources": [device]}]));
    let unknown = status(json!({"resourceID": "x/gpu=small", "health": "Unknown"}));
    assert_eq!(heard(), unknown);

    let start = Instant::now();
    let report = |devices, seconds| {
        let list = dra_health::NodeWatchResourcesResponse { devices };
        dra.0.drivers.get("gpu.example").unwrap().health.lock().update(list, start + Duration::from_secs(seconds));
        dra.0.report_health();
    };
    let device = Some(dra_health::DeviceIdentifier { pool_name: String::new(), device_name: "small".into() });
    report(vec![dra_health::DeviceHealth { device, health: 2, message: "hot".into(), ..Default::default() }], 0);
    assert_eq!(heard(), status(json!({"resourceID": "x/gpu=small", "health": "Unhealthy", "message": "hot"})));
    report(Vec::new(), 29);
    assert_eq!(heard(), None);
    report(Vec::new(), 30);
    assert_eq!(heard(), unknown);
}

#[tokio::test]
async fn slices_are_wiped_only_for_a_driver_that_has_not_come_back() {
    let world = World::new();
    let (dra, driver) = world.start(&Arc::default());
    let api = world.bench.api.clone();
    let _task = tasks::spawn(slices::wipe_stale(api.clone(), dra.0.drivers.clone(), "n1".into(), Duration::ZERO));
    until("the sweep", || api.deleted.lock().len() == 1).await;
    drop(driver);
    until("the wipe", || api.deleted.lock().len() == 2).await;
    let deleted = ["AllBut([\"gpu.example\"])", "One(\"gpu.example\")"];
    assert_eq!(
        *api.deleted.lock(),
        deleted.map(|which| format!("ResourceSlices {{ node: \"n1\", drivers: {which} }}"))
    );
}
