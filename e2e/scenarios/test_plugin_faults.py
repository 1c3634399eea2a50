"""CSI drivers and device plugins that fail, hang or are old."""

import threading
import time

import pytest
from grpc import StatusCode

from kubelab import faults
from kubelab.cri import Relay, hanging
from kubelab.devices import WIDGET, advertised, install_widgets, wanting, widgets
from kubelab.logind import Logind
from kubelab.plugins import POD_RESOURCES, CsiDriver, DevicePlugin, PodResources, Refusal, _ask
from kubelab.pods import container
from kubelab.storage import AT_DATA, STORAGE, attach, install_csi, provision, renamed, wait_released
from kubelab.tools import stays, until
from kubelab.workloads import Board, boot, gate, note

QUICK = {"nodeStatusUpdateFrequency": "2s", "syncFrequency": "3s", "volumeStatsAggPeriod": "2s"}


@pytest.fixture
def node(make_node):
    return make_node(QUICK)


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


def test_a_new_agent_does_not_say_that_no_pod_has_a_device(node, pods, plug):
    install_widgets(plug, node, 1)
    pods.create("app", wanting(1))
    pods.ready("app")
    node.restart_agent()
    [pod] = _ask(node, POD_RESOURCES, "/v1.PodResourcesLister/List", {}, "localhost").messages(1)
    assert pod.text(1) == "app"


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


def test_shutdown_unmounts_volumes_before_it_stops_their_driver(make_node, plug):
    node = make_node(QUICK | {"shutdownGracePeriod": "90s", "shutdownGracePeriodCriticalPods": "30s"},
                     systemd=True, start=False)
    logind = Logind(node)
    pods = boot(node)
    until(logind.inhibited, "the lock")
    driver = install_csi(plug, node)
    pods.create("app", container(**AT_DATA), **provision(pods, driver))
    pods.create("driver", faults.marking("trap 'mark stopped; exit' TERM; mark up; sleep 86400 & wait"),
                volumes=faults.MARKS, priorityClassName="system-node-critical")
    pods.ready("app")
    faults.marked(node, "up")
    seen = []

    def slowly(work):
        time.sleep(5)
        seen.append(("stopped" in faults.marks(node), logind.inhibited()))
        return work()

    driver.hooks["NodeUnpublishVolume"] = slowly
    logind.announce(True)
    driver_stopped, machine_held = until(lambda: seen, "the volume's unmounting")[0]
    assert (driver_stopped, machine_held) == (False, True)


def test_a_pods_devices_are_known_to_the_network_plugin(make_node, plug):
    """Multus asks the pod-resources API, while the sandbox is made, which virtual function to move into it."""
    node = make_node(QUICK, start=False)
    relay, seen = Relay(node), []
    pods = boot(node)
    plugin = install_widgets(plug, node, 1)
    plugin.hooks["Allocate"] = lambda work: time.sleep(3) or work()

    def look_then(request, forward, context):
        seen.append(PodResources(node).containers().get("app/main", {}).get("devices"))
        return forward()

    relay.hooks["RunPodSandbox"] = look_then
    pods.create("app", wanting(1))
    pods.ready("app")
    assert seen[0] == {WIDGET: ["w0"]}


def test_a_device_is_not_given_away_while_the_network_of_its_last_pod_is_up(make_node, plug):
    node = make_node(QUICK, start=False)
    relay, release = Relay(node), threading.Event()
    pods = boot(node)
    install_widgets(plug, node, 1)
    relay.hooks["StopPodSandbox"] = hanging(release)
    try:
        pods.create("first", wanting(1, "true"), restartPolicy="Never")
        until(lambda: "StopPodSandbox" in relay.calls, "the end of the first pod")
        pods.create("second", wanting(1), nodeName=None)
        stays(lambda: pods.get("second")["status"]["phase"] == "Pending", "the second pod's wait", 15)
    finally:
        release.set()
    assert widgets(pods, "second") == ["w0"]


def test_container_with_a_device_restarts_while_its_plugin_is_being_upgraded(node, pods, plug):
    """kubernetes/kubernetes#60176, kubernetes/kubernetes#62773"""
    plugin, board = install_widgets(plug, node, 2), Board(node, pods)
    board.create("p", wanting(1, f"{note('$WIDGETS')}; {gate('exit')}; rm /board/exit"))
    pods.ready("p")
    plugin.stop()
    until(lambda: advertised(node)[1] == 0, "no devices to give")
    board.put("exit")
    until(lambda: len(board.lines()) == 2, "a second run", 30)
    assert len(set(board.lines())) == 1
