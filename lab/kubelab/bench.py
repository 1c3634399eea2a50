"""Measures a node agent beside the reference kubelet: same run, same control plane, a fresh node each.

    ./bench [--only latency,density] [--json FILE] [--check]

Times run from the API request to the watch event. `floor` rows are direct CRI calls, with no agent.
`./bench growth` looks for leaks instead, and `./bench scale` for costs that grow with the node or the cluster.
"""

import argparse
import json
import os
import re
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cluster import AUDIT_LOG, Cluster, Json
from .cri import Runtime
from .node import Node
from .pods import IDLE, Pods, container, is_ready, manifest
from .registry import BUSYBOX
from .targets import misses
from .tools import AGENT, REFERENCE, until

Figures = Iterator[tuple[str, float]]
SAMPLES, FULL, WINDOW = 20, 110, 60


class Bench:
    def __init__(self, cluster: Cluster, agent: Path) -> None:
        self.cluster = cluster
        self.node = Node(cluster, {"maxPods": FULL + 10}, agent=agent, disk="8G")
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

    def when(self, name: str, state: str) -> float:
        return until(lambda: self.seen[name, state], f"{name} {state}", 300, 0.02)

    def batch(self, names: list[str], action: Callable[[str], object], state: str) -> float:
        began = time.time()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(action, names))
        return max(self.when(name, state) for name in names) - began

    def cpu(self, name: str) -> float:
        """CPU seconds of a daemon and the children that it has waited for."""
        fields = Path(f"/proc/{self.node.pid(name)}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def memory(self, label: str) -> Figures:
        status = Path(f"/proc/{self.node.pid('agent')}/status").read_text()
        for field, name in (("VmRSS", "RSS"), ("RssAnon", "heap")):
            yield f"{name}, {label} (MiB)", int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    def load(self, label: str, each_15s: Callable[[], object] = lambda: None) -> Figures:
        began, before = time.time(), {name: self.cpu(name) for name in ("agent", "runtime")}
        for _ in range(WINDOW // 15):
            each_15s()
            time.sleep(15)
        for name, used in before.items():
            yield f"{name} CPU, {label} (millicores)", 1000 * (self.cpu(name) - used) / (time.time() - began)

    def pod_writes(self) -> int:
        calls = map(json.loads, AUDIT_LOG.read_text().splitlines()[:-1])
        return sum(call.get("objectRef", {}).get("namespace") == self.pods.namespace
                   and call["verb"] not in ("get", "list", "watch") for call in calls)


def latency(b: Bench) -> Figures:
    yield from b.memory("0 pods")
    runtime = Runtime(b.node)
    times: dict[str, list[float]] = {name: [] for name in ("start floor", "start", "stop floor", "stop", "exit")}
    for i in range(SAMPLES):
        time.sleep(i * 0.137 % 1)  # so that samples do not lock onto a polling period
        times["start"].append(b.batch([f"a{i}"], b.pods.create, "ready"))
        time.sleep(i * 0.291 % 1)
        times["stop"].append(b.batch([f"a{i}"], b.pods.delete, "gone"))
        script = f"until [ -e /go/{i} ]; do usleep 5000; done"
        b.pods.create(f"b{i}", container(script, volumeMounts=[{"name": "go", "mountPath": "/go"}]),
                      restartPolicy="Never", volumes=[{"name": "go", "hostPath": {"path": "/run"}}])
        b.when(f"b{i}", "ready")
        time.sleep(i * 0.419 % 1)
        times["exit"].append(b.batch([f"b{i}"], lambda name: b.node.write(f"/run/{name[1:]}", ""), "done"))
        b.batch([f"b{i}"], b.pods.delete, "gone")
    b.node.stop("agent")
    for _ in range(SAMPLES):
        up, down = direct_pod(runtime)
        times["start floor"].append(up)
        times["stop floor"].append(down)
    for name, samples in times.items():
        yield f"pod {name}, median (ms)", 1000 * statistics.median(samples)
        yield f"pod {name}, worst of {SAMPLES} (ms)", 1000 * max(samples)


def direct_pod(runtime: Runtime) -> tuple[float, float]:
    uid = str(uuid.uuid4())
    config = {1: {1: uid, 2: uid, 3: "floor"}, 2: "floor", 3: "/var/log/floor", 8: {1: "/floor", 2: {1: {2: 1}}}}
    app = {1: {1: "main"}, 2: {1: BUSYBOX}, 3: ["sh", "-c", IDLE], 11: f"{uid}.log", 15: {2: {3: {2: 1}}}}
    began = time.time()
    sandbox = runtime.call("RunPodSandbox", {1: config})[1][0]
    created = runtime.call("CreateContainer", {1: sandbox, 2: app, 3: config})[1][0]
    runtime.call("StartContainer", {1: created})
    up = time.time() - began
    time.sleep(0.3)
    began = time.time()
    runtime.call("StopContainer", {1: created, 2: 30})
    runtime.call("StopPodSandbox", {1: sandbox})
    down = time.time() - began
    runtime.call("RemovePodSandbox", {1: sandbox})
    return up, down


def density(b: Bench) -> Figures:
    names = [f"p{i}" for i in range(FULL)]
    writes, cpu = b.pod_writes(), b.cpu("agent")
    yield f"start {FULL} pods (s)", b.batch(names, b.pods.create, "ready")
    yield f"agent CPU to start {FULL} pods (s)", b.cpu("agent") - cpu
    time.sleep(30)
    yield "API writes per pod start", (b.pod_writes() - writes) / FULL
    yield from b.load(f"{FULL} idle pods")
    yield from b.memory(f"{FULL} pods")
    proxy = f"/api/v1/nodes/{b.node.name}/proxy"
    yield from b.load(f"{FULL} pods, scraped", lambda: [
        b.cluster.get(proxy + path) for path in ("/metrics", "/metrics/resource", "/metrics/cadvisor")])
    b.node.stop("agent", 9)

    def restart_with(name: str) -> None:
        b.pods.create(name)
        b.node.start_agent()

    yield f"restart to next pod Ready, {FULL} pods (s)", b.batch(["late"], restart_with, "ready")
    time.sleep(10)
    yield f"delete {FULL} pods (s)", b.batch(names, b.pods.delete, "gone")


def probes(b: Bench) -> Figures:
    probe = {"httpGet": {"path": "/passwd", "port": 80}, "periodSeconds": 1, "timeoutSeconds": 5}
    server = container("exec httpd -f -h /etc", readinessProbe=probe, livenessProbe=probe)
    b.batch([f"p{i}" for i in range(50)], lambda name: b.pods.create(name, server), "ready")
    time.sleep(10)
    yield from b.load("100 HTTP probes a second")


def churn(b: Bench) -> Figures:
    count, cpu, began = 100, b.cpu("agent"), time.time()
    spec = manifest("", container("true"), restartPolicy="Never")["spec"]
    jobs = f"/apis/batch/v1/namespaces/{b.pods.namespace}/jobs"
    b.cluster.request("POST", jobs, {"metadata": {"name": "churn"}, "spec": {
        "completions": count, "parallelism": 4, "template": {"spec": spec}}})
    until(lambda: b.cluster.get(f"{jobs}/churn")["status"]["succeeded"] == count, "the Job", 600, 0.5)
    yield f"Job of {count} pods, 4 at a time (s)", time.time() - began
    yield "agent CPU per Job pod (ms)", 1000 * (b.cpu("agent") - cpu) / count


def config(b: Bench) -> Figures:
    b.pods.add("configmaps", {"metadata": {"name": "c"}, "data": {"key": "start"}})
    b.pods.create("p", container(volumeMounts=[{"name": "c", "mountPath": "/c"}]),
                  volumes=[{"name": "c", "configMap": {"name": "c"}}])
    uid = b.pods.ready("p")["metadata"]["uid"]
    file = b.node.path(f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~configmap/c/key")
    samples = []
    for value in "abc":
        time.sleep(10)
        began = time.time()
        b.cluster.patch(f"{b.pods.base}/configmaps/c", {"data": {"key": value}})
        until(lambda: file.read_text() == value, "the new value", 200, 0.002)  # noqa: B023
        samples.append(time.time() - began)
    yield "ConfigMap change to file, median of 3 (ms)", 1000 * statistics.median(samples)


def main() -> None:
    parts = {part.__name__: part for part in (latency, density, probes, churn, config)}
    parser = argparse.ArgumentParser("./bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(parts):
        parser.error(f"--only: no part {', '.join(sorted(unknown))}; there are {', '.join(parts)}")
    cluster = Cluster()
    agents = {"reference": REFERENCE} | ({} if AGENT == REFERENCE else {"agent": AGENT})
    table: dict[str, dict[str, float]] = {}
    print(f"{'':52}{'reference':>11}{'agent':>11}{'ratio':>8}")
    for name in options.only.split(","):
        rows: dict[str, dict[str, float]] = {}
        for label, agent in agents.items():
            bench = Bench(cluster, agent)
            for figure, value in parts[name](bench):
                rows.setdefault(figure, {})[label] = value
            bench.node.destroy()
            cluster.request("DELETE", f"{bench.pods.base}/pods?gracePeriodSeconds=0")
        for figure, row in rows.items():
            ratio = f"{row['agent'] / row['reference']:8.3f}" if "agent" in row and row["reference"] else ""
            print(f"{figure:52}" + "".join(f"{value:11.1f}" for value in row.values()) + ratio)
        table |= rows
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))
    if options.check and (missed := misses(table)):
        raise SystemExit("\n".join([*missed, f"{len(missed)} targets missed"]))


if __name__ == "__main__":
    main()
