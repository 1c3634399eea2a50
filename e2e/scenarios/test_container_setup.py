"""What a container is made with, and that it gets the same again while the API server or the runtime is in trouble."""

import base64
import contextlib
import signal

import pytest

from kubelab.access import api_calls
from kubelab.faults import container_id, crash
from kubelab.pods import IDLE, Pods, container
from kubelab.storage import local_claim
from kubelab.tools import until
from kubelab.workloads import config_map, mount, secret


def mounting(volumes, script=IDLE):
    return container(script, volumeMounts=[mount(volume["name"]) for volume in volumes])


def lines(node, path):
    return node.path(path).read_text().splitlines()


@contextlib.contextmanager
def stalled_etcd(cluster):
    cluster.processes["etcd"].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        cluster.processes["etcd"].send_signal(signal.SIGCONT)


@contextlib.contextmanager
def stopped_api_server(cluster):
    cluster.kill("kube-apiserver")
    try:
        yield
    finally:
        cluster.start("kube-apiserver")


def test_container_with_claims_restarts_while_etcd_is_stalled(cluster, node, pods):
    volumes = [local_claim(node, pods, f"data{number}") for number in range(4)]
    pods.create("database", mounting(volumes, f"echo run >>/data0/runs; {IDLE}"), volumes=volumes)
    first = container_id(pods.ready("database"))
    until(lambda: lines(node, "/var/data0/runs"), "the first run")
    with stalled_etcd(cluster):
        crash(node, first)
        until(lambda: lines(node, "/var/data0/runs")[1:], "the second run", 40)


@pytest.mark.beyond("reads a container's ConfigMaps and Secrets first when it restarts it")
@pytest.mark.parametrize("outage", [stalled_etcd, stopped_api_server])
def test_container_that_an_earlier_agent_started_restarts_as_it_was_during_an_outage(cluster, node, pods, outage):
    config_map(pods, "settings", {"COLOUR": "red"})
    secret(pods, "keys", {"PIN": "1234"})
    volume = local_claim(node, pods, "data", **{"pv.beta.kubernetes.io/gid": "777"})
    script = f'echo "$COLOUR $PIN $KUBERNETES_SERVICE_PORT $(id -G)" >>/data/runs; {IDLE}'
    sources = [{"configMapRef": {"name": "settings"}}, {"secretRef": {"name": "keys"}}]
    pods.create("p", container(script, volumeMounts=[mount("data")], envFrom=sources), volumes=[volume])
    first = container_id(pods.ready("p"))
    [seen] = until(lambda: lines(node, "/var/data/runs"), "the first run")
    assert seen.startswith("red 1234 443") and "777" in seen.split()

    def reads():
        return sum(call["requestURI"].partition("?")[0].endswith(("/configmaps/settings", "/secrets/keys"))
                   for call in api_calls(node))

    before = reads()
    node.restart_agent()
    until(lambda: reads() >= before + 2, "the new agent to read the objects")
    pods.output("after", "true")
    with outage(cluster):
        crash(node, first)
        assert until(lambda: lines(node, "/var/data/runs")[1:], "the second run", 20) == [seen]


def test_finished_pods_give_their_user_ids_back(cluster, make_node):
    node = make_node({"maxPods": 2})
    pods = Pods(cluster, node.name)

    def has_ids(pod):
        record = node.path(f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/userns")
        refusals = [each["message"] for each in pods.events(pod["metadata"]["name"])]
        assert not any("empty slot" in message for message in refusals), refusals
        return record.exists()

    for name in ("first", "second", "third"):
        pod = pods.create(name, hostUsers=False, restartPolicy="Never")
        until(lambda pod=pod: has_ids(pod), f"user ids for {name}")
        cluster.patch(f"{pods.base}/pods/{name}", {"spec": {"activeDeadlineSeconds": 1}})
        pods.phase(name, "Failed")


@pytest.mark.beyond("1.34.3 refuses to send such a value; 1.33 and 1.34.9 send it")
def test_secret_that_is_not_utf8_can_be_a_variable(pods):
    """kubernetes/kubernetes#139132: a password made of random bytes."""
    pods.add("secrets", {"metadata": {"name": "db"}, "data": {"password": base64.b64encode(b"ab\xfe\x9ccd").decode()}})
    pods.create("p", container(env=[
        {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}]))
    pods.ready("p")
    assert pods.exec("p", "case $PASSWORD in ab*cd) echo there;; esac") == "there\n"


@pytest.mark.beyond("waits 30 s for an answer")
def test_node_turns_unready_while_its_runtime_is_frozen(node):
    node.send("runtime", signal.SIGSTOP)
    try:
        until(lambda: node.condition("Ready") == "False", "NotReady", 25)
    finally:
        node.send("runtime", signal.SIGCONT)
    node.wait_ready()
