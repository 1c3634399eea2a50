"""What users do to a node: they create, change, crash and delete pods."""

import itertools
from collections.abc import Callable
from random import Random

from ..cluster import Json
from ..faults import install, uninstall
from ..pods import manifest
from ..workloads import config_map
from . import processes, specs
from .referee import Referee
from .rig import Rig, persistently

MAX_SERVERS, MAX_JOBS = 6, 4
PREFIX = "load-"  # in the name of each pod that a fault may be aimed at


class Workload:
    def __init__(self, rig: Rig, referee: Referee, dice: Random) -> None:
        self.rig, self.referee, self.dice = rig, referee, dice
        self.numbers = itertools.count(1)
        self.servers: list[str] = []
        self.jobs: list[str] = []
        self.static: dict[str, str] = {}  # each manifest's version
        config_map(rig.pods, specs.SETTINGS, {"count": "0"})

    def act(self) -> str:
        """Does one thing, and says what."""
        actions: list[Callable[[], str]] = [
            self._add_server, self._add_server, self._add_job, self._add_job, self._delete_any, self._crash,
            self._change_manifest, lambda: f"set count={self.change_settings()}",
        ]
        return self.dice.choice(actions)()

    def name(self, kind: str) -> str:
        return f"{kind}{next(self.numbers)}"

    def create(self, name: str, spec: Json) -> None:
        pods = self.rig.pods
        persistently(lambda: pods.add("pods", manifest(name, **spec, nodeName=pods.node)))
        self.referee.note_created(name, spec)

    def delete(self, name: str, force: bool = False) -> None:
        self.referee.note_deleted(name, force)
        persistently(lambda: self.rig.pods.delete(name, 0 if force else None))
        self.servers = [each for each in self.servers if each != name]
        self.jobs = [each for each in self.jobs if each != name]

    def change_settings(self) -> str:
        count, path = str(next(self.numbers)), f"{self.rig.pods.base}/configmaps/{specs.SETTINGS}"
        persistently(lambda: self.rig.cluster.patch(path, {"data": {"count": count}}))
        return count

    def delete_everything(self) -> None:
        for name in self.servers + self.jobs:
            self.delete(name)
        for name in list(self.static):
            self._remove_manifest(name)

    def _add_server(self) -> str:
        if len(self.servers) >= MAX_SERVERS:
            return self._delete_one_of(self.servers)
        self.servers.append(name := self.name(f"{PREFIX}server"))
        self.create(name, specs.server(name, self.dice, self.rig.claims))
        return f"create {name}"

    def _add_job(self) -> str:
        if len(self.jobs) >= MAX_JOBS:
            return self._delete_one_of(self.jobs)
        self.jobs.append(name := self.name(f"{PREFIX}job"))
        self.create(name, specs.job(name, self.dice.randrange(4), self.dice.choice([0, 0, 1])))
        return f"create {name}"

    def _delete_any(self) -> str:
        return self._delete_one_of(self.servers + self.jobs) if self.servers or self.jobs else self._add_server()

    def _delete_one_of(self, names: list[str]) -> str:
        name, force = self.dice.choice(names), self.dice.random() < 0.25
        self.delete(name, force)
        return f"{'force-delete' if force else 'delete'} {name}"

    def _crash(self) -> str:
        if not self.servers:
            return self._add_server()
        name = self.dice.choice(self.servers)
        self.referee.excuse(name)
        for process in processes.running(self.rig.node):
            if (process.pod, process.container) == (name, "main"):
                self.rig.node.sh(f"kill -KILL {process.pid} || true")
        return f"crash {name}"

    def _change_manifest(self) -> str:
        name = f"{PREFIX}static{self.dice.randrange(2)}"
        if name in self.static and self.dice.random() < 0.3:
            self._remove_manifest(name)
            return f"remove the manifest {name}"
        self.referee.excuse(name)
        self.static[name] = self.name("v")
        spec = specs.static(name, self.static[name])
        install(self.rig.node, manifest(name, metadata={"namespace": self.rig.pods.namespace}, **spec))
        return f"write the manifest {name} {self.static[name]}"

    def _remove_manifest(self, name: str) -> None:
        self.referee.excuse(name)
        uninstall(self.rig.node, name)
        del self.static[name]
