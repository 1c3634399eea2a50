"""iSCSI, Fibre Channel and NFS volumes, on a node that enforces SELinux.

The scenarios share one virtual machine. Its images are on an xfs disk of their own, and its root directory is a link.
"""

import pytest

from kubelab import san, selinux
from kubelab.pods import IDLE, container
from kubelab.storage import AT_DATA, bind_claim, local_claim
from kubelab.tools import AGENT, REFERENCE, until
from kubelab.vm import LEAN, WAIT, namespace, powered_on
from kubelab.workloads import config_map, mount, secret, status

pytestmark = [pytest.mark.machine, pytest.mark.containerd, pytest.mark.slow, pytest.mark.timeout(1500)]

MI = 2**20
FILES = "system_u:object_r:container_file_t"


@pytest.fixture(scope="module")
def node(control_plane):
    with powered_on(control_plane, {"volumeStatsAggPeriod": "10s"}, lsm="selinux") as node:
        node.add_programs()
        selinux.enforce(node)
        node.sh("""modprobe -a loop xfs; truncate -s 1G /var/images; mkfs.xfs -q /var/images
            mkdir /var/lib/containerd; mount /var/images /var/lib/containerd
            mv /var/lib/kubelet /var/elsewhere; ln -s /var/elsewhere /var/lib/kubelet""", WAIT)
        san.serve_iscsi(node, luns=4)
        node.start_runtime()
        node.start_agent()
        yield node


@pytest.fixture
def pods(cluster, node):
    with namespace(node) as pods:
        secret(pods, "chap", san.CHAP, type="kubernetes.io/iscsi-chap")
        yield pods
    # A scenario that fails after a swap must not leave the kubelet to those that follow.
    if node.agent != AGENT:
        node.agent = AGENT
        node.restart_agent()


def level(categories):
    return {"seLinuxOptions": {"level": f"s0:{categories}"}}


def run(pods, name, script, volumes, fields=AT_DATA, **spec):
    """Returns the words that the script has printed. The pod goes on running."""
    pods.create(name, container(f"{script}; echo end; {IDLE}", **fields), volumes=volumes, **LEAN, **spec)
    pods.ready(name, WAIT)
    return until(lambda: (text := pods.logs(name)).endswith("end\n") and text.split(), f"{name}'s output", WAIT, 1)[:-1]


def remove(pods, *names):
    for name in names:
        pods.delete(name, 1)
    for name in names:
        pods.gone(name, WAIT)


def lun(number, **fields):
    return {"iscsi": {"targetPortal": "127.0.0.1", "iqn": san.IQN, "lun": number, "chapAuthSession": True,
                      "secretRef": {"name": "chap"}, **fields}}


def claim(pods, number, name="data", **shape):
    """The portal has its port. Without one, a kubelet that starts takes a raw device for another, and releases it."""
    source = lun(number, targetPortal=san.PORTAL, secretRef={"name": "chap", "namespace": pods.namespace})
    return bind_claim(pods, source, name, f"{pods.namespace}-{name}", **shape)


def in_use(node):
    return node.object()["status"].get("volumesInUse", [])


def wait_disconnected(node):
    until(lambda: not san.iscsi_sessions(node) and not in_use(node), "no session, and no volume in use", WAIT, 2)
    until(lambda: not node.sh("ls /dev/disk/by-path"), "udev's links removed")
    assert node.sh("find /var/lib/kubelet/plugins/ -name '*-lun-*'; grep -e -lun- /proc/mounts || true") == ""


def test_a_confined_container_can_use_its_volumes_and_not_the_nodes_files(node, pods):
    config_map(pods, "settings", {"key": "value\n"})
    volumes = [{"name": "box", "emptyDir": {}}, {"name": "settings", "configMap": {"name": "settings"}},
               local_claim(node, pods, "writable"), local_claim(node, pods, "fixed"),
               {"name": "host", "hostPath": {"path": "/var/host"}}]
    volumes[3]["persistentVolumeClaim"]["readOnly"] = True
    node.sh("mkdir /var/host; echo private | tee /var/host/file >/var/fixed/file")
    script = """cat /settings/key; for place in box writable; do echo $place >/$place/file; cat /$place/file; done
        cat /host/file 2>/dev/null || echo denied"""
    mounts = {"volumeMounts": [mount(volume["name"]) for volume in volumes]}
    printed = run(pods, "p", script, volumes, mounts, securityContext=level("c1,c2"))
    assert printed == ["value", "box", "writable", "denied"]
    labels = node.sh("stat -c %C /var/writable/file /var/lib/kubelet/{plugins,plugins_registry,device-plugins}")
    assert labels.split() == [f"{FILES}:s0:c1,c2", *[f"{FILES}:s0"] * 3]


def test_images_on_a_disk_of_their_own_have_their_own_figures(node, pods):
    run(pods, "p", "dd if=/dev/zero of=/big bs=1M count=4 conv=fsync 2>/dev/null", [], {})

    def figures():
        summary = node.cluster.get(f"/api/v1/nodes/{node.name}/proxy/stats/summary")
        layer = {pod["podRef"]["name"]: pod for pod in summary["pods"]}["p"]["containers"][0]["rootfs"]
        return layer["usedBytes"] >= 4 * MI and (summary["node"], layer)

    whole, layer = until(figures, "the layer measured", WAIT, 5)
    assert layer["capacityBytes"] == whole["runtime"]["imageFs"]["capacityBytes"] < 1024 * MI
    assert whole["fs"]["capacityBytes"] > 3072 * MI


