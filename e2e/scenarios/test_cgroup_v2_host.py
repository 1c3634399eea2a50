"""The lab itself on a host with systemd and cgroup v2, which a virtual node stands in for."""

import pytest

from kubelab.tools import AGENT, TOOLS
from kubelab.vm import VirtualNode

pytestmark = [pytest.mark.machine, pytest.mark.slow, pytest.mark.timeout(3600)]


def test_demo_runs_its_pod_and_leaves_nothing(cluster, pytestconfig):
    host = VirtualNode(cluster, start=False)
    try:
        host.sh("modprobe -a loop bridge veth")
        settings = f"KUBELAB_TOOLS={TOOLS} KUBELAB_AGENT={AGENT} KUBELAB_SLOWNESS=10"
        assert "Hello from pod hello" in host.sh(f"{settings} {pytestconfig.rootpath}/demo --once", 3000)
        assert host.sh("find /sys/fs/cgroup -name 'kubelab-*'; losetup --list") == ""
    finally:
        host.destroy()
