"""Mounts that hang, or whose server has died."""

import contextlib
import itertools
import signal
import sys
from collections.abc import Iterator

from .node import Node
from .pods import IDLE, Pods, container
from .tools import until
from .workloads import mount

SILENT_FUSE = """import ctypes, os, signal, sys
options = f"fd={os.open('/dev/fuse', os.O_RDWR)},rootmode=40000,user_id=0,group_id=0"
assert ctypes.CDLL(None).mount(b"silent", sys.argv[1].encode(), b"fuse", 0, options.encode()) == 0
signal.pause()"""
_numbers = itertools.count(1)


@contextlib.contextmanager
def hung_mount(node: Node, path: str) -> Iterator[None]:
    """A filesystem whose server never answers. Afterwards it is still mounted, and its server is dead."""
    server = f"fuse{next(_numbers)}"
    node.sh(f"mkdir -p {path}")
    node.spawn(server, sys.executable, "-c", SILENT_FUSE, path)
    try:
        until(lambda: f" {path} " in node.path("/proc/1/mountinfo").read_text(), "the mount")
        yield
    finally:
        node.stop(server, signal.SIGKILL)


def dead_mount(node: Node, path: str) -> None:
    """Leaves a filesystem at `path` that fails every call with ENOTCONN."""
    with hung_mount(node, path):
        pass


def with_scratch(pods: Pods, name: str, script: str = IDLE, **empty_dir: object) -> str:
    """Runs a pod with an emptyDir at /scratch, and returns that directory's path on the node."""
    volumes = [{"name": "scratch", "emptyDir": empty_dir}]
    pods.create(name, container(script, volumeMounts=[mount("scratch")]), volumes=volumes)
    uid = pods.ready(name)["metadata"]["uid"]
    return f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/scratch"
