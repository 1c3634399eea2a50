"""The parts whose pods have one container, with its image on the node."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..pods import container, manifest
from ..tools import until
from ..workloads import config_map, mount
from .floor import Floor
from .results import Results
from .rig import FULL, NAMES, Rig, in_order, in_turn

SAMPLES = 20
STRIDE = 7  # has no factor in common with SAMPLES
SETTLE = 0.3  # seconds for what follows a sample to end: events, removals, the next status


def latency(rigs: Sequence[Rig], results: Results) -> None:
    def add(step: str, rig: Rig, seconds: float) -> None:
        results.add(f"pod {step}, median (ms)", rig, 1000 * seconds)
        results.add(f"pod {step}, worst of {SAMPLES} (ms)", rig, 1000 * seconds, max)
        time.sleep(SETTLE)

    def await_phase(number: int, rig: Rig, last: tuple[str, str]) -> None:
        """A kubelet notices a change at its next relist, as it did the `last`. Samples divide that second evenly."""
        time.sleep((rig.seen[last] + number * STRIDE / SAMPLES - time.time()) % 1)

    def await_turn(number: int, rig: Rig) -> None:
        """The floor's connection is open when its clock starts, and so is this one."""
        rig.cluster.connect_ahead()
        await_phase(number, rig, ("p" if number else "warm", "gone"))

    results.add_memory("0 pods", rigs)
    floor = Floor(rigs[0].cluster)
    for number in range(SAMPLES):
        for rig in in_order(rigs, number):
            add("start floor", rig, floor.start([container()]))
            await_turn(number, rig)
            add("start", rig, rig.until("ready", ["p"], rig.pods.create))
        for rig in in_order(rigs, number):
            add("stop floor", rig, floor.stop())
            await_turn(number, rig)
            add("stop", rig, rig.until("gone", ["p"], rig.pods.delete))
    floor.node.destroy()
    results.compare_with_floor("pod start")
    results.compare_with_floor("pod stop")

    def start_waiter(number: int, rig: Rig) -> None:
        waiter = container(f"read word </go/{number}", volumeMounts=[mount("go")])
        rig.node.sh(f"mkfifo /run/{number}")
        rig.pods.create(f"w{number}", waiter, restartPolicy="Never",
                        volumes=[{"name": "go", "hostPath": {"path": "/run"}}])

    for number, rig in in_turn(rigs, SAMPLES):
        start_waiter(number, rig)
    for number, rig in in_turn(rigs, SAMPLES):
        rig.pods.ready(f"w{number}")
    for number, rig in in_turn(rigs, SAMPLES):
        await_phase(number, rig, (f"w{number - 1}", "done") if number else ("p", "gone"))
        add("exit", rig, rig.until("done", [f"w{number}"], partial(_release, rig)))


def _release(rig: Rig, waiter: str) -> None:
    rig.node.path(f"/run/{waiter[1:]}").write_text("go\n")


def burst(rigs: Sequence[Rig], results: Results) -> None:
    """While one node fills and empties, the others have no pods."""
    floor = Floor(rigs[0].cluster)
    alone = floor.start_many(FULL, [container()])
    floor.node.destroy()
    time.sleep(5)
    for _, rig in in_turn(rigs, 2):
        results.add(f"start {FULL} pods floor (s)", rig, alone)
        cpu = rig.cpu()
        results.add(f"start {FULL} pods (s)", rig, rig.until("ready", NAMES, rig.pods.create))
        results.add(f"agent CPU to start {FULL} pods (s)", rig, rig.cpu() - cpu)
        time.sleep(5)
        results.add(f"delete {FULL} pods (s)", rig, rig.until("gone", NAMES, rig.pods.delete))
        time.sleep(5)


def density(rigs: Sequence[Rig], results: Results) -> None:
    def scrape(rig: Rig) -> None:
        for path in ("/metrics", "/metrics/resource", "/metrics/cadvisor"):
            rig.cluster.get(f"/api/v1/nodes/{rig.node.name}/proxy{path}")

    def restart_with(rig: Rig, name: str) -> None:
        rig.pods.create(name)
        rig.node.start_agent()

    writes = [rig.pod_writes() for rig in rigs]
    for rig in rigs:
        rig.until("ready", NAMES, rig.pods.create)
    time.sleep(30)
    for rig, before in zip(rigs, writes, strict=True):
        results.add("API writes per pod start", rig, (rig.pod_writes() - before) / FULL)
    results.add_load(f"{FULL} idle pods", rigs)
    results.add_memory(f"{FULL} pods", rigs)
    results.add_load(f"{FULL} pods, scraped", rigs, scrape)
    for rig in rigs:
        rig.node.stop("agent", 9)
    for rig in rigs:
        seconds = rig.until("ready", ["late"], partial(restart_with, rig))
        results.add(f"restart to next pod Ready, {FULL} pods (s)", rig, seconds)
        rig.node.stop("agent", 9)


def probes(rigs: Sequence[Rig], results: Results) -> None:
    probe = {"httpGet": {"path": "/passwd", "port": 80}, "periodSeconds": 1, "timeoutSeconds": 5}
    server = container("exec httpd -f -h /etc", readinessProbe=probe, livenessProbe=probe)
    for rig in rigs:
        rig.until("ready", NAMES[:50], partial(rig.pods.create, containers=[server]))
    time.sleep(10)
    results.add_load("100 HTTP probes a second", rigs)


def churn(rigs: Sequence[Rig], results: Results) -> None:
    count, spec = 100, manifest("", container("true"), restartPolicy="Never")["spec"]

    def run_job(rig: Rig) -> None:
        cpu, began, jobs = rig.cpu(), time.time(), f"/apis/batch/v1/namespaces/{rig.pods.namespace}/jobs"
        template = {"spec": spec | {"nodeSelector": {"kubernetes.io/hostname": rig.node.name}}}
        rig.cluster.request("POST", jobs, {"metadata": {"name": "churn"}, "spec": {
            "completions": count, "parallelism": 4, "template": template}})
        until(lambda: rig.cluster.get(f"{jobs}/churn")["status"]["succeeded"] == count, "the Job", 600, 0.5)
        results.add(f"Job of {count} pods, 4 at a time (s)", rig, time.time() - began)
        results.add("agent CPU per Job pod (ms)", rig, 1000 * (rig.cpu() - cpu) / count)

    for rig in rigs:
        run_job(rig)


def config(rigs: Sequence[Rig], results: Results) -> None:
    """Side by side, since a kubelet spends a minute on each change, and does nothing meanwhile."""

    def changes(rig: Rig) -> list[float]:
        config_map(rig.pods, "c", {"key": "start"})
        rig.pods.create("p", container(volumeMounts=[mount("c")]), volumes=[{"name": "c", "configMap": {"name": "c"}}])
        uid = rig.pods.ready("p")["metadata"]["uid"]
        file = rig.node.path(f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~configmap/c/key")

        def change(value: str) -> float:
            time.sleep(10)
            began = time.time()
            rig.cluster.patch(f"{rig.pods.base}/configmaps/c", {"data": {"key": value}})
            until(lambda: file.read_text() == value, "the new value", 200, 0.002)
            return time.time() - began

        return [change(value) for value in "abc"]

    with ThreadPoolExecutor(len(rigs)) as pool:
        for rig, samples in zip(rigs, pool.map(changes, rigs), strict=True):
            for seconds in samples:
                results.add("ConfigMap change to file, median of 3 (ms)", rig, 1000 * seconds)
