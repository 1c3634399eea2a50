"""A disposable machine: its own namespaces, disk, cgroups, container runtime and node agent."""

import itertools
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from . import cgroups, pki
from .cluster import DRA_IS_BETA, Cluster, Json
from .runtimes import SOCKET, chosen
from .tools import AGENT, BIN, HUB, KUBERNETES, SLOWNESS, WORK, sh, until

MANIFESTS = "/etc/kubernetes/manifests"
CONFIG = "/var/lib/kubelet/config.yaml"
KUBECONFIG = "/etc/kubernetes/kubelet.conf"
_numbers = itertools.count(1)


class Node:
    """`config` overrides KubeletConfiguration fields. With `systemd`, systemd is PID 1 and the cgroup driver."""

    patience = 90  # seconds for the runtime or the agent to come up
    privileged = False  # whether processes are sure to have CAP_SYS_RESOURCE

    def __init__(self, cluster: Cluster, config: Json | None = None, *, agent: Path = AGENT,
                 systemd: bool = False, disk: str = "4G", oci: str = "runc", start: bool = True) -> None:
        self.cluster, self.agent, self.systemd, self.oci = cluster, agent, systemd, oci
        serial = next(_numbers)
        self.number = (serial - 1) % 200 + 1  # names are never used again, addresses are
        self.name, self.ip = f"node{serial}", f"10.99.0.{self.number + 1}"
        self.dir = WORK / self.name
        self.runtime = chosen()
        self.search_path = f"{self.runtime.programs}:{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"
        self.flags = [f"--config={CONFIG}", f"--kubeconfig={KUBECONFIG}"]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.dir.mkdir()
        sh(f"truncate -s {disk} {self.dir}/disk; mkfs.ext4 -q -m0 -O ^has_journal {self.dir}/disk")
        self.power_on()
        self._install(config or {})
        if start:
            self.start_runtime()
            self.start_agent()
            self.wait_ready()

    # Files and commands

    def path(self, inside: str) -> Path:
        return Path(f"/proc/{self.init}/root{inside}")

    def write(self, inside: str, content: str | bytes | Json) -> None:
        """Replaces a file atomically. A dict is written as JSON, which is also YAML."""
        content = json.dumps(content) if isinstance(content, dict) else content
        target = self.path(inside)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name("." + target.name)
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        scratch.rename(target)

    def command(self, *argv: str) -> list[str]:
        return [*cgroups.visit(self.name), "nsenter", f"--target={self.init}", "--all",
                "env", "-i", f"PATH={self.search_path}", *argv]

    def sh(self, script: str, timeout: float = 60) -> str:
        done = subprocess.run(self.command("bash", "-ec", script), stdin=subprocess.DEVNULL,
                              capture_output=True, text=True, timeout=timeout * SLOWNESS)
        assert done.returncode == 0, f"{script}\nexit {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def spawn(self, name: str, *argv: str) -> None:
        """Starts a daemon in the cgroup /lab/<name>; `send`, `stop` and `log` take its name."""
        join = f"""for tree in /sys/fs/cgroup{"" if cgroups.V2 else "/*"}; do
            mkdir -p $tree/lab/{name}; echo $$ >$tree/lab/{name}/cgroup.procs; done; exec "$@" """
        with open(self.dir / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(self.command("sh", "-c", join, name, *argv),
                                                    stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def pid(self, name: str) -> int:
        """The daemon's PID as the lab sees it."""
        return _child_of(self.processes[name].pid)

    def alive(self, name: str) -> bool:
        return self.processes[name].poll() is None

    def send(self, name: str, number: int) -> None:
        os.kill(self.pid(name), number)
        if number == signal.SIGCONT:
            self.processes[name].send_signal(number)  # nsenter stops whenever its child does

    def stop(self, name: str, number: int = signal.SIGTERM) -> None:
        if self.alive(name):
            self.send(name, number)
            self.processes[name].send_signal(signal.SIGCONT)
            self.processes[name].wait(30)

    def log(self, name: str = "agent") -> str:
        return (self.dir / f"{name}.log").read_text(errors="replace")

    # The runtime and the agent

    def start_runtime(self) -> None:
        self.runtime.start(self)
        until(lambda: self.runtime.serving(self), "the runtime", self.patience)

    def start_agent(self) -> None:
        self.spawn("agent", str(self.agent), *self.flags)

    def restart_agent(self, number: int = signal.SIGKILL) -> None:
        self.stop("agent", number)
        self.start_agent()

    def reconfigure(self, changes: Json) -> None:
        """Restarts the agent with these fields of its configuration replaced."""
        self.write(CONFIG, json.loads(self.path(CONFIG).read_text()) | changes)
        self.restart_agent()

    def remove_network_config(self) -> None:
        """Only containerd notices by itself: the other runtimes keep the last configuration that they have read."""
        self.sh("rm /etc/cni/net.d/10-lab.conflist")
        if self.runtime.name != "containerd":
            self.stop("runtime")
            self.start_runtime()

    def object(self) -> Json:
        return self.cluster.get(f"/api/v1/nodes/{self.name}")

    def condition(self, kind: str) -> str:
        return {c["type"]: c["status"] for c in self.object()["status"]["conditions"]}[kind]

    def wait_ready(self) -> None:
        def ready() -> bool:
            assert self.alive("agent"), f"the agent exited:\n{self.log()[-3000:]}"
            return self.condition("Ready") == "True" and not self.object()["spec"].get("taints")

        until(ready, f"{self.name} Ready and untainted", self.patience)

    def leftovers(self, uid: str) -> list[str]:
        """What the node still holds of a pod: sandboxes, containers, cgroups, mounts and directories."""
        pattern = uid.replace("-", "[-_]")
        return self.sh(f"""
            {self.runtime.listing(uid)}
            find /sys/fs/cgroup -type d -name '*{pattern}*' 2>/dev/null || true
            grep -o '[^ ]*{uid}[^ ]*' /proc/1/mountinfo || true
            find /var/lib/kubelet/pods /var/log/pods -maxdepth 1 -name '*{uid}*' 2>/dev/null || true""").split()

    def free_lost_tasks(self) -> bool:
        """Restarts containerd if it has lost a task whose start was cancelled, since no CRI call removes that."""
        is_lost = "cannot delete running task" in self.log("runtime").rpartition("starting containerd")[2]
        if is_lost:
            self.stop("runtime")
            self.start_runtime()
        return is_lost

    def leased_ips(self) -> list[str]:
        return [lease.name for lease in self.path("/var/lib/cni/networks/lab").glob("10.*")]

    # Power

    def power_on(self) -> None:
        (self.dir / "boot_id").write_text(f"{uuid.uuid4()}\n")
        (self.dir / "booted").unlink(missing_ok=True)
        init = ["/lib/systemd/systemd", "--unit=lab.target"] if self.systemd else [sys.executable, "-m", "kubelab.init"]
        with open(self.dir / "boot.log", "ab") as log:
            self.processes["machine"] = subprocess.Popen(
                [*cgroups.create(self.name), "unshare", "--net", "--mount", "--pid", "--uts", "--ipc",
                 "--fork", "--mount-proc", "bash", str(Path(__file__).with_name("boot.sh")), *init],
                env={**os.environ, "NODE": self.name, "DIR": str(self.dir), "container": "kubelab",
                     "HIERARCHIES": " ".join(cgroups.hierarchies())},
                stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(lambda: (self.dir / "booted").exists() or not self.alive("machine"), "boot")
        assert self.alive("machine"), self.log("boot")
        self.init = self.pid("machine")
        link = f"v{uuid.uuid4().hex[:8]}"
        sh(f"""ip link add {link} master hub up type veth peer name eth0 netns {self.init}
            ip neigh flush to {self.ip}
            ip route replace 10.244.{self.number}.0/24 via {self.ip}""")
        self.sh(f"""ip link set lo up; ip addr add {self.ip}/24 dev eth0; ip link set eth0 up
            ip route add default via {HUB}; sysctl -qw net.ipv4.ip_forward=1""")
        if self.systemd:
            until(lambda: self.sh("systemctl is-active dbus.service || true").strip() == "active", "systemd")

    def power_off(self) -> None:
        """Pulls the plug: every process dies, and mounts, cgroups and /run are lost. The disk stays."""
        if self.alive("machine"):
            os.kill(self.init, signal.SIGKILL)
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)
        cgroups.remove(self.name)
        for process in self.processes.values():
            process.wait(60)
        until(lambda: not sh(f"losetup -j {self.dir}/disk"), "the disk's release")

    def reboot(self) -> None:
        self.power_off()
        self.power_on()
        self.start_runtime()
        self.start_agent()

    def destroy(self) -> None:
        self.power_off()
        (self.dir / "disk").unlink()
        if self.cluster.find(f"/api/v1/nodes/{self.name}"):
            self.cluster.request("DELETE", f"/api/v1/nodes/{self.name}")

    def _install(self, config: Json) -> None:
        self.sh(f"mkdir -p {MANIFESTS}")
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{self.ip} {self.name}\n{HUB} registry.lab\n")
        if KUBERNETES:
            self.write("/etc/keelet/release", f"{KUBERNETES}\n")
        self.write("/etc/resolv.conf", f"nameserver {HUB}\nsearch node.lab\n")
        self.write("/etc/kubernetes/pki/ca.crt", pki.CA.read_text())
        self.write(KUBECONFIG, pki.kubeconfig(self.name, f"/O=system:nodes/CN=system:node:{self.name}").read_text())
        self.write(CONFIG, {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}},
            "cgroupDriver": "systemd" if self.systemd else "cgroupfs",
            "clusterDNS": ["10.96.0.10"],
            "clusterDomain": "cluster.local",
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "failCgroupV1": False,
            "oomScoreAdj": 0,
            "staticPodPath": MANIFESTS,
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            **({"featureGates": {"DynamicResourceAllocation": True}} if DRA_IS_BETA else {}),
            **config,
        })
        self.write("/etc/cni/net.d/10-lab.conflist", {"cniVersion": "1.0.0", "name": "lab", "plugins": [
            {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True,
             "ipam": {"type": "host-local", "subnet": f"10.244.{self.number}.0/24"}},
            {"type": "portmap", "capabilities": {"portMappings": True}},
        ]})
        self.runtime.install(self)


def _child_of(parent: int) -> int:
    return int(until(lambda: sh(f"pgrep -P {parent} || true").split(), "a child process", 10, 0.02)[0])
