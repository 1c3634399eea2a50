"""What one node costs the API server, in a cluster of 5,000 Services. Only one agent runs at a time."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..readings import cpu_seconds
from ..scale import add_services
from .results import Results
from .rig import NAMES, Rig, in_turn

CHURNED = NAMES[:20]
WINDOW = 10  # seconds: the server's own work counts too, so each agent is measured for equally long
RESTS = 6  # windows in a row: the server's garbage collection, and what it does once a minute, cost more than a node


def api(rigs: Sequence[Rig], results: Results) -> None:
    @contextmanager
    def measured(case: str, rig: Rig, seconds: float) -> Iterator[None]:
        server = rig.cluster.processes["kube-apiserver"].pid
        began, cpu, received = time.time(), cpu_seconds(server), _received(rig)
        yield
        time.sleep(max(0, began + seconds - time.time()))
        results.add(f"API server CPU, {case} (ms)", rig, 1000 * (cpu_seconds(server) - cpu))
        # Bytes have no noise, and a median would leave out what is sent only now and then.
        results.add(f"API server bytes sent, {case} (KiB)", rig, (_received(rig) - received) / 1024, statistics.mean)

    def connect(rig: Rig) -> None:
        rig.node.start_agent()
        rig.until("ready", ["first"], rig.pods.create)

    for rig in rigs:
        rig.node.stop("agent")
    services = add_services(rigs[0].cluster)
    time.sleep(30)  # for the controllers to make the endpoints
    for number, rig in in_turn(rigs, 2):
        with measured("reconnecting", rig, WINDOW):
            connect(rig)
        for _ in range(RESTS):
            with measured("at rest", rig, WINDOW):
                pass
        with measured("churn", rig, 1.5 * WINDOW):
            rig.until("ready", CHURNED, rig.pods.create)
            for service in range(len(CHURNED)):
                change = {"metadata": {"annotations": {"changed": f"{rig.label} {number}"}}}
                rig.cluster.patch(f"{services}/s{service}", change)
            rig.until("gone", [*CHURNED, "first"], rig.pods.delete)
        rig.node.stop("agent")


def _received(rig: Rig) -> int:
    """Bytes that have reached the node. Nothing but the API server sends it any."""
    devices = Path(f"/proc/{rig.node.init}/net/dev").read_text()
    return int(devices.partition("eth0:")[2].split()[0])
