"""What goes wrong. Each fault is a context that lasts until it is left, and then mends what it broke.

A *local* fault hurts some pods, and every other must carry on as if nothing were wrong. An *outage* takes away
something that all pods need: they may wait, but nothing that runs may be harmed.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from random import Random
from typing import Any, NamedTuple

import grpc
from grpc import StatusCode

from ..cri import Hook, hanging
from ..faults import Link
from ..front import Front
from ..mounts import hung_mount
from ..plugins import ROOT, Refusal
from ..tools import until
from ..workloads import mount
from . import processes, specs
from .rig import CSI_CALLS, NAME_SERVER, Rig
from .workload import PREFIX, Workload

CHANGES = ["RunPodSandbox", "StopPodSandbox", "RemovePodSandbox",
           "CreateContainer", "StartContainer", "StopContainer", "RemoveContainer"]
READS = ["ListPodSandbox", "ListContainers", "PodSandboxStatus", "ContainerStatus", "ImageStatus", "ListContainerStats"]
DEAF_SERVER = f"""import signal, socket
with socket.socket(type=socket.SOCK_DGRAM) as deaf:
    deaf.bind(("{NAME_SERVER}", 53))
    signal.pause()"""
_control_plane = threading.Lock()  # the nodes of a run share it


class Scene(NamedTuple):
    rig: Rig
    workload: Workload
    dice: Random


Fault = Callable[[Scene], AbstractContextManager[None]]


@contextlib.contextmanager
def _hooked(rig: Rig, methods: list[str], hook: Hook) -> Iterator[None]:
    rig.relay.hooks.update(dict.fromkeys(methods, hook))
    try:
        yield
    finally:
        rig.relay.hooks.clear()


@contextlib.contextmanager
def _stalled() -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """A plugin's hook that hangs until the end of the context, and then fails."""
    release = threading.Event()

    def hook(_work: Callable[[], Any]) -> Any:
        release.wait()
        raise Refusal(StatusCode.ABORTED, "the plugin was stuck")

    try:
        yield hook
    finally:
        release.set()


# Local faults


@contextlib.contextmanager
def hang_mount_in_volume(scene: Scene) -> Iterator[None]:
    """Leaves the mount dead, for the pod's deletion to deal with."""
    node = scene.rig.node
    uids = sorted({process.uid for process in processes.running(node) if process.pod in scene.workload.servers})
    with contextlib.ExitStack() as mounts:
        for uid in scene.dice.sample(uids, min(2, len(uids))):
            path = f"{ROOT}/pods/{uid}/volumes/kubernetes.io~empty-dir/work/{scene.workload.name('bucket')}"
            mounts.enter_context(hung_mount(node, path))
        yield


@contextlib.contextmanager
def hang_host_path(scene: Scene) -> Iterator[None]:
    """A pod waits for the path, and can be deleted while it still hangs."""
    name = scene.workload.name("waiter")
    spec = specs.job(name)
    spec["volumes"] = [*spec["volumes"], {"name": "share", "hostPath": {"path": f"/var/{name}/a", "type": "Directory"}}]
    spec["containers"][0]["volumeMounts"].append(mount("share"))
    with hung_mount(scene.rig.node, f"/var/{name}"):
        scene.workload.create(name, spec)
        yield
        scene.workload.delete(name)
        until(lambda: not scene.rig.pods.exists(name), f"StaysWithItsPod: {name} gone while its hostPath hangs", 90)
    scene.rig.node.sh(f"umount --lazy --no-canonicalize /var/{name}")


@contextlib.contextmanager
def deafen_name_server(scene: Scene) -> Iterator[None]:
    scene.rig.node.spawn("dns", sys.executable, "-c", DEAF_SERVER)
    yield
    scene.rig.node.stop("dns", signal.SIGKILL)


@contextlib.contextmanager
def hang_runtime_for_some_pods(scene: Scene) -> Iterator[None]:
    release = threading.Event()
    hook = hanging(release, lambda request: PREFIX.encode() in request)
    with _hooked(scene.rig, [scene.dice.choice(["RunPodSandbox", "CreateContainer"])], hook):
        yield
    release.set()


@contextlib.contextmanager
def hang_csi_driver(scene: Scene) -> Iterator[None]:
    with _stalled() as hook:
        scene.rig.csi.hooks.update(dict.fromkeys(scene.dice.sample(CSI_CALLS, 2), hook))
        yield
        scene.rig.mend_csi()


