"""How ./conformance reads Ginkgo's reports, and what it holds against keelet."""

import json

import pytest

from kubelab.conformance import ginkgo
from kubelab.conformance.results import Outcome, compare, score


def spec(text, state, attempts=1, message="", kind="It"):
    return {"ContainerHierarchyTexts": ["[sig-node]", " Pods"], "LeafNodeText": text, "LeafNodeType": kind,
            "State": state, "NumAttempts": attempts, "Failure": {"Message": message}}


def read(tmp_path, *specs):
    (report := tmp_path / "report.json").write_text(json.dumps([{"SpecReports": specs}]))
    return ginkgo.outcomes(report)


def test_the_score_counts_only_the_specs_that_were_chosen(tmp_path):
    outcomes = read(tmp_path, spec("a", "passed"), spec("b", "passed", 2), spec("c", "timedout", 2, "too slow"),
                    spec("d", "skipped", 1, "needs cgroup v2"), spec("not chosen", "skipped", 0))
    assert outcomes["[sig-node] Pods c"] == Outcome("failed", "too slow")
    assert score(outcomes) == "2 of 3 (1 on a second try, 1 more skipped)"


def test_a_suite_that_cannot_start_has_no_score(tmp_path):
    with pytest.raises(RuntimeError, match="could not start: no node"):
        read(tmp_path, spec("", "failed", 1, "no node", "SynchronizedBeforeSuite"), spec("a", "skipped", 0))


@pytest.mark.parametrize(("ours", "theirs", "excused", "good"), [
    ("failed", "passed", {}, False),
    ("skipped", "flaked", {}, False),
    ("failed", None, {}, False),
    ("failed", "passed", {"mirror": "on purpose"}, True),
    ("failed", "failed", {}, True),
    ("flaked", "passed", {}, True),
    ("passed", "failed", {}, True),
])
def test_keelet_must_pass_what_the_kubelet_passes(ours, theirs, excused, good):
    name = "a mirror pod"
    assert compare({name: Outcome(ours)}, {name: Outcome(theirs)} if theirs else {}, excused)[1] == good
