"""A read-only OCI registry that stands in for every image host that a node asks for."""

import base64
import gzip
import hashlib
import io
import json
import re
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from .tools import BIN, HUB, TOOLS, sh

BUSYBOX = "registry.lab/busybox:1"
PAUSE = "registry.lab/pause:1"
USER, PASSWORD = "puller", "open-sesame"  # needed for repositories under private/
OCI = "application/vnd.oci.image."


class Setuid(NamedTuple):
    program: Path


Files = dict[str, bytes | Path | Setuid | str]  # by path: the content, a file of the host's, or a link's target


class Registry:
    def __init__(self) -> None:
        self.content: dict[str, bytes] = {}
        self.requests: list[str] = []
        self.delay: dict[str, float] = {}  # seconds before each blob, by repository
        self.lookup_delay: dict[str, float] = {}  # seconds before a tag is resolved, by repository
        self.add("busybox:1")
        self.add("pause:1", {"pause": TOOLS / "pause"}, busybox=False, Cmd=["/pause"])
        server = ThreadingHTTPServer((HUB, 80), self._handler())
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def add(self, name: str, files: Files | None = None, busybox: bool = True, **config: object) -> str:
        """Publishes `repository:tag` with `files` and OCI `config` keys; returns its full name."""
        layer = _layer(files or {}, busybox)
        image = {
            "architecture": sh("dpkg --print-architecture").strip(),
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": ["sh"], **config},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = json.dumps({
            "schemaVersion": 2,
            "mediaType": OCI + "manifest.v1+json",
            "config": self._blob("config.v1+json", json.dumps(image).encode()),
            "layers": [self._blob("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0))],
        }).encode()
        self.content[name] = self.content[_digest(manifest)] = manifest
        return f"registry.lab/{name}"

    def load(self, name: str, directory: Path) -> None:
        """Publishes `repository:tag` from what `skopeo copy --format oci` wrote to a `dir:`."""
        for file in directory.iterdir():
            data = file.read_bytes()
            self.content[_digest(data)] = data
        self.content[name] = (directory / "manifest.json").read_bytes()

    def _blob(self, kind: str, data: bytes) -> dict[str, object]:
        self.content[_digest(data)] = data
        return {"mediaType": OCI + kind, "digest": _digest(data), "size": len(data)}

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        registry = self
        login = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        bearer = login.replace("Basic", "Bearer")

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                path = self.path.split("?")[0]
                registry.requests.append(f"{self.command} {path}")
                # Docker logs in to a whole registry or not at all, unless it is sent to fetch a token.
                if path == "/v2/" and self.headers.get("User-Agent", "").startswith("docker/"):
                    return self.reply(401, b"{}", {"WWW-Authenticate": f'Bearer realm="http://{HUB}/token"'})
                if path == "/token":
                    token = login.split()[1] if self.headers["Authorization"] == login else "anonymous"
                    return self.reply(200, json.dumps({"token": token}).encode())
                if path.count("/") < 4:
                    return self.reply(200, b"{}", {"WWW-Authenticate": 'Basic realm="lab"'})  # CRI-O asks only here
                repository, kind, ref = path.removeprefix("/v2/").rsplit("/", 2)
                if repository.startswith("private/") and self.headers["Authorization"] not in (login, bearer):
                    return self.reply(401, b"{}", {"WWW-Authenticate": 'Basic realm="lab"'})
                data = registry.content.get(ref if ":" in ref else f"{repository}:{ref}")
                if data is None:
                    return self.reply(404, b'{"errors":[{"code":"MANIFEST_UNKNOWN"}]}')
                if kind == "blobs":
                    time.sleep(registry.delay.get(repository, 0))
                elif ":" not in ref:
                    time.sleep(registry.lookup_delay.get(repository, 0))
                media = OCI + "manifest.v1+json" if kind == "manifests" else "application/octet-stream"
                self.reply(200, data, {"Content-Type": media, "Docker-Content-Digest": _digest(data)})

            do_HEAD = do_GET

            def reply(self, code: int, body: bytes, headers: dict[str, str] | None = None) -> None:
                try:
                    self.send_response(code)
                    for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
                        self.send_header(key, value)
                    self.end_headers()
                    self.wfile.write(body if self.command == "GET" else b"")
                except ConnectionError:
                    pass  # a cancelled pull

            def log_message(self, *_: object) -> None:
                pass

        return Handler


def with_libraries(*programs: Path) -> Files:
    """An image's files. The shell's libraries bring the loader, which ldd omits for a Go program that needs it."""
    libraries = re.findall(r"/(\S+) \(0x", sh(f"ldd /bin/sh {' '.join(map(str, programs))} || true"))
    return {**{f"usr/local/bin/{program.name}": program for program in programs},
            **{library: Path("/", library) for library in libraries}}


def _digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _layer(files: Files, busybox: bool) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:

        def add(name: str, data: bytes = b"", mode: int = 0o755, **fields: object) -> None:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), mode
            for field, value in fields.items():
                setattr(entry, field, value)
            tar.addfile(entry, io.BytesIO(data))

        if busybox:
            add("tmp", mode=0o1777, type=tarfile.DIRTYPE)
            applets = {f"bin/{applet}": "busybox" for applet in sh(f"{BIN}/busybox --list").split()}
            # Docker refuses a layer that has a path twice.
            files = {"etc/passwd": b"root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
                     "etc/group": b"root:x:0:\nnobody:x:65534:\n", **applets, "bin/busybox": BIN / "busybox", **files}
        for name, source in files.items():
            if isinstance(source, Path):
                add(name, source.read_bytes())
            elif isinstance(source, Setuid):
                add(name, source.program.read_bytes(), 0o4755)
            elif isinstance(source, str):
                add(name, type=tarfile.SYMTYPE, linkname=source)
            else:
                add(name, source)
    return out.getvalue()
