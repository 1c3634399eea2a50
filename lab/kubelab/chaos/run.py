"""One node's run: rounds of faults and workload, and the liveness promises between them."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random

from ..access import read
from ..cluster import Cluster, Json
from ..cri import Runtime
from ..plugins import ROOT
from ..tools import until
from . import faults, processes, specs
from .faults import Fault, Scene
from .processes import Process
from .referee import BYSTANDER, FINAL, Referee, statuses
from .rig import Rig, persistently
from .workload import Workload

CONVERGENCE_TIMEOUT = 150  # longer than the longest back-off, and than finding out that a connection is dead
CONTAINMENT_TIMEOUT = 60


class Run:
    """The seed decides every choice, but not the timing: a run that failed is likely to fail again, not sure to."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.seed, self.dice = seed, Random(seed)
        self.rounds = 0
        self.rig = Rig(cluster, balanced=seed % 2 == 1)
        self.referee = Referee(self.rig)
        self.workload = Workload(self.rig, self.referee, self.dice)

    def play(self, keep_going: Callable[[], bool]) -> None:
        """Plays rounds for as long as `keep_going` says. Raises AssertionError at the first broken promise."""
        self.workload.create(BYSTANDER, specs.bystander(BYSTANDER))
        self._converge()
        while keep_going():
            self.rounds += 1
            if self.rounds % 2:
                self._play_outages()
                self._play_outages()
            else:
                self._play_local_faults()
            self._converge()
        self.workload.delete_everything()
        self.workload.delete(BYSTANDER)
        try:
            until(self._expect_nothing_left, "NothingIsLeft", CONVERGENCE_TIMEOUT, 2)
        except AssertionError:
            if not self.rig.node.free_lost_tasks():
                raise
            self._say("containerd could not delete a task that it reported as ended, and was restarted")
            until(self._expect_nothing_left, "NothingIsLeft", CONVERGENCE_TIMEOUT, 2)
        self._mention_hidden_records()
        self.referee.verify()

    def evidence(self) -> str:
        """What the agent says of its pods, and the end of its log."""
        node = self.rig.node
        pods = node.sh(f"{node.agent.with_name('keeletctl')} pods -o wide 2>&1 || true")
        return f"{pods}--- end of the agent's log\n{node.log()[-4000:]}"

    def close(self) -> None:
        self.referee.close()
        self.rig.close()

    def _say(self, text: str) -> None:
        print(f"{time.strftime('%T')} seed {self.seed} round {self.rounds}: {text}")

    def _draw(self, kinds: list[list[Fault]], count: int) -> list[tuple[Fault, Scene]]:
        """Each fault gets dice of its own, since it throws them at moments that the seed does not decide."""
        chosen = [self.dice.choice(kind) for kind in self.dice.sample(kinds, count)]
        self._say(", ".join(fault.__name__ for fault in chosen).upper())
        return [(fault, Scene(self.rig, self.workload, Random(self.dice.random()))) for fault in chosen]

    def _act(self) -> None:
        for _ in range(self.dice.randint(3, 6)):
            self._say(self.workload.act())
            time.sleep(self.dice.uniform(0, 1.5))

    def _play_outages(self) -> None:
        """Each outage ends by itself, since the workload may be waiting for it to."""

        def suffer(fault: Fault, scene: Scene) -> None:
            time.sleep(scene.dice.uniform(0, 3))
            with fault(scene):
                time.sleep(scene.dice.uniform(1, 8))

        with ThreadPoolExecutor() as pool:
            outages = [pool.submit(suffer, *drawn) for drawn in self._draw(faults.OUTAGES, self.dice.randint(1, 2))]
            self._act()
        for outage in outages:
            outage.result()

    def _play_local_faults(self) -> None:
        with contextlib.ExitStack() as stack:
            for fault, scene in self._draw(faults.LOCAL, self.dice.randint(2, 4)):
                stack.enter_context(fault(scene))
            self._act()
            self._check_containment()

    def _check_containment(self) -> None:
        """While some pods are stuck, a new one runs and goes, and the bystander and the node are served as ever."""
        node, pods = self.rig.node, self.rig.pods

        def expect(what: str, check: Callable[[], object]) -> None:
            until(check, f"StaysWithItsPod: {what}", CONTAINMENT_TIMEOUT, 0.5)

        def renewal() -> str:
            path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node.name}"
            return (persistently(lambda: self.rig.cluster.get(path)) or {})["spec"]["renewTime"]

        canary, renewed, count = self.workload.name("canary"), renewal(), self.workload.change_settings()
        self.workload.create(canary, specs.job(canary))
        expect(f"{canary} runs", lambda: pods.get(canary)["status"]["phase"] == "Succeeded")
        self.workload.delete(canary)
        expect(f"{canary} goes", lambda: not pods.exists(canary))
        [uid] = {process.uid for process in processes.running(node) if process.pod == BYSTANDER}
        file = node.path(f"{ROOT}/pods/{uid}/volumes/kubernetes.io~configmap/{specs.SETTINGS}/count")
        expect("the bystander's ConfigMap is kept fresh", lambda: file.read_text() == count)
        expect("the bystander's log is served", lambda: pods.logs(BYSTANDER) == "hello\n")
        expect("the bystander is measured", lambda: uid in read(node, "/stats/summary"))
        expect("the lease is renewed", lambda: renewal() != renewed)

    def _converge(self) -> None:
        try:
            self.referee.protect(until(self._expect_converged, "Converges", CONVERGENCE_TIMEOUT, 1))
        finally:
            self.referee.verify()
        self.rig.relay.calls.clear()

    def _objects(self) -> dict[str, Json]:
        listing = persistently(lambda: self.rig.cluster.get(f"{self.rig.pods.base}/pods")) or {}
        return {pod["metadata"]["name"]: pod for pod in listing["items"]}

    def _expect_converged(self) -> set[Process]:
        """Returns the processes, once they and the API are as the workload wants. Until then it raises LookupError."""
        workload, objects = self.workload, self._objects()
        running = processes.running(self.rig.node)
        mirrors = {f"{name}-{self.rig.node.name}" for name in workload.static}
        _expect(set(objects), {BYSTANDER, *workload.servers, *workload.jobs, *mirrors}, "pod objects")
        wanted = {(name, "main", version) for name, version in workload.static.items()}
        for name, pod in objects.items():
            if name in workload.jobs:
                _expect(pod["status"]["phase"] in FINAL, True, f"{name} has ended")
            elif pod["status"].get("reason") != "UnexpectedAdmissionError":  # its device could not be had
                lasting = {status["name"]: "running" in status["state"] for status in statuses(pod)
                           if status["name"] != "init"}
                _expect(lasting.get("main") and all(lasting.values()), True, f"{name} is reported as running")
                wanted |= {(name, container, "") for container in lasting if name not in mirrors}
        _expect({(process.pod, process.container, process.version) for process in running}, wanted, "processes")
        return running

    def _expect_nothing_left(self) -> bool:
        node, csi = self.rig.node, self.rig.csi
        _expect(set(self._objects()), set(), "pod objects")
        _expect(processes.running(node), set(), "processes")
        _expect(csi.published | csi.staged, {}, "CSI volumes")
        runtime = Runtime(node)
        _expect(runtime.sandboxes() + runtime.containers(), [], "sandboxes and containers")
        remains = node.sh(f"""grep -o '{ROOT}/pods/[^ ]*' /proc/1/mountinfo || true
            find /sys/fs/cgroup -type d -name 'pod*' -prune || true
            find {ROOT}/pods /var/log/pods -mindepth 1 -prune""")
        _expect(remains.split(), [], "mounts, cgroups and directories")
        return True

    def _mention_hidden_records(self) -> None:
        """A runtime can keep a record that CRI does not list, and that no agent can therefore remove."""
        node = self.rig.node
        for record in node.runtime.records(node):
            lines = [line[:400] for line in node.log("runtime").splitlines() if record in line]
            self._say("\n  ".join([f"the runtime keeps a record that CRI does not list: {record}", *lines[-6:]]))


def _expect(found: object, wanted: object, what: str) -> None:
    if isinstance(found, set) and isinstance(wanted, set) and found != wanted:
        raise LookupError(f"{what}: lacks {wanted - found or 'none'}, and has too many: {found - wanted or 'none'}")
    if found != wanted:
        raise LookupError(f"{what}: {found}")
