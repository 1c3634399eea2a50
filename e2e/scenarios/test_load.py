"""Pods that are larger, or write or fork faster, than a node likes."""

import json
from pathlib import Path

import pytest

from kubelab.cri import Relay
from kubelab.node import CONFIG
from kubelab.pods import Pods, container
from kubelab.tools import until
from kubelab.workloads import boot
from scenarios.test_resources import FAILS_ON_TERM, WATCHFUL, follow, log_folder, priority, untouched


@pytest.mark.not_on("docker", "Docker rotates its logs itself")
def test_following_a_busy_log_loses_no_line_across_rotations(cluster, make_node):
    node = make_node({"containerLogMaxSize": "100Ki", "containerLogMaxFiles": 50, "containerLogMonitorInterval": "3s"})
    pods, lines = Pods(cluster, node.name), 100_000
    write = f"for n in $(seq 0 500 {lines - 1}); do seq $n $((n + 499)); usleep 70000; done"
    pods.create("busy", container(f"echo start; until [ -e /go ]; do sleep 0.1; done; {write}"), restartPolicy="Never")
    folder = log_folder(node, pods.ready("busy"))
    with follow(pods, "busy") as follower:
        assert follower.stdout.readline() == "start\n"
        pods.exec("busy", "touch /go")
        seen = follower.stdout.read().split()
    assert len(list(folder.iterdir())) >= 3, "too few rotations to judge by"
    assert next((n for n, line in enumerate(seen) if line != str(n)), len(seen)) == len(seen) == lines
    assert follower.returncode == 0


def test_pid_pressure_evicts_a_forking_pod_and_spares_one_of_higher_priority(cluster, make_node):
    """PIDs are counted for the whole kernel, so the margin leaves room for whatever else starts meanwhile."""
    margin = 1500
    node = make_node(start=False)
    most = min(map(int, node.sh("cat /proc/sys/kernel/{pid_max,threads-max}").split()))
    used = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    config = json.loads(node.path(CONFIG).read_text())
    node.write(CONFIG, config | WATCHFUL | {"evictionHard": {"pid.available": str(most - used - margin)}})
    pods = boot(node)
    pods.create("modest", priorityClassName=priority(cluster, 1000))
    pods.ready("modest")
    pods.create("forker", container(f"for n in $(seq {2 * margin}); do sleep 600 & done; {FAILS_ON_TERM}"))
    status = pods.phase("forker", "Failed", 90)["status"]
    assert status["reason"] == "Evicted" and "pids" in status["message"]
    until(lambda: node.condition("PIDPressure") == "True", "PIDPressure")
    until(lambda: node.condition("PIDPressure") == "False", "the pressure's end")
    assert untouched(pods, "modest")


@pytest.mark.slow
def test_deleting_a_pod_of_a_hundred_containers_costs_few_calls_for_each(make_node):
    """Reading every container after each one's exit would take 5,000 calls. Signalling all at once hangs the shim."""
    node = make_node(start=False)
    relay = Relay(node)
    pods = boot(node)
    pods.create("wide", *(container(name=f"c{number}") for number in range(100)))
    uid = pods.ready("wide", 300)["metadata"]["uid"]
    before = len(relay.calls)
    pods.delete("wide")
    pods.gone("wide", 120)
    until(lambda: not node.leftovers(uid), "nothing left", 120)
    assert relay.calls[before:].count("ContainerStatus") < 1000
