"""The container runtimes that a node can run, all on one socket and pulling from the lab's registry.

The default is containerd 2. docs/testing.md has the variables that pick another.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from .registry import PAUSE
from .tools import BIN, HUB, TOOLS, until

if TYPE_CHECKING:
    from .node import Node

SOCKET = "/run/containerd/containerd.sock"
# The host may lack CAP_SYS_RESOURCE and a hugetlb hierarchy. Only containerd can be told not to ask.
OCI_WRAPPER = r"""#!/bin/sh
for word; do
  [ "$last" != --bundle ] ||
    sed -Ei 's/("oomScoreAdj": *)-[0-9]+/\10/; s/"hugepageLimits"/"unused"/; s/"CAP_SYS_RESOURCE",//g' \
      "$word/config.json"
  [ "$last" != --process ] || sed -i 's/"CAP_SYS_RESOURCE",//g' "$word"
  last=$word
done
"""


class Containerd:
    name, scope_prefix = "containerd", "cri-containerd-"

    def __init__(self, version: str) -> None:
        self.programs = TOOLS / "runtimes" / version

    def install(self, node: "Node") -> None:
        node.write("/etc/containerd/certs.d/_default/hosts.toml", f'server = "http://{HUB}"\n[host]\n')
        node.write("/etc/containerd/config.toml", f"""version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[metrics]
address = "{node.ip}:1338"
[plugins."io.containerd.nri.v1.nri"]
plugin_path = "/etc/nri/plugins"  # not the host's
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true  # without CAP_SYS_RESOURCE a score cannot be lowered
disable_hugetlb_controller = {json.dumps(not node.privileged)}  # the host may lack that hierarchy
cni.bin_dir = "{TOOLS}/cni"
registry.config_path = "/etc/containerd/certs.d"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{BIN / node.oci}", SystemdCgroup = {json.dumps(node.systemd)} }}
""")

    def start(self, node: "Node") -> None:
        node.spawn("runtime", "containerd")

    def serving(self, node: "Node") -> bool:
        return ("successfully booted" in node.log("runtime").rpartition("starting containerd")[2]
                and "Server" in node.sh("ctr version || true"))

    def listing(self, uid: str) -> str:
        """A script that prints the IDs of a pod's sandboxes and containers."""
        return f"""ctr -n k8s.io containers ls -q 'labels."io.kubernetes.pod.uid"=={uid}'"""

    def tasks(self, node: "Node") -> dict[str, str]:
        """The process of each running sandbox and container, by its ID."""
        return _running(node.sh("ctr -n k8s.io tasks ls"))

    def kill(self, node: "Node", task: str) -> None:
        node.sh(f"ctr -n k8s.io tasks kill --signal KILL {task}")

    def records(self, node: "Node") -> list[str]:
        """The sandboxes and containers in the runtime's own store, whether or not CRI lists them."""
        return node.sh("ctr -n k8s.io containers ls -q").split()


class Crio:
    name, scope_prefix = "cri-o", "crio-"
    # CRI-O has no rule for every host, and sends credentials only to the host that an image names: registry.lab.
    domains = "com dev example invalid io lab net org test".split()

    def __init__(self, directory: str) -> None:
        self.programs = Path(directory).resolve()

    def install(self, node: "Node") -> None:
        node.write("/etc/crictl.yaml", {"runtime-endpoint": f"unix://{SOCKET}", "timeout": 60})
        node.write("/etc/containers/policy.json", {"default": [{"type": "insecureAcceptAnything"}]})
        node.write("/etc/containers/registries.conf", 'unqualified-search-registries = ["docker.io"]\n' + "".join(
            f'[[registry]]\nprefix = "*.{domain}"\nlocation = "registry.lab"\ninsecure = true\n'
            for domain in self.domains))
        node.write("/etc/crio/oci", OCI_WRAPPER + f'exec {BIN / node.oci} "$@"\n')
        node.sh("chmod +x /etc/crio/oci")
        node.write("/etc/crio/crio.conf", f"""[crio]
storage_driver = "overlay"
[crio.api]
listen = "{SOCKET}"
[crio.runtime]
cgroup_manager = "{"systemd" if node.systemd else "cgroupfs"}"
default_runtime = "{node.oci}"
drop_infra_ctr = false  # so that a sandbox has a process, as under containerd
enable_criu_support = false
irqbalance_config_restore_file = "disable"
[crio.runtime.runtimes.{node.oci}]
runtime_path = "{BIN / node.oci if node.privileged else "/etc/crio/oci"}"
runtime_root = "/run/{node.oci}"
monitor_cgroup = "{"system.slice" if node.systemd else "pod"}"
[crio.image]
pause_image = "{PAUSE}"
[crio.nri]
enable_nri = false  # with it, a StopContainer whose caller dies blocks every new sandbox until the container ends
[crio.network]
plugin_dirs = ["{TOOLS}/cni"]
""")

    def start(self, node: "Node") -> None:
        node.sh(f"mkdir -p /run/crio; ln -sf {SOCKET} /run/crio/crio.sock")  # where monitoring tools look for it
        node.spawn("runtime", "crio")

    def serving(self, node: "Node") -> bool:
        return _answers_crictl(node)

    def listing(self, uid: str) -> str:
        return f"crictl pods -q --label io.kubernetes.pod.uid={uid}; crictl ps -aq --label io.kubernetes.pod.uid={uid}"

    def tasks(self, node: "Node") -> dict[str, str]:
        return _running(node.sh(f"mkdir -p /run/{node.oci}; {node.oci} --root /run/{node.oci} list"))

    def kill(self, node: "Node", task: str) -> None:
        node.sh(f"{node.oci} --root /run/{node.oci} kill {task} KILL")

    def records(self, node: "Node") -> list[str]:
        return node.sh("ls /var/lib/containers/storage/overlay-containers | grep -v '[.]' || true").split()