def test_an_iscsi_volume_is_formatted_shared_and_disconnected_after_its_last_pod(node, pods):
    volumes, owner = [claim(pods, 0)], {"fsGroup": 2000, **level("c3")}
    assert run(pods, "first", "echo kept >/data/file; stat -c %g /data", volumes, securityContext=owner) == ["2000"]
    assert in_use(node) == [f"kubernetes.io/iscsi/{san.PORTAL}:{san.IQN}:0"]
    assert run(pods, "second", "cat /data/file", volumes, securityContext=owner) == ["kept"]
    remove(pods, "first")
    assert san.iscsi_sessions(node) == 1 and pods.exec("second", "cat /data/file") == "kept\n"
    remove(pods, "second")
    wait_disconnected(node)

    inline = {"name": "data", **lun(0, initiatorName="iqn.2003-01.lab.example:pod")}
    assert run(pods, "inline", "cat /data/file", [inline]) == ["kept"]
    assert node.sh("cat /sys/class/iscsi_session/*/initiatorname") == "iqn.2003-01.lab.example:pod\n"
    remove(pods, "inline")
    wait_disconnected(node)


def test_a_wrong_chap_secret_is_reported_without_its_value_and_the_pod_can_be_deleted(node, pods):
    secret(pods, "wrong", san.CHAP | {"node.session.auth.password": "not-the-password"})
    pods.create("p", container(**AT_DATA), volumes=[{"name": "data", **lun(0, secretRef={"name": "wrong"})}], **LEAN)
    said = until(lambda: [e["message"] for e in pods.events("p") if "iscsiadm" in e["message"]], "the cause", WAIT, 1)
    assert "authorization failure" in said[0] and "not-the-password" not in said[0] + node.log()
    remove(pods, "p")
    wait_disconnected(node)


def test_a_volume_for_one_pod_is_mounted_with_its_label_instead_of_being_relabelled(node, pods):
    volumes = [claim(pods, 1, accessModes=["ReadWriteOncePod"])]
    assert run(pods, "p", "echo mine >/data/file; cat /data/file", volumes, securityContext=level("c4,c5")) == ["mine"]
    assert f'context="{FILES}:s0:c4,c5"' in node.sh("grep -e -lun-1 /proc/mounts")
    remove(pods, "p")
    wait_disconnected(node)


@pytest.mark.skipif(AGENT == REFERENCE, reason="swaps the agent with the reference")
def test_iscsi_volumes_outlast_a_swap_and_either_agent_disconnects_the_others(node, pods):
    volumes = [claim(pods, 2), claim(pods, 3, "raw", volumeMode="Block")]
    fields = {**AT_DATA, "volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}]}
    script = r"""echo x >>/data/runs; wc -l </data/runs
        head -c 3 /dev/raw | tr -d '\0'; echo; printf raw >/dev/raw; sync"""
    for name, successor, expected in (("ours", REFERENCE, ["1"]), ("theirs", AGENT, ["2", "raw"])):
        assert run(pods, name, script, volumes, fields) == expected
        node.agent = successor
        node.restart_agent()
        run(pods, f"after-{name}", "true", [], {})
        assert status(pods.ready(name, WAIT))["restartCount"] == 0
        # A kubelet that starts can report the node before it has looked up every claim.
        until(lambda: len(in_use(node)) == 2, "both volumes in use", WAIT, 1)
        remove(pods, name)
        wait_disconnected(node)
        assert node.sh("head -c 3 /var/lun3") == "raw"


def test_a_fibre_channel_lun_is_found_by_its_target_and_taken_out_of_the_kernel_afterwards(node, pods):
    disk = san.present_fc(node)
    volumes = [bind_claim(pods, {"fc": {"targetWWNs": [san.WWN], "lun": 0}})]
    assert run(pods, "p", "grep ' /data ' /proc/mounts | cut -d' ' -f1,3", volumes) == [f"/dev/{disk}", "ext4"]
    assert in_use(node) == [f"kubernetes.io/fc/[{san.WWN}]:0"]
    remove(pods, "p")
    wait_disconnected(node)
    assert not node.sh(f"ls /sys/block | grep -x {disk} || true")


EXPORT = [{"name": "data", "nfs": {"server": "127.0.0.1", "path": "/"}}]


def test_an_nfs_export_is_mounted_and_its_files_stay(node, pods):
    san.serve_nfs(node)
    assert run(pods, "p", "echo shared >/data/file; cat /data/file", EXPORT) == ["shared"]
    remove(pods, "p")
    assert node.sh(f"cat {san.EXPORT}/file; grep nfs4 /proc/mounts || true") == "shared\n"


@pytest.mark.beyond("the kubelet waits for a dead server to let it unmount")
def test_an_nfs_server_that_dies_holds_up_no_other_pod_and_no_deletion(node, pods):
    san.serve_nfs(node)
    run(pods, "p", "ls /data >/dev/null", EXPORT)
    node.sh("rpc.nfsd 0")
    try:
        run(pods, "other", "true", [], {})
        assert node.cluster.get(f"/api/v1/nodes/{node.name}/proxy/stats/summary")["node"]["fs"]["capacityBytes"]
        remove(pods, "p")
    finally:
        san.serve_nfs(node)
