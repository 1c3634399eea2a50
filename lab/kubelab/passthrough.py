"""What an API server of 1.36 does for a node that declares `ExtendWebSocketsToKubelet`."""

import asyncio
import contextlib
import re
import ssl
import threading
from urllib.parse import parse_qsl, urlencode

from .access import ADMIN
from .node import Node
from .tools import BIN, HUB, WORK

_SESSION = re.compile(r"/api/v1/namespaces/([^/]+)/pods/([^/]+)/(exec|attach|portforward)\??(.*)")
_STREAMS = {"stdin": "input", "stdout": "output", "stderr": "error", "tty": "tty"}


class Passthrough:
    """Hands kubectl's sessions to the node untouched, and all else to the API server.

    `protocols` has, for each session, the WebSocket protocol that the node agreed to, or else its status line.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.protocols: list[str] = []
        self.tls = ssl.create_default_context()
        self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
        self.tls.load_cert_chain(*ADMIN)
        loop = asyncio.new_event_loop()
        self.server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def kubectl_command(self, *args: str) -> list[str]:
        server = f"--server=http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return [f"{BIN}/kubectl", "--kubeconfig=/dev/null", server, f"--cache-dir={WORK}/kubectl", *args]

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(to_client):
            method, url, rest = (await from_client.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
            session = _SESSION.fullmatch(url)
            address = (self.node.ip, 10250) if session else (HUB, 6443)
            from_server, to_server = await asyncio.open_connection(*address, ssl=self.tls)
            to_server.write(f"{method} {_node_url(*session.groups()) if session else url} {rest}".encode())
            if session:
                head = await from_server.readuntil(b"\r\n\r\n")
                agreed = re.search(rb"(?i)sec-websocket-protocol: (\S+)", head)
                self.protocols.append((agreed[1] if agreed else head.splitlines()[0]).decode())
                to_client.write(head)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


def _node_url(namespace: str, pod: str, kind: str, query: str) -> str:
    if kind == "portforward":
        return f"/portForward/{namespace}/{pod}"
    given = parse_qsl(query)
    streams = [(_STREAMS[name], "1") for name, value in given if name in _STREAMS and value == "true"]
    command = [(name, value) for name, value in given if name == "command"]
    return f"/{kind}/{namespace}/{pod}/{dict(given)['container']}?{urlencode(streams + command)}"


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while chunk := await reader.read(65536):
            writer.write(chunk)
            await writer.drain()
