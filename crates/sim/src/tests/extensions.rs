//! What a pod or a node can ask for beyond the kubelet.

use keelet_core::{OfflineSettings, StallSettings};

use super::*;

fn extended() -> Setup {
    let mut setup = Setup::default();
    setup.settings.crash_back_off_floor = seconds(2);
    setup.settings.offline = Some(OfflineSettings { wait: seconds(2), max_age: seconds(3600) });
    setup.settings.eviction.stalls = Some(StallSettings { percent: 40, period: seconds(5) });
    setup
}

fn undisturbed(script: impl Fn(&mut Sim)) {
    play(&extended(), None, &script);
}

impl Sim {
    fn lose_power_and_uplink(&mut self, outage: Duration) {
        self.settle();
        self.stop_api(outage);
        self.reboot(Duration::ZERO, Duration::ZERO);
    }
}

#[test]
fn a_pod_backs_off_by_its_own_bounds_and_no_less_than_the_floor() {
    undisturbed(|sim| {
        sim.create("quick backoff=1 | main crashes=8");
        sim.create("usual | main crashes=8");
        sim.pass(seconds(19));
        assert!(sim.status("quick").starts_with("Running, main/6"), "{}", sim.status("quick"));
        assert!(sim.status("usual").starts_with("Running, main/2"), "{}", sim.status("usual"));
        assert!(sim.events.iter().any(|event| event.message.ends_with("raised to this node's floor of 2s")));
        sim.delete("usual");
    });
}

#[test]
fn each_change_restarts_a_container_once_and_is_no_crash() {
    crashing_everywhere(|sim| {
        sim.run("web volume follow=restart | main");
        for (count, config_map) in [(1, "data"), (2, "variables"), (3, "data")] {
            sim.change_config_map("web", config_map);
            sim.until(seconds(9), |sim| sim.status("web") == format!("Running, main/{count} running ready"));
        }
        sim.pass(seconds(20));
        assert_eq!(sim.status("web"), "Running, main/3 running ready");
        assert!(sim.events.iter().all(|event| event.reason != "BackOff"));
    });
}

#[test]
fn a_change_while_no_agent_runs_is_acted_on_by_the_next() {
    undisturbed(|sim| {
        sim.run("web volume follow=SIGHUP,restart | main");
        for _ in 0..2 {
            sim.crash(seconds(1));
            sim.change_config_map("web", "data");
            sim.pass(seconds(10));
        }
        sim.crash(seconds(1));
        sim.pass(seconds(10));
        assert_eq!((sim.count("SignalContainer"), &*sim.status("web")), (2, "Running, main/0 running ready"));
        sim.change_config_map("web", "variables");
        sim.shows("web", "Running, main/1 running");
    });
}

#[test]
fn a_new_agent_writes_the_files_before_it_signals() {
    undisturbed(|sim| {
        sim.run("web volume follow=SIGHUP | main");
        sim.crash(seconds(1));
        sim.change_config_map("web", "data");
        sim.decree("SetUpVolume", "web", Fate::Delayed(seconds(10)));
        sim.pass(seconds(9));
        assert_eq!(sim.count("SignalContainer"), 0);
        sim.until(seconds(9), |sim| sim.count("SignalContainer") == 1);
    });
}

#[test]
fn a_container_whose_files_cannot_be_written_is_not_restarted_into_the_old_ones() {
    undisturbed(|sim| {
        sim.run("web volume follow=restart | main");
        sim.decree("SetUpVolume", "web", Fate::Fails("no space left on device"));
        sim.change_config_map("web", "data");
        sim.pass(seconds(30));
        assert_eq!(sim.status("web"), "Running, main/0 running ready");
        sim.heal();
        sim.shows("web", "Running, main/1 running");
    });
}

