"""What keelet remembers of pods and of the node, after the fact."""

import json
import signal

import pytest

from kubelab.keeletctl import explain, keeletctl
from kubelab.mounts import hung_mount
from kubelab.plugins import ROOT
from kubelab.pods import container
from kubelab.tools import until

pytestmark = pytest.mark.extension
HISTORY = f"{ROOT}/keelet/history"


def test_a_deleted_pod_is_explained_after_a_reboot_without_what_it_wrote(node, pods):
    pods.create("job", container("echo hunter2 >/dev/termination-log; exit 3"), restartPolicy="Never")
    uid = pods.phase("job", "Failed")["metadata"]["uid"]
    pods.delete("job")
    pods.gone("job")
    stored = until(lambda: "Deleted" in (text := node.path(f"{HISTORY}/pods/{uid}.json").read_text()) and text, "it")
    assert "hunter2" not in stored
    node.sh(f"sync -f {HISTORY}")
    node.reboot()
    told = until(lambda: explain(node, pods, "job"), "an answer")
    assert told["state"] == "Deleted" and "exited with code 3" in told["incidents"][0]["what"]
    assert any("start" in span["step"] for span in told["timeline"])
    assert json.loads(keeletctl(node, "explain", uid, "-o", "json").stdout) == told


def test_a_pods_start_and_the_nodes_conditions_are_remembered_across_a_restart(node, pods):
    pods.create("web")
    pods.ready("web")
    node.stop("runtime", signal.SIGKILL)
    until(lambda: json.loads(node.path(f"{HISTORY}/node.json").read_text())[-1]["status"] is False, "NotReady", 60)
    node.start_runtime()
    node.restart_agent()

    def readiness():
        changes = json.loads(keeletctl(node, "node", "-o", "json").stdout or "{}")["conditionChanges"]
        return [change["status"] for change in changes if change["kind"] == "Ready"]

    until(lambda: readiness() == [True, False, True], "the outage in the node's history")
    assert any("sandbox" in span["step"] for span in explain(node, pods, "web")["timeline"])


def test_a_history_that_hangs_costs_only_history(node, pods):
    with hung_mount(node, HISTORY):
        assert pods.output("job", "echo done") == "done\n"
        assert explain(node, pods, "job")["name"] == "job"
        pods.delete("job")
        pods.gone("job")
        until(lambda: "history is being lost" in node.log(), "the warning")
