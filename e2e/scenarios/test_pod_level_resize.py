"""Resizing the resources of a pod as a whole."""

import pytest

from kubelab.faults import caught_up, container_id
from kubelab.pods import container
from kubelab.tools import AGENT, REFERENCE, until
from kubelab.workloads import condition, status

pytestmark = pytest.mark.since("1.36")
MI = 2**20


def size(cpu, memory):
    return {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": cpu, "memory": memory}}


def resize(pods, resources):
    pods.cluster.patch(f"{pods.base}/pods/app/resize", {"spec": {"resources": resources}})


def memory_limits(node, pod):
    """Those of the pod's cgroup, and of its containers."""
    names = [f"pod{pod['metadata']['uid']}", container_id(pod), container_id(pod, "own")]
    return [int(node.sh(f"find /sys/fs/cgroup -path '*{name}/memory.max' -o -path '*{name}/memory.limit_in_bytes'"
                        "| xargs cat")) // MI for name in names]


def test_the_pods_cgroup_and_the_containers_that_inherit_follow_and_outlast_a_swap(node, pods):
    pods.create("app", container(), container(name="own", resources={"limits": {"memory": "32Mi"}}),
                resources=size("500m", "128Mi"))
    before = pods.ready("app")
    assert before["status"]["allocatedResources"] == {"cpu": "100m", "memory": "64Mi"}
    for cpu, memory in (("1", 256), ("200m", 96)):
        wanted = size(cpu, f"{memory}Mi")
        resize(pods, wanted)
        pods.wait("app", lambda pod, wanted=wanted: pod["status"]["resources"]["limits"] == wanted["limits"])
        until(lambda memory=memory: memory_limits(node, before) == [memory, memory, 32], "the new limits")

    for node.agent in (REFERENCE, AGENT):
        node.restart_agent()
        caught_up(pods)
        after = pods.ready("app")
        assert memory_limits(node, before) == [96, 96, 32]
        assert [status(after, name)["restartCount"] for name in ("main", "own")] == [0, 0]


def test_a_pod_that_does_not_fit_waits_at_its_old_size_also_across_a_restart(node, pods):
    spare = int(node.object()["status"]["allocatable"]["cpu"]) * 1000 - 200
    pods.create("neighbour", container(resources={"requests": {"cpu": f"{spare}m"}}))
    pods.create("app", resources={"requests": {"cpu": "100m"}})
    pods.ready("neighbour")
    pods.ready("app")
    resize(pods, {"requests": {"cpu": "500m"}})
    pods.wait("app", lambda pod: condition(pod, "PodResizePending")["reason"] == "Deferred")
    node.restart_agent()
    caught_up(pods)
    assert pods.get("app")["status"]["allocatedResources"] == {"cpu": "100m"}
    pods.delete("neighbour")
    pods.wait("app", lambda pod: pod["status"]["allocatedResources"] == {"cpu": "500m"})
