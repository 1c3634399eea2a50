use super::*;

fn with_gpus(count: usize) -> Placer {
    let mut placer = Placer::default();
    placer.on_device_update(gpus(&vec![None; count]));
    placer
}

fn counts(placer: &Placer) -> (i64, i64) {
    let (capacity, allocatable) = placer.device_capacity();
    (capacity[GPU].units(), allocatable[GPU].units())
}

fn env(pairs: &[(&str, &str)]) -> Grants {
    Grants { env: pairs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect(), ..Grants::default() }
}

#[test]
fn capacity_follows_the_plugin() {
    let (mut placer, asking) = (with_gpus(2), pod("p", "app: gpu=1 example.com/dongle=1"));
    let revision = placer.revision();
    placer.on_device_update(gpus(&[None, None]));
    assert_eq!((counts(&placer), placer.revision(), placer.missing_plugin(&asking)), ((2, 2), revision, None));
    placer.on_device_update(DeviceUpdate::Lost { resource: GPU.into() });
    assert_eq!((counts(&placer), placer.missing_plugin(&asking).as_deref()), ((2, 0), Some(GPU)));
    assert!(refuse(&mut placer, "app: gpu=1").message.contains("no healthy devices present"));
    placer.forget_resource(GPU);
    assert!(!placer.is_device_resource(GPU) && placer.missing_plugin(&asking).is_none());
}

#[test]
fn too_few_devices_are_refused_in_the_kubelets_words() {
    assert_eq!(
        refuse(&mut with_gpus(2), "a: gpu=1; b: gpu=2").message,
        "Allocate failed due to requested number of devices unavailable for example.com/gpu. \
         Requested: 2, Available: 1, which is unexpected"
    );
}

#[test]
fn a_preferred_device_is_passed_on_from_the_init_container() {
    let mut placer = with_gpus(4);
    placer.admit(&pod("p", "init: gpu=1; app: gpu=2")).unwrap();
    let (first, choice) = placer.unallocated(&uid("p")).unwrap();
    assert_eq!((&first, choice.count, choice.must_include.len()), (&holder("p", "init"), 1, 0));
    placer.prefer(&first, &["absent".into(), "g3".into(), "g2".into()]);
    placer.allocated(&first, Grants::default());
    placer.prefer(&first, &["g0".into()]);
    assert_eq!(placer.devices(&first), ["g3"]);

    let (second, choice) = placer.unallocated(&uid("p")).unwrap();
    assert_eq!(choice.must_include, ["g3"]);
    placer.prefer(&second, &["g2".into(), "g0".into()]);
    placer.allocated(&second, Grants::default());
    assert_eq!(placer.devices(&second), ["g2", "g3"]);
    assert_eq!((placer.unallocated(&uid("p")), placer.holdings(&uid("p")).len()), (None, 2));
}

#[test]
fn a_preference_takes_nothing_that_is_held_or_far_away() {
    let mut placer = Placer::new(all_static(TopologyPolicy::Restricted, Scope::Pod), machine(2, 2, 8, 1)).unwrap();
    placer.on_device_update(gpus(&[Some(0), Some(0), Some(0), Some(1)]));
    place(&mut placer, "a", "gpu=1");
    place(&mut placer, "b", "gpu=1");
    assert_eq!(placer.unallocated(&uid("a")).unwrap().1.available, ["g0", "g2"]);
    placer.prefer(&holder("a", "app"), &["g1".into(), "g3".into()]);
    assert_eq!(placer.devices(&holder("a", "app")), ["g0"]);
}

#[test]
fn grants_of_several_plugins_merge() {
    let mut placer = with_gpus(1);
    let DeviceUpdate::Offered { devices, .. } = gpus(&[None]) else { panic!() };
    placer.on_device_update(DeviceUpdate::Offered { resource: "example.com/nic".into(), devices });
    place(&mut placer, "p", "gpu=1 example.com/nic=1");
    for grants in [env(&[("A", "gpu")]), env(&[("A", "nic"), ("B", "nic")])] {
        placer.allocated(&placer.unallocated(&uid("p")).unwrap().0, grants);
    }
    assert_eq!(placer.grants(&uid("p"), "app"), env(&[("A", "gpu"), ("B", "nic")]));
    assert_eq!(placer.snapshot().pods[&uid("p")]["app"].devices.len(), 2);
    placer.release(&uid("p"));
    placer.allocated(&holder("p", "app"), env(&[("A", "late")]));
    assert!(placer.pods().is_empty());
}

#[test]
fn after_a_restart_pods_keep_their_devices_and_wait_for_the_plugin() {
    let (mut before, mut after, running) = (with_gpus(2), Placer::default(), pod("p", "app: gpu=1"));
    before.admit(&running).unwrap();
    before.allocated(&holder("p", "app"), env(&[("A", "1")]));
    assert_eq!(after.restore(None, None, before.device_ledger()), []);
    assert_eq!((counts(&after), after.missing_plugin(&running).as_deref()), ((0, 0), Some(GPU)));
    assert_eq!((after.admit(&running), after.grants(&uid("p"), "app")), (Ok(()), env(&[("A", "1")])));
    after.on_device_update(gpus(&[None, None]));
    place(&mut after, "next", "gpu=1");
    assert_eq!(after.devices(&holder("next", "app")), ["g1"]);
}
