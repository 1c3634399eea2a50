"""What the Node object says, and what the log says of it."""

import pytest

from kubelab.pods import Pods, container
from kubelab.tools import AGENT, REFERENCE, stays, until
from scenarios.test_drop_in import BRISK, start, swap


def advertise(node, resource):
    node.cluster.patch(f"/api/v1/nodes/{node.name}/status", {"status": {"capacity": {resource: "4"}}})
    until(lambda: node.object()["status"]["allocatable"][resource] == "4", "the added resource")


@pytest.mark.parametrize("old", [REFERENCE, AGENT], ids=["swap", "restart"])
def test_a_resource_that_a_controller_advertises_outlasts_the_agent(make_node, old):
    node = make_node(BRISK, agent=old)
    advertise(node, "lab.example/interface")
    node.flags.append("--max-pods=50")
    swap(node, AGENT)
    until(lambda: node.object()["status"]["capacity"]["pods"] == "50", "a status from the new agent")
    assert node.object()["status"]["allocatable"]["lab.example/interface"] == "4"


def test_a_cloud_node_that_is_told_only_the_address_family_reports_an_address(make_node):
    node = make_node(start=False)
    start(node, "--cloud-provider=external", "--node-ip=0.0.0.0")
    until(lambda: node.condition("Ready") == "True", "Ready")
    until(lambda: {"type": "InternalIP", "address": node.ip} in node.object()["status"]["addresses"], "an address", 15)


def test_a_node_that_was_ready_is_not_announced_again_after_a_swap(cluster, make_node):
    def announced(reason):
        events = cluster.get(f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={node.name}")
        return sum(event["count"] for event in events["items"] if event["reason"] == reason)

    node = make_node(BRISK, agent=REFERENCE)
    until(lambda: announced("NodeReady"), "the first announcement")
    node.flags.append("--max-pods=50")
    swap(node, AGENT)
    until(lambda: node.object()["status"]["capacity"]["pods"] == "50", "a status from the new agent")
    stays(lambda: announced("NodeReady") == 1, "one announcement", 4)


def test_the_log_says_why_the_node_turned_unready(node):
    before = len(node.log())
    node.remove_network_config()
    until(lambda: node.condition("Ready") == "False", "the node to turn unready")
    until(lambda: "NetworkPluginNotReady" in node.log()[before:], "the reason in the log", 10)


def test_a_pod_may_request_a_resource_that_a_controller_advertises_under_kubernetes_io(cluster, make_node):
    """As colocation schedulers do for reclaimed CPU."""
    node = make_node(BRISK)
    pods = Pods(cluster, node.name)
    advertise(node, "kubernetes.io/batch-cpu")
    amount = {"kubernetes.io/batch-cpu": "1"}
    pods.create("batch", container("true", resources={"requests": amount, "limits": amount}), restartPolicy="Never")
    status = pods.wait("batch", lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))["status"]
    assert status["phase"] == "Succeeded", status.get("message")
