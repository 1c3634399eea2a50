"""What one node costs the API server, in a cluster of 5,000 Services. Only one agent runs at a time."""

import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..readings import cpu_seconds
from ..scale import add_services
from .results import Results
from .rig import NAMES, Rig, in_order, in_turn

CHURNED = NAMES[:20]
WINDOW = 10  # seconds: the server's own work counts too, so each agent is measured for equally long
RESTS = 12  # windows for each agent: several of the minutes in which a kubelet syncs each pod


def api(rigs: Sequence[Rig], results: Results) -> None:
    @contextmanager
    def measured(case: str, rig: Rig, seconds: float) -> Iterator[None]:
        began, cpu, received = time.time(), _server_cpu(rig), _received(rig)
        yield
        time.sleep(max(0, began + seconds - time.time()))
        _add(results, case, rig, _server_cpu(rig) - cpu, _received(rig) - received)

    for rig in rigs:
        rig.node.stop("agent")
    services = add_services(rigs[0].cluster)
    time.sleep(30)  # for the controllers to make the endpoints
    for number, rig in in_turn(rigs, 2):
        with measured("reconnecting", rig, WINDOW):
            _connect(rig)
        with measured("churn", rig, 1.5 * WINDOW):
            rig.until("ready", CHURNED, rig.pods.create)
            for service in range(len(CHURNED)):
                change = {"metadata": {"annotations": {"changed": f"{rig.label} {number}"}}}
                rig.cluster.patch(f"{services}/s{service}", change)
            rig.until("gone", [*CHURNED, "first"], rig.pods.delete)
        rig.node.stop("agent")
    _rest(rigs, results)


def _rest(rigs: Sequence[Rig], results: Results) -> None:
    """A node is a few percent of the server's CPU, which drifts by more. So the agents take turns by the second."""
    for rig in rigs:
        _connect(rig)
    time.sleep(WINDOW)
    agents = {rig: rig.node.pid("agent") for rig in rigs}
    for agent in agents.values():
        os.kill(agent, signal.SIGSTOP)
    for number in range(RESTS):
        began, received = time.time(), {rig: _received(rig) for rig in rigs}
        milliseconds = dict.fromkeys(rigs, 0.0)
        for second, (_, rig) in enumerate(in_turn(in_order(rigs, number), WINDOW), 1):
            cpu = _server_cpu(rig)
            os.kill(agents[rig], signal.SIGCONT)
            time.sleep(max(0, began + second - time.time()))
            os.kill(agents[rig], signal.SIGSTOP)
            milliseconds[rig] += _server_cpu(rig) - cpu
        for rig in rigs:
            # An agent's clock has run through the others' turns too.
            _add(results, "at rest", rig, milliseconds[rig], (_received(rig) - received[rig]) / len(rigs))
    for agent in agents.values():
        os.kill(agent, signal.SIGCONT)


def _connect(rig: Rig) -> None:
    rig.node.start_agent()
    rig.until("ready", ["first"], rig.pods.create)


def _add(results: Results, case: str, rig: Rig, milliseconds: float, received: float) -> None:
    results.add(f"API server CPU, {case} (ms)", rig, milliseconds)
    # Bytes have no noise, and a median would leave out what is sent only now and then.
    results.add(f"API server bytes sent, {case} (KiB)", rig, received / 1024, statistics.mean)


def _server_cpu(rig: Rig) -> float:
    """In milliseconds."""
    return 1000 * cpu_seconds(rig.cluster.processes["kube-apiserver"].pid)


def _received(rig: Rig) -> int:
    """Bytes that have reached the node. Apart from a few broadcasts, they are the API server's."""
    devices = Path(f"/proc/{rig.node.init}/net/dev").read_text()
    return int(devices.partition("eth0:")[2].split()[0])