#[test]
fn pods_return_without_the_api_server_and_are_left_alone_when_it_does() {
    crashing_everywhere_on(extended(), |sim| {
        sim.run("daemon volume tolerate | init runs=1 | main readiness pull=Always");
        sim.run("replica | main");
        sim.run("pinned offline=always | main");
        sim.run("job restart=OnFailure tolerate | main");
        sim.pass(seconds(3));
        sim.decree("PullImage", "daemon", Fate::Fails("the registry is away"));
        sim.lose_power_and_uplink(seconds(40));
        sim.until(seconds(30), |sim| sim.running("daemon") == ["main"] && sim.running("pinned") == ["main"]);
        sim.until(seconds(10), |sim| sim.waits_for("daemon", "runs from the offline store, which is "));
        sim.until(seconds(10), |sim| sim.waits_for("replica", "may have been replaced"));
        assert!(sim.running("replica").is_empty() && sim.running("job").is_empty());
        for name in ["daemon", "replica", "pinned", "job"] {
            sim.shows(name, "Running");
            sim.until(seconds(60), |sim| sim.status(name).ends_with("main/1 running ready"));
        }
    });
}

#[test]
fn a_pod_that_was_deleted_or_evicted_never_returns_and_one_deleted_meanwhile_goes() {
    crashing_everywhere_on(extended(), |sim| {
        sim.run("evicted tolerate | main uses=3000");
        sim.run("deleted tolerate grace=30 | main lingers=60");
        sim.run("unheard tolerate | main");
        sim.pass(seconds(3));
        sim.use_memory(1050);
        sim.shows("evicted", "Failed, Evicted");
        sim.delete("deleted");
        sim.pass(seconds(5));
        sim.stop_api(seconds(30));
        sim.reboot(Duration::ZERO, Duration::ZERO);
        sim.delete_object("unheard", Some(0));
        sim.until(seconds(20), |sim| sim.running("unheard") == ["main"]);
        assert!(sim.running("deleted").is_empty() && sim.running("evicted").is_empty());
        sim.until(seconds(60), |sim| sim.running("unheard").is_empty());
    });
}

#[test]
fn no_pod_starts_from_a_store_that_is_too_old_or_of_unknown_age() {
    for (step, reason) in [(7200, "older than offlineStart.maxAge"), (-7200, "the clock is behind")] {
        undisturbed(|sim| {
            sim.run("pinned offline=always | main");
            sim.lose_power_and_uplink(seconds(30));
            sim.step_clock(step);
            sim.until(seconds(20), |sim| sim.waits_for("pinned", reason));
            assert!(sim.running("pinned").is_empty());
        });
    }
}

#[test]
fn page_cache_is_reclaimed_and_evicts_nobody() {
    undisturbed(|sim| {
        sim.run("reader | main uses=500");
        sim.use_cache(3550);
        sim.pass(seconds(20));
        assert_eq!((sim.count("ReclaimCache"), sim.node_is("MemoryPressure")), (1, false));
        assert_eq!(sim.running("reader"), ["main"]);
    });
}

#[test]
fn lasting_stalls_evict_one_pod_and_brief_ones_none() {
    undisturbed(|sim| {
        sim.run("small | main uses=100");
        sim.run("large | main uses=2000");
        sim.thrash(seconds(2));
        sim.pass(seconds(20));
        assert_eq!(sim.running("large"), ["main"]);
        sim.thrash(seconds(9));
        sim.until(seconds(9), |sim| sim.status("large").starts_with("Failed, Evicted"));
        sim.pass(seconds(9));
        assert_eq!(sim.running("small"), ["main"]);
    });
}

#[test]
fn a_pod_that_thrashes_against_its_own_limit_evicts_nobody() {
    undisturbed(|sim| {
        sim.run("cramped | main limit=100Mi uses=100");
        sim.thrash(seconds(30));
        sim.pass(seconds(30));
        assert_eq!((sim.running("cramped"), sim.node_is("MemoryPressure")), (vec!["main"], false));
    });
}