@contextlib.contextmanager
def lose_csi_replies(scene: Scene) -> Iterator[None]:
    def hook(work: Callable[[], Any]) -> Any:
        with scene.rig.csi_lock:
            work()
        raise Refusal(StatusCode.DEADLINE_EXCEEDED, "the work is done, but its answer is lost")

    scene.rig.csi.hooks.update(dict.fromkeys(scene.dice.sample(CSI_CALLS, 2), hook))
    yield
    scene.rig.mend_csi()


@contextlib.contextmanager
def kill_csi_driver(scene: Scene) -> Iterator[None]:
    scene.rig.csi.stop()
    yield
    scene.rig.csi.start()


@contextlib.contextmanager
def hang_device_plugin(scene: Scene) -> Iterator[None]:
    with _stalled() as hook:
        scene.rig.devices.hooks["Allocate"] = hook
        yield
        scene.rig.devices.hooks.clear()


def kill_device_plugin(scene: Scene) -> AbstractContextManager[None]:
    return scene.rig.without_device_plugin()


# Outages


def delay_runtime(scene: Scene) -> AbstractContextManager[None]:
    def hook(_request: bytes, forward: Callable[[], bytes], _context: grpc.ServicerContext) -> bytes:
        time.sleep(scene.dice.random())
        reply = forward()
        time.sleep(scene.dice.random())
        return reply

    return _hooked(scene.rig, CHANGES + READS, hook)


def fail_runtime(scene: Scene) -> AbstractContextManager[None]:
    """A call fails before it is made, or after it has taken effect."""

    def hook(_request: bytes, forward: Callable[[], bytes], context: grpc.ServicerContext) -> bytes:
        luck = scene.dice.random()
        reply = forward() if luck > 0.2 else b""
        if luck < 0.4:
            codes = [StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNKNOWN]
            context.abort(scene.dice.choice(codes), "bad luck")
        return reply

    return _hooked(scene.rig, CHANGES + READS, hook)


@contextlib.contextmanager
def freeze_runtime(scene: Scene) -> Iterator[None]:
    scene.rig.node.send("runtime", signal.SIGSTOP)
    yield
    scene.rig.node.send("runtime", signal.SIGCONT)


@contextlib.contextmanager
def kill_runtime(scene: Scene) -> Iterator[None]:
    scene.rig.node.stop("runtime", signal.SIGKILL)
    yield
    scene.rig.node.start_runtime()


@contextlib.contextmanager
def kill_agent(scene: Scene) -> Iterator[None]:
    scene.rig.node.stop("agent", signal.SIGKILL)
    yield
    scene.rig.node.start_agent()


@contextlib.contextmanager
def kill_agent_again_and_again(scene: Scene) -> Iterator[None]:
    over = threading.Event()

    def kill() -> None:
        while not over.wait(scene.dice.uniform(0.2, 1.5)):
            scene.rig.node.restart_agent()

    killer = threading.Thread(target=kill)
    killer.start()
    yield
    over.set()
    killer.join()


@contextlib.contextmanager
def break_route_to_api_server(scene: Scene) -> Iterator[None]:
    """A load balancer answers some requests by itself. A link is cut, or goes silent."""
    match scene.rig.route:
        case Front() as front:
            share, code = scene.dice.choice([0.3, 1]), scene.dice.choice([404, 429, 500, 503])
            front.refuse = lambda method, url: code if scene.dice.random() < share else None
            front.end_watches()
            yield
            front.refuse = lambda method, url: None
        case Link() as link:
            scene.dice.choice([link.cut, link.freeze])()
            yield
            link.mend()


@contextlib.contextmanager
def stall_etcd(scene: Scene) -> Iterator[None]:
    with _control_plane:
        scene.rig.cluster.processes["etcd"].send_signal(signal.SIGSTOP)
        yield
        scene.rig.cluster.processes["etcd"].send_signal(signal.SIGCONT)


@contextlib.contextmanager
def kill_api_server(scene: Scene) -> Iterator[None]:
    with _control_plane:
        scene.rig.cluster.kill("kube-apiserver")
        yield
        scene.rig.cluster.start("kube-apiserver")


# By what they hurt: a round takes at most one fault from a list. One that is listed twice is twice as likely.
LOCAL: list[list[Fault]] = [
    [hang_mount_in_volume, hang_host_path],
    [deafen_name_server],
    [hang_runtime_for_some_pods],
    [hang_csi_driver, lose_csi_replies, kill_csi_driver],
    [hang_device_plugin, kill_device_plugin],
]
OUTAGES: list[list[Fault]] = [
    [delay_runtime, fail_runtime, fail_runtime, freeze_runtime, kill_runtime],
    [kill_agent, kill_agent_again_and_again],
    [*[break_route_to_api_server] * 7, stall_etcd, stall_etcd, kill_api_server],
]
