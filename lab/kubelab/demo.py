"""What ./demo does inside the lab: starts a one-node cluster, runs a pod, and leaves a way in from outside."""

import argparse
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from .cluster import Cluster
from .node import Node
from .tools import AGENT, WORK, until

BEGAN = time.monotonic()


def say(step: str) -> None:
    print(f"==> [{time.monotonic() - BEGAN:3.0f} s] {step}", file=sys.stderr)


def kubectl(cluster: Cluster, *args: str) -> str:
    """Within `until`, a failure counts as 'not yet'."""
    done = cluster.kubectl(*args)
    if done.returncode:
        raise LookupError(done.stderr)
    return done.stdout


def doorway(name: str, command: list[str], *namespaces: str) -> str:
    """Writes a script that runs `command` in these namespaces of the lab. Returns how the user calls it."""
    pid = (WORK / "pid").read_text().strip()
    enter = [f"--{kind.removesuffix('_for_children')}=/proc/{pid}/ns/{kind.replace('mount', 'mnt')}"
             for kind in namespaces]
    script = WORK / "bin" / name
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.join(["nsenter", *enter, *command])} "$@"\n')
    script.chmod(0o700)
    return f"sudo {script}" if "SUDO_USER" in os.environ else str(script)


def run(example: Path, once: bool) -> None:
    say("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler")
    cluster = Cluster()
    say(f"Starting a node with containerd and {AGENT.name}")
    node = Node(cluster)
    say(f"Running {example.name}")
    until(lambda: cluster.get("/api/v1/namespaces/default/serviceaccounts/default"), "the default service account")
    pod = kubectl(cluster, "apply", "--validate=false", "-o", "name", "-f", str(example)).strip()
    output = until(lambda: kubectl(cluster, "logs", pod), f"the output of {pod}", every=0.5)
    print(f"\n$ kubectl logs {pod}\n{output}")
    if once:
        return
    print("Carry on from another terminal:\n")
    print(f"    {doorway('kubectl', cluster.kubectl_command(), 'net')} get nodes,pods -o wide")
    if (keeletctl := AGENT.with_name("keeletctl")).exists():
        print(f"    {doorway('keeletctl', node.command(str(keeletctl)), 'mount', 'pid_for_children')} pods")
    print(f"\nThe agent's log is {node.dir}/agent.log. Ctrl-C removes everything.")
    signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path)
    parser.add_argument("--once", action="store_true")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # lab/lab ends the namespaces
    try:
        run(options.example, options.once)
    except (AssertionError, LookupError, RuntimeError) as error:
        raise SystemExit(f"demo: {error}\nRun it with KUBELAB_KEEP=1 to keep the logs.") from None


if __name__ == "__main__":
    main()
