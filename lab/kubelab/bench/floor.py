"""What the runtime alone takes: a pod's CRI calls, made one after another on a node with no agent."""

import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .. import wire
from ..cluster import Cluster, Json
from ..cri import Runtime
from ..node import Node
from ..registry import BUSYBOX
from ..tools import until

OWN_PIDS = {2: 1}
# Every kubelet asks for the runtime's default seccomp profile on the sandbox, and runc compiles it each time.
SANDBOX_SECURITY = {1: OWN_PIDS, 9: {1: 0}}
EXITED = 2
AT_A_TIME = 2 * len(os.sched_getaffinity(0))  # as keelet makes sandboxes: fewer or more take longer


class Floor:
    def __init__(self, cluster: Cluster) -> None:
        self.node = Node(cluster, systemd=True, start=False)
        self.node.start_runtime()
        self.call = Runtime(self.node).call
        self.call("PullImage", {1: {1: BUSYBOX}})
        self.images = {BUSYBOX}
        self.running: dict[bytes, list[bytes]] = {}

    def start(self, containers: Sequence[Json], init: Sequence[Json] = ()) -> float:
        """Seconds to start a pod of these containers, after those of `init` have run to their end."""
        uid = str(uuid.uuid4())
        config = {1: {1: uid, 2: uid, 3: "floor"}, 2: "floor", 3: f"/var/log/{uid}",
                  8: {1: "/floor.slice", 2: SANDBOX_SECURITY}}
        began = time.time()
        sandbox = self.call("RunPodSandbox", {1: config})[1][0]
        for container in init:
            self._await_exit(self._run(container, sandbox, config))
        self.running[sandbox] = [self._run(container, sandbox, config) for container in containers]
        return time.time() - began

    def start_many(self, count: int, containers: Sequence[Json]) -> float:
        """Seconds to start that many such pods, a few at a time."""
        began = time.time()
        with ThreadPoolExecutor(AT_A_TIME) as pool:
            list(pool.map(self.start, [containers] * count))
        return time.time() - began

    def stop(self) -> float:
        """Seconds to stop the last pod. Its removal does not count."""
        began, (sandbox, containers) = time.time(), self.running.popitem()
        for container in containers:
            self.call("StopContainer", {1: container, 2: 30})
        self.call("StopPodSandbox", {1: sandbox})
        stopped = time.time() - began
        self.call("RemovePodSandbox", {1: sandbox})
        return stopped

    def _run(self, container: Json, sandbox: bytes, sandbox_config: wire.Message) -> bytes:
        name, image = container["name"], container["image"]
        if image not in self.images:
            self.call("PullImage", {1: {1: image}})
            self.images.add(image)
        config = {1: {1: name}, 2: {1: image}, 3: container["command"], 11: f"{name}.log", 15: {2: {3: OWN_PIDS}}}
        created = self.call("CreateContainer", {1: sandbox, 2: config, 3: sandbox_config})[1][0]
        self.call("StartContainer", {1: created})
        return created

    def _await_exit(self, container: bytes) -> None:
        until(lambda: wire.decode(self.call("ContainerStatus", {1: container})[1][0]).get(3) == [EXITED],
              "the init container's end", every=0.005)
