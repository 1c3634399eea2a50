"""Service-account tokens that the agent requests for pods and for CSI drivers."""

import json
import time

import pytest

from kubelab.node import Node
from kubelab.pods import STUBBORN, Pods, container
from kubelab.storage import install_csi
from kubelab.tools import until
from kubelab.workloads import mount

LIFETIME = 600  # the shortest that the API server grants


def review(cluster, token, audience):
    """Whom the token stands for. Raises KeyError if the API server does not accept it."""
    return cluster.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews",
                           {"spec": {"token": token, "audiences": [audience]}})["status"]["user"]["extra"]


def test_csi_driver_gets_a_token_for_each_audience_it_asks_for(cluster, node, pods, plug):
    driver = install_csi(plug, node, volumeLifecycleModes=["Ephemeral"], podInfoOnMount=True,
                         tokenRequests=[{"audience": "vault"}, {"audience": "cloud", "expirationSeconds": LIFETIME}])
    pods.create("app", container(volumeMounts=[mount("data")]),
                volumes=[{"name": "data", "csi": {"driver": driver.name}}])
    uid = pods.ready("app")["metadata"]["uid"]
    tokens = json.loads(driver.called("NodePublishVolume")[0].context["csi.storage.k8s.io/serviceAccount.tokens"])
    assert set(tokens) == {"vault", "cloud"}
    for audience, granted in tokens.items():
        assert review(cluster, granted["token"], audience)["authentication.kubernetes.io/pod-uid"] == [uid]
        assert granted["token"] not in node.log()
    assert tokens["cloud"]["expirationTimestamp"] < tokens["vault"]["expirationTimestamp"]


@pytest.mark.slow
@pytest.mark.timeout(2 * LIFETIME)
class TestRefresh:
    """Two pods wait out one token's life side by side."""

    @pytest.fixture(scope="class")
    @classmethod
    def refreshed(cls, control_plane):
        node = Node(control_plane)
        pods = Pods(control_plane, node.name)
        source = {"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": LIFETIME}}
        expiry = time.monotonic() + LIFETIME
        files = {}
        for name in ("running", "terminating"):
            pods.create(name, container(STUBBORN, volumeMounts=[mount("v")]), terminationGracePeriodSeconds=3600,
                        volumes=[{"name": "v", "projected": {"sources": [source]}}])
            uid = pods.ready(name)["metadata"]["uid"]
            files[name] = node.path(f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~projected/v/token")
        first = {name: file.read_text() for name, file in files.items()}
        pods.delete("terminating")

        def new_token(name):
            return until(lambda: (token := files[name].read_text()) != first[name] and token,
                         "a new token before the old one expires", expiry - time.monotonic(), 2)

        yield new_token
        node.destroy()

    def test_token_is_replaced_before_it_expires(self, cluster, refreshed):
        assert review(cluster, refreshed("running"), "vault")["authentication.kubernetes.io/pod-name"] == ["running"]

    @pytest.mark.beyond("stops refreshing a pod's volumes once the pod is deleted")
    def test_token_of_a_terminating_pod_is_replaced_too(self, cluster, refreshed):
        owner = review(cluster, refreshed("terminating"), "vault")
        assert owner["authentication.kubernetes.io/pod-name"] == ["terminating"]
