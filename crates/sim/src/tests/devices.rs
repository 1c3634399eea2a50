use super::*;

#[test]
fn devices_and_exclusive_cpus_pass_on_only_when_their_holder_has_stopped() {
    crashing_everywhere_on(Setup { static_cpus: true, ..Setup::default() }, |sim| {
        sim.run("old | main exclusive=3 gpu=2 lingers=1");
        sim.delete_object("old", Some(0));
        sim.run("new | main exclusive=3 gpu=2");
    });
}

#[test]
fn shared_containers_make_way_for_exclusive_ones() {
    crashing_everywhere_on(Setup { static_cpus: true, ..Setup::default() }, |sim| {
        sim.run("shared | main");
        sim.run("pinned | main exclusive=2");
        sim.until(seconds(2), |sim| sim.runtime.processes().map(|each| &each.placement.cpus).eq(["0,3-4", "1-2"]));
    });
}

#[test]
fn a_pod_is_refused_when_the_devices_are_taken() {
    crashing_everywhere(|sim| {
        sim.run("first | main gpu=2");
        sim.create("second | main gpu=1");
        sim.shows("second", "Failed, UnexpectedAdmissionError");
    });
}

#[test]
fn after_a_reboot_a_pod_waits_for_a_late_plugin() {
    crashing_everywhere(|sim| {
        sim.run("train | main gpu=1");
        sim.reboot(seconds(0), seconds(40));
        sim.pass(seconds(35));
        assert!(sim.running("train").is_empty());
        sim.shows("train", "Running, main/1 running ready");
    });
}

#[test]
fn volumes_and_claims_are_released_when_a_pod_finishes() {
    crashing_everywhere(|sim| {
        sim.create("job restart=OnFailure volume claim | main runs=1");
        sim.until(seconds(2), |sim| sim.running("job") == ["main"]);
        assert_eq!((sim.host.mounts.len(), sim.host.claims.len()), (1, 1));
        sim.until(seconds(3), |sim| sim.host.mounts.is_empty() && sim.host.claims.is_empty());
    });
}
