"""Memory that is judged by stalls and not by page cache, in a virtual machine of 2 GiB.

On the reference these show what the kubelet does with the same pods.
"""

import pytest

from kubelab.extensions import SETTINGS
from kubelab.pods import Pods, container
from kubelab.tools import stays, until
from kubelab.vm import powered_on
from kubelab.workloads import mount, running

pytestmark = [pytest.mark.machine, pytest.mark.slow, pytest.mark.timeout(1500)]

WAIT = 300  # the machine is emulated
LEAN = {"hostNetwork": True, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 1}
FILES = {"volumes": [{"name": "files", "hostPath": {"path": "/var/files"}}], **LEAN}
MULTI_GEN_LRU = "/sys/kernel/mm/lru_gen/enabled"
THRASH = "for f in 1 2 3 4 5 6 7; do while :; do read $f; done & done; wait"
# Pods have about 460 MiB between them, so that little has to be read to fill it.
CONFIG = {"evictionHard": {"memory.available": "100Mi"}, "systemReserved": {"memory": "1500Mi"}}


@pytest.fixture(scope="module")
def machine(control_plane):
    with powered_on(control_plane, CONFIG) as node:
        node.write(SETTINGS, "memoryStalls:\n")
        node.sh("""swapoff -a; mkdir /var/files; cd /var/files
            for size in 1 2 3 4 5 6 7; do dd if=/dev/zero of=$size bs=4M count=25 oflag=direct; done""", WAIT)
        node.start_runtime()
        node.start_agent()
        node.wait_ready()
        yield node


@pytest.fixture
def pods(cluster, machine):
    until(lambda: machine.condition("MemoryPressure") == "False", "no pressure from the last scenario", 2 * WAIT, 1)
    pods = Pods(cluster, machine.name)
    yield pods
    print(machine.sh("cat /sys/fs/cgroup/kubepods.slice/memory.{pressure,current,max}"), machine.log()[-3000:])
    cluster.request("DELETE", f"{pods.base}/pods")
    until(lambda: not cluster.get(f"{pods.base}/pods")["items"], "an empty node for the next scenario", WAIT, 1)
    machine.sh(f"echo 3 >/proc/sys/vm/drop_caches; echo y >{MULTI_GEN_LRU}")


def reading(script, **fields):
    return container(f"cd /files; read() {{ dd if=$1 of=/dev/null bs=1M 2>/dev/null; }}; {script}",
                     volumeMounts=[mount("files")], **fields)


def stalled_seconds(machine):
    return int(machine.sh("head -1 /sys/fs/cgroup/kubepods.slice/memory.pressure").rpartition("=")[2]) / 1e6


@pytest.mark.beyond("counts recently used page cache as used memory, and evicts the pod")
def test_a_pod_that_only_reads_big_files_is_not_evicted(machine, pods):
    machine.sh(f"echo n >{MULTI_GEN_LRU}")  # with it on, a page that is read again does not become active
    script = "for f in 5 6 7 1 1 1 2 2 2 3 3 3 4 4 4; do read $f; done; echo done; sleep 9999"
    pods.create("reader", reading(script), **FILES)
    pods.ready("reader", WAIT)
    until(lambda: not running()(pods.get("reader")) or "done" in pods.logs("reader"), "the files read", WAIT, 2)
    stays(lambda: running()(pods.get("reader")) and machine.condition("MemoryPressure") == "False", "no eviction", 25)


@pytest.mark.extension
def test_a_pod_that_thrashes_against_its_own_limit_evicts_nobody(machine, pods):
    before = stalled_seconds(machine)
    pods.create("cramped", reading(THRASH, resources={"limits": {"memory": "32Mi"}}), **FILES)
    pods.ready("cramped", WAIT)
    until(lambda: stalled_seconds(machine) - before > 15, "stalls", WAIT, 2)
    assert running()(pods.get("cramped"))
    pods.delete("cramped")  # its averages stay high after it has let go of its memory
    stays(lambda: machine.condition("MemoryPressure") == "False", "no eviction", 6)


@pytest.mark.beyond("sees enough memory available, since most of the cache is inactive, and lets the node thrash")
def test_a_pod_that_thrashes_is_evicted_and_its_neighbour_is_not(machine, pods):
    # Its working set is the larger one.
    pods.create("bystander", container("dd if=/dev/zero of=/dev/shm/held bs=1M count=50; sleep 9999"), **LEAN)
    pods.ready("bystander", WAIT)
    before = stalled_seconds(machine)
    pods.create("thrasher", reading(THRASH), **FILES)
    until(lambda: pods.get("thrasher")["status"].get("reason") or stalled_seconds(machine) - before > 60,
          "an eviction, or a minute of stalls", 2 * WAIT, 2)
    print(f"stalled for {stalled_seconds(machine) - before:.0f} s:", pods.get("thrasher")["status"].get("message"))
    assert "pods were stalled on memory" in pods.get("thrasher")["status"].get("message", "")
    assert running()(pods.get("bystander"))
    assert machine.sh("grep '^oom_kill ' /proc/vmstat").split() == ["oom_kill", "0"]
