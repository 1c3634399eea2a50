"""The workload's pods. Each container says who it is in its variables, and marks what it sees go wrong."""

from random import Random

from ..cluster import Json
from ..devices import WIDGET
from ..faults import MARKS, marking
from ..pods import IDLE, STUBBORN
from ..workloads import mount, shell

SETTINGS = "settings"  # the ConfigMap that every API pod mounts
VOLUMES = [*MARKS, {"name": "work", "emptyDir": {"sizeLimit": "50Mi"}}]
WITH_SETTINGS = [*VOLUMES, {"name": SETTINGS, "configMap": {"name": SETTINGS}}]
SERVE = "httpd -p 8080 -h /etc"
WEB_PROBE = {"httpGet": {"path": "/passwd", "port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10}
NAMED_PROBE = {"tcpSocket": {"host": "database.lab", "port": 5432}, "periodSeconds": 1}


def known(pod: str, script: str, name: str = "main", *mounts: Json, version: str = "", **fields: object) -> Json:
    variables = {"CHAOS_POD": pod, "CHAOS_CONTAINER": name, "CHAOS_VERSION": version}
    uid = {"name": "CHAOS_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
    spec = marking(f"mark start {pod} {name}; {script}", name,
                   env=[uid, *({"name": key, "value": value} for key, value in variables.items())], **fields)
    spec["volumeMounts"] += [mount("work"), *mounts]
    return spec


def server(name: str, dice: Random, claims: list[Json]) -> Json:
    """Runs for ever, with a random choice of what can hold a pod up."""
    volumes, mounts = list(WITH_SETTINGS), [mount(SETTINGS)]
    script = f"[ -e /work/initialized ] || mark BROKEN InitFirst: {name} started before its init container ended"
    fields: Json = {}
    init = [known(name, "touch /work/initialized", "init")]
    if dice.random() < 0.5:
        mounts += [mount("work", "/part", subPath="part/deep"), mount(SETTINGS, "/count", subPath="count")]
    if dice.random() < 0.4:
        volumes.append(claim := dice.choice(claims))
        mounts.append(mount(claim["name"], "/data"))
    if dice.random() < 0.3:
        fields["resources"] = {"limits": {WIDGET: "1"}}
    if dice.random() < 0.3:
        init.append(known(name, IDLE, "sidecar", restartPolicy="Always"))
    if dice.random() < 0.3:
        fields["lifecycle"] = {"preStop": shell("sleep 1")}
    if dice.random() < 0.5:
        script += f"; {SERVE}"
        fields |= {"livenessProbe": WEB_PROBE, "readinessProbe": dice.choice([WEB_PROBE, NAMED_PROBE])}
    main = known(name, f"{script}; {dice.choice([IDLE, IDLE, STUBBORN])}", "main", *mounts, **fields)
    return {"containers": [main], "initContainers": init, "volumes": volumes, "terminationGracePeriodSeconds": 3,
            "securityContext": dice.choice([{}, {"fsGroup": 2000}]), "hostNetwork": not fields and dice.random() < 0.3}


def job(name: str, seconds: int = 0, code: int = 0) -> Json:
    main = known(name, f"sleep {seconds}; exit {code}", "main", mount(SETTINGS))
    return {"containers": [main], "volumes": WITH_SETTINGS, "restartPolicy": "Never"}


def static(name: str, version: str) -> Json:
    """Takes a moment to stop, during which its replacement must wait."""
    main = known(name, "trap 'sleep 1; exit' TERM; sleep 86400 & wait", version=version)
    return {"containers": [main], "volumes": VOLUMES, "terminationGracePeriodSeconds": 3}


def bystander(name: str) -> Json:
    main = known(name, f"echo hello; {SERVE}; {IDLE}", "main", mount(SETTINGS),
                 livenessProbe=WEB_PROBE, readinessProbe=WEB_PROBE)
    return {"containers": [main], "volumes": WITH_SETTINGS}
