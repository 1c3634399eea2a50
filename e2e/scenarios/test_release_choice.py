"""One binary stands in for the kubelet of any release from 1.33 to 1.37."""

import json
import subprocess

import pytest

from kubelab import pki
from kubelab.cluster import AUDIT_LOG
from kubelab.faults import caught_up, container_id, install, static
from kubelab.keeletctl import findings
from kubelab.node import MANIFESTS
from kubelab.pods import IDLE, Pods, container, manifest
from kubelab.tools import AGENT, REFERENCE, sh, stays, until

SETTINGS = {"syncFrequency": "3s", "nodeStatusUpdateFrequency": "2s"}
GATES = dict.fromkeys(["KubeletCrashLoopBackOffMax", "KubeletEnsureSecretPulledImages", "ResourceHealthStatus"], True)
needs_keelet = pytest.mark.skipif(AGENT == REFERENCE, reason="a kubelet is of one release")


def be(node, release):
    node.write("/etc/keelet/release", f"{release}\n")
    node.restart_agent()


def reported(node):
    return node.object()["status"]["nodeInfo"]["kubeletVersion"]


@pytest.mark.parametrize("setting", [
    {"imagePullCredentialsVerificationPolicy": "NeverVerifyPreloadedImages"},
    {"crashLoopBackOff": {"maxContainerRestartPeriod": "30s"}},
    pytest.param({"featureGates": {"NodeDeclaredFeatures": True}}, marks=pytest.mark.beyond("1.34 lacks this gate")),
], ids=["pull-policy", "back-off", "gate"])
def test_the_agent_starts_with_a_setting_of_a_later_release(make_node, setting):
    assert make_node(SETTINGS | {"featureGates": GATES} | setting).condition("Ready") == "True"


def test_a_swap_from_the_reference_of_any_release_leaves_a_static_pod_running(make_node, cluster):
    """Says most when the lab's kubelet is not 1.34."""
    node = make_node(SETTINGS, agent=REFERENCE)
    pods, name = Pods(cluster, node.name), f"app-{node.name}"
    node.write(f"{MANIFESTS}/app.yaml", manifest("app", metadata={"namespace": pods.namespace}))
    before = container_id(pods.ready(name))
    node.stop("agent")
    node.sh("rm -f /etc/keelet/release")  # keelet is not told what it follows
    node.agent = AGENT
    node.start_agent()
    pods.output("after", "true")
    pods.output("later", "sleep 5")
    assert container_id(pods.ready(name)) == before


@needs_keelet
def test_a_static_pod_that_keelet_started_outlasts_the_way_back(make_node, cluster):
    node = make_node(SETTINGS)
    pods = Pods(cluster, node.name)
    name = install(node, static(pods, "app"))
    pods.create("app")
    before = [container_id(pods.ready(each)) for each in (name, "app")]
    node.agent = REFERENCE
    node.restart_agent()
    pods.output("later", "sleep 5")
    assert [container_id(pods.ready(each)) for each in (name, "app")] == before


@needs_keelet
def test_changing_the_release_restarts_no_static_pod_until_its_manifest_changes(make_node, cluster):
    node = make_node(SETTINGS)
    pods = Pods(cluster, node.name)
    name = install(node, static(pods, "app"))
    before = container_id(pods.ready(name))
    for release in ("1.33", "1.35", "1.37"):
        be(node, release)
        caught_up(pods)
        assert container_id(pods.ready(name)) == before, release
    install(node, static(pods, "app", container(f"true; {IDLE}")))
    until(lambda: container_id(pods.ready(name)) != before, "the edit to take effect")


