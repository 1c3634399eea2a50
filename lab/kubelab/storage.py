"""Storage for a scenario's pods: an installed CSI driver, and claims that are bound to volumes."""

from collections.abc import Callable, Sequence
from typing import Any

from .cluster import Cluster, Json
from .node import Node
from .plugins import ROOT, CsiDriver
from .pods import Pods
from .tools import until

STORAGE = "/apis/storage.k8s.io/v1"
AT_DATA = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}


def install_csi(plug: Callable[[CsiDriver], object], node: Node, capabilities: tuple[int, ...] = (CsiDriver.STAGE,),
                **spec: object) -> CsiDriver:
    """Starts a driver, with `spec` in its CSIDriver object, and waits until the agent has registered it."""
    driver = CsiDriver(node, capabilities)
    node.cluster.request("POST", f"{STORAGE}/csidrivers", {
        "metadata": {"name": driver.name}, "spec": {"attachRequired": False, **spec}})
    plug(driver)
    driver.wait_registered()
    return driver


def renamed(driver: CsiDriver, name: str) -> CsiDriver:
    """Gives another name to a driver that has not been started."""
    driver.name = name
    driver.sockets = [f"{ROOT}/plugins/{name}/plugin.sock", f"{ROOT}/plugins_registry/{name}-reg.sock"]
    return driver


def bind_claim(pods: Pods, source: Json, name: str = "data", volume: str = "", annotations: Json | None = None,
               **shape: object) -> Json:
    """Binds the claim `name` to a new volume with the fields in `source`, and returns a pod's volume for it.

    `shape` holds the fields that the claim and the volume share. The volume is named as the namespace is.
    """
    shape = {"accessModes": ["ReadWriteOnce"], "storageClassName": pods.namespace, **shape}
    size, volume = {"storage": "1Gi"}, volume or pods.namespace
    pods.cluster.request("POST", "/api/v1/persistentvolumes", {
        "metadata": {"name": volume, "annotations": annotations or {}}, "spec": {"capacity": size, **shape, **source}})
    pods.add("persistentvolumeclaims", {"metadata": {"name": name}, "spec": {
        "resources": {"requests": size}, "volumeName": volume, **shape}})
    until(lambda: pods.cluster.get(f"{pods.base}/persistentvolumeclaims/{name}")["status"]["phase"] == "Bound",
          f"the claim {name} Bound")
    return {"name": name, "persistentVolumeClaim": {"claimName": name}}


def provision(pods: Pods, driver: CsiDriver, csi: Json | None = None, options: Sequence[str] = (),
              **shape: Any) -> Json:
    """Binds the claim "data" to the driver's volume "disk", and returns the pod fields that use it."""
    source = {"mountOptions": options, "csi": {"driver": driver.name, "volumeHandle": "disk", **(csi or {})}}
    return {"volumes": [bind_claim(pods, source, **shape)]}


def local_claim(node: Node, pods: Pods, name: str, **annotations: str) -> Json:
    """Binds a claim to the node's new directory /var/<name>, and returns a pod's volume for it."""
    node.sh(f"mkdir /var/{name}")
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}]}
    source = {"local": {"path": f"/var/{name}"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}}}
    return bind_claim(pods, source, name, f"{pods.namespace}-{name}", annotations)


def attach(cluster: Cluster, driver: CsiDriver) -> None:
    """Does the work of the driver's attacher."""
    [name] = until(lambda: [item["metadata"]["name"] for item in cluster.get(f"{STORAGE}/volumeattachments")["items"]
                            if item["spec"]["attacher"] == driver.name], "a VolumeAttachment")
    cluster.patch(f"{STORAGE}/volumeattachments/{name}/status", {"status": {"attached": True}})


def wait_released(driver: CsiDriver, *uids: str) -> None:
    """Waits until the driver holds no volume, and the pods with these UIDs have no directory."""
    until(lambda: not driver.published and not driver.staged, "every volume unpublished and unstaged")
    assert not driver.violations
    until(lambda: not any(driver.node.path(f"{ROOT}/pods/{uid}").exists() for uid in uids),
          "the pods' directories removed")
