//! Images are pulled ahead of their containers' turn, and that changes nothing but the time.

use super::*;

fn with_parallel_pulls(parallel_pulls: usize, script: impl Fn(&mut Sim)) {
    let mut setup = Setup::default();
    setup.settings.images.parallel_pulls = parallel_pulls;
    play(&setup, None, &script);
}

#[test]
fn a_pods_images_are_pulled_while_its_sandbox_is_made_as_many_as_may_be_at_once() {
    for (parallel_pulls, expected) in [(1, 1), (2, 2), (usize::MAX, 3)] {
        with_parallel_pulls(parallel_pulls, |sim| {
            sim.decree("RunSandbox", "web", Fate::Slow(seconds(3)));
            sim.create("web | init image=a runs=1 | side image=b | main image=a | worker image=c");
            sim.pass(seconds(2));
            assert_eq!((sim.count("PullImage"), sim.count("CreateContainer")), (expected, 0));
            sim.shows("web", "Running");
            sim.until(seconds(10), |sim| sim.running("web").len() == 3);
            assert_eq!(sim.count("PullImage"), 3);
        });
    }
}

#[test]
fn a_pull_that_fails_during_an_init_container_does_not_show_and_is_tried_again_at_once_after_it() {
    with_parallel_pulls(usize::MAX, |sim| {
        sim.decree("PullImage", "web", Fate::Fails("the registry is down"));
        sim.create("web | init runs=5 | main image=other");
        sim.pass(seconds(4));
        assert_eq!(sim.count("PullImage"), 1);
        assert!(sim.status("web").contains("main/0 PodInitializing"), "{}", sim.status("web"));
        sim.decree("PullImage", "web", Fate::Normal);
        sim.until(seconds(3), |sim| sim.running("web") == ["main"]);
    });
}

#[test]
fn a_failed_pull_of_a_first_container_counts_towards_its_back_off() {
    with_parallel_pulls(usize::MAX, |sim| {
        sim.decree("RunSandbox", "web", Fate::Slow(seconds(1)));
        sim.decree("PullImage", "web", Fate::Fails("the registry is down"));
        sim.create("web | main image=other");
        sim.shows("web", "Pending, main/0 ImagePullBackOff");
        assert_eq!(sim.count("PullImage"), 1);
        sim.delete("web");
    });
}

#[test]
fn a_tag_is_resolved_again_after_a_long_init_container() {
    for (init, pulls) in [(5, 1), (60, 2)] {
        with_parallel_pulls(usize::MAX, |sim| {
            sim.create(&format!("web | init runs={init} | main image=other pull=Always"));
            sim.shows("web", "Running");
            assert_eq!(sim.count("PullImage"), pulls);
        });
    }
}
