"""No pod is evicted on ignorance or before cleaning, and a hung mount shields no other pod."""

import time

import pytest

from kubelab.access import read_json
from kubelab.cri import Relay
from kubelab.disks import MI, free_mebibytes, leave_free
from kubelab.mounts import hung_mount, with_scratch
from kubelab.pods import IDLE, Pods, container, is_ready
from kubelab.tools import until
from kubelab.workloads import boot

WATCHFUL = {"nodeStatusUpdateFrequency": "2s", "volumeStatsAggPeriod": "2s", "evictionPressureTransitionPeriod": "5s"}
TIGHT = {**WATCHFUL, "evictionHard": {"nodefs.available": "200Mi", "imagefs.available": "200Mi"}}


def layer_bytes(node, name):
    summary = node.cluster.get(f"/api/v1/nodes/{node.name}/proxy/stats/summary")
    return {pod["podRef"]["name"]: pod for pod in summary["pods"]}[name]["containers"][0]["rootfs"]["usedBytes"]


def evicted(pods):
    events = pods.cluster.get(f"{pods.base}/events")["items"]
    return {each["involvedObject"]["name"] for each in events if each["reason"] == "Evicted"}


def test_disk_pressure_removes_the_containers_of_finished_pods_before_any_running_pod(cluster, make_node):
    node = make_node(TIGHT, disk="1G")
    pods = Pods(cluster, node.name)
    pods.create("job", container("fallocate -l 300M /output"), restartPolicy="Never")
    pods.create("app")
    pods.phase("job", "Succeeded")
    pods.ready("app")

    leave_free(node, 150)
    until(lambda: free_mebibytes(node) > 400 or evicted(pods), "some remedy")
    assert not evicted(pods)
    until(lambda: node.condition("DiskPressure") == "False", "the pressure's end")
    assert is_ready(pods.get("app")) and pods.get("job")["status"]["phase"] == "Succeeded"


def test_disk_pressure_evicts_the_pod_that_fills_the_disk_even_if_the_runtime_is_slow_to_measure(make_node):
    node = make_node(TIGHT, disk="1G", start=False)
    relay = Relay(node)
    pods = boot(node)
    pods.create("hoarder", container(f"fallocate -l 300M /data; {IDLE}"))
    pods.create("tidy", container(f"seq 5000; {IDLE}"))
    pods.ready("tidy")
    until(lambda: layer_bytes(node, "hoarder") >= 300 * MI, "the hoarder's layer measured")

    relay.hooks["ListContainerStats"] = lambda _, forward, __: time.sleep(7) or forward()
    leave_free(node, 150)
    assert until(lambda: evicted(pods), "an eviction") == {"hoarder"}


def test_files_of_a_finished_init_container_do_not_count_against_the_limit_of_the_app(cluster, make_node):
    pods = Pods(cluster, make_node(WATCHFUL).name)
    limited = {"resources": {"limits": {"ephemeral-storage": "20Mi"}}}
    pods.create("unpacks", container(**limited), initContainers=[container("fallocate -l 40M /tmp/download", "fetch")])
    pods.ready("unpacks")
    pods.create("outgrows", container(f"sleep 12; fallocate -l 40M /data; {IDLE}", **limited))
    assert until(lambda: evicted(pods), "an eviction", 80) == {"outgrows"}


def test_hung_mount_in_one_pod_does_not_lift_the_storage_limits_of_another(cluster, make_node):
    node = make_node(WATCHFUL)
    pods = Pods(cluster, node.name)
    with_scratch(pods, "hoarder", sizeLimit="10Mi")
    with hung_mount(node, with_scratch(pods, "remote", sizeLimit="10Mi") + "/bucket"):
        pods.exec("hoarder", "fallocate -l 50M /scratch/data")
        assert pods.phase("hoarder", "Failed", 50)["status"]["reason"] == "Evicted"


def test_hung_mount_in_one_pod_does_not_stop_the_volume_figures_of_others(cluster, make_node):
    node, names = make_node(WATCHFUL), ["one", "two", "three"]
    pods = Pods(cluster, node.name)
    # The mount goes in the pod with the least UID, so that an agent that goes in order meets it first.
    (directory, _), *others = sorted((with_scratch(pods, name), name) for name in names)

    def grown():
        return {pod["podRef"]["name"] for pod in read_json(node, "/stats/summary")["pods"]
                if any(volume["usedBytes"] >= 2**20 for volume in pod.get("volume", []))}

    with hung_mount(node, f"{directory}/bucket"):
        for _, name in others:
            pods.exec(name, "fallocate -l 1M /scratch/data")
        until(lambda: grown() == {name for _, name in others}, "new figures for the other pods", 40)


@pytest.mark.beyond("takes the pod that it cannot measure for one that uses nothing, or waits for it")
def test_hung_mount_over_a_whole_volume_stops_neither_disk_eviction_nor_the_summary(cluster, make_node):
    node = make_node(TIGHT, disk="1G")
    pods = Pods(cluster, node.name)
    with_scratch(pods, "hoarder", f"fallocate -l 300M /scratch/data; {IDLE}")
    with hung_mount(node, with_scratch(pods, "remote")):
        for _ in range(2):
            assert {pod["podRef"]["name"] for pod in read_json(node, "/stats/summary")["pods"]} == {"hoarder", "remote"}
        leave_free(node, 150)
        assert until(lambda: evicted(pods), "an eviction", 90) == {"hoarder"}
