//! No pod is evicted on ignorance or before cleaning, and one shortage does not hold up the relief of another.

use super::*;

#[test]
fn disk_pressure_costs_the_containers_of_finished_pods_before_any_running_pod() {
    crashing_everywhere(|sim| {
        sim.create("job restart=OnFailure | main runs=1 writes=2000");
        sim.run("web | main writes=10");
        sim.shows("job", "Succeeded");
        sim.use_disk(7000);
        sim.until(seconds(60), |sim| sim.runtime.containers.iter().all(|each| each.pod.name() != "job"));
        sim.pass(seconds(40));
        assert_eq!(sim.running("web"), ["main"]);
        assert!(sim.status("job").starts_with("Succeeded, main/0 exit 0"), "{}", sim.status("job"));
    });
}

#[test]
fn an_agent_that_starts_under_disk_pressure_finds_the_dead_containers_before_it_evicts() {
    undisturbed(|sim| {
        sim.create("job restart=OnFailure | main runs=1 writes=2000");
        sim.run("web | main writes=10");
        sim.pass(seconds(10));
        sim.decree("Inspect", "job", Fate::Slow(millis(500)));
        sim.crash(seconds(1));
        sim.use_disk(7000);
        sim.pass(seconds(60));
        assert!(sim.runtime.containers.iter().all(|each| each.pod.name() != "job"));
        assert_eq!(sim.running("web"), ["main"]);
    });
}

#[test]
fn a_pod_that_finishes_while_the_api_server_is_away_is_cleaned_up_all_the_same() {
    undisturbed(|sim| {
        sim.run("web | main writes=10");
        sim.run("job restart=Never | main runs=5 writes=2000");
        sim.stop_api(seconds(90));
        sim.pass(seconds(10));
        sim.use_disk(7000);
        sim.pass(seconds(60));
        assert!(sim.runtime.containers.iter().all(|each| each.pod.name() == "web"));
        assert_eq!(sim.running("web"), ["main"]);
        sim.shows("job", "Succeeded, main/0 exit 0");
    });
}

#[test]
fn a_job_whose_container_was_removed_for_its_space_does_not_run_again_after_a_power_cut() {
    undisturbed(|sim| {
        sim.run("job restart=Never | main runs=5 writes=2000");
        sim.stop_api(seconds(90));
        sim.pass(seconds(6));
        sim.use_disk(7000);
        sim.until(seconds(30), |sim| sim.runtime.containers.is_empty());
        sim.reboot(seconds(0), seconds(0));
        sim.pass(seconds(100));
        sim.shows("job", "Succeeded, main/0 exit 0");
    });
}

#[test]
fn disk_pressure_costs_the_earlier_run_of_a_container_before_its_pod() {
    undisturbed(|sim| {
        sim.create("web | main crashes=1 writes=1000");
        sim.shows("web", "Running, main/1 running");
        sim.use_disk(7000);
        sim.pass(seconds(60));
        assert_eq!((sim.running("web"), sim.runtime.containers.len()), (vec!["main"], 1));
    });
}

#[test]
fn a_dead_container_that_will_not_go_only_delays_the_eviction() {
    undisturbed(|sim| {
        sim.create("job restart=Never | main runs=1 writes=10");
        sim.run("hoarder | main writes=2000");
        sim.shows("job", "Succeeded");
        sim.decree("RemoveContainer", "job", Fate::Fails("busy"));
        sim.use_disk(7000);
        sim.shows("hoarder", "Failed, Evicted");
    });
}

#[test]
fn no_pod_is_evicted_in_place_of_one_that_cannot_be_measured() {
    undisturbed(|sim| {
        sim.run("hoarder | main writes=2000");
        sim.run("tidy | main writes=1");
        sim.host.unmeasured.insert("hoarder".into());
        sim.use_disk(7000);
        sim.pass(seconds(120));
        assert_eq!(sim.runtime.processes().count(), 2);
        sim.host.unmeasured.clear();
        sim.shows("hoarder", "Failed, Evicted");
        assert_eq!(sim.running("tidy"), ["main"]);
    });
}

#[test]
fn a_pod_that_cannot_be_measured_does_not_shield_one_that_fills_the_disk() {
    undisturbed(|sim| {
        sim.run("hoarder | main writes=2000");
        sim.run("hung | main");
        sim.host.unmeasured.insert("hung".into());
        sim.use_disk(7000);
        sim.shows("hoarder", "Failed, Evicted");
        assert_eq!(sim.running("hung"), ["main"]);
    });
}

#[test]
fn a_measurement_that_fails_evicts_nobody() {
    undisturbed(|sim| {
        sim.run("web | main uses=100");
        sim.decree("MeasurePods", "", Fate::Fails("no thread"));
        sim.use_memory(4096);
        sim.pass(seconds(60));
        assert_eq!(sim.running("web"), ["main"]);
    });
}

#[test]
fn memory_is_relieved_while_a_disk_remedy_is_stuck() {
    let stuck = [("RemoveContainer", "job"), ("ListImages", ""), ("TearDownVolumes", "hoarder")];
    for (call, pod) in stuck {
        undisturbed(|sim| {
            sim.create("job restart=Never | main runs=1");
            sim.run("hoarder | main writes=2000");
            sim.run("greedy | main uses=1000");
            sim.shows("job", "Succeeded");
            sim.decree(call, pod, Fate::Hangs(FOR_EVER));
            let before = sim.count(call);
            sim.use_disk(7000);
            sim.until(seconds(20), |sim| sim.count(call) > before);
            sim.use_memory(3050);
            sim.until(seconds(10), |sim| sim.running("greedy").is_empty());
        });
    }
}

#[test]
fn a_finished_init_container_does_not_count_against_the_limit_of_the_app() {
    undisturbed(|sim| {
        sim.run("web | init runs=1 writes=40 | main storage=20Mi");
        sim.pass(seconds(60));
        assert_eq!(sim.running("web"), ["main"]);
    });
}
