"""Runs `e2e.test` against two nodes, with kube-proxy and CoreDNS."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..cluster import Cluster
from ..node import Node
from ..tools import BIN, HUB, WORK
from . import ginkgo
from .groups import Group
from .programs import HOME, PROGRAMS
from .results import Outcomes


def run(cluster: Cluster, agent: Path, group: Group, focus: str, jobs: int, logs: Path) -> Outcomes:
    """Specs that restart the agent or taint a node are labelled, and run alone after the others."""
    outcomes: Outcomes = {}
    with _name_server(cluster), _node(cluster, agent, logs), _node(cluster, agent, logs):
        for name, labels, procs in (("together", "!Disruptive", jobs), ("alone", "Disruptive", 1)):
            report = logs / f"{name}.json"
            with open(report.with_suffix(".log"), "wb") as log:
                subprocess.run([
                    *ginkgo.command(f"{PROGRAMS}/e2e.test", f"({group.labels}) && {labels}", focus, procs, report),
                    f"--kubeconfig={cluster.admin}", f"--kubectl-path={BIN}/kubectl",
                    "--provider=skeleton", "--disable-log-dump",
                ], stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=WORK,
                    env={"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(WORK), "TMPDIR": str(WORK)})
            outcomes |= ginkgo.outcomes(report)
    return outcomes


@contextlib.contextmanager
def _name_server(cluster: Cluster) -> Iterator[None]:
    (WORK / "Corefile").write_text(f""".:53 {{
        bind {HUB}
        kubernetes cluster.local in-addr.arpa ip6.arpa {{
            kubeconfig {cluster.admin} {cluster.kubectl("config", "current-context").stdout.strip()}
            pods insecure
        }}
        template ANY ANY node.lab {{
            rcode NXDOMAIN
        }}
    }}""")
    cluster.commands["coredns"] = [f"{HOME}/bin/coredns", f"-conf={WORK}/Corefile"]
    cluster.start("coredns")
    try:
        yield
    finally:
        cluster.kill("coredns")


@contextlib.contextmanager
def _node(cluster: Cluster, agent: Path, logs: Path) -> Iterator[None]:
    node = Node(cluster, {"clusterDNS": [HUB]}, agent=agent, disk="12G")
    try:
        # Zeros keep kube-proxy away from connection tracking limits, which belong to the whole kernel.
        node.spawn("proxy", "kube-proxy", f"--kubeconfig={cluster.admin}", "--proxy-mode=nftables", "--masquerade-all",
                   "--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0",
                   "--conntrack-tcp-timeout-close-wait=0", "--oom-score-adj=0")
        yield
    finally:
        shutil.copy(node.dir / "agent.log", logs / f"{node.name}-agent.log")
        node.destroy()
