"""keeletctl, which sits beside the agent's binary."""

import json
import subprocess

from .cluster import Json
from .node import Node
from .pods import Pods
from .tools import AGENT, SLOWNESS


def keeletctl(node: Node, *args: str) -> subprocess.CompletedProcess[str]:
    command = node.command(str(AGENT.with_name("keeletctl")), *args)
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60 * SLOWNESS)


def explain(node: Node, pods: Pods, name: str) -> Json:
    done = keeletctl(node, "explain", f"{pods.namespace}/{name}", "-o", "json")
    if done.returncode:
        raise LookupError(done.stderr)
    explanation: Json = json.loads(done.stdout)
    return explanation


def findings(node: Node, check: str) -> list[tuple[str, str]]:
    """The level and message of each finding of `keeletctl doctor` for one check."""
    report = json.loads(keeletctl(node, "doctor", "-o", "json", "--", *node.flags).stdout)
    return [(each["level"], each["message"]) for each in report["findings"] if each["check"] == check]
