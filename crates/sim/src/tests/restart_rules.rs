//! Restart policies and rules for each container. A `rule=` matches the exit code of `crashes=`.
//!
//! A crash can leave the start of a container with the policy `Never` in doubt, which fails it. So scripts that expect
//! more of such a container run undisturbed, and the seeded runs crash them.

use super::*;

#[test]
fn a_containers_own_policy_overrides_its_pods() {
    crashing_everywhere(|sim| {
        sim.create("job restart=Never | main restart=OnFailure crashes=1 runs=1");
        sim.shows("job", "Succeeded, main/1 exit 0");
    });
    undisturbed(|sim| {
        sim.create("once restart=Always | init restart=Never crashes=1 runs=1 | main");
        sim.shows("once", "Failed, init/0 exit 1");
    });
}

#[test]
fn a_rule_restarts_on_its_code_and_on_no_other() {
    undisturbed(|sim| {
        sim.create("job restart=Never | main restart=Never rule=Restart crashes=2 runs=1 exit=2");
        sim.shows("job", "Failed, main/2 exit 2");
    });
}

#[test]
fn after_a_reboot_only_the_containers_that_may_restart_do() {
    undisturbed(|sim| {
        sim.run("job restart=Never | init runs=1 | main restart=Always | once");
        sim.reboot(seconds(0), seconds(0));
        sim.until(seconds(30), |sim| sim.status("job").ends_with("main/1 running ready, once/0 exit 255"));
    });
}

#[test]
fn all_containers_restart_from_the_first_init_container_in_the_same_sandbox() {
    crashing_everywhere(|sim| {
        let main = "main restart=OnFailure rule=RestartAllContainers crashes=1";
        sim.create(&format!("job restart=OnFailure | init runs=1 | side | done runs=0 | {main} | more lingers=60"));
        sim.shows(
            "job",
            "Running, init/1 exit 0 ready, side/1 running ready, done/1 exit 0, main/1 running ready, more/1 running ready",
        );
        assert_eq!(sim.runtime.sandboxes.len(), 1);
        assert_eq!(sim.condition("job", "AllContainersRestarting").unwrap().status, "False");
    });
}

#[test]
fn a_restart_of_all_shows_in_the_status() {
    undisturbed(|sim| {
        sim.create("job restart=Never | side rule=RestartAllContainers crashes=1 | main lingers=60");
        sim.shows("job", "Running, side/0 RestartingAllContainers, main/0 running");
        let condition = sim.condition("job", "AllContainersRestarting").unwrap();
        assert_eq!((&*condition.status, condition.reason.as_deref()), ("True", Some("RestartAllContainersStarted")));
        sim.shows("job", "Running, side/1 running ready, main/1 running ready");
        let status = &items(&sim.api.named("job").unwrap().status.container_statuses)[0];
        let last = status.last_state.as_ref().unwrap().terminated.as_ref().unwrap();
        assert_eq!((last.exit_code, last.reason.as_deref()), (137, Some("RestartingAllContainers")));
    });
}

#[test]
fn restarts_of_all_back_off() {
    undisturbed(|sim| {
        sim.create("job restart=Never | main restart=Never rule=RestartAllContainers crashes=4 | more");
        sim.pass(seconds(25));
        assert!(sim.status("job").contains("main/2 CrashLoopBackOff"), "{}", sim.status("job"));
    });
}

#[test]
fn an_init_container_that_was_oom_killed_has_failed_even_if_it_exits_cleanly() {
    crashing_everywhere(|sim| {
        sim.create("retried restart=OnFailure | init oom=1 runs=1 | main");
        sim.shows("retried", "Running, init/1 exit 0 ready, main/0 running ready");
    });
    undisturbed(|sim| {
        sim.create("once restart=Never | init oom=1 runs=1 | main");
        sim.shows("once", "Failed, init/0 exit 0, main/0 PodInitializing");
    });
}
