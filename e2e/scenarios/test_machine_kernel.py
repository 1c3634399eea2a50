"""What only a kernel of its own gives a node: AppArmor, NUMA, huge pages, user namespaces and memory protection.

The scenarios share one virtual machine. Its root directory and its images are in two subvolumes of one btrfs.
"""

import pytest

from kubelab.pods import IDLE, container
from kubelab.tools import AGENT, REFERENCE, RELEASE, until
from kubelab.vm import KUBEPODS, LEAN, WAIT, namespace, powered_on, scope_of, settles, slice_of
from kubelab.workloads import mount

pytestmark = [pytest.mark.machine, pytest.mark.containerd, pytest.mark.slow, pytest.mark.timeout(1200)]

MI = 2**20
IS_TIERED = AGENT != REFERENCE or RELEASE >= "1.36"
CONFIG = {
    "cpuManagerPolicy": "static", "reservedSystemCPUs": "0", "cpuManagerReconcilePeriod": "2s",
    "memoryManagerPolicy": "Static", "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
    "topologyManagerPolicy": "single-numa-node",
    "evictionHard": {"memory.available": "100Mi"}, "volumeStatsAggPeriod": "10s",
    "featureGates": {"MemoryQoS": True, **({"HugepageAwareEviction": True} if AGENT != REFERENCE else {})},
    "memoryThrottlingFactor": 0.5,
    **({"memoryReservationPolicy": "TieredReservation"} if IS_TIERED else {}),
}
PROFILE = """profile no-secrets flags=(attach_disconnected) {
  file, capability, network, signal, unix,
  deny /tmp/secret w,
}
"""


@pytest.fixture(scope="module")
def node(control_plane):
    with powered_on(control_plane, CONFIG, lsm="apparmor", numa=True) as node:
        node.add_programs()
        node.write("/etc/no-secrets", PROFILE)
        node.sh("""modprobe -a loop btrfs; echo 16 >/proc/sys/vm/nr_hugepages
            mountpoint -q /sys/kernel/security || mount -t securityfs none /sys/kernel/security
            apparmor_parser --jobs=0 -K /etc/no-secrets
            truncate -s 2G /var/btrfs.img; mkfs.btrfs -q /var/btrfs.img; mkdir /var/btrfs /var/lib/containerd
            mount /var/btrfs.img /var/btrfs; cd /var/btrfs
            for name in kubelet containerd; do
                btrfs -q subvolume create $name; cp -a /var/lib/$name/. $name; mount --bind $name /var/lib/$name
            done""", WAIT)
        node.start_runtime()
        node.start_agent()
        yield node


@pytest.fixture
def pods(cluster, node):
    with namespace(node) as pods:
        yield pods


def fixed(**amounts):
    return {"requests": amounts, "limits": amounts}


def printed(pods, name):
    return until(lambda: (text := pods.logs(name)).endswith("end\n") and text.split()[:-1], f"{name}'s output", WAIT, 1)


def summary(node):
    return node.cluster.get(f"/api/v1/nodes/{node.name}/proxy/stats/summary")["node"]


