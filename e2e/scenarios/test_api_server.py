"""The agent as a client: of what installers write, of load balancers, and of an API server that is busy."""

import collections
import contextlib
import itertools
import json
import os
import resource
import socket
import ssl
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from kubelab import faults, pki, signer
from kubelab.access import ADMIN, api_calls, ask
from kubelab.front import Front, once
from kubelab.node import KUBECONFIG
from kubelab.pods import Pods, container
from kubelab.tools import HUB, WORK, sh, until

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def renews(node, timeout):
    def renewed():
        return node.cluster.get(f"{LEASES}/{node.name}")["spec"]["renewTime"]

    before = until(renewed, "a lease")
    until(lambda: renewed() != before, "the lease's renewal", timeout)


def test_the_lease_is_renewed_by_updates_that_keep_what_others_wrote_and_returns_when_deleted(cluster, make_node):
    node = make_node({"nodeLeaseDurationSeconds": 4})
    path = f"{LEASES}/{node.name}"
    renews(node, 20)
    cluster.patch(path, {"metadata": {"labels": {"team": "a"}}, "spec": {"leaseTransitions": 3}})
    for _ in range(4):
        renews(node, 20)
    lease = cluster.get(path)
    assert (lease["metadata"]["labels"], lease["spec"]["leaseTransitions"]) == ({"team": "a"}, 3)
    assert [call["verb"] for call in api_calls(node) if "/leases" in call["requestURI"]][-2:] == ["update"] * 2

    cluster.request("DELETE", path)
    renews(node, 20)
    lease = cluster.get(path)
    assert lease["spec"]["holderIdentity"] == lease["metadata"]["ownerReferences"][0]["name"] == node.name


# Credentials


def edit_kubeconfig(node, change):
    config = json.loads(node.path(KUBECONFIG).read_text())
    change(config)
    node.write(KUBECONFIG, config)


def nameless_context(config):
    del config["current-context"], config["contexts"][0]["name"]


def empty_impersonation(config):
    config["users"][0]["user"]["as-user-extra"] = {}


@pytest.mark.parametrize("change", [nameless_context, empty_impersonation])
def test_kubeconfigs_that_installers_write_are_taken(make_node, change):
    node = make_node(start=False)
    edit_kubeconfig(node, change)
    faults.boot(node)


def test_an_exec_plugin_that_takes_longer_than_a_heartbeat_still_renews_credentials(make_node):
    node = make_node({"nodeLeaseDurationSeconds": 8}, start=False)
    version, (certificate, key) = "client.authentication.k8s.io/v1", signer.identity(node, 86400)
    node.write("/etc/kubernetes/credential", {"apiVersion": version, "kind": "ExecCredential", "status": {
        "clientCertificateData": certificate, "clientKeyData": key, "expirationTimestamp": "EXPIRY"}})
    node.write("/etc/kubernetes/plugin", """#!/bin/sh
        life=5; if [ -e /var/tmp/slow ]; then touch /var/tmp/began; sleep 12; life=900; fi
        sed "s/EXPIRY/$(date -u -d "$life seconds" +%FT%TZ)/" /etc/kubernetes/credential""")
    node.sh("chmod +x /etc/kubernetes/plugin")
    signer.log_in(node, {"exec": {
        "apiVersion": version, "command": "/etc/kubernetes/plugin", "interactiveMode": "Never"}})
    faults.boot(node)
    time.sleep(5)  # for the calls of the start to end
    node.write("/var/tmp/slow", "")
    until(node.path("/var/tmp/began").exists, "the slow run")
    renews(node, 40)


