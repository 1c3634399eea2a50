use super::*;

fn placer() -> Placer {
    Placer::new(all_static(TopologyPolicy::None, Scope::Container), machine(2, 2, 8, 1)).unwrap()
}

#[test]
fn memory_comes_from_the_first_node_that_has_it_beside_reservations_and_huge_pages() {
    let mut placer = placer();
    let allocatable: Vec<_> = placer.snapshot().allocatable.memory.iter().map(|block| block.bytes / GIB).collect();
    assert_eq!(allocatable, [1, 6, 1, 7]);
    assert_eq!(place(&mut placer, "a", "memory=5Gi hugepages-2Mi=1Gi").memory_nodes, "0");
    assert_eq!(place(&mut placer, "b", "hugepages-2Mi=2Mi").memory_nodes, "1");
    assert_eq!(place(&mut placer, "c", "memory=2Gi").memory_nodes, "1");
    assert!(placer.has_pinned_memory(&uid("c")) && !placer.has_exclusive(&uid("c")));
    assert_eq!(refuse(&mut placer, "app: hugepages-1Gi=1Gi").reason, "UnexpectedAdmissionError");
}

#[test]
fn a_node_is_used_alone_or_in_one_group_but_never_both() {
    let mut placer = placer();
    place(&mut placer, "small", "");
    assert!(refuse(&mut placer, "app: memory=9Gi").message.contains("no NUMA nodes with enough memory"));
    placer.release(&uid("small"));
    assert_eq!(place(&mut placer, "large", "memory=9Gi").memory_nodes, "0-1");
    assert_eq!(place(&mut placer, "small", "").memory_nodes, "0-1");
}

#[test]
fn an_init_containers_memory_is_counted_once() {
    let mut placer = placer();
    placer.admit(&pod("p", "init: memory=6Gi; side: memory=1Gi; app: memory=3Gi")).unwrap();
    let shares = &placer.snapshot().pods[&uid("p")];
    assert_eq!(["init", "side", "app"].map(|name| shares[name].memory[0].bytes / GIB), [2, 1, 3]);
    assert_eq!(placer.placement(&uid("p"), "app").memory_nodes, "0");
    assert_eq!(place(&mut placer, "next", "").memory_nodes, "1");
}

#[test]
fn a_reservation_must_exist_on_the_machine() {
    let error = |node, amount: &str| {
        let static_memory = Some([(node, [("memory".into(), amount.parse().unwrap())].into())].into());
        Placer::new(PlacementSettings { static_memory, ..PlacementSettings::default() }, machine(1, 1, 2, 1))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(error(1, "1Gi"), "reservedMemory: the machine has no NUMA node 1");
    assert_eq!(error(0, "8Gi"), "reservedMemory: NUMA node 0 has less than 8Gi of memory");
}
