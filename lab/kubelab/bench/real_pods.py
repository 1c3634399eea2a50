"""The parts whose pods look like people's own: several containers and images, volumes, and much to read."""

import contextlib
import http.client
import subprocess
import time
from collections.abc import Sequence
from functools import partial

from ..cluster import Json
from ..pods import IDLE, container, is_ready
from ..tools import HUB, until
from ..workloads import config_map, mount, secret, status
from .floor import Floor
from .results import Results
from .rig import FULL, NAMES, Rig, in_turn

CONFIG = {"serializeImagePulls": False, "containerLogMaxSize": "1Gi"}
PULL_SECONDS = 2
FOLLOWERS = 300
VOLUMES: list[Json] = [
    {"name": "settings", "configMap": {"name": "settings"}},
    {"name": "login", "secret": {"secretName": "login"}},
    {"name": "scratch", "emptyDir": {}},
    {"name": "cache", "emptyDir": {"medium": "Memory"}},
    {"name": "about", "downwardAPI": {"items": [{"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}]}},
]  # and the token's, which the API server adds


def _spec(rig: Rig, edition: str, pull_seconds: float = 0) -> Json:
    """An init container, a sidecar and two apps, of three images that no node has yet."""

    def publish(name: str) -> str:
        repository = f"{name}-{edition}"
        rig.cluster.registry.lookup_delay[repository] = pull_seconds
        return rig.cluster.registry.add(f"{repository}:1", {"edition": repository.encode()})

    app, proxy, worker = map(publish, ("app", "proxy", "worker"))
    each = partial(container, volumeMounts=[mount(volume["name"]) for volume in VOLUMES],
                   resources={"requests": {"cpu": "1m", "memory": "8Mi"}})
    sidecar = each(IDLE, "proxy", image=proxy, restartPolicy="Always")
    return {"initContainers": [each("true", "init", image=app), sidecar],
            "containers": [each(IDLE, "main", image=app), each(IDLE, "worker", image=worker)], "volumes": VOLUMES}


def _add_objects(rigs: Sequence[Rig]) -> None:
    for rig in rigs:
        config_map(rig.pods, "settings", {"app.conf": "key = value\n" * 100})
        secret(rig.pods, "login", {"password": "open-sesame"})


def realistic(rigs: Sequence[Rig], results: Results) -> None:
    _add_objects(rigs)
    floor = Floor(rigs[0].cluster)
    for number, rig in in_turn(rigs, 3):
        spec = _spec(rig, f"{rig.node.name}-{number}", PULL_SECONDS)
        init, sidecar = spec["initContainers"]
        results.add("realistic pod start floor, median (ms)", rig,
                    1000 * floor.start([sidecar, *spec["containers"]], [init]))
        floor.stop()
        results.add("realistic pod start, median (ms)", rig,
                    1000 * rig.until("ready", ["p"], partial(rig.pods.create, **spec)))
        rig.until("gone", ["p"], rig.pods.delete)
    floor.node.destroy()
    results.compare_with_floor("realistic pod start")


def crowd(rigs: Sequence[Rig], results: Results) -> None:
    _add_objects(rigs)
    spec = _spec(rigs[0], "crowd")
    for rig in rigs:
        rig.until("ready", NAMES, partial(rig.pods.create, **spec))
    time.sleep(20)
    results.add_load(f"{FULL} realistic pods", rigs)
    results.add_memory(f"{FULL} realistic pods", rigs)


def reboot(rigs: Sequence[Rig], results: Results) -> None:
    """From the runtime's start, since the machine's own boot is not the agent's."""

    def boot(rig: Rig, restarts: int) -> float:
        back: dict[str, float] = {}

        def record(_: str, pod: Json) -> None:
            if is_ready(pod) and status(pod)["restartCount"] == restarts:
                back.setdefault(pod["metadata"]["name"], time.time())

        rig.cluster.watch(f"{rig.pods.base}/pods", record)
        rig.node.power_on()
        began = time.time()
        rig.node.start_runtime()
        rig.node.start_agent()
        return until(lambda: max(back[name] for name in NAMES), "every pod Ready again", 600) - began

    def cut_power(rig: Rig) -> None:
        rig.node.sh("sync")
        rig.node.power_off()

    for rig in rigs:
        rig.until("ready", NAMES, rig.pods.create)
        cut_power(rig)
    for number, rig in in_turn(rigs, 3):
        results.add(f"reboot to {FULL} pods Ready (s)", rig, boot(rig, number + 1))
        cut_power(rig)


def objects(rigs: Sequence[Rig], results: Results) -> None:
    data = {"file": "x" * 10**6}
    for rig in rigs:
        volumes: list[Json] = []
        for number in range(50):
            config_map(rig.pods, f"c{number}", data)
            secret(rig.pods, f"s{number}", data)
            volumes += [{"name": f"c{number}", "configMap": {"name": f"c{number}"}},
                        {"name": f"s{number}", "secret": {"secretName": f"s{number}"}}]
        reader = container(volumeMounts=[mount(volume["name"]) for volume in volumes])
        rig.until("ready", ["p"], partial(rig.pods.create, containers=[reader], volumes=volumes))
        time.sleep(5)
        results.add("peak RSS, 100 MB of ConfigMaps and Secrets (MiB)", rig, rig.mebibytes("VmHWM"))
        rig.until("gone", ["p"], rig.pods.delete)
        for resource in ("configmaps", "secrets"):
            rig.cluster.request("DELETE", f"{rig.pods.base}/{resource}")


def streams(rigs: Sequence[Rig], results: Results) -> None:
    size = 20 * 10**6
    for rig in rigs:
        rig.pods.create("talker", container(f"yes {'x' * 199} | head -c {size}; touch /tmp/done; {IDLE}"))
        rig.pods.create("ticker", container("while :; do date; sleep 1; done"))
    for rig in rigs:
        rig.pods.ready("talker")
        rig.pods.exec("talker", "until [ -e /tmp/done ]; do sleep 1; done")
    for _, rig in in_turn(rigs, 4):
        results.add("kubectl logs, 20 MB (ms)", rig, _time_to_read(rig, size, "logs", "talker"))
        results.add("kubectl exec, 100 MB (ms)", rig,
                    _time_to_read(rig, 5 * size, "exec", "talker", "--", "head", "-c", str(5 * size), "/dev/zero"))
    for rig in rigs:
        with contextlib.ExitStack() as followers:
            for _ in range(FOLLOWERS):
                connection = http.client.HTTPSConnection(HUB, 6443, context=rig.cluster.tls, timeout=60)
                followers.callback(connection.close)
                connection.request("GET", f"{rig.pods.base}/pods/ticker/log?follow=true")
                reply = followers.enter_context(connection.getresponse())
                assert reply.status == 200 and reply.readline()
            time.sleep(5)
            results.add(f"RSS, {FOLLOWERS} log followers (MiB)", rig, rig.mebibytes("VmRSS"))


def _time_to_read(rig: Rig, size: int, *arguments: str) -> float:
    began = time.time()
    output = subprocess.check_output(rig.cluster.kubectl_command("-n", rig.pods.namespace, *arguments))
    assert len(output) == size, f"kubectl {arguments[0]} gave {len(output)} of {size} bytes"
    return 1000 * (time.time() - began)
