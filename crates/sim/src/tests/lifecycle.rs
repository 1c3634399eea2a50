use super::*;

#[test]
fn a_pod_runs_and_is_deleted_gracefully() {
    crashing_everywhere(|sim| {
        sim.run("web volume | main readiness poststart prestop hook=1 lingers=2");
        sim.delete("web");
        sim.pass(millis(2500));
        assert_eq!(sim.running("web"), ["main"]);
        sim.shows("web", "gone");
    });
}

#[test]
fn a_job_runs_its_containers_once_and_in_order() {
    crashing_everywhere(|sim| {
        sim.create("job restart=Never | init runs=1 | side | main runs=1");
        // A crash between the checkpoint and the start leaves it unknowable whether the container ran.
        sim.until(seconds(60), |sim| sim.status("job").starts_with("Failed") || sim.status("job").starts_with("Succ"));
        assert!(sim.agents > 1 || sim.status("job") == "Succeeded, init/0 exit 0 ready, side/0 exit 0, main/0 exit 0");
    });
}

#[test]
fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    crashing_everywhere(|sim| {
        sim.create("job restart=Never | init runs=1 exit=3 | main");
        sim.shows("job", "Failed");
        assert!(sim.status("job").ends_with("main/0 PodInitializing"));
    });
}

#[test]
fn a_crashing_container_backs_off_until_it_succeeds() {
    crashing_everywhere(|sim| {
        sim.create("job restart=OnFailure | main crashes=3 runs=1");
        sim.shows("job", "Running, main/2 CrashLoopBackOff");
        sim.shows("job", "Succeeded, main/3 exit 0");
        assert!((seconds(34)..seconds(38)).contains(&sim.now), "at once, after 10 s and after 20 s: {:?}", sim.now);
    });
}

#[test]
fn a_container_that_fails_its_liveness_probe_is_replaced() {
    crashing_everywhere(|sim| {
        sim.create("web | main liveness sick=1");
        sim.shows("web", "Running, main/1 running ready");
    });
}

#[test]
fn a_replaced_container_is_not_reported_as_a_success() {
    undisturbed(|sim| {
        sim.create("job restart=OnFailure | main liveness sick=1");
        sim.shows("job", "Running, main/1 running ready");
    });
}

#[test]
fn a_new_image_replaces_only_its_container() {
    crashing_everywhere(|sim| {
        sim.run("web | main | more");
        sim.edit("web", "main image=other");
        sim.shows("web", "Running, main/1 running ready, more/0 running ready");
    });
}

#[test]
fn a_dead_sandbox_is_replaced_and_init_containers_run_again() {
    crashing_everywhere(|sim| {
        sim.run("web | init runs=0 | main");
        sim.kill_sandbox("web");
        sim.shows("web", "Running, init/1 exit 0 ready, main/1 running ready");
    });
}

#[test]
fn an_ephemeral_container_does_not_come_back_in_a_new_sandbox() {
    crashing_everywhere(|sim| {
        sim.run("web | main");
        sim.edit("web", "debug");
        sim.pass(seconds(1));
        sim.kill_sandbox("web");
        sim.shows("web", "Running, main/1 running ready, debug/0 exit");
    });
}

#[test]
fn a_pod_is_reported_unready_while_its_init_container_runs_again() {
    undisturbed(|sim| {
        sim.run("job restart=OnFailure | init runs=5 | main");
        sim.stop_api(seconds(1));
        sim.kill_sandbox("job");
        sim.until(seconds(4), |sim| sim.condition("job", "Ready").is_some_and(|ready| ready.status == "False"));
    });
}

#[test]
fn a_new_image_is_reported_in_a_pod_that_never_restarts() {
    undisturbed(|sim| {
        sim.run("job restart=Never grace=1 | main lingers=60");
        sim.edit("job", "main image=other");
        sim.shows("job", "Running, main/1 running ready");
    });
}

#[test]
fn sidecars_stop_after_the_apps() {
    crashing_everywhere(|sim| {
        sim.run("web | side | main lingers=3");
        sim.delete("web");
        sim.pass(seconds(2));
        assert_eq!(sim.running("web"), ["side", "main"]);
        sim.shows("web", "gone");
    });
}

#[test]
fn deletion_overtakes_a_pull_a_hook_and_a_longer_grace_period() {
    crashing_everywhere(|sim| {
        sim.decree("PullImage", "pulling", Fate::Hangs(FOR_EVER));
        sim.create("pulling | main image=other");
        sim.create("slow grace=600 | main prestop hook=600 lingers=600");
        sim.pass(seconds(2));
        sim.delete("pulling");
        sim.delete("slow");
        sim.pass(seconds(2));
        sim.delete_object("slow", Some(1));
        sim.until(seconds(5), |sim| sim.api.objects.is_empty());
    });
}

#[test]
fn a_pod_past_its_deadline_fails() {
    crashing_everywhere(|sim| {
        sim.create("job deadline=3 | main");
        sim.shows("job", "Failed, DeadlineExceeded, main/0 exit 0");
    });
}

#[test]
fn a_pod_is_released_after_a_hung_mount_is_given_up() {
    undisturbed(|sim| {
        sim.decree("SetUpVolume", "web", Fate::Hangs(FOR_EVER));
        sim.create("web volume | main");
        sim.pass(seconds(2));
        sim.delete("web");
        sim.until(seconds(7), |sim| sim.status("web") == "gone");
    });
}

#[test]
fn a_pod_of_a_hundred_containers_is_not_inspected_after_each_stop() {
    undisturbed(|sim| {
        let containers: String = (0..100).map(|number| format!(" | main{number} lingers=60")).collect();
        sim.run(&format!("wide{containers}"));
        let inspections = sim.count("Inspect");
        sim.delete("wide");
        for id in sim.runtime.processes().map(|each| each.instance.id.clone()).collect::<Vec<_>>() {
            sim.pass(millis(30));
            sim.exit(&id, 0);
        }
        sim.until(seconds(2), |sim| sim.status("wide") == "gone" && sim.runtime.sandboxes.is_empty());
        assert!(sim.count("Inspect") - inspections < 25, "{}", sim.count("Inspect") - inspections);
    });
}
