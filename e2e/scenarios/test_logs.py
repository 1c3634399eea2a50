"""Logs that nobody reads, or that come faster than they can be kept: a container's, and the agent's own."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from kubelab.access import Metrics
from kubelab.pods import IDLE, Pods, container, is_ready
from kubelab.tools import until
from kubelab.workloads import mount

LONG_NAME = ".".join(["a-very-long-generated-name-" + "x" * 33] * 4)


def renewed_at(node):
    lease = node.cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node.name}")
    return lease["spec"]["renewTime"]


@pytest.mark.not_on("docker", "Docker rotates its logs itself")
def test_follower_that_stops_reading_does_not_keep_rotated_logs_on_the_disk(cluster, make_node):
    node = make_node({"containerLogMaxSize": "1Mi", "containerLogMaxFiles": 3, "containerLogMonitorInterval": "3s"})
    pods = Pods(cluster, node.name)
    write = "for n in $(seq 60); do cat /chunk; usleep 200000; done; echo done >/dev/termination-log"
    prepare = f"yes {'x' * 9999} | head -n 120 >/chunk; echo start; until [ -e /go ]; do sleep 0.2; done"
    pods.create("chatty", container(f"{prepare}; {write}; {IDLE}"))
    pods.ready("chatty")

    def unaccounted_mebibytes():
        """Space that is in use, and that no file under /var/log explains."""
        used, logs = node.sh("df -m --output=used /var | tail -1; du -sm /var/log 2>/dev/null | cut -f1").split()
        return int(used) - int(logs)

    command = cluster.kubectl_command("-n", pods.namespace, "logs", "-f", "chatty")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            follower.stdout.readline()
            before = unaccounted_mebibytes()
            pods.exec("chatty", "touch /go")
            until(lambda: pods.exec("chatty", "cat /dev/termination-log"), "the end of the output", 90, 2)
            assert unaccounted_mebibytes() - before < 25
        finally:
            follower.kill()


def test_lease_is_renewed_while_nobody_reads_the_agents_log(make_node):
    node = make_node({"nodeLeaseDurationSeconds": 8}, start=False)
    node.sh("mkfifo /run/journal")
    node.start_runtime()
    node.spawn("journal", "cat", "/run/journal")
    node.spawn("agent", "sh", "-c", 'exec "$@" 2>/run/journal', "sh", str(node.agent), *node.flags)
    node.wait_ready()
    pods = Pods(node.cluster, node.name)
    node.send("journal", signal.SIGSTOP)
    pipe = os.open(node.path("/run/journal"), os.O_WRONLY | os.O_NONBLOCK)
    try:
        with contextlib.suppress(BlockingIOError):
            while os.write(pipe, b"\n"):
                pass
        volumes = [{"name": "absent", "configMap": {"name": "absent"}}]
        pods.create("complainer", container(volumeMounts=[mount("absent")]), volumes=volumes)
        time.sleep(8)
        last = renewed_at(node)
        until(lambda: renewed_at(node) != last, "a renewal", 20)
    finally:
        os.close(pipe)
        node.send("journal", signal.SIGCONT)


@pytest.mark.beyond("the name of the pod's log directory is too long for the filesystem")
def test_pod_with_the_longest_of_names_runs(pods):
    """kubernetes/kubernetes#91410"""
    pods.create(LONG_NAME, container(f"echo hello; {IDLE}"))
    pods.ready(LONG_NAME, 30)
    until(lambda: pods.logs(LONG_NAME) == "hello\n", "its log")


def test_pod_with_the_longest_of_names_leaves_nothing_when_deleted(node, pods):
    """kubernetes/kubernetes#104288"""
    uid = pods.create(LONG_NAME)["metadata"]["uid"]
    until(lambda: is_ready(pods.get(LONG_NAME)) or pods.events(LONG_NAME), "the agent's first attempt")
    pods.delete(LONG_NAME)
    pods.gone(LONG_NAME, 45)
    until(lambda: not node.leftovers(uid), "nothing left", 30)


@pytest.mark.beyond("counts nothing that rotation deletes")
@pytest.mark.not_on("docker", "Docker rotates its logs itself")
def test_logs_that_are_deleted_before_collectors_had_their_time_are_counted(cluster, make_node):
    node = make_node({"containerLogMaxSize": "100Ki", "containerLogMaxFiles": 2})
    Pods(cluster, node.name).create("chatty", container("while :; do seq 10000; usleep 200000; done"))
    until(lambda: Metrics(node, "/metrics").sum("keelet_container_log_dropped_bytes_total"), "the loss in the metrics")
    until(lambda: "raise containerLogMaxSize" in node.log(), "the loss in the log")
