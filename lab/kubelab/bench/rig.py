"""One agent's node in a benchmark, and the readings that can be taken of it."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cluster import AUDIT_LOG, Cluster, Json
from ..node import Node
from ..pods import Pods
from ..readings import cgroup_cpu_seconds, cpu_seconds, kibibytes, sightings
from ..tools import until

FULL = 110
NAMES = [f"p{number}" for number in range(FULL)]


class Rig:
    """`label` names the agent's column. `config` overrides KubeletConfiguration fields."""

    def __init__(self, cluster: Cluster, label: str, agent: Path, config: Json) -> None:
        self.cluster, self.label = cluster, label
        self.node = Node(cluster, {"maxPods": FULL + 10, **config}, agent=agent, systemd=True, disk="8G")
        self.pods = Pods(cluster, self.node.name)
        self.seen = sightings(self.pods)
        self.pods.output("warm", "true")
        self.pods.delete("warm")
        self.pods.gone("warm")

    def until(self, state: str, names: Sequence[str], action: Callable[[str], object]) -> float:
        """Seconds from `action` on each pod, four at a time, to the watch event that shows the last one in `state`."""
        for name in names:
            self.seen.pop((name, state), None)
        began = time.time()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(action, names))
        return until(lambda: max(self.seen[name, state] for name in names), f"pods {state}", 600, 0.05) - began

    def cpu(self, daemon: str = "agent") -> float:
        """The agent's includes the programs that it runs. The runtime's leaves out its shims."""
        return cgroup_cpu_seconds(self.node, daemon) if daemon == "agent" else cpu_seconds(self.node.pid(daemon))

    def mebibytes(self, field: str) -> float:
        """A field of the agent's /proc/PID/status."""
        return kibibytes(self.node.pid("agent"), field) / 1024

    def pod_writes(self) -> int:
        calls = map(json.loads, AUDIT_LOG.read_text().splitlines()[:-1])
        return sum(call.get("objectRef", {}).get("namespace") == self.pods.namespace
                   and call["verb"] not in ("get", "list", "watch") for call in calls)

    def close(self) -> None:
        self.node.destroy()
        self.cluster.request("DELETE", f"{self.pods.base}/pods?gracePeriodSeconds=0")


def in_order(rigs: Sequence[Rig], round_number: int) -> Sequence[Rig]:
    """Each round goes the other way, so that a machine that slows down or speeds up favours nobody."""
    return rigs[::-1] if round_number % 2 else rigs


def in_turn(rigs: Sequence[Rig], rounds: int) -> Iterator[tuple[int, Rig]]:
    return ((number, rig) for number in range(rounds) for rig in in_order(rigs, number))
