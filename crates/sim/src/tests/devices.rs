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

#[test]
fn a_container_restarts_with_its_device_while_the_plugin_is_away() {
    crashing_everywhere(|sim| {
        sim.run("train | main gpu=1");
        sim.stop_plugin(seconds(600));
        sim.pass(seconds(1));
        sim.kill_process("train");
        sim.until(seconds(5), |sim| sim.status("train") == "Running, main/1 running ready");
    });
}

#[test]
fn a_final_phase_waits_for_the_network_to_give_devices_and_claims_back() {
    for text in ["job restart=OnFailure volume | main gpu=1 runs=1", "job restart=OnFailure volume claim | main runs=1"]
    {
        crashing_everywhere(|sim| {
            sim.decree("StopSandbox", "job", Fate::Fails("the network plugin is away"));
            sim.create(text);
            sim.pass(seconds(10));
            assert_eq!(sim.status("job"), "Running, main/0 exit 0");
            assert!(sim.host.mounts.is_empty());
            sim.heal();
            sim.shows("job", "Succeeded");
        });
    }
}

#[test]
fn the_pod_resources_api_does_not_list_a_pod_that_was_deleted_by_force() {
    undisturbed(|sim| {
        sim.run("web | main lingers=60");
        sim.delete_object("web", Some(0));
        sim.run("web | main");
        assert_eq!(sim.running("web").len(), 2);
        let listed: Vec<_> = sim.core().views_under_way().map(|view| view.pod.uid().clone()).collect();
        assert_eq!(listed, [sim.api.named("web").unwrap().pod.uid().clone()]);
    });
}
