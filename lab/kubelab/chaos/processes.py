"""The containers that really run on a node, from /proc: neither the agent nor the runtime is asked."""

import contextlib
from typing import NamedTuple

from ..node import Node


class Process(NamedTuple):
    """A container's first process, described by the variables that the workload gives it."""

    pid: int  # as the node sees it
    pod: str
    container: str
    uid: str
    version: str
    devices: tuple[str, ...]


def running(node: Node) -> set[Process]:
    found = (_read(node, int(entry.name)) for entry in node.path("/proc").iterdir() if entry.name.isdigit())
    return {process for process in found if process}


def is_alive(node: Node, process: Process) -> bool:
    return _read(node, process.pid) == process


def _read(node: Node, pid: int) -> Process | None:
    with contextlib.suppress(OSError):  # it has ended meanwhile
        text = node.path(f"/proc/{pid}/environ").read_text(errors="replace")
        if "CHAOS_POD=" in text and f"NSpid:\t{pid}\t1\n" in node.path(f"/proc/{pid}/status").read_text():
            variables = {name: value for name, _, value in (entry.partition("=") for entry in text.split("\0"))}
            return Process(pid, variables["CHAOS_POD"], variables["CHAOS_CONTAINER"], variables["CHAOS_UID"],
                           variables.get("CHAOS_VERSION", ""), tuple(variables.get("WIDGETS", "").split()))
    return None
