"""Small real plugins for a node: a CSI driver, a device plugin, a DRA driver, and a podresources client.

A running plugin keeps the node's disk busy: stop it before the node is powered off.
"""

import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import SimpleNamespace as Call
from typing import Any

import grpc

from . import wire
from .cluster import DRA, Json
from .node import Node
from .tools import until

ROOT = "/var/lib/kubelet"
DEVICE_REGISTRY = f"{ROOT}/device-plugins/kubelet.sock"
POD_RESOURCES = f"{ROOT}/pod-resources/kubelet.sock"


class Fields:
    """A protobuf message, read by field number."""

    def __init__(self, data: bytes) -> None:
        self.values = wire.decode(data)

    def texts(self, field: int) -> list[str]:
        return [value.decode() for value in self.values.get(field, [])]

    def text(self, field: int) -> str:
        return "".join(self.texts(field)[-1:])

    def number(self, field: int) -> int:
        return self.values.get(field, [0])[-1]

    def numbers(self, field: int) -> list[int]:
        """A repeated field of numbers below 128, packed or not."""
        return [n for value in self.values.get(field, []) for n in ([value] if isinstance(value, int) else value)]

    def messages(self, field: int) -> list["Fields"]:
        return [Fields(value) for value in self.values.get(field, [])]

    def message(self, field: int) -> "Fields":
        return Fields(b"".join(self.values.get(field, [])))

    def map(self, field: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(field)}


def _entries(mapping: dict[str, Any]) -> list[wire.Message]:
    return [{1: key, 2: value} for key, value in mapping.items()]


def _ask(node: Node, socket: str, method: str, request: wire.Message, authority: str) -> Fields:
    options = [("grpc.default_authority", authority), ("grpc.max_reconnect_backoff_ms", 200),
               ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"unix:{node.path(socket)}", options) as channel:
        return Fields(channel.unary_unary(method)(wire.encode(request), 30, wait_for_ready=True))


class Refusal(Exception):
    """Raised with a grpc.StatusCode and a message to fail the call in progress."""


class Plugin:
    """Answers each RPC with the method of the same name.

    `hooks` maps an RPC's name to a function that is given the usual work, to do, delay or replace with a Refusal.
    """

    services: tuple[str, ...]
    sockets: list[str]

    def __init__(self, node: Node) -> None:
        self.node = node
        self.calls: list[Call] = []
        self.hooks: dict[str, Callable[[Callable[[], Any]], Any]] = {}
        self.servers: list[grpc.Server] = []

    def start(self) -> None:
        self.stop()
        for socket in map(self.node.path, self.sockets):
            socket.parent.mkdir(parents=True, exist_ok=True)
            socket.unlink(missing_ok=True)
            self.servers.append(wire.serve(socket, self._route))

    def stop(self) -> None:
        while self.servers:
            self.servers.pop().stop(0).wait()
            self.node.path(self.sockets[len(self.servers)]).unlink(missing_ok=True)

    def called(self, method: str) -> list[Call]:
        return [call for call in self.calls if call.method == method]

    def _note(self, method: str, **arguments: object) -> None:
        self.calls.append(Call(method=method, **arguments))

    def _parse(self, method: str, request: Fields) -> Any:
        return request

    def _route(self, path: str) -> grpc.RpcMethodHandler | None:
        _, service, method = path.split("/")
        if service not in self.services or not hasattr(self, method):
            return None

        def unary(data: bytes, context: grpc.ServicerContext) -> bytes:
            request = self._parse(method, Fields(data))
            hook = self.hooks.get(method, lambda work: work())
            try:
                return wire.encode(hook(lambda: getattr(self, method)(request)) or {})
            except Refusal as refusal:
                return context.abort(*refusal.args)

        if method in ("ListAndWatch", "NodeWatchResources"):
            return grpc.unary_stream_rpc_method_handler(getattr(self, method))
        return grpc.unary_unary_rpc_method_handler(unary)


