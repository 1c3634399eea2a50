"""What the benchmarks read of a process and of a namespace's pods."""

import os
import re
import time
from pathlib import Path

from .cluster import Json
from .pods import Pods, is_ready


def own_cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) would name: /proc counts only in hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu_seconds(pid: int) -> float:
    """Of a process, and of the children that it has waited for."""
    children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return own_cpu_seconds(pid) + sum(map(int, children)) / os.sysconf("SC_CLK_TCK")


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
