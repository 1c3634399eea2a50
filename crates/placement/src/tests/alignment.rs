use super::*;
use crate::TopologyPolicy::{BestEffort, Restricted, SingleNumaNode};

/// CPUs 0-3 are on node 0, and 4-7 on node 1.
fn placer(policy: TopologyPolicy, scope: Scope) -> Placer {
    Placer::new(all_static(policy, scope), machine(2, 2, 8, 1)).unwrap()
}

#[test]
fn cpus_and_memory_follow_the_device() {
    for policy in [BestEffort, Restricted, SingleNumaNode] {
        let mut placer = placer(policy, Scope::Container);
        placer.on_device_update(gpus(&[Some(1)]));
        let placement = place(&mut placer, "a", "cpu=2 gpu=1");
        assert_eq!([placement.cpus, placement.memory_nodes], ["4-5", "1"]);
    }
}

#[test]
fn each_policy_admits_what_it_should() {
    let admits = |amounts: &str, device| {
        [TopologyPolicy::None, BestEffort, Restricted, SingleNumaNode].map(|policy| {
            let mut placer = placer(policy, Scope::Container);
            placer.on_device_update(gpus(&[device]));
            let outcome = placer.admit(&pod("a", &format!("app: {amounts}")));
            outcome.inspect_err(|rejection| assert_eq!(rejection.reason, "TopologyAffinityError")).is_ok()
        })
    };
    assert_eq!(admits("cpu=4 gpu=1", None), [true; 4], "a device without a place is anywhere");
    assert_eq!(admits("cpu=6 memory=9Gi", None), [true, true, true, false], "both need two nodes");
    assert_eq!(admits("cpu=4 gpu=1", Some(0)), [true, true, false, false], "the device's node has only three CPUs");
    assert_eq!(admits("cpu=1 gpu=1", Some(9)), [true, true, false, false], "the device is on no node");
}

#[test]
fn best_effort_stays_as_close_as_it_can() {
    let mut placer = placer(BestEffort, Scope::Container);
    placer.on_device_update(gpus(&[Some(0)]));
    let placement = place(&mut placer, "a", "cpu=4 gpu=1");
    assert_eq!([placement.cpus, placement.memory_nodes], ["1-4", "0"]);
}

#[test]
fn the_pod_scope_keeps_containers_together() {
    let cpus = |scope| {
        let mut placer = placer(SingleNumaNode, scope);
        placer.admit(&pod("p", "a: cpu=2; b: cpu=2")).unwrap();
        ["a", "b"].map(|name| placer.placement(&uid("p"), name).cpus)
    };
    assert_eq!([cpus(Scope::Container), cpus(Scope::Pod)], [["1-2", "4-5"], ["4-5", "6-7"]]);
    let mut placer = placer(SingleNumaNode, Scope::Pod);
    assert_eq!(refuse(&mut placer, "side: cpu=2; app: cpu=3").reason, "TopologyAffinityError");
    placer.admit(&pod("p", "init: cpu=4; app: cpu=3")).unwrap();
}

#[test]
fn the_closest_nodes_are_preferred_if_asked() {
    let cpus = |prefer_closest| {
        let alignment = Alignment { policy: Restricted, prefer_closest, ..Alignment::default() };
        let settings = PlacementSettings { alignment, ..static_cpus("15", CpuOptions::default()) };
        place(&mut Placer::new(settings, machine(2, 4, 16, 1)).unwrap(), "a", "cpu=8").cpus
    };
    assert_eq!([cpus(false), cpus(true)], ["0-7", "0-3,8-11"]);
}

#[test]
fn many_numa_nodes_must_be_allowed_and_then_work() {
    let mut settings = all_static(Restricted, Scope::Container);
    let error = Placer::new(settings.clone(), machine(2, 34, 68, 1)).unwrap_err();
    assert_eq!(error.cause, "the machine has 34 NUMA nodes, but max-allowable-numa-nodes is 8");
    settings.alignment.max_numa_nodes = 34;
    let mut placer = Placer::new(settings, machine(2, 34, 68, 1)).unwrap();
    placer.on_device_update(gpus(&[Some(33)]));
    assert_eq!(place(&mut placer, "a", "cpu=2 gpu=1").cpus, "66-67");
}
