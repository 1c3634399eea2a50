use super::*;

#[test]
fn a_rejected_pod_is_not_taken_for_an_admitted_one_while_its_claims_are_being_freed() {
    crashing_everywhere(|sim| {
        sim.create("big claim | main cpu=99");
        sim.shows("big", "Failed, OutOfcpu");
    });
}

#[test]
fn a_restart_alone_changes_nothing() {
    undisturbed(|sim| {
        sim.run("web volume claim | init runs=0 | side startup | main readiness liveness gpu=1");
        sim.write_manifest("etcd | main readiness");
        sim.settle();
        let before = (sim.api.objects.clone(), sim.runtime.list());
        sim.crash(seconds(1));
        sim.pass(seconds(30));
        assert_eq!((sim.api.objects.clone(), sim.runtime.list()), before);
    });
}

#[test]
fn a_create_that_lands_after_its_timeout_is_adopted() {
    crashing_everywhere(|sim| {
        sim.decree("CreateContainer", "web", Fate::Slow(seconds(130)));
        sim.create("web | main");
        sim.pass(seconds(1));
        sim.heal();
        sim.until(seconds(170), |sim| sim.status("web") == "Running, main/0 running ready");
        assert_eq!(sim.runtime.containers.len(), 1);
    });
}

#[test]
fn a_final_phase_that_a_late_write_undoes_is_written_again() {
    undisturbed(|sim| {
        sim.decree("WriteStatus", "job", Fate::Delayed(seconds(20)));
        sim.create("job restart=Never | main runs=1");
        sim.pass(millis(500));
        sim.heal();
        sim.crash(millis(50));
        sim.shows("job", "Succeeded");
        sim.crash(millis(50));
        sim.pass(seconds(25));
        assert_eq!(sim.status("job"), "Succeeded, main/0 exit 0");
    });
}

#[test]
fn a_pruned_container_has_still_run() {
    crashing_everywhere(|sim| {
        sim.create("job restart=OnFailure | init runs=0 | main runs=1 | more crashes=2");
        sim.shows("job", "Running, init/0 exit 0 ready, main/0 exit 0, more/1 CrashLoopBackOff");
        sim.prune();
        sim.shows("job", "Running, init/0 exit 0 ready, main/0 exit 0, more/2 running ready");
    });
}

#[test]
fn a_run_that_was_reported_during_its_hook_has_still_run() {
    undisturbed(|sim| {
        sim.create("job restart=Never | main poststart hook=60");
        sim.pass(seconds(3));
        sim.reboot(seconds(0), seconds(0));
        sim.host.pod_checkpoints.clear();
        sim.prune();
        sim.shows("job", "Failed");
    });
}

#[test]
fn a_reboot_restarts_what_may_restart_and_fails_the_rest() {
    crashing_everywhere(|sim| {
        sim.run("web volume | main");
        sim.create("job restart=Never | main");
        sim.pass(seconds(1));
        sim.reboot(seconds(1), seconds(0));
        sim.shows("web", "Running, main/1 running ready");
        sim.shows("job", "Failed");
    });
}

#[test]
fn pods_are_left_alone_while_the_api_server_is_away() {
    crashing_everywhere(|sim| {
        sim.run("web volume | main");
        sim.stop_api(seconds(60));
        sim.crash(seconds(1));
        sim.pass(seconds(50));
        assert_eq!(sim.running("web"), ["main"]);
    });
}

#[test]
fn a_hung_call_holds_up_only_its_own_pod() {
    crashing_everywhere(|sim| {
        sim.decree("RunSandbox", "stuck", Fate::Hangs(FOR_EVER));
        sim.create("stuck | main");
        sim.run("web | main");
        assert!(sim.now < seconds(2) && sim.node_is("Ready"));
        sim.crash(seconds(1));
    });
}

#[test]
fn a_reboot_is_not_a_crash() {
    undisturbed(|sim| {
        sim.run("web | main");
        for restarts in 1..=3 {
            sim.reboot(seconds(0), seconds(0));
            sim.shows("web", &format!("Running, main/{restarts} running ready"));
        }
        assert!(sim.events.iter().all(|event| event.reason != "BackOff"));
    });
}

#[test]
fn a_back_off_that_was_under_way_outlasts_a_reboot() {
    undisturbed(|sim| {
        sim.create("web | main crashes=3");
        sim.shows("web", "Running, main/2 CrashLoopBackOff");
        sim.host.synced_checkpoints = sim.host.pod_checkpoints.clone();
        sim.reboot(seconds(0), seconds(0));
        sim.pass(seconds(10));
        assert_eq!(sim.status("web"), "Running, main/2 CrashLoopBackOff");
    });
}

#[test]
fn a_container_whose_sandbox_keeps_dying_backs_off() {
    undisturbed(|sim| {
        sim.run("web | main");
        sim.kill_sandbox("web");
        sim.shows("web", "Running, main/1 running ready");
        sim.kill_sandbox("web");
        sim.shows("web", "Running, main/1 CrashLoopBackOff");
    });
}

#[test]
fn a_step_of_the_clock_does_not_lengthen_a_back_off() {
    crashing_everywhere(|sim| {
        sim.create("web | main crashes=2");
        sim.shows("web", "Running, main/1 CrashLoopBackOff");
        sim.step_clock(-86_400);
        sim.crash(seconds(1));
        sim.until(seconds(13), |sim| sim.status("web") == "Running, main/2 running ready");
    });
}

#[test]
fn exits_are_seen_promptly_without_events() {
    crashing_everywhere_on(Setup { flavour: Flavour::Docker, ..Setup::default() }, |sim| {
        sim.create("job restart=OnFailure | main runs=1");
        sim.until(seconds(5), |sim| sim.status("job") == "Succeeded, main/0 exit 0");
    });
}

#[test]
fn a_checkpoint_whose_write_seemed_to_fail_is_written_again() {
    undisturbed(|sim| {
        sim.decree("CheckpointResources", "", Fate::FailsAfterwards);
        sim.run("web | main cpu=1");
        sim.pass(seconds(1));
        sim.delete("web");
        sim.pass(seconds(1));
    });
}

#[test]
fn the_size_of_a_pod_that_left_no_other_trace_is_forgotten() {
    undisturbed(|sim| {
        sim.run("web | main cpu=1");
        sim.pass(seconds(1));
        sim.decree("CheckpointResources", "", Fate::Fails("no space left on device"));
        sim.delete("web");
        sim.pass(seconds(2));
        sim.crash(seconds(1));
    });
}

#[test]
fn a_replacement_that_was_starting_at_a_crash_is_reported() {
    undisturbed(|sim| {
        sim.run("job restart=OnFailure | main | more");
        sim.decree("StartContainer", "job", Fate::Slow(seconds(7)));
        sim.edit("job", "main image=other");
        sim.pass(seconds(1));
        sim.heal();
        sim.crash(millis(50));
        sim.shows("job", "Running, main/1 running ready, more/0 running ready");
    });
}

#[test]
fn a_pod_is_pending_while_its_init_containers_run_again_after_a_reboot() {
    crashing_everywhere(|sim| {
        sim.run("web | init runs=5 | main");
        sim.reboot(seconds(0), seconds(0));
        sim.shows("web", "Pending, init/1 running");
        sim.shows("web", "Running, init/1 exit 0 ready, main/1 running ready");
    });
}
