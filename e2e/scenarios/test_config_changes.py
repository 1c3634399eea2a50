"""Containers that are restarted or signalled when their ConfigMaps or Secrets change."""

import pytest

from kubelab.extensions import opting_in
from kubelab.pods import IDLE, container
from kubelab.tools import stays, until
from kubelab.workloads import config_map, event, mount, running, seconds, secret, status

pytestmark = pytest.mark.extension

VOLUMES = [{"name": "settings", "configMap": {"name": "settings"}}]
PASSWORD = [{"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}}]
# A child and a process from `kubectl exec` must not get the signal.
RELOADS = """trap 'echo reloaded $(cat /settings/colour)' HUP; trap exit TERM; echo started $PASSWORD
    sleep 600 & while :; do wait; done"""


def follow(reaction, window="0s"):
    return opting_in(on_config_change=reaction, config_change_window=window)


def change(pods, path, **data):
    pods.cluster.patch(f"{pods.base}/{path}", {"stringData" if path.startswith("secrets") else "data": data})


@pytest.fixture
def pods(pods):
    config_map(pods, "settings", {"colour": "red", "unused": "1"})
    secret(pods, "login", {"password": "one"})
    return pods


def prints(pods, name, *lines):
    until(lambda: pods.logs(name, "container=main").splitlines() == list(lines), f"{name} to have printed {lines}")


def test_each_change_of_a_variable_or_a_sub_path_restarts_once_and_is_no_crash(node, pods):
    pods.create("web", container(f"echo $PASSWORD $(cat /colour); {IDLE}", env=PASSWORD, volumeMounts=[
        mount("settings", "/colour", subPath="colour")]), container(name="side"), volumes=VOLUMES,
        metadata=follow("restart"))
    pods.ready("web")
    change(pods, "configmaps/settings", unused="2")
    change(pods, "secrets/login", password="two")
    pods.wait("web", running(1))
    prints(pods, "web", "two red")
    change(pods, "configmaps/settings", colour="green")
    pods.wait("web", running(2))
    prints(pods, "web", "two green")

    node.stop("agent")
    change(pods, "configmaps/settings", colour="blue")
    change(pods, "secrets/login", password="three")
    node.start_agent()
    pods.wait("web", running(3))
    node.restart_agent()
    pods.output("later", "true")
    pods.cluster.request("DELETE", f"{pods.base}/secrets/login")
    stays(lambda: running(3)(pods.get("web")), "no restart into a Secret that is gone", 5)
    prints(pods, "web", "three blue")
    assert status(pods.get("web"), "side")["restartCount"] == 0
    assert not [each for each in pods.events("web") if each["reason"] == "BackOff"]


def test_a_signal_follows_the_new_files_once_and_a_variable_still_takes_a_restart(node, pods):
    for name, reaction in (("signalled", "SIGHUP"), ("either", "SIGHUP,restart")):
        pods.create(name, container(RELOADS, env=PASSWORD, volumeMounts=[mount("settings")]), volumes=VOLUMES,
                    metadata=follow(reaction))
        pods.ready(name)
        prints(pods, name, "started one")
    change(pods, "configmaps/settings", colour="green")
    for name in ("signalled", "either"):
        prints(pods, name, "started one", "reloaded green")
        event(pods, name, "Signalled")
    node.restart_agent()
    change(pods, "secrets/login", password="two")
    pods.wait("either", running(1))
    prints(pods, "either", "started two")
    event(pods, "signalled", "ConfigNotApplied")
    prints(pods, "signalled", "started one", "reloaded green")
    assert "sleep 600" in pods.exec("signalled", "ps")


def test_replicas_take_a_change_at_different_times_within_their_window(pods):
    names = [f"web{number}" for number in range(8)]
    for name in names:
        pods.create(name, container(env=PASSWORD), metadata=follow("restart", "30s"))
    for name in names:
        pods.ready(name)
    change(pods, "secrets/login", password="two")
    ends = [status(pods.wait(name, running(1), 90))["lastState"]["terminated"]["finishedAt"] for name in names]
    assert seconds(max(ends)) - seconds(min(ends)) > 4, ends


def test_a_bad_annotation_is_named_and_the_pod_runs_as_if_it_had_none(pods):
    pods.create("web", container(env=PASSWORD), metadata=follow("reboot"))
    warning = event(pods, "web", "InvalidAnnotation")
    assert warning["type"] == "Warning" and 'on-config-change is ignored: "reboot" is not' in warning["message"]
    pods.ready("web")
    change(pods, "secrets/login", password="two")
    stays(lambda: running(0)(pods.get("web")), "no restart", 3)
