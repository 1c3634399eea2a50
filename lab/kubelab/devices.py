"""Devices for a scenario's pods: a device plugin's widgets, and a DRA driver's GPUs."""

import re
from collections.abc import Callable
from typing import Any

from .cluster import DRA, Json
from .node import Node
from .plugins import DevicePlugin, DraDriver
from .pods import IDLE, Pods, container
from .tools import until

WIDGET = "lab.example/widget"


def advertised(node: Node) -> tuple[int, ...]:
    """Widgets in the node's capacity, and how many of them are allocatable."""
    return tuple(int(node.object()["status"][key].get(WIDGET, 0)) for key in ("capacity", "allocatable"))


def install_widgets(plug: Callable[[DevicePlugin], object], node: Node, count: int = 2, **options: Any) -> DevicePlugin:
    """Starts a device plugin, and waits until the node advertises its devices."""
    plugin = DevicePlugin(node, count, **options)
    plug(plugin)
    plugin.register()
    until(lambda: advertised(node) == (count, count), "the devices advertised")
    return plugin


def wanting(count: int, script: str = IDLE, **fields: Any) -> Json:
    """A container that asks for widgets."""
    return container(script, resources={"limits": {WIDGET: str(count)}}, **fields)


def widgets(pods: Pods, name: str, container: str = "main") -> list[str]:
    """The widgets that a container was given, once its pod is ready."""
    pods.ready(name)
    return pods.exec(name, "echo $WIDGETS", container).split()


def install_dra(plug: Callable[[DraDriver], object], node: Node, **device_class: object) -> DraDriver:
    """Starts a DRA driver, and publishes its class and its devices."""
    driver = DraDriver(node)
    plug(driver)
    driver.wait_registered()
    node.cluster.request("POST", f"{DRA}/deviceclasses", {"metadata": {"name": driver.name}, "spec": {
        "selectors": [{"cel": {"expression": f'device.driver == "{driver.name}"'}}], **device_class}})
    node.cluster.request("POST", f"{DRA}/resourceslices", {"metadata": {"name": driver.name}, "spec": {
        "driver": driver.name, "nodeName": node.name, "devices": [{"name": name} for name in driver.devices],
        "pool": {"name": node.name, "generation": 1, "resourceSliceCount": 1}}})
    return driver


def create_claim(pods: Pods, driver: DraDriver, name: str) -> Json:
    return pods.cluster.request("POST", f"{DRA}/namespaces/{pods.namespace}/resourceclaims", {
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": driver.name}}]}}})


def schedule_with_claim(pods: Pods, name: str, claim: str, *others: Json) -> Json:
    """Leaves the pod to the scheduler, which allocates the claim."""
    return pods.create(name, container(resources={"claims": [{"name": "gpu"}]}), *others, nodeName=None,
                       resourceClaims=[{"name": "gpu", "resourceClaimName": claim}])


def gpus(pods: Pods, name: str, container: str = "main") -> list[str]:
    """The GPUs that a container was given, once its pod is ready."""
    pods.ready(name)
    # Under Docker, `exec` does not get the variables of CDI devices.
    return re.findall(r"^GPU_(\w+)=", pods.exec(name, r"tr '\0' '\n' </proc/1/environ", container), re.MULTILINE)
