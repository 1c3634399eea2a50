use keelet_model::Source;

use super::*;

#[test]
fn static_pods_come_and_go_with_the_api_server_away() {
    crashing_everywhere(|sim| {
        sim.stop_api(seconds(10));
        sim.write_manifest("old | main");
        sim.write_manifest("etcd | main");
        sim.until(seconds(2), |sim| sim.runtime.processes().count() == 2);
        sim.delete("old");
        sim.until(seconds(2), |sim| sim.running("old").is_empty());
        sim.shows("etcd", "Running, main/0 running ready");
    });
}

#[test]
fn a_standalone_node_replaces_a_static_pod() {
    let mut setup = Setup::default();
    setup.settings.sources.remove(&Source::Api);
    crashing_everywhere_on(setup, |sim| {
        sim.write_manifest("etcd | old lingers=2");
        sim.until(seconds(2), |sim| sim.running("etcd") == ["old"]);
        sim.write_manifest("etcd | new");
        sim.until(seconds(5), |sim| sim.running("etcd") == ["new"]);
    });
}

#[test]
fn a_deleted_mirror_comes_back_and_its_pod_runs_on() {
    crashing_everywhere(|sim| {
        sim.write_manifest("etcd | main");
        sim.shows("etcd", "Running, main/0 running ready");
        sim.delete_object("etcd", None);
        sim.settle();
        assert_eq!(sim.status("etcd"), "Running, main/0 running ready");
    });
}

#[test]
fn a_static_pod_whose_past_is_lost_gets_a_mirror_that_can_show_it() {
    undisturbed(|sim| {
        sim.write_manifest("setup restart=OnFailure | main | once runs=3");
        sim.shows("setup", "Running, main/0 running ready, once/0 exit 0");
        sim.prune();
        sim.crash(millis(50));
        for uid in std::mem::take(&mut sim.host.pod_checkpoints).keys() {
            sim.referee.case(uid).checkpoint_lost = true;
        }
        sim.shows("setup", "Running, main/0 running ready, once/0 running ready");
    });
}

#[test]
fn an_init_container_of_which_nothing_is_left_is_reported_as_completed() {
    undisturbed(|sim| {
        sim.decree("WriteCheckpoint", "etcd", Fate::Fails("read-only file system"));
        sim.write_manifest("etcd | init runs=0 | main");
        sim.shows("etcd", "Running");
        sim.prune();
        sim.crash(millis(50));
        sim.pass(seconds(1));
        assert!(sim.status("etcd").starts_with("Running, init/0 exit 0"));
    });
}

#[test]
fn a_manifest_that_is_put_back_runs_again() {
    crashing_everywhere(|sim| {
        sim.write_manifest("etcd volume | main lingers=2");
        sim.shows("etcd", "Running, main/0 running ready");
        sim.delete("etcd");
        sim.pass(seconds(1));
        sim.write_manifest("etcd volume | main lingers=2");
        sim.pass(seconds(2));
        sim.settle();
        assert_eq!(sim.running("etcd"), ["main"]);
    });
}
