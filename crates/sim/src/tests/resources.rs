use keelet_model::{
    Quantity,
    eviction::{Amount, Signal, Threshold},
};

use super::*;
use crate::MIB;

#[test]
fn eviction_takes_pods_over_their_request_first_and_then_by_priority() {
    crashing_everywhere(|sim| {
        sim.create("modest | main memory=900Mi uses=800");
        sim.create("valued priority=10 | main uses=700");
        sim.create("greedy | main memory=100Mi uses=600");
        sim.run("vital critical | main uses=900");
        sim.use_memory(1000);
        sim.shows("greedy", "Failed, Evicted");
        sim.pass(seconds(3));
        assert_eq!(sim.runtime.processes().count(), 3);
        assert!(sim.node_is("MemoryPressure") || sim.agents > 1);
        sim.use_memory(1600);
        sim.shows("valued", "Failed, Evicted");
        assert_eq!(sim.running("modest"), ["main"]);
        sim.use_memory(4096);
        sim.shows("modest", "Failed, Evicted");
        sim.pass(seconds(3));
        assert_eq!(sim.running("vital"), ["main"]);
    });
}

#[test]
fn a_soft_threshold_must_last_and_gives_the_pod_time() {
    let mut setup = Setup::default();
    let (below, grace) = (Amount::Exact(Quantity::from_bytes(1000 * MIB)), Some(seconds(20)));
    setup.settings.eviction.thresholds.push(Threshold { signal: Signal::Memory, below, grace, minimum_reclaim: None });
    crashing_everywhere_on(setup, |sim| {
        sim.run("web | main uses=500 lingers=4");
        for used in [3000, 0, 3000] {
            sim.use_memory(used);
            sim.pass(seconds(15));
        }
        assert_eq!(sim.running("web"), ["main"]);
        sim.shows("web", "Failed, Evicted, main/0 exit 0");
    });
}

#[test]
fn a_pod_over_its_storage_limit_is_evicted() {
    crashing_everywhere(|sim| {
        sim.create("job restart=OnFailure | main storage=10Mi writes=20");
        sim.shows("job", "Failed, Evicted");
    });
}

#[test]
fn a_pod_that_has_done_its_work_is_not_evicted() {
    undisturbed(|sim| {
        sim.run("job restart=Never | side lingers=10 | main runs=1");
        sim.pass(seconds(2));
        sim.use_memory(4096);
        sim.shows("job", "Succeeded");
    });
}

#[test]
fn an_image_that_comes_into_use_during_a_listing_stays() {
    undisturbed(|sim| {
        sim.decree("ListImages", "", Fate::Slow(seconds(5)));
        sim.use_disk(8000);
        sim.crash(millis(50));
        sim.pass(seconds(1));
        sim.run("web | main");
        sim.pass(seconds(10));
        assert!(sim.runtime.images.contains_key("app"));
    });
}

#[test]
fn disk_pressure_costs_unused_images_before_pods() {
    crashing_everywhere(|sim| {
        sim.runtime.pull("unused");
        sim.run("web | main");
        sim.crash(seconds(1));
        sim.use_disk(8200);
        sim.pass(seconds(20));
        assert!(sim.runtime.images.keys().eq(["app", "pause"]));
        assert_eq!(sim.running("web"), ["main"]);
    });
}

#[test]
fn image_collection_stops_at_the_low_threshold() {
    crashing_everywhere(|sim| {
        for name in ["one", "two", "three"] {
            sim.runtime.pull(name);
        }
        sim.run("web | main");
        sim.use_disk(6000);
        sim.until(seconds(250), |sim| sim.runtime.images.len() == 4);
        sim.pass(seconds(70));
        assert_eq!(sim.runtime.images.len(), 4);
    });
}

#[test]
fn a_resize_is_applied_in_place_deferred_or_infeasible() {
    crashing_everywhere(|sim| {
        let pending = |sim: &Sim| sim.condition("web", "PodResizePending").and_then(|it| it.reason.clone());
        sim.run("web | main cpu=1");
        sim.run("other | main cpu=2");
        sim.edit("web", "main cpu=9");
        sim.until(seconds(2), |sim| pending(sim).as_deref() == Some("Infeasible"));
        sim.edit("web", "main cpu=3");
        sim.until(seconds(2), |sim| pending(sim).as_deref() == Some("Deferred"));
        sim.delete("other");
        sim.settle();
        assert_eq!((pending(sim), sim.status("web").as_str()), (None, "Running, main/0 running ready"));
    });
}

#[test]
fn a_resize_restarts_a_container_that_asks_for_it() {
    crashing_everywhere(|sim| {
        sim.run("web | main cpu=1 resize=RestartContainer");
        sim.pass(seconds(1));
        sim.edit("web", "main cpu=2");
        sim.shows("web", "Running, main/1 running ready");
        sim.pass(seconds(3));
        assert_eq!(sim.status("web"), "Running, main/1 running ready");
    });
}

#[test]
fn a_resize_whose_answer_was_lost_is_undone_when_the_spec_goes_back() {
    undisturbed(|sim| {
        sim.run("web | main cpu=1");
        sim.decree("ResizeContainer", "web", Fate::FailsAfterwards);
        sim.edit("web", "main cpu=2");
        sim.pass(millis(200));
        sim.edit("web", "main cpu=1");
    });
}

