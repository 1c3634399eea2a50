//! Calls that take effect long after their caller has given them up, or died.

use super::*;

#[test]
fn a_deletion_that_the_api_server_only_claims_is_repeated() {
    undisturbed(|sim| {
        sim.run("web | main");
        sim.decree("DeleteObject", "web", Fate::NotFound);
        sim.delete("web");
        sim.pass(seconds(15));
        sim.decree("DeleteObject", "web", Fate::Normal);
        sim.until(seconds(20), |sim| sim.api.named("web").is_none());
    });
}

/// On a runtime that lists a sandbox as not ready while it is being made.
fn on_docker(script: impl Fn(&mut Sim)) {
    play(&Setup { flavour: Flavour::Docker, ..Setup::default() }, None, &script);
}

#[test]
fn a_sandbox_that_was_stopped_while_being_made_is_stopped_again() {
    on_docker(|sim| {
        sim.decree("RunSandbox", "job", Fate::Slow(seconds(20)));
        sim.create("job deadline=2 | main");
        sim.pass(seconds(30));
        assert!(sim.runtime.sandboxes.iter().all(|sandbox| !sandbox.networked));
    });
}

#[test]
fn a_half_made_sandbox_of_a_finished_pod_keeps_no_address() {
    on_docker(|sim| {
        sim.decree("RunSandbox", "job", Fate::Slow(seconds(20)));
        sim.create("job deadline=2 | main");
        sim.pass(seconds(15));
        sim.stop_runtime(seconds(1));
        sim.pass(seconds(30));
        assert!(sim.runtime.sandboxes.iter().all(|sandbox| !sandbox.networked));
    });
}

#[test]
fn a_sandbox_is_not_used_while_a_stop_of_it_can_still_land() {
    on_docker(|sim| {
        sim.decree("RunSandbox", "web", Fate::Slow(seconds(20)));
        sim.decree("StopSandbox", "web", Fate::Delayed(seconds(200)));
        sim.create("web | main");
        sim.pass(seconds(1));
        sim.crash(millis(50));
        sim.pass(seconds(1));
        sim.heal();
        sim.pass(seconds(250));
        assert_eq!(sim.status("web"), "Running, main/0 running ready");
    });
}

#[test]
fn a_late_sandbox_does_not_replace_one_that_is_between_two_containers() {
    undisturbed(|sim| {
        sim.decree("PullImage", "job", Fate::Fails("the registry is away"));
        sim.decree("FindImage", "job", Fate::Fails("the image store is busy"));
        sim.create("job restart=Never | init runs=0 | main image=other");
        sim.pass(seconds(1));
        sim.decree("RunSandbox", "job", Fate::Delayed(seconds(10)));
        sim.kill_sandbox("job");
        sim.pass(seconds(1));
        sim.prune();
        sim.crash(millis(50));
        sim.decree("RunSandbox", "job", Fate::Normal);
        sim.decree("FindImage", "job", Fate::Normal);
        sim.pass(seconds(15));
        sim.heal();
        sim.shows("job", "Running, init/0 exit 0 ready, main/0 running ready");
    });
}

#[test]
fn a_sandbox_that_lands_while_the_cgroup_is_being_removed_has_it_removed_again() {
    undisturbed(|sim| {
        sim.decree("RunSandbox", "job", Fate::Delayed(seconds(10)));
        sim.decree("RemoveCgroup", "job", Fate::Slow(seconds(20)));
        sim.create("job deadline=2 | main");
        sim.pass(seconds(1));
        sim.crash(millis(50));
        sim.pass(seconds(60));
        assert!(sim.host.cgroups.is_empty());
    });
}

#[test]
fn a_sandbox_that_lands_and_is_removed_unseen_leaves_no_cgroup() {
    on_docker(|sim| {
        sim.decree("RunSandbox", "web", Fate::Slow(seconds(5)));
        sim.decree("RemoveSandbox", "web", Fate::Delayed(seconds(6)));
        sim.create("web | main");
        sim.pass(seconds(1));
        sim.crash(millis(50));
        sim.delete("web");
        sim.pass(seconds(2));
        sim.decree("Inspect", "web", Fate::Fails("the runtime is busy"));
        sim.pass(seconds(6));
        sim.heal();
        sim.pass(seconds(20));
        assert!(sim.host.cgroups.is_empty());
    });
}

#[test]
fn a_mirror_that_is_to_be_replaced_is_not_written_to() {
    undisturbed(|sim| {
        sim.write_manifest("setup restart=OnFailure | main runs=5 lingers=60");
        sim.shows("setup", "Running");
        sim.kill_process("setup");
        sim.decree("CreateContainer", "setup", Fate::Fails("the disk is full"));
        sim.shut_down();
        sim.shows("setup", "Failed");
        sim.heal();
        sim.decree("DeleteObject", "setup", Fate::Delayed(seconds(12)));
        sim.pass(seconds(10));
        assert!(sim.status("setup").starts_with("Failed") && sim.host.cgroups.is_empty());
        sim.shows("setup", "Succeeded");
    });
}