class DiscoveredPlugin(Plugin):
    """A plugin that the agent finds by its socket in plugins_registry."""

    def __init__(self, node: Node, name: str, kind: str, version: str) -> None:
        super().__init__(node)
        self.name, self.kind, self.versions = name, kind, [version]
        self.sockets = [f"{ROOT}/plugins/{name}/plugin.sock", f"{ROOT}/plugins_registry/{name}-reg.sock"]

    def wait_registered(self, times: int = 1) -> None:
        until(lambda: sum(call.registered for call in self.called("NotifyRegistrationStatus")) >= times,
              f"{self.name} registered")

    def GetInfo(self, _: Fields) -> wire.Message:
        return {1: self.kind, 2: self.name, 3: self.sockets[0], 4: self.versions}

    def NotifyRegistrationStatus(self, status: Fields) -> None:
        self._note("NotifyRegistrationStatus", registered=bool(status.number(1)), error=status.text(2))


class CsiDriver(DiscoveredPlugin):
    """Keeps each volume in `store`, as a folder or a loop device, and bind-mounts it where it is told.

    Calls that come in an order which the CSI specification forbids are refused, and listed in `violations`.
    """

    STAGE, STATS, EXPAND, MOUNT_GROUP = 1, 2, 3, 6
    ARGUMENTS = {  # in the order of their field numbers
        "NodeStageVolume": "volume publish_context staging capability secrets context",
        "NodePublishVolume": "volume publish_context staging target capability readonly secrets context",
        "NodeUnpublishVolume": "volume target",
        "NodeUnstageVolume": "volume staging",
        "NodeGetVolumeStats": "volume target staging",
        "NodeExpandVolume": "volume target size staging capability secrets",
    }
    services = ("pluginregistration.Registration", "csi.v1.Identity", "csi.v1.Node")
    store = "/var/lib/csi-lab"

    def __init__(self, node: Node, capabilities: tuple[int, ...] = (STAGE,)) -> None:
        super().__init__(node, f"{node.name}.csi.lab", "CSIPlugin", "1.0.0")
        self.capabilities = capabilities
        self.staged: dict[str, str] = {}  # volume, by path
        self.published: dict[str, str] = {}
        self.violations: list[str] = []

    def _parse(self, method: str, request: Fields) -> Any:
        if method not in self.ARGUMENTS:
            return request
        arguments: Json = {}
        for field, name in enumerate(self.ARGUMENTS[method].split(), 1):
            if name == "capability":
                capability = request.message(field)
                mount = capability.message(2)
                arguments |= {"block": 1 in capability.values, "access": capability.message(3).number(1),
                              "fs_type": mount.text(1), "flags": mount.texts(2), "group": mount.text(3)}
            elif name == "size":
                arguments[name] = request.message(field).number(1)
            elif name == "readonly":
                arguments[name] = bool(request.number(field))
            else:
                arguments[name] = request.map(field) if name.endswith(("context", "secrets")) else request.text(field)
        self._note(method, **arguments)
        return Call(**arguments)

    def _require(self, holds: bool, violation: str) -> None:
        if not holds:
            self.violations.append(violation)
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, violation)

    def _bind(self, source: str, target: str) -> None:
        self.node.sh(f"mountpoint -q {target} || mount --bind {source} {target}")

    def _unbind(self, target: str) -> None:
        self.node.sh(f"! mountpoint -q {target} || umount {target}")

    def GetPluginInfo(self, _: Fields) -> wire.Message:
        return {1: self.name, 2: "1"}

    def Probe(self, _: Fields) -> None:
        pass

    def NodeGetInfo(self, _: Fields) -> wire.Message:
        return {1: f"id-of-{self.node.name}", 2: 7, 3: {1: _entries({"csi.lab/rack": "r1"})}}

    def NodeGetCapabilities(self, _: Fields) -> wire.Message:
        return {1: [{1: {1: capability}} for capability in self.capabilities]}

    def NodeStageVolume(self, call: Call) -> None:
        self._require(self.node.path(call.staging).is_dir(), "staged at a folder that does not exist")
        if not call.block:
            self.node.path(f"{self.store}/{call.volume}").mkdir(parents=True, exist_ok=True)
            self._bind(f"{self.store}/{call.volume}", call.staging)
        self.staged[call.staging] = call.volume

    def NodePublishVolume(self, call: Call) -> None:
        if self.STAGE in self.capabilities and call.context.get("csi.storage.k8s.io/ephemeral") != "true":
            self._require(self.staged.get(call.staging) == call.volume, "published before it was staged")
        self._require(self.node.path(str(PurePath(call.target).parent)).is_dir(), "the target has no parent")
        source = f"{self.store}/{call.volume}"
        self.node.sh(f"[ -e {call.target} ] || touch {call.target}" if call.block else
                     f"mkdir -p {source} {call.target}")
        self._bind(source, call.target)
        self.published[call.target] = call.volume

    def NodeUnpublishVolume(self, call: Call) -> None:
        self._unbind(call.target)
        self.node.sh(f"rm -df {call.target}")
        self.published.pop(call.target, None)

    def NodeUnstageVolume(self, call: Call) -> None:
        self._require(call.volume not in self.published.values(), "unstaged while still published")
        self._unbind(call.staging)
        self.staged.pop(call.staging, None)

    def NodeGetVolumeStats(self, _: Call) -> wire.Message:
        return {1: [{1: 7000, 2: 10000, 3: 3000, 4: 1}, {1: 60, 2: 100, 3: 40, 4: 2}]}

    def NodeExpandVolume(self, call: Call) -> wire.Message:
        return {1: call.size}


