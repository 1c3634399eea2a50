//! The whole crate, with plugins on real sockets.

use std::{collections::BTreeMap, fs, path::Path};

use futures::StreamExt;
use keelet_model::{
    device::{DeviceChoice, DeviceLedger},
    objects::ObjectKey,
    share::Share,
};
use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use tonic::Status;

use super::*;
use crate::{
    grpc::{Socket, reply},
    proto::{
        csi as storage, device, pod_resources as resources,
        registration::{PluginInfo, RegistrationStatus},
    },
    testing::{Bench, Fake, pod, until},
};

const CSI_NODE: ObjectKey<'_> = ObjectKey::CsiNode("n1");
const TIMEOUT: Duration = Duration::from_secs(30);

/// Removes its socket when dropped, as a plugin that stops in good order does.
struct Plugin {
    socket: PathBuf,
    statuses: Arc<Mutex<Vec<RegistrationStatus>>>,
    _server: Standing,
}

impl Plugin {
    fn start(socket: PathBuf, kind: &str, name: &str, version: &str, id: &'static str) -> Self {
        let supported_versions = vec![version.into()];
        let info = PluginInfo { r#type: kind.into(), name: name.into(), endpoint: String::new(), supported_versions };
        let statuses = Arc::new(Mutex::new(Vec::new()));
        let heard = statuses.clone();
        let service = Fake(move |method: &str, request| match method {
            registration::GET_INFO => Ok(reply(&info)),
            registration::NOTIFY => grpc::decode(request).map(|status| heard.lock().push(status)).map(|()| reply(&())),
            "/csi.v1.Node/NodeGetInfo" => Ok(reply(&storage::NodeGetInfoResponse {
                node_id: id.into(),
                max_volumes_per_node: 7,
                accessible_topology: Some(storage::Topology { segments: [("rack".into(), "r1".into())].into() }),
            })),
            devices::OPTIONS => Ok(reply(&device::DevicePluginOptions {
                pre_start_required: true,
                get_preferred_allocation_available: true,
            })),
            devices::LIST_AND_WATCH => {
                let devices = vec![device::Device { id: id.into(), health: "Healthy".into(), topology: None }];
                Ok(reply(&device::ListAndWatchResponse { devices }).chain(futures::stream::pending()).boxed())
            }
            devices::PREFER => {
                let container_responses = vec![device::DeviceIds { ids: vec![id.into()] }];
                Ok(reply(&device::PreferredAllocationResponse { container_responses }))
            }
            devices::ALLOCATE => {
                let envs = [("ID".into(), id.into())].into();
                let container_responses = vec![device::ContainerAllocateResponse { envs, ..Default::default() }];
                Ok(reply(&device::AllocateResponse { container_responses }))
            }
            _ => Err(Status::internal("out of order")),
        });
        Self { _server: grpc::listen(&socket, Arc::new(service)).unwrap(), socket, statuses }
    }

    async fn status(&self) -> RegistrationStatus {
        until("a status", || !self.statuses.lock().is_empty()).await;
        self.statuses.lock()[0].clone()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.socket));
    }
}

