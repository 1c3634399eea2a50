"""A CRI runtime that starts no process and answers at once, so that only the agent's own cost is left."""

import itertools
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from . import wire
from .node import SOCKET, Node
from .registry import BUSYBOX

Request = dict[int, list[Any]]
IMAGE: wire.Message = {1: "sha256:" + "0" * 64, 2: BUSYBOX, 4: 1 << 20}
CONSTANT_REPLIES: dict[str, wire.Message] = {
    "Version": {1: "0.1.0", 2: "model", 3: "1.0.0", 4: "v1"},
    "Status": {1: {1: [{1: "RuntimeReady", 2: 1}, {1: "NetworkReady", 2: 1}]}},
    "UpdateRuntimeConfig": {},
    "ImageStatus": {1: IMAGE},
    "ListImages": {1: IMAGE},
    "ImageFsInfo": {1: {2: {1: "/var/lib"}}},
    "ListContainerStats": {},
}
RUNNING, EXITED, NOT_READY = 1, 2, 1


@dataclass
class Pod:
    """Status messages, by id."""

    sandboxes: dict[bytes, wire.Message] = field(default_factory=dict)
    containers: dict[bytes, wire.Message] = field(default_factory=dict)


class ModelRuntime:
    """Serves the node's runtime socket in place of containerd. An id is the pod's UID, a dot and a number."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.pods: dict[bytes, Pod] = defaultdict(Pod)
        self.numbers = itertools.count(1)
        self.listeners: list[queue.SimpleQueue[bytes | None]] = []
        self.lock = threading.Lock()
        self.methods: dict[str, Callable[[Request], wire.Message]] = {
            "RunPodSandbox": self._run_sandbox,
            "StopPodSandbox": lambda request: self._change(request, {3: NOT_READY}),
            "RemovePodSandbox": self._remove,
            "PodSandboxStatus": lambda request: {1: self._status(request[1][0])},
            "ListPodSandbox": self._list_sandboxes,
            "CreateContainer": self._create_container,
            "StartContainer": lambda request: self._change(request, {3: RUNNING, 5: time.time_ns()}),
            "StopContainer": lambda request: self._change(request, {3: EXITED, 6: time.time_ns()}),
            "RemoveContainer": self._remove,
            "ContainerStatus": lambda request: {1: self._status(request[1][0])},
            "ListContainers": self._list_containers,
        }
        node.path(SOCKET).parent.mkdir(exist_ok=True)
        self.server = wire.serve(node.path(SOCKET), self._route)

    def _route(self, path: str) -> grpc.RpcMethodHandler | None:
        method = path.rpartition("/")[2]

        def answer(request: bytes, context: grpc.ServicerContext) -> bytes:
            with self.lock:
                try:
                    return wire.encode(self.methods[method](wire.decode(request)))
                except KeyError:
                    return context.abort(grpc.StatusCode.NOT_FOUND, "not found")

        if method == "GetContainerEvents":
            return grpc.unary_stream_rpc_method_handler(self._events)
        if method in CONSTANT_REPLIES:
            return grpc.unary_unary_rpc_method_handler(lambda *_: wire.encode(CONSTANT_REPLIES[method]))
        return grpc.unary_unary_rpc_method_handler(answer) if method in self.methods else None

    def _events(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        events: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.listeners.append(events)
        context.add_callback(lambda: events.put(None))
        while event := events.get():
            yield event
        self.listeners.remove(events)

    def _announce(self, identity: bytes) -> None:
        for events in self.listeners:
            events.put(wire.encode({1: identity, 4: {2: {2: _owner(identity)}}}))

    def _status(self, identity: bytes) -> wire.Message:
        pod = self.pods[_owner(identity)]
        return (pod.sandboxes | pod.containers)[identity]

    def _change(self, request: Request, change: wire.Message) -> wire.Message:
        self._status(request[1][0]).update(change)
        self._announce(request[1][0])
        return {}

    def _remove(self, request: Request) -> wire.Message:
        identity = request[1][0]
        pod = self.pods[_owner(identity)]
        pod.sandboxes.pop(identity, None)
        pod.containers.pop(identity, None)
        self._announce(identity)
        return {}

    def _run_sandbox(self, request: Request) -> wire.Message:
        config, number = wire.decode(request[1][0]), next(self.numbers)
        identity = b"%s.%d" % (wire.decode(config[1][0])[2][0], number)
        self.pods[_owner(identity)].sandboxes[identity] = {
            1: identity, 2: config[1], 3: 0, 4: time.time_ns(), 5: {1: f"10.245.{number >> 8 & 255}.{number & 255}"},
            7: config[6], 8: config.get(7, [])}
        self._announce(identity)
        return {1: identity}

    def _create_container(self, request: Request) -> wire.Message:
        sandbox, config = request[1][0], wire.decode(request[2][0])
        identity = b"%s.%d" % (_owner(sandbox), next(self.numbers))
        log = (wire.decode(request[3][0])[3][0] + b"/" + config[11][0]).decode()
        self.node.path(log).touch()
        self.pods[_owner(sandbox)].containers[identity] = {
            1: identity, 2: config[1], 3: 0, 4: time.time_ns(), 8: config[2], 9: IMAGE[1],
            12: config[9], 13: config[10], 14: config[7], 15: log}
        self._announce(identity)
        return {1: identity}

    def _selected(self, request: Request, selector: int) -> list[Pod]:
        """The only selector that it knows is a pod's UID."""
        labels = wire.decode(request.get(1, [b""])[0]).get(selector)
        return [self.pods[wire.decode(labels[0])[2][0]]] if labels else list(self.pods.values())

    def _list_sandboxes(self, request: Request) -> wire.Message:
        return {1: [{1: each[1], 2: each[2], 3: each[3], 5: each[7], 6: each[8]}
                    for pod in self._selected(request, 3) for each in pod.sandboxes.values()]}

    def _list_containers(self, request: Request) -> wire.Message:
        return {1: [{1: each[1], 2: sandbox, 3: each[2], 4: each[8], 5: each[9], 6: each[3], 8: each[12], 9: each[13]}
                    for pod in self._selected(request, 4) for sandbox in pod.sandboxes
                    for each in pod.containers.values()]}


def _owner(identity: bytes) -> bytes:
    return identity.partition(b".")[0]
