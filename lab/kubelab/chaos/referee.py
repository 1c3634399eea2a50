"""The safety promises, under the simulator's names, checked from outside the agent for as long as a run lasts."""

import http.client
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable

from ..cluster import Json
from ..faults import marks
from ..plugins import ROOT
from . import processes
from .processes import Process
from .rig import Rig

BYSTANDER = "bystander"
FINAL = ("Succeeded", "Failed")
MAX_THREADS, MAX_DESCRIPTORS = 100, 300


def statuses(pod: Json) -> list[Json]:
    return pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])


class Referee:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.broken: list[str] = []
        self.lock = threading.Lock()
        self.specs: dict[str, Json] = {}
        self.forced: set[str] = set()
        self.protected: set[Process] = set()  # nothing has given a reason to stop these
        self.phases: dict[str, str] = {}
        self.restarts: dict[tuple[str, str], int] = {}
        self.bystander_was_ready = False
        self.closed = threading.Event()
        # The processes have a thread of their own, since the other stalls with the API server.
        self.threads = [threading.Thread(target=self._watch, args=[check], daemon=True)
                        for check in (self._check_processes, self._check_objects)]
        for thread in self.threads:
            thread.start()

    def note_created(self, name: str, spec: Json) -> None:
        with self.lock:
            self.specs[name] = spec

    def note_deleted(self, name: str, force: bool) -> None:
        self.excuse(name)
        if force:
            self.forced.add(name)

    def excuse(self, name: str) -> None:
        """The pod's containers are about to be given a reason to stop."""
        with self.lock:
            self.protected = {process for process in self.protected if process.pod != name}

    def protect(self, running: set[Process]) -> None:
        with self.lock:
            self.protected = running

    def verify(self) -> None:
        """Fails if a promise has been broken so far."""
        lines = marks(self.rig.node)
        self.broken += [line.removeprefix("BROKEN ") for line in lines if line.startswith("BROKEN ")]
        starts = Counter(lines)
        for name, spec in self.specs.items():
            self._require(spec.get("restartPolicy") != "Never" or starts[f"start {name} main"] <= 1,
                          f"RunsOnce: {name} ran twice")
        self.broken += [f"NothingReleasedInUse: a CSI volume was {what}" for what in self.rig.csi.violations]
        self.broken += [f"NoPanic: {line}" for line in self.rig.node.log().splitlines() if "a bug:" in line]
        if self._require(self.rig.node.alive("agent"), "NoPanic: the agent exited"):
            pid = self.rig.node.pid("agent")
            for kind, most in (("task", MAX_THREADS), ("fd", MAX_DESCRIPTORS)):
                count = len(os.listdir(f"/proc/{pid}/{kind}"))
                self._require(count <= most, f"SharesAreBounded: the agent has {count} entries in /proc/PID/{kind}")
        assert not self.broken, "\n".join(dict.fromkeys(self.broken))

    def close(self) -> None:
        self.closed.set()
        for thread in self.threads:
            thread.join()

    def _watch(self, check: Callable[[], None]) -> None:
        try:
            while not self.closed.wait(0.5):
                check()
        except Exception as error:
            self.broken.append(f"the referee itself failed: {error!r}")
            raise

    def _require(self, holds: object, promise: str) -> bool:
        if not holds:
            self.broken.append(promise)
        return bool(holds)

    def _check_processes(self) -> None:
        node = self.rig.node
        with self.lock:
            running = processes.running(node)
            for process in self.protected - running:
                self.broken.append(f"NoNeedlessKill: {process} was stopped")
        # A listing takes time, so a pair overlaps only if both are still there after it.
        for one, other in itertools.combinations(running, 2):
            twins = (one.pod, one.container) == (other.pod, other.container)
            sharing = one.pod != other.pod and set(one.devices) & set(other.devices)
            if (twins or sharing) and processes.is_alive(node, one) and processes.is_alive(node, other):
                self.broken.append(f"{'OneInstance' if twins else 'NothingGivenTwice'}: {one} runs beside {other}")
        for process in running:
            self._check_volumes(process)

    def _check_volumes(self, process: Process) -> None:
        """What is missing counts only if the process is still there afterwards."""
        directory = self.rig.node.path(f"{ROOT}/pods/{process.uid}/volumes/kubernetes.io~empty-dir/work")
        volumes = self.specs.get(process.pod, {}).get("volumes", [])
        wants_claim = any("persistentVolumeClaim" in volume for volume in volumes)
        has_claim = any(process.uid in target for target in list(self.rig.csi.published))
        if not directory.exists() or (wants_claim and not has_claim):
            self._require(not processes.is_alive(self.rig.node, process),
                          f"NothingReleasedInUse: {process} has lost a volume")

    def _check_objects(self) -> None:
        with self.lock:
            created = set(self.specs)
        try:
            pods = {pod["metadata"]["name"]: pod for pod in self.rig.cluster.get(f"{self.rig.pods.base}/pods")["items"]}
        except (LookupError, OSError, http.client.HTTPException):
            return  # the API server is away
        # Read after the objects: whatever runs now also ran when they said that it had ended.
        running = {process.pod for process in processes.running(self.rig.node)}
        for name in (running & created) - set(pods) - self.forced:
            self.broken.append(f"ObjectOutlastsProcesses: {name} runs, and its object is gone")
        for name in created & set(pods):
            self._check_status(name, pods[name], name in running)

    def _check_status(self, name: str, pod: Json, is_running: bool) -> None:
        phase, before = pod["status"]["phase"], self.phases.get(name)
        self._require(before not in FINAL or phase == before, f"FinalPhaseIsFinal: {name} was {before}, and is {phase}")
        self._require(phase not in FINAL or not is_running, f"FinalPhaseIsFinal: {name} is {phase}, and runs")
        self.phases[name] = phase
        for status in statuses(pod):
            key, count = (name, status["name"]), status["restartCount"]
            self._require(count >= self.restarts.get(key, 0), f"RestartCountsNeverFall: {key} fell to {count}")
            self.restarts[key] = count
        if name == BYSTANDER and "deletionTimestamp" not in pod["metadata"]:
            ready = any(status["ready"] for status in statuses(pod))
            self._require(ready or not self.bystander_was_ready, "ReadinessIsKept: the bystander turned unready")
            self.bystander_was_ready |= ready
