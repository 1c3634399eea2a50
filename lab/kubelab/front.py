"""A load balancer in front of the API server, which can answer in its place."""

import contextlib
import http.client
import http.server
import socket
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import pki
from .node import KUBECONFIG, Node
from .tools import HUB

Refuse = Callable[[str, str], int | None]


class Front(http.server.ThreadingHTTPServer):
    """Stands between a node and the API server, and speaks HTTP/1.1 only. Create it before the agent starts.

    `refuse` takes a request's method and URL, and may return a status to answer with, without a body, in place of the
    server. A 429 asks for a pause of `retry_after` seconds. `open` holds the watches under way. `pair` is a
    certificate and key to serve in place of one that the cluster has signed.
    """

    request_queue_size = 256

    def __init__(self, node: Node, pair: tuple[Path, Path] | None = None):
        super().__init__((HUB, 0), _Forwarder)
        self.refuse: Refuse = lambda method, url: None
        self.retry_after = 1
        self.open: set[socket.socket] = set()
        self.onward = ssl.create_default_context(cafile=pki.CA)
        self.onward.load_cert_chain(pki.DIR / f"{node.name}.crt", pki.DIR / f"{node.name}.key")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*pair or pki.issue(f"front-{node.name}", "/CN=front", f"IP:{HUB}"))
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        node.write(KUBECONFIG, node.path(KUBECONFIG).read_text().replace(":6443", f":{self.server_port}"))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The agent has hung up, or the API server is away. Either way the connection closes."""

    def end_watches(self) -> None:
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def once(code: int, method: str, words: str) -> tuple[threading.Event, Refuse]:
    """Refuses the first request that matches, and sets the event when it has."""
    done = threading.Event()

    def refuse(verb: str, url: str) -> int | None:
        if verb != method or words not in url or done.is_set():
            return None
        done.set()
        return code

    return done, refuse


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Front

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if code := self.server.refuse(self.command, self.path):
            self._refuse(code)
        else:
            with contextlib.closing(http.client.HTTPSConnection(HUB, 6443, context=self.server.onward)) as onward:
                self._forward(onward, body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _refuse(self, code: int) -> None:
        self.send_response(code)
        if code == 429:
            self.send_header("Retry-After", str(self.server.retry_after))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _forward(self, onward: http.client.HTTPSConnection, body: bytes) -> None:
        onward.request(self.command, self.path, body, {
            name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers})
        connection, reply = onward.sock, onward.getresponse()
        if "watch=true" in self.path:
            self.server.open.add(connection)
        with contextlib.suppress(OSError, http.client.HTTPException):
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.getheader("Content-Type", "text/plain"))
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while chunk := reply.read1():
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.server.open.discard(connection)
        self.wfile.write(b"0\r\n\r\n")
