"""The .deb, installed with dpkg on a node. A systemd node's /usr, /etc and /var are its own."""

import collections
import re

import pytest

from kubelab.kubeadm import COMPONENTS, UNIT, Kubeadm, install
from kubelab.pods import Pods, container, manifest
from kubelab.registry import BUSYBOX
from kubelab.tools import AGENT, REFERENCE, WORK, sh, stays, until
from scenarios.test_drop_in import PROBE, SERVE, processes, runs

pytestmark = pytest.mark.skipif(AGENT == REFERENCE, reason="needs keelet and keeletctl")


@pytest.fixture(scope="module")
def package(pytestconfig):
    build = pytestconfig.rootpath / "packaging/build-deb"
    return sh(f"DPKG_DEB_COMPRESSOR_TYPE=none '{build}' '{AGENT.parent}' {WORK}").strip()


@pytest.fixture
def node(make_node):
    node = machine(make_node)
    yield node
    print(node.sh(f"tail -c 4000 {node.dir}/agent.log || true"))


def machine(make_node):
    node = make_node(systemd=True, start=False)
    assert node.sh("stat -f -c %T /usr/bin /lib/systemd/system").split() == ["overlayfs"] * 2
    node.sh("mkdir -p /var/lib/dpkg/{info,updates}; touch /var/lib/dpkg/status")
    node.start_runtime()
    return node


def dpkg_install(node, package):
    node.sh(f"dpkg --force-depends --install {package}")  # the node's package database is empty


def running(node, unit="kubelet"):
    pid = node.sh(f"systemctl show --value -p MainPID {unit}").strip()
    return pid, node.sh(f"readlink /proc/{pid}/exe || true").strip()


def serves(pods, name):
    until(lambda: pods.cluster.get(f"/api/v1/nodes/{pods.node}/proxy/healthz"), "the node's API")
    return pods.output(name, f"echo {name}") == f"{name}\n"


def labelled(node):
    return "keelet.io/active" in node.object()["metadata"]["labels"]


def start_kubelet(cluster, node):
    install(node, REFERENCE)
    node.write("/etc/systemd/system/kubelet.service", UNIT.format(log=node.dir / "agent.log"))
    node.write("/etc/systemd/system/kubelet.service.d/10-flags.conf",
               f"[Service]\nEnvironment=PATH={node.search_path}\n"
               f"ExecStart=\nExecStart=/usr/bin/kubelet {' '.join(node.flags)}\n")
    node.sh("systemctl daemon-reload; systemctl start kubelet")
    until(lambda: node.condition("Ready") == "True", "the node")
    return Pods(cluster, node.name)


def test_switching_on_and_off_takes_one_restart_each_way_and_restarts_no_pod(cluster, node, package):
    pods = start_kubelet(cluster, node)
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
        assert labelled(node) == node.path("/etc/keelet/release").exists() == (step == "on")
        assert runs(pods.ready("app")) == app

    node.sh("keelet-switch on; systemctl restart kubelet")
    until(lambda: running(node)[1] == "/usr/bin/keelet", "keelet")
    node.sh("dpkg --remove keelet")
    assert serves(pods, "removed") and running(node)[1] == "/usr/bin/kubelet"
    assert runs(pods.ready("app")) == app
    node.sh(f"cmp /usr/bin/kubelet {REFERENCE}")
    assert node.sh("ls -d /usr/bin/kubelet*; dpkg-divert --list") == "/usr/bin/kubelet\n"
    assert node.sh("systemctl cat kubelet") == unit


def test_the_switch_records_the_kubelets_release_and_an_operator_moves_it(node, package):
    node.write("/var/old/kubelet", "#!/bin/sh\necho Kubernetes v1.32.9\n")
    node.sh("chmod +x /var/old/kubelet")
    dpkg_install(node, package)
    assert "not for 1.32" in node.sh("! keelet-switch on /var/old/kubelet 2>&1")
    assert node.sh("keelet-switch status; /var/old/kubelet") == "off\nKubernetes v1.32.9\n"

    node.sh("sed -i s/32.9/36.2-eks-1/ /var/old/kubelet; keelet-switch on /var/old/kubelet")
    assert node.sh("/var/old/kubelet --version").startswith("Kubernetes v1.36.2+keelet")
    node.sh("keelet-switch release 1.37; ! keelet-switch release next; keelet-switch on")
    assert node.sh("/var/old/kubelet --version").startswith("Kubernetes v1.37.0+keelet")


