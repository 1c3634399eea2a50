"""Puts what the static agent calls during a node's everyday work at the head of packaging/function-order.txt."""

import argparse
import runpy
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import growth
from ..cluster import Cluster
from ..node import MANIFESTS, Node
from ..pods import IDLE, Pods, container, manifest
from ..tools import AGENT, WORK
from ..workloads import config_map, mount, secret, shell, waiting
from .real_pods import VOLUMES

ROOT = Path(__file__).resolve().parents[3]
ORDER = ROOT / "packaging/function-order.txt"
HEADER = "# Checksums of function names, the most used first. `./bench order` writes it, for tools/link.py."
OUTAGE = 3  # seconds
CHURN = 330  # seconds, for all that is done every five minutes


def constant_work(node: Node, pods: Pods) -> None:
    """Records three stretches apart, once what runs only at the start is over: rest, the lives of pods, and probes."""

    def come_and_go(name: str) -> None:
        pods.create(name)
        pods.ready(name)
        pods.output(f"{name}-job", "true")
        for each in (name, f"{name}-job"):
            pods.delete(each)
            pods.gone(each)

    def new_stretch() -> None:
        node.send("agent", signal.SIGUSR1)
        time.sleep(2)

    come_and_go("first")
    for number in range(12):
        pods.create(f"plain{number}")
    pods.ready("plain11")
    time.sleep(10)
    new_stretch()
    time.sleep(65)  # for all that is done once a minute
    new_stretch()
    come_and_go("second")
    probe = {"httpGet": {"path": "/passwd", "port": 80}, "periodSeconds": 1}
    pods.create("probed", container("exec httpd -f -h /etc", readinessProbe=probe))
    pods.ready("probed")
    new_stretch()
    new_stretch()


def long_churn(pods: Pods) -> None:
    """Reaches what any node calls sooner or later: slow timers, the rebalancing of maps, and cancelled operations."""
    end = time.monotonic() + CHURN

    def come_and_go(number: int) -> None:
        while time.monotonic() < end:
            growth.come_and_go(pods, number)
            number += growth.AT_A_TIME

    with ThreadPoolExecutor(growth.AT_A_TIME) as pool:
        list(pool.map(come_and_go, range(growth.AT_A_TIME)))


def everyday_work(node: Node, pods: Pods) -> None:
    """From the commonest to the least common, so that a node's use of the binary ends somewhere along it."""
    cluster = node.cluster

    config_map(pods, "settings", {"key": "value"})
    secret(pods, "login", {"key": "value"})
    pods.add("services", {"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}})
    web = container(
        f"httpd -h /etc; {IDLE}", image=cluster.registry.add("web:1", {"web": b""}), ports=[{"containerPort": 80}],
        volumeMounts=[*(mount(volume["name"]) for volume in VOLUMES), mount("settings", "/key", subPath="key")],
        resources={"requests": {"cpu": "10m"}, "limits": {"memory": "64Mi"}},
        securityContext={"capabilities": {"drop": ["NET_RAW"]}, "seccompProfile": {"type": "RuntimeDefault"}},
        env=[{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
             {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "login", "key": "key"}}}],
        envFrom=[{"configMapRef": {"name": "settings"}}], lifecycle={"preStop": shell("true")},
        startupProbe={"tcpSocket": {"port": 80}, "periodSeconds": 1}, livenessProbe=shell("true", periodSeconds=1),
        readinessProbe={"httpGet": {"path": "/passwd", "port": 80}, "periodSeconds": 1})
    pods.create("web", web, volumes=VOLUMES, securityContext={"fsGroup": 1}, metadata={"labels": {"app": "web"}},
                initContainers=[container("true", "init"), container(name="sidecar", restartPolicy="Always")])
    pods.ready("web")
    cluster.patch(f"{pods.base}/configmaps/settings", {"data": {"key": "changed"}})
    for path in ("metrics", "metrics/resource", "metrics/cadvisor", "metrics/probes", "stats/summary", "healthz"):
        cluster.get(f"/api/v1/nodes/{node.name}/proxy/{path}")
    pods.create("brief", container("date; sleep 2; date"), restartPolicy="Never")
    pods.ready("brief")
    pods.logs("brief", "follow=true&tailLines=5")
    pods.exec("web", "date")
    node.write(f"{MANIFESTS}/static.yaml", manifest("static"))
    pods.create("crashes", container("exit 1"))
    pods.wait("crashes", waiting("CrashLoopBackOff"))

    node.restart_agent()
    pods.output("after", "true")
    node.stop("runtime")
    cluster.kill("kube-apiserver")
    time.sleep(OUTAGE)
    node.start_runtime()
    cluster.start("kube-apiserver")
    pods.delete("web")
    pods.gone("web")


def main() -> None:
    parser = argparse.ArgumentParser("./bench order", description=__doc__)
    parser.parse_args()
    symbols, calls, traced = AGENT.with_suffix(".symbols"), WORK / "calls", WORK / "traced"
    if not symbols.exists():
        parser.error(f"there is no {symbols}: the agent must be one that packaging/compile has built")
    traced.write_text(f'#!/bin/sh\nexec {sys.executable} -B {ROOT}/tools/first_calls.py {calls} {symbols} "$@"\n')
    traced.chmod(0o755)
    node = Node(Cluster(), agent=traced, systemd=True)
    pods = Pods(node.cluster, node.name)
    constant_work(node, pods)
    long_churn(pods)
    everyday_work(node, pods)
    # What runs all the time goes first, so that a wake-up finds it on few pages.
    start, rest, lives, probes, other = (stretch.split() for stretch in calls.read_text().split("\n\n"))
    keys = dict.fromkeys([*rest, *probes, *lives, *start, *other])
    print(f"{len(keys)} functions were called")
    # One recording misses what only another release, or a rare race, calls.
    present = {function.key for function in runpy.run_path(f"{ROOT}/tools/link.py")["functions"]([str(symbols)])}
    earlier = filter(present.__contains__, ORDER.read_text().splitlines())
    ORDER.write_text("\n".join([HEADER, *keys | dict.fromkeys(earlier), ""]))


if __name__ == "__main__":
    main()
