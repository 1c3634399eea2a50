"""Publishes the images that the specs pull: upstream's own, or stand-ins made of the host's programs."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import pki
from ..registry import Files, Registry, Setuid, with_libraries
from ..tools import TOOLS, sh
from .programs import HOME, PROGRAMS

USE_STAND_INS = (PROGRAMS / "agnhost").exists()
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DEVICE_PLUGIN = "registry.k8s.io/e2e-test-images/sample-device-plugin:1.7"  # only a manifest names it
NGINX_CONFIG = """user root; pid /var/run/nginx.pid; error_log /dev/stderr; events {}
http { access_log off; server { listen 80; listen [::]:80; root /usr/local/apache2/htdocs; } }"""


# Specs compare busybox's error messages. But Debian's build of it drops variables with names such as `data-1`.
SHELL = b"""#!/bin/bash
[[ $* != *env* ]] || exec /bin/bash "$@"
exec -a /bin/sh /bin/busybox "$@"
"""
# Debian's busybox lacks this applet. The specs use it only for the time of day.
NMETER = b"""#!/bin/bash
now=$EPOCHREALTIME
TZ=UTC printf '%(%T)T.%s\\n' "${now%.*}" "${now: -6:3}"
"""


ALPINE = b'NAME="Alpine Linux"\n'  # the spec of image volumes looks for it


class StandIn(NamedTuple):
    files: Files
    config: dict[str, Any] = {}


def wanted() -> list[str]:
    """The images to publish, as the specs name them."""
    named = [*sh(f"{PROGRAMS}/e2e.test --list-images").split(), DEVICE_PLUGIN]
    return sorted({image for image in named if image.startswith("registry.k8s.io/") and _name(image) in STAND_INS})


def publish(registry: Registry) -> None:
    for image in wanted():
        path = image.partition("/")[2]
        if not USE_STAND_INS:
            registry.load(path, HOME / "images" / image.replace("/", "+"))
        elif image != DEVICE_PLUGIN or (PROGRAMS / "sample-device-plugin").exists():
            files, config = STAND_INS[_name(image)]()
            registry.add(path, files, Env=[PATH], **config)


def _name(image: str) -> str:
    return image.rpartition("/")[2].partition(":")[0]


def _tools(*names: str) -> Files:
    programs = [Path(shutil.which(name) or name) for name in ("bash", *names)]
    return {**with_libraries(*programs), "bin/sh": "/usr/local/bin/bash", "bin/bash": "/usr/local/bin/bash",
            "bin/nmeter": NMETER, "usr/bin/env": "/bin/env", "var/run/.keep": b"", "root/.keep": b""}


def _agnhost(*command: str, **more: bytes) -> StandIn:
    certificate, key = pki.issue("agnhost", "/CN=localhost", "DNS:localhost,IP:127.0.0.1")
    return StandIn({
        **_tools("dig", "getent", "curl", "nc", "ip", "ss"), **more,
        "localhost.crt": certificate, "localhost.key": key,
        "agnhost": PROGRAMS / "agnhost", "agnhost-2": "agnhost", "coredns": HOME / "bin/coredns", "uploads/.keep": b"",
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\nuser-defined-in-image:x:1000:1000::/:/bin/sh\n",
        "etc/group": b"root:x:0:\nuser-defined-in-image:x:1000:\n"
                     b"group-defined-in-image:x:50000:user-defined-in-image\n",
    }, {"Entrypoint": ["/agnhost"], "Cmd": list(command)})


def _nginx() -> StandIn:
    files: Files = {
        **_tools(str(HOME / "nginx/usr/sbin/nginx")), "etc/nginx/nginx.conf": NGINX_CONFIG.encode(),
        "usr/local/apache2/htdocs/index.html": b"It works!\n", "var/lib/nginx/.keep": b"", "var/log/nginx/.keep": b"",
    }
    return StandIn(files, {"Cmd": ["nginx", "-g", "daemon off;"]})


STAND_INS: dict[str, Callable[[], StandIn]] = {
    "agnhost": lambda: _agnhost("pause"),
    "busybox": lambda: StandIn({**_tools(), "bin/sh": SHELL}),
    "glibc-dns-testing": lambda: StandIn({**_tools("dig", "getent"), "coredns": HOME / "bin/coredns"}),
    "httpd": _nginx,
    "ipc-utils": lambda: StandIn(_tools("ipcmk", "ipcs")),
    "jessie-dnsutils": lambda: StandIn({**_tools("dig", "getent"), "coredns": HOME / "bin/coredns"}),
    "kitten": lambda: _agnhost("test-webserver", **{"data.json": b'{"image": "kitten.jpg"}', "etc/os-release": ALPINE}),
    "nautilus": lambda: _agnhost("test-webserver", **{"data.json": b'{"image": "nautilus.jpg"}'}),
    "nginx": _nginx,
    "nonewprivs": lambda: StandIn({"usr/local/bin/nnp": Setuid(HOME / "nnp")}, {"Cmd": ["nnp"]}),
    "nonroot": lambda: StandIn(_tools(), {"User": "1234"}),
    "pause": lambda: StandIn({"pause": TOOLS / "pause"}, {"Entrypoint": ["/pause"], "Cmd": [], "User": "65535:65535"}),
    "sample-device-plugin": lambda: StandIn({"sampledeviceplugin": PROGRAMS / "sample-device-plugin"},
                                            {"Entrypoint": ["/sampledeviceplugin"], "Cmd": []}),
}