def test_apparmor_confines_a_container_as_its_pod_says(pods):
    script = f"cat /proc/self/attr/current; touch /tmp/secret 2>/dev/null && echo wrote; echo end; {IDLE}"
    profiles = {"own": {"type": "Localhost", "localhostProfile": "no-secrets"}, "free": {"type": "Unconfined"},
                "absent": {"type": "Localhost", "localhostProfile": "absent"}}
    for name, profile in profiles.items():
        pods.create(name, container(script), securityContext={"appArmorProfile": profile}, **LEAN)
    assert printed(pods, "own") == ["no-secrets", "(enforce)"]
    assert printed(pods, "free") == ["unconfined", "wrote"]
    held = pods.wait("absent", lambda pod: pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"], WAIT)
    assert "absent" in held["status"]["containerStatuses"][0]["state"]["waiting"]["message"]


def test_exclusive_cpus_are_whole_cores_beside_their_memory_and_leave_the_shared_pool(node, pods):
    pods.create("shared", **LEAN)
    shared = pods.ready("shared", WAIT)
    pods.create("pair", container(resources=fixed(cpu="2", memory="64Mi")), **LEAN)
    pair = pods.ready("pair", WAIT)
    pods.create("single", container(resources=fixed(cpu="1", memory="64Mi")), **LEAN)
    single = pods.ready("single", WAIT)
    settles(node, {scope_of(pair): {"cpuset.cpus": "2-3", "cpuset.mems": 1, "cpu.max": "max 100000"},
                   scope_of(single): {"cpuset.cpus": 1, "cpuset.mems": 0}, scope_of(shared): {"cpuset.cpus": 0}})


def test_a_pod_that_fits_on_no_single_numa_node_is_rejected(pods):
    pods.create("wide", container(resources=fixed(cpu="3", memory="64Mi")), **LEAN)
    assert pods.phase("wide", "Failed", WAIT)["status"]["reason"] == "TopologyAffinityError"


def test_a_pod_gets_the_huge_pages_that_it_asks_for_and_no_more(node, pods):
    assert node.object()["status"]["allocatable"]["hugepages-2Mi"] == "32Mi"
    script = f"for name in a b c; do fallocate -l 2M /huge/$name 2>/dev/null && echo $name; done; echo end; {IDLE}"
    pods.create("p", container(script, resources=fixed(**{"memory": "32Mi", "hugepages-2Mi": "4Mi"}),
                               volumeMounts=[mount("huge")]),
                volumes=[{"name": "huge", "emptyDir": {"medium": "HugePages"}}], **LEAN)
    assert printed(pods, "p") == ["a", "b"]
    pod = pods.ready("p", WAIT)
    settles(node, {slice_of(pod): {"hugetlb.2MB.max": 4 * MI}, scope_of(pod): {"hugetlb.2MB.max": 4 * MI}})


@pytest.mark.beyond("the gate HugepageAwareEviction comes with 1.37")
def test_huge_pages_do_not_count_as_available_memory(node, pods):
    memory = summary(node)["memory"]
    total = int(node.sh("grep MemTotal /proc/meminfo").split()[1]) * 1024
    assert memory["availableBytes"] + memory["workingSetBytes"] == total - 32 * MI


def test_root_in_a_user_namespace_is_nobody_on_the_node_and_still_owns_its_volumes(node, pods):
    script = f"cat /proc/self/uid_map; touch /box/file; stat -c %u /box/file; echo end; {IDLE}"
    for name in ("first", "second"):
        pods.create(name, container(script, volumeMounts=[mount("box")]), hostUsers=False,
                    volumes=[{"name": "box", "emptyDir": {}}], automountServiceAccountToken=False)
    first, second = (list(map(int, printed(pods, name))) for name in ("first", "second"))
    assert [first[0], first[2:], second[0], second[2:]] == [0, [65536, 0]] * 2
    assert min(first[1], second[1], abs(first[1] - second[1])) >= 65536
    pid = node.sh(f"head -n1 {scope_of(pods.ready('first', WAIT))}/cgroup.procs").strip()
    assert int(node.sh(f"stat -c %u /proc/{pid}")) == first[1]


def test_memory_qos_throttles_short_of_the_limit_and_protects_requests(node, pods):
    elastic = {"requests": {"memory": "32Mi"}, "limits": {"memory": "96Mi"}}
    pods.create("burstable", container(resources=elastic), **LEAN)
    pods.create("guaranteed", container(resources=fixed(cpu="100m", memory="48Mi")), **LEAN)
    burstable, guaranteed = (pods.ready(name, WAIT) for name in ("burstable", "guaranteed"))
    soft = "memory.low" if IS_TIERED else "memory.min"
    expected = {
        scope_of(burstable): {"memory.high": 64 * MI, soft: 32 * MI}, slice_of(burstable): {soft: 32 * MI},
        scope_of(guaranteed): {"memory.high": "max", "memory.min": 48 * MI},
        slice_of(guaranteed): {"memory.min": 48 * MI}, KUBEPODS: {"memory.min": 80 * MI}}
    settles(node, expected)
    node.sh("systemctl daemon-reload")
    settles(node, expected)


@pytest.mark.since("1.34")
def test_a_container_without_limits_has_those_of_its_pod(node, pods):
    pods.create("p", resources={"requests": {"cpu": "100m"}, "limits": {"cpu": "300m", "memory": "80Mi"}}, **LEAN)
    pod, limits = pods.ready("p", WAIT), {"cpu.max": "30000 100000", "memory.max": 80 * MI}
    settles(node, {slice_of(pod): limits, scope_of(pod): limits})


def test_two_btrfs_subvolumes_are_one_disk_so_a_writable_layer_counts_against_its_container(node, pods):
    assert len(set(node.sh("stat -c %d /var/lib/kubelet /var/lib/containerd").split())) == 2
    figures = summary(node)
    assert figures["fs"]["capacityBytes"] == figures["runtime"]["imageFs"]["capacityBytes"] == 2048 * MI
    pods.create("p", container(f"dd if=/dev/zero of=/big bs=1M count=8 conv=fsync; {IDLE}",
                               resources={"limits": {"ephemeral-storage": "4Mi"}}), **LEAN)
    assert pods.phase("p", "Failed", WAIT)["status"]["reason"] == "Evicted"
