use super::*;

fn placer(topology: Topology, reserved: &str, options: CpuOptions) -> Placer {
    Placer::new(static_cpus(reserved, options), topology).unwrap()
}

fn plain(topology: Topology, reserved: &str) -> Placer {
    placer(topology, reserved, CpuOptions::default())
}

#[test]
fn only_whole_cpus_of_guaranteed_pods_leave_the_shared_pool() {
    let mut placer = plain(machine(1, 1, 4, 1), "0");
    let size = json!({"cpu": "1", "memory": "1Gi"});
    let fixed = json!({"requests": size, "limits": size});
    placer
        .admit(&pod_from("burstable", &json!({"containers": [{"name": "a", "resources": {"requests": size}}]})))
        .unwrap();
    placer
        .admit(&pod_from("sized", &json!({"resources": fixed, "containers": [{"name": "a", "resources": fixed}]})))
        .unwrap();
    assert_eq!(place(&mut placer, "part", "cpu=1500m"), Placement { cpus: "0-3".into(), ..Placement::default() });
    assert_eq!((placer.revision(), placer.pods().len()), (0, 0));

    assert_eq!(
        place(&mut placer, "own", "cpu=2"),
        Placement { cpus: "1-2".into(), exclusive: true, ..Placement::default() }
    );
    assert!(placer.has_exclusive(&uid("own")) && !placer.has_exclusive(&uid("part")));
    assert_eq!(placer.grants(&uid("part"), "app").placement.cpus, "0,3");
    assert_eq!(placer.snapshot().allocatable.cpus, [1, 2, 3].into());
    assert_eq!(
        refuse(&mut placer, "a: cpu=1; b: cpu=1").message,
        "Allocate failed due to not enough cpus available to satisfy request: requested=1, available=0, which is unexpected"
    );
    placer.release(&uid("own"));
    assert_eq!(placer.shared_cpus(), "0-3");
    assert_eq!(place(&mut Placer::default(), "own", "cpu=2"), Placement::default());
}

#[test]
fn whole_sockets_and_cores_go_first_and_single_threads_fill_gaps() {
    let mut placer = plain(machine(2, 2, 8, 2), "0");
    let taken =
        [("a", 2), ("b", 1), ("c", 8), ("d", 3)].map(|(name, n)| place(&mut placer, name, &format!("cpu={n}")).cpus);
    assert_eq!(taken, ["1,9", "8", "4-7,12-15", "2-3,10"]);
}

#[test]
fn a_whole_numa_node_is_taken_within_a_socket() {
    assert_eq!(place(&mut plain(machine(2, 4, 8, 2), "0"), "a", "cpu=4").cpus, "2-3,10-11");
}

#[test]
fn a_reserved_quantity_takes_the_lowest_cores() {
    let with = |reserved| {
        let static_cpus = Some(StaticCpus { reserved, options: CpuOptions::default() });
        Placer::new(PlacementSettings { static_cpus, ..PlacementSettings::default() }, machine(1, 1, 4, 2))
    };
    assert_eq!(with(ReservedCpus::Count(3)).unwrap().snapshot().allocatable.cpus, [2, 3, 5, 6, 7].into());
    assert_eq!(with(ReservedCpus::Count(9)).unwrap_err().field, "cpuManagerPolicy");
    let offline = with(ReservedCpus::Listed([8].into())).unwrap_err();
    assert_eq!(offline.to_string(), "reservedSystemCPUs: \"8\" must be some of the online CPUs, 0-7");
}

#[test]
fn full_cores_only_shares_no_core() {
    let mut placer = placer(machine(1, 1, 4, 2), "0-1", CpuOptions { whole_cores: true, ..CpuOptions::default() });
    let odd = refuse(&mut placer, "app: cpu=3");
    assert_eq!(odd.reason, "SMTAlignmentError");
    assert_eq!(odd.message, "SMT Alignment Error: requested 3 cpus not multiple cpus per core = 2");
    assert!(refuse(&mut placer, "app: cpu=6").message.contains("available physical CPUs = 4, requested CPUs = 6"));
    assert_eq!(place(&mut placer, "a", "cpu=4").cpus, "2-3,6-7");
}

#[test]
fn strict_reservation_keeps_pods_off_the_reserved_cpus_while_any_other_is_left() {
    let mut placer = placer(machine(1, 1, 4, 1), "0", CpuOptions { strict_reservation: true, ..CpuOptions::default() });
    assert_eq!(placer.shared_cpus(), "1-3");
    place(&mut placer, "a", "cpu=3");
    assert_eq!(placer.shared_cpus(), "0");
}

#[test]
fn cpus_that_fit_no_numa_node_are_spread_evenly_if_asked() {
    let spread = CpuOptions { spread_over_numa: true, ..CpuOptions::default() };
    let take = |options, amounts| place(&mut placer(machine(2, 2, 16, 1), "0", options), "a", amounts).cpus;
    assert_eq!(take(CpuOptions::default(), "cpu=10"), "1-2,8-15");
    assert_eq!([take(spread, "cpu=11"), take(spread, "cpu=3")], ["1-5,8-13", "8-10"]);
}

#[test]
fn cpus_stay_within_one_cache_if_asked() {
    let by_cache = CpuOptions { align_by_cache: true, ..CpuOptions::default() };
    let take = |options, amounts| place(&mut placer(machine(1, 1, 12, 1), "0-1", options), "a", amounts).cpus;
    assert_eq!(take(CpuOptions::default(), "cpu=3"), "2-4");
    assert_eq!([take(by_cache, "cpu=3"), take(by_cache, "cpu=6")], ["4-6", "2-7"]);
}

#[test]
fn what_init_containers_leave_is_reused_but_not_what_sidecars_hold() {
    let mut placer = plain(machine(1, 1, 5, 1), "0");
    placer.admit(&pod("p", "init1: cpu=2; side: cpu=1; init2: cpu=3; a: cpu=2; b: cpu=1")).unwrap();
    let taken = ["init1", "side", "init2", "a", "b"].map(|name| placer.placement(&uid("p"), name).cpus);
    assert_eq!(taken, ["1-2", "1", "2-4", "2-3", "4"]);
}
