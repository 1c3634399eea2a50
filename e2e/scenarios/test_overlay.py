"""Two nodes whose pod network is Weave Net, run as a DaemonSet: the network that a pod needs is itself a pod.

KUBELAB_WEAVE names a directory with the files of Weave's `weave-kube` image: see PROGRAMS and SCRIPTS.
"""

import os
from pathlib import Path

import pytest

from kubelab.faults import container_id
from kubelab.pods import IDLE, Pods, container, is_ready, manifest
from kubelab.registry import with_libraries
from kubelab.tools import AGENT, HUB, REFERENCE, TOOLS, stays, until
from kubelab.workloads import mount, running

WEAVE = Path(os.environ.get("KUBELAB_WEAVE", "/nonexistent"))
PROGRAMS, SCRIPTS = ["weaver", "weaveutil", "kube-utils"], ["weave", "init.sh", "launch.sh"]
SERVE = f"hostname >/tmp/index.html; httpd -h /tmp; {IDLE}"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900),
              pytest.mark.skipif(not WEAVE.is_dir(), reason="needs Weave Net in KUBELAB_WEAVE")]


def publish_image(cluster):
    extensions = list(Path("/usr/lib").glob("*/xtables/*.so"))
    tools = ["/usr/bin/curl", "/usr/bin/ip", "/usr/sbin/ipset", "/usr/sbin/conntrack", "/usr/sbin/iptables"]
    return cluster.registry.add("weave-kube:1", {
        **with_libraries(*map(Path, tools), WEAVE / "weaver", *extensions),
        **{str(path.relative_to("/")): path for path in extensions},
        **{f"home/weave/{name}": WEAVE / name for name in PROGRAMS + SCRIPTS},
        "usr/bin/weaveutil": WEAVE / "weaveutil",
    }, Env=["PATH=/usr/local/bin:/usr/bin:/bin"])


def install_weave(pods):
    settings = {"INIT_CONTAINER": "true", "EXPECT_NPC": "0", "WEAVE_NO_FASTDP": "1", "CHECKPOINT_DISABLE": "1",
                "IPTABLES_BACKEND": "legacy", "KUBERNETES_SERVICE_HOST": HUB, "KUBERNETES_SERVICE_PORT": "6443"}
    paths = {"/weavedb": "/var/lib/weave", "/host/opt/cni/bin": "/var/cni", "/host/etc": "/etc"}
    common = {
        "image": publish_image(pods.cluster), "securityContext": {"privileged": True},
        "env": [*({"name": name, "value": value} for name, value in settings.items()),
                {"name": "HOSTNAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "volumeMounts": [mount(f"v{number}", path) for number, path in enumerate(paths)]}
    probe = {"httpGet": {"host": "127.0.0.1", "port": 6784, "path": "/status"}, "periodSeconds": 1}
    pod = manifest(
        "weave", container("exec /home/weave/launch.sh", readinessProbe=probe, **common),
        initContainers=[container("exec /home/weave/init.sh", "init", **common)], hostNetwork=True,
        terminationGracePeriodSeconds=1, tolerations=[{"operator": "Exists"}], nodeSelector={"weave": "on"},
        volumes=[{"name": f"v{number}", "hostPath": {"path": path}} for number, path in enumerate(paths.values())])
    pods.cluster.request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", {
        "metadata": {"name": pods.namespace}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": pods.namespace}]})
    pods.cluster.request("POST", f"/apis/apps/v1/namespaces/{pods.namespace}/daemonsets", {
        "metadata": {"name": "weave"}, "spec": {"selector": {"matchLabels": {"app": "weave"}}, "template": {
            "metadata": {"labels": {"app": "weave"}}, "spec": pod["spec"]}}})


def boot(node):
    """Weave installs its plugin beside the lab's, which all nodes share."""
    node.sh(f"mkdir -p /var/cni; cp -an {TOOLS}/cni/. /var/cni; mount --bind /var/cni {TOOLS}/cni")
    node.start_runtime()
    node.start_agent()


def run_weave(node, state):
    node.cluster.patch(f"/api/v1/nodes/{node.name}", {"metadata": {"labels": {"weave": state}}})


def test_pods_reach_each_other_over_weave_through_a_swap_its_outage_and_a_reboot(cluster, make_node):
    near, far = nodes = [make_node(agent=REFERENCE, start=False) for _ in range(2)]
    for node in nodes:
        node.sh("rm /etc/cni/net.d/*")
        boot(node)
        until(lambda node=node: node.condition("Ready") == "False", "a node with no network")
        run_weave(node, "on")
    far.stop("agent")
    far.agent = AGENT
    far.start_agent()
    pods = Pods(cluster, near.name)

    def serve(name, node):
        pods.create(name, container(SERVE), nodeName=node.name)

    def reach(name):
        address = pods.ready(name, 180)["status"]["podIP"]
        assert address.startswith(("10.3", "10.4"))
        until(lambda: pods.exec("near", f"timeout 2 wget -qO- {address} || true") == f"{name}\n", f"{name} answering")

    def routers(node):
        return [pod for pod in cluster.get(f"{pods.base}/pods?labelSelector=app%3Dweave")["items"]
                if pod["spec"].get("nodeName") == node.name]

    serve("near", near)
    serve("far", far)
    install_weave(pods)
    before = container_id(pods.ready("near", 180))
    reach("far")

    near.stop("agent")
    near.agent = AGENT
    near.start_agent()
    serve("doomed", far)
    reach("doomed")
    assert container_id(pods.ready("near")) == before

    # Without Weave, a sandbox can be neither made nor taken down.
    run_weave(far, "off")
    until(lambda: not routers(far), "Weave gone from the node")
    uid = pods.get("doomed")["metadata"]["uid"]
    pods.delete("doomed")
    serve("late", far)
    stays(lambda: not is_ready(pods.get("late")) and far.condition("Ready") == "True", "a pod waiting for Weave", 10)
    run_weave(far, "on")
    reach("late")
    pods.gone("doomed", 180)
    until(lambda: not far.leftovers(uid), "nothing left of the deleted pod", 180)

    far.power_off()
    far.power_on()
    boot(far)
    pods.wait("far", running(1), 180)
    reach("far")
