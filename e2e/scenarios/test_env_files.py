"""Variables that come from a file in one of the pod's volumes."""

import pytest

from kubelab.pods import container
from kubelab.tools import AGENT, REFERENCE
from kubelab.workloads import mount, status, waiting

pytestmark = pytest.mark.since("1.34")
WRITES_FILE = {"initContainers": [container("echo \"W='hello'\" >/box/env", "init", volumeMounts=[mount("box")])],
               "volumes": [{"name": "box", "emptyDir": {}}]}


@pytest.fixture(scope="module", autouse=True)
def gate_on(control_plane):
    with control_plane.feature_gates(["EnvFiles"]):
        yield


@pytest.fixture
def node(make_node):
    """keelet honours the field whatever its gates say."""
    return make_node({"featureGates": {"EnvFiles": True}} if AGENT == REFERENCE else None)


def reading(key, **selector):
    source = {"fileKeyRef": {"volumeName": "box", "path": "env", "key": key, **selector}}
    return {"name": f"FROM_{key}", "valueFrom": source}


def test_a_variable_comes_from_a_file_that_an_init_container_wrote(pods):
    variables = [reading("W"), reading("ABSENT", optional=True)]
    shown = pods.output("app", "echo $FROM_W$FROM_ABSENT", {"env": variables}, **WRITES_FILE)
    assert shown.strip("'\n") == "hello"  # 1.34 keeps the quotes, which later releases require and remove


def test_key_that_the_file_lacks_holds_the_container_back_and_is_named(pods):
    pods.create("app", container(env=[reading("ABSENT")]), **WRITES_FILE)
    pod = pods.wait("app", waiting("CreateContainerConfigError"))
    assert "ABSENT" in status(pod)["state"]["waiting"]["message"]
