"""Volumes with dead or hung mounts, odd paths, and an agent that changes or dies under them."""

import random
import threading
import time

import pytest

from kubelab.access import api_calls
from kubelab.cri import Relay
from kubelab.mounts import dead_mount, hung_mount, with_scratch
from kubelab.plugins import CsiDriver
from kubelab.pods import IDLE, Pods, container
from kubelab.storage import STORAGE, bind_claim, local_claim
from kubelab.tools import AGENT, REFERENCE, stays, until
from kubelab.workloads import boot, config_map, mount, printed, start

BRISK = {"syncFrequency": "1s"}


def mounting(volumes, script=IDLE):
    return container(script, volumeMounts=[mount(volume["name"]) for volume in volumes])


def remove(pods, name):
    pods.delete(name)
    pods.gone(name, 45)


# Dead and hung mounts


@pytest.mark.beyond("cannot remove the folder either, and leaves the mount")
def test_pod_whose_fuse_server_died_in_its_empty_dir_leaves_nothing(node, pods):
    with hung_mount(node, with_scratch(pods, "remote") + "/bucket"):
        pass
    uid = pods.get("remote")["metadata"]["uid"]
    pods.delete("remote")
    pods.gone("remote", 40)
    until(lambda: not node.leftovers(uid), "nothing left of the pod", 20)


def test_pod_that_waits_for_a_hung_host_path_can_be_deleted(node, pods):
    volumes = [{"name": "share", "hostPath": {"path": "/var/share/data", "type": "Directory"}}]
    with hung_mount(node, "/var/share"):
        pods.create("waiter", mounting(volumes), volumes=volumes)
        pods.wait("waiter", lambda pod: pod["status"]["containerStatuses"])
        time.sleep(3)
        pods.delete("waiter", 1)
        pods.gone("waiter", 45)


@pytest.mark.beyond("waits for the mounts")
def test_pods_with_a_hung_mount_in_or_on_an_empty_dir_leave_nothing(node, pods):
    inside, on = with_scratch(pods, "inside") + "/bucket", with_scratch(pods, "on", medium="Memory")
    uids = [pods.get(name)["metadata"]["uid"] for name in ("inside", "on")]
    with hung_mount(node, inside), hung_mount(node, on):
        node.spawn("reader", "ls", inside)  # keeps the mount in use
        remove(pods, "inside")
        remove(pods, "on")
        until(lambda: not any(map(node.leftovers, uids)), "nothing left of the pods", 20)


@pytest.mark.beyond("its workers hang on the paths")
def test_pods_that_wait_for_hung_paths_of_every_kind_can_be_deleted(node, pods):
    local = local_claim(node, pods, "share")
    untyped, above = ({"name": "host", "hostPath": {"path": path}} for path in ("/var/share/data", "/var"))
    with hung_mount(node, "/var/share"):
        waiters = [
            pods.create("local", mounting([local]), volumes=[local]),
            pods.create("untyped", mounting([untyped]), volumes=[untyped]),
            pods.create("part", container(volumeMounts=[mount("host", subPath="share/data")]), volumes=[above])]
        for name in ("local", "untyped"):
            until(lambda name=name: any(each["reason"] == "FailedMount" for each in pods.events(name)), "an event")
        assert pods.output("bystander", "echo fine") == "fine\n"
        for pod in waiters:
            remove(pods, pod["metadata"]["name"])
            until(lambda pod=pod: not node.leftovers(pod["metadata"]["uid"]), "nothing left of the pod", 20)


def test_container_restarts_under_a_new_agent_with_a_dead_mount_in_its_empty_dir(node, pods):
    dead_mount(node, with_scratch(pods, "remote", "until rm /stop; do sleep 0.2; done 2>/dev/null") + "/bucket")
    node.restart_agent()
    pods.output("later", "true")
    pods.exec("remote", "touch /stop")
    pods.wait("remote", lambda pod: pod["status"]["containerStatuses"][0]["restartCount"] == 1)


# subPath