#[tokio::test]
async fn a_csi_driver_is_listed_through_an_upgrade_until_its_last_socket_goes() {
    let bench = Bench::new();
    let driver = |path: &str, id| {
        Plugin::start(bench.root().join("plugins_registry").join(path), "CSIPlugin", "d.example", "1.0.0", id)
    };
    let listed_as = async |id: Option<&str>| {
        let expected = id.map(
            |id| json!({"name": "d.example", "nodeID": id, "topologyKeys": ["rack"], "allocatable": {"count": 7}}),
        );
        until("listed", || bench.api.peek(CSI_NODE)["spec"]["drivers"] == json!(expected.as_slice())).await;
    };
    let old = driver("old.sock", "one");
    let _plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;
    assert!(old.status().await.plugin_registered);
    listed_as(Some("one")).await;
    let node =
        json!({"annotations": {"csi.volume.kubernetes.io/nodeid": r#"{"d.example":"one"}"#}, "labels": {"rack": "r1"}});
    assert_eq!(bench.api.peek(ObjectKey::Node("n1"))["metadata"], node);
    assert_eq!(bench.api.peek(CSI_NODE)["metadata"]["ownerReferences"][0]["uid"], "node-uid");

    let new = driver("nested/deep/new.sock", "two");
    listed_as(Some("two")).await;
    drop(new);
    listed_as(Some("one")).await;
    drop(old);
    listed_as(None).await;
}

#[tokio::test]
async fn a_driver_whose_entry_is_refused_keeps_no_other_out_of_the_csi_node() {
    let bench = Bench::new();
    *bench.api.invalid.lock() = Some(r#""nodeID":"bad""#);
    let drivers = ["bad", "good"].map(|id| {
        Plugin::start(
            bench.root().join("plugins_registry").join(id),
            "CSIPlugin",
            &format!("{id}.example"),
            "1.0.0",
            id,
        )
    });
    let _plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;
    for driver in &drivers {
        assert!(driver.status().await.plugin_registered);
    }
    until("listed", || bench.api.peek(CSI_NODE)["spec"]["drivers"][0]["nodeID"] == "good").await;
}

#[tokio::test]
async fn a_plugin_that_cannot_be_registered_is_told_why() {
    let bench = Bench::new();
    let _plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;
    for (index, (kind, name, version, error)) in [
        ("CSIPlugin", "d.example", "0.3.0", "none of the CSI versions"),
        ("CSIPlugin", "../d", "1.0.0", "is not a driver's name"),
        ("DRAPlugin", "d.example", "v1alpha3.Node", "none of services"),
        ("DRAPlugin", "d.example", "v1beta1.DRAPlugin", ""),
        ("DevicePlugin", "kubernetes.io/gpu", "v1beta1", "is invalid"),
        ("Other", "d.example", "1", "no handler registered"),
    ]
    .into_iter()
    .enumerate()
    {
        let plugin =
            Plugin::start(bench.root().join(format!("plugins_registry/{index}.sock")), kind, name, version, "id");
        let status = plugin.status().await;
        assert!(status.error.contains(error) && status.plugin_registered == error.is_empty(), "{status:?}");
    }
}

async fn register(directory: &Path, endpoint: &str) -> Result<(), Status> {
    let request = device::RegisterRequest {
        version: "v1beta1".into(),
        endpoint: endpoint.into(),
        resource_name: "a.b/gpu".into(),
    };
    grpc::call(&Socket(directory.join("kubelet.sock")), devices::REGISTER, &request, TIMEOUT).await
}

#[tokio::test]
async fn a_device_plugin_is_cued_heard_called_and_missed() {
    let mut bench = Bench::new();
    let directory = bench.settings().device_plugin_dir;
    let earlier = Plugin::start(directory.join("earlier.sock"), "", "", "", "g0");
    let plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;
    assert!(!earlier.socket.exists());
    assert!(
        register(&directory, "../gpu.sock")
            .await
            .unwrap_err()
            .message()
            .contains("not in the device plugins' directory")
    );

    let plugin = Plugin::start(directory.join("gpu.sock"), "", "", "", "g1");
    for _ in 0..2 {
        register(&directory, "gpu.sock").await.unwrap();
        let Some(DeviceUpdate::Offered { devices, .. }) = bench.update.recv().await else { panic!("no offer") };
        assert!(devices["g1"].healthy);
    }
    let ids = plugins.devices.preferred("a.b/gpu", &DeviceChoice::default()).await.unwrap();
    assert_eq!(ids, ["g1"]);
    assert_eq!(plugins.devices.allocate("a.b/gpu", &ids).await.unwrap().env, [("ID".into(), "g1".into())]);
    let failure = plugins.devices.pre_start("a.b/gpu", &ids).await.unwrap_err();
    assert!(failure.message.ends_with("rpc error: code = Internal desc = out of order"), "{failure}");
    drop(plugin);
    assert_eq!(bench.update.recv().await, Some(DeviceUpdate::Lost { resource: "a.b/gpu".into() }));
    assert!(plugins.devices.pre_start("a.b/gpu", &ids).await.unwrap_err().is_away(keelet_model::Peer::DevicePlugin));
    assert_eq!(plugins.devices.pre_start("a.b/never-asked", &ids).await, Ok(()));
}

#[tokio::test]
async fn a_damaged_checkpoint_is_set_aside() {
    let bench = Bench::new();
    let plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;
    let ledger = DeviceLedger { registered: [("a.b/gpu".into(), ["g".into()].into())].into(), ..Default::default() };
    plugins.devices.write_ledger(&ledger).await.unwrap();
    assert_eq!(plugins.devices.read_ledger().await, ledger);
    let path = bench.root().join("device-plugins/kubelet_internal_checkpoint");
    fs::write(&path, "junk").unwrap();
    assert_eq!(plugins.devices.read_ledger().await, DeviceLedger::default());
    assert_eq!((path.exists(), fs::read(path.with_extension("damaged")).unwrap()), (false, b"junk".into()));
}

#[tokio::test]
async fn pod_resources_are_listed_for_apps_and_sidecars() {
    async fn ask<A: Message + Default>(bench: &Bench, method: &str, request: impl Message) -> Result<A, Status> {
        let socket = Socket(bench.root().join("pod-resources/kubelet.sock"));
        grpc::call(&socket, &format!("/v1.PodResourcesLister/{method}"), &request, TIMEOUT).await
    }
    let bench = Bench::new();
    let inits = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
    bench.api.pods.lock().push(AssignedPod {
        pod: pod("p", json!({"initContainers": inits, "containers": [{"name": "app"}]})),
        claim_statuses: Vec::new(),
        containers: BTreeMap::from([("app".into(), Share { cpus: [2].into(), ..Share::default() })]),
    });
    let _plugins = Plugins::start(bench.settings(), bench.wiring.clone()).await;

    let list: resources::ListPodResourcesResponse = ask(&bench, "List", ()).await.unwrap();
    let held: Vec<_> =
        list.pod_resources[0].containers.iter().map(|each| (&*each.name, each.cpu_ids.clone())).collect();
    assert_eq!(held, [("side", vec![]), ("app", vec![2])]);
    let all: resources::AllocatableResourcesResponse = ask(&bench, "GetAllocatableResources", ()).await.unwrap();
    assert_eq!(all.cpu_ids, [1, 2]);
    let named = |name: &str| resources::GetPodResourcesRequest { pod_name: name.into(), pod_namespace: "ns".into() };
    let one: resources::GetPodResourcesResponse = ask(&bench, "Get", named("p")).await.unwrap();
    assert_eq!(one.pod_resources.as_slice(), list.pod_resources);
    assert_eq!(ask::<()>(&bench, "Get", named("q")).await.unwrap_err().message(), "pod q in namespace ns not found");
}
