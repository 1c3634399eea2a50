//! An explanation names who is really waited for, and only a failure is warned of.

use insta::assert_snapshot;
use keelet_model::event::Severity;

use super::{field_failures::explain, *};

fn blocked(sim: &Sim) -> Vec<Severity> {
    sim.events.iter().filter(|event| event.reason == "Blocked").map(|event| event.severity).collect()
}

#[test]
fn a_crash_loop_is_not_shown_as_running_and_an_oom_kill_names_the_limit() {
    undisturbed(|sim| {
        sim.create("web | main limit=32Mi crashes=3 oom=3");
        sim.shows("web", "Running, main/1 CrashLoopBackOff");
        assert_snapshot!(explain(sim, "web"), @r"
        CrashLoopBackOff
        waiting for the crash back-off of container main to end (CrashBackOff)
          last error: exited with code 1 (OOMKilled), with a memory limit of 32Mi
          advice: Read kubectl logs --previous. keeletctl retry ends the back-off now.
        ");
    });
}

#[test]
fn a_port_conflict_names_the_port_and_its_holder_to_the_operator_alone() {
    undisturbed(|sim| {
        sim.run("first | main port=8080");
        sim.create("second | main port=8080");
        sim.shows("second", "Failed, NodePorts");
        assert!(explain(sim, "second").contains("(host port 8080/TCP is held by pod default/first)"));
        assert!(!sim.api.named("second").unwrap().status.message.as_ref().unwrap().contains("first"));
    });
}

#[test]
fn a_new_agent_knows_why_a_pod_failed_under_the_last() {
    undisturbed(|sim| {
        sim.create("job restart=Never deadline=2 | main");
        sim.shows("job", "Failed, DeadlineExceeded");
        sim.crash(seconds(1));
        sim.settle();
        assert!(explain(sim, "job").starts_with("Failed\nDeadlineExceeded: Pod was active"), "{}", explain(sim, "job"));
    });
}

#[test]
fn a_stalled_api_server_is_not_blamed_on_keelet_or_the_volume() {
    undisturbed(|sim| {
        sim.decree("SetUpVolume", "web", Fate::Delayed(seconds(20)));
        sim.create("web volume | main");
        sim.pass(seconds(10));
        assert_snapshot!(explain(sim, "web"), @r"
        Starting
        waiting for the API server to answer, so that keelet can set up volume data (Volume)
          advice: Check that the node reaches the API server: keeletctl doctor.
        ");
    });
}

#[test]
fn a_long_migration_or_a_large_pull_is_no_warning_until_something_fails() {
    undisturbed(|sim| {
        sim.decree("PullImage", "web", Fate::Slow(seconds(25)));
        sim.decree("CreateContainer", "stuck", Fate::Fails("no"));
        sim.create("web | init image=other runs=100 | main");
        sim.shows("web", "Pending, init/0 running");
        sim.shows("web", "Running");
        assert!(!blocked(sim).is_empty() && !blocked(sim).contains(&Severity::Warning));
        sim.events.clear();
        sim.create("stuck | main");
        sim.pass(seconds(200));
        assert_eq!(blocked(sim), [Severity::Warning]);
    });
}
