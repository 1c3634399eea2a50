"""The .deb, installed with dpkg on a node. A systemd node's /usr, /etc and /var are its own."""

import pytest

from kubelab.kubeadm import UNIT, install
from kubelab.pods import Pods
from kubelab.tools import AGENT, REFERENCE, WORK, sh, until
from scenarios.test_drop_in import runs

pytestmark = pytest.mark.skipif(AGENT == REFERENCE, reason="needs keelet and keeletctl")


@pytest.fixture(scope="module")
def package(pytestconfig):
    build = pytestconfig.rootpath / "packaging/build-deb"
    return sh(f"DPKG_DEB_COMPRESSOR_TYPE=none '{build}' '{AGENT.parent}' {WORK}").strip()


@pytest.fixture
def node(make_node):
    node = make_node(systemd=True, start=False)
    assert node.sh("stat -f -c %T /usr/bin /lib/systemd/system").split() == ["overlayfs"] * 2
    node.sh("mkdir -p /var/lib/dpkg/{info,updates}; touch /var/lib/dpkg/status")
    node.start_runtime()
    yield node
    print(node.sh(f"tail -c 4000 {node.dir}/agent.log || true"))


def dpkg_install(node, package):
    node.sh(f"dpkg --force-depends --install {package}")  # the node's package database is empty


def running(node, unit="kubelet"):
    pid = node.sh(f"systemctl show --value -p MainPID {unit}").strip()
    return pid, node.sh(f"readlink /proc/{pid}/exe || true").strip()


def serves(pods, name):
    until(lambda: pods.cluster.get(f"/api/v1/nodes/{pods.node}/proxy/healthz"), "the node's API")
    return pods.output(name, f"echo {name}") == f"{name}\n"


def test_switching_on_and_off_takes_one_restart_each_way_and_restarts_no_pod(cluster, node, package):
    install(node, REFERENCE)
    node.write("/etc/systemd/system/kubelet.service", UNIT.format(log=node.dir / "agent.log"))
    node.write("/etc/systemd/system/kubelet.service.d/10-flags.conf",
               f"[Service]\nEnvironment=PATH={node.search_path}\n"
               f"ExecStart=\nExecStart=/usr/bin/kubelet {' '.join(node.flags)}\n")
    node.sh("systemctl daemon-reload; systemctl start kubelet")
    pods = Pods(cluster, node.name)
    until(lambda: node.condition("Ready") == "True", "the node")
    pods.create("app")
    app, kubelet, unit = runs(pods.ready("app")), running(node), node.sh("systemctl cat kubelet")

    dpkg_install(node, package)
    assert running(node) == kubelet
    node.sh(f"cmp /usr/bin/kubelet {REFERENCE}; test -s /usr/share/bash-completion/completions/keeletctl")
    assert node.sh("systemctl is-enabled keelet || true") == "disabled\n"

    for step, agent in (("on", "keelet"), ("off", "kubelet")):
        node.sh(f"keelet-switch {step}; keelet-switch {step}; systemctl restart kubelet")
        assert serves(pods, step) and running(node)[1] == f"/usr/bin/{agent}"
        assert node.sh("keelet-switch status").startswith(step)
        assert runs(pods.ready("app")) == app

    node.sh("keelet-switch on; systemctl restart kubelet")
    until(lambda: running(node)[1] == "/usr/bin/keelet", "keelet")
    node.sh("dpkg --remove keelet")
    assert serves(pods, "removed") and running(node)[1] == "/usr/bin/kubelet"
    assert runs(pods.ready("app")) == app
    node.sh(f"cmp /usr/bin/kubelet {REFERENCE}")
    assert node.sh("ls -d /usr/bin/kubelet*; dpkg-divert --list") == "/usr/bin/kubelet\n"
    assert node.sh("systemctl cat kubelet") == unit


def test_own_unit_runs_a_node_that_has_no_kubelet(cluster, node, package):
    node.sh("rm -f /usr/bin/kubelet /usr/lib/systemd/system/kubelet.service")
    dpkg_install(node, package)
    node.write("/etc/systemd/system/keelet.service.d/log.conf",
               f"[Service]\nStandardOutput=append:{node.dir}/agent.log\n")
    node.sh("systemctl daemon-reload; systemctl enable --now keelet")
    assert serves(Pods(cluster, node.name), "first") and running(node, "keelet")[1] == "/usr/bin/keelet"
    node.sh("dpkg --remove keelet")
    assert running(node, "keelet")[0] == "0"