@pytest.mark.beyond("the unmount of the subPath spreads to the node's own mount")
def test_disk_mounted_on_the_folder_of_a_sub_path_outlives_the_pod(node, pods):
    """kubernetes/kubernetes#95310, with the later mount on the folder itself."""
    node.sh("mkdir -p /var/media/usb")
    pods.create("p", container(volumeMounts=[mount("host", subPath="usb")]),
                volumes=[{"name": "host", "hostPath": {"path": "/var/media"}}])
    pods.ready("p")
    node.sh("mount -t tmpfs tmpfs /var/media/usb; echo photo >/var/media/usb/file")
    remove(pods, "p")
    assert node.sh("ls /var/media/usb") == "file\n"


def test_sub_path_of_a_file_may_be_spelt_untidily(pods):
    """kubernetes/kubernetes#61076, with the spellings that templates produce."""
    config_map(pods, "settings", {"app.ini": "value\n"})
    spellings = ["app.ini", "./app.ini", "app.ini/"]
    mounts = [mount("settings", f"/etc/{number}.ini", subPath=path) for number, path in enumerate(spellings)]
    pods.create("p", container(volumeMounts=mounts), volumes=[{"name": "settings", "configMap": {"name": "settings"}}])
    pods.ready("p")
    assert pods.exec("p", "cat /etc/?.ini").split() == ["value"] * len(spellings)


def test_config_map_update_during_the_first_start_does_not_break_a_sub_path(cluster, make_node):
    """kubernetes#127602"""
    node = make_node(BRISK, start=False)
    runtime, held, release = Relay(node), threading.Event(), threading.Event()
    runtime.hooks["StartContainer"] = lambda _, forward, __: (held.set(), release.wait(60), forward())[2]
    pods = boot(node)
    config_map(pods, "c", {"key": "old"})
    start(pods, "p", "cat /one", {"volumeMounts": [mount("c", "/one", subPath="key")]},
          volumes=[{"name": "c", "configMap": {"name": "c"}}])
    assert held.wait(60)
    cluster.patch(f"{pods.base}/configmaps/c", {"data": {"key": "new"}})
    threading.Timer(4, release.set).start()
    assert printed(pods, "p") in (["old"], ["new"])


@pytest.mark.slow
def test_sub_paths_with_a_group_come_and_go_while_the_agent_is_killed_again_and_again(node, pods):
    config_map(pods, "settings", {"key": "value"})
    volumes = [{"name": "disk", "emptyDir": {}}, {"name": "memory", "emptyDir": {"medium": "Memory"}},
               local_claim(node, pods, "local")]
    chance, done = random.Random(1), threading.Event()

    def kill_again_and_again():
        while not done.wait(chance.uniform(0.1, 1.5)):
            node.restart_agent()

    def while_killing(change, names):
        done.clear()
        killer = threading.Thread(target=kill_again_and_again)
        killer.start()
        try:
            for name in names:
                change(name)
                time.sleep(2)
        finally:
            done.set()
            killer.join()

    def create(name):
        mounts = [mount(volume["name"], f"/{volume['name']}{n}", subPath=f"{name}/{n}/deep")
                  for volume in volumes for n in range(4)]
        script = f"cat /key && touch {' '.join(each['mountPath'] + '/mark' for each in mounts)} /tmp/ok; {IDLE}"
        uids.append(pods.create(
            name, container(script, volumeMounts=[*mounts, mount("settings", "/key", subPath="key")]),
            volumes=[*volumes, {"name": "settings", "configMap": {"name": "settings"}}],
            securityContext={"runAsUser": 1000, "fsGroup": 2000})["metadata"]["uid"])

    for turn in range(2):
        names, uids = [f"p{turn}-{n}" for n in range(4)], []
        while_killing(create, names)
        for name in names:
            pods.ready(name, 90)
            until(lambda name=name: pods.exec(name, "ls /*/mark | wc -l") == "12\n", "every subPath written", every=1)
        while_killing(pods.delete, names)
        for name in names:
            pods.gone(name)
        until(lambda uids=uids: not node.free_lost_tasks() and not any(map(node.leftovers, uids)),
              "nothing left of the pods")


# Claims


