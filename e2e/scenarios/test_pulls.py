"""Pulls that are slow, that wait for their turn, or whose secret was written long ago."""

import re
import time

import pytest

from kubelab.access import Metrics
from kubelab.pods import container, is_ready
from kubelab.pulls import pull_secret, queue_behind_a_slow_pull
from kubelab.registry import PASSWORD, USER
from kubelab.tools import until
from kubelab.workloads import status, waiting


def messages(pods, name, reason):
    return [event["message"] for event in pods.events(name) if event["reason"] == reason]


def pulled(pods, name):
    """Fails as soon as the image cannot be had."""
    state = status(pods.wait(name, lambda pod: is_ready(pod) or waiting("ImagePullBackOff")(pod)))["state"]
    assert "running" in state, state


def seconds(duration):
    unit = {"m": 60, "s": 1, "ms": 0.001, "µs": 1e-6}
    return sum(float(number) * unit[suffix] for number, suffix in re.findall(r"([\d.]+)(ms|µs|m|s)", duration))


def test_a_long_pull_gets_done_even_if_each_pod_that_wants_it_is_given_up_first(cluster, pods):
    """A notebook or CI service deletes a pod that has not started in time, and tries again."""
    image = cluster.registry.add("huge:1", {"model": b"weights"})
    cluster.registry.delay["huge"] = 10

    for name in ("first", "second", "third", "fourth", "fifth"):
        pods.create(name, container(image=image))
        until(lambda name=name: {"Pulling", "Pulled"} & {each["reason"] for each in pods.events(name)}, "the pull")
        time.sleep(6)
        if any(each["reason"] == "Pulled" for each in pods.events(name)):
            return
        pods.delete(name, grace=0)
        time.sleep(2)
    raise AssertionError("five pods in a row began the pull anew")


def test_pulled_event_tells_the_pull_from_the_wait_for_its_turn(cluster, pods):
    queue_behind_a_slow_pull(cluster, pods, 25)
    message = until(lambda: messages(pods, "second", "Pulled"), "the second pull", 85)[0]
    pulling, in_all = map(seconds, re.search(r" in (\S+) \((\S+) including waiting\)", message).groups())
    assert in_all - pulling > 3, message


def test_a_failed_pull_counts_as_a_container_that_did_not_start(node, pods):
    pods.create("p", container(image="registry.lab/absent:1"))
    until(lambda: any("ErrImagePull" in message for message in messages(pods, "p", "Failed")), "a failed pull")
    until(lambda: Metrics(node, "/metrics").sum("kubelet_started_containers_errors_total", code="ErrImagePull"),
          "the failure in the metrics", 10, 1)


def test_pull_secret_with_capitalised_keys_opens_a_private_repository(cluster, pods):
    """kubernetes/kubectl#571: kubectl 1.13 wrote the keys like this, and its secrets are still about."""
    login = {"Username": USER, "Password": PASSWORD, "Email": "nobody@example.invalid"}
    pods.create("p", container(image=cluster.registry.add("private/capitals:1")),
                imagePullSecrets=pull_secret(pods, "old", {"auths": {"registry.lab": login}}))
    pulled(pods, "p")


@pytest.mark.beyond("lets the abandoned pull keep its turn")
def test_a_pull_that_nobody_waits_for_gives_way_to_one_that_is_wanted(cluster, pods):
    queue_behind_a_slow_pull(cluster, pods, 600)
    pods.delete("first", grace=0)
    pods.ready("second")