def test_a_verified_switch_needs_neither_dpkg_nor_a_writable_usr(cluster, node, pytestconfig):
    pods = start_kubelet(cluster, node)
    pods.create("app")
    app = runs(pods.ready("app"))
    node.sh(f"install -D -t /var/keelet {AGENT} {AGENT}ctl {pytestconfig.rootpath}/packaging/keelet-switch;"
            "rm /usr/bin/dpkg-divert; mount --bind -o ro /usr/bin /usr/bin")

    assert "kept 1 running container" in node.sh("/var/keelet/keelet-switch on --verify", 240)
    assert "+keelet" in node.sh("/usr/bin/kubelet --version") and labelled(node)
    node.sh("umount --lazy /usr/bin/kubelet; systemctl restart kubelet")  # as after a reboot
    assert serves(pods, "on") and "runs /var/keelet/keelet" in node.sh("/var/keelet/keelet-switch status")

    node.sh(f"/var/keelet/keelet-switch off; cmp /usr/bin/kubelet {REFERENCE}; systemctl restart kubelet")
    assert serves(pods, "off") and runs(pods.ready("app")) == app and not labelled(node)


def test_a_verified_switch_goes_back_by_itself_and_says_why(cluster, node, package):
    pods = start_kubelet(cluster, node)
    pods.create("app", container("exec sleep 4242"))
    pods.ready("app")
    dpkg_install(node, package)
    # This stands for an agent that stops a container as it takes over.
    kill = "for p in /proc/[0-9]*; do if grep -qsa ^sleep.4242 $p/cmdline; then kill -9 ${p#/proc/}; fi; done"
    node.write("/usr/bin/fault", f"#!/bin/sh\n[ -L /usr/bin/kubelet ] || exit 0\n{kill}\n")
    node.write("/etc/systemd/system/kubelet.service.d/20-fault.conf", "[Service]\nExecStartPre=sh /usr/bin/fault\n")
    node.sh("systemctl daemon-reload")

    said = node.sh("! keelet-switch on --verify 2>&1", 240)
    assert f"container main of pod {pods.namespace}/app was stopped" in said and "the kubelet is back" in said
    assert serves(pods, "back") and running(node)[1] == "/usr/bin/kubelet" and not labelled(node)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_kubeadm_control_plane_is_switched_both_ways_and_nothing_restarts(make_node, package):
    node = make_node(agent=REFERENCE, systemd=True, start=False)
    node.sh("rm -rf /etc/keelet; mkdir -p /var/lib/dpkg/{info,updates}; touch /var/lib/dpkg/status")
    kubeadm = Kubeadm(node)
    kubeadm.create(manifest("app", nodeName=node.name))
    names = [("app", "default"), *((f"{name}-{node.name}", "kube-system") for name in COMPONENTS)]
    before = [runs(kubeadm.ready(*each)) for each in names]
    version = node.sh("/usr/bin/kubelet --version").split()[1].split("+")[0].split("-")[0]
    dpkg_install(node, package)

    for step, reported in (("on --verify", f"{version}+keelet"), ("off --restart", version)):
        tasks = processes(node)
        node.sh(f"keelet-switch {step}", 240)
        later = f"after-{step.split()[0]}"
        kubeadm.create(manifest(later, nodeName=node.name))
        kubeadm.ready(later, "default")
        assert kubeadm.get(f"node {node.name}")["status"]["nodeInfo"]["kubeletVersion"].startswith(reported)
        assert running(node)[1].endswith("keelet") == ("keelet" in reported)
        assert tasks <= processes(node) and [runs(kubeadm.ready(*each)) for each in names] == before


