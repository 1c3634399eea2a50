"""Which specs are run, in groups that do not overlap."""

from typing import NamedTuple

# Specs of features that are off by default, or of another operating system.
STOCK = "!Alpha && !BetaOffByDefault && !(Feature: containsAny {OffByDefault, Windows}) && !sig-windows"
# These watch the agent's use of resources for 20 minutes each.
BENCHMARKS = "(Feature: containsAny {RegularResourceUsageTracking, ExperimentalResourceUsageTracking})"


class Group(NamedTuple):
    about: str
    labels: str  # a Ginkgo label filter
    files: tuple[str, ...] = ()  # patterns for files of test/e2e_node. With none, the specs are e2e.test's.
    serial: bool = False  # a spec needs its node to itself


def _serial(about: str, files: str) -> Group:
    return Group(about, f"!NodeConformance && {STOCK}", tuple(files.split()), serial=True)


GROUPS = {
    "node-conformance": Group("NodeConformance, in test/e2e", "NodeConformance"),
    "conformance": Group(
        "Other Conformance of sig-node, sig-storage, sig-network and sig-cli",
        "Conformance && !NodeConformance && (sig-node || sig-storage || sig-network || sig-cli)"),
    "sig-node": Group(
        "Other specs of sig-node that are not alpha",
        f"sig-node && !Conformance && !NodeConformance && !DRA && {STOCK} && !{BENCHMARKS}"),
    "node-suite": Group("NodeConformance, in test/e2e_node", "NodeConformance", (r"\w+",)),
    "eviction": _serial(
        "Eviction and critical pods", "eviction_test critical_pod_test system_node_critical_test"),
    "restart": _serial(
        "Restarts of the agent and the runtime",
        """restart_test container_restart_test unknown_pods_test pod_status_test
        terminate_pods_test"""),
    "managers": _serial(
        "The CPU, memory and topology managers",
        """cpu_manager_test cpumanager_test cpu_manager_metrics_test memory_manager_test memory_manager_metrics_test
        topology_manager_test topology_manager_metrics_test"""),
    "devices": _serial(
        "Device plugins and the pod-resources API",
        "device_plugin_test device_plugin_failures_test device_manager_test podresources_test"),
    "dra": _serial("Dynamic resource allocation", "dra_test"),
}

# Specs that would reach beyond the lab, whose nodes share their kernel with the host. Each is a regular expression.
UNSAFE = [
    "should be able to pull from private registry",  # the registry is Google's
    "PriorityPidEvictionOrdering",  # uses up the whole kernel's process ids
    r"Memory Manager \[LinuxOnly\]",  # reserves huge pages
]
