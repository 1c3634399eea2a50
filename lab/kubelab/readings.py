"""What the benchmarks read of a process and of a namespace's pods."""

import re
import time
from pathlib import Path

from .cgroups import V2
from .cluster import Json
from .node import Node
from .pods import Pods, is_ready


def cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) would name: /proc counts only in hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def cgroup_cpu_seconds(node: Node, daemon: str) -> float:
    """Of a daemon and all that it has run. /proc counts children only in hundredths."""
    if V2:
        return int(node.path(f"/sys/fs/cgroup/lab/{daemon}/cpu.stat").read_text().split()[1]) / 1e6
    return int(next(node.path("/sys/fs/cgroup").glob(f"*/lab/{daemon}/cpuacct.usage")).read_text()) / 1e9


def kibibytes(pid: int, field: str) -> int:
    """A field of /proc/PID/status."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def sightings(pods: Pods) -> dict[tuple[str, str], float]:
    """Fills with the time at which a watch first shows each pod as `ready`, `done` or `gone`, by name and state."""
    seen: dict[tuple[str, str], float] = {}

    def record(kind: str, pod: Json) -> None:
        states = {"gone": kind == "DELETED", "ready": is_ready(pod), "done": pod["status"]["phase"] == "Succeeded"}
        for state in filter(states.get, states):
            seen.setdefault((pod["metadata"]["name"], state), time.time())

    pods.cluster.watch(f"{pods.base}/pods", record)
    return seen
