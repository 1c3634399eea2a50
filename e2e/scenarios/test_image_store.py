"""Images as volumes, and their collection as the disk fills."""

import pytest

from kubelab.pods import Pods, container
from kubelab.registry import BUSYBOX, PAUSE
from kubelab.tools import AGENT, REFERENCE, stays, until
from kubelab.workloads import mount, waiting
from scenarios.test_resources import images, leave_free, start, start_with_spare_image, untouched  # noqa: F401


@pytest.mark.not_on("docker", "cri-dockerd has no image volumes")
def test_image_volume_is_pulled_and_mounted_read_only(cluster, make_node):
    pods = Pods(cluster, make_node({"featureGates": {"ImageVolume": True}}).name)
    model = cluster.registry.add("model:1", {"weights/first": b"42\n"}, busybox=False)
    for name, reference in (("present", model), ("absent", "registry.lab/no-such-model:1")):
        pods.create(name, container(volumeMounts=[mount("model")]),
                    volumes=[{"name": "model", "image": {"reference": reference}}])
    pods.ready("present")
    assert pods.exec("present", "cat /model/weights/first") == "42\n"
    assert "Read-only" in pods.exec("present", "touch /model/new 2>&1 || true")
    pods.wait("absent", waiting("ErrImagePull", "ImagePullBackOff"))


@pytest.mark.not_on("docker", "cri-dockerd has no image volumes")
def test_an_image_volume_needs_no_feature_gate(cluster, make_node):
    """Only the reference is told of the gate."""
    pods = Pods(cluster, make_node({"featureGates": {"ImageVolume": True}} if AGENT == REFERENCE else {}).name)
    pods.create("app", container("test -e /tools/bin/busybox", volumeMounts=[mount("tools")]), restartPolicy="Never",
                volumes=[{"name": "tools", "image": {"reference": BUSYBOX}}])
    ended = pods.wait("app", lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))
    assert ended["status"]["phase"] == "Succeeded"


@pytest.mark.slow
def test_unused_images_are_collected_above_the_high_threshold(start):  # noqa: F811
    """The kubelet looks every five minutes."""
    node, pods, spare = start_with_spare_image(start, {
        "evictionHard": {"nodefs.available": "1Mi", "imagefs.available": "1Mi"},
        "imageGCHighThresholdPercent": 70, "imageGCLowThresholdPercent": 10})
    pods.create("app")
    pods.ready("app")
    stays(lambda: spare in images(node), "no collection below the threshold", 5)
    leave_free(node, 200)
    until(lambda: images(node) == {PAUSE, BUSYBOX}, "only the unused image removed", 330, 1)
    assert node.condition("DiskPressure") == "False" and untouched(pods, "app")
