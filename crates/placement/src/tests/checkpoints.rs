use super::*;

/// Written by a kubelet.
const CPU_STATE: &str = r#"{"policyName":"static","defaultCpuSet":"0-1,4-7","entries":{"de14506d-0408-411f-bbb9-822866b58ae2":{"container-1":"2-3"}},"checksum":3744493798}"#;

fn placer(reserved: &str) -> Placer {
    let memory = all_static(TopologyPolicy::None, Scope::Container).static_memory;
    let settings = PlacementSettings { static_memory: memory, ..static_cpus(reserved, CpuOptions::default()) };
    Placer::new(settings, machine(2, 2, 8, 1)).unwrap()
}

fn warnings(placer: &mut Placer, cpus: Option<&str>, memory: Option<&str>) -> Vec<String> {
    placer.restore(cpus, memory, DeviceLedger::default()).iter().map(Warning::to_string).collect()
}

#[test]
fn checkpoints_are_the_kubelets_byte_for_byte() {
    assert_eq!(Placer::default().cpu_checkpoint(), r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#);
    assert_eq!(
        Placer::default().memory_checkpoint(),
        r#"{"policyName":"None","machineState":{},"checksum":4236770233}"#
    );
    let mut placer = placer("0");
    assert!(warnings(&mut placer, Some(CPU_STATE), None).is_empty());
    assert_eq!(placer.cpu_checkpoint(), CPU_STATE);
}

#[test]
fn the_kubelets_memory_checksum_is_verified() {
    let table = json!({"total": 2048, "systemReserved": 512, "allocatable": 1536, "reserved": 512, "free": 1024});
    let mut state = json!({
        "policyName": "static",
        "machineState": {"0": {"numberOfAssignments": 0, "memoryMap": {"memory": table}, "cells": []}},
        "entries": {"pod": {"container1": [{"numaAffinity": [0], "type": "memory", "size": 512}]}},
        "checksum": 4_215_593_881_u32,
    });
    let restore = |state: &Value| warnings(&mut placer("0"), None, Some(&state.to_string()));
    assert_eq!(
        restore(&state),
        [r#"memory_manager_state: was written for the policy "static", which is now "Static""#]
    );
    state["entries"]["pod"]["container1"][0]["size"] = 513.into();
    assert_eq!(restore(&state), ["memory_manager_state: is damaged: its checksum is wrong"]);
}

#[test]
fn a_group_of_nodes_is_filled_in_order() {
    let mut placer = placer("0");
    place(&mut placer, "p", "memory=9Gi");
    let state: Value = serde_json::from_str(&placer.memory_checkpoint()).unwrap();
    let first =
        json!({"total": 8 * GIB, "systemReserved": GIB, "allocatable": 6 * GIB, "reserved": 6 * GIB, "free": 0});
    assert_eq!(state["machineState"]["0"]["memoryMap"]["memory"], first);
    let second = &state["machineState"]["1"];
    assert_eq!((&second["cells"], &second["numberOfAssignments"]), (&json!([0, 1]), &json!(1)));
    assert_eq!(second["memoryMap"]["memory"]["free"], 4 * GIB);
}

#[test]
fn an_unusable_checkpoint_is_reported_and_left_out() {
    for (reserved, text, cause) in [
        ("0", "", "is damaged: EOF"),
        ("0", &CPU_STATE.replace("2-3", "2-4"), "is damaged: its checksum is wrong"),
        ("0", &Placer::default().cpu_checkpoint(), "was written for the policy \"none\""),
        ("2", CPU_STATE, "what these pods held no longer fits the machine and its reservations: de14506d"),
    ] {
        let mut placer = placer(reserved);
        let warnings = warnings(&mut placer, Some(text), None);
        assert!(warnings[0].starts_with(&format!("cpu_manager_state: {cause}")), "{warnings:?}");
        assert!(placer.pods().is_empty());
    }
}

#[test]
fn a_running_container_is_adopted_only_where_it_could_have_been_placed() {
    let mut placer = placer("0");
    let mut adopt = |name, cpus: &str, nodes: &str| {
        let applied = AppliedResources { cpus: cpus.into(), memory_nodes: nodes.into(), ..AppliedResources::default() };
        placer.adopt(&pod(name, "init: cpu=2; app: cpu=2"), "app", &applied);
        let placement = placer.placement(&uid(name), "app");
        (placement.exclusive, placement.memory_nodes)
    };
    assert_eq!(adopt("own", "6-7", "1"), (true, "1".into()));
    for (cpus, nodes) in [("5-6", "0-1"), ("0-1", "2"), ("1-5", ""), ("8-9", "x")] {
        assert_eq!(adopt("other", cpus, nodes), (false, String::new()), "{cpus}");
    }
    placer.admit(&pod("own", "init: cpu=2; app: cpu=2")).unwrap();
    assert_eq!(placer.shared_cpus(), "0-5");
}