@needs_keelet
def test_the_chosen_release_is_reported_but_never_one_newer_than_the_api_servers(make_node, cluster):
    node = make_node(SETTINGS)
    pods = Pods(cluster, node.name)
    assert node.sh(f"rm -f /etc/keelet/release; {AGENT} --version").startswith("Kubernetes v1.34.")
    be(node, "v1.33.4")
    assert node.sh(f"{AGENT} --version").startswith("Kubernetes v1.33.4+keelet")
    until(lambda: reported(node).startswith("v1.33.4+keelet"), "the Node's version")
    hear_probe = "timeout 60 nc -l -p 8080 -e sh -c 'grep -i -m1 ^user-agent >/proc/1/fd/1'"
    pods.create("probed", container(f"{hear_probe}; {IDLE}",
                                    readinessProbe={"httpGet": {"port": 8080}, "periodSeconds": 1}))
    until(lambda: "kube-probe/1.33" in pods.logs("probed"), "a probe's user agent")

    be(node, "1.37")
    server = cluster.get("/version")["gitVersion"].split("+")[0].split("-")[0]
    expected = "v1.37.0" if server.startswith("v1.37.") else server
    until(lambda: reported(node).startswith(f"{expected}+keelet"), "a version that the API server allows")


@needs_keelet
def test_a_status_that_an_older_api_server_cuts_down_is_not_written_again_and_again(make_node, cluster):
    node = make_node(SETTINGS | {"nodeStatusReportFrequency": "5m"})
    be(node, "1.37")
    pods = Pods(cluster, node.name)
    pods.create("app", container(resources={"limits": {"memory": "64Mi"}}))
    pods.ready("app")
    caught_up(pods)
    until(lambda: "busybox" in str(node.object()["status"].get("images")), "the pulled image in the Node's status")

    def writes():
        return AUDIT_LOG.read_text().count(f"{pods.base}/pods/app/status"), AUDIT_LOG.read_text().count(patches)

    patches = f"/api/v1/nodes/{node.name}/status"
    before = writes()
    stays(lambda: writes() == before, "no further write of a status", 8)


@needs_keelet
def test_doctor_names_both_releases(make_node, cluster):
    node = make_node(SETTINGS, agent=REFERENCE)
    kubelet, server = (text.split("v")[1].split("+")[0].split("-")[0].strip()
                       for text in (sh(f"{REFERENCE} --version"), cluster.get("/version")["gitVersion"]))
    passed = [message for level, message in findings(node, "releases") if level == "ok"]
    assert passed == [f"the kubelet is {kubelet}, and keelet would report {kubelet}", f"the API server is {server}"]


@needs_keelet
def test_doctor_checks_a_whole_cluster_from_outside(cluster):
    def survey(kubeconfig):
        done = subprocess.run([f"{AGENT}ctl", "doctor", "--cluster", "-o", "json"], capture_output=True, text=True,
                              env={"KUBECONFIG": str(kubeconfig)}, timeout=120)
        assert done.returncode == 1, done.stderr
        return "\n".join("{level} {check} {message}".format(**each) for each in json.loads(done.stdout)["findings"])

    flex = {"flexVolume": {"driver": "old/flex"}}
    objects = {
        "/api/v1/nodes": {"status": {"nodeInfo": {"kubeletVersion": "v1.31.2", "operatingSystem": "linux"}}},
        "/apis/storage.k8s.io/v1/storageclasses": {"provisioner": "kubernetes.io/rbd"},
    }
    volume = {"spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, **flex}}
    volumes = [f"survey-{number:03}" for number in range(501)]  # more than a page
    Pods(cluster, "old").create("app", volumes=[{"name": "data", **flex}])
    try:
        for path, body in objects.items():
            cluster.request("POST", path, {"metadata": {"name": "old"}, **body})
        for name in volumes:
            cluster.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name, "labels": {"survey": ""}},
                                                                  **volume})
        said = survey(cluster.admin)
    finally:
        cluster.request("DELETE", "/api/v1/persistentvolumes?labelSelector=survey")
        for path in objects:
            cluster.request("DELETE", f"{path}/old")
    assert "blocker releases 1 node (old): kubelet 1.31, and keelet stands in for" in said
    assert "/app): volume data: keelet cannot mount flexVolume volumes" in said
    assert "blocker volumes 501 PersistentVolumes (survey-000, survey-001, survey-002, …)" in said
    assert "warning classes 1 StorageClass (old): keelet cannot mount the rbd volumes" in said
    assert "blocker volumes cannot list" in survey(pki.kubeconfig("nobody", "/CN=nobody"))
