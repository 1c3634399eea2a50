"""Projections of ClusterTrustBundles and of pod certificates. They are on by default from Kubernetes 1.37."""

import base64
import time

import pytest

from kubelab import pki
from kubelab.pods import container
from kubelab.tools import AGENT, REFERENCE, RELEASE, WORK, sh, until
from kubelab.workloads import event, mount, running

GROUP = "certificates.k8s.io"
BUNDLES = f"/apis/{GROUP}/v1beta1/clustertrustbundles"
REQUESTS = f"{GROUP}/{'v1alpha1' if RELEASE == '1.34' else 'v1beta1'}"
GATES = ["ClusterTrustBundle", "ClusterTrustBundleProjection", *(["PodCertificateRequest"] * (RELEASE >= "1.34"))]
KEY_TYPES = ["RSA3072", "RSA4096", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"]


@pytest.fixture(scope="module", autouse=True)
def gates_on(control_plane):
    with control_plane.feature_gates(GATES, [f"{GROUP}/v1beta1", REQUESTS]):
        yield


@pytest.fixture
def node(make_node):
    """keelet honours what the API server has let a pod have, so only the reference is told of the gates."""
    gates = dict.fromkeys(GATES, True) if AGENT == REFERENCE else {}
    return make_node({"featureGates": gates, "syncFrequency": "3s"})


def create(pods, *sources, **spec):
    volume = {"name": "pki", "projected": {"sources": sources}}
    pods.create("app", container(volumeMounts=[mount("pki")]), volumes=[volume], **spec)


def authority(name):
    return sh(f"openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN={name}")


def requests(pods):
    return f"/apis/{REQUESTS}/namespaces/{pods.namespace}/podcertificaterequests"


def pending(pods, count):
    def unanswered():
        found = [each for each in pods.cluster.get(requests(pods))["items"] if not each["status"]]
        return found if len(found) == count else []

    return until(unanswered, f"{count} requests", 120)


def answer(pods, request, verdict, **status):
    condition = {"type": verdict, "status": "True", "reason": "AsTold", "message": "by the scenario",
                 "lastTransitionTime": "2026-01-01T00:00:00Z"}
    request["status"] = {"conditions": [condition], **status}
    pods.cluster.request("PUT", f"{requests(pods)}/{request['metadata']['name']}/status", request)


def issue(pods, request):
    """Signs for a day, and returns the certificate."""
    spec, file = request["spec"], WORK / "request.der"
    file.write_bytes(base64.b64decode(spec.get("stubPKCS10Request") or spec["pkixPublicKey"]))
    read = "req -noout -pubkey" if spec.get("stubPKCS10Request") else "pkey -pubin"
    chain = sh(f"""openssl x509 -new -subj /CN=app -days 1 -CA {pki.CA} -CAkey {pki.DIR}/ca.key \
        -force_pubkey <(openssl {read} -inform DER -in {file})""")
    begins = int(sh("date +%s -d \"$(openssl x509 -noout -startdate | cut -d= -f2)\"", chain))
    times = {field: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(begins + seconds))
             for field, seconds in (("notBefore", 0), ("beginRefreshAt", 3600), ("notAfter", 86400))}
    answer(pods, request, "Issued", certificateChain=chain, **times)
    return chain


def test_a_pod_waits_for_its_trust_bundle_and_then_follows_the_signers_bundles(cluster, pods):
    old, new, signer = authority("old"), authority("new"), f"example.com/{pods.namespace}"

    def add(name, anchors, stage):
        cluster.request("POST", BUNDLES, {
            "metadata": {"name": f"{signer.replace('/', ':')}:{name}", "labels": {"stage": stage}},
            "spec": {"signerName": signer, "trustBundle": anchors}})

    live = {"signerName": signer, "labelSelector": {"matchLabels": {"stage": "live"}}, "path": "live.pem"}
    create(pods, {"clusterTrustBundle": live},
           {"clusterTrustBundle": {"name": "absent", "optional": True, "path": "absent.pem"}})
    add("staged", authority("staged"), "next")
    assert "matched zero ClusterTrustBundles" in event(pods, "app", "FailedMount")["message"]
    add("first", old, "live")
    pods.ready("app")
    assert pods.exec("app", "cat /pki/live.pem /pki/absent.pem") == old

    add("second", old + new, "live")
    until(lambda: pods.exec("app", "cat /pki/live.pem") in (old + new, new + old), "both anchors, once each")


@pytest.mark.since("1.34")
def test_a_pod_gets_a_key_of_each_type_with_its_certificate(pods):
    create(pods, *({"podCertificate": {"signerName": f"example.com/{kind.lower()}", "keyType": kind,
                                       "credentialBundlePath": f"{kind}.pem", "keyPath": f"{kind}.key",
                                       "certificateChainPath": f"{kind}.crt"}} for kind in KEY_TYPES),
           securityContext={"runAsUser": 1000})
    chains = {request["spec"]["signerName"]: issue(pods, request) for request in pending(pods, len(KEY_TYPES))}
    pods.ready("app")
    for kind in KEY_TYPES:
        bundle, key, chain = pods.exec("app", f"cd /pki; cat {kind}.pem; echo @; cat {kind}.key; echo @; cat {kind}.crt"
                                       ).split("@\n")
        assert (bundle, chain) == (key + chain, chains[f"example.com/{kind.lower()}"])
        assert sh("openssl pkey -pubout", key) == sh("openssl x509 -noout -pubkey", chain), kind
    assert pods.exec("app", "stat -Lc '%u %a' /pki/ED25519.key") == "1000 600\n"


@pytest.mark.since("1.34")
def test_a_denied_request_holds_the_pod_and_says_why(pods):
    create(pods, {"podCertificate": {"signerName": "example.com/a", "keyType": "ED25519", "keyPath": "key"}})
    answer(pods, pending(pods, 1)[0], "Denied")
    until(lambda: [each for each in pods.events("app") if "by the scenario" in each["message"]], "the signer's reason")
    assert pods.get("app")["status"]["phase"] == "Pending"


@pytest.mark.since("1.34")
@pytest.mark.beyond("a restarted kubelet starts no container until the signer has answered again")
def test_a_container_restarts_on_the_certificate_in_place_while_the_signer_is_away(node, pods):
    create(pods, {"podCertificate": {"signerName": "example.com/a", "keyType": "ECDSAP256",
                                     "certificateChainPath": "chain"}})
    first = issue(pods, pending(pods, 1)[0])
    pods.ready("app")
    node.restart_agent()
    [request] = pending(pods, 1)
    pods.cluster.kubectl("-n", pods.namespace, "exec", "app", "--", "kill", "1")
    pods.wait("app", running(1))
    assert pods.exec("app", "cat /pki/chain") == first
    second = issue(pods, request)
    until(lambda: pods.exec("app", "cat /pki/chain") == second, "the new certificate")
