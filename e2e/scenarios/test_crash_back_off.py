"""A pod's own crash back-off."""

import pytest

from kubelab.extensions import SETTINGS, opting_in
from kubelab.faults import boot
from kubelab.pods import container
from kubelab.workloads import event, status

pytestmark = pytest.mark.extension


def backs_off(delay):
    return lambda pod: status(pod)["state"]["waiting"]["message"].startswith(f"back-off {delay} ")


def test_each_pod_has_its_own_bounds_above_the_floor_and_keeps_them_across_a_restart_of_the_agent(make_node):
    node = make_node(start=False)
    node.write(SETTINGS, "crashBackOffFloor: 3s\n")
    pods = boot(node)
    pods.create("quick", container("exit 1"), metadata=opting_in(crash_back_off_max="1s"))
    pods.create("patient", container("exit 1"), metadata=opting_in(crash_back_off_initial="1h"))
    pods.create("wrong", container("exit 1"), metadata=opting_in(crash_back_off_max="5"))
    pods.wait("patient", backs_off("1h0m0s"))
    pods.wait("wrong", backs_off("20s"))
    assert "back-off-max is raised to this node's floor of 3s" in event(pods, "quick", "InvalidAnnotation")["message"]
    assert '"5" is not a duration' in event(pods, "wrong", "InvalidAnnotation")["message"]

    node.restart_agent()
    pods.wait("quick", lambda pod: status(pod)["restartCount"] >= 6 and backs_off("3s")(pod))
    assert status(pods.get("patient"))["restartCount"] == 1
    pods.cluster.patch(f"{pods.base}/pods/patient", {"metadata": opting_in(crash_back_off_initial="3s")})
    pods.wait("patient", lambda pod: status(pod)["restartCount"] >= 2)
