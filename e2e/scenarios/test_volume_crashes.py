"""An agent that is killed at a chosen system call, while it sets volumes up or tears them down."""

import contextlib
import subprocess
from pathlib import Path

from kubelab.pods import IDLE, container
from kubelab.storage import local_claim
from kubelab.tools import until
from kubelab.workloads import mount

# A system call, and which of a thread's calls of it is fatal. A thread's second fchmodat follows the second mkdirat of
# a subPath: a directory that got its mode only then would stay closed to the pod for good.
SETTING_UP = [("fchmodat", 2), ("fchmodat", 1), ("fchownat", 1), ("mount", 1), ("mkdirat", 1)]
TEARING_DOWN = [("umount2", 1), ("unlinkat", 1), ("unlinkat", 2), ("unlinkat", 4), ("unlinkat", 8)]


@contextlib.contextmanager
def killed_at(node, call, number):
    """Kills the agent as it enters the call, and then starts another."""
    pid = node.pid("agent")
    tracer = subprocess.Popen(["strace", "-f", "-qq", "-o", "/dev/null", "-p", str(pid), "-e", f"trace={call}",
                               "-e", f"inject={call}:signal=KILL:when={number}"])
    try:
        until(lambda: all("TracerPid:\t0\n" not in status.read_text()
                          for status in Path(f"/proc/{pid}/task").glob("*/status")), "strace attached")
        yield
        until(lambda: not node.alive("agent"), f"call {number} of {call}")
    finally:
        tracer.kill()
        tracer.wait()
    node.start_agent()


def test_sub_paths_with_a_group_survive_a_crash_at_each_kind_of_step(node, pods):
    volumes = [{"name": "disk", "emptyDir": {}}, {"name": "memory", "emptyDir": {"medium": "Memory"}},
               local_claim(node, pods, "local")]
    for number, (setting_up, tearing_down) in enumerate(zip(SETTING_UP, TEARING_DOWN, strict=True)):
        name = f"p{number}"
        mounts = [mount(volume["name"], subPath=f"{name}/deep") for volume in volumes]
        script = f"touch /disk/mark /memory/mark /local/mark || exit; {IDLE}"
        with killed_at(node, *setting_up):
            pod = pods.create(name, container(script, volumeMounts=mounts), volumes=volumes,
                              securityContext={"runAsUser": 1000, "fsGroup": 2000})
        pods.ready(name)
        until(lambda name=name: pods.exec(name, "stat -c %g /*/mark || true").split() == ["2000"] * 3, "the marks",
              every=1)
        with killed_at(node, *tearing_down):
            pods.delete(name)
        pods.gone(name)
        until(lambda pod=pod: not node.leftovers(pod["metadata"]["uid"]), "nothing left of the pod")
