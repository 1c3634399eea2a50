"""What plugins can do from Kubernetes 1.35 on, tried where an earlier control plane has it behind a feature gate."""

import pytest

from kubelab.devices import create_claim, gpus, install_dra, install_widgets, schedule_with_claim, wanting
from kubelab.plugins import PodResources
from kubelab.pods import container
from kubelab.storage import AT_DATA, STORAGE, install_csi, provision
from kubelab.tools import AGENT, REFERENCE, until

pytestmark = pytest.mark.since("1.34")
GATES = ["DRAExtendedResource", "MutableCSINodeAllocatableCount", "ResourceHealthStatus"]


@pytest.fixture(scope="module", autouse=True)
def gates_on(control_plane):
    with control_plane.feature_gates(GATES):
        yield


@pytest.fixture
def node(make_node):
    """keelet needs a gate only for what no pod or driver can ask for."""
    gates = GATES if AGENT == REFERENCE else ["ResourceHealthStatus"]
    return make_node({"nodeStatusUpdateFrequency": "2s", "featureGates": dict.fromkeys(gates, True)})


def health(pod):
    """That of the first container's first device, with the name under which it is listed."""
    resource = pod["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0]
    return resource["name"], resource["resources"][0]["health"]


def test_an_extended_resource_that_a_dra_driver_backs_reaches_the_container(node, pods, plug):
    resource = f"lab.example/{node.name}"
    driver = install_dra(plug, node, extendedResourceName=resource)
    pods.create("app", container(resources={"limits": {resource: "1"}}), container(name="plain"), nodeName=None)
    [device] = gpus(pods, "app")
    assert gpus(pods, "app", "plain") == []
    assert [claim[1:] for claim in PodResources(node).containers()["app/main"]["claims"]] == [(driver.name, device)]
    pods.delete("app")
    pods.gone("app")
    assert not driver.prepared


def test_a_pods_status_shows_that_its_device_has_failed(node, pods, plug):
    plugin = install_widgets(plug, node, 1)
    pods.create("app", wanting(1))
    pods.wait("app", lambda pod: health(pod) == (plugin.resource, "Healthy"))
    plugin.health["w0"] = "Unhealthy"
    pods.wait("app", lambda pod: health(pod) == (plugin.resource, "Unhealthy"), 20)


@pytest.mark.beyond("1.34 shows no health for a claim that the pod names itself")
def test_a_pods_status_follows_what_its_dra_driver_says_of_its_device(node, pods, plug):
    driver = install_dra(plug, node)
    create_claim(pods, driver, "mine")
    schedule_with_claim(pods, "app", "mine")
    [device] = gpus(pods, "app")
    pods.wait("app", lambda pod: health(pod) == ("claim:gpu", "Unknown"), 20)
    for state in ("Healthy", "Unhealthy"):
        driver.health[device] = state
        pods.wait("app", lambda pod, state=state: health(pod) == ("claim:gpu", state), 20)
    driver.stop()
    pods.wait("app", lambda pod: health(pod) == ("claim:gpu", "Unknown"), 20)


def limit_to(driver, count):
    driver.hooks["NodeGetInfo"] = lambda work: work() | {2: count}


def attach_limit(cluster, node):
    return cluster.get(f"{STORAGE}/csinodes/{node.name}")["spec"]["drivers"][0]["allocatable"]["count"]


def test_the_attach_limit_follows_a_driver_that_asks_to_be_polled(cluster, node, plug):
    driver = install_csi(plug, node, nodeAllocatableUpdatePeriodSeconds=10)
    until(lambda: attach_limit(cluster, node) == 7, "the first limit")
    limit_to(driver, 3)
    until(lambda: attach_limit(cluster, node) == 3, "the new limit")


@pytest.mark.slow
def test_a_pod_whose_volume_finds_the_node_full_is_failed(cluster, node, pods, plug):
    driver = install_csi(plug, node, attachRequired=True, nodeAllocatableUpdatePeriodSeconds=3600)
    limit_to(driver, 3)
    pods.create("app", container(**AT_DATA), **provision(pods, driver))
    [name] = until(lambda: [item["metadata"]["name"] for item in cluster.get(f"{STORAGE}/volumeattachments")["items"]
                            if item["spec"]["attacher"] == driver.name], "a VolumeAttachment")
    exhausted = {"attached": False, "attachError": {"errorCode": 8, "message": "no free slot"}}
    cluster.patch(f"{STORAGE}/volumeattachments/{name}/status", {"status": exhausted})
    assert pods.phase("app", "Failed", 200)["status"]["reason"] == "VolumeAttachmentLimitExceeded"
    assert attach_limit(cluster, node) == 3
    until(lambda: not node.object()["status"].get("volumesInUse"), "the volume free for another node")
