"""A container's own restart policy and rules. Kubernetes 1.34 has them behind a feature gate."""

import pytest

from kubelab.node import MANIFESTS
from kubelab.pods import IDLE, container, manifest
from kubelab.tools import AGENT, REFERENCE, until
from kubelab.workloads import Board, gate, mount, note, status

pytestmark = pytest.mark.since("1.34")
GATE = "ContainerRestartRules"
AT_WORK = {"volumeMounts": [mount("box", "/scratch")]}
WORK = {"volumes": [{"name": "box", "emptyDir": {}}]}
FAILS_ONCE = "[ ! -e /scratch/seen ] || exit 0; touch /scratch/seen; exit 42"


@pytest.fixture(scope="module", autouse=True)
def gate_on(control_plane):
    with control_plane.feature_gates([GATE]):
        yield


@pytest.fixture
def node(make_node):
    """keelet honours what the API server has let a pod have, so only the reference is told of the gate."""
    return make_node({"featureGates": {GATE: True}} if AGENT == REFERENCE else {})


def on_42(action):
    return {"restartPolicy": "Never",
            "restartPolicyRules": [{"action": action, "exitCodes": {"operator": "In", "values": [42]}}]}


def ended(pods, name):
    return pods.wait(name, lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))["status"]["phase"]


def test_a_container_may_have_a_restart_policy_of_its_own(pods):
    pods.create("app", container(FAILS_ONCE, restartPolicy="OnFailure", **AT_WORK), restartPolicy="Never", **WORK)
    assert ended(pods, "app") == "Succeeded"


def test_a_restart_rule_restarts_a_container_on_its_exit_code(pods):
    pods.create("app", container(FAILS_ONCE, **on_42("Restart"), **AT_WORK), restartPolicy="Never", **WORK)
    assert ended(pods, "app") == "Succeeded"


def test_an_exit_that_no_rule_matches_falls_to_the_containers_policy(pods):
    pods.create("app", container("exit 1", **on_42("Restart")), restartPolicy="Always")
    assert ended(pods, "app") == "Failed"
    assert status(pods.get("app"))["restartCount"] == 0


def test_an_init_container_that_may_not_restart_fails_a_pod_that_may(pods):
    pods.create("app", initContainers=[container("exit 1", "init", restartPolicy="Never")], restartPolicy="Always")
    assert ended(pods, "app") == "Failed"


@pytest.mark.beyond("1.34 lacks the action")
def test_a_rule_restarts_all_containers_from_the_first_init_container(node, pods):
    """The pod is static, because an API server before 1.35 refuses the action."""
    board = Board(node, pods)
    at_board = {"volumeMounts": [mount("board")]}
    crashing = f"{note('main')}; {gate('crash')}; rm /board/crash; exit 42"
    node.write(f"{MANIFESTS}/app.yaml", manifest(
        "app", container(crashing, **on_42("RestartAllContainers"), **at_board),
        container(f"{note('$(hostname -i)', 'addresses')}; {IDLE}", "peer", **at_board),
        initContainers=[container(note("init"), "init", **at_board)], restartPolicy="Never",
        volumes=[{"name": "board", "hostPath": {"path": "/var/board"}}], metadata={"namespace": pods.namespace}))
    until(lambda: board.lines() == ["init", "main"] and board.lines("addresses"), "the first round")
    board.put("crash")
    until(lambda: board.lines() == ["init", "main"] * 2 and board.lines("addresses")[1:], "the second round")
    first, second = board.lines("addresses")
    assert first == second
