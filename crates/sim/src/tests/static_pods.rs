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
