"""A node with a kernel of its own, under QEMU's software emulation: cgroup v2, PSI, swap, systemd and logind.

It needs `setup-vm` and a core to itself, and is some thirty times slower than a Node: allow long timeouts.
"""

import base64
import json
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .cluster import Cluster, Json
from .node import Node
from .pods import Pods
from .tools import HUB, TOOLS, sh, until
from .workloads import status

VM = TOOLS / "vm"
WAIT = 240  # seconds for anything that a pod does
LEAN = {"hostNetwork": True, "automountServiceAccountToken": False}  # less to emulate
KUBEPODS = "/sys/fs/cgroup/kubepods.slice"
SHELL_PORT = 23  # a root shell, which only the lab's own network can reach
LOGS = "/run/lab"  # the node's directory in the lab, as the machine sees it
FAST = """tsc=reliable clocksource=tsc mitigations=off audit=0 init_on_alloc=0 hardened_usercopy=off
    randomize_kstack_offset=off preempt=none nowatchdog cryptomgr.notests"""  # what emulation makes costly
NUMA = """-smp 4,sockets=2,cores=1,threads=2
    -object memory-backend-ram,id=first,size=1G -numa node,nodeid=0,cpus=0-1,memdev=first
    -object memory-backend-ram,id=second,size=1G -numa node,nodeid=1,cpus=2-3,memdev=second"""
# With less than half a core, the machine spends it all on polling and gets nothing done.
FAVOUR = 'echo -10 >/proc/self/autogroup; exec nice -n -10 "$@"'


