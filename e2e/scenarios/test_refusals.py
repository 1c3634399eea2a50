"""A pod that asks for what the node cannot give or enforce does not start, and its status says why."""

import pytest

from kubelab.cri import Runtime
from kubelab.pods import container
from kubelab.workloads import event


def refusal(node, pods, name):
    status = pods.phase(name, "Failed")["status"]
    assert name not in [sandbox.pod for sandbox in Runtime(node).sandboxes()]
    event(pods, name, status["reason"])
    return status["reason"], status["message"]


def test_apparmor_profile_is_refused_on_a_node_without_apparmor(node, pods):
    """A node's /sys has no securityfs, so it has no AppArmor even if its host does."""
    pods.create("confined", securityContext={"appArmorProfile": {"type": "Localhost", "localhostProfile": "strict"}})
    reason, message = refusal(node, pods, "confined")
    assert reason == "AppArmor" and "not enabled" in message
    assert pods.output("free", "echo ran", securityContext={"appArmorProfile": {"type": "Unconfined"}}) == "ran\n"


def test_hugepages_are_refused_on_a_node_that_has_none(node, pods):
    if node.object()["status"]["capacity"].get("hugepages-2Mi", "0") != "0":
        pytest.skip("this host has hugepages")
    pods.create("huge", container(resources={"limits": {"hugepages-2Mi": "4Mi", "memory": "32Mi"}}))
    reason, message = refusal(node, pods, "huge")
    assert reason == "OutOfhugepages-2Mi" and "requested: 4194304" in message
