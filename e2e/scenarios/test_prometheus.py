"""The alert rules and the dashboard in examples/monitoring, against a real Prometheus."""

import http.client
import json
import re
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from kubelab.access import ADMIN
from kubelab.pods import container
from kubelab.tools import AGENT, REFERENCE, TOOLS, sh, until

PROGRAMS = TOOLS / "prometheus/usr/bin"
EXAMPLES = Path(__file__).parents[2] / "examples/monitoring"
ALERTS = EXAMPLES / "alerts.yaml"
pytestmark = [pytest.mark.skipif(not PROGRAMS.exists(), reason="needs lab/setup-prometheus"),
              pytest.mark.skipif(AGENT == REFERENCE, reason="about keelet's own series")]

# For each alert, an hour of the series that should make it fire, in promtool's notation.
TROUBLE = {
    "KeeletPodStuck": {'keelet_longest_wait_seconds{instance="n",kind="Volume"}': "0+60x60"},
    "KeeletBug": {'keelet_waiting_pods{instance="n",kind="Bug"}': "1x60"},
    "KeeletRuntimeNotListing": {'kubelet_pleg_last_seen_seconds{instance="n"}': "5x60"},
    "KeeletAPIRequestsFailing": {'rest_client_requests_total{instance="n",code="429"}': "0+9x60"},
    "KeeletDescriptorsRunningOut": {'process_open_fds{instance="n"}': "900x60"},
    "KeeletContainerLogsDropped": {'keelet_container_log_dropped_bytes_total{instance="n"}': "0+1x60"},
}
HEALTH = {
    'keelet_build_info{instance="n"}': "1x60",
    'keelet_longest_wait_seconds{instance="n",kind="InitContainer"}': "0+60x60",
    'kubelet_pleg_last_seen_seconds{instance="n"}': "0+60x60",
    'rest_client_requests_total{instance="n",code="200"}': "0+9x60",
    'process_open_fds{instance="n"}': "50x60",
    'process_max_fds{instance="n"}': "1000x60",
    'keelet_container_log_dropped_bytes_total{instance="n"}': "7x60",
}


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    def case(series, *firing):
        return {"interval": "1m", "input_series": [{"series": key, "values": value} for key, value in series.items()],
                "promql_expr_test": [{
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]}]}

    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == TROUBLE.keys()
    cases = [case(HEALTH), *(case(HEALTH | series, name) for name, series in TROUBLE.items())]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    assert "SUCCESS" in sh(f"{PROGRAMS}/promtool test rules {tmp_path}/cases.json")


@pytest.fixture
def query(node, tmp_path):
    """Evaluates an expression in a Prometheus that scrapes the node every second."""
    tls = {"insecure_skip_verify": True, "cert_file": str(ADMIN[0]), "key_file": str(ADMIN[1])}
    jobs = [{"job_name": path, "metrics_path": path, "scheme": "https", "tls_config": tls,
             "static_configs": [{"targets": [f"{node.ip}:10250"]}]} for path in ("/metrics", "/metrics/cadvisor")]
    (tmp_path / "config.json").write_text(json.dumps({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)], "scrape_configs": jobs}))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def evaluate(expression):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
        reply = connection.getresponse()
        if reply.status != 200:
            raise LookupError(reply.read())
        return json.load(reply)["data"]["result"]

    with subprocess.Popen([PROGRAMS / "prometheus", "--config.file=config.json", "--storage.tsdb.path=data",
                           f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"], cwd=tmp_path) as prometheus:
        yield evaluate
        prometheus.terminate()


def test_every_panel_and_alert_finds_its_series_on_a_real_node(query, pods):
    pods.create("app")
    pods.create("broken", container(image="registry.lab/absent:1"))
    pods.ready("app")
    until(lambda: len(query("up == 1")) == 2, "a scrape of both routes", every=1)
    for panel in json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]:
        expression = panel["targets"][0]["expr"].replace("$instance", ".+").replace("$__rate_interval", "1m")
        until(lambda expression=expression: query(expression), panel["title"], every=1)
    assert [each["value"][1] for each in query('keelet_waiting_pods{kind="Image"}')] == ["1"]
    for name in set(re.findall(r"\b(?:keelet|kubelet|rest_client|process)_\w+", ALERTS.read_text())):
        assert query(name), name
    assert query("ALERTS") == []
