"""The local gRPC service that lists and watches the node's pods. It is on by default from Kubernetes 1.37."""

import grpc
import pytest

from kubelab import wire
from kubelab.plugins import ROOT, Fields
from kubelab.pods import Pods, container
from kubelab.tools import AGENT, REFERENCE

SOCKET = f"{ROOT}/pods-api/pods-api.sock"
ADDED, MODIFIED, DELETED, INITIAL_SYNC_COMPLETE = 1, 2, 3, 4


def name(pod):
    return pod.message(1).text(1)


@pytest.mark.since("1.36" if AGENT == REFERENCE else "1.33")
def test_pods_are_listed_and_watched_in_protobuf(cluster, make_node):
    node = make_node({"featureGates": {"PodsAPI": True}})
    pods = Pods(cluster, node.name)
    uid = pods.create("first", container(resources={"limits": {"memory": "64Mi"}}))["metadata"]["uid"]
    ip = pods.ready("first")["status"]["podIP"]

    with wire.connect(node.path(SOCKET)) as channel:
        def ask(method, request):
            return Fields(channel.unary_unary(f"/v1alpha1.Pods/{method}")(wire.encode(request), 30))

        [listed], got = ask("ListPods", {}).messages(1), ask("GetPod", {1: uid}).message(1)
        for pod in (listed, got):
            assert (name(pod), pod.message(3).text(1), pod.message(3).text(6)) == ("first", "Running", ip)
            [limit] = pod.message(2).message(2).message(8).messages(1)
            assert (limit.text(1), limit.message(2).text(1)) == ("memory", "64Mi")
        with pytest.raises(grpc.RpcError) as refusal:
            ask("GetPod", {1: "other"})
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND

        stream = map(Fields, channel.unary_stream("/v1alpha1.Pods/WatchPods")(b"", 120))
        events = ((each.number(1), name(each.message(2)), each.message(2).message(3).text(1)) for each in stream)
        assert [next(events), next(events)] == [(ADDED, "first", "Running"), (INITIAL_SYNC_COMPLETE, "", "")]
        pods.create("second")
        assert (ADDED, "second") in (each[:2] for each in events)
        assert (MODIFIED, "second", "Running") in events
        pods.delete("first")
        assert (DELETED, "first") in (each[:2] for each in events)


def test_the_socket_is_absent_until_the_gate_is_on(make_node):
    assert not make_node({"featureGates": {"PodsAPI": False}} if AGENT != REFERENCE else {}).path(SOCKET).exists()
