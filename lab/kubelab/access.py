"""Clients of a node's own HTTP endpoints, and the identities that they present."""

import http.client
import json
import re
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from . import pki
from .cluster import AUDIT_LOG, Cluster, Json
from .node import Node
from .tools import until

ADMIN = (pki.DIR / "admin.crt", pki.DIR / "admin.key")


class Reply(NamedTuple):
    status: int  # 0: no connection, or no TLS session
    text: str


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float
    stamp: int | None  # milliseconds since 1970


def ask(node: Node, path: str, method: str = "GET", *, token: str = "", certificate: tuple[Path, Path] | None = None,
        port: int = 10250, secure: bool = True, version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_3) -> Reply:
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.maximum_version = version
    if certificate:
        tls.load_cert_chain(*certificate)
    connection = (http.client.HTTPSConnection(node.ip, port, context=tls, timeout=90) if secure
                  else http.client.HTTPConnection(node.ip, port, timeout=90))
    try:
        connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return Reply(response.status, response.read().decode(errors="replace"))
    except (ConnectionError, ssl.SSLError) as error:
        return Reply(0, repr(error))
    finally:
        connection.close()


def read(node: Node, path: str) -> str:
    """What the administrator gets at `path`. Within `until`, a refusal counts as 'not yet'."""
    reply = ask(node, path, certificate=ADMIN)
    if reply.status != 200:
        raise LookupError(reply)
    return reply.text


def read_json(node: Node, path: str) -> Any:
    return json.loads(until(lambda: read(node, path), path))


def configuration(node: Node) -> Json:
    return read_json(node, "/configz")["kubeletconfig"]


class Metrics:
    """One scrape in Prometheus's text format. Like Prometheus, it refuses a malformed or repeated series."""

    def __init__(self, node: Node, path: str) -> None:
        self.samples: dict[str, list[Sample]] = {}
        self.types: dict[str, str] = {}
        for line in read(node, path).splitlines():
            if line.startswith("# TYPE "):
                name, kind = line.split()[2:]
                self.types[name] = kind
            elif line and not line.startswith("#"):
                parts = re.fullmatch(r"([a-zA-Z_:][\w:]*)(?:\{(.*)\})? (\S+)(?: (-?\d+))?", line)
                assert parts, f"malformed: {line}"
                labels = {key: text for key, text in re.findall(r'(\w+)="((?:\\.|[^"\\])*)"', parts[2] or "") if text}
                known = self.samples.setdefault(parts[1], [])
                assert all(labels != sample.labels for sample in known), f"repeated: {line}"
                known.append(Sample(labels, float(parts[3]), int(parts[4]) if parts[4] else None))

    def select(self, name: str, /, **labels: str) -> list[Sample]:
        """As in PromQL, an empty value matches a label that is absent."""
        return [sample for sample in self.samples.get(name, [])
                if all(sample.labels.get(key, "") == value for key, value in labels.items())]

    def one(self, name: str, /, **labels: str) -> Sample:
        found = self.select(name, **labels)
        if len(found) != 1:
            raise LookupError(f"{name}{labels}: {found}")
        return found[0]

    def sum(self, name: str, /, **labels: str) -> float:
        return sum(sample.value for sample in self.select(name, **labels))


def grant(cluster: Cluster, name: str, role: str, subject: Json) -> None:
    cluster.request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", {
        "metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]})


def account(node: Node, name: str, *resources: str, verbs: str = "get create", only: str = "") -> str:
    """The token of a new service account that has `verbs` on `resources`, of the node named `only` or of all."""
    cluster, name, accounts = node.cluster, f"{node.name}-{name}", "/api/v1/namespaces/default/serviceaccounts"
    cluster.request("POST", accounts, {"metadata": {"name": name}})
    if resources:
        cluster.request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", {
            "metadata": {"name": name},
            "rules": [{"apiGroups": [""], "resources": resources, "verbs": verbs.split(),
                       "resourceNames": only.split()}]})
        grant(cluster, name, name, {"kind": "ServiceAccount", "namespace": "default", "name": name})
        user = {"user": f"system:serviceaccount:default:{name}", "groups": ["system:authenticated"]}
        review = {"spec": {**user, "resourceAttributes": {
            "verb": verbs.split()[0], "resource": "nodes", "subresource": resources[0].partition("/")[2],
            "name": only}}}
        until(lambda: cluster.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
              ["status"]["allowed"], "the grant to take effect")
    return cluster.request("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]


def api_calls(node: Node) -> list[Json]:
    """The audit record of each request that the node has made to the API server."""
    user = f'"system:node:{node.name}"'
    calls = [json.loads(line) for line in AUDIT_LOG.read_text().split("\n")[:-1] if user in line]
    return [call for call in calls if call["user"]["username"] == json.loads(user)]
