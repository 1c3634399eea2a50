//! What an operation needs is fetched by steps of its own, and a running pod needs none from the API server.

use super::*;

#[test]
fn a_read_that_hangs_is_named_and_nothing_is_created_without_it() {
    undisturbed(|sim| {
        for (read, words, call) in [
            (
                "ReadRuntimeClass",
                "the API server to answer, so that keelet can read the pod's RuntimeClass",
                "RunSandbox",
            ),
            ("FindLogins", "find the credentials for image other", "PullImage"),
            ("ReadEnvSources", "Secrets of container main", "CreateContainer"),
        ] {
            sim.decree(read, "web", Fate::Delayed(seconds(10)));
            if call == "RunSandbox" {
                sim.create("web class=kata | main image=other");
            }
            sim.until(seconds(20), |sim| sim.waits_for("web", words));
            sim.pass(seconds(5));
            assert_eq!(sim.count(call), 0);
        }
        sim.shows("web", "Running");
    });
}

#[test]
fn a_container_restarts_without_its_runtime_class_under_a_new_agent() {
    undisturbed(|sim| {
        sim.run("web class=kata | main");
        sim.decree("ReadRuntimeClass", "web", Fate::Hangs(FOR_EVER));
        sim.crash(seconds(1));
        sim.pass(seconds(5));
        sim.kill_process("web");
        sim.shows("web", "Running, main/1 running");
    });
}

#[test]
fn user_ids_return_when_a_pod_ends() {
    crashing_everywhere(|sim| {
        sim.create("job restart=Never userns | main runs=3");
        sim.until(seconds(20), |sim| sim.host.user_ids.len() == 1);
        // A crash can leave its start in doubt, which fails it.
        sim.until(seconds(120), |sim| {
            sim.status("job").starts_with("Succeeded") || sim.status("job").starts_with("Failed")
        });
        sim.until(seconds(20), |sim| sim.host.user_ids.is_empty());
    });
}

#[test]
fn the_runtime_hears_of_a_resize_and_its_refusal_holds_nothing_up() {
    undisturbed(|sim| {
        sim.decree("ResizeSandbox", "web", Fate::Fails("no"));
        sim.run("web | main cpu=100m");
        assert_eq!(sim.count("ResizeSandbox"), 0);
        sim.edit("web", "main cpu=200m");
        sim.pass(seconds(30));
        assert_eq!((sim.count("ResizeSandbox"), sim.count("ResizeContainer")), (1, 1));
    });
}

#[test]
fn a_change_of_one_config_map_refreshes_one_of_three_hundred_volumes() {
    undisturbed(|sim| {
        let volumes: String = (0..300).map(|number| format!(" volume=v{number}")).collect();
        sim.run(&format!("wide{volumes} | main"));
        for _ in 0..20 {
            sim.change_config_map("wide", "v7");
            sim.pass(seconds(1));
        }
        assert_eq!(sim.count("SetUpVolume"), 300 + 20);
    });
}

#[test]
fn a_container_starts_without_an_inspection_unless_its_creation_was_slow_or_it_runs_once() {
    for (pod, fate, starts) in [
        ("web | main", Fate::Normal, 1),
        ("web | main", Fate::Slow(seconds(1)), 0),
        ("web restart=Never | main", Fate::Normal, 0),
    ] {
        undisturbed(|sim| {
            sim.decree("CreateContainer", "web", fate);
            sim.create(pod);
            while sim.count("CreateContainer") == 0 {
                sim.pass(millis(1));
            }
            sim.decree("Inspect", "web", Fate::Delayed(seconds(3)));
            sim.pass(seconds(2));
            assert_eq!(sim.count("StartContainer"), starts, "{pod}");
            sim.shows("web", "Running, main/0 running");
        });
    }
}

#[test]
fn after_a_reboot_a_pod_is_reported_down_at_once_and_its_new_sandbox_only_with_its_container() {
    undisturbed(|sim| {
        sim.run("web | main");
        let before = sim.count("WriteStatus");
        sim.decree("RunSandbox", "web", Fate::Slow(seconds(2)));
        sim.reboot(seconds(0), seconds(0));
        sim.until(seconds(60), |sim| sim.condition("web", "Ready").is_some_and(|ready| ready.status == "False"));
        assert_eq!(sim.running("web"), [""; 0]);
        sim.shows("web", "Running, main/1 running ready");
        assert_eq!(sim.count("WriteStatus") - before, 2);
    });
}

#[test]
fn the_generation_of_a_deletion_is_reported_by_itself_only_if_the_stop_is_slow() {
    for (lingers, writes) in [(1, 1), (10, 2)] {
        undisturbed(|sim| {
            sim.run(&format!("web | main lingers={lingers}"));
            sim.pass(seconds(1));
            let before = sim.count("WriteStatus");
            sim.delete_object("web", Some(30));
            sim.shows("web", "gone");
            assert_eq!(sim.count("WriteStatus") - before, writes);
        });
    }
}