def test_a_client_authority_vouches_for_nobody_once_expired_or_if_it_is_no_authority(make_node):
    node = make_node({"authorization": {"mode": "AlwaysAllow"}}, start=False)
    directory = WORK / f"{node.name}-authorities"
    directory.mkdir()
    past = "-startdate 200101000000Z -enddate 210101000000Z"
    sh(f"""cd {directory}; touch index
        printf '%s\\n' [lab] database=index serial=serial policy=any [any] commonName=supplied \
          [authority] basicConstraints=critical,CA:TRUE >config
        openssl req {pki.NEW_KEY} -keyout expired.key -out request -subj /CN=expired
        openssl ca -batch -config config -name lab -extensions authority -selfsign -keyfile expired.key \
          -in request -outdir . -out expired.crt -notext -md sha256 -rand_serial {past}
        openssl req -x509 {pki.NEW_KEY} -keyout leaf.key -out leaf.crt -subj /CN=leaf \
          -addext basicConstraints=critical,CA:FALSE
        for by in expired leaf; do
          openssl req -x509 -CA $by.crt -CAkey $by.key {pki.NEW_KEY} -addext basicConstraints=CA:FALSE \
            -keyout by-$by.key -out by-$by.crt -subj /O=system:masters/CN=someone
        done""")
    node.write("/etc/kubernetes/pki/ca.crt", sh(f"cat {pki.CA} {directory}/expired.crt {directory}/leaf.crt"))
    faults.boot(node)
    until(lambda: ask(node, "/pods", certificate=ADMIN).status == 200, "the node API")
    answers = {by: ask(node, "/pods", certificate=(directory / f"by-{by}.crt", directory / f"by-{by}.key")).status
               for by in ("expired", "leaf")}
    assert answers == {"expired": 401, "leaf": 401}


def test_a_caller_may_have_a_certificate_of_version_1_or_one_that_is_itself_in_the_bundle(make_node):
    """`openssl x509 -req` makes version 1 unless it is given extensions."""
    node = make_node({"authorization": {"mode": "AlwaysAllow"}}, start=False)
    directory = WORK / f"{node.name}-callers"
    directory.mkdir()
    sh(f"""cd {directory}
        openssl req -x509 {pki.NEW_KEY} -keyout namesake.key -out namesake.crt -subj /CN=lab-ca
        openssl req -x509 {pki.NEW_KEY} -keyout listed.key -out listed.crt -subj /CN=listed
        sign() {{
          openssl req {pki.NEW_KEY} -keyout $1.key -subj /CN=$1 |
            openssl x509 -req -CA $2.crt -CAkey $2.key -set_serial 7 -days $3 -out $1.crt
        }}
        sign plain {pki.DIR}/ca 1; sign expired {pki.DIR}/ca -1; sign forged namesake 1""")
    node.write("/etc/kubernetes/pki/ca.crt", sh(f"cat {pki.CA} {directory}/listed.crt"))
    faults.boot(node)
    until(lambda: ask(node, "/pods", certificate=ADMIN).status == 200, "the node API")
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        answers = {name: ask(node, "/pods", certificate=(directory / f"{name}.crt", directory / f"{name}.key"),
                             version=version).status for name in ("plain", "listed", "expired", "forged")}
        assert answers == {"plain": 200, "listed": 200, "expired": 401, "forged": 401}, version


# Behind a load balancer


def behind_front(make_node, config=None):
    node = make_node(config, start=False)
    front = Front(node)
    return node, front, faults.boot(node)


def test_a_busy_api_server_is_left_alone_for_as_long_as_it_asks(make_node):
    node, front, pods = behind_front(make_node)
    names = [f"settings{n}" for n in range(10)]
    for name in names:
        pods.add("configmaps", {"metadata": {"name": name}})
    pods.create("app", container(volumeMounts=[{"name": name, "mountPath": f"/{name}"} for name in names]),
                volumes=[{"name": name, "configMap": {"name": name}} for name in names])
    pods.ready("app")
    until(lambda: len(front.open) >= 13, "the watches")
    refused = collections.Counter()

    def busy(method, url):
        if selector := parse_qs(urlsplit(url).query).get("fieldSelector"):
            refused[urlsplit(url).path, *selector] += 1
            return 429
        return None

    front.refuse, front.retry_after = busy, 8
    front.end_watches()
    time.sleep(20)
    assert refused and max(refused.values()) <= 6, f"{refused.total()} requests in 20 s"


