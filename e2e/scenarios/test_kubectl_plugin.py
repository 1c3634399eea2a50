"""`kubectl keelet`, which needs no login on the node."""

import json
import subprocess

import pytest

from kubelab.pods import Pods, container
from kubelab.pulls import queue_behind_a_slow_pull
from kubelab.tools import AGENT, BIN, REFERENCE, until
from kubelab.workloads import mount

pytestmark = pytest.mark.extension
RBAC = "/apis/rbac.authorization.k8s.io/v1"
LACKS_SETTINGS = {"volumes": [{"name": "settings", "configMap": {"name": "web-settings"}}]}


@pytest.fixture
def keelet(cluster, tmp_path):
    (tmp_path / "kubectl-keelet").symlink_to(AGENT.with_name("keeletctl"))

    def run(*args):
        variables = {"PATH": f"{BIN}:{tmp_path}", "HOME": str(tmp_path), "KUBECONFIG": str(cluster.admin)}
        return subprocess.run([f"{BIN}/kubectl", "keelet", *args], env=variables, stdin=subprocess.DEVNULL,
                              capture_output=True, text=True, timeout=60)

    return run


def developer(pods):
    """The flags of a user who may read this namespace's pods and their logs, and nothing else."""
    name, base = f"dev-{pods.namespace}", f"{RBAC}/namespaces/{pods.namespace}"
    pods.cluster.request("POST", f"{base}/roles", {"metadata": {"name": name}, "rules": [
        {"apiGroups": [""], "resources": ["pods", "pods/log"], "verbs": ["get", "list"]}]})
    pods.cluster.request("POST", f"{base}/rolebindings", {
        "metadata": {"name": name}, "roleRef": {"kind": "Role", "name": name},
        "subjects": [{"kind": "User", "name": name}]})
    return ["--as", name]


def answer(keelet, wanted, *args):
    def check():
        done = keelet(*args)
        if wanted not in done.stdout:
            raise LookupError(done.stdout + done.stderr)
        return done.stdout

    return until(check, f"an answer with {wanted!r}")


def test_a_user_of_one_namespace_can_explain_its_pod_and_no_other(cluster, node, pods, keelet):
    others, user = Pods(cluster, node.name), developer(pods)
    pods.create("web", container(volumeMounts=[mount("settings")]), **LACKS_SETTINGS)
    others.create("ledger")
    others.ready("ledger")
    answer(keelet, 'configmap "web-settings" not found', "explain", "web", "-n", pods.namespace, *user)
    listed = json.loads(keelet("pods", "-n", pods.namespace, "-o", "json", *user).stdout)
    assert [(pod["name"], pod["waitingFor"][0]["kind"]) for pod in listed] == [("web", "Volume")]

    for forbidden in (["explain", f"{others.namespace}/ledger"], ["pods", "-A"], ["node", node.name]):
        done = keelet(*forbidden, *user)
        assert (done.returncode, done.stdout) == (1, "") and "orbidden" in done.stderr, done
    answer(keelet, "Running", "explain", f"{others.namespace}/ledger")
    answer(keelet, "Ready=true", "node", node.name)


def test_a_pods_owner_learns_nothing_of_the_pods_in_its_way(cluster, node, pods, keelet):
    port = [{"containerPort": 80, "hostPort": 8099}]
    others = Pods(cluster, node.name)
    others.create("ledger", container(ports=port))
    others.ready("ledger")
    pods.create("web", container(ports=port))
    assert "ledger" not in answer(keelet, "NodePorts", "explain", f"{pods.namespace}/web", "-o", "json")
    queue_behind_a_slow_pull(cluster, pods, 600)
    assert "behind" not in answer(keelet, "its turn to pull", "explain", f"{pods.namespace}/second", "-o", "json")


def test_a_pod_that_keelet_does_not_have_gets_an_error_that_says_so(cluster, make_node, keelet):
    pods = Pods(cluster, make_node(agent=REFERENCE).name)
    pods.create("elsewhere")
    pods.create("nowhere", nodeName=None, nodeSelector={"no": "such"})
    pods.ready("elsewhere")
    assert "not keelet's" in keelet("explain", f"{pods.namespace}/elsewhere").stderr
    assert "has no node yet" in keelet("explain", f"{pods.namespace}/nowhere").stderr
