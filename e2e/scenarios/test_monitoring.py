"""What dashboards, alerts and autoscalers read of a node."""

import pytest

from kubelab.access import Metrics, read_json
from kubelab.mounts import hung_mount
from kubelab.pods import IDLE, container
from kubelab.tools import BIN, until
from kubelab.workloads import boot

RENAMING = r"""#!/bin/sh
for word; do
  [ "$last" != --bundle ] || sed -Ei 's|("cgroupsPath":"[^"]*/)([0-9a-f]{12})[0-9a-f]+|\1vm_\2|' "$word/config.json"
  last=$word
done
"""


@pytest.mark.containerd
def test_usage_is_reported_for_a_container_that_only_the_runtime_can_measure(cluster, make_node):
    """A runtime that puts pods in virtual machines has no cgroup on the node under a container's id."""
    node = make_node(start=False)
    node.write("/etc/containerd/oci", RENAMING + f'exec {BIN}/runc "$@"\n')
    node.sh(f"chmod +x /etc/containerd/oci; sed -i 's|{BIN}/runc|/etc/containerd/oci|' /etc/containerd/config.toml")
    pods = boot(node)
    pods.create("app")
    pods.ready("app")

    def is_measured():
        lines = cluster.get(f"/api/v1/nodes/{node.name}/proxy/metrics/resource").splitlines()
        return any(line.startswith("container_memory_working_set_bytes") and 'pod="app"' in line for line in lines)

    until(is_measured, "the container's memory in /metrics/resource", 30)


def test_a_pods_traffic_is_found_by_queries_that_ask_for_an_image(node, pods):
    pods.create("p")
    pods.ready("p")
    series = until(lambda: Metrics(node, "/metrics/cadvisor").select("container_network_receive_bytes_total", pod="p"),
                   "the pod's network series", every=2)
    assert all(sample.labels.get("image") for sample in series), series


@pytest.mark.beyond("it measures every pod's logs in one pass")
def test_a_log_directory_that_hangs_costs_only_its_own_pods_log_figures(node, pods):
    pods.create("hung")
    pods.create("bystander", container(f"echo hello; {IDLE}"))
    uid = pods.ready("hung")["metadata"]["uid"]
    pods.ready("bystander")
    with hung_mount(node, f"/var/log/pods/{pods.namespace}_hung_{uid}"):
        for _ in range(2):
            figures = {pod["podRef"]["name"]: pod["containers"][0] for pod in read_json(node, "/stats/summary")["pods"]}
            assert figures["bystander"]["logs"]["usedBytes"] and figures["hung"]["memory"]["workingSetBytes"]
        assert Metrics(node, "/metrics").one("kubelet_container_log_filesystem_used_bytes").labels["pod"] == "bystander"
