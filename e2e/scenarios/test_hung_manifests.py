"""A source of static pods that never answers holds up nothing else."""

import socket

import pytest

from kubelab.faults import caught_up, container_id, install, static
from kubelab.keeletctl import findings
from kubelab.mounts import hung_mount, with_scratch
from kubelab.node import MANIFESTS
from kubelab.pods import Pods
from kubelab.tools import AGENT, HUB, REFERENCE, until

pytestmark = pytest.mark.skipif(AGENT == REFERENCE, reason="needs keelet's log and keeletctl")


def runs_and_cleans_up_a_pod(node, pods):
    pods.create("app")
    uid = pods.ready("app")["metadata"]["uid"]
    pods.delete("app")
    pods.gone("app")
    until(lambda: not node.leftovers(uid), "the pod's traces to go")


def test_a_hung_manifest_directory_stops_no_static_pod_and_no_api_pod(node, pods):
    name = install(node, static(pods, "etcd"))
    before = container_id(pods.ready(name))
    with hung_mount(node, MANIFESTS):
        node.restart_agent()
        runs_and_cleans_up_a_pod(node, pods)
        until(lambda: f"timed out waiting for {MANIFESTS}" in node.log(), "the cause in the log")
    node.sh(f"umount --lazy {MANIFESTS}")
    pods.ready(install(node, static(pods, "later")))
    assert container_id(pods.ready(name)) == before


def test_a_manifest_on_a_hung_mount_holds_up_no_other(node, pods):
    with hung_mount(node, "/var/silent"):
        node.sh(f"ln -s /var/silent/a.yaml {MANIFESTS}/a.yaml")
        pods.ready(install(node, static(pods, "web")))
        pods.ready(install(node, static(pods, "later")))


def test_a_silent_manifest_url_holds_up_no_other_source(make_node, cluster):
    with socket.create_server((HUB, 0)) as silent:
        node = make_node({"staticPodURL": f"http://{HUB}:{silent.getsockname()[1]}/pods"})
        pods = Pods(cluster, node.name)
        pods.ready(install(node, static(pods, "web")))
        runs_and_cleans_up_a_pod(node, pods)


def test_doctor_finishes_on_a_node_with_hung_mounts(node, pods):
    scratch = with_scratch(pods, "app")
    with hung_mount(node, f"{scratch}/silent"), hung_mount(node, MANIFESTS):
        assert findings(node, "manifests") == [("warning", f"{MANIFESTS}: timed out waiting for {MANIFESTS}")]
        caught_up(pods)
