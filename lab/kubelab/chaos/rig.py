"""A node whose every peer can be hurt: its runtime, its API server, a CSI driver and a device plugin."""

import contextlib
import http.client
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from ..cluster import ApiError, Cluster
from ..cri import Relay
from ..faults import Link, boot
from ..front import Front
from ..node import Node
from ..plugins import DEVICE_REGISTRY, CsiDriver, DevicePlugin
from ..storage import bind_claim, install_csi
from ..tools import until

CONFIG = {
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
    "nodeLeaseDurationSeconds": 16,
    "runtimeRequestTimeout": "30s",
    "volumeStatsAggPeriod": "2s",
}
NAME_SERVER = "127.0.0.53"  # the node's own, where nothing listens unless a fault does
CSI_CALLS = ("NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume", "NodeGetVolumeStats")

T = TypeVar("T")


def persistently(call: Callable[[], T]) -> T | None:
    """Makes an API call, through an outage if need be. `None` means that an earlier try may have done the work."""

    def attempt() -> list[T | None]:
        try:
            return [call()]
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return [None]
        except http.client.HTTPException:
            return []

    return until(attempt, "an answer from the API server", 120, 0.5)[0]


class Rig:
    """With `balanced`, the API server is behind an HTTP/1.1 load balancer. Otherwise it is at the end of a TCP link."""

    def __init__(self, cluster: Cluster, balanced: bool) -> None:
        self.cluster = cluster
        self.node = Node(cluster, CONFIG, start=False)
        self.node.write("/etc/resolv.conf", f"nameserver {NAME_SERVER}\noptions timeout:30 attempts:2\n")
        self.relay = Relay(self.node)
        self.route = Front(self.node) if balanced else Link(self.node)
        self.pods = boot(self.node)

        self.csi = install_csi(CsiDriver.start, self.node, (CsiDriver.STAGE, CsiDriver.STATS))
        self.csi_lock = threading.Lock()
        self.mend_csi()
        self.claims = [bind_claim(self.pods, {"csi": {"driver": self.csi.name, "volumeHandle": name}}, name,
                                  f"{self.pods.namespace}-{name}") for name in ("disk0", "disk1")]

        self.devices = DevicePlugin(self.node, count=4)
        self.devices_lock = threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self._keep_devices_registered, daemon=True).start()

    def mend_csi(self) -> None:
        """Has the driver take one call at a time, as a real one does for each volume."""

        def in_turn(work: Callable[[], Any]) -> Any:
            with self.csi_lock:
                return work()

        self.csi.hooks.update(dict.fromkeys(CSI_CALLS, in_turn))

    @contextlib.contextmanager
    def without_device_plugin(self) -> Iterator[None]:
        with self.devices_lock:
            self.devices.stop()
            yield

    def close(self) -> None:
        self.closed.set()
        with self.without_device_plugin():
            self.csi.stop()
            self.node.destroy()

    def _keep_devices_registered(self) -> None:
        """Like a real plugin, it registers again whenever a new agent has deleted its socket."""
        while not self.closed.wait(0.5):
            with self.devices_lock:
                socket, registry = self.node.path(self.devices.sockets[0]), self.node.path(DEVICE_REGISTRY)
                if self.closed.is_set() or socket.exists() or not registry.exists():
                    continue
                try:
                    self.devices.start()
                    self.devices.register()
                except grpc.RpcError:
                    self.devices.stop()