class Docker:
    """Docker Engine behind cri-dockerd. The daemon that scenarios call `runtime` is cri-dockerd."""

    name, scope_prefix = "docker", "docker-"
    hosts = ["registry.lab", "registry.k8s.io"]

    def __init__(self, directory: str) -> None:
        self.programs = f"{Path(directory).resolve()}:{Containerd('containerd2').programs}"

    def install(self, node: "Node") -> None:
        node.write("/etc/crictl.yaml", {"runtime-endpoint": f"unix://{SOCKET}", "timeout": 60})
        node.write("/etc/docker/oci", OCI_WRAPPER + f'exec {BIN / node.oci} "$@"\n')
        node.sh(f"mkdir -p /etc/cdi; chmod +x /etc/docker/oci; echo {HUB} {' '.join(self.hosts)} >>/etc/hosts")
        node.write("/etc/docker/daemon.json", {
            "bridge": "none", "iptables": False, "live-restore": True, "storage-driver": "overlay2",
            "features": {"cdi": True},
            "insecure-registries": self.hosts, "registry-mirrors": ["http://registry.lab"],
            "exec-opts": [f"native.cgroupdriver={'systemd' if node.systemd else 'cgroupfs'}"],
            "runtimes": {"lab": {"path": "/etc/docker/oci"}}, "default-runtime": "lab"})

    def start(self, node: "Node") -> None:
        if "engine" not in node.processes or not node.alive("engine"):
            node.spawn("engine", "dockerd")
            until(lambda: node.sh("docker ps 2>/dev/null || true"), "Docker Engine", node.patience)
        node.sh(f"mkdir -p {Path(SOCKET).parent}")
        node.spawn("runtime", "cri-dockerd", f"--container-runtime-endpoint=unix://{SOCKET}",
                   f"--cni-bin-dir={TOOLS}/cni", f"--pod-infra-container-image={PAUSE}", "--ipv6-dual-stack")

    def serving(self, node: "Node") -> bool:
        return _answers_crictl(node)

    def listing(self, uid: str) -> str:
        return f"docker ps -aq --no-trunc --filter label=io.kubernetes.pod.uid={uid}"

    def tasks(self, node: "Node") -> dict[str, str]:
        fields = "{{.Id}} {{.State.Pid}} {{.State.Status}}"
        return _running(node.sh(f"docker ps -q | xargs -r docker inspect -f '{fields}' | grep . || true"))

    def kill(self, node: "Node", task: str) -> None:
        node.sh(f"docker kill {task}")

    def records(self, node: "Node") -> list[str]:
        return node.sh("docker ps -aq --no-trunc").split()


def _answers_crictl(node: "Node") -> bool:
    return "RuntimeName" in node.sh(f"[ ! -S {SOCKET} ] || crictl version || true")


def _running(table: str) -> dict[str, str]:
    """Reads a table whose first columns are an ID, a PID and a state."""
    return {row[0]: row[1] for row in map(str.split, table.splitlines()) if row[2].lower() == "running"}


def chosen() -> Containerd | Crio | Docker:
    if directory := os.environ.get("KUBELAB_CRIO"):
        return Crio(directory)
    if directory := os.environ.get("KUBELAB_DOCKER"):
        return Docker(directory)
    return Containerd(os.environ.get("KUBELAB_RUNTIME", "containerd2"))
