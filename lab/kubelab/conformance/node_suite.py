"""Runs `e2e_node.test`, which starts an API server and the agent by itself. Each block of serial specs gets a node."""

import subprocess
from concurrent.futures import Executor
from pathlib import Path

from ..cluster import Cluster, Json
from ..node import Node
from ..runtimes import SOCKET
from . import ginkgo
from .groups import Group
from .programs import PROGRAMS
from .results import Outcomes

WORKSPACE = "/var/e2e"
# What upstream's jobs set, but for the OOM score, which a lab node may not lower.
CONFIG: Json = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd", "cgroupRoot": "/", "oomScoreAdj": 0, "serializeImagePulls": False,
    "volumeStatsAggPeriod": "10s", "fileCheckFrequency": "10s", "evictionPressureTransitionPeriod": "30s",
    "evictionHard": {"memory.available": "250Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"},
    "evictionMinimumReclaim": {"nodefs.available": "5%", "nodefs.inodesFree": "5%"},
    "featureGates": {"KubeletPodResourcesGet": True},  # on anyway, but some specs panic if there are no gates
    "systemCgroups": "/system.slice", "volumePluginDir": "/var/lib/kubelet/volumeplugins", "failCgroupV1": False,
}
RUNTIME_UNIT = """[Service]
Environment=PATH={path}
ExecStart={programs}/containerd
Delegate=yes
KillMode=process
Restart=always
"""


def run(cluster: Cluster, agent: Path, group: Group, focus: str, jobs: int, logs: Path, nodes: Executor) -> Outcomes:
    """`nodes` has a worker for each node that may be up at a time."""
    files = f"e2e_node/({'|'.join(group.files)})[.]go"
    procs = 1 if group.serial else jobs

    def run_part(place: str) -> Outcomes:
        node = Node(cluster, systemd=True, disk="8G", start=False)
        report = logs / node.name / "report.json"
        report.parent.mkdir()
        try:
            _prepare(node)
            ginkgo_command = ginkgo.command(f"{WORKSPACE}/e2e_node.test", group.labels, focus, procs, report,
                                            f"--focus-file={place}")
            with open(report.with_suffix(".log"), "wb") as log:
                argv = node.command("TMPDIR=/var/tmp", *ginkgo_command, *_arguments(node, agent, report.parent))
                subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            return ginkgo.outcomes(report)
        finally:
            node.destroy()

    def run_or_retry(place: str) -> Outcomes:
        """On a busy machine, the suite's API server can miss its two minutes to start."""
        try:
            return run_part(place)
        except ginkgo.NotStarted:
            return run_part(place)

    parts = _blocks(group, files, focus, logs) if group.serial else [files]
    return {name: outcome for found in nodes.map(run_or_retry, parts) for name, outcome in found.items()}


def _blocks(group: Group, files: str, focus: str, logs: Path) -> list[str]:
    report = logs / "dry-run.json"
    argv = ginkgo.command(f"{PROGRAMS}/e2e_node.test", group.labels, focus, 1, report,
                          f"--focus-file={files}", "--dry-run")
    with open(report.with_suffix(".log"), "wb") as log:
        subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return ginkgo.blocks(report)


def _prepare(node: Node) -> None:
    """The specs control the runtime through systemd, and run their commands with sudo."""
    node.write(f"{WORKSPACE}/kubeletconfig.yaml", CONFIG)
    node.write(f"{WORKSPACE}/system.yaml", {"os": "Linux"})
    node.write("/usr/bin/sudo", '#!/bin/sh\nexec "$@"\n')
    node.write("/etc/systemd/system/containerd.service",
               RUNTIME_UNIT.format(path=node.search_path, programs=node.runtime.programs))
    node.sh(f"""ln -s {PROGRAMS}/e2e_node.test {WORKSPACE}; chmod +x /usr/bin/sudo
        systemctl daemon-reload; systemctl start containerd
        until [ -S {SOCKET} ]; do sleep 0.1; done""")


def _arguments(node: Node, agent: Path, logs: Path) -> list[str]:
    return [
        f"--k8s-bin-dir={agent.parent}", f"--node-name={node.name}", f"--report-dir={logs}", "--prepull-images=false",
        f"--container-runtime-endpoint=unix://{SOCKET}", "--container-runtime-process-name=containerd",
        "--container-runtime-pid-file=", f"--system-spec-file={WORKSPACE}/system.yaml",
        "--kubelet-flags=--runtime-cgroups=/system.slice/containerd.service",
    ]
