"""What each pod costs the agent on a full node, on one ten times as full, and in a cluster of 5,000 Services.

The control plane, cgroups and volumes are real. The runtime is a model.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .cluster import Cluster
from .model_runtime import ModelRuntime
from .node import Node
from .pods import Pods, container
from .readings import cpu_seconds, kibibytes, sightings
from .tools import until

FULL, CROWDED, SERVICES = 110, 1100, 5000
PODS_A_SECOND = 10
SETTLE = 15  # seconds
IDLE = "CPU per pod, idle minute (ms)"
# An idle minute costs so little that the same node's minutes differ twofold.
TOLERANCE, IDLE_TOLERANCE = 1.25, 2
# The default limits on API calls would make a queue of these pods.
CONFIG = {"maxPods": CROWDED, "kubeAPIQPS": 200, "kubeAPIBurst": 200, "eventRecordQPS": 200, "eventBurst": 200}
APP = container(resources={"requests": {"cpu": "1m", "memory": "1Mi"}})


class Trial:
    def __init__(self, cluster: Cluster, count: int) -> None:
        self.node = Node(cluster, CONFIG, start=False)
        self.runtime = ModelRuntime(self.node)
        self.node.start_agent()
        self.node.wait_ready()
        self.pods = Pods(cluster, self.node.name)
        self.names = [f"p{number}" for number in range(count)]
        self.seen = sightings(self.pods)

    def cpu(self) -> float:
        """In milliseconds."""
        return 1000 * cpu_seconds(self.node.pid("agent"))

    def heap(self) -> int:
        """In KiB."""
        return kibibytes(self.node.pid("agent"), "RssAnon")

    def idle_minute(self) -> float:
        """A whole one, because much of the idle work falls due once a minute."""
        before = self.cpu()
        time.sleep(60)
        return self.cpu() - before

    def each_pod(self, names: list[str], action: Callable[[str], object], state: str) -> float:
        """Acts at a steady pace, and returns the median of the milliseconds until the state is seen."""
        began, asked = time.time(), {}
        for number, name in enumerate(names):
            time.sleep(max(0, began + number / PODS_A_SECOND - time.time()))
            asked[name] = time.time()
            action(name)
        until(lambda: all((name, state) in self.seen for name in names), f"every pod {state}", 300)
        time.sleep(SETTLE)
        return 1000 * statistics.median(self.seen[name, state] - asked[name] for name in names)

    def create(self, name: str) -> None:
        self.pods.create(name, APP)

    def figures(self) -> Iterator[tuple[str, float]]:
        count = len(self.names)
        time.sleep(SETTLE)
        start_up = self.cpu()
        yield "CPU to start, no pods (ms)", start_up
        self.each_pod(["warm"], self.create, "ready")
        self.pods.delete("warm")
        self.pods.gone("warm")
        cpu, heap = self.cpu(), self.heap()
        yield "heap, no pods (KiB)", heap
        yield "start, median (ms)", self.each_pod(self.names, self.create, "ready")
        yield "CPU per pod, start (ms)", (self.cpu() - cpu) / count
        yield "heap per pod (KiB)", (self.heap() - heap) / count
        yield IDLE, min(self.idle_minute() for _ in range(3)) / count
        self.node.restart_agent()
        time.sleep(SETTLE + count / 40)  # a restarted agent refreshes the volumes of 40 pods a second
        cpu = self.cpu()
        yield "CPU per pod, restart (ms)", (cpu - start_up) / count
        yield "stop, median (ms)", self.each_pod(self.names, self.pods.delete, "gone")
        yield "CPU per pod, stop (ms)", (self.cpu() - cpu) / count


def measure(cluster: Cluster, count: int) -> dict[str, float]:
    trial = Trial(cluster, count)
    try:
        return dict(trial.figures())
    finally:
        trial.runtime.server.stop(0).wait()
        trial.node.destroy()


def add_services(cluster: Cluster) -> str:
    """Returns their path. They have a namespace of their own, since a pod gets variables for those of its own."""
    others = Pods(cluster, "")
    services = [{"metadata": {"name": f"s{number}"}, "spec": {"ports": [{"port": 80}]}} for number in range(SERVICES)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda service: others.add("services", service), services))
    return f"{others.base}/services"


def main() -> None:
    parser = argparse.ArgumentParser("./bench scale", description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a cost per pod grows by over 25%% (idle: 100%%)")
    options = parser.parse_args()
    cluster = Cluster()
    full, crowded = measure(cluster, FULL), measure(cluster, CROWDED)
    add_services(cluster)
    columns = [full, crowded, measure(cluster, FULL)]
    print(f"{'':32}{f'{FULL} pods':>16}{f'{CROWDED} pods':>16}{f'{SERVICES} Services':>16}")
    for figure in full:
        print(f"{figure:32}" + "".join(f"{column[figure]:16.2f}" for column in columns))
    limits = {figure: cost * (IDLE_TOLERANCE if figure == IDLE else TOLERANCE)
              for figure, cost in full.items() if "per pod" in figure}
    grown = [figure for figure, limit in limits.items() if any(column[figure] > limit for column in columns)]
    if options.check and grown:
        raise SystemExit(f"grew by too much: {'; '.join(grown)}")


if __name__ == "__main__":
    main()
