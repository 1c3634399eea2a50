"""`kubectl logs` across rotated files, for the pods that ask for it."""

import subprocess

import pytest

from kubelab.faults import container_id, crash
from kubelab.pods import Pods, container
from kubelab.tools import until
from kubelab.workloads import status

pytestmark = [pytest.mark.extension, pytest.mark.not_on("docker", "Docker rotates its logs itself")]

ANNOTATION = "keelet.io/read-rotated-logs"
LINES = 4000
# Each batch fills a file. It waits for the test's word, so that the test knows which file holds what.
BATCHES = f"""trap exit TERM; for n in 0 1 2 3 4; do
    until [ -e /go$n ]; do usleep 100000; done; seq $((n * {LINES} + 1)) $((n * {LINES} + {LINES})); done"""


def numbers(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1))


def annotate(pods, value):
    pods.cluster.patch(f"{pods.base}/pods/web", {"metadata": {"annotations": {ANNOTATION: value}}})


def kubectl_logs(pods, *flags):
    return pods.cluster.kubectl_command("-n", pods.namespace, "logs", "web", *flags)


def logs(pods, *flags):
    return subprocess.run(kubectl_logs(pods, *flags), capture_output=True, text=True, check=True).stdout


def rotated_files(node):
    return sorted(path for path in node.path("/var/log/pods").glob("*_web_*/main/0.log.*") if path.suffix != ".tmp")


@pytest.fixture
def node(make_node):
    return make_node({"containerLogMaxSize": "100Ki", "containerLogMaxFiles": 20, "containerLogMonitorInterval": "3s"})


@pytest.fixture
def pods(cluster, node):
    """The pod `web` has written three batches, the first of which is compressed by now."""
    pods = Pods(cluster, node.name)
    pods.create("web", container(BATCHES))
    pods.ready("web")
    for batch in range(3):
        pods.exec("web", f"touch /go{batch}")
        until(lambda batch=batch: len({path.name[:21] for path in rotated_files(node)}) > batch, "a rotation")
    until(lambda: rotated_files(node)[0].suffix == ".gz", "a compressed file")
    return pods


def test_logs_reach_into_rotated_files_once_the_pod_asks(node, pods):
    assert not logs(pods).startswith("1\n")
    annotate(pods, "true")
    until(lambda: logs(pods) == numbers(1, 3 * LINES), "the whole log")
    assert logs(pods, "--tail=11000") == numbers(1001, 3 * LINES)
    assert logs(pods, "--limit-bytes=6") == "1\n2\n3\n"
    stamped = [line.split() for line in logs(pods, "--timestamps").splitlines()]
    second = stamped[LINES][0][:19]
    expected = "".join(f"{number}\n" for time, number in stamped if time >= second)
    assert logs(pods, f"--since-time={second}Z") == expected

    with subprocess.Popen(kubectl_logs(pods, "-f"), stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline() == "1\n"
            pods.exec("web", "touch /go3")
            assert "".join(follower.stdout.readline() for _ in range(4 * LINES - 1)) == numbers(2, 4 * LINES)
        finally:
            follower.kill()

    node.restart_agent()
    crash(node, container_id(pods.get("web")))
    pods.wait("web", lambda pod: status(pod)["restartCount"] == 1)
    assert logs(pods, "--previous") == numbers(1, 4 * LINES)


def test_damaged_rotated_file_costs_only_its_own_lines(node, pods):
    annotate(pods, "true")
    until(lambda: logs(pods) == numbers(1, 3 * LINES), "the whole log")
    rotated_files(node)[0].write_bytes(b"this is not what gzip writes")
    rest = logs(pods)
    first = int(rest.split()[0])
    assert 1 < first <= LINES + 1 and rest == numbers(first, 3 * LINES)
    until(lambda: "damaged rotated log" in node.log(), "the warning")