@pytest.mark.slow
def test_pods_start_although_a_busy_api_server_turns_some_reads_of_services_away(cluster, make_node):
    node = make_node(start=False)
    front, pods, turns = Front(node), Pods(cluster, node.name), itertools.count(1)
    front.refuse = lambda method, url: url.startswith("/api/v1/services?") and next(turns) % 3 == 0 and 429
    try:
        for number in range(450):
            pods.add("services", {"metadata": {"name": f"s{number}"},
                                  "spec": {"type": "ExternalName", "externalName": "db.lab"}})
        faults.boot(node)
        pods.create("app")
        pods.ready("app", 40)
    finally:
        cluster.request("DELETE", pods.base)


def test_a_stray_404_from_a_load_balancer_does_not_lose_a_pods_end(make_node):
    node, front, pods = behind_front(make_node)
    pods.create("job", faults.marking("await end"), volumes=faults.MARKS, restartPolicy="Never")
    pods.ready("job")
    time.sleep(2)
    done, front.refuse = once(404, "PATCH", "/pods/job/status")
    faults.cue(node, "end")
    until(done.is_set, "the refusal")
    pods.phase("job", "Succeeded", 40)


def test_a_stray_404_for_the_node_does_not_stop_its_lease(make_node):
    node, front, _ = behind_front(make_node, {
        "nodeLeaseDurationSeconds": 8, "nodeStatusUpdateFrequency": "2s", "nodeStatusReportFrequency": "2s"})
    done, front.refuse = once(404, "PATCH", f"/nodes/{node.name}/status")
    until(done.is_set, "the refusal")
    # The first may have been under way already.
    renews(node, 20)
    renews(node, 20)


@pytest.mark.beyond("a new connection needs a descriptor and a name lookup")
def test_the_lease_finds_a_new_connection_with_no_descriptor_left_and_no_name_server(cluster, make_node):
    node = make_node({"nodeLeaseDurationSeconds": 8, "healthzBindAddress": "0.0.0.0"}, start=False)
    hosts = node.path("/etc/hosts").read_text()
    node.write("/etc/hosts", f"{hosts}{HUB} api.lab\n")
    by_name = {"server": "https://api.lab:6443", "tls-server-name": HUB}
    edit_kubeconfig(node, lambda config: config["clusters"][0]["cluster"].update(by_name))
    faults.boot(node)
    node.write("/etc/hosts", hosts)
    agent = node.pid("agent")
    limit = max(map(int, os.listdir(f"/proc/{agent}/fd"))) + 1
    resource.prlimit(agent, resource.RLIMIT_NOFILE, (limit, limit))
    with contextlib.ExitStack() as callers:
        # They wait in the backlog, and take each descriptor as it comes free.
        for _ in range(200):
            callers.enter_context(socket.create_connection((node.ip, 10248)))
        until(lambda: "cannot accept connections" in node.log(), "the end of the descriptors")
        cluster.kill("kube-apiserver")
        cluster.start("kube-apiserver")
        renews(node, 30)


def test_a_server_whose_self_signed_certificate_is_the_kubeconfigs_authority_is_trusted(make_node):
    node = make_node(start=False)
    pair = (WORK / f"{node.name}-own.crt", WORK / f"{node.name}-own.key")
    sh(f"openssl req -x509 {pki.NEW_KEY} -out {pair[0]} -keyout {pair[1]} -subj /CN=front "
       f"-addext subjectAltName=IP:{HUB}")
    Front(node, pair)
    trusted = {"certificate-authority-data": sh(f"base64 -w0 {pair[0]}")}
    edit_kubeconfig(node, lambda config: config["clusters"][0]["cluster"].update(trusted))
    node.patience = 30
    faults.boot(node)
