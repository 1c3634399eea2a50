"""kubectl's own WebSocket sessions, which from 1.36 reach the node untranslated."""

import fcntl
import hashlib
import os
import pty
import random
import re
import struct
import subprocess
import termios
import urllib.request

import pytest

from kubelab.node import Node
from kubelab.passthrough import Passthrough
from kubelab.pods import IDLE, container
from kubelab.tools import AGENT, REFERENCE, until

pytestmark = pytest.mark.skipif(AGENT == REFERENCE, reason="the reference is older than ExtendWebSocketsToKubelet")
CHANNELS = "v5.channel.k8s.io"
PAYLOAD = random.Random(1).randbytes(5 << 20)


@pytest.fixture(scope="module")
def node(control_plane):
    node = Node(control_plane, {"featureGates": {"ExtendWebSocketsToKubelet": True}})
    yield node
    node.destroy()


@pytest.fixture
def front(node):
    return Passthrough(node)


def run(front, pods, *args, **options):
    return subprocess.run(front.kubectl_command("-n", pods.namespace, *args), capture_output=True, timeout=120,
                          **options)


def test_exec_sees_the_end_of_its_input_and_reports_its_exit_code(front, node, pods):
    pods.create("p")
    pods.ready("p")
    done = run(front, pods, "exec", "-i", "p", "--", "sh", "-c", "cat; echo late >&2; exit 7", input=PAYLOAD)
    assert (done.returncode, done.stdout == PAYLOAD, done.stderr.splitlines()[0]) == (7, True, b"late")
    assert run(front, pods, "exec", "p", "--", "echo", "hello").stdout == b"hello\n"
    refused = run(front, pods, "exec", "p", "--", "absent")
    assert b"not found" in (refused.stdout if node.runtime.name == "docker" else refused.stderr)
    assert front.protocols == [CHANNELS] * 3


def test_exec_has_the_size_of_the_callers_terminal(front, pods):
    pods.create("p")
    pods.ready("p")
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 31, 97, 0, 0))
    script = 'until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done'
    command = front.kubectl_command("-n", pods.namespace, "exec", "-it", "p", "--", "sh", "-c", script)
    try:
        assert subprocess.run(command, stdin=device, stdout=device, stderr=device, timeout=60).returncode == 0
    finally:
        os.close(terminal)
        os.close(device)
    assert front.protocols == [CHANNELS]


def test_attach_feeds_a_container_until_its_input_ends(front, pods):
    pods.create("p", container("wc -c", stdin=True, stdinOnce=True), restartPolicy="Never")
    pods.ready("p")
    run(front, pods, "attach", "-i", "p", input=b"12345")
    pods.phase("p", "Succeeded")
    assert (pods.logs("p").strip(), front.protocols) == ("5", [CHANNELS])


def test_exec_that_loses_its_runtime_is_no_success(node, front, pods):
    pods.create("p")
    pods.ready("p")
    command = front.kubectl_command("-n", pods.namespace, "exec", "p", "--", "sh", "-c", f"echo up; {IDLE}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as session:
        assert session.stdout.readline() == "up\n"
        node.stop("runtime", 9)
        node.start_runtime()
        assert session.wait(30) != 0 and "ended without a status" in session.stderr.read()


def test_port_forward_goes_through_the_tunnel(front, pods):
    pods.create("p", container(f"head -c 3000000 /dev/urandom >/tmp/blob; httpd -p 80 -h /tmp; {IDLE}"))
    pods.ready("p")
    until(lambda: pods.exec("p", "pidof httpd || true"), "the server")
    command = front.kubectl_command("-n", pods.namespace, "port-forward", "p", ":80")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", tunnel.stdout.readline())[0]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            sums = {hashlib.sha256(direct.open(f"http://{address}/blob", timeout=60).read()).hexdigest()
                    for _ in range(3)}
        finally:
            tunnel.terminate()
    assert sums == {pods.exec("p", "sha256sum /tmp/blob").split()[0]}
    assert front.protocols == ["SPDY/3.1+portforward.k8s.io"]
