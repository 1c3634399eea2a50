"""Nodes and pods with IPv6 addresses, beside IPv4 ones or alone."""

import pytest

from kubelab.pods import IDLE, container
from kubelab.workloads import boot

NODE_V6, PODS_V6 = "fd00:99::2", "fd00:244::"
SERVE = "mkdir /www; echo up >/www/up; httpd -h /www; " + IDLE


@pytest.fixture
def start(make_node):
    """Takes the pods' address families. The node has both, IPv4 first."""

    def make(*families):
        node = make_node(start=False)
        node.sh(f"sysctl -qw net.ipv6.conf.default.accept_dad=0; ip addr add {NODE_V6}/64 dev eth0 nodad")
        subnets = {4: f"10.244.{node.number}.0/24", 6: f"{PODS_V6}/64"}
        node.write("/etc/cni/net.d/10-lab.conflist", {"cniVersion": "1.0.0", "name": "lab", "plugins": [
            {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True,
             "ipam": {"type": "host-local", "ranges": [[{"subnet": subnets[family]}] for family in families]}}]})
        node.flags.append(f"--node-ip={node.ip},{NODE_V6}")
        return node, boot(node)

    return make


def addresses(pod, field):
    return [entry["ip"] for entry in pod["status"][field]]


def test_dual_stack_pod_has_both_addresses_in_the_nodes_order(start):
    node, pods = start(6, 4)
    env = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"status.{name}"}}} for name in ("podIPs", "hostIPs")]
    pods.create("own", container(env=env))
    pods.create("shared", hostNetwork=True)
    pod = pods.ready("own")
    v4, v6 = addresses(pod, "podIPs")
    assert v4 == pod["status"]["podIP"] and v4.startswith("10.244.") and v6.startswith(PODS_V6)
    assert addresses(pod, "hostIPs") == addresses(pods.ready("shared"), "podIPs") == [node.ip, NODE_V6]
    assert pods.exec("own", "echo $podIPs $hostIPs").split() == [f"{v4},{v6}", f"{node.ip},{NODE_V6}"]
    assert {f"{v4}\town", f"{v6}\town"} <= set(pods.exec("own", "cat /etc/hosts").splitlines())
    internal = [entry["address"] for entry in node.object()["status"]["addresses"] if entry["type"] == "InternalIP"]
    assert internal == [node.ip, NODE_V6]


def test_ipv6_only_pod_is_probed_at_its_address(start):
    _, pods = start(6)
    pods.create("web", container(SERVE, startupProbe={"tcpSocket": {"port": 80}, "periodSeconds": 1,
                                                      "failureThreshold": 30},
                                 readinessProbe={"httpGet": {"path": "/up", "port": 80}, "periodSeconds": 1}))
    [address] = addresses(pods.ready("web"), "podIPs")
    assert address.startswith(PODS_V6)
    pods.exec("web", "rm /www/up")
    pods.wait("web", lambda pod: not pod["status"]["containerStatuses"][0]["ready"])
