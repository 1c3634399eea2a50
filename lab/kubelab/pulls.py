"""Image pulls that take their time."""

import json

from kubelab.cluster import Cluster, Json
from kubelab.pods import Pods, container
from kubelab.tools import until
from kubelab.workloads import event, secret


def pull_secret(pods: Pods, name: str, config: Json) -> list[Json]:
    """Stores a Docker config, and returns the `imagePullSecrets` that name it."""
    secret(pods, name, {".dockerconfigjson": json.dumps(config)}, type="kubernetes.io/dockerconfigjson")
    return [{"name": name}]


def queue_behind_a_slow_pull(cluster: Cluster, pods: Pods, delay: float) -> str:
    """The pod `second` needs a quick pull, but pulls are serial and the pod `first` holds the turn.

    Returns the repository of the slow image.
    """
    slow, quick = (f"{kind}-{pods.namespace}" for kind in ("slow", "quick"))
    cluster.registry.delay[slow] = delay
    pods.create("first", container(image=cluster.registry.add(f"{slow}:1", {"slow": slow.encode()})))
    until(lambda: any(f"/{slow}/blobs/" in line for line in cluster.registry.requests), "the slow pull")
    pods.create("second", container(image=cluster.registry.add(f"{quick}:1", {"quick": quick.encode()})))
    event(pods, "second", "Pulling")
    return slow
