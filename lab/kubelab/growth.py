"""Looks for leaks: what the agent and its node hold after many pods have come and gone, against after the first few."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cluster import Cluster, Json
from .node import Node
from .pods import IDLE, Pods, container
from .readings import kibibytes
from .tools import until
from .workloads import config_map, mount, shell

TOLERANCE = 1.1
AT_A_TIME = 4
SETTLE = 20  # seconds for idle threads and connections to end


def come_and_go(pods: Pods, number: int) -> None:
    """Even pods run to their end. Odd ones are probed, and deleted while they run. Each has a ConfigMap of its own."""
    name, serves = f"p{number}", number % 2
    config_map(pods, name, {"key": name})
    probe: Json = {"readinessProbe": shell("true", periodSeconds=1, timeoutSeconds=10)} if serves else {}
    pods.create(name, container(IDLE if serves else "true", volumeMounts=[mount("c"), mount("ram")], **probe),
                restartPolicy="Never",
                volumes=[{"name": "c", "configMap": {"name": name}}, {"name": "ram", "emptyDir": {"medium": "Memory"}}])
    if serves:
        pods.ready(name)
    else:
        pods.phase(name, "Succeeded")
    pods.logs(name)
    pods.delete(name)
    pods.gone(name)
    pods.cluster.request("DELETE", f"{pods.base}/configmaps/{name}")


def _threads_soon(process: Path) -> int:
    """A job that falls due once a minute leaves its thread for some seconds, so one reading can mislead."""
    time.sleep(2)
    return len(list((process / "task").iterdir()))


def holdings(node: Node) -> dict[str, float]:
    until(lambda: not any(node.path("/var/lib/kubelet/pods").iterdir()), "the pods' directories removed", 180)
    time.sleep(SETTLE)
    process = Path(f"/proc/{node.pid('agent')}")
    return {
        "RSS (MiB)": kibibytes(node.pid("agent"), "VmRSS") / 1024,
        "descriptors": len(list((process / "fd").iterdir())),
        "threads": min(_threads_soon(process) for _ in range(10)),
        "mounts": len((process / "mountinfo").read_text().splitlines()),
        "cgroups": len(node.sh("find /sys/fs/cgroup -type d").splitlines()),
    }


def main() -> None:
    parser = argparse.ArgumentParser("./bench growth", description=__doc__)
    parser.add_argument("--pods", type=int, default=2000, help="how many in all")
    parser.add_argument("--baseline", type=int, default=100, help="how many before the first reading")
    parser.add_argument("--check", action="store_true", help="fail if a figure grows by over 10%%")
    options = parser.parse_args()
    if not 0 < options.baseline < options.pods:
        parser.error("--baseline must be above 0 and below --pods")
    node = Node(Cluster())
    pods = Pods(node.cluster, node.name)
    readings = []
    for numbers in (range(options.baseline), range(options.baseline, options.pods)):
        with ThreadPoolExecutor(AT_A_TIME) as pool:
            for done, _ in enumerate(pool.map(lambda number: come_and_go(pods, number), numbers), numbers.start + 1):
                if done % 100 == 0:
                    print(f"{done} of {options.pods} pods have come and gone")
        readings.append(holdings(node))
    before, after = readings
    print(f"{'':14}{f'after {options.baseline}':>12}{f'after {options.pods}':>12}{'ratio':>8}")
    for figure in before:
        print(f"{figure:14}{before[figure]:12.1f}{after[figure]:12.1f}{after[figure] / before[figure]:8.3f}")
    if options.check and (grown := [figure for figure in before if after[figure] > TOLERANCE * before[figure]]):
        raise SystemExit(f"grew by over 10%: {', '.join(grown)}")


if __name__ == "__main__":
    main()
