"""A private image on the node is lent only to pods that could pull it. Kubernetes 1.34 has this behind a gate."""

import pytest

from kubelab.pods import Pods, container
from kubelab.pulls import pull_secret
from kubelab.registry import PASSWORD, USER
from kubelab.tools import AGENT, REFERENCE
from kubelab.workloads import status, waiting

VERIFYING = {"featureGates": {"KubeletEnsureSecretPulledImages": True}}
LOGIN = {"username": USER, "password": PASSWORD, "email": "<ops>@example.invalid"}


@pytest.fixture
def node(make_node):
    return make_node(VERIFYING)


def login_secret(pods, name, login=LOGIN):
    return pull_secret(pods, name, {"auths": {"registry.lab": login}})


def pull_private(pods):
    image = pods.cluster.registry.add(f"private/{pods.namespace}:1", {"ledger": pods.namespace.encode()})
    assert pods.output("owner", "cat /ledger", {"image": image}, imagePullSecrets=login_secret(pods, "login"))
    return image


def may_use(pods, name, image, **spec):
    """Whether a pod that may not pull gets the image."""
    pods.create(name, container("true", image=image, imagePullPolicy="Never"), restartPolicy="Never", **spec)
    pod = pods.wait(name, lambda pod: pod["status"]["phase"] == "Succeeded" or waiting("ErrImageNeverPull")(pod))
    return "terminated" in status(pod)["state"]


def test_a_private_image_on_the_node_is_not_lent_to_a_pod_without_credentials(pods):
    image = pull_private(pods)
    assert not may_use(pods, "none", image)
    assert not may_use(pods, "wrong", image, imagePullSecrets=login_secret(pods, "wrong", LOGIN | {"password": "x"}))
    assert may_use(pods, "copy", image, imagePullSecrets=login_secret(pods, "copy"))
    pods.create("pulls", container(image=image, imagePullPolicy="IfNotPresent"))
    pods.wait("pulls", waiting("ImagePullBackOff"))


def test_a_public_image_is_open_to_every_pod_once_it_is_pulled(pods):
    image = pods.cluster.registry.add(f"{pods.namespace}:1", {"notes": b"public"})
    assert pods.output("first", "cat /notes", {"image": image}) == "public"
    assert may_use(pods, "second", image)


def test_an_image_that_was_there_before_is_open_unless_the_policy_says_otherwise(cluster, make_node):
    node = make_node({"featureGates": {"KubeletEnsureSecretPulledImages": False}})
    pods = Pods(cluster, node.name)
    image = pull_private(pods)
    node.reconfigure(VERIFYING)
    assert may_use(pods, "preloaded", image)
    node.reconfigure(VERIFYING | {"imagePullCredentialsVerificationPolicy": "AlwaysVerify"})
    assert not may_use(pods, "verified", image)


@pytest.mark.parametrize("first, second", [(REFERENCE, AGENT), (AGENT, REFERENCE)], ids=["forward", "back"])
def test_each_agent_keeps_to_the_others_records_of_pulls(cluster, make_node, first, second):
    node = make_node(VERIFYING, agent=first)
    pods = Pods(cluster, node.name)
    image = pull_private(pods)
    node.stop("agent")
    node.agent = second
    node.start_agent()
    assert not may_use(pods, "none", image)
    assert may_use(pods, "copy", image, imagePullSecrets=login_secret(pods, "copy"))
