"""Ways to read a pod's state, and to see and steer what its containers do."""

import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable
from datetime import datetime
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from . import pki
from .cluster import Json
from .node import Node
from .pods import IDLE, Pods, container
from .tools import HUB, until

Check = Callable[[Json], bool]


def status(pod: Json, name: str = "main") -> Json:
    """The status of a container of any kind."""
    kinds = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
    return {entry["name"]: entry for kind in kinds for entry in pod["status"].get(kind, [])}[name]


def condition(pod: Json, kind: str) -> Json:
    return {entry["type"]: entry for entry in pod["status"]["conditions"]}[kind]


def waiting(*reasons: str, name: str = "main") -> Check:
    return lambda pod: status(pod, name)["state"]["waiting"]["reason"] in reasons


def running(restarts: int = 0, name: str = "main") -> Check:
    return lambda pod: "running" in status(pod, name)["state"] and status(pod, name)["restartCount"] == restarts


def unready(pod: Json) -> bool:
    return condition(pod, "Ready")["status"] == "False"


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def amount(quantity: str) -> float:
    digits, unit = re.findall(r"(\d+)(\D*)", quantity)[0]
    return int(digits) * {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}[unit]


def event(pods: Pods, name: str, reason: str) -> Json:
    return until(lambda: [e for e in pods.events(name) if e["reason"] == reason], f"a {reason} event for {name}")[0]


def boot(node: Node) -> Pods:
    """Starts a node that was made with `start=False`."""
    node.start_runtime()
    node.start_agent()
    node.wait_ready()
    return Pods(node.cluster, node.name)


def secret(pods: Pods, name: str, data: dict[str, str], **fields: object) -> None:
    pods.add("secrets", {"metadata": {"name": name}, "stringData": data, **fields})


def config_map(pods: Pods, name: str, data: dict[str, str], **fields: object) -> None:
    pods.add("configmaps", {"metadata": {"name": name}, "data": data, **fields})


def fetch(url: str) -> str:
    with urllib.request.urlopen(url, timeout=10) as response:
        return response.read().decode()


def start(pods: Pods, name: str, script: str, fields: Json | None = None, **spec: object) -> None:
    """Creates a run-once pod without waiting, so that several can run side by side; see `printed`."""
    pods.create(name, container(script, **(fields or {})), restartPolicy="Never", **spec)


def printed(pods: Pods, name: str) -> list[str]:
    """The lines that a pod printed, once it has succeeded."""
    pod = pods.wait(name, lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))
    assert pod["status"]["phase"] == "Succeeded", (pod["status"], pods.logs(name))
    return pods.logs(name).splitlines()


def mount(name: str, path: str = "", **fields: object) -> Json:
    return {"name": name, "mountPath": path or f"/{name}", **fields}


def shell(script: str, **fields: object) -> Json:
    """An exec probe or hook."""
    return {"exec": {"command": ["sh", "-c", script]}, **fields}


def gate(name: str) -> str:
    """Shell that waits for `Board.put(name)`."""
    return f"until [ -e /board/{name} ]; do usleep 100000; done"


def note(text: str, file: str = "notes") -> str:
    """Shell that adds a line for `Board.lines(file)`."""
    return f"echo {text} >>/board/{file}"


class Board:
    """A directory of the node's that every container of a pod made by `create` has at /board."""

    def __init__(self, node: Node, pods: Pods) -> None:
        self.node, self.pods = node, pods
        self.dir.mkdir()
        self.dir.chmod(0o777)

    @property
    def dir(self) -> Path:
        """The way to it changes with each boot."""
        return self.node.path("/var/board")

    def create(self, name: str, *containers: Json, **spec: Any) -> Json:
        def mounted(entries: Iterable[Json]) -> list[Json]:
            return [c | {"volumeMounts": [*c.get("volumeMounts", []), mount("board")]} for c in entries]

        spec["initContainers"] = mounted(spec.get("initContainers", []))
        spec["volumes"] = [*spec.get("volumes", []), {"name": "board", "hostPath": {"path": "/var/board"}}]
        return self.pods.create(name, *mounted(containers), **spec)

    def put(self, name: str) -> None:
        (self.dir / name).touch()

    def take(self, name: str) -> None:
        (self.dir / name).unlink()

    def lines(self, file: str = "notes") -> list[str]:
        return (self.dir / file).read_text().splitlines() if (self.dir / file).exists() else []

    def wait(self, line: str, file: str = "notes") -> None:
        until(lambda: line in self.lines(file), f"{line!r} in {file}")


def relay(port: int) -> str:
    """Shell that serves a container's port 8080 from a server on the lab's `port`, until asked to stop."""
    return f"nc -ll -p 8080 -e nc {HUB} {port} & {IDLE}"


class WebApp:
    """A web server for a container to `relay`. Unless told otherwise, a path answers 200 at once."""

    def __init__(self, tls: bool = False) -> None:
        self.codes: dict[str, int] = {}
        self.redirects: dict[str, str] = {}
        self.delays: dict[str, float] = {}
        self.requests: list[tuple[str, Message]] = []
        app = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                app.requests.append((self.path, self.headers))
                time.sleep(app.delays.get(self.path, 0))
                self.send_response(302 if self.path in app.redirects else app.codes.get(self.path, 200))
                if self.path in app.redirects:
                    self.send_header("Location", app.redirects[self.path])
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            def handle_error(self, *_: object) -> None:
                pass  # a prober that gave up

        server = Server((HUB, 0), Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*pki.issue("webapp", "/CN=webapp", "DNS:webapp.lab"))
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        self.port = server.server_port
        self.script = relay(self.port)
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def hits(self, path: str) -> list[Message]:
        """The headers of each request for `path` so far."""
        return [headers for seen, headers in self.requests if seen == path]
