"""CSI drivers and device plugins that fail, hang or are old."""

import threading

import pytest
from grpc import StatusCode

from kubelab.devices import WIDGET, install_widgets, wanting
from kubelab.plugins import POD_RESOURCES, CsiDriver, DevicePlugin, Refusal, _ask
from kubelab.pods import container
from kubelab.storage import AT_DATA, STORAGE, attach, install_csi, provision, renamed, wait_released
from kubelab.tools import stays, until


@pytest.fixture
def node(make_node):
    return make_node({"nodeStatusUpdateFrequency": "2s", "syncFrequency": "3s", "volumeStatsAggPeriod": "2s"})


def test_a_pod_whose_volume_the_driver_does_not_know_can_be_deleted(cluster, node, pods, plug):
    def unknown(work):
        raise Refusal(StatusCode.NOT_FOUND, "no such volume")

    driver = install_csi(plug, node, attachRequired=True)
    driver.hooks = dict.fromkeys(
        ("NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume"), unknown)
    pods.create("app", container(**AT_DATA), **provision(pods, driver))
    attach(cluster, driver)
    until(lambda: len(driver.called("NodeStageVolume")) >= 2, "the refusals")
    pods.delete("app")
    pods.gone("app", 30)
    until(lambda: not node.object()["status"].get("volumesInUse"), "the volume free for another node", 20)


def test_a_pod_can_be_deleted_while_the_staging_of_its_volume_hangs(node, pods, plug):
    driver, answer = install_csi(plug, node), threading.Event()
    driver.hooks["NodeStageVolume"] = lambda work: answer.wait(200) and work()
    try:
        pods.create("app", container(**AT_DATA), **provision(pods, driver))
        until(lambda: driver.called("NodeStageVolume"), "the call")
        pods.delete("app")
        pods.gone("app", 30)
    finally:
        answer.set()
    until(lambda: driver.called("NodeUnstageVolume"), "the late staging undone")
    wait_released(driver)


def test_a_driver_that_hangs_on_usage_figures_still_mounts_and_unmounts(cluster, node, pods, plug):
    driver, answer = install_csi(plug, node, (CsiDriver.STAGE, CsiDriver.STATS)), threading.Event()
    driver.hooks["NodeGetVolumeStats"] = lambda work: answer.wait(200) and work()
    volume = provision(pods, driver, accessModes=["ReadWriteMany"])
    try:
        pods.create("old", container(**AT_DATA), **volume)
        pods.ready("old")
        until(lambda: cluster.get(f"/api/v1/nodes/{node.name}/proxy/stats/summary")
              and driver.called("NodeGetVolumeStats"), "a question about usage", every=1)
        pods.create("new", container(**AT_DATA), **volume)
        pods.delete("old")
        pods.gone("old", 40)
        pods.ready("new", 40)
    finally:
        answer.set()


def test_a_volume_that_is_still_mounted_elsewhere_is_not_unstaged_or_detached(cluster, node, pods, plug):
    driver = install_csi(plug, node, attachRequired=True)
    pods.create("app", container(**AT_DATA), **provision(pods, driver))
    attach(cluster, driver)
    pods.ready("app")
    [staging] = driver.staged
    node.sh(f"mkdir -p /var/backup; mount --bind {staging} /var/backup")
    pods.delete("app")
    pods.gone("app")
    stays(lambda: not driver.called("NodeUnstageVolume") and node.object()["status"].get("volumesInUse"),
          "the volume in use while it is mounted", 8)
    node.sh("umount /var/backup")
    wait_released(driver)


def test_a_driver_with_a_bad_topology_keeps_no_other_out_of_csinode(cluster, node, plug):
    bad = renamed(CsiDriver(node), f"bad.{node.name}.csi.lab")
    bad.hooks["NodeGetInfo"] = lambda work: {1: "id", 3: {1: [{1: "topology.kubernetes.io/rack", 2: "r1"}]}}
    plug(bad)
    until(lambda: bad.called("NotifyRegistrationStatus"), "a verdict on the bad driver")
    good = install_csi(plug, node)
    until(lambda: good.name in [each["name"] for each in cluster.get(f"{STORAGE}/csinodes/{node.name}")
                                ["spec"]["drivers"] or []], "the good driver in CSINode", 30)


def test_the_first_version_of_the_pod_resources_api_is_served(node, pods, plug):
    """GPU exporters from before mid-2025 know no other."""
    install_widgets(plug, node, 1)
    pods.create("app", wanting(1))
    pods.ready("app")
    [pod] = _ask(node, POD_RESOURCES, "/v1alpha1.PodResourcesLister/List", {}, "localhost").messages(1)
    devices = pod.message(3).message(2)
    assert (pod.text(1), devices.text(1), devices.texts(2)) == ("app", WIDGET, ["w0"])


def test_a_device_plugin_that_lists_nothing_before_it_fails_shows_as_zero_devices(node):
    class Broken(DevicePlugin):
        def ListAndWatch(self, *_):
            raise RuntimeError("no hardware was found")

    plugin = Broken(node)
    plugin.start()
    try:
        plugin.register()
        for side in ("capacity", "allocatable"):
            until(lambda side=side: node.object()["status"][side][plugin.resource] == "0", f"a {side} of 0", 30)
    finally:
        plugin.stop()
