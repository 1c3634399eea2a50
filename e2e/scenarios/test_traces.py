"""The `tracing` setting. containerd exports to the same collector, with OpenTelemetry's own library."""

import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import pytest

from kubelab.plugins import Fields
from kubelab.pods import Pods, container
from kubelab.tools import HUB, until
from kubelab.wire import decode

pytestmark = pytest.mark.extension


class Span(NamedTuple):
    service: str
    trace: bytes
    id: bytes
    parent: bytes
    name: str
    attributes: dict
    error: str


def attributes(holder, field):
    return {pair.text(1): pair.message(2).text(1) for pair in holder.messages(field)}


def read_span(service, data):
    fields, raw = Fields(data), decode(data)
    trace, own, parent = (raw.get(number, [b""])[0] for number in (1, 2, 4))
    return Span(service, trace, own, parent, fields.text(5), attributes(fields, 9), fields.message(15).text(2))


@pytest.fixture
def collector():
    """Its address, and a live list of the spans that it has been sent."""
    spans = []

    def export(request, _):
        for batch in Fields(request).messages(1):
            service = attributes(batch.message(1), 1)["service.name"]
            spans.extend(read_span(service, data) for scope in batch.messages(2) for data in scope.values.get(2, []))
        return b""

    service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", {
        "Export": grpc.unary_unary_rpc_method_handler(export)})
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port(f"{HUB}:0")
    server.start()
    yield f"{HUB}:{port}", spans
    server.stop(0).wait()


def tracing(endpoint):
    return {"tracing": {"endpoint": endpoint, "samplingRatePerMillion": 1_000_000}}


def children(spans, name):
    """The spans of the first trace that has this name, once it has ended."""
    root = until(lambda: [span for span in spans if span.name == name], f"a span {name}")[0]
    assert root.attributes["k8s.pod.name"] == "web" and not root.parent
    return [span for span in spans if (span.trace, span.parent) == (root.trace, root.id)]


@pytest.mark.containerd
def test_a_pods_start_and_stop_are_traces_that_continue_into_the_runtime(cluster, make_node, collector):
    endpoint, spans = collector
    node = make_node(tracing(endpoint), start=False)
    node.spawn("runtime", "env", f"OTEL_EXPORTER_OTLP_ENDPOINT=http://{endpoint}", "OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
               "OTEL_BSP_SCHEDULE_DELAY=200", "containerd")
    node.start_agent()
    node.wait_ready()
    pods = Pods(cluster, node.name)
    pods.create("web", container(volumeMounts=[{"name": "settings", "mountPath": "/settings"}]),
                volumes=[{"name": "settings", "configMap": {"name": "late"}}])
    until(lambda: any(span.error == 'configmap "late" not found' for span in spans), "a span that failed")
    pods.add("configmaps", {"metadata": {"name": "late"}})
    start = children(spans, "StartPod")
    pods.delete("web")
    steps = {span.name: span for span in start + children(spans, "StopPod")}
    for step, call in (("PullImage", "PullImage"), ("RunSandbox", "RunPodSandbox"), ("Start", "StartContainer"),
                       ("Stop", "StopContainer")):
        until(lambda ours=steps[step], call=call: any(
            (span.service, span.trace, span.parent) == ("containerd", ours.trace, ours.id) and span.name.endswith(call)
            for span in spans), f"containerd's span of {call}")


def test_a_collector_that_never_answers_holds_up_no_pod(cluster, make_node):
    with socket.create_server((HUB, 0)) as deaf:
        node = make_node(tracing(f"{HUB}:{deaf.getsockname()[1]}"))
        assert Pods(cluster, node.name).output("job", "echo done") == "done\n"
        until(lambda: "dropping spans that tracing.endpoint does not take: no answer" in node.log(), "a warning")