class DevicePlugin(Plugin):
    """Gives a container its devices' names in $WIDGETS, a /dev/<name> for each, and a read-only /opt/widget."""

    services = ("v1beta1.DevicePlugin",)

    def __init__(self, node: Node, count: int = 2, resource: str = "lab.example/widget", *,
                 numa: int | None = None, choosy: bool = False) -> None:
        """A `choosy` plugin prefers its highest-numbered devices, and asks for PreStartContainer."""
        super().__init__(node)
        self.resource, self.numa, self.choosy = resource, numa, choosy
        self.health = {f"w{n}": "Healthy" for n in range(count)}  # changes are streamed to the agent
        self.sockets = [f"{ROOT}/device-plugins/{resource.partition('/')[2]}.sock"]
        node.write("/var/lib/widget/version", "42\n")

    def register(self, authority: str = "localhost", version: str = "v1beta1") -> None:
        request = {1: version, 2: PurePath(self.sockets[0]).name, 3: self.resource, 4: self._options()}
        _ask(self.node, DEVICE_REGISTRY, "/v1beta1.Registration/Register", request, authority)

    def _options(self) -> wire.Message:
        return {1: self.choosy, 2: self.choosy}

    def GetDevicePluginOptions(self, _: Fields) -> wire.Message:
        return self._options()

    def ListAndWatch(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        ended, sent = threading.Event(), None
        context.add_callback(ended.set)
        topology = {} if self.numa is None else {3: {1: {1: self.numa}}}
        while context.is_active() and not ended.wait(0.1):
            if sent != self.health:
                sent = dict(self.health)
                yield wire.encode({1: [{1: name, 2: health, **topology} for name, health in sent.items()]})

    def GetPreferredAllocation(self, request: Fields) -> wire.Message:
        def choose(wish: Fields) -> list[str]:
            return list(dict.fromkeys(wish.texts(2) + sorted(wish.texts(1), reverse=True)))[:wish.number(3)]

        return {1: [{1: choose(wish)} for wish in request.messages(1)]}

    def Allocate(self, request: Fields) -> wire.Message:
        wanted = [sorted(container.texts(1)) for container in request.messages(1)]
        return {1: [{1: _entries({"WIDGETS": " ".join(names)}),
                     2: {1: "/opt/widget", 2: "/var/lib/widget", 3: True},
                     3: [{1: f"/dev/{name}", 2: "/dev/zero", 3: "rw"} for name in names]} for names in wanted]}

    def PreStartContainer(self, request: Fields) -> None:
        self._note("PreStartContainer", devices=sorted(request.texts(1)))


class DraDriver(DiscoveredPlugin):
    """Prepares a claim's devices as CDI devices, each of which sets $GPU_<device> in the container."""

    services = ("pluginregistration.Registration", "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
                "v1alpha1.DRAResourceHealth")
    devices = ("a", "b")

    def __init__(self, node: Node) -> None:
        super().__init__(node, f"{node.name}.dra.lab", "DRAPlugin", "v1.DRAPlugin")
        self.prepared: set[str] = set()  # claims' names
        self.error = ""  # while set, each claim's answer
        self.health: dict[str, str] = {}  # "Healthy" or "Unhealthy" by device, streamed to the agent
        node.write("/etc/cdi/lab.json", {"cdiVersion": "0.5.0", "kind": "dra.lab/gpu", "devices": [
            {"name": name, "containerEdits": {"env": [f"GPU_{name}=1"]}} for name in self.devices]})

    def _answer(self, method: str, request: Fields, work: Callable[[str, str], wire.Message], error: int) -> Any:
        answers = {}
        for claim in request.messages(1):
            namespace, uid, name = map(claim.text, (1, 2, 3))
            self._note(method, namespace=namespace, uid=uid, claim=name)
            answers[uid] = {error: self.error} if self.error else work(namespace, name)
        return {1: _entries(answers)}

    def NodeWatchResources(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        ended, numbers = threading.Event(), {"Healthy": 1, "Unhealthy": 2}
        context.add_callback(ended.set)
        while context.is_active() and not ended.wait(0.5):
            yield wire.encode({1: [{1: {1: self.node.name, 2: name}, 2: numbers[health]}
                                   for name, health in list(self.health.items())]})

    def NodePrepareResources(self, request: Fields) -> wire.Message:
        def prepare(namespace: str, name: str) -> wire.Message:
            claim = self.node.cluster.get(f"{DRA}/namespaces/{namespace}/resourceclaims/{name}")
            self.prepared.add(name)
            return {1: [{1: got["request"], 2: got["pool"], 3: got["device"], 4: f"dra.lab/gpu={got['device']}"}
                        for got in claim["status"]["allocation"]["devices"]["results"]]}

        return self._answer("NodePrepareResources", request, prepare, error=2)

    def NodeUnprepareResources(self, request: Fields) -> wire.Message:
        def unprepare(_: str, name: str) -> wire.Message:
            self.prepared.discard(name)
            return {}

        return self._answer("NodeUnprepareResources", request, unprepare, error=1)


class PodResources:
    """The podresources API. Answers hold `devices` by resource, `cpus`, `memory` and `claims`."""

    def __init__(self, node: Node, authority: str = "localhost") -> None:
        self.node, self.authority = node, authority

    def containers(self) -> dict[str, Json]:
        """What each container holds, by "pod/container"."""
        return {f"{pod.text(1)}/{container.text(1)}": _holdings(container, 2)
                for pod in self._call("List").messages(1) for container in pod.messages(3)}

    def allocatable(self) -> Json:
        return _holdings(self._call("GetAllocatableResources"), 1)

    def _call(self, method: str) -> Fields:
        return _ask(self.node, POD_RESOURCES, f"/v1.PodResourcesLister/{method}", {}, self.authority)


def _holdings(message: Fields, first: int) -> Json:
    devices: dict[str, list[str]] = {}
    for entry in message.messages(first):
        devices[entry.text(1)] = sorted(devices.get(entry.text(1), []) + entry.texts(2))
    return {
        "devices": devices,
        "cpus": sorted(message.numbers(first + 1)),
        "memory": [(block.text(1), block.number(2), [numa.number(1) for numa in block.message(3).messages(1)])
                   for block in message.messages(first + 2)],
        "claims": [(claim.text(2), device.text(2), device.text(4))
                   for claim in message.messages(first + 3) for device in claim.messages(4)],
    }
