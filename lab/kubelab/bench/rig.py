"""One agent's node in a benchmark, and the readings that can be taken of it."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cluster import AUDIT_LOG, Cluster, Json
from ..node import Node
from ..pods import Pods, is_ready
from ..tools import until

FULL = 110
NAMES = [f"p{number}" for number in range(FULL)]


class Rig:
    """`label` names the agent's column. `config` overrides KubeletConfiguration fields."""

    def __init__(self, cluster: Cluster, label: str, agent: Path, config: Json) -> None:
        self.cluster, self.label = cluster, label
        self.node = Node(cluster, {"maxPods": FULL + 10, **config}, agent=agent, systemd=True, disk="8G")
        self.pods = Pods(cluster, self.node.name)
        self.seen: dict[tuple[str, str], float] = {}
        cluster.watch(f"{self.pods.base}/pods", self._record)
        self.pods.output("warm", "true")
        self.pods.delete("warm")
        self.pods.gone("warm")

    def _record(self, kind: str, pod: Json) -> None:
        states = {"gone": kind == "DELETED", "ready": is_ready(pod), "done": pod["status"]["phase"] == "Succeeded"}
        for state in filter(states.get, states):
            self.seen.setdefault((pod["metadata"]["name"], state), time.time())

    def until(self, state: str, names: Sequence[str], action: Callable[[str], object]) -> float:
        """Seconds from `action` on each pod, four at a time, to the watch event that shows the last one in `state`."""
        for name in names:
            self.seen.pop((name, state), None)
        began = time.time()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(action, names))
        return until(lambda: max(self.seen[name, state] for name in names), f"pods {state}", 600, 0.05) - began

    def cpu(self, daemon: str = "agent") -> float:
        return cpu_seconds(self.node.pid(daemon))

    def mebibytes(self, field: str) -> float:
        """A field of the agent's /proc/PID/status."""
        status = Path(f"/proc/{self.node.pid('agent')}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    def pod_writes(self) -> int:
        calls = map(json.loads, AUDIT_LOG.read_text().splitlines()[:-1])
        return sum(call.get("objectRef", {}).get("namespace") == self.pods.namespace
                   and call["verb"] not in ("get", "list", "watch") for call in calls)

    def close(self) -> None:
        self.node.destroy()
        self.cluster.request("DELETE", f"{self.pods.base}/pods?gracePeriodSeconds=0")


def cpu_seconds(pid: int) -> float:
    """Of a process, by the clock that clock_getcpuclockid(3) would name, and of the children that it has waited for."""
    children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return time.clock_gettime(~pid << 3 | 2) + sum(map(int, children)) / os.sysconf("SC_CLK_TCK")


def in_turn(rigs: Sequence[Rig], rounds: int) -> Iterator[tuple[int, Rig]]:
    """Each round goes the other way, so that a machine that slows down or speeds up favours nobody."""
    for number in range(rounds):
        for rig in rigs[::-1] if number % 2 else rigs:
            yield number, rig