def csi_claim(plug, pods, driver):
    pods.cluster.request("POST", f"{STORAGE}/csidrivers", {
        "metadata": {"name": driver.name}, "spec": {"attachRequired": False, "fsGroupPolicy": "File"}})
    plug(driver).wait_registered()
    return bind_claim(pods, {"csi": {"driver": driver.name, "volumeHandle": "disk"}})


@pytest.mark.beyond("a pod that names a claim twice never starts")
def test_csi_claim_named_twice_is_published_writable_if_either_name_writes(node, pods, plug):
    """kubernetes/kubernetes#51853: a share that the driver mounts read-only cannot be made writable afterwards."""
    driver = CsiDriver(node)
    data = csi_claim(plug, pods, driver)
    view = {"name": "archive", "persistentVolumeClaim": {"claimName": "data", "readOnly": True}}
    pods.create("p", container(volumeMounts=[mount("archive"), mount("data")]), volumes=[view, data])
    pods.ready("p", 30)
    assert {call.readonly for call in driver.called("NodePublishVolume")} == {False}


def database(pods, data):
    """Starts a pod that, like PostgreSQL, closes its folder to the group that it was handed to."""
    pods.create("db", container(f"mkdir -p /data/pg; chmod 0700 /data/pg; {IDLE}", volumeMounts=[mount("data")]),
                securityContext={"runAsUser": 1000, "fsGroup": 2000}, volumes=[data])
    pods.ready("db")
    until(lambda: is_private(pods), "a private folder", every=1)


def is_private(pods):
    return pods.exec("db", "stat -c %A /data/pg || true")[4:6] == "--"


@pytest.mark.beyond("every start of the kubelet hands the files to the group again")
@pytest.mark.parametrize("before", [AGENT, REFERENCE], ids=["restart", "swap"])
def test_new_agent_leaves_the_modes_in_a_running_pods_volume_alone(make_node, cluster, plug, before):
    """apecloud/kubeblocks#6471, zalando/postgres-operator#1703"""
    node = make_node(BRISK, agent=before)
    pods, driver = Pods(cluster, node.name), CsiDriver(node)
    database(pods, csi_claim(plug, pods, driver))
    node.agent = AGENT
    node.restart_agent()
    driver.wait_registered(2)
    pods.output("later", "true")
    folder = node.path(f"{driver.store}/disk/pg")
    stays(lambda: folder.stat().st_mode & 0o070 == 0, "a private folder", 15)


class PlainDriver(CsiDriver):
    """Publishes a directory, with no mount."""

    def _bind(self, source, target):
        pass


def test_config_map_update_leaves_the_modes_in_a_volume_that_is_no_mount_alone(cluster, node, pods, plug):
    config_map(pods, "settings", {"key": "old"})
    volumes = [csi_claim(plug, pods, PlainDriver(node)), {"name": "settings", "configMap": {"name": "settings"}}]
    pods.create("db", mounting(volumes, f"mkdir /data/pg; chmod 0700 /data/pg; {IDLE}"),
                securityContext={"runAsUser": 1000, "fsGroup": 2000}, volumes=volumes)
    pods.ready("db")
    until(lambda: is_private(pods), "a private directory", every=1)
    cluster.patch(f"{pods.base}/configmaps/settings", {"data": {"key": "new"}})
    until(lambda: pods.exec("db", "cat /settings/key") == "new", "the update", 120, 1)
    stays(lambda: is_private(pods), "a private directory", 3)


def test_changes_to_a_config_map_cost_no_reads_of_the_pods_claims(cluster, node, pods):
    config_map(pods, "busy", {"count": "0"})
    volumes = [local_claim(node, pods, "data"), {"name": "busy", "configMap": {"name": "busy"}}]
    pods.create("reader", mounting(volumes), volumes=volumes)
    pods.ready("reader")
    before = len(api_calls(node))
    for count in range(1, 51):
        cluster.patch(f"{pods.base}/configmaps/busy", {"data": {"count": str(count)}})
        time.sleep(0.2)
    assert sum("persistentvolume" in call["requestURI"] for call in api_calls(node)[before:]) <= 10
