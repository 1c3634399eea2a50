use keelet_model::{Role, device::Holding};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn any_node() -> impl Strategy<Value = (PlacementSettings, Topology)> {
    use TopologyPolicy::{BestEffort, Restricted, SingleNumaNode};
    let layouts = prop::sample::select(vec![(1, 1, 8, 1), (2, 2, 8, 2), (2, 4, 12, 2), (2, 1, 8, 4), (1, 3, 9, 1)]);
    let policies = prop::sample::select(vec![TopologyPolicy::None, BestEffort, Restricted, SingleNumaNode]);
    (layouts, policies, any::<[bool; 6]>()).prop_map(|((sockets, nodes, cores, threads), policy, on)| {
        let mut settings = all_static(policy, if on[0] { Scope::Pod } else { Scope::Container });
        settings.alignment.prefer_closest = on[1];
        settings.static_cpus.as_mut().unwrap().options = CpuOptions {
            whole_cores: on[2],
            strict_reservation: on[3],
            spread_over_numa: on[4],
            align_by_cache: on[5],
        };
        (settings, machine(sockets, nodes, cores, threads))
    })
}

fn any_containers() -> impl Strategy<Value = String> {
    let size = "cpu=(500m|1|2|4|6) memory=(1Mi|1Gi|3Gi|8Gi)( gpu=[12])?( hugepages-2Mi=512Mi)?";
    let before = prop::collection::vec(("init|side", size), 0..3);
    (before, prop::collection::vec(("app", size), 1..3)).prop_map(|(before, apps)| {
        let texts = before.iter().chain(&apps).enumerate().map(|(at, (kind, size))| format!("{kind}{at}: {size}"));
        texts.collect::<Vec<_>>().join(";")
    })
}

fn saved(placer: &Placer) -> (String, String, BTreeMap<Holder, Holding>) {
    (placer.cpu_checkpoint(), placer.memory_checkpoint(), placer.device_ledger().holdings)
}

/// Each container has what it asked for, and shares it only with an init container of its own pod that has ended.
fn check_shares(placer: &Placer, pods: &BTreeMap<PodUid, Pod>, settings: &PlacementSettings, topology: &Topology) {
    let (snapshot, mut owners) = (placer.snapshot(), BTreeMap::new());
    let shared = cpu_list::parse(&placer.shared_cpus()).unwrap();
    for (uid, pod) in pods {
        for (role, container) in pod.containers() {
            let share = &snapshot.pods[uid][&container.name];
            let limit = |name| keelet_model::resources::limit(container.resources.as_ref(), name).millis() / 1000;
            assert_eq!([share.cpus.len() as i64, share.devices.len() as i64], [limit("cpu"), limit(GPU)]);
            assert!(share.cpus.is_subset(&snapshot.allocatable.cpus) && share.cpus.is_disjoint(&shared));
            for item in share.cpus.iter().map(u32::to_string).chain(share.devices.iter().map(|it| it.id.clone())) {
                assert!(owners.insert(item, (uid, role)).is_none_or(|earlier| earlier == (uid, Role::Init)));
            }
            let cores: BTreeSet<_> = share.cpus.iter().map(|cpu| topology.cpus[cpu].core).collect();
            let siblings = topology.cpus.values().filter(|cpu| cores.contains(&cpu.core)).count();
            assert!(!settings.static_cpus.as_ref().unwrap().options.whole_cores || siblings == share.cpus.len());
            let mut nodes: BTreeSet<_> = share.cpus.iter().map(|cpu| topology.cpus[cpu].numa_node).collect();
            nodes.extend(share.devices.iter().flat_map(|it| &it.numa_nodes).chain(&share.memory[0].numa_nodes));
            assert!(settings.alignment.policy != TopologyPolicy::SingleNumaNode || nodes.len() == 1);
        }
    }
    let blocks = || snapshot.pods.values().flat_map(BTreeMap::values).flat_map(|share| &share.memory);
    for block in blocks() {
        let alike = |it: &&MemoryBlock| it.resource == block.resource && it.numa_nodes.is_subset(&block.numa_nodes);
        let there: u64 = snapshot.allocatable.memory.iter().filter(alike).map(|it| it.bytes).sum();
        assert!(blocks().filter(alike).map(|it| it.bytes).sum::<u64>() <= there);
        assert!(blocks().all(|it| it.numa_nodes == block.numa_nodes || it.numa_nodes.is_disjoint(&block.numa_nodes)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_given_twice_and_all_comes_back(
        (settings, topology) in any_node(),
        steps in prop::collection::vec((0..5, any_containers(), prop::collection::vec("g[0-6]", 0..3)), 1..12),
    ) {
        let mut idle = Placer::new(settings.clone(), topology.clone()).unwrap();
        idle.on_device_update(gpus(&[0, 1, 2, 3, 4, 5].map(|index| Some(index % topology.numa_nodes.len() as u32))));
        let (mut placer, mut pods) = (idle.clone(), BTreeMap::new());
        for (slot, containers, preferred) in steps {
            let pod = pod(&format!("p{slot}"), &containers);
            let (before, revision) = (saved(&placer), placer.revision());
            if pods.remove(pod.uid()).is_some() {
                placer.release(pod.uid());
            } else if placer.admit(&pod).is_ok() {
                while let Some((holder, _)) = placer.unallocated(pod.uid()) {
                    placer.prefer(&holder, &preferred);
                    placer.allocated(&holder, Grants::default());
                }
                prop_assert!(placer.holds(pod.uid()));
pods.insert(pod.uid().clone(), pod);
            }
            let after = saved(&placer);
            prop_assert_eq!(after == before, placer.revision() == revision);
            check_shares(&placer, &pods, &settings, &topology);

            let mut restarted = idle.clone();
            prop_assert_eq!(restarted.restore(Some(&after.0), Some(&after.1), placer.device_ledger()), []);
            prop_assert!(pods.values().all(|pod| restarted.admit(pod).is_ok()));
            prop_assert_eq!(saved(&restarted), after);
        }
        prop_assert!(placer.pods().iter().eq(pods.keys()));
        for uid in pods.keys() { placer.release(uid); }
        prop_assert_eq!(saved(&placer), saved(&idle));
    }

    #[test]
    fn a_mangled_checkpoint_is_reported_or_means_the_same(at in any::<prop::sample::Index>(), with in "[ -~]{0,2}") {
        let idle = Placer::new(all_static(TopologyPolicy::None, Scope::Pod), machine(2, 2, 8, 1)).unwrap();
        let (mut placer, mut restarted) = (idle.clone(), idle);
        place(&mut placer, "p", "cpu=2");
        let [cpus, memory] = [placer.cpu_checkpoint(), placer.memory_checkpoint()].map(|mut text| {
            let at = at.index(text.len());
            text.replace_range(at..=at, &with);
            text
        });
        let warned = restarted.restore(Some(&cpus), Some(&memory), DeviceLedger::default());
        prop_assert!(!warned.is_empty() || saved(&restarted) == saved(&placer));
    }

    #[test]
    fn cpu_lists_read_back_the_same(set in prop::collection::btree_set(0_u32..40, 0..30), noise in "[-,0-9 ]{0,8}") {
        prop_assert_eq!(cpu_list::parse(&cpu_list::format(&set)), Some(set));
        if let Some(read) = cpu_list::parse(&noise) {
            prop_assert_eq!(cpu_list::parse(&cpu_list::format(&read)), Some(read));
        }
    }
}