@pytest.mark.slow
def test_the_roll_out_stops_at_a_node_that_fails_and_then_goes_both_ways(cluster, make_node, package, pytestconfig):
    nodes = [machine(make_node) for _ in range(2)]
    apps = []
    for node in nodes:
        pods = start_kubelet(cluster, node)
        pods.create("app")
        apps.append((pods, runs(pods.ready("app"))))
        dpkg_install(node, package)
        node.sh("chmod -x /usr/bin/keelet")

    def kubectl(*args, stdin=""):
        done = cluster.kubectl("-n", "kube-system", *args, stdin=stdin, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def roll(*settings):
        kubectl("set", "env", "daemonset/keelet-switch", *settings)
        kubectl("rollout", "status", "daemonset/keelet-switch", "--timeout=280s")

    def logs():
        return cluster.kubectl("-n", "kube-system", "logs", "-l", "app.kubernetes.io/name=keelet-switch").stdout

    manifest = (pytestconfig.rootpath / "packaging/rollout.yaml").read_text()
    kubectl("label", "node", *(node.name for node in nodes), "keelet.io/rollout=true")
    kubectl("apply", "-f", "-", stdin=re.sub(r"image: \S+", f"image: {BUSYBOX}", manifest))
    roll("SWITCH=none")

    kubectl("set", "env", "daemonset/keelet-switch", "SWITCH=on")
    until(lambda: "Permission denied" in logs(), "the first node's failure", 120, 2)
    stays(lambda: logs().count("Permission denied") == 1, "the other node is not tried", 20)

    for node in nodes:
        node.sh("chmod +x /usr/bin/keelet")
    for step, agent in (("on", "keelet"), ("off", "kubelet")):
        roll(f"SWITCH={step}", "TRY=2")
        assert [(running(node)[1], labelled(node)) for node in nodes] == [(f"/usr/bin/{agent}", step == "on")] * 2
        assert all(runs(pods.ready("app")) == before for pods, before in apps)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.since("1.34")  # kube-proxy 1.33.4 drops its Services when its node gets a label
def test_three_kubeadm_nodes_are_rolled_to_keelet_and_back_and_no_request_is_lost_on_the_way_in(make_node, package,
                                                                                                pytestconfig):
    nodes = [make_node(agent=REFERENCE, systemd=True, start=False) for _ in range(3)]
    for node in nodes:
        node.sh("rm -rf /etc/keelet; mkdir -p /var/lib/dpkg/{info,updates}; touch /var/lib/dpkg/status")
    kubeadm = Kubeadm(nodes[0])
    for node in nodes[1:]:
        kubeadm.join(node)
    names = [f"web-{node.name}" for node in nodes]
    for node, name in zip(nodes, names, strict=True):
        dpkg_install(node, package)
        kubeadm.create(manifest(name, container(SERVE, readinessProbe=PROBE), nodeName=node.name,
                                metadata={"labels": {"app": "web"}}))
    before = [runs(kubeadm.ready(name, "default")) for name in names]
    kubeadm.kubectl(f"expose pod {names[0]} --name=web --port=80")
    fetch = f"timeout 10 busybox wget -qO- {kubeadm.get('service web')['spec']['clusterIP']}/up || echo lost"
    sample = f"for _ in $(seq 20); do {fetch}; done"
    until(lambda: set(nodes[1].sh(sample, 300).split()) == set(names), "each pod behind the Service", 180)

    rollout = (pytestconfig.rootpath / "packaging/rollout.yaml").read_text()
    nodes[0].write("/run/rollout.yaml", re.sub(r"image: \S+", f"image: {BUSYBOX}", rollout))
    kubeadm.kubectl("label node --all keelet.io/rollout=true")
    kubeadm.kubectl("apply -f /run/rollout.yaml")
    nodes[1].spawn("traffic", "sh", "-c", f"while sleep 0.05; do {fetch}; done")

    def roll(step, agent):
        """Returns the answer to each request meanwhile."""
        earlier = len(nodes[1].log("traffic"))
        kubeadm.kubectl(f"-n kube-system set env daemonset/keelet-switch SWITCH={step}")
        until(lambda: kubeadm.kubectl("-n kube-system rollout status daemonset/keelet-switch --timeout=30s"),
              f"the roll to {step}", 600)
        assert [running(node)[1] for node in nodes] == [f"/usr/bin/{agent}"] * 3
        assert [runs(kubeadm.ready(name, "default")) for name in names] == before
        return collections.Counter(re.findall(r"(?m)^(lost|web-\w+)$", nodes[1].log("traffic")[earlier:]))

    roll("none", "kubelet")
    there, back = roll("on", "keelet"), roll("off", "kubelet")
    print(f"on the way in: {there}; on the way back: {back}")
    assert there.keys() == set(names) and there.total() > 100


def test_own_unit_runs_a_node_that_has_no_kubelet(cluster, node, package):
    node.sh("rm -f /usr/bin/kubelet /usr/lib/systemd/system/kubelet.service")
    dpkg_install(node, package)
    node.write("/etc/systemd/system/keelet.service.d/log.conf",
               f"[Service]\nStandardOutput=append:{node.dir}/agent.log\n")
    node.sh("systemctl daemon-reload; systemctl enable --now keelet")
    assert serves(Pods(cluster, node.name), "first") and running(node, "keelet")[1] == "/usr/bin/keelet"
    node.sh("dpkg --remove keelet")
    assert running(node, "keelet")[0] == "0"
