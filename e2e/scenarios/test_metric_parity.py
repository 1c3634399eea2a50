"""The agent's metric families and labels beside the kubelet's, under the same pods."""

import fnmatch
from pathlib import Path

import pytest

from kubelab.access import Metrics, read
from kubelab.pods import IDLE, Pods, container
from kubelab.tools import AGENT, REFERENCE, until

ROUTES = ("/metrics", "/metrics/cadvisor", "/metrics/resource", "/metrics/probes", "/metrics/slis")
ABSENCES = Path(__file__).parents[1] / "absent-metrics.txt"


def explained():
    """The patterns in the file. Each paragraph has its reason first, and then its patterns, indented."""
    paragraphs = ABSENCES.read_text().split("\n\n")[1:]
    assert not any(paragraph.startswith(" ") for paragraph in paragraphs), "a pattern has no reason"
    return [word for line in ABSENCES.read_text().splitlines() if line.startswith(" ") for word in line.split()]


def served(make_node, agent):
    """The type of each family that has a sample, by `ROUTE:FAMILY`, and of each label by `ROUTE:FAMILY{LABEL}`."""
    node = make_node({"volumeStatsAggPeriod": "2s"}, agent=agent)
    pods = Pods(node.cluster, node.name)
    limits = {"limits": {"cpu": "200m", "memory": "64Mi"}}
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 2, "timeoutSeconds": 20}
    pods.create("app", container(f"dd if=/dev/zero of=/file bs=1M count=1 conv=fsync; echo written; {IDLE}",
                                 resources=limits, readinessProbe=probe))
    pods.create("broken", container(image="registry.lab/absent:1"))
    pods.ready("app")
    pods.wait("broken", lambda pod: "Pull" in pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"])
    until(lambda: Metrics(node, "/metrics/resource").one("container_cpu_usage_seconds_total", pod="app"), "figures",
          every=1)
    until(lambda: Metrics(node, "/metrics").sum("kubelet_pleg_relist_interval_seconds_count"), "two listings", every=1)
    read(node, "/healthz")
    found = {}
    for route in ROUTES:
        scrape = Metrics(node, route)
        for family, kind in scrape.types.items():
            for sample in scrape.select(family) + scrape.select(f"{family}_count"):
                found[f"{route}:{family}"] = kind
                found |= {f"{route}:{family}{{{label}}}": kind for label in sample.labels}
    return found


@pytest.mark.skipif(AGENT == REFERENCE, reason="compares the agent with the reference")
def test_every_family_and_label_of_the_kubelet_is_served_or_its_absence_has_a_reason(make_node):
    theirs, ours, patterns = served(make_node, REFERENCE), served(make_node, AGENT), explained()
    # A label of a family that is absent needs no reason of its own.
    absent = {name for name in theirs.keys() - ours.keys() if "{" not in name or name.partition("{")[0] in ours}
    unexplained = [name for name in sorted(absent) if not any(fnmatch.fnmatch(name, each) for each in patterns)]
    assert not unexplained, "\n".join(unexplained)
    retyped = {name: (theirs[name], ours[name]) for name in theirs.keys() & ours.keys() if theirs[name] != ours[name]}
    assert retyped == {}
