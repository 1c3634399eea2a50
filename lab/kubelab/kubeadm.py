"""A second cluster, built by kubeadm on systemd nodes in the way that its own packages lay them out."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path

from .cluster import Cluster, Json
from .node import SOCKET, Node
from .pods import is_ready
from .registry import with_libraries
from .tools import BIN, TOOLS, sh, until

ETCD = BIN / "etcd"
COMPONENTS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"]
LAB_LIMITS = "--ignore-preflight-errors=SystemVerification,NumCPU,Mem"
KUBEADM = f"PATH=/usr/bin:$PATH {BIN}/kubeadm"
# From 1.35, kubeadm writes them whatever etcd's version.
WITHOUT_FLAGS_OF_3_6 = b"""#!/bin/sh
for flag; do shift; case $flag in --feature-gates=*|--watch-progress-*) ;; *) set -- "$@" "$flag" ;; esac; done
exec /bin/etcd-3.5 "$@"
"""
UNIT = """[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=2
StandardOutput=append:{log}
[Unit]
StartLimitIntervalSec=0
[Install]
WantedBy=multi-user.target
"""
DROP_IN = """[Service]
Environment="CREDENTIALS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
--kubeconfig=/etc/kubernetes/kubelet.conf"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=
ExecStart=/usr/bin/kubelet $CREDENTIALS --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
"""


def prepare(node: Node) -> None:
    """Turns a systemd node that was never started into a blank machine with the packages installed."""
    node.sh("rm -r /etc/kubernetes /var/lib/kubelet")
    node.write("/etc/systemd/system/kubelet.service", UNIT.format(log=node.dir / "agent.log"))
    node.write("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", DROP_IN)
    install(node, node.agent)
    node.sh("systemctl daemon-reload; systemctl enable --now kubelet")
    node.start_runtime()


def install(node: Node, agent: Path) -> None:
    node.sh(f"install {agent} /usr/bin/.kubelet; mv /usr/bin/.kubelet /usr/bin/kubelet")


class Kubeadm:
    """Runs `kubeadm init` on `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node
        version, etcd = _publish_images(node.cluster)
        prepare(node)
        node.write("/etc/kubeadm.yaml", "\n---\n".join(map(json.dumps, [
            {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration", "skipPhases": ["addon/coredns"],
             "nodeRegistration": {"criSocket": f"unix://{SOCKET}"}},
            {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": version,
             "encryptionAlgorithm": "ECDSA-P256",
             "networking": {"podSubnet": "10.244.0.0/16", "serviceSubnet": "10.96.0.0/16"},  # clear of the nodes
             "etcd": {"local": {"imageTag": etcd, "extraArgs": [{"name": "unsafe-no-fsync", "value": "true"}]}}},
            {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "failCgroupV1": False},
            # Zeros keep kube-proxy away from connection tracking limits, which belong to the whole kernel.
            {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables",
             "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"}},
        ])))
        self.run(node, f"init --config=/etc/kubeadm.yaml {LAB_LIMITS}")

    def join(self, node: Node) -> None:
        prepare(node)
        command = self.run(self.node, "token create --print-join-command").strip().removeprefix("kubeadm ")
        self.run(node, f"{command} --cri-socket=unix://{SOCKET} {LAB_LIMITS}")

    def run(self, node: Node, arguments: str) -> str:
        try:
            return node.sh(f"{KUBEADM} {arguments}", 420)
        except (AssertionError, subprocess.TimeoutExpired):
            print(node.sh("tail -n 5 /var/log/pods/*/*/*.log || true"), node.log()[-4000:])
            raise

    def kubectl(self, arguments: str) -> str:
        """Within `until`, a failure counts as 'not yet'."""
        try:
            return self.node.sh(f"kubectl --kubeconfig=/etc/kubernetes/admin.conf --cache-dir=/run/kubectl {arguments}")
        except (AssertionError, subprocess.TimeoutExpired) as error:
            raise LookupError(error) from None

    def get(self, arguments: str) -> Json:
        return json.loads(self.kubectl(f"get -o json {arguments}"))

    def create(self, body: Json) -> None:
        self.node.write("/run/object.json", body)
        until(lambda: self.kubectl("create --validate=false -f /run/object.json"), "its creation", 120, 1)

    def ready(self, name: str, namespace: str = "kube-system") -> Json:
        return until(lambda: pod if is_ready(pod := self.get(f"-n {namespace} pod {name}")) else {},
                     f"{name} Ready", 180, 1)


@cache
def _publish_images(cluster: Cluster) -> tuple[str, str]:
    """Returns the tags of Kubernetes and of etcd."""
    version = sh(f"{BIN}/kubeadm version -o short").strip()
    etcd = sh(f"{ETCD} --version").split()[2] + "-0"
    pause = re.findall(r"pause:\S+", sh(f"{BIN}/kubeadm config images list --kubernetes-version={version}"))[0]
    cluster.registry.add(pause, {"pause": TOOLS / "pause"}, busybox=False, Cmd=["/pause"])
    files = with_libraries(ETCD)
    if etcd.startswith("3.5."):
        files = {**files, "bin/etcd-3.5": ETCD, "usr/local/bin/etcd": WITHOUT_FLAGS_OF_3_6}
    cluster.registry.add(f"etcd:{etcd}", files)
    cluster.registry.add(f"kube-proxy:{version}", with_libraries(BIN / "kube-proxy", Path("/usr/sbin/nft")))
    for name in COMPONENTS[1:]:
        cluster.registry.add(f"{name}:{version}", with_libraries(BIN / name))
    return version, etcd
