"""Volumes of the in-tree cloud kinds, which the agent hands to their CSI drivers."""

import json
from pathlib import PurePath

import pytest

from kubelab.plugins import CsiDriver
from kubelab.pods import Pods, container
from kubelab.storage import AT_DATA, STORAGE, attach, bind_claim, renamed, wait_released
from kubelab.tools import AGENT, REFERENCE, until
from kubelab.workloads import mount

QUICK = {"nodeStatusUpdateFrequency": "2s", "syncFrequency": "3s"}
AZURE_DISK = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/"
AZURE_SECRET = "azure-storage-account-a-secret"
# By driver: the kind's source for a disk of some name, that disk's handle, and the volume's attributes.
KINDS = {
    "ebs.csi.aws.com": (lambda disk: {"awsElasticBlockStore": {"volumeID": f"aws:///vol-{disk}", "partition": 1}},
                        "vol-{disk}", {"partition": "1"}),
    "pd.csi.storage.gke.io": (lambda disk: {"gcePersistentDisk": {"pdName": disk}},
                              "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/{disk}", {"partition": ""}),
    "disk.csi.azure.com": (
        lambda disk: {"azureDisk": {"diskName": disk, "diskURI": AZURE_DISK + disk, "kind": "Managed"}},
        AZURE_DISK + "{disk}", {"kind": "Managed", "cachingmode": "ReadWrite", "fstype": "ext4"}),
    "file.csi.azure.com": (lambda disk: {"azureFile": {"secretName": AZURE_SECRET, "shareName": "s"}},
                           "#a#s#{name}#{namespace}", {"sharename": "s"}),
    "cinder.csi.openstack.org": (lambda disk: {"cinder": {"volumeID": disk}}, "{disk}", {}),
    "csi.vsphere.vmware.com": (lambda disk: {"vsphereVolume": {"volumePath": f"vols/{disk}.vmdk"}},
                               "vols/{disk}.vmdk", {}),
    "pxd.portworx.com": (lambda disk: {"portworxVolume": {"volumeID": disk}}, "{disk}", {}),
}


@pytest.fixture
def node(make_node):
    return make_node(QUICK)


@pytest.fixture
def install(cluster, plug):
    """Starts a driver under a cloud's name. It has no CSIDriver object, so its volumes must be attached."""
    def start(node, name):
        driver = plug(renamed(CsiDriver(node), name))
        driver.wait_registered()
        return driver

    return start


def attach_all(cluster, node, count):
    """Does the work of every driver's attacher."""
    def names():
        found = [item["metadata"]["name"] for item in cluster.get(f"{STORAGE}/volumeattachments")["items"]
                 if item["spec"]["nodeName"] == node.name]
        return len(found) == count and found

    for name in until(names, "a VolumeAttachment for each volume"):
        cluster.patch(f"{STORAGE}/volumeattachments/{name}/status", {"status": {"attached": True}})


def test_a_volume_of_the_in_tree_ebs_kind_is_served_by_the_csi_driver(cluster, node, pods, install):
    """What the `gp2` class of EKS makes."""
    driver = install(node, "ebs.csi.aws.com")
    data = bind_claim(pods, {"awsElasticBlockStore": {"volumeID": "aws://us-east-1a/vol-0123abcd", "fsType": "ext4"}})
    pods.create("app", container(**AT_DATA), volumes=[data])
    attach(cluster, driver)
    pods.ready("app", 40)
    assert list(driver.published.values()) == ["vol-0123abcd"]


@pytest.mark.parametrize("agents", [(REFERENCE, AGENT), (AGENT, REFERENCE)], ids=["from the kubelet", "and back"])
def test_in_tree_volumes_of_every_kind_stay_mounted_through_a_swap(cluster, make_node, install, agents):
    def migrated_plugins():
        annotations = cluster.get(f"{STORAGE}/csinodes/{node.name}")["metadata"]["annotations"]
        return annotations["storage.alpha.kubernetes.io/migrated-plugins"]

    def records():
        return {target: json.loads(node.path(str(PurePath(target).with_name("vol_data.json"))).read_text())
                for driver in drivers for target in driver.published}

    node = make_node(QUICK, agent=agents[0])
    pods, drivers = Pods(cluster, node.name), [install(node, name) for name in KINDS]
    pods.add("secrets", {"metadata": {"name": AZURE_SECRET}, "stringData": {"key": "sesame"}})
    volumes, handles = [], {}
    for number, (driver, (source, handle, _)) in enumerate(KINDS.items()):
        claimed, inline = f"{pods.namespace}-claimed{number}", f"{pods.namespace}-inline{number}"
        volumes += [bind_claim(pods, source(claimed), claimed, claimed), {"name": inline, **source(inline)}]
        handles[driver] = {handle.format(disk=name, name=name, namespace=pods.namespace) for name in (claimed, inline)}
    uid = pods.create("app", container(volumeMounts=[mount(volume["name"], f"/mnt/{number}")
                                                     for number, volume in enumerate(volumes)]),
                      volumes=volumes)["metadata"]["uid"]
    attach_all(cluster, node, len(volumes))
    pods.ready("app", 90)
    annotation, before = migrated_plugins(), records()
    assert len(annotation.split(",")) == len(KINDS)

    node.agent = agents[1]
    node.restart_agent()
    for driver in drivers:
        until(lambda driver=driver: len(driver.called("NodePublishVolume")) >= 4, "each volume published again", 90)
    for driver in drivers:
        assert sorted(driver.published.values()) == sorted(handles[driver.name])
        assert not driver.called("NodeUnpublishVolume") and not driver.called("NodeUnstageVolume")
        for calls in map(driver.called, ("NodeStageVolume", "NodePublishVolume")):
            assert all(call in calls[:2] for call in calls), "the second agent's arguments are not the first's"
        for call in driver.called("NodeStageVolume"):
            assert call.context == KINDS[driver.name][2]
            assert call.secrets == ({"key": "sesame"} if driver.name == "file.csi.azure.com" else {})
    assert (migrated_plugins(), records()) == (annotation, before)
    assert pods.get("app")["status"]["containerStatuses"][0]["restartCount"] == 0

    pods.delete("app")
    pods.gone("app")
    for driver in drivers:
        wait_released(driver, uid)