#[test]
fn a_critical_pod_preempts_no_more_than_it_must() {
    crashing_everywhere(|sim| {
        sim.run("small | main cpu=1");
        sim.run("large | main cpu=2500m lingers=2");
        sim.run("vital critical | main cpu=2");
        sim.shows("large", "Failed, Preempting");
        assert_eq!(sim.running("small"), ["main"]);
    });
}

#[test]
fn shutdown_stops_critical_pods_last_and_static_pods_come_back() {
    crashing_everywhere(|sim| {
        sim.write_manifest("etcd critical | main");
        sim.run("web | main lingers=3");
        sim.shows("etcd", "Running, main/0 running ready");
        let agents = sim.agents;
        sim.shut_down();
        sim.pass(seconds(2));
        // The machine goes down at once if the agent dies, since that ends its inhibition.
        if sim.shutting_down {
            assert!(sim.running("etcd") == ["main"] && !sim.node_is("Ready"));
            sim.shows("web", "Failed, Terminated");
        }
        sim.until(seconds(10), |sim| sim.agents > agents && sim.running("etcd") == ["main"]);
    });
}

#[test]
fn a_cancelled_shutdown_brings_static_pods_back() {
    undisturbed(|sim| {
        sim.write_manifest("proxy | main");
        sim.run("vital critical | main lingers=4");
        sim.shut_down();
        sim.shows("proxy", "Failed, Terminated");
        sim.cancel_shutdown();
        sim.shows("proxy", "Running, main/0 running ready");
    });
}

#[test]
fn shutdown_unmounts_volumes_before_it_stops_critical_pods() {
    undisturbed(|sim| {
        sim.run("driver critical | main");
        sim.run("app volume | main");
        sim.decree("TearDownVolumes", "app", Fate::Delayed(seconds(3)));
        sim.shut_down();
        sim.pass(seconds(2));
        assert_eq!((sim.running("app").len(), sim.running("driver").len()), (0, 1));
        sim.until(seconds(2), |sim| sim.running("driver").is_empty());
    });
}

#[test]
fn what_others_add_to_the_nodes_allocatable_is_admitted() {
    undisturbed(|sim| {
        let allocatable = [("cpu".to_owned(), Quantity::from_units(8))].into();
        let node = keelet_model::node::NodeObject { uid: "node".into(), allocatable, ..Default::default() };
        sim.tell(keelet_core::Input::Node(Box::new(node)));
        sim.run("large | main cpu=6");
    });
}

#[test]
fn a_memory_limit_is_lowered_only_once_the_container_fits_it() {
    let limit = |sim: &Sim| sim.runtime.containers[0].instance.resources.as_ref().unwrap().memory_limit_bytes / MIB;
    crashing_everywhere(|sim| {
        sim.run("web | main limit=128Mi uses=64");
        sim.settle();
        sim.edit("web", "main limit=16Mi");
        sim.until(seconds(20), |sim| {
            let message = sim.condition("web", "PodResizeInProgress").and_then(|it| it.message.as_deref());
            message.is_some_and(|it| it.contains("memory limit (16777216) below current usage (67108864)"))
        });
        sim.pass(seconds(30));
        assert_eq!((limit(sim), sim.count("ResizeContainer")), (128, 0));
        sim.runtime.containers[0].program.memory = 8 * MIB;
        sim.until(seconds(15), |sim| limit(sim) == 16 && sim.condition("web", "PodResizeInProgress").is_none());
    });
}

#[test]
fn a_running_init_container_is_resized_in_place() {
    crashing_everywhere(|sim| {
        sim.create("web | init cpu=500m runs=30 | main");
        sim.shows("web", "Pending, init/0 running");
        sim.edit("web", "init cpu=2");
        sim.until(seconds(10), |sim| {
            let status = items(&sim.api.named("web").unwrap().status.init_container_statuses)[0].clone();
            let applied = status.resources.and_then(|resources| resources.requests);
            applied.is_some_and(|requests| requests["cpu"].0 == "2")
        });
        sim.shows("web", "Running, init/0 exit 0 ready, main/0 running");
    });
}

#[test]
fn a_pod_level_resize_reaches_the_containers_that_inherit_the_limit() {
    let limits = |sim: &Sim| -> Vec<_> {
        let applied = sim.runtime.processes().filter_map(|each| each.instance.resources.as_ref());
        applied.map(|applied| applied.memory_limit_bytes / MIB).collect()
    };
    let reported =
        |sim: &Sim| Some(sim.api.named("web")?.status.resources.as_ref()?.limits.as_ref()?["memory"].0.clone());
    let mut setup = Setup::default();
    setup.settings.pod_level_status = true;
    crashing_everywhere_on(setup, |sim| {
        sim.run("web limit=256Mi | main uses=100 | more limit=32Mi");
        sim.edit("web", "pod limit=512Mi");
        sim.until(seconds(10), |sim| limits(sim) == [512, 32] && reported(sim).as_deref() == Some("512Mi"));

        sim.edit("web", "pod limit=99Gi");
        sim.until(seconds(10), |sim| sim.condition("web", "PodResizePending").is_some());
        sim.edit("web", "pod limit=64Mi");
        sim.pass(seconds(20));
        assert_eq!(limits(sim), [512, 32], "main uses more than the new limit");

        sim.edit("web", "pod limit=128Mi");
        sim.until(seconds(30), |sim| limits(sim) == [128, 32] && reported(sim).as_deref() == Some("128Mi"));
        assert_eq!(sim.status("web"), "Running, main/0 running ready, more/0 running ready");
    });
}
