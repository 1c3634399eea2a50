"""Probes of servers that bend HTTP or narrow TLS. Each docstring names a public bug report about the kubelet."""

import contextlib
import socket
import ssl
import threading

import pytest

from kubelab.pods import container
from kubelab.tools import HUB, WORK, sh, until
from kubelab.workloads import running, status

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Server:
    """Gives each connection the same bytes, and notes each request's head and how the prober hung up."""

    def __init__(self, answer=OK, tls=None, eager=False, keep_open=False):
        self.answer, self.tls, self.eager, self.keep_open = answer, tls, eager, keep_open
        self.heads, self.ends = [], []
        self.listener = socket.create_server((HUB, 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def probe(self, path="/", **fields):
        scheme = "HTTPS" if self.tls else "HTTP"
        return {"httpGet": {"host": HUB, "port": self.port, "path": path, "scheme": scheme, **fields},
                "periodSeconds": 1, "timeoutSeconds": 10}

    def _accept(self):
        while True:
            threading.Thread(target=self._serve, args=self.listener.accept()[:1], daemon=True).start()

    def _serve(self, peer):
        with contextlib.suppress(OSError), (self.tls.wrap_socket(peer, server_side=True) if self.tls else peer) as peer:
            if self.eager:
                peer.sendall(self.answer)
            head = b""
            while not head.endswith(b"\r\n\r\n") and (more := peer.recv(4096)):
                head += more
            self.heads.append(head.decode().splitlines())
            if not self.eager:
                peer.sendall(self.answer)
            if self.keep_open:
                try:
                    self.ends.append("closed" if peer.recv(1) == b"" else "data")
                except ConnectionResetError:
                    self.ends.append("reset")


def complaints(pods, probes):
    """Runs a container for each readiness probe, and returns why those that are not ready are not."""
    pods.create("p", *(container(name=name, readinessProbe=probe) for name, probe in probes.items()))
    pods.wait("p", lambda pod: all(running(name=name)(pod) for name in probes))
    with contextlib.suppress(AssertionError):
        pods.ready("p", 15)
    pod, events = pods.get("p"), [each for each in pods.events("p") if each["reason"] == "Unhealthy"]
    return {name: {each["message"] for each in events if f"{{{name}}}" in each["involvedObject"]["fieldPath"]}
            for name in probes if not status(pod, name)["ready"]}


def tls_server(key="rsa:2048", version=ssl.TLSVersion.TLSv1_3, ciphers="DEFAULT", curve=None):
    files = WORK / f"probed-{key[-4:]}"
    sh(f"openssl req -x509 -newkey {key} -nodes -subj /CN=app -keyout {files}.key -out {files}.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{files}.crt", f"{files}.key")
    context.maximum_version = version
    context.set_ciphers(ciphers)
    if curve:
        context.set_ecdh_curve(curve)
    return Server(tls=context)


def test_probe_accepts_the_answers_of_hand_made_servers(pods):
    """kubevirt/kubevirt#3247: a health endpoint that is a shell's `echo` into netcat."""
    answers = {
        "bare-newlines": b"HTTP/1.1 200 OK\n\nok\n",
        "no-reason": b"HTTP/1.0 200\r\n\r\n",
        "two-spaces": b"HTTP/1.1  200 OK\r\n\r\n",
        "version-two": b"HTTP/2.0 200 OK\r\n\r\n",
        "spaced-name": b"HTTP/1.1 200 OK\r\nContent Type: text/plain\r\n\r\nok",
    }
    assert complaints(pods, {name: Server(answer).probe() for name, answer in answers.items()}) == {}


def test_probe_escapes_what_a_path_may_not_hold(pods):
    """kubernetes/kubernetes#29470: strict servers such as Tomcat answer 400 to these characters."""
    server = Server()
    assert complaints(pods, {"a": server.probe("/health/{db|queue}"), "b": server.probe("/load/90%")}) == {}
    assert {head[0].split()[1] for head in server.heads} == {"/health/%7Bdb%7Cqueue%7D", "/load/90%25"}


def test_https_probe_reaches_servers_with_narrow_tls_settings(pods):
    """kubernetes/kubernetes#38144"""
    old = ssl.TLSVersion.TLSv1_2
    servers = {
        "usual": tls_server(version=old),
        "p521-exchange": tls_server(curve="secp521r1"),
        "p521-key": tls_server("ec -pkeyopt ec_paramgen_curve:secp521r1", old),
    }
    assert complaints(pods, {name: server.probe() for name, server in servers.items()}) == {}


@pytest.mark.beyond("it speaks CBC, so the probe passes")
def test_https_probe_of_a_server_with_only_cbc_ciphers_names_the_cause(pods):
    server = tls_server(version=ssl.TLSVersion.TLSv1_2, ciphers="ECDHE-RSA-AES128-SHA")
    [message] = complaints(pods, {"main": server.probe()})["main"]
    assert "only CBC ciphers" in message


def test_server_that_keeps_the_connection_open_sees_it_closed_and_not_reset(pods):
    """kubernetes/kubernetes#15643, highcharts/node-export-server#660: each reset is an error in the app's log."""
    server = Server(keep_open=True)
    assert complaints(pods, {"main": server.probe()}) == {}
    until(lambda: len(server.ends) >= 3, "three probes")
    assert set(server.ends) == {"closed"}