class VirtualNode(Node):
    """Daemons are systemd services. There is no `path`, `command` or `pid`: use `sh` and `write`.

    `lsm` is the kernel's security module. With `numa` it has two NUMA nodes, each with one core of two threads.
    """

    patience, privileged = 300, True

    def __init__(self, cluster: Cluster, config: Json | None = None, *, lsm: str = "capability", numa: bool = False,
                 **options: Any) -> None:
        assert (VM / "ready").exists(), "run setup-vm first"
        self.lsm, self.numa = lsm, numa
        config = {"failSwapOn": False, "oomScoreAdj": -999, **(config or {})}
        super().__init__(cluster, config, systemd=True, **options)

    # Files and commands

    def path(self, inside: str) -> Path:
        raise NotImplementedError("a virtual node's files are reached through sh and write")

    def write(self, inside: str, content: str | bytes | Json) -> None:
        content = json.dumps(content) if isinstance(content, dict) else content
        data = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
        target = Path(inside)
        scratch = target.with_name("." + target.name)
        self.sh(f"mkdir -p {target.parent}; base64 -d >{scratch} <<<{data}; mv {scratch} {target}")

    def sh(self, script: str, timeout: float = 120) -> str:
        request = f"""{{ errors=$(set -e; PATH={self.search_path}; eval {shlex.quote(script)} </dev/null 2>&1 >&3 3>&-)
            printf '\\0%s\\0%s' $? "$errors"; exit; }} 3>&1\n"""
        with socket.create_connection((self.ip, SHELL_PORT), timeout) as connection:
            connection.sendall(request.encode())
            output, code, errors = connection.makefile(errors="replace").read().rsplit("\0", 2)
        assert code == "0", f"{script}\nexit {code}: {output}{errors}"
        return output

    def add_programs(self) -> None:
        """Those of AppArmor, SELinux, iSCSI, NFS, xfs and btrfs."""
        self.sh(f"cp -rsn {VM}/programs/usr / || true; command -v iscsiadm mkfs.xfs")

    def spawn(self, name: str, *argv: str) -> None:
        """Starts <name>.service, with the settings that a distribution gives a runtime or a kubelet."""
        (self.dir / f"{name}.exited").unlink(missing_ok=True)
        settings = [f"Environment=PATH={self.search_path} GOGC=400 GODEBUG=asyncpreemptoff=1",
                    f"StandardOutput=append:{LOGS}/{name}.log", f"ExecStopPost=/bin/touch {LOGS}/{name}.exited"]
        if name == "runtime":
            settings += ["Delegate=yes", "KillMode=process", "OOMScoreAdjust=-999", "TasksMax=infinity"]
        self.sh(shlex.join(["systemd-run", "--collect", f"--unit={name}", *(f"-p{s}" for s in settings), *argv]))

    def alive(self, name: str) -> bool:
        return self.processes["machine"].poll() is None and not (self.dir / f"{name}.exited").exists()

    def send(self, name: str, number: int) -> None:
        self.sh(f"kill -{int(number)} $(systemctl show --value -p MainPID {name})")

    def stop(self, name: str, number: int = signal.SIGTERM) -> None:
        if self.alive(name):
            self.send(name, number)
            until(lambda: not self.alive(name), f"the end of {name}")
            self.sh(f"systemctl stop {name} 2>/dev/null || true")

    def leased_ips(self) -> list[str]:
        return self.sh("ls /var/lib/cni/networks/lab 2>/dev/null | grep '^10[.]' || true").split()

    # Power

    def power_on(self) -> None:
        sh(f"""truncate -s 256M {self.dir}/swap; mkswap -q {self.dir}/swap
            e2fsck -fy {self.dir}/disk || [ $? = 1 ]
            ip link show {self.name} || ip tuntap add {self.name} mode tap
            ip link set {self.name} master hub up
            ip route replace 10.244.{self.number}.0/24 via {self.ip}""")
        boot = Path(__file__).with_name("boot-vm.sh")
        kernel = f"""console=ttyS0 quiet panic=-1 cgroup_no_v1=all psi=1 lsm={self.lsm} {FAST}
            BOOT={boot} TOOLS={TOOLS} NODE={self.name} IP={self.ip} HUB={HUB}"""
        machine = f"""qemu-system-x86_64 -accel tcg -cpu Westmere -m 2G -nodefaults -no-reboot
            {NUMA if self.numa else "-smp 1"}
            -display none -serial stdio -kernel {VM}/kernel -initrd {VM}/initramfs
            -drive file={self.dir}/disk,format=raw,if=virtio,cache=unsafe
            -drive file={self.dir}/swap,format=raw,if=virtio,cache=unsafe
            -virtfs local,mount_tag=host,path=/,security_model=none,multidevs=remap,readonly=on
            -virtfs local,mount_tag=logs,path={self.dir},security_model=none
            -netdev tap,id=hub,ifname={self.name},script=no,downscript=no
            -device virtio-net-pci,netdev=hub,romfile=,mac=52:54:00:00:00:{self.number:02x}
            -device virtio-rng-pci"""
        with open(self.dir / "boot.log", "ab") as log:
            self.processes["machine"] = subprocess.Popen(
                ["sh", "-c", FAVOUR, "boot", *machine.split(), "-append", " ".join(kernel.split())],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        until(lambda: not self.alive("machine") or self.sh("echo up", 5), "boot", self.patience, 0.5)
        assert self.alive("machine"), self.log("boot")

    def power_off(self) -> None:
        """Pulls the plug. Unlike a Node's, writes that the kernel has not yet flushed are lost."""
        self.processes["machine"].kill()
        self.processes["machine"].wait()

    def destroy(self) -> None:
        super().destroy()
        sh(f"ip link delete {self.name}; rm {self.dir}/swap")


@contextmanager
def powered_on(cluster: Cluster, config: Json, **options: Any) -> Iterator[VirtualNode]:
    """A machine for a file's scenarios to share. Its runtime and its agent are not started yet."""
    machine = VirtualNode(cluster, config, start=False, **options)
    try:
        yield machine
    finally:
        machine.destroy()


@contextmanager
def namespace(machine: VirtualNode) -> Iterator[Pods]:
    """For a scenario on a machine that others share. It leaves the machine without pods."""
    if not machine.alive("machine"):
        machine.reboot()
    machine.wait_ready()
    pods = Pods(machine.cluster, machine.name)
    try:
        yield pods
    finally:
        print(f"--- end of {machine.name}'s agent log\n{machine.log()[-4000:]}")
        pods.cluster.request("DELETE", f"{pods.base}/pods?gracePeriodSeconds={int(machine.alive('agent'))}")
        until(lambda: not pods.cluster.get(f"{pods.base}/pods")["items"], "an empty node for the next one", WAIT, 1)


def slice_of(pod: Json) -> str:
    qos, uid = pod["status"]["qosClass"].lower(), pod["metadata"]["uid"].replace("-", "_")
    if qos == "guaranteed":
        return f"{KUBEPODS}/kubepods-pod{uid}.slice"
    return f"{KUBEPODS}/kubepods-{qos}.slice/kubepods-{qos}-pod{uid}.slice"


def scope_of(pod: Json) -> str:
    """The cgroup of the container "main"."""
    runtime, identity = status(pod)["containerID"].split("://")
    return f"{slice_of(pod)}/{'crio' if runtime == 'cri-o' else 'cri-containerd'}-{identity}.scope"


def settles(node: VirtualNode, expected: dict[str, Json]) -> None:
    """Waits until each cgroup's files hold what `expected` gives for them."""
    wanted = {f"{directory}/{file}:{value}" for directory, files in expected.items() for file, value in files.items()}

    def matching() -> bool:
        found = set(node.sh(f"grep -H '' {' '.join(line.split(':')[0] for line in wanted)} || true").splitlines())
        if found != wanted:
            raise LookupError(f"wanted {sorted(wanted - found)}, found {sorted(found - wanted)}")
        return True

    until(matching, "the cgroups' settings", 90, 1)
