"""Pods in a namespace of their own, bound to one node."""

import itertools
from collections.abc import Callable
from typing import Any

from .cluster import Cluster, Json
from .registry import BUSYBOX
from .tools import until

IDLE = "trap exit TERM; sleep 86400 & wait"  # runs until asked to stop, then stops at once
STUBBORN = "trap '' TERM; while :; do sleep 1; done"  # runs until killed
_numbers = itertools.count(1)


def container(script: str = IDLE, name: str = "main", **fields: object) -> Json:
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-c", script], **fields}


def manifest(name: str, *containers: Json, metadata: Json | None = None, **spec: object) -> Json:
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **(metadata or {})},
            "spec": {"containers": list(containers) or [container()], **spec}}


def is_ready(pod: Json) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))


class Pods:
    def __init__(self, cluster: Cluster, node: str) -> None:
        self.cluster, self.node = cluster, node
        self.namespace = f"ns{next(_numbers)}"
        self.base = f"/api/v1/namespaces/{self.namespace}"
        cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        until(lambda: cluster.get(f"{self.base}/serviceaccounts/default")
              and cluster.get(f"{self.base}/configmaps/kube-root-ca.crt"), "the namespace's defaults", 120)

    def create(self, name: str, *containers: Json, **spec: Any) -> Json:
        return self.add("pods", manifest(name, *containers, **{"nodeName": self.node, **spec}))

    def add(self, resource: str, body: Json) -> Json:
        return self.cluster.request("POST", f"{self.base}/{resource}", body)

    def get(self, name: str) -> Json:
        return self.cluster.get(f"{self.base}/pods/{name}")

    def exists(self, name: str) -> bool:
        return self.cluster.find(f"{self.base}/pods/{name}") is not None

    def delete(self, name: str, grace: int | None = None) -> None:
        query = "" if grace is None else f"?gracePeriodSeconds={grace}"
        self.cluster.request("DELETE", f"{self.base}/pods/{name}{query}")

    def wait(self, name: str, check: Callable[[Json], object], timeout: float = 60) -> Json:
        def matching() -> Json:
            pod = self.get(name)
            if not check(pod):
                raise LookupError(pod["status"])
            return pod

        return until(matching, f"pod {name} as expected", timeout)

    def ready(self, name: str, timeout: float = 60) -> Json:
        return self.wait(name, is_ready, timeout)

    def phase(self, name: str, phase: str, timeout: float = 60) -> Json:
        return self.wait(name, lambda pod: pod["status"]["phase"] == phase, timeout)

    def gone(self, name: str, timeout: float = 60) -> None:
        until(lambda: not self.exists(name), f"pod {name} gone", timeout)

    def logs(self, name: str, query: str = "") -> str:
        return self.cluster.get(f"{self.base}/pods/{name}/log?{query}")

    def exec(self, name: str, script: str, container: str = "main") -> str:
        done = self.cluster.kubectl("-n", self.namespace, "exec", name, "-c", container, "--", "sh", "-c", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def output(self, name: str, script: str, fields: Json | None = None, **spec: object) -> str:
        """Runs `script` to a successful end in a new pod and returns what it printed."""
        self.create(name, container(script, **(fields or {})), restartPolicy="Never", **spec)
        pod = self.wait(name, lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))
        assert pod["status"]["phase"] == "Succeeded", (pod["status"], self.logs(name))
        return self.logs(name)

    def events(self, name: str) -> list[Json]:
        return self.cluster.get(f"{self.base}/events?fieldSelector=involvedObject.name={name}")["items"]

    def history(self) -> list[Json]:
        """A live list of every version of every pod in the namespace, from now on."""
        seen: list[Json] = []
        self.cluster.watch(f"{self.base}/pods", lambda _, pod: seen.append(pod))
        return seen
