"""Pods that return after a reboot with no API server, from the offline store."""

import base64
import os

import pytest

from kubelab.extensions import SETTINGS, opting_in
from kubelab.faults import MARKS, Link, boot, marked, marking, marks, serving
from kubelab.keeletctl import explain, findings
from kubelab.pods import IDLE, Pods, container, is_ready
from kubelab.storage import AT_DATA, attach, install_csi, local_claim, provision
from kubelab.tools import stays, until
from kubelab.workloads import config_map, fetch, mount, running, secret, shell, status

pytestmark = pytest.mark.extension

KEY = "/etc/keelet/store.key"
PASSWORD = "correct-horse-battery"


@pytest.fixture
def node(make_node):
    return make_node(start=False)


def keep_pods(node, **settings):
    node.write(KEY, os.urandom(32))
    node.write(SETTINGS, {"offlineStart": {"keyFile": KEY, "wait": "2s", **settings}})


def stored(node, pod):
    return node.path(f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/keelet.store")


def run_and_store(node, pods, *names):
    ready = [pods.ready(name, 180) for name in names]
    until(lambda: all(stored(node, pod).exists() for pod in ready), "each pod in the store")
    return ready


def waits(node, pods, name, words):
    return until(lambda: [wait["what"] for wait in explain(node, pods, name)["waitingFor"] if words in wait["what"]],
                 f"{name} explained with {words!r}")[0]


def test_twenty_pods_serve_again_with_the_api_server_down_and_are_left_alone_when_it_returns(cluster, node):
    keep_pods(node)
    pods = boot(node)
    config_map(pods, "page", {"greeting": "hello"})
    secret(pods, "login", {"password": PASSWORD})
    volumes = [{"name": "page", "configMap": {"name": "page"}}, local_claim(node, pods, "till")]
    names = [f"shop{number}" for number in range(20)]
    for number, name in enumerate(names):
        script = f"""mkdir /www; echo run >>/till/{name}; cp /page/greeting /www
            echo $PASSWORD $(wc -l </till/{name}) $KUBERNETES_SERVICE_HOST >/www/index.html; httpd -h /www; {IDLE}"""
        pods.create(name, container(
            script, imagePullPolicy="Always", volumeMounts=[mount("page"), mount("till")],
            ports=[{"containerPort": 80, "hostPort": 8000 + number}],
            env=[{"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}}],
            readinessProbe={"httpGet": {"port": 80}, "periodSeconds": 2, "timeoutSeconds": 5}), volumes=volumes,
            tolerations=[{"key": "node.kubernetes.io/unreachable", "operator": "Exists"}])
    before = run_and_store(node, pods, *names)
    for text in (PASSWORD.encode(), base64.b64encode(PASSWORD.encode()), b"shop0"):
        assert text not in stored(node, before[0]).read_bytes()

    cluster.kill("kube-apiserver")
    node.reboot()
    for number, name in enumerate(names):
        page = until(lambda port=8000 + number: fetch(f"http://{node.ip}:{port}/"), f"{name} serving", 180)
        assert page == f"{PASSWORD} 2 10.96.0.1\n"
        until(lambda name=name: explain(node, pods, name)["readyContainers"] == 1, f"the probe of {name}")
    assert fetch(f"http://{node.ip}:8000/greeting") == "hello"
    print(waits(node, pods, "shop0", "runs from the offline store, which is "))

    cluster.start("kube-apiserver")
    for old in before:
        new = pods.wait(old["metadata"]["name"], lambda pod: running(1)(pod) and is_ready(pod), 180)
        assert new["status"]["startTime"] == old["status"]["startTime"]
    cluster.patch(f"{pods.base}/configmaps/page", {"data": {"greeting": "welcome"}})
    until(lambda: pods.exec("shop0", "cat /page/greeting") == "welcome", "a change to reach the volume")
    until(lambda: not explain(node, pods, "shop0")["waitingFor"], "the store to be written again")
    assert {node.path(f"/var/till/{name}").read_text() for name in names} == {"run\nrun\n"}


def test_only_pods_that_are_safe_return_and_a_damaged_file_costs_one(node):
    keep_pods(node)
    link = Link(node)
    pods = boot(node)
    brief = [{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute",
              "tolerationSeconds": 1}]
    for name, spec in {
        "plain": {}, "torn": {}, "deleted-later": {}, "replica": {"tolerations": brief},
        "pinned": {"tolerations": brief, "metadata": opting_in(offline_start="always")},
        "unwilling": {"metadata": opting_in(offline_start="never")}, "job": {"restartPolicy": "OnFailure"},
    }.items():
        pods.create(name, serving(name), volumes=MARKS, **spec)
    pods.create("leaving", marking("mark leaving; trap 'mark term' TERM; while :; do sleep 1; done"), volumes=MARKS,
                terminationGracePeriodSeconds=600)
    torn, *_ = run_and_store(node, pods, "torn", "plain", "deleted-later", "replica", "pinned", "leaving")
    pods.ready("job")
    pods.ready("unwilling")
    pods.delete("leaving")
    marked(node, "term")
    stored(node, torn).write_bytes(stored(node, torn).read_bytes()[:200])

    link.cut()
    pods.delete("deleted-later", grace=0)
    first = len(marks(node))
    node.reboot()
    returned = ["deleted-later", "pinned", "plain"]
    until(lambda: sorted(marks(node)[first:]) == returned, "the safe pods back")
    waits(node, pods, "replica", "so it may have been replaced")
    assert f"{torn['metadata']['uid']}/keelet.store" in node.log() and "it is damaged" in node.log()
    stays(lambda: sorted(marks(node)[first:]) == returned, "the others down", 3)

    link.mend()
    for name in ("plain", "torn", "replica", "pinned", "unwilling", "job"):
        pods.wait(name, running(1), 120)
    pods.gone("leaving")
    until(lambda: explain(node, pods, "deleted-later")["state"] == "Deleted", "the deleted pod removed")


def test_a_pod_with_an_attached_disk_stays_down_unless_it_says_otherwise(cluster, node, plug):
    keep_pods(node)
    link = Link(node)
    pods = boot(node)
    driver = install_csi(plug, node, attachRequired=True)
    volumes = provision(pods, driver)
    for name, metadata in (("careful", {}), ("bold", opting_in(offline_start="always"))):
        pods.create(name, container(f"echo {name} >>/data/log; {IDLE}", **AT_DATA), metadata=metadata, **volumes)
    attach(cluster, driver)
    run_and_store(node, pods, "careful", "bold")

    link.cut()
    driver.stop()
    node.reboot()
    driver.staged.clear()
    driver.published.clear()
    driver.start()
    log = node.path(f"{driver.store}/disk/log")
    until(lambda: log.read_text().split()[2:] == ["bold"], "the pod that asked")
    waits(node, pods, "careful", "its disk may have been attached to another node")
    link.mend()
    pods.wait("careful", running(1), 120)
    assert status(pods.get("bold"))["restartCount"] == 1 and not driver.violations


def test_a_restarted_agent_probes_its_running_pods_but_starts_none_from_an_old_store(node):
    keep_pods(node, maxAge="1s")
    link = Link(node)
    pods = boot(node)
    pods.create("web", serving("start", livenessProbe=shell("! rm /marks/sick", periodSeconds=1, failureThreshold=1,
                                                            timeoutSeconds=10)), volumes=MARKS)
    run_and_store(node, pods, "web")
    link.cut()
    node.restart_agent()
    node.write("/var/marks/sick", "")
    marked(node, "start", 2)
    node.reboot()
    waits(node, pods, "web", "older than offlineStart.maxAge")
    assert marks(node) == ["start", "start"]


def test_the_key_may_be_a_credential_and_a_missing_one_is_named(node):
    keep_pods(node, keyFile="/etc/keelet/absent")
    node.start_runtime()
    cause = f"{SETTINGS}: offlineStart.keyFile: cannot read /etc/keelet/absent"
    assert any(cause in message for _, message in findings(node, "machine"))
    node.start_agent()
    until(lambda: not node.alive("agent"), "the agent's refusal")
    assert cause in node.log()

    node.write(SETTINGS, {"offlineStart": {"keyCredential": "store.key"}})
    node.spawn("agent", "env", "CREDENTIALS_DIRECTORY=/etc/keelet", str(node.agent), *node.flags)
    node.wait_ready()
    pods = Pods(node.cluster, node.name)
    pods.create("web")
    [web] = run_and_store(node, pods, "web")
    pods.delete("web")
    until(lambda: not stored(node, web).exists(), "the pod out of the store")
