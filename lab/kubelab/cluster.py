"""etcd, kube-apiserver, kube-controller-manager and kube-scheduler, with an administrator's client."""

import contextlib
import http.client
import json
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import pki
from .registry import Registry
from .tools import BIN, HUB, RELEASE, SLOWNESS, WORK, sh, until

Json = dict[str, Any]
AUDIT_LOG = WORK / "audit.log"  # one JSON line for each request made by a node
DRA_IS_BETA = RELEASE < "1.34"
DRA = "/apis/resource.k8s.io/" + ("v1beta2" if DRA_IS_BETA else "v1")


class ApiError(LookupError):
    def __init__(self, code: int, body: str) -> None:
        super().__init__(f"{code}: {body[:400]}")
        self.code = code


class Cluster:
    def __init__(self) -> None:
        if not WORK.is_dir():
            raise RuntimeError("a cluster starts only inside the lab's namespaces: run this with lab/lab")
        sh(f"""ip link set lo up
            ip link add hub type bridge
            ip addr add {HUB}/24 dev hub
            ip link set hub up
            sysctl -qw net.ipv4.ip_forward=1""")
        pki.create_authority()
        self.admin = pki.kubeconfig("admin", "/O=system:masters/CN=admin")
        self.tls = ssl.create_default_context(cafile=pki.CA)
        self.tls.load_cert_chain(pki.DIR / "admin.crt", pki.DIR / "admin.key")
        self._connected: http.client.HTTPSConnection | None = None
        self.registry = Registry()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.commands = _commands(str(self.admin))
        self.start("etcd")
        self.start("kube-apiserver")
        self.start("kube-controller-manager")
        self.start("kube-scheduler")
        until(lambda: self.get("/api/v1/namespaces/default/configmaps/kube-root-ca.crt"), "controllers", 120)

    def start(self, name: str) -> None:
        with open(WORK / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(self.commands[name], stdout=log, stderr=log)
        if name == "kube-apiserver":
            until(lambda: self.request("GET", "/readyz") == "ok", "the API server", 120)

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    @contextlib.contextmanager
    def feature_gates(self, gates: Sequence[str], apis: Sequence[str] = ()) -> Iterator[None]:
        """Restarts the API server and the scheduler with these gates and APIs on, and afterwards as they were."""
        def restart(commands: dict[str, list[str]]) -> None:
            for name, command in commands.items():
                self.kill(name)
                self.commands[name] = command
                self.start(name)

        before = {name: self.commands[name] for name in ("kube-apiserver", "kube-scheduler")}
        flag = "--feature-gates=" + ",".join(f"{gate}=true" for gate in gates)
        commands = {name: [*command, flag] for name, command in before.items()}
        commands["kube-apiserver"] += [f"--runtime-config={api}=true" for api in apis]
        restart(commands)
        try:
            yield
        finally:
            restart(before)

    def connect_ahead(self) -> None:
        """For a request that is timed: the next one finds its TLS handshake done."""
        self._connected = self._connection()
        self._connected.connect()

    def _connection(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(HUB, 6443, context=self.tls, timeout=60 * SLOWNESS)

    def request(self, method: str, path: str, body: object = None, kind: str = "application/json") -> Any:
        connection, self._connected = self._connected or self._connection(), None
        connection.request(method, path, None if body is None else json.dumps(body), {"Content-Type": kind})
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
        connection.close()
        if response.status >= 300:
            raise ApiError(response.status, text)
        return json.loads(text) if "json" in response.getheader("Content-Type", "") else text

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def find(self, path: str) -> Json | None:
        try:
            return self.get(path)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    def patch(self, path: str, change: Json) -> Json:
        return self.request("PATCH", path, change, "application/strategic-merge-patch+json")

    def watch(self, path: str, on_event: Callable[[str, Json], None]) -> None:
        """Calls `on_event(type, object)` from a thread, for what is at `path` now and each change."""
        def begin(version: str = "") -> http.client.HTTPResponse:
            connection = http.client.HTTPSConnection(HUB, 6443, context=self.tls)
            query = f"watch=1&timeoutSeconds=7200&resourceVersion={version}"
            connection.request("GET", path + ("&" if "?" in path else "?") + query)
            return connection.getresponse()

        def follow(response: http.client.HTTPResponse) -> None:
            version = ""
            with contextlib.suppress(OSError, http.client.HTTPException):  # a scenario stopped the API server
                while response.status == 200:
                    for event in map(json.loads, response):
                        if event["type"] == "ERROR":
                            return
                        version = event["object"]["metadata"]["resourceVersion"]
                        on_event(event["type"], event["object"])
                    response = begin(version)  # a busy server ends a watch that has fallen behind

        threading.Thread(target=follow, args=[begin()], daemon=True).start()

    def kubectl(self, *args: str, stdin: str = "", timeout: float = 60) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.kubectl_command(*args), input=stdin, capture_output=True, text=True,
                              timeout=timeout * SLOWNESS)

    def kubectl_command(self, *args: str) -> list[str]:
        return [f"{BIN}/kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={WORK}/kubectl", *args]


def _commands(admin: str) -> dict[str, list[str]]:
    certificate, key = pki.issue("apiserver", "/CN=apiserver", f"IP:{HUB},IP:10.96.0.1")
    policy = WORK / "audit-policy.json"
    policy.write_text(json.dumps({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "userGroups": ["system:nodes"]}],
    }))
    keys = pki.DIR
    commands = {
        "etcd": f"{BIN}/etcd --data-dir={WORK}/etcd --unsafe-no-fsync --log-level=error",
        "kube-apiserver": f"""{BIN}/kube-apiserver --etcd-servers=http://127.0.0.1:2379
            --advertise-address={HUB} --service-cluster-ip-range=10.96.0.0/16 --allow-privileged
            --tls-cert-file={certificate} --tls-private-key-file={key} --client-ca-file={pki.CA}
            --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
            --enable-bootstrap-token-auth --service-account-issuer=https://kubernetes.default.svc
            --service-account-key-file={keys}/sa.key --service-account-signing-key-file={keys}/sa.key
            --kubelet-client-certificate={keys}/admin.crt --kubelet-client-key={keys}/admin.key
            --kubelet-preferred-address-types=InternalIP --feature-gates=ImageVolume=true
            --audit-policy-file={policy} --audit-log-path={AUDIT_LOG}""",
        "kube-controller-manager": f"""{BIN}/kube-controller-manager --kubeconfig={admin}
            --leader-elect=false --secure-port=0 --root-ca-file={pki.CA}
            --controllers=*,bootstrapsigner,tokencleaner --kube-api-qps=200 --kube-api-burst=400
            --service-account-private-key-file={keys}/sa.key --flex-volume-plugin-dir={WORK}/flex
            --cluster-signing-cert-file={pki.CA} --cluster-signing-key-file={keys}/ca.key""",
        "kube-scheduler": f"{BIN}/kube-scheduler --kubeconfig={admin} --leader-elect=false --secure-port=0",
    }
    if DRA_IS_BETA:  # what 1.34 has by default
        commands["kube-apiserver"] += " --runtime-config=resource.k8s.io/v1beta1=true,resource.k8s.io/v1beta2=true"
        for name in commands.keys() - {"etcd"}:
            commands[name] += " --feature-gates=DynamicResourceAllocation=true,PodObservedGenerationTracking=true"
    return {name: command.split() for name, command in commands.items()}
