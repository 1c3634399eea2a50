"""The real runtime behaves as the simulator's model of it does. No agent runs here."""

import json
import signal
from pathlib import Path

import grpc
import pytest

from kubelab import wire
from kubelab.cri import Runtime
from kubelab.registry import BUSYBOX
from kubelab.tools import until

TABLE = Path(__file__).resolve().parents[2] / "crates/sim/contract.txt"
CONTRACT = dict(line.split(": ") for line in TABLE.read_text().splitlines() if line and not line.startswith("#"))
# The node's network, and a PID namespace for each container.
NAMESPACES = {1: 2, 2: 1}
ENDINGS = {"stop": "StopContainer", "remove": "RemoveContainer",
           "stop-sandbox": "StopPodSandbox", "remove-sandbox": "RemovePodSandbox"}


class Client:
    def __init__(self, node):
        self.node, self.runtime = node, Runtime(node)
        self.sandbox = self.container = self.config = None

    def call(self, name, attempt="0"):
        call = self.runtime.call
        if name == "sandbox":
            config = {1: {1: "pod", 2: "uid", 3: "default", 4: int(attempt)}, 8: {2: {1: NAMESPACES}}}
            self.sandbox, self.config = call("RunPodSandbox", {1: config})[1][0], config
        elif name == "create":
            config = {1: {1: "main", 2: int(attempt)}, 2: {1: BUSYBOX}, 3: ["sleep", "600"], 15: {2: {3: NAMESPACES}}}
            self.container = call("CreateContainer", {1: self.sandbox, 2: config, 3: self.config})[1][0]
        elif name == "start":
            call("StartContainer", {1: self.container})
        elif name in ENDINGS:
            try:
                call(ENDINGS[name], {1: self.sandbox if name.endswith("sandbox") else self.container})
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise
        elif name == "kill-sandbox":
            info = wire.decode(call("PodSandboxStatus", {1: self.sandbox, 2: 1})[2][0])[2][0]
            self.node.sh(f"kill -9 {json.loads(info)['pid']}")
        else:
            {"restart": self.kill_runtime, "reboot": self.cycle_power}[name]()
            self.node.start_runtime()
            self.runtime = Runtime(self.node)

    def kill_runtime(self):
        self.node.stop("runtime", signal.SIGKILL)

    def cycle_power(self):
        self.node.sh("sync")
        self.node.power_off()
        self.node.power_on()

    def states(self):
        def listed(method, metadata, attempt, state, names):
            found = [wire.decode(each) for each in self.runtime.call(method, {}).get(1, [])]
            found.sort(key=lambda each: wire.decode(each[metadata][0]).get(attempt, [0]))
            return [names[each.get(state, [0])[0]] for each in found]

        return (listed("ListPodSandbox", 2, 4, 3, ["ready", "dead"])
                + listed("ListContainers", 3, 2, 6, ["created", "running", "exited", "unknown"]))


@pytest.mark.containerd
@pytest.mark.parametrize("title", CONTRACT)
def test_runtime_keeps_the_contract(make_node, title):
    node = make_node(start=False)
    node.start_runtime()
    client = Client(node)
    client.runtime.call("PullImage", {1: {1: BUSYBOX}})
    for step in CONTRACT[title].split("; "):
        words = step.rstrip("!").split()
        if words[0] == "=":
            until(lambda words=words: client.states() == words[1:], f"{step}, and not {client.states()}", 10)
        elif step.endswith("!"):
            with pytest.raises(grpc.RpcError):
                client.call(*words)
        else:
            client.call(*words)
