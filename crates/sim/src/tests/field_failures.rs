//! The five failures of the Go kubelet that keelet exists to rule out, and what keelet says of each.

use insta::assert_snapshot;
use keelet_model::PodName;

use super::*;

pub(super) fn explain(sim: &Sim, name: &str) -> String {
    let name = PodName { namespace: "default".into(), name: name.into() };
    let explanation = sim.core().explain(&name, sim.clock()).unwrap();
    let mut lines = vec![explanation.pod.state];
    lines.extend(explanation.verdict);
    for waiting in explanation.pod.waiting_for {
        lines.push(format!("waiting for {} ({})", waiting.what, waiting.kind));
        lines.extend(waiting.last_error.map(|error| format!("  last error: {error}")));
        lines.extend(waiting.advice.map(|advice| format!("  advice: {advice}")));
    }
    lines.join("\n")
}

fn stuck_sandbox(sim: &mut Sim) {
    sim.run("stuck volume | main");
    sim.decree("StopSandbox", "stuck", Fate::Fails("failed to destroy network: CNI plugin not initialized"));
    sim.delete("stuck");
    sim.pass(seconds(5));
}

#[test]
fn a_sandbox_that_will_not_stop_costs_few_calls_and_blocks_nobody() {
    crashing_everywhere(|sim| {
        stuck_sandbox(sim);
        sim.run("web | main");
        sim.pass(seconds(300));
        assert!(sim.count("StopSandbox") < 25 && sim.host.mounts.is_empty());
    });
}

#[test]
fn a_sandbox_that_is_gone_and_still_listed_costs_few_calls() {
    crashing_everywhere(|sim| {
        sim.run("ghost | main");
        sim.decree("RemoveSandbox", "ghost", Fate::NotFound);
        sim.delete("ghost");
        sim.until(seconds(2), |sim| sim.status("ghost") == "gone");
        sim.pass(seconds(300));
        assert!(sim.count("RemoveSandbox") < 25);
    });
}

#[test]
fn a_stuck_sandbox_is_explained() {
    undisturbed(|sim| {
        stuck_sandbox(sim);
        assert_snapshot!(explain(sim, "stuck"), @r"
        Terminating
        waiting for the runtime to stop sandbox s1 (Sandbox)
          last error: failed to destroy network: CNI plugin not initialized
          advice: Read the runtime's log. The network plugin is the usual cause.
        ");
        sim.pass(seconds(600));
        assert_eq!(sim.events.iter().filter(|event| event.reason == "Blocked").count(), 1);
    });
}

#[test]
fn a_late_runtime_is_waited_for() {
    crashing_everywhere(|sim| {
        sim.reboot(seconds(60), seconds(0));
        sim.create("web | main");
        sim.pass(seconds(50));
        assert!(!sim.node_is("Ready"));
        sim.until(seconds(13), |sim| sim.node_is("Ready") && sim.running("web") == ["main"]);
    });
}

#[test]
fn a_runtime_error_during_a_probe_says_nothing_about_the_application() {
    crashing_everywhere(|sim| {
        sim.run("web | main liveness readiness");
        sim.decree("Probe", "web", Fate::Fails("failed to exec in container"));
        sim.pass(seconds(15));
        sim.stop_runtime(seconds(15));
        sim.pass(seconds(20));
        assert_eq!(sim.status("web"), "Running, main/0 running ready");
    });
}

#[test]
fn a_late_runtime_is_explained() {
    undisturbed(|sim| {
        sim.reboot(seconds(60), seconds(0));
        sim.create("web | main");
        sim.pass(seconds(10));
        assert_snapshot!(explain(sim, "web"), @r"
        Pending
        waiting for the container runtime to answer (Runtime)
          last error: /run/containerd/containerd.sock: connection refused
          advice: Check the runtime's service and its log. Running containers are left alone.
        ");
    });
}

#[test]
fn short_lived_pods_leave_no_cgroups() {
    crashing_everywhere(|sim| {
        sim.create("done restart=Never | main runs=0");
        sim.create("forced | main");
        sim.pass(millis(60));
        sim.delete_object("forced", Some(0));
        sim.pass(seconds(8));
        assert!(sim.host.cgroups.is_empty());
    });
}

#[test]
fn a_cgroup_that_will_not_empty_is_explained() {
    undisturbed(|sim| {
        sim.decree("RemoveCgroup", "forker", Fate::Fails("kubepods-podforker.slice still has process 4242"));
        sim.create("forker restart=Never | main runs=0");
        sim.pass(seconds(5));
        assert_snapshot!(explain(sim, "forker"), @r"
        Succeeded
        waiting for keelet to empty and remove the pod's cgroup (Cgroup)
          last error: kubepods-podforker.slice still has process 4242
          advice: Look for a process in uninterruptible sleep in the cgroup, and at systemd's journal.
        ");
    });
}

fn reboot_with_a_finished_pod(sim: &mut Sim) {
    sim.create("done restart=OnFailure | main cpu=3 runs=0");
    sim.shows("done", "Succeeded");
    sim.run("web | main cpu=3");
    sim.reboot(seconds(1), seconds(0));
    sim.shows("web", "Running, main/1 running ready");
}

#[test]
fn after_a_reboot_finished_pods_hold_nothing_and_running_ones_are_not_admitted_again() {
    crashing_everywhere(|sim| {
        reboot_with_a_finished_pod(sim);
        sim.run("late | main cpu=1");
    });
}

#[test]
fn a_pod_that_has_finished_in_the_api_holds_nothing_while_the_runtime_is_away() {
    undisturbed(|sim| {
        sim.run("done restart=Never | main cpu=3");
        sim.stop_runtime(seconds(10));
        sim.kill_process("done");
        let uid = sim.api.named("done").unwrap().pod.uid().clone();
        sim.api.update(&uid, |_, status| status.phase = Some("Failed".into()));
        sim.run("web | main cpu=3");
    });
}

#[test]
fn a_rejection_is_explained_by_what_really_runs() {
    undisturbed(|sim| {
        reboot_with_a_finished_pod(sim);
        sim.create("late | main cpu=2");
        sim.shows("late", "Failed, OutOfcpu");
        sim.settle();
        assert_snapshot!(explain(sim, "late"), @r"
        Failed
        OutOfcpu: Pod was rejected: Node didn't have enough resource: cpu, requested: 2000, used: 3000, capacity: 4000
        ");
    });
}

fn replace_a_slow_static_pod(sim: &mut Sim) {
    sim.write_manifest("etcd | old lingers=10");
    sim.shows("etcd", "Running, old/0 running ready");
    sim.write_manifest("etcd | new");
    sim.pass(seconds(8));
}

#[test]
fn a_terminating_static_pod_keeps_its_mirror_and_its_successor_waits() {
    crashing_everywhere(|sim| {
        replace_a_slow_static_pod(sim);
        assert_eq!((sim.running("etcd"), sim.status("etcd").as_str()), (vec!["old"], "Running, old/0 running ready"));
        sim.shows("etcd", "Running, new/0 running ready");
    });
}

#[test]
fn a_waiting_successor_is_explained() {
    undisturbed(|sim| {
        replace_a_slow_static_pod(sim);
        assert_snapshot!(explain(sim, "etcd"), @r"
        Pending
        waiting for pod etcd-d084ac20, an earlier version of this static pod, to stop (Predecessor)
          advice: Two versions never overlap. keeletctl pods shows what the old one waits for.
        ");
    });
}
