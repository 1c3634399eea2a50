//! An image that is on the node is lent only to a pod whose login has pulled it.

use keelet_model::pull_access::Verification;

use super::*;

fn verifying() -> Setup {
    let mut setup = Setup::default();
    setup.settings.images.verification = Some(Verification::UnlessPreloaded);
    setup
}

#[test]
fn a_pod_without_a_login_finds_no_private_image() {
    crashing_everywhere_on(verifying(), |sim| {
        sim.run("owner secret=a | main image=private");
        sim.create("never | main image=private pull=Never");
        sim.create("pulls | main image=private");
        sim.shows("never", "Pending, main/0 ErrImageNeverPull");
        sim.shows("pulls", "Pending, main/0 ImagePullBackOff");
        sim.delete("never");
        sim.delete("pulls");
    });
}

#[test]
fn a_login_that_has_pulled_the_image_needs_no_registry() {
    crashing_everywhere_on(verifying(), |sim| {
        sim.run("owner secret=a | main image=private");
        sim.decree("PullImage", "twin", Fate::Fails("the registry is down"));
        sim.run("twin secret=a | main image=private");
        sim.create("waits secret=b | main image=private pull=Never");
        sim.shows("waits", "Pending, main/0 ErrImageNeverPull");
        sim.run("other secret=b | main image=private");
        sim.shows("waits", "Running");
    });
}

#[test]
fn a_container_restarts_on_its_private_image_without_reading_its_secret() {
    crashing_everywhere_on(verifying(), |sim| {
        sim.run("owner secret=a | main image=private");
        sim.decree("FindLogins", "owner", Fate::Fails("the API server is away"));
        sim.kill_process("owner");
        sim.shows("owner", "Running, main/1 running");
    });
}
