"""Pods whose plugin hangs or is away, while they wait for it or after a restart of the agent."""

import threading

import pytest

from kubelab.devices import create_claim, gpus, install_dra, install_widgets, schedule_with_claim, wanting, widgets
from kubelab.pods import container
from kubelab.storage import AT_DATA, install_csi, provision
from kubelab.tools import until

UNTIL_STOPPED = "until rm /stop; do sleep 0.2; done 2>/dev/null"


@pytest.fixture
def hang(plug):
    """Makes a plugin's method hang. Returns an event that the first call sets, and one that ends the hang."""
    answer = threading.Event()

    def install(plugin, method):
        began = threading.Event()
        plugin.hooks[method] = lambda work: (began.set(), answer.wait(200), work())[2]
        return began, answer

    yield install
    answer.set()


def crash_under_a_new_agent(node, pods, name):
    node.restart_agent()
    pods.output("later", "true")
    pods.exec(name, "touch /stop")
    pods.wait(name, lambda pod: pod["status"]["containerStatuses"][0]["restartCount"] == 1, 40)


def test_container_restarts_under_a_new_agent_while_its_dra_driver_is_away(node, pods, plug):
    driver = install_dra(plug, node)
    create_claim(pods, driver, "mine")
    pods.create("app", container(UNTIL_STOPPED, resources={"claims": [{"name": "gpu"}]}), nodeName=None,
                resourceClaims=[{"name": "gpu", "resourceClaimName": "mine"}])
    before = gpus(pods, "app")
    driver.stop()
    crash_under_a_new_agent(node, pods, "app")
    assert gpus(pods, "app") == before != []


@pytest.mark.beyond("waits until the driver has published the volume again")
@pytest.mark.parametrize("outage", ["away", "hung"])
def test_container_restarts_under_a_new_agent_while_its_csi_driver_does_not_answer(node, pods, plug, hang, outage):
    driver = install_csi(plug, node)
    pods.create("app", container(f"echo run >>/data/log; {UNTIL_STOPPED}", **AT_DATA), **provision(pods, driver))
    pods.ready("app")
    if outage == "away":
        driver.stop()
    else:
        hang(driver, "NodeStageVolume")
    crash_under_a_new_agent(node, pods, "app")
    until(lambda: node.path(f"{driver.store}/disk/log").read_text() == "run\nrun\n", "a line from each run")


@pytest.mark.beyond("admits no pod until Allocate returns")
def test_a_device_plugin_that_hangs_holds_up_no_other_pod_and_no_deletion(node, pods, plug, hang):
    plugin = install_widgets(plug, node, 1)
    began, answer = hang(plugin, "Allocate")
    pods.create("first", wanting(1))
    assert began.wait(60)
    assert pods.output("bystander", "echo fine") == "fine\n"
    pods.delete("first")
    pods.gone("first", 30)
    answer.set()
    pods.create("second", wanting(1))
    assert widgets(pods, "second") == ["w0"]


def test_a_dra_driver_that_hangs_holds_up_no_other_pod_and_its_late_work_is_undone(node, pods, plug, hang):
    driver = install_dra(plug, node)
    began, answer = hang(driver, "NodePrepareResources")
    create_claim(pods, driver, "mine")
    schedule_with_claim(pods, "app", "mine")
    assert began.wait(60)
    pods.delete("app")
    assert pods.output("bystander", "echo fine") == "fine\n"
    answer.set()
    pods.gone("app")
    assert driver.called("NodePrepareResources") and not driver.prepared


def test_a_dra_driver_may_register_before_its_service_listens(node, pods, plug):
    driver = install_dra(plug, node)
    service = node.path(driver.sockets[0])
    hidden = service.rename(service.with_name("hidden.sock"))
    node.restart_agent()
    driver.wait_registered(2)
    hidden.rename(service)
    create_claim(pods, driver, "mine")
    schedule_with_claim(pods, "app", "mine")
    assert len(gpus(pods, "app")) == 1
