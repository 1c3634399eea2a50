mod alignment;
mod checkpoints;
mod cpus;
mod devices;
mod memory;
mod properties;

use keelet_model::{
    device::Device,
    topology::{Cpu, NumaNode},
};
use serde_json::{Value, json};

use super::*;

const GPU: &str = "example.com/gpu";
const GIB: u64 = 1 << 30;

/// Numbered as Linux does on x86: every core's first thread, then every core's second. Each NUMA node has 8 GiB, of
/// which 1 GiB is huge pages, and each four cores share a cache.
fn machine(sockets: u32, nodes: u32, cores: u32, threads: u32) -> Topology {
    let cpu = |core| Cpu { numa_node: core * nodes / cores, socket: core * sockets / cores, core, l3_cache: core / 4 };
    let node = |from: u32| NumaNode {
        memory_bytes: 8 * GIB,
        hugepages: [(2 << 20, 512)].into(),
        distances: (0..nodes).map(|to| (to, if from == to { 10 } else { 12 + 20 * ((from + to) % 2) })).collect(),
    };
    Topology {
        cpus: (0..cores * threads).map(|number| (number, cpu(number % cores))).collect(),
        numa_nodes: (0..nodes).map(|number| (number, node(number))).collect(),
    }
}

fn static_cpus(reserved: &str, options: CpuOptions) -> PlacementSettings {
    let reserved = ReservedCpus::Listed(cpu_list::parse(reserved).unwrap());
    PlacementSettings { static_cpus: Some(StaticCpus { reserved, options }), ..PlacementSettings::default() }
}

/// Both static policies, with CPU 0 and 1 GiB of node 0 reserved.
fn all_static(policy: TopologyPolicy, scope: Scope) -> PlacementSettings {
    PlacementSettings {
        static_memory: Some([(0, [("memory".into(), "1Gi".parse().unwrap())].into())].into()),
        alignment: Alignment { policy, scope, ..Alignment::default() },
        ..static_cpus("0", CpuOptions::default())
    }
}

/// A Guaranteed pod from text such as `init: cpu=2; app: memory=1Gi gpu=1`. A name that begins with `init` or `side`
/// makes an init container or a sidecar. What is not given is `cpu=500m memory=1Mi`.
fn pod(name: &str, containers: &str) -> Pod {
    let mut spec = json!({"initContainers": [], "containers": []});
    for (name, amounts) in containers.split(';').map(|text| text.trim().split_once(':').unwrap()) {
        let mut size = json!({"cpu": "500m", "memory": "1Mi"});
        for (resource, amount) in amounts.split_whitespace().map(|text| text.split_once('=').unwrap()) {
            size[if resource == "gpu" { GPU } else { resource }] = amount.into();
        }
        let restart = name.starts_with("side").then_some("Always");
        let list = if name.starts_with("init") || restart.is_some() { "initContainers" } else { "containers" };
        let container =
            json!({"name": name, "restartPolicy": restart, "resources": {"requests": size, "limits": size}});
        spec[list].as_array_mut().unwrap().push(container);
    }
    pod_from(name, &spec)
}

fn pod_from(name: &str, spec: &Value) -> Pod {
    let object = json!({"metadata": {"name": name, "namespace": "default", "uid": name}, "spec": spec});
    Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap()
}

fn uid(name: &str) -> PodUid {
    PodUid::new(name).unwrap()
}

fn holder(pod: &str, container: &str) -> Holder {
    Holder { pod: uid(pod), container: container.into(), resource: GPU.into() }
}

/// Healthy devices `g0`, `g1` and so on, each on the given NUMA node.
fn gpus(nodes: &[Option<u32>]) -> DeviceUpdate {
    let device = |node: &Option<u32>| Device { healthy: true, numa_nodes: node.iter().copied().collect() };
    let devices = nodes.iter().enumerate().map(|(index, node)| (format!("g{index}"), device(node))).collect();
    DeviceUpdate::Offered { resource: GPU.into(), devices }
}

/// Admits a pod with one container, and says where that is.
#[track_caller]
fn place(placer: &mut Placer, name: &str, amounts: &str) -> Placement {
    placer.admit(&pod(name, &format!("app: {amounts}"))).unwrap();
    placer.placement(&uid(name), "app")
}

#[track_caller]
fn refuse(placer: &mut Placer, containers: &str) -> Rejection {
    let before = format!("{placer:?}");
    let rejection = placer.admit(&pod("refused", containers)).unwrap_err();
    assert_eq!(format!("{placer:?}"), before);
    rejection
}
